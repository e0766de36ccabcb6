//! The controller's half of the pools. A pod claims and releases a warm port without a call to OpenStack, and each pool
//! is refilled separately in the background.
//!
//! - `claim` has the calls that the pod reconciler makes, and `offers` lets the nodes choose ports themselves.
//! - `reconcile` is one pass over one pool, and `assessment` works out what it must do.
//! - `jobs` runs the part of that which needs Neutron, with the calls in `ports`.
//! - `capacity` divides the budget of idle ports, the addresses and the quota among the pools.
//! - `look_ahead` finds the pods that are about to need a pool.
//! - `check` compares idle ports with Neutron.
//! - `takeover` adopts the idle ports of the Python Kuryr.

mod assessment;
mod capacity;
mod check;
mod claim;
mod jobs;
mod look_ahead;
mod offers;
mod ports;
mod reconcile;
mod takeover;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use futures::future::LocalBoxFuture;
use litemap::LiteMap;
use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use self::capacity::Capacities;
use self::jobs::JobQueues;
use self::look_ahead::Upcoming;
use super::plan::class::{has_applied_driver, has_class, pool_name};
use super::plan::jobs::Jobs;
use super::plan::port_state::{PoolView, PortState};
use super::plan::sizing::Demand;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool, PoolPortChange, Summary};
use crate::api::membership::Shard;
use crate::api::notices::WarningEvent;
use crate::api::pod_network::PodNetwork;
use crate::api::{Id, Object, ObjectKey, SharedStr};
use crate::clients::openstack;
use crate::config;
use crate::config::ControllerSettings;
use crate::features::namespaces::controller::NetworkReconciler;
use crate::features::policy::controller::PolicyReconciler;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::error::ReconcileError;
use crate::framework::queue::Queue;
use crate::framework::shards::Shards;
use crate::framework::wakeups::Wakeups;
use crate::runtime::{Backoff, lock};
use crate::shared::context::Context;
use crate::shared::ports::controller::PortBinder;
use crate::shared::ports::controller::error::PortError;
use crate::shared::ports::controller::held_addresses::HeldAddresses;
use crate::shared::topology::controller::Topology;
use crate::shared::topology::plan::projects::is_allowed;

/// Only people and `kuryrctl` read the counts in a pool's status, so one delayed write can cover a burst of changes.
const STATUS_UPDATE_INTERVAL: Duration = Duration::from_secs(1);
/// Policies and namespaces often change in bulk, and each change requeues every pool.
const MIN_REQUEUE_INTERVAL: Duration = Duration::from_secs(1);
/// A search through all pools is followed by a pause this many times as long as it took.
const GROUP_WATCH_PAUSE_FACTOR: u32 = 50;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolKey {
    name: SharedStr,
    node: SharedStr,
}

impl PoolKey {
    pub fn of(pool: &KuryrPortPool) -> Self {
        Self { name: pool.name().into(), node: pool.spec.node_name.clone() }
    }

    fn object(&self) -> ObjectKey {
        ObjectKey::cluster_wide(&self.name)
    }
}

impl fmt::Display for PoolKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// What the controller keeps in memory about one pool. Losing it in a restart does no harm.
#[derive(Default)]
struct PoolState {
    /// The pods that will get a port from this pool, and have none yet.
    waiting: BTreeSet<ObjectKey>,
    /// The class of the pods that need the pool. The pool is created from it if it does not exist yet.
    class: Option<Box<PodNetwork>>,
    /// When to create the pool although no pod waits for it, because running pods have its class.
    prepare_at: Option<Instant>,
    /// The ports that were picked for pods whose KuryrPorts the cache may not show yet.
    reserved: LiteMap<ObjectKey, Claim>,
    /// When the refill was first postponed.
    deferred_since: Option<Instant>,
    demand: Option<Demand>,
    /// The number of idle ports that the pool wants, for its status.
    wanted: Option<usize>,
    /// Each port's generation and state, and the time since which it has had both.
    state_since: LiteMap<Id, (u64, PortState, Instant)>,
    jobs: Jobs,
    is_being_deleted: bool,
    /// Retired ports that Neutron has refused to delete, and when.
    undeletable: LiteMap<Id, Instant>,
    /// How many times in a row ports have timed out while warming.
    failed_rounds: u32,
    /// The pool's last error, which the waiting pods get as an Event.
    error: Option<WarningEvent>,
    /// When the pool may call Neutron again after an error. It is kept here because a busy pool is requeued all the
    /// time, which must not cut its back-off short.
    backoff: Option<Box<(Instant, Backoff)>>,
}

