//! Looks out for the ports that a call in doubt may yet make or change: one that timed out can succeed after its retry.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::debug;

use super::{Ports, Trouble};
use crate::model::Id;
use crate::model::mark::Owner;
use crate::model::neutron::PortOwnership;
use crate::plan::ownership::Accounts;
use crate::plan::pod::needs_port;
use crate::plan::pod_network::device_ids;
use crate::runtime::lock;

const TICK: Duration = Duration::from_secs(10);
/// The collector's own passes take over from there.
const VIGIL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Strays {
    /// The pods and pools for which a port may turn up, and since when.
    expected: Mutex<HashMap<Owner, Instant>>,
}

impl Strays {
    pub fn expect(&self, owner: Owner) {
        lock(&self.expected).insert(owner, Instant::now());
    }
}

impl Ports<'_> {
    pub(super) async fn keep_vigil(&self) -> Infallible {
        let mut known = HashSet::new();
        loop {
            sleep(TICK).await;
            match self.look_for_strays().await {
                Ok(found) => {
                    if !found.is_subset(&known) {
                        self.context.orphan_suspected.notify_one();
                    }
                    known = found;
                }
                Err(trouble) => debug!("The search for stray ports will be repeated. {trouble}"),
            }
        }
    }

    async fn look_for_strays(&self) -> Result<HashSet<Id>, Trouble> {
        let context = self.context;
        lock(&self.strays.expected).retain(|_, since| since.elapsed() < VIGIL);
        let devices: Vec<_> = lock(&self.strays.expected).keys().flat_map(device_ids).collect();
        let ports: Vec<PortOwnership> = context.neutron.list_any("device_id", &devices).await?;
        if ports.is_empty() {
            return Ok(HashSet::new());
        }
        let (records, pools, pods) = (context.port_records.all(), context.pools.all(), context.pods.all());
        self.compare_groups(&records, &ports);
        let waiting = pods.iter().filter(|pod| needs_port(pod)).map(|pod| pod.uid());
        let accounts = Accounts::new(records.iter().map(|it| &**it), pools.iter().map(|it| &**it), waiting);
        Ok(ports.into_iter().filter(|port| accounts.is_stray(port, &context.cluster_id)).map(|port| port.id).collect())
    }
}
