//! Deletes ports of ours that no record leads to.
//!
//! A create call that timed out can still succeed, after its retry has. And a record can be removed by force.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{debug, info};

use super::Trouble;
use crate::controller::Context;
use crate::model::kuryr_port::KuryrPort;
use crate::model::neutron::{POD_DEVICE_OWNER, Port};
use crate::plan::ownership::Claims;
use crate::plan::pod::needs_port;
use crate::runtime::lock;

const TICK: Duration = Duration::from_secs(10);
/// A call of the controller before us may still have been under way at our first look.
const SECOND_FULL_LOOK: Duration = Duration::from_secs(60);
const FULL_LOOK: Duration = Duration::from_secs(600);
const DELETIONS_PER_LOOK: usize = 100;

#[derive(Default)]
pub struct Strays {
    /// The pods for which a port may turn up, and since when. The next full look takes over from there.
    expected: Mutex<HashMap<String, Instant>>,
}

impl Strays {
    pub fn expect(&self, pod_uid: &str) {
        lock(&self.expected).insert(pod_uid.into(), Instant::now());
    }

    pub async fn collect(&self, context: &Context) -> Infallible {
        let (mut full_look_due, mut interval) = (Instant::now(), SECOND_FULL_LOOK);
        loop {
            let full = Instant::now() >= full_look_due;
            match self.look(context, full).await {
                Ok(()) if full => full_look_due = Instant::now() + std::mem::replace(&mut interval, FULL_LOOK),
                Ok(()) => {}
                Err(trouble) => debug!("The search for stray ports will be repeated. {trouble}"),
            }
            sleep(TICK).await;
        }
    }

    async fn look(&self, context: &Context, full: bool) -> Result<(), Trouble> {
        lock(&self.expected).retain(|_, since| since.elapsed() < FULL_LOOK);
        let mut ports: Vec<Port> = if full {
            context.neutron.list(&[("device_owner", POD_DEVICE_OWNER)]).await?
        } else {
            let uids: Vec<_> = lock(&self.expected).keys().cloned().collect();
            context.neutron.list_any("device_id", &uids).await?
        };
        if !ports.is_empty() {
            keep_strays(&mut ports, context, context.records.all().iter().map(|record| &**record));
        }
        // The cache may lag. A record is written before its port is made, so a list that follows Neutron's has it.
        if !ports.is_empty() {
            keep_strays(&mut ports, context, context.cluster.list::<KuryrPort>().await?.iter());
        }
        let mut deleted = 0;
        for port in &ports {
            // An active port is plugged into something: a sandbox that is still ending, or a pod of a cloned cluster.
            if port.is_active() || deleted == DELETIONS_PER_LOOK {
                if full && let Some(mark) = port.mark() {
                    self.expect(&mark.pod_uid);
                }
                continue;
            }
            context.neutron.delete_port(&port.id).await?;
            info!(port = %port.id, "Deleted port {}, which no pod uses ({})", port.id, port.description);
            deleted += 1;
        }
        Ok(())
    }
}

fn keep_strays<'a>(ports: &mut Vec<Port>, context: &Context, records: impl Iterator<Item = &'a KuryrPort>) {
    let pods = context.pods.all();
    let claims = Claims::new(records, pods.iter().filter(|pod| needs_port(pod)).map(|pod| pod.uid()));
    ports.retain(|port| claims.is_stray(port, &context.cluster_id));
}
