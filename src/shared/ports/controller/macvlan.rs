//! The driver `nested-macvlan`. A pod's port only reserves its addresses, and the VM's own port is allowed to send from
//! them.
//!
//! Each pod has a MAC address of its own where Neutron allows that. Since release 28, ML2/OVN does not, and all pods of
//! a node share the VM's MAC address through ipvlan. That includes the pods which run when the cloud is upgraded.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use kube::api::Patch;
use serde_json::json;
use tokio::time::sleep;
use tracing::{info, warn};

use super::PortBinder;
use super::error::PortError;
use super::parent_ports::{UnusableParent, allow_pairs, is_refused_for_mac, share_mac};
use crate::api::kuryr_node::KuryrNode;
use crate::api::membership::Shard;
use crate::api::neutron::Port;
use crate::api::plug::{Parent, Plug};
use crate::api::pod_network::Binding;
use crate::api::{Id, Mac, Object, ObjectKey};
use crate::framework::resync::Resync;
use crate::runtime::lock;
use crate::shared::ports::plan::nesting::{macvlan_macs, pairs_for};
use crate::shared::ports::plan::pod_network::binding;

/// Neutron 28.0.0 accepts a pair with another MAC address, which then lets nothing through. Only ML2/OVN has this
/// extension, and it came with that release.
const NEEDS_SHARED_MAC: &str = "router-enable-snat";
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

impl PortBinder<'_> {
    pub(super) async fn add_address_pairs(
        &self,
        node: &str,
        parent: &Parent,
        ports: &[&Port],
    ) -> Result<Vec<Binding>, PortError> {
        let allow = async |bindings: &[Binding]| {
            let pairs = Vec::from_iter(ports.iter().zip(bindings).flat_map(|(port, it)| pairs_for(port, it.mac)));
            allow_pairs(&self.clients.neutron, &parent.port, &pairs, self.settings.drivers.attempts).await
        };
        let mut bindings = Vec::from_iter(ports.iter().map(|port| binding(port, Plug::Macvlan {})));
        if !self.must_share_mac(node).await? {
            match allow(&bindings).await {
                Err(error) if is_refused_for_mac(&error) => {}
                outcome => return Ok(outcome?.map(|()| bindings)?),
            }
        }
        self.switch_to_ipvlan(node, parent).await?;
        bindings.iter_mut().for_each(|binding| binding.mac = parent.mac);
        Ok(allow(&bindings).await?.map(|()| bindings)?)
    }

    /// Whether the node's pods on its own network can have no MAC address but the VM's.
    pub async fn must_share_mac(&self, node: &str) -> Result<bool, PortError> {
        let is_shared =
            self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(node)).is_some_and(|it| it.spec.shared_mac);
        Ok(is_shared || self.clients.neutron.has_extension(NEEDS_SHARED_MAC).await?)
    }

    /// Tells the node to give its pods the VM's MAC address, and changes the pairs of those that run. The node is told
    /// first, so that a controller which starts in between knows what is left to do.
    async fn switch_to_ipvlan(&self, name: &str, parent: &Parent) -> Result<(), PortError> {
        let key = ObjectKey::cluster_wide(name);
        let node = self.caches.kuryr_nodes.get(&key).filter(|node| node.status.host.ipvlan == Some(true));
        if !node.ok_or_else(|| UnusableParent::NoIpvlan(parent.port.clone()))?.spec.shared_mac {
            let changes = Patch::Merge(json!({"spec": {"sharedMac": true}}));
            self.caches.kuryr_nodes.catch_up_with(&self.clients.kubernetes.patch(&key, changes).await?).await;
            info!("The pods on the network of node {name} share its MAC address from now on, as Neutron requires");
        }
        Ok(share_mac(&self.clients.neutron, &parent.port, &self.macvlan_macs(name, parent)).await?)
    }

    fn macvlan_macs(&self, node: &str, parent: &Parent) -> Vec<Mac> {
        macvlan_macs(self.caches.kuryr_ports.by_index(node).iter().map(|it| &**it), parent)
    }

    /// Notices that the cloud has been upgraded under running pods, whose pairs then block every change to their VM's
    /// port.
    pub(super) async fn run_macvlan_checks(&self) -> Infallible {
        // The nodes that have been dealt with in this round, each with what its KuryrNode said about ipvlan then.
        let mut checked = HashSet::new();
        let mut round = Resync::every(self.settings.drift_interval);
        loop {
            sleep(CHECK_INTERVAL).await;
            if round.is_due() {
                checked.clear();
                round.restart();
            }
            let mut blocked = std::mem::take(&mut *lock(&self.clients.neutron.blocked_parents));
            for node in self.caches.kuryr_nodes.all() {
                let Some(parent) = node.parent().filter(|it| !self.macvlan_macs(node.name(), it).is_empty()) else {
                    continue;
                };
                let is_blocked = blocked.remove(&parent.port);
                let is_due = self.shards.owns(Shard::of_node(node.name()))
                    && checked.insert((parent.port.clone(), node.status.host.ipvlan, node.spec.shared_mac));
                if (is_blocked || is_due)
                    && let Err(error) = self.check_macvlans(&node, parent, is_blocked).await
                {
                    let message = format!("The address pairs of running pods have not been changed yet. {error}");
                    self.clients.events.warn(node.reference(), error.reason(), message, error.request_id());
                    if matches!(error, PortError::OpenStack(_) | PortError::Kubernetes(_)) {
                        checked.retain(|(port, ..)| *port != parent.port);
                    }
                }
            }
            for parent in blocked {
                self.unblock(&parent).await;
            }
        }
    }

    async fn check_macvlans(&self, node: &KuryrNode, parent: &Parent, is_blocked: bool) -> Result<(), PortError> {
        if is_blocked || self.must_share_mac(node.name()).await? {
            self.switch_to_ipvlan(node.name(), parent).await?;
        }
        Ok(())
    }

    /// Changes the pairs of a VM on which no pod uses them, so that they can be removed one by one.
    async fn unblock(&self, parent: &Id) {
        if let Err(error) = share_mac(&self.clients.neutron, parent, &[]).await {
            warn!(port = %parent, "The address pairs of ended pods still block port {parent}. {error}");
        }
    }
}
