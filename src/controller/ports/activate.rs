//! Follows a new port until it carries traffic, and steps in when it does not.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use kube::Resource;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep};

use super::{Outcome, Ports, Trouble};
use crate::model::Id;
use crate::model::kuryr_port::KuryrPort;
use crate::model::neutron::Port;
use crate::model::pod::Pod;
use crate::model::vif::Vif;
use crate::openstack::{Error, Neutron};
use crate::plan::activation::{Decision, PATIENCE, Stuck, judge, judge_nested};
use crate::plan::ownership::{goes_with, outlasts};
use crate::runtime::lock;

/// How long a look-up waits for others to join it. No port is active sooner.
const GATHERING: Duration = Duration::from_millis(400);

#[derive(Clone, Copy)]
pub struct Wait {
    since: Instant,
    rebinds: u32,
}

type Answer = Result<Option<Port>, Error>;

/// Neutron has no watch. All pods that wait share one list call.
#[derive(Default)]
pub struct Lookups {
    asked: Mutex<Vec<(Id, oneshot::Sender<Answer>)>>,
    wake: Notify,
}

impl Lookups {
    pub async fn look_up(&self, port: &Id) -> Option<Answer> {
        let (reply, answer) = oneshot::channel();
        lock(&self.asked).push((port.clone(), reply));
        self.wake.notify_one();
        answer.await.ok()
    }

    pub async fn serve(&self, neutron: &Neutron) -> Infallible {
        loop {
            self.wake.notified().await;
            sleep(GATHERING).await;
            let (ids, replies): (Vec<_>, Vec<_>) = std::mem::take(&mut *lock(&self.asked)).into_iter().unzip();
            let found = neutron.list_any::<Port>("id", &ids).await;
            for (id, reply) in ids.iter().zip(replies) {
                let port = found.as_ref().map(|ports| ports.iter().find(|port| port.id == *id).cloned());
                let _ = reply.send(port.map_err(Error::clone));
            }
        }
    }
}

impl Ports<'_> {
    pub(super) async fn activate(&self, pod: &Pod, record: &KuryrPort, vif: &Vif) -> Result<Outcome, Trouble> {
        let (neutron, key, host) = (&self.context.neutron, pod.key(), self.neutron_host(&pod.spec.node_name));
        let wait = *lock(&self.activating).entry(key.clone()).or_insert(Wait { since: Instant::now(), rebinds: 0 });
        let verdict = if pod.has_network() {
            // The node has seen the port work. Whatever Neutron's status says, a running pod is left alone.
            Decision::Active
        } else if let Some(rest) = PATIENCE.checked_sub(wait.since.elapsed()).filter(|_| vif.active) {
            // It has worked before, so Neutron is asked only if the pod is slow to start on it.
            Decision::LookAgainIn(rest)
        } else {
            let Some(port) = self.lookups.look_up(&vif.port).await else { return Ok(Outcome::Failed) };
            // In a copy of a cluster the record names the original's port, which must not be bound here.
            let cluster = &self.context.cluster_id;
            let port = port?.filter(|port| goes_with(port, record, cluster) || outlasts(port, record, cluster));
            match vif.plug.is_nested() {
                true => judge_nested(port.as_ref(), &vif.plug, wait.since.elapsed(), wait.rebinds),
                false => judge(port.as_ref(), &host, wait.since.elapsed(), wait.rebinds),
            }
        };
        let tell = |trouble: Trouble| {
            self.context.events.warn(pod.object_ref(&()), trouble.reason(), trouble.to_string(), None);
        };
        match verdict {
            Decision::LookAgainIn(rest) => return Ok(Outcome::AgainIn(rest)),
            Decision::Active if vif.active => return Ok(Outcome::AgainIn(PATIENCE)),
            Decision::Active => {
                let mut wanted = record.clone();
                wanted.set_active(&vif.port);
                self.write_status(record, &wanted).await?;
            }
            Decision::ParentIsDown => {
                tell(Trouble::SubportDown { port: vif.port.clone(), waited: wait.since.elapsed().as_secs() });
                lock(&self.activating).insert(key, Wait { since: Instant::now(), rebinds: wait.rebinds + 1 });
                return Ok(Outcome::AgainIn(Duration::ZERO));
            }
            Decision::Replace => {
                lock(&self.activating).remove(&key);
                tell(Trouble::Vanished(vif.port.clone()));
                // What remains could not be told from another's once the record has stopped naming it.
                if !record.status.vifs.further.is_empty() || vif.plug.is_nested() {
                    self.discard(record, self.ports_of(record).await?).await?;
                }
                self.forget_vifs(record).await?;
            }
            Decision::Rebind(stuck) => {
                if stuck != Stuck::NotBoundHere {
                    let (port, host, waited) = (vif.port.clone(), host.clone(), wait.since.elapsed().as_secs());
                    tell(Trouble::StaysDown { port, host, waited, disabled: stuck == Stuck::Disabled });
                    // Naming the same host again would change nothing.
                    neutron.bind_port(&vif.port, "").await?;
                }
                let rebinds = wait.rebinds + u32::from(stuck != Stuck::NotBoundHere);
                lock(&self.activating).insert(key, Wait { since: Instant::now(), rebinds });
                self.require_bound(&pod.spec.node_name, &neutron.bind_port(&vif.port, &host).await?, &host).await?;
                return Ok(Outcome::AgainIn(Duration::ZERO));
            }
        }
        Ok(Outcome::Done)
    }
}
