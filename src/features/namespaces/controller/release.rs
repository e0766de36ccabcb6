//! Handles a KuryrNetwork that is being deleted. It waits until no pod, pool or load balancer uses the network, deletes
//! the network, and then removes the finalizer.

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
use crate::features::namespaces::plan::may_use_network;
use crate::framework::queue::Outcome;

const SHORT_REQUEUE_INTERVAL: Duration = Duration::from_secs(1);
/// This is for a KuryrNetwork that somebody has deleted while its pods still run, which may go on for months.
const LONG_REQUEUE_INTERVAL: Duration = Duration::from_secs(10);

impl NetworkReconciler<'_> {
    pub(super) async fn release(
        &self,
        namespace: &Namespace,
        kuryr_network: &KuryrNetwork,
    ) -> Result<Outcome, NetworkError> {
        let name = namespace.name();
        let wait = Outcome::RequeueAfter(if namespace.is_terminating() {
            SHORT_REQUEUE_INTERVAL
        } else {
            LONG_REQUEUE_INTERVAL
        });
        let uses_network = |port: &KuryrPort| may_use_network(port, name, kuryr_network.status.net_id.as_ref());
        let has_pods = self.caches.kuryr_ports.all().iter().any(|port| uses_network(port));
        if kuryr_network.status.network.is_some() {
            if !namespace.is_terminating() && (has_pods || self.has_waiting_pod(name)) {
                return Ok(wait);
            }
            // Once `status.network` is cleared, no new pod joins the network, its pools are deleted, and load balancers
            // drop their members on it.
            let written = self.clients.kubernetes.update(kuryr_network, json!({"status": {"network": null}})).await?;
            self.caches.kuryr_networks.catch_up_with(&written).await;
            return Ok(Outcome::RequeueAfter(Duration::ZERO));
        }
        let has_load_balancers = self.caches.kuryr_load_balancers.all().iter().any(|load_balancer| {
            let has_member = load_balancer
                .status
                .members
                .iter()
                .any(|it| Some(&*it.subnet_id) == kuryr_network.status.subnet_id.as_deref());
            has_member || (namespace.is_terminating() && load_balancer.key().namespace == name)
        });
        if has_pods || has_load_balancers || kuryr_network.status.net_id.as_ref().is_some_and(|id| self.has_pools(id)) {
            return Ok(Outcome::RequeueAfter(SHORT_REQUEUE_INTERVAL));
        }
        for network in self.networks_of(namespace, kuryr_network).await? {
            tear_down(&self.clients.neutron, &network.identity.id, &self.clients.cluster_id).await??;
            info!("Deleted network {} of namespace {name}", network.identity.id);
        }
        self.clients.kubernetes.finalize_and_delete(kuryr_network, FINALIZER).await?;
        self.caches.kuryr_networks.catch_up_with_deletion(kuryr_network).await;
        Ok(Outcome::Done)
    }

    fn has_pools(&self, network: &Id) -> bool {
        self.caches.pools.all().iter().any(|pool| pool.spec.network.as_ref().is_some_and(|it| it.id == *network))
    }
}
