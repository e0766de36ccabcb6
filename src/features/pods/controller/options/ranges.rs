//! Checks that a subnet which a pod asks for does not overlap the cluster's other addresses, and tracks whether it is
//! on the pods' router.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use ipnet::IpNet;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::PodOptions;
use crate::api::Id;
use crate::api::membership::Shard;
use crate::api::neutron::Subnet;
use crate::api::pod_network::PodNetwork;
use crate::features::pods::controller::error::PodError;
use crate::features::pods::plan::options::network::{check_no_overlap, is_routed};
use crate::runtime::lock;

/// This is short, so that an operator who has just added a subnet to the router does not wait long.
const ROUTER_CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// Within this time, a pod that was allowed a range has it in its KuryrPort or has claimed it again.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(60);

/// The ranges, by network, that pods were recently allowed but that their KuryrPorts may not show yet.
#[derive(Default)]
pub struct RangeClaims(Mutex<HashMap<(Id, IpNet), Instant>>);

impl PodOptions<'_> {
    async fn subnets_on_the_router(&self) -> Result<Vec<Subnet>, PodError> {
        let neutron = &self.clients.neutron;
        let defaults = self.topology.defaults();
        let routers = match (&defaults.namespaces, defaults.shared_subnets().first()) {
            (Some(namespaces), _) => BTreeSet::from([namespaces.router.clone()]),
            (None, Some(subnet)) => neutron.routers_of(&subnet.id).await?,
            (None, None) => BTreeSet::new(),
        };
        Ok(neutron.subnets_on(&Vec::from_iter(routers)).await?)
    }

    /// Sets whether the network is on the pods' router. Returns `Ok(Err(..))` with an explanation if one of its subnets
    /// overlaps a range that is in use.
    pub async fn check_subnets(&self, network: &mut PodNetwork) -> Result<Result<(), String>, PodError> {
        let defaults = self.topology.defaults();
        let routed = self.subnets_on_the_router().await?;
        let services = self.topology.service_subnets().await?;
        network.chosen.routed = is_routed(&network.subnets, &routed);
        let elsewhere = |subnet: &&Subnet| subnet.network_id != network.id;
        let mut taken =
            Vec::from_iter(services.iter().chain(routed.iter().filter(elsewhere)).map(|subnet| subnet.cidr));
        if defaults.shared.as_ref().is_none_or(|shared| shared.id != network.id)
            && self.caches.kuryr_networks.by_index(network.id.as_str()).is_empty()
        {
            taken.extend(defaults.pod_ranges());
        }
        Ok(check_no_overlap(network, &taken))
    }

    /// Reserves the network's ranges. Fails if pods on another network have overlapping ranges, or are about to get
    /// them.
    pub fn claim_ranges(&self, network: &PodNetwork) -> Result<(), String> {
        let kuryr_ports = self.caches.kuryr_ports.all();
        let mut claims = lock(&self.range_claims.0);
        claims.retain(|_, since| since.elapsed() < CLAIM_TIMEOUT);
        let in_use = kuryr_ports.iter().flat_map(|kuryr_port| kuryr_port.readable_vifs()).map(|(_, vif)| &vif.network);
        let in_use = in_use.filter(|it| it.id != network.id).flat_map(|it| &it.subnets).map(|subnet| subnet.cidr);
        let claimed = claims.keys().filter(|(id, _)| *id != network.id).map(|(_, range)| *range);
        check_no_overlap(network, &Vec::from_iter(in_use.chain(claimed)))?;
        claims.extend(network.subnets.iter().map(|subnet| ((network.id.clone(), subnet.cidr), Instant::now())));
        Ok(())
    }

    pub async fn run_router_checks(&self) -> Infallible {
        loop {
            sleep(ROUTER_CHECK_INTERVAL).await;
            if let Err(error) = self.reconcile_routed_flags().await {
                debug!("The pods' router will be checked again. {error}");
            }
        }
    }

    /// Updates the `routed` flag in the KuryrPorts of pods on their own subnets. The nodes' routes and the Services'
    /// warnings are derived from that flag.
    async fn reconcile_routed_flags(&self) -> Result<(), PodError> {
        let mut kuryr_ports = self.caches.kuryr_ports.all();
        kuryr_ports.retain(|kuryr_port| kuryr_port.pod_options().class.subnets && !kuryr_port.status.vifs.is_empty());
        let subnets = if kuryr_ports.is_empty() { Vec::new() } else { self.subnets_on_the_router().await? };
        for kuryr_port in kuryr_ports {
            let routed = is_routed(&kuryr_port.pod_options().subnets, &subnets);
            if routed != kuryr_port.pod_options().class.routed {
                self.placement_cache.invalidate();
                let changes = json!({"status": {"choices": {"class": {"routed": routed}}}});
                let shard = Shard::of_node(&kuryr_port.spec.pod_node_name);
                let write = self.clients.kubernetes.update(&*kuryr_port, changes);
                if let Some(written) = self.shards.while_owning(shard, write).await {
                    self.caches.kuryr_ports.catch_up_with(&written?).await;
                }
            }
        }
        Ok(())
    }
}
