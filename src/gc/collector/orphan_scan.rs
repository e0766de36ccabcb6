//! Polls for ports that a call with an unknown outcome may still create or change. A call that timed out can succeed
//! even after its retry has.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;
use tracing::debug;

use super::Collector;
use crate::api::Id;
use crate::api::neutron::PortOwnership;
use crate::framework::error::ReconcileError;
use crate::gc::plan::port_references::PortReferences;
use crate::shared::ports::plan::pod_network::device_ids;

const SCAN_INTERVAL: Duration = Duration::from_secs(10);

impl Collector<'_> {
    pub(super) async fn run_orphan_scan(&self) -> Infallible {
        let mut known = HashSet::new();
        loop {
            sleep(SCAN_INTERVAL).await;
            match self.find_orphans().await {
                Ok(found) => {
                    if !found.is_subset(&known) {
                        self.context.wakeups.orphan_suspected.notify_one();
                    }
                    known = found;
                }
                Err(error) => debug!("The search for orphaned ports will be repeated. {error}"),
            }
        }
    }

    async fn find_orphans(&self) -> Result<HashSet<Id>, ReconcileError> {
        let context = self.context;
        let devices: Vec<_> = self.binder.unknown_outcomes.recent_owners().iter().flat_map(device_ids).collect();
        let ports: Vec<PortOwnership> = context.clients.neutron.list_any("device_id", &devices).await?;
        if ports.is_empty() {
            return Ok(HashSet::new());
        }
        let kuryr_ports = context.caches.kuryr_ports.all();
        let pools = context.caches.pools.all();
        let pods = context.caches.pods.all();
        self.pods.security_groups.check_drift(&kuryr_ports, &ports);
        let waiting = pods.iter().filter(|pod| pod.needs_port()).map(|pod| pod.uid());
        let references = PortReferences::new(kuryr_ports.iter().map(|it| &**it), pools.iter().map(|it| &**it), waiting);
        Ok(ports
            .into_iter()
            .filter(|port| references.is_orphan(port, &context.clients.cluster_id))
            .map(|port| port.id)
            .collect())
    }
}
