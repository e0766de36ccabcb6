//! Divides the cluster's budget of idle ports among the pools, and likewise the remaining addresses and port quota, so
//! that idle ports never keep a pod or a VM from getting a port.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use super::{PoolKey, PoolManager};
use crate::api::Id;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::neutron::Capacity;
use crate::api::pod_network::PodNetwork;
use crate::clients::openstack::Error;
use crate::features::pools::plan::sizing::{
    Role, USUAL_PER_NODE, capacity, cluster_budget, is_ample, room_in, share, within_estimate, within_pod_limit,
};
use crate::runtime::lock;

const MEASURE_INTERVAL: Duration = Duration::from_secs(60);
/// While there is ample room, it is measured only after this many intervals.
const INTERVALS_WITH_AMPLE_ROOM: u32 = 5;
const MIN_MEASURE_INTERVAL: Duration = Duration::from_secs(3);
/// A limit that Neutron shows only by refusing a port is believed for this long.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(1800);
/// A pool that holds this many idle ports does so by its budget, which takes at most half of the room. While a share
/// stays at least this large, a change to it does not requeue the pools.
const LARGE_SHARE: usize = 64;

/// A project and a network, of which at least one is not the default. Their limits are separate from the cluster's, and
/// Neutron is not asked for them.
type Scope = (Option<Id>, Id);

/// What one pool needs.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub in_use: usize,
    /// The number of pods for which the pool has no port.
    pub waiting: usize,
    /// Whether the pool cannot get ports at the moment, so that other pools gain nothing by waiting for it.
    pub is_failing: bool,
    pub keeps_spares: bool,
}

impl Load {
    fn served_soon(&self) -> usize {
        if self.is_failing { 0 } else { self.waiting }
    }
}

/// Neutron has had no room for more ports in the default project or network.
#[derive(Clone, Copy)]
struct Refusal {
    /// The most ports that all pools together could have.
    limit: usize,
    is_by_quota: bool,
    at: Instant,
}

/// How many idle ports one pool may have.
#[derive(Clone, Copy)]
pub struct Allowance {
    /// Its part of the cluster's budget.
    pub budget: usize,
    /// Its part of the remaining addresses and quota.
    pub share: usize,
}

/// The port capacity that the pools draw on.
#[derive(Default)]
pub struct Capacities {
    is_measured: bool,
    /// The capacity of the default project and network. Every pool counts against it, and the nodes share it.
    cluster: SharedCapacity,
    refusal: Option<Refusal>,
    /// Each of these is shared by the pools in its scope.
    scopes: HashMap<Scope, SharedCapacity>,
    /// What each default pool gets of the budget that the other pools leave.
    default_budget: Option<usize>,
}

#[derive(Default)]
struct SharedCapacity {
    capacity: Option<usize>,
    /// Whether the capacity leaves out the addresses that VMs have, because Neutron does not say how many those are.
    is_estimate: bool,
    /// For each pool, its load and the idle ports that it takes from the budget before the default pools get theirs.
    /// The next four fields are running totals, because every pass needs them.
    loads: HashMap<PoolKey, (Load, usize)>,
    pods: usize,
    waiting: usize,
    served_soon: usize,
    taken: usize,
    share: Option<usize>,
}

impl SharedCapacity {
    fn set_load(&mut self, key: &PoolKey, load: Option<(Load, usize)>) {
        let old = match load {
            Some(load) => self.loads.insert(key.clone(), load),
            None => self.loads.remove(key),
        };
        let ((old, took), (new, takes)) = (old.unwrap_or_default(), load.unwrap_or_default());
        self.pods = self.pods + new.in_use + new.waiting - old.in_use - old.waiting;
        self.waiting = self.waiting + new.waiting - old.waiting;
        self.served_soon = self.served_soon + new.served_soon() - old.served_soon();
        self.taken = self.taken + takes - took;
    }

    fn budget(&self, nodes: usize) -> usize {
        let room = self.capacity.map(|capacity| capacity.saturating_sub(self.pods));
        let budget = cluster_budget(nodes, room);
        room.filter(|_| self.is_estimate).map_or(budget, |room| within_estimate(budget, nodes, room))
    }

    fn has_budget_to_spare(&self, nodes: usize) -> bool {
        self.budget(nodes) > nodes * USUAL_PER_NODE
    }

    fn lower_to(&mut self, at_most: usize) {
        self.capacity = Some(self.capacity.unwrap_or(usize::MAX).min(at_most));
    }
}