impl PoolState {
    /// Frees what only a pool with waiting pods needs. A large cluster has a pool for every few pods, and an emptied
    /// collection keeps its allocation.
    fn shrink(&mut self) {
        if self.waiting.is_empty() {
            (self.waiting, self.class, self.prepare_at) = (BTreeSet::new(), None, None);
        }
        if self.reserved.is_empty() {
            self.reserved = LiteMap::new();
        }
        self.jobs.running.shrink_to_fit();
    }
}

/// The pool in which a pod waits for a port or has reserved one.
struct PortRequest {
    pool: PoolKey,
    since: Instant,
}

/// Finds out whether this cluster ran the Python Kuryr before. It is a callback because only the collector knows, and
/// the collector imports this module.
pub type FindTakeover<'a> = &'a dyn Fn() -> LocalBoxFuture<'a, Result<bool, openstack::Error>>;

/// Keeps every node's KuryrPortPools filled with warm ports, and assigns those ports to pods.
pub struct PoolManager<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    wakeups: &'a Wakeups,
    shards: &'a Shards,
    topology: &'a Topology,
    binder: &'a PortBinder<'a>,
    held_addresses: &'a HeldAddresses<'a>,
    networks: &'a NetworkReconciler<'a>,
    policies: &'a PolicyReconciler<'a>,
    pool_settings: &'a watch::Receiver<config::Pools>,
    find_takeover: FindTakeover<'a>,
    queue: Queue<PoolKey>,
    states: Mutex<HashMap<PoolKey, Box<PoolState>>>,
    job_queues: JobQueues,
    requests: Mutex<HashMap<ObjectKey, PortRequest>>,
    upcoming: Mutex<HashMap<PoolKey, Upcoming>>,
    /// The nodes whose pools have just gained a pod, and until when their refills wait.
    busy_nodes: Mutex<HashMap<SharedStr, Instant>>,
    /// The pools that have a port which is unavailable only because it is still a load balancer's member.
    blocked_by_members: Mutex<HashSet<PoolKey>>,
    /// The pods that wait for an address, for quota or for something else that the next released port may free.
    pub pods_awaiting_release: Mutex<BTreeSet<ObjectKey>>,
    capacities: Mutex<Capacities>,
    remeasure: Notify,
    /// Only one pool at a time takes over the Python Kuryr's ports, so that no two pools take the same port.
    takeover_lock: tokio::sync::Mutex<()>,
    /// Whether this cluster ran the Python Kuryr before.
    was_taken_over: OnceCell<bool>,
    status_updates_due: Mutex<HashSet<PoolKey>>,
    status_update_needed: Notify,
}

