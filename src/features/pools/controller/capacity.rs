//! Divides the remaining addresses and port quota among the pools, so that idle ports never keep a pod or a VM from
//! getting a port.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::debug;

use super::{PoolKey, PoolManager};
use crate::api::Id;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::pod_network::PodNetwork;
use crate::clients::openstack::Error;
use crate::features::pools::plan::sizing::{Role, capacity, room_in, share};
use crate::runtime::lock;

const MEASURE_INTERVAL: Duration = Duration::from_secs(60);
const MIN_MEASURE_INTERVAL: Duration = Duration::from_secs(3);
/// A pool rarely holds this many idle ports. While a share stays at least this large, a change to it does not requeue
/// the pools.
const LARGE_SHARE: usize = 64;

/// A project and a network, of which at least one is not the default. Their limits are separate from the cluster's, and
/// Neutron is not asked for them.
type Scope = (Option<Id>, Id);

/// The port capacity that the pools draw on.
#[derive(Default)]
pub struct Budgets {
    is_measured: bool,
    /// The budget of the default project and network. Every pool counts against it, and the nodes share it.
    cluster: Budget,
    /// Each of these budgets is shared by the pools in its scope.
    scopes: HashMap<Scope, Budget>,
}

#[derive(Default)]
struct Budget {
    capacity: Option<usize>,
    /// For each pool, the number of pods that have a port and the number that wait for one. `pods` and `waiting` are
    /// running totals, because every pass needs them.
    loads: HashMap<PoolKey, (usize, usize)>,
    pods: usize,
    waiting: usize,
    share: Option<usize>,
}

impl Budget {
    fn set_load(&mut self, key: &PoolKey, load: Option<(usize, usize)>) {
        let old = match load {
            Some(load) => self.loads.insert(key.clone(), load),
            None => self.loads.remove(key),
        };
        let old = old.unwrap_or_default();
        let new = load.unwrap_or_default();
        self.pods = self.pods + new.0 + new.1 - old.0 - old.1;
        self.waiting = self.waiting + new.1 - old.1;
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

    /// Stores the pool's pod counts. Returns its share of idle ports, if that is known yet, and whether any pod is
    /// waiting for any pool.
    pub(super) fn update_load(&self, pool: &KuryrPortPool, role: Role, load: (usize, usize)) -> (Option<usize>, bool) {
        let key = PoolKey::of(pool);
        let has_default = !self.settings.pods.per_namespace;
        let special = self.caches.pools.by_index(&key.node).len().saturating_sub(has_default.into());
        let mut budgets = lock(&self.budgets);
        budgets.cluster.set_load(&key, Some(load));
        let mut part = self.update_node_share(&mut budgets).map(|share| role.part_of(share, special, has_default));
        if let Some((class, scope)) = pool.spec.network.as_ref().and_then(|class| Some((class, self.scope_of(class)?)))
        {
            let budget = budgets.scopes.entry(scope).or_default();
            budget.set_load(&key, Some(load));
            if (!has_default || class.chosen.subnets)
                && let Some(room) = capacity(&room_in(class), 0, self.pool_settings().reserve)
            {
                budget.lower_to(room);
            }
            let share = self.update_share(budget, budget.loads.len());
            part = part.map(|part| part.min(share));
        }
        (part, budgets.cluster.waiting > 0)
    }

    pub(super) fn remove_load(&self, key: &PoolKey) {
        let mut budgets = lock(&self.budgets);
        budgets.cluster.set_load(key, None);
        budgets.scopes.retain(|_, budget| {
            budget.set_load(key, None);
            !budget.loads.is_empty()
        });
        self.update_node_share(&mut budgets);
    }

    fn update_node_share(&self, budgets: &mut Budgets) -> Option<usize> {
        budgets.is_measured.then(|| self.update_share(&mut budgets.cluster, self.caches.kuryr_nodes.count()))
    }

    fn update_share(&self, budget: &mut Budget, among: usize) -> usize {
        let new = share(budget.capacity, budget.pods, among, budget.share);
        let old = budget.share.replace(new);
        if old != Some(new) && old.min(Some(new)) < Some(LARGE_SHARE) {
            budget.loads.keys().for_each(|key| self.queue.push(key.clone()));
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
        let mut budgets = lock(&self.budgets);
        match scope.and_then(|scope| budgets.scopes.get_mut(&scope)) {
            Some(budget) => {
                budget.lower_to(at_most);
                self.update_share(budget, budget.loads.len());
            }
            None => {
                budgets.cluster.lower_to(at_most);
                self.update_node_share(&mut budgets);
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
            if state.reduced_batch.is_some() && !state.waiting.is_empty() && state.backoff.take().is_some() {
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
                Ok(()) => drop(timeout(MEASURE_INTERVAL, self.remeasure.notified()).await),
                Err(error) => {
                    debug!("The room for idle ports is not known. {error}");
                    self.topology.invalidate();
                    self.topology.confirmed().await;
                }
            }
            sleep(MIN_MEASURE_INTERVAL).await;
        }
    }

    async fn measure_capacity(&self) -> Result<(), Error> {
        let neutron = &self.clients.neutron;
        let defaults = self.topology.defaults();
        let addresses = async {
            match defaults.default_network() {
                Some(network) => neutron.ip_availability(network).await,
                None => Ok(Vec::new()),
            }
        };
        let (addresses, quota) = tokio::join!(addresses, neutron.quotas(defaults.project.as_ref()));
        let addresses = addresses.map(|subnets| Vec::from_iter(subnets.iter().map(|subnet| subnet.capacity)));
        let quota = quota.map(|mut all| Vec::from_iter(all.remove("port")));
        let mut rooms = Vec::new();
        for answer in [addresses, quota] {
            match answer {
                Ok(found) => rooms.extend(found),
                // A cloud's policy may forbid either query. The limit is then learnt when Neutron refuses a port.
                Err(error) if error.is_lasting_refusal() => debug!("{error}"),
                Err(error) => return Err(error),
            }
        }
        let measured = capacity(&rooms, self.pooled_ports(|_| true), self.pool_settings().reserve);
        let mut budgets = lock(&self.budgets);
        // A limit that was learnt from a refusal is kept only while pods are waiting.
        let learnt = |budget: &Budget| budget.capacity.filter(|_| budget.waiting > 0);
        budgets.scopes.values_mut().for_each(|budget| budget.capacity = learnt(budget));
        budgets.cluster.capacity = [measured, learnt(&budgets.cluster)].into_iter().flatten().min();
        budgets.is_measured = true;
        self.update_node_share(&mut budgets);
        Ok(())
    }
}
