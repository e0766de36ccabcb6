//! Polls ports in batches. Neutron has no watch, so all tasks that wait for a port share one list call.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio::time::sleep;

use crate::api::Id;
use crate::api::neutron::Port;
use crate::clients::openstack::{Error, Neutron};
use crate::runtime::lock;

/// How long a lookup waits for others to join its batch. The wait costs nothing, because no port becomes active sooner.
const BATCH_INTERVAL: Duration = Duration::from_millis(400);

type LookupResult = Result<Option<Port>, Error>;

#[derive(Default)]
pub struct Lookups {
    pending: Mutex<Vec<(Id, oneshot::Sender<LookupResult>)>>,
    wake: Notify,
}

impl Lookups {
    pub async fn look_up(&self, port: &Id) -> Option<LookupResult> {
        let (reply, answer) = oneshot::channel();
        lock(&self.pending).push((port.clone(), reply));
        self.wake.notify_one();
        answer.await.ok()
    }

    pub async fn run_batches(&self, neutron: &Neutron) -> Infallible {
        loop {
            self.wake.notified().await;
            sleep(BATCH_INTERVAL).await;
            let (ids, replies): (Vec<_>, Vec<_>) = std::mem::take(&mut *lock(&self.pending)).into_iter().unzip();
            let found = neutron.list_any::<Port>("id", &ids).await;
            for (id, reply) in ids.iter().zip(replies) {
                let port = found.as_ref().map(|ports| ports.iter().find(|port| port.id == *id).cloned());
                let _ = reply.send(port.map_err(Error::clone));
            }
        }
    }
}
