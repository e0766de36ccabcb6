//! Finds the Neutron port of each nested node, gives it a trunk if it needs one, and writes it into the KuryrNode for
//! the node's daemon.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::api::Object;
use futures::{StreamExt, stream};
use kube::api::Patch;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info};

use super::PortBinder;
use super::error::{PortCause, PortError};
use crate::api::ObjectKey;
use crate::api::kuryr_node::{KuryrNode, Nesting, Node};
use crate::api::membership::Shard;
use crate::api::neutron::{Port, Subnet};
use crate::api::plug::{Driver, Parent};
use crate::clients::openstack;
use crate::clients::openstack::Neutron;
use crate::runtime::lock;
use crate::shared::ports::plan::nesting::{SearchScope, nesting};

/// How long the result of a successful search is cached.
const REFRESH_INTERVAL: Duration = Duration::from_secs(600);
/// How long the result of a failed search is cached. An operator who has removed the cause should not have to wait
/// long.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(200);
const MAX_CONCURRENT_NODES: usize = 4;

#[derive(Default)]
pub struct Parents(Mutex<HashMap<String, CachedNesting>>);

#[derive(Clone)]
struct CachedNesting {
    nesting: Nesting,
    /// The addresses that the Node had at the time of the search.
    addresses: Vec<IpAddr>,
    until: Instant,
}

impl Parents {
    pub(super) fn invalidate_after(&self, node: &str, error: &PortError) {
        if matches!(error, PortError::Other(PortCause::UnusableParent(_))) {
            lock(&self.0).remove(node);
        }
    }
}

/// Returns the ports from which [`nesting`] picks the node's.
pub async fn possible_parents(neutron: &Neutron, node: &Node) -> Result<Vec<Port>, openstack::Error> {
    let mut ports: Vec<Port> = neutron.list_any("device_id", node.server.as_slice()).await?;
    // Each address needs its own call, because not all releases of Neutron treat several addresses in one call as
    // alternatives.
    for address in &node.addresses {
        ports.extend(neutron.list(&[("fixed_ips", &*format!("ip_address={address}"))]).await?);
    }
    ports.sort_by(|a, b| a.id.cmp(&b.id));
    ports.dedup_by(|a, b| a.id == b.id);
    Ok(ports)
}

impl PortBinder<'_> {
    pub async fn parent_of(&self, name: &str) -> Result<Parent, PortError> {
        let node = self
            .caches
            .node(name)
            .ok_or_else(|| PortError::Other(PortCause::NoParent(format!("Kubernetes has no node {name}."))))?;
        let nesting = self.nesting_of(&node, self.driver_of(name)?).await?;
        nesting.usable_parent().cloned().map_err(|error| PortError::Other(PortCause::NoParent(error.into())))
    }

    /// Returns the last known parent port, even if the node is gone or no longer nested.
    pub fn last_parent_of(&self, name: &str) -> Option<Parent> {
        let found = lock(&self.parents.0).get(name).and_then(|cached| cached.nesting.parent.clone());
        found.or_else(|| self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(name))?.parent().cloned())
    }

    async fn nesting_of(&self, node: &Node, driver: Driver) -> Result<Nesting, PortError> {
        let name = node.key().name;
        let is_valid = |it: &CachedNesting| {
            it.nesting.driver == driver && it.addresses == node.addresses && Instant::now() < it.until
        };
        if let Some(cached) = lock(&self.parents.0).get(&name).filter(|cached| is_valid(cached)) {
            return Ok(cached.nesting.clone());
        }
        let nesting = self.look_up_parent(node, driver).await?;
        let until = Instant::now() + if nesting.error.is_some() { RETRY_INTERVAL } else { REFRESH_INTERVAL };
        lock(&self.parents.0)
            .insert(name, CachedNesting { nesting: nesting.clone(), addresses: node.addresses.clone(), until });
        Ok(nesting)
    }

    async fn look_up_parent(&self, node: &Node, driver: Driver) -> Result<Nesting, PortError> {
        let defaults = self.topology.defaults();
        let mut subnets = Vec::new();
        let option = &self.settings.pods.node_subnets;
        for reference in &option.value {
            subnets.push(self.topology.find::<Subnet>(reference, &option.place).await?.identity.id);
        }
        let ports = possible_parents(&self.clients.neutron, node).await?;
        let scope = if subnets.is_empty() {
            SearchScope::Project(defaults.project.as_ref())
        } else {
            SearchScope::Subnets(&subnets)
        };
        let mut found = nesting(driver, node, &ports, &scope);
        // The first pod would get the trunk too, but this way a refusal shows on the node before any pod waits.
        let lacks_trunk = |parent: &Parent| ports.iter().any(|it| it.id == parent.port && it.trunk_details.is_none());
        if let Some(parent) = found.parent.clone().filter(lacks_trunk)
            && driver == Driver::NestedVlan
            && !node.is_unschedulable()
        {
            found.error = match self.add_to_trunk(&node.key().name, &parent, &[]).await {
                Err(PortError::Other(PortCause::UnusableParent(cause))) => Some(cause.to_string()),
                outcome => outcome.map(|_| None)?,
            };
        }
        Ok(found)
    }

    pub async fn run_parent_discovery(&self) -> Infallible {
        let mut changes = stream::select(self.caches.kuryr_nodes.changes(), self.caches.nodes.changes()).boxed();
        loop {
            let reconcile = async |kuryr_node: Arc<KuryrNode>| {
                if let Err(error) = self.reconcile_nesting(&kuryr_node).await {
                    debug!("Node {} will be reconciled again. {error}", kuryr_node.name());
                }
            };
            self.shards
                .while_owning(
                    Shard::Leader,
                    stream::iter(self.caches.kuryr_nodes.all()).for_each_concurrent(MAX_CONCURRENT_NODES, reconcile),
                )
                .await;
            let is_needed =
                |name: &str| self.caches.node(name).is_some() || !self.caches.kuryr_ports.by_index(name).is_empty();
            lock(&self.parents.0).retain(|name, _| is_needed(name));
            let _ = timeout(RETRY_INTERVAL, changes.next()).await;
            sleep(DEBOUNCE_INTERVAL).await;
        }
    }

    async fn reconcile_nesting(&self, kuryr_node: &KuryrNode) -> Result<(), PortError> {
        let name = kuryr_node.name();
        let Some(node) = self.caches.node(name) else { return Ok(()) };
        let emit_event = |error: &PortError| {
            self.clients.events.warn(kuryr_node.reference(), error.reason(), error.to_string(), error.request_id());
        };
        let wanted = match self.driver_of(name).inspect_err(emit_event)? {
            Driver::NeutronVif => None,
            driver => Some(self.nesting_of(&node, driver).await.inspect_err(emit_event)?),
        };
        wanted
            .iter()
            .flat_map(|it| it.error.clone())
            .for_each(|error| emit_event(&PortError::Other(PortCause::NoParent(error))));
        if kuryr_node.spec.nesting != wanted {
            let written =
                self.clients.kubernetes.patch(&node.key(), Patch::Merge(json!({"spec": {"nesting": wanted}}))).await?;
            self.caches.kuryr_nodes.catch_up_with(&written).await;
            if let Some(Nesting { driver, parent: Some(parent), .. }) = wanted {
                info!(
                    port = %parent.port,
                    "Node {name} is a VM with port {}, and has the driver {driver}", parent.port
                );
            }
        }
        Ok(())
    }
}
