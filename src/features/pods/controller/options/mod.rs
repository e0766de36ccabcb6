//! The controller's half of the pod options.
//!
//! `resolve` turns a pod's annotations into `ResolvedOptions`, using `lookup` to find resources and `ranges` to check
//! subnets. `running` covers a running pod that has lost its KuryrPort. `port_specs` derives the ports to create.
//! `reused_ports`, `floating_ip` and [`restore_port`] acquire and release what the options ask for.

mod floating_ip;
mod lookup;
mod port_specs;
mod ranges;
mod resolve;
pub mod restore_port;
mod reused_ports;
mod running;

use std::collections::BTreeSet;
use std::sync::Mutex;

use self::lookup::PlacementCache;
use self::ranges::RangeClaims;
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

/// Resolves a pod's annotations against Neutron and its namespace's grants. It also acquires and releases what they ask
/// for, such as a borrowed port, a lasting address or a floating IP.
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
    placement_cache: PlacementCache,
    range_claims: RangeClaims,
    /// The StatefulSet ordinals that have no pod at the moment, but whose ports are kept.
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
            placement_cache: PlacementCache::default(),
            range_claims: RangeClaims::default(),
            idle_ordinals: Mutex::default(),
        }
    }
}
