//! What a pod chooses by its annotations: it is looked up, taken, and given back.

mod floating_ip;
pub mod hand_back;
mod lookup;
mod port_specs;
mod ranges;
mod resolve;
mod reused_ports;
mod running;
use std::collections::BTreeSet;
use std::sync::Mutex;

use self::lookup::Catalog;
use self::ranges::Claims;
use super::pod_ports::PodPorts;
use crate::api::ObjectKey;
use crate::config::ControllerSettings;
use crate::features::namespaces::controller::NetworkReconciler;
use crate::features::policy::controller::PolicyReconciler;
use crate::features::pools::controller::PoolManager;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::shards::Shards;
use crate::framework::wakeups::Wakeups;
use crate::shared::context::Context;
use crate::shared::ports::controller::PortBinder;
use crate::shared::ports::controller::held_addresses::HeldAddresses;
use crate::shared::topology::controller::Topology;

pub struct PodOptions<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    wakeups: &'a Wakeups,
    shards: &'a Shards,
    topology: &'a Topology,
    binder: &'a PortBinder<'a>,
    held_addresses: &'a HeldAddresses<'a>,
    pools: &'a PoolManager<'a>,
    networks: &'a NetworkReconciler<'a>,
    policies: &'a PolicyReconciler<'a>,
    ports: PodPorts<'a>,
    catalog: Catalog,
    claims: Claims,
    /// The StatefulSet ordinals whose ports wait for their next pods.
    idle_ordinals: Mutex<BTreeSet<ObjectKey>>,
}

impl<'a> PodOptions<'a> {
    pub fn new(
        context: &'a Context,
        binder: &'a PortBinder<'a>,
        held_addresses: &'a HeldAddresses<'a>,
        pools: &'a PoolManager<'a>,
        networks: &'a NetworkReconciler<'a>,
        policies: &'a PolicyReconciler<'a>,
        ports: PodPorts<'a>,
    ) -> Self {
        Self {
            settings: &context.settings,
            clients: &context.clients,
            caches: &context.caches,
            wakeups: &context.wakeups,
            shards: &context.shards,
            topology: &context.topology,
            binder,
            held_addresses,
            pools,
            networks,
            policies,
            ports,
            catalog: Catalog::default(),
            claims: Claims::default(),
            idle_ordinals: Mutex::default(),
        }
    }
}
