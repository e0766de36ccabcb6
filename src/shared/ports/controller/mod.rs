//! Makes a new port usable on its node, whichever driver the node has.
//!
//! [`PortBinder`] dispatches to `host.rs`, `vlan.rs` or `macvlan.rs`. For nested nodes, `parents.rs` finds the VM's
//! port, `parent_ports.rs` changes it, and `trunks.rs` deletes its trunk. `creation.rs` creates ports, `lookups.rs`
//! polls them, and `kuryr_ports.rs` passes the result to the daemon. `held_addresses.rs` and `unknown_outcomes.rs`
//! track the addresses and calls that still need care.

mod creation;
pub mod error;
pub mod held_addresses;
mod host;
mod kuryr_ports;
mod lookups;
mod macvlan;
pub mod parent_ports;
pub mod parents;
mod trunks;
mod unknown_outcomes;
mod vlan;

use std::convert::Infallible;

use self::creation::Rooms;
use self::error::{PortCause, PortError};
use self::lookups::Lookups;
use self::parents::Parents;
use self::unknown_outcomes::UnknownOutcomes;
use super::plan::nesting::driver_of;
use super::plan::pod_network::{BindingTarget, binding};
use crate::api::neutron::Port;
use crate::api::plug::Driver;
use crate::api::pod_network::Binding;
use crate::config::ControllerSettings;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::shards::Shards;
use crate::shared::context::Context;
use crate::shared::topology::controller::Topology;

/// Makes a new port usable on its node, for pods, pools and the nodes themselves.
pub struct PortBinder<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    shards: &'a Shards,
    topology: &'a Topology,
    parents: Parents,
    rooms: Rooms,
    pub lookups: Lookups,
    pub unknown_outcomes: UnknownOutcomes,
}

impl<'a> PortBinder<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self {
            settings: &context.settings,
            clients: &context.clients,
            caches: &context.caches,
            shards: &context.shards,
            topology: &context.topology,
            parents: Parents::default(),
            rooms: Rooms::default(),
            lookups: Lookups::default(),
            unknown_outcomes: UnknownOutcomes::default(),
        }
    }

    pub async fn run_background_tasks(&self) -> Infallible {
        tokio::select! {
            never = self.lookups.run_batches(&self.clients.neutron) => never,
            never = self.run_parent_discovery() => never,
            never = self.run_trunk_removal() => never,
            never = Box::pin(self.run_macvlan_checks()) => never,
        }
    }

    pub fn driver_of(&self, node: &str) -> Result<Driver, PortError> {
        let settings = &self.settings.drivers;
        match self.caches.node(node) {
            Some(node) => Ok(driver_of(&node, settings)?),
            None if settings.by_label => Err(PortError::Other(PortCause::NoParent(format!(
                "Kubernetes has no node {node}, whose label would name its driver."
            )))),
            None => Ok(settings.default),
        }
    }

    pub async fn binding_target(&self, node: &str, driver: Driver) -> Result<BindingTarget, PortError> {
        match driver.is_nested() {
            true => Ok(BindingTarget::nested(driver, self.parent_of(node).await?)),
            false => Ok(BindingTarget::Host(self.neutron_host(node))),
        }
    }

    /// Finishes binding ports that were created for `target`, and returns how the node must plug each one. The call is
    /// idempotent. The outer error affects all ports and is worth a retry, while an inner error concerns one port.
    pub async fn bind(
        &self,
        node: &str,
        target: &BindingTarget,
        ports: &[&Port],
    ) -> Result<Vec<Result<Binding, PortError>>, PortError> {
        if ports.is_empty() {
            return Ok(Vec::new());
        }
        let forget_parent = |error: &PortError| self.parents.invalidate_after(node, error);
        let plugs = match target {
            BindingTarget::Host(host) => self.plug_on_host(node, host, ports).await,
            BindingTarget::Trunk(parent) => {
                self.add_to_trunk(node, parent, ports).await.inspect_err(forget_parent)?.into_iter().map(Ok).collect()
            }
            BindingTarget::AddressPairs(parent) => {
                let bindings = Box::pin(self.add_address_pairs(node, parent, ports)).await;
                return Ok(bindings.inspect_err(forget_parent)?.into_iter().map(Ok).collect());
            }
        };
        Ok(ports.iter().zip(plugs).map(|(port, plug)| Ok(binding(port, plug?))).collect())
    }

    pub async fn tag(&self, port: &Port) -> Result<(), PortError> {
        Ok(self.clients.neutron.tag::<Port>(&port.id, &port.tags, &self.settings.pods.resource_tags).await?)
    }
}
