//! Takes a network down in order: members and ports, the router interfaces, the network with its subnets, the record.

use std::time::Duration;

use serde_json::json;
use tracing::info;

use super::NetworkReconciler;
use super::error::NetworkError;
use super::tear_down::tear_down;
use crate::api::Id;
use crate::api::kuryr_network::{FINALIZER, KuryrNetwork};
use crate::api::kuryr_port::KuryrPort;
use crate::api::namespace::Namespace;
use crate::features::namespaces::plan::keeps_network;
use crate::framework::queue::Outcome;

const SOON: Duration = Duration::from_secs(1);
/// For a record that somebody has deleted under running pods, which may run for months.
const LATER: Duration = Duration::from_secs(10);

impl NetworkReconciler<'_> {
    pub(super) async fn release(&self, namespace: &Namespace, record: &KuryrNetwork) -> Result<Outcome, NetworkError> {
        let name = namespace.name();
        let wait = Outcome::AgainIn(if namespace.is_terminating() { SOON } else { LATER });
        let is_on_it = |port: &KuryrPort| keeps_network(port, name, record.status.net_id.as_ref());
        let has_pods = self.caches.kuryr_ports.all().iter().any(|port| is_on_it(port));
        if record.status.network.is_some() {
            if !namespace.is_terminating() && (has_pods || self.has_waiting_pod(name)) {
                return Ok(wait);
            }
            // From here on no pod joins it, its pools end, and its members leave.
            let written = self.clients.kubernetes.update(record, json!({"status": {"network": null}})).await?;
            self.caches.kuryr_networks.catch_up_with(&written).await;
            return Ok(Outcome::AgainIn(Duration::ZERO));
        }
        let has_balancers = self.caches.kuryr_load_balancers.all().iter().any(|balancer| {
            let has_member =
                balancer.status.members.iter().any(|it| Some(&it.subnet_id) == record.status.subnet_id.as_ref());
            has_member || (namespace.is_terminating() && balancer.key().namespace == name)
        });
        if has_pods || has_balancers || record.status.net_id.as_ref().is_some_and(|id| self.has_pools(id)) {
            return Ok(Outcome::AgainIn(SOON));
        }
        for network in self.networks_of(namespace, record).await? {
            tear_down(&self.clients.neutron, &network.identity.id, &self.clients.cluster_id).await??;
            info!("Deleted network {} of namespace {name}", network.identity.id);
        }
        self.clients.kubernetes.let_go(record, FINALIZER).await?;
        self.caches.kuryr_networks.catch_up_with_deletion(record).await;
        Ok(Outcome::Done)
    }

    fn has_pools(&self, network: &Id) -> bool {
        self.caches.pools.all().iter().any(|pool| pool.spec.network.as_ref().is_some_and(|it| it.id == *network))
    }
}