impl PoolManager<'_> {
    fn scope_of(&self, class: &PodNetwork) -> Option<Scope> {
        let defaults = self.topology.defaults();
        let is_default =
            class.project == defaults.project && defaults.default_network().is_some() && !class.chosen.subnets;
        (!is_default).then(|| (class.project.clone(), class.id.clone()))
    }

    /// Stores the pool's load. Returns how many idle ports it may have, if that is known yet.
    pub(super) fn update_load(&self, pool: &KuryrPortPool, role: Role, load: Load) -> Option<Allowance> {
        let key = PoolKey::of(pool);
        let settings = &self.pool_settings();
        let has_default = !self.settings.pods.per_namespace;
        let special = self.caches.pools.by_index(&key.node).len().saturating_sub(has_default.into());
        let nodes = self.caches.kuryr_nodes.count().max(1);
        let mut capacities = lock(&self.capacities);
        // With a network for each namespace, a large cluster has many pools, and each keeps only one idle port.
        let is_shared_out = has_default || capacities.cluster.has_budget_to_spare(nodes);
        let node_budget = if is_shared_out { capacities.cluster.budget(nodes) / nodes } else { 0 };
        let special_budget = role.part_of(node_budget, special, has_default);
        let takes =
            if role != Role::Default && load.keeps_spares { role.at_rest(settings, special_budget).0 } else { 0 };
        capacities.cluster.set_load(&key, Some((load, takes)));
        let mut part = self.update_node_share(&mut capacities).map(|share| role.part_of(share, special, has_default));
        if let Some((class, scope)) = pool.spec.network.as_ref().and_then(|class| Some((class, self.scope_of(class)?)))
        {
            let shared = capacities.scopes.entry(scope).or_default();
            shared.set_load(&key, Some((load, takes)));
            if (!has_default || class.chosen.subnets)
                && let Some(room) = capacity(&room_in(class), 0, settings.reserve)
            {
                shared.lower_to(room);
            }
            let share = self.update_share(shared, shared.loads.len());
            part = part.map(|part| part.min(share));
        }
        let budget = match role {
            Role::Default => {
                let max_pods = self.caches.node(&key.node).and_then(|node| node.max_pods);
                within_pod_limit(
                    capacities.default_budget?,
                    max_pods,
                    self.caches.kuryr_ports.by_index(&key.node).len(),
                )
            }
            Role::Special { .. } => special_budget,
        };
        Some(Allowance { budget, share: part? })
    }

    pub(super) fn does_any_pod_wait(&self) -> bool {
        lock(&self.capacities).cluster.served_soon > 0
    }

    /// Whether the cluster is so small that its budget is more than its nodes usually have.
    pub(super) fn has_budget_to_spare(&self) -> bool {
        let nodes = self.caches.kuryr_nodes.count();
        self.pool_settings().min.is_none() && lock(&self.capacities).cluster.has_budget_to_spare(nodes)
    }

    pub(super) fn remove_load(&self, key: &PoolKey) {
        let mut capacities = lock(&self.capacities);
        capacities.cluster.set_load(key, None);
        capacities.scopes.retain(|_, shared| {
            shared.set_load(key, None);
            !shared.loads.is_empty()
        });
        self.update_node_share(&mut capacities);
    }

    fn update_node_share(&self, capacities: &mut Capacities) -> Option<usize> {
        let Capacities { is_measured: true, cluster, default_budget, .. } = capacities else { return None };
        let nodes = self.caches.kuryr_nodes.count();
        let new = share(Some(cluster.budget(nodes)), cluster.taken, nodes, *default_budget);
        if default_budget.replace(new) != Some(new) {
            cluster.loads.keys().for_each(|key| self.queue.push(key.clone()));
        }
        Some(self.update_share(cluster, nodes))
    }

    fn update_share(&self, shared: &mut SharedCapacity, among: usize) -> usize {
        let new = share(shared.capacity, shared.pods, among, shared.share);
        let old = shared.share.replace(new);
        if old != Some(new) && old.min(Some(new)) < Some(LARGE_SHARE) {
            shared.loads.keys().for_each(|key| self.queue.push(key.clone()));
        }
        new
    }

    fn pooled_ports(&self, is_counted: impl Fn(&KuryrPortPool) -> bool) -> usize {
        self.caches.pools.all().iter().filter(|pool| is_counted(pool)).map(|pool| pool.spec.ports.len()).sum()
    }

    /// Lowers the capacity after Neutron had no room for `count` more ports. This is the only way to learn the limit if
    /// the cloud does not let Kuryr query it.
    pub(super) fn lower_capacity(&self, class: &PodNetwork, count: usize, is_quota_error: bool) {
        let defaults = self.topology.defaults();
        let is_on_default_subnets = defaults.default_network().is_some() && !class.chosen.subnets;
        let is_cluster_limit = if is_quota_error { class.project == defaults.project } else { is_on_default_subnets };
        let scope = self.scope_of(class).filter(|_| !is_cluster_limit);
        let is_in_scope = |pool: &KuryrPortPool| pool.spec.network.as_ref().and_then(|it| self.scope_of(it)) == scope;
        let at_most = (self.pooled_ports(|pool| scope.is_none() || is_in_scope(pool)) + count).saturating_sub(1);
        let mut capacities = lock(&self.capacities);
        match scope.and_then(|scope| capacities.scopes.get_mut(&scope)) {
            Some(shared) => {
                shared.lower_to(at_most);
                self.update_share(shared, shared.loads.len());
            }
            None => {
                capacities.refusal = Some(Refusal { limit: at_most, is_by_quota: is_quota_error, at: Instant::now() });
                capacities.cluster.lower_to(at_most);
                self.update_node_share(&mut capacities);
                self.remeasure.notify_one();
            }
        }
    }

    /// Called when a port has been freed. Pods and pools that lacked an address or quota try again immediately.
    pub fn capacity_freed(&self) {
        // One released port makes room for only one pod.
        if let Some(pod) = lock(&self.pods_awaiting_release).pop_first() {
            self.wakeups.pods.push(pod);
        }
        for (key, state) in lock(&self.states).iter_mut() {
            if state.jobs.reduced_batch.is_some() && !state.waiting.is_empty() && state.backoff.take().is_some() {
                self.queue.push(key.clone());
            }
        }
    }

    pub(super) async fn run_capacity_checks(&self) -> Infallible {
        if !self.settings.pools.enabled {
            return std::future::pending().await;
        }
        loop {
            match self.measure_capacity().await {
                Ok(rooms) => self.next_measurement(&rooms).await,
                Err(error) => {
                    debug!("The room for idle ports is not known. {error}");
                    self.topology.invalidate();
                    self.topology.confirmed().await;
                }
            }
            sleep(MIN_MEASURE_INTERVAL).await;
        }
    }

    async fn next_measurement(&self, rooms: &[Capacity]) {
        for _ in 0..INTERVALS_WITH_AMPLE_ROOM {
            let is_requested = timeout(MEASURE_INTERVAL, self.remeasure.notified()).await.is_ok();
            if is_requested || self.is_limited_by_refusal() || !is_ample(rooms, self.pooled_ports(|_| true)) {
                return;
            }
        }
    }

    /// Only a measurement ends such a limit.
    fn is_limited_by_refusal(&self) -> bool {
        let capacities = lock(&self.capacities);
        capacities.refusal.is_some() || capacities.scopes.values().any(|it| it.capacity.is_some())
    }

    /// Returns the room in each subnet and in the quota, as far as the cloud shows it.
    async fn measure_capacity(&self) -> Result<Vec<Capacity>, Error> {
        let neutron = &self.clients.neutron;
        let defaults = self.topology.defaults();
        let addresses = async {
            match defaults.default_network() {
                Some(network) => neutron.ip_availability(network).await,
                None => Ok(Vec::new()),
            }
        };
        let (addresses, quota) = tokio::join!(addresses, neutron.quotas(defaults.project.as_ref()));
        let (addresses, mut quota) = (unless_forbidden(addresses)?, unless_forbidden(quota)?);
        let rooms = addresses.iter().flatten().map(|subnet| subnet.capacity);
        let rooms = Vec::from_iter(rooms.chain(quota.as_mut().and_then(|all| all.remove("port"))));
        let (pooled, reserve) = (self.pooled_ports(|_| true), self.pool_settings().reserve);
        let unmeasured = defaults.default_network().filter(|_| addresses.is_none());
        let estimate = unmeasured.and_then(|network| capacity(&room_in(network), 0, reserve));

        let capacities = &mut *lock(&self.capacities);
        // A scope's limit that was learnt from a refusal is kept only while pods are waiting.
        capacities.scopes.values_mut().for_each(|it| it.capacity = it.capacity.filter(|_| it.waiting > 0));
        // The budget is a part of the cluster's limit. If that were forgotten soon, the pools would grow and shrink
        // without end.
        capacities.refusal.take_if(|refusal| {
            let is_measured = if refusal.is_by_quota { quota.is_some() } else { addresses.is_some() };
            let is_outdated = is_measured || pooled > refusal.limit || refusal.at.elapsed() > REFUSAL_LIFETIME;
            is_outdated && capacities.cluster.waiting == 0
        });
        let limits = [capacity(&rooms, pooled, reserve), estimate, capacities.refusal.map(|refusal| refusal.limit)];
        capacities.cluster.capacity = limits.into_iter().flatten().min();
        capacities.cluster.is_estimate = estimate.is_some();
        capacities.is_measured = true;
        self.update_node_share(capacities);
        Ok(rooms)
    }
}

/// A cloud's policy may forbid a query for the room that is left. The limit is then learnt when Neutron refuses a port.
fn unless_forbidden<T>(answer: Result<T, Error>) -> Result<Option<T>, Error> {
    match answer {
        Err(error) if error.is_lasting_refusal() => {
            debug!("{error}");
            Ok(None)
        }
        answer => answer.map(Some),
    }
}