impl<'a> PoolManager<'a> {
    pub fn new(
        context: &'a Context,
        binder: &'a PortBinder<'a>,
        held_addresses: &'a HeldAddresses<'a>,
        networks: &'a NetworkReconciler<'a>,
        policies: &'a PolicyReconciler<'a>,
        find_takeover: FindTakeover<'a>,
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
            networks,
            policies,
            pool_settings: &context.pool_settings,
            find_takeover,
            queue: Queue::default(),
            states: Mutex::default(),
            job_queues: JobQueues::default(),
            requests: Mutex::default(),
            upcoming: Mutex::default(),
            busy_nodes: Mutex::default(),
            blocked_by_members: Mutex::default(),
            pods_awaiting_release: Mutex::default(),
            capacities: Mutex::default(),
            remeasure: Notify::default(),
            takeover_lock: tokio::sync::Mutex::default(),
            was_taken_over: OnceCell::default(),
            status_updates_due: Mutex::default(),
            status_update_needed: Notify::default(),
        }
    }

    /// Returns the key of this class's pool on this node, whether or not the pool exists yet. Returns `None` if the
    /// node's driver has no pools, or its daemon is not ready for them.
    fn pool_of(&self, node: &str, class: &PodNetwork) -> Option<PoolKey> {
        let driver = self.binder.driver_of(node).ok().filter(|driver| self.settings.drivers.pooled.contains(driver))?;
        let kuryr_node =
            self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(node)).filter(|it| has_applied_driver(it, driver))?;
        Some(PoolKey { name: pool_name(&kuryr_node, class)?.into(), node: node.into() })
    }

    /// Returns the key of the node's default pool, which is the only pool that is created before a pod asks for it.
    fn default_pool(&self, node: &str) -> Option<PoolKey> {
        self.pool_of(node, self.topology.defaults().default_network()?)
    }

    /// Returns the class with its current network details, if a new pod of that class would use this pool.
    fn class_if_served(&self, key: &PoolKey, class: &PodNetwork) -> Option<PodNetwork> {
        self.current_class(class).filter(|current| self.pool_of(&key.node, current).as_ref() == Some(key))
    }

    /// Returns the pool's current class, or `None` if the pool takes no new pods.
    fn served_class(&self, pool: &KuryrPortPool) -> Option<PodNetwork> {
        let key = PoolKey::of(pool);
        let default = || self.topology.defaults().default_network().and_then(|class| self.class_if_served(&key, class));
        let class = pool.spec.network.as_ref().map_or_else(default, |class| self.class_if_served(&key, class));
        class.filter(|_| !pool.is_terminating())
    }

    /// Returns the KuryrPorts that hold ports on this node. A KuryrPort whose pod and namespace are both gone is left
    /// out, because it can never be deleted.
    fn kuryr_ports_on(&self, node: &str) -> Vec<Arc<KuryrPort>> {
        let mut kuryr_ports = self.caches.kuryr_ports.by_index(node);
        kuryr_ports.retain(|kuryr_port| {
            self.caches.has_namespace(&kuryr_port.metadata.namespace)
                || self.caches.pods.by_names(kuryr_port.names()).is_some()
        });
        kuryr_ports
    }

    fn view<'p>(&self, pool: &'p KuryrPortPool) -> PoolView<'p> {
        let kuryr_ports = self.kuryr_ports_on(&pool.spec.node_name);
        let reserved: Vec<_> = self
            .with_state(&PoolKey::of(pool), |state| state.reserved.values().map(|claim| claim.port.clone()).collect());
        let mut view =
            PoolView::new(pool, kuryr_ports.iter().flat_map(|kuryr_port| kuryr_port.ports()).chain(reserved));
        view.hold_orphan_members(|address| self.held_addresses.is_orphan_member(address));
        view.hold_members(|address| self.held_addresses.may_be_recorded_member(address));
        if view.holds_members() {
            lock(&self.blocked_by_members).insert(PoolKey::of(pool));
        }
        view
    }

    /// Requeues the pools that were waiting for a load balancer to drop a member, and their waiting pods.
    async fn run_address_release_watch(&self) -> Infallible {
        tokio::join!(
            self.caches.kuryr_load_balancers.wait_until_synced(),
            self.caches.kuryr_ingresses.wait_until_synced()
        );
        let mut releases = self.held_addresses.releases().boxed();
        loop {
            releases.next().await;
            for pool in std::mem::take(&mut *lock(&self.blocked_by_members)) {
                self.wake_waiting_pods(&pool);
                self.queue.push(pool);
            }
        }
    }

    /// Requeues the pools whose security groups have caught up with their policies, because that changes their offers.
    async fn run_group_watch(&self) -> Infallible {
        loop {
            let groups = self.policies.next_progressed_groups().await;
            let began = Instant::now();
            let has_one = |class: &PodNetwork| class.security_groups.iter().any(|id| groups.contains(id));
            let pools = self.caches.pools.all();
            let concerned = pools.iter().filter(|pool| pool.spec.network.as_ref().is_some_and(has_one));
            concerned.for_each(|pool| self.queue.push(PoolKey::of(pool)));
            sleep(began.elapsed() * GROUP_WATCH_PAUSE_FACTOR).await;
        }
    }

    pub(super) async fn apply_changes(
        &self,
        pool: &KuryrPortPool,
        changes: &[PoolPortChange],
    ) -> Result<(), PortError> {
        if !changes.is_empty() {
            let written = self.clients.kubernetes.json_patch(&pool.key(), pool.patch(changes)).await?;
            self.caches.pools.catch_up_with(&written).await;
        }
        Ok(())
    }

    pub async fn work(&self, stopping: &CancellationToken) {
        tokio::join!(self.queue.run("pools", stopping, |pool| self.reconcile_pool(pool)), self.run_jobs(stopping));
    }

    /// Requeues the pools that list one of the pod's ports or have its class. A node may have dozens of others.
    pub fn kuryr_port_changed(&self, kuryr_port: &KuryrPort) {
        let is_concerned = |pool: &&Arc<KuryrPortPool>| {
            kuryr_port.ports().any(|port| pool.spec.ports.contains_key(&port))
                || pool.spec.network.as_ref().is_some_and(|class| has_class(kuryr_port, class))
        };
        let pools = self.caches.pools.by_index(&kuryr_port.spec.pod_node_name);
        // A KuryrPort that has just lost its port no longer says which pool that came from.
        let has_no_port = kuryr_port.ports().next().is_none();
        pools
            .iter()
            .filter(|pool| has_no_port || is_concerned(pool))
            .for_each(|pool| self.queue.push(PoolKey::of(pool)));
    }

    fn pool_settings(&self) -> config::Pools {
        self.pool_settings.borrow().clone()
    }

    pub fn pool_changed(&self, pool: &KuryrPortPool) {
        let key = PoolKey::of(pool);
        self.wake_waiting_pods(&key);
        self.wake_reported_pods(pool);
        self.queue.push(key);
    }

    /// Makes the pool search Neutron for its ports that it does not list. The collector leaves this to the pool,
    /// because only the pool knows whether one of its create calls is still in flight.
    pub fn invalidate_pool(&self, name: &str) {
        let key = self.caches.pools.get(&ObjectKey::cluster_wide(name)).map(|pool| PoolKey::of(&pool));
        if let Some(key) = key.filter(|key| self.shards.owns(Shard::of_node(&key.node))) {
            self.with_state(&key, |state| {
                state.jobs.doubt_list();
                state.jobs.has_orphans = true;
            });
            self.queue.push(key);
        }
    }

    pub fn shards_moved(&self, moved: &BTreeSet<Shard>) {
        let is_lost = |shard: Shard| moved.contains(&shard) && !self.shards.owns(shard);
        lock(&self.states).retain(|key, _| !is_lost(Shard::of_node(&key.node)));
        let nodes = self.caches.kuryr_nodes.all();
        let pools = self.caches.pools.all();
        let names = nodes.iter().map(|node| node.name()).chain(pools.iter().map(|pool| &*pool.spec.node_name));
        let names = BTreeSet::from_iter(names.filter(|name| moved.contains(&Shard::of_node(name))));
        names.into_iter().flat_map(|name| self.pools_of(name)).for_each(|key| self.queue.defer(key));
    }

    pub fn enqueue_pools_of(&self, node: &str) {
        self.pools_of(node).into_iter().for_each(|key| self.queue.push(key));
    }

    /// Returns the node's existing pools, and its default pool even if that does not exist yet.
    fn pools_of(&self, node: &str) -> Vec<PoolKey> {
        let existing = self.caches.pools.by_index(node);
        existing.iter().map(|pool| PoolKey::of(pool)).chain(self.default_pool(node)).collect()
    }

    fn wake_waiting_pods(&self, key: &PoolKey) {
        let states = lock(&self.states);
        states
            .get(key)
            .into_iter()
            .flat_map(|state| &state.waiting)
            .for_each(|pod| self.wakeups.pods.push(pod.clone()));
    }

    fn schedule_status_update(&self, key: &PoolKey) {
        lock(&self.status_updates_due).insert(key.clone());
        self.status_update_needed.notify_one();
    }

    /// Runs the loops that do not belong to a single pool.
    pub async fn run_background_tasks(&self) -> Infallible {
        let requeue_on_class_changes = async {
            loop {
                self.caches
                    .kuryr_nodes
                    .all()
                    .iter()
                    .for_each(|node| self.enqueue_pools_of(&ObjectKey::of(&node.metadata).name));
                sleep(MIN_REQUEUE_INTERVAL).await;
                tokio::select! {
                    () = self.wakeups.classes_changed.notified() => {}
                    () = self.held_addresses.orphan_member_found.notified() => {}
                }
            }
        };
        tokio::select! {
            never = requeue_on_class_changes => never,
            never = self.run_address_release_watch() => never,
            never = self.run_group_watch() => never,
            never = self.run_look_ahead(), if self.settings.pools.enabled => never,
            never = self.run_port_checks() => never,
            never = self.run_capacity_checks() => never,
            never = self.run_status_updates() => never,
        }
    }

    /// Writes the counts into the pools' statuses. This is separate from reconciling, because a pass may be waiting for
    /// Neutron.
    async fn run_status_updates(&self) -> Infallible {
        loop {
            self.status_update_needed.notified().await;
            sleep(STATUS_UPDATE_INTERVAL).await;
            let due = std::mem::take(&mut *lock(&self.status_updates_due));
            for key in due {
                let Some(pool) = self.caches.pools.get(&key.object()) else { continue };
                let counted = self.view(&pool).summary();
                let is_ending = self.served_class(&pool).is_none();
                let summary = self.with_state(&key, |state| Summary {
                    ready: if pool.belongs_to_cluster(&self.clients.cluster_id) { counted.ready } else { Some(0) },
                    wanted: state.wanted.or(counted.wanted),
                    ending: is_ending.then_some(true),
                    error: state.error.as_ref().map(|complaint| complaint.message.clone()),
                    ..counted
                });
                if summary == pool.status.summary {
                    continue;
                }
                let object = key.object();
                let shard = Shard::of_node(&key.node);
                let write = self.clients.kubernetes.set_status::<KuryrPortPool>(&object, summary);
                if let Some(Err(error)) = self.shards.while_owning(shard, write).await {
                    debug!("The counts of pool {key} are not written yet. {error}");
                    self.schedule_status_update(&key);
                }
            }
        }
    }

    /// Returns the class with the current details of its network, or `None` if no new pod can have this class.
    pub(super) fn current_class(&self, class: &PodNetwork) -> Option<PodNetwork> {
        let defaults = self.topology.defaults();
        let projects = &self.settings.projects;
        let of_namespace = self.caches.kuryr_networks.by_index(class.id.as_str());
        let network = match defaults.default_network() {
            _ if of_namespace.iter().any(|it| !self.caches.has_namespace(it.namespace())) => return None,
            _ if class.chosen.subnets && of_namespace.iter().any(|it| it.status.network.is_none()) => return None,
            _ if class.chosen.subnets => class.clone(),
            Some(shared) => shared.clone(),
            None => of_namespace.iter().find_map(|it| it.status.network.clone())?,
        };
        let may_be_named = |project| projects.of_pods && is_allowed(project, projects, defaults.project.as_ref());
        let has_project = class.project == defaults.project || class.project.as_ref().is_some_and(may_be_named);
        let PodNetwork { project, security_groups, chosen, .. } = class.clone();
        let current = PodNetwork { project, security_groups, chosen, ..network };
        (has_project && self.policies.could_assign(&class.chosen, &class.security_groups)).then_some(current)
    }

    /// Called when Neutron has refused a port of this class. After a 404, somebody may have deleted the network or a
    /// security group, so they are all fetched again.
    pub fn invalidate_class<C>(&self, class: &PodNetwork, error: &ReconcileError<C>) {
        if matches!(error, ReconcileError::OpenStack(error) if error.is_not_found()) {
            self.networks.invalidate(&class.id);
            self.wakeups.pod_options_outdated.store(true, Ordering::Relaxed);
            self.policies.invalidate(&class.security_groups);
        }
    }

    fn with_state<T>(&self, key: &PoolKey, access: impl FnOnce(&mut PoolState) -> T) -> T {
        access(lock(&self.states).entry(key.clone()).or_default())
    }
}
