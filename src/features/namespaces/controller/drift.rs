//! Periodically finds the namespace networks that somebody has deleted or detached from the router.

use std::collections::HashSet;
use std::convert::Infallible;

use tracing::debug;

use super::NetworkReconciler;
use super::error::NetworkError;
use crate::api::neutron::Port;
use crate::api::pod_network::PodNetwork;
use crate::framework::resync::Resync;

impl NetworkReconciler<'_> {
    pub async fn run_drift_checks(&self) -> Infallible {
        let mut resync_requests = self.shards.resync_requests();
        let mut resync = Resync::every(self.settings.drift_interval);
        loop {
            if let Err(error) = self.check_drift().await {
                debug!("Namespaces' networks will be checked in the next round. {error}");
            }
            resync.wait_or(resync_requests.next()).await;
        }
    }

    async fn check_drift(&self) -> Result<(), NetworkError> {
        let defaults = self.topology.defaults();
        let Some(defaults) = &defaults.namespaces else { return Ok(()) };
        // Read the KuryrNetworks before listing, so that a network which is created in between does not look broken.
        let kuryr_networks = self.caches.kuryr_networks.all();
        let interfaces: Vec<Port> = self.clients.neutron.list(&[("device_id", defaults.router.as_str())]).await?;
        let routed: HashSet<_> = interfaces.iter().flat_map(|port| &port.fixed_ips).map(|ip| &ip.subnet_id).collect();
        let networks = kuryr_networks.iter().flat_map(|kuryr_network| &kuryr_network.status.network);
        let has_drifted = |it: &&PodNetwork| {
            it.subnets.len() < defaults.pools.len() || it.subnets.iter().any(|subnet| !routed.contains(&subnet.id))
        };
        networks.filter(has_drifted).for_each(|network| self.invalidate(&network.id));
        Ok(())
    }
}
