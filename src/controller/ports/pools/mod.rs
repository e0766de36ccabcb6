//! Warm ports. A pod takes one and gives it back with no call to OpenStack; each pool is kept up on its own.

mod check;
mod claim;
mod keep;
mod room;
mod supply;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::Instant;

use tokio::sync::{Notify, OnceCell};
use tokio::time::sleep;
use tracing::debug;

use self::room::Rations;
use super::{Ports, Trouble};
use crate::controller::queue::Queue;
use crate::model::kuryr_port::KuryrPort;
use crate::model::pod_network::PodNetwork;
use crate::model::pool::{Claim, KuryrPortPool, Summary, Swap};
use crate::model::roster::Share;
use crate::model::{Id, ObjectKey};
use crate::plan::pools::class::{has_settled_on, pool_name};
use crate::plan::pools::ledger::{Ledger, Standing};
use crate::plan::pools::sizing::Demand;
use crate::runtime::{Backoff, lock};

/// The counts are for people, and one write can cover a whole burst.
const SUMMARY_PAUSE: Duration = Duration::from_secs(1);
/// Policies and namespaces go in crowds, and each has every pool looked at.
const REVIEW_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolKey {
    name: String,
    node: String,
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

#[derive(Default)]
pub struct Pools {
    pub queue: Queue<PoolKey>,
    memory: Mutex<HashMap<PoolKey, Memory>>,
    /// The pool in whose `waiting` or `reserved` each pod is.
    applicants: Mutex<HashMap<ObjectKey, PoolKey>>,
    /// The pools with a port that only a load balancer keeps from the next pod.
    held_up: Mutex<HashSet<PoolKey>>,
    rations: Mutex<Rations>,
    remeasure: Notify,
    inheriting: tokio::sync::Mutex<()>,
    /// Whether this cluster had the Python Kuryr before.
    was_taken_over: OnceCell<bool>,
    unsummarized: Mutex<Vec<PoolKey>>,
    summarize: Notify,
}

/// What is known about a pool beyond its object. A restart loses it and does no harm.
#[derive(Default)]
struct Memory {
    waiting: BTreeSet<ObjectKey>,
    /// That of the waiting pods, from which the pool is founded.
    class: Option<PodNetwork>,
    /// Picked for pods whose records the watch has not shown yet.
    reserved: HashMap<ObjectKey, Claim>,
    deferred_since: Option<Instant>,
    demand: Option<Demand>,
    wanted: Option<usize>,
    /// Since when each port has had this generation and standing.
    since: HashMap<Id, (u64, Standing, Instant)>,
    /// Neutron is known to hold no port of this pool that the pool does not list.
    is_complete: bool,
    /// It is known to hold some.
    has_strays: bool,
    /// Retired ports that Neutron has refused to delete, and when.
    undeletable: HashMap<Id, Instant>,
    /// After Neutron ran short: how many to ask for next.
    small_batch: Option<usize>,
    /// Rounds of ports that never came to work, since the last that did.
    dead_rounds: u32,
    /// The Event's reason and message, for the pods that wait.
    trouble: Option<(&'static str, String)>,
    /// Changes to a busy pool arrive all the time, and must not cut its back-off short.
    resting: Option<(Instant, Backoff)>,
}

impl Pools {
    fn remember<T>(&self, key: &PoolKey, access: impl FnOnce(&mut Memory) -> T) -> T {
        access(lock(&self.memory).entry(key.clone()).or_default())
    }
}

impl Ports<'_> {
    /// The pool of this class on this node, whether or not it exists yet.
    fn pool_of(&self, node: &str, class: &PodNetwork) -> Option<PoolKey> {
        let driver =
            self.driver_of(node).ok().filter(|driver| self.context.settings.drivers.pooled.contains(driver))?;
        let report = self.context.nodes.get(&ObjectKey::cluster_wide(node)).filter(|it| has_settled_on(it, driver))?;
        Some(PoolKey { name: pool_name(&report, class)?, node: node.into() })
    }

    /// The only one that exists before a pod asks for it.
    fn default_pool(&self, node: &str) -> Option<PoolKey> {
        self.pool_of(node, self.context.topology.site().default_class()?)
    }

    /// The class as it is now, if a new pod could take a port of it from this pool.
    fn served_by(&self, key: &PoolKey, class: &PodNetwork) -> Option<PodNetwork> {
        self.current_form_of(class).filter(|current| self.pool_of(&key.node, current).as_ref() == Some(key))
    }

    fn class_served(&self, pool: &KuryrPortPool) -> Option<PodNetwork> {
        let key = PoolKey::of(pool);
        let default = || self.context.topology.site().default_class().and_then(|class| self.served_by(&key, class));
        let class = pool.spec.network.as_ref().map_or_else(default, |class| self.served_by(&key, class));
        class.filter(|_| !pool.is_terminating())
    }

    /// The records that hold ports there. One that has outlasted its pod and its namespace can never be deleted, and
    /// holds none.
    fn records_on(&self, node: &str) -> Vec<Arc<KuryrPort>> {
        let mut records = self.context.port_records.in_group(node);
        records.retain(|record| {
            let namespace = record.metadata.namespace.as_deref().unwrap_or_default();
            self.has_namespace(namespace) || self.context.pods.get(&record.key()).is_some()
        });
        records
    }

    fn ledger<'p>(&self, pool: &'p KuryrPortPool) -> Ledger<'p> {
        let records = self.records_on(&pool.spec.node_name);
        let reserved: Vec<_> = self
            .pools
            .remember(&PoolKey::of(pool), |memory| memory.reserved.values().map(|claim| claim.port.clone()).collect());
        let mut ledger = Ledger::new(pool, records.iter().flat_map(|record| record.ports()).chain(reserved));
        let is_held_for_orphan = ledger.hold_for_orphans(|address| self.is_orphans_member(address));
        if ledger.hold(|address| self.may_be_recorded_member(address)) || is_held_for_orphan {
            lock(&self.pools.held_up).insert(PoolKey::of(pool));
        }
        ledger
    }

    pub(super) fn review_held_pools(&self) {
        for pool in std::mem::take(&mut *lock(&self.pools.held_up)) {
            self.wake_waiting_pods(&pool);
            self.pools.queue.push(pool);
        }
    }

    pub(super) async fn swap(&self, pool: &KuryrPortPool, swaps: &[Swap]) -> Result<(), Trouble> {
        if !swaps.is_empty() {
            let written = self.context.cluster.edit(&pool.key(), pool.patch(swaps)).await?;
            self.context.pools.catch_up_with(&written).await;
        }
        Ok(())
    }

    pub fn pool_changed(&self, pool: &KuryrPortPool) {
        let key = PoolKey::of(pool);
        self.wake_waiting_pods(&key);
        let refused = &pool.status.report.refused;
        if !refused.is_empty() {
            let records = self.context.port_records.in_group(&key.node).into_iter();
            records
                .filter(|record| refused.contains_key(&record.spec.pod_uid))
                .for_each(|it| self.queue.push(it.key()));
        }
        self.pools.queue.push(key);
    }

    /// Has the pool look for ports that Neutron holds for it and that it does not list. It alone knows whether one of
    /// its calls is still under way.
    pub fn doubt_pool(&self, name: &str) {
        let key = self.context.pools.get(&ObjectKey::cluster_wide(name)).map(|pool| PoolKey::of(&pool));
        if let Some(key) = key.filter(|key| self.context.shares.has(Share::of_node(&key.node))) {
            self.pools.remember(&key, |memory| (memory.is_complete, memory.has_strays) = (false, true));
            self.pools.queue.push(key);
        }
    }

    pub(super) fn pools_moved(&self, moved: &BTreeSet<Share>) {
        let is_given_up = |share: Share| moved.contains(&share) && !self.context.shares.has(share);
        lock(&self.pools.memory).retain(|key, _| !is_given_up(Share::of_node(&key.node)));
        let (nodes, pools) = (self.context.nodes.all(), self.context.pools.all());
        let names = nodes.iter().map(|node| node.name()).chain(pools.iter().map(|pool| &*pool.spec.node_name));
        let names = BTreeSet::from_iter(names.filter(|name| moved.contains(&Share::of_node(name))));
        names.into_iter().flat_map(|name| self.pools_of(name)).for_each(|key| self.pools.queue.defer(key));
    }

    pub fn review_pools_of(&self, node: &str) {
        self.pools_of(node).into_iter().for_each(|key| self.pools.queue.push(key));
    }

    /// Those that the node has, and the one that it should have.
    fn pools_of(&self, node: &str) -> Vec<PoolKey> {
        let existing = self.context.pools.in_group(node);
        existing.iter().map(|pool| PoolKey::of(pool)).chain(self.default_pool(node)).collect()
    }

    fn wake_waiting_pods(&self, key: &PoolKey) {
        let memory = lock(&self.pools.memory);
        memory.get(key).into_iter().flat_map(|memory| &memory.waiting).for_each(|pod| self.queue.push(pod.clone()));
    }

    fn summarize_soon(&self, key: &PoolKey) {
        let mut due = lock(&self.pools.unsummarized);
        if due.last() != Some(key) {
            due.push(key.clone());
        }
        self.pools.summarize.notify_one();
    }

    /// The work that belongs to no single pool.
    pub(super) async fn tend_pools(&self) -> Infallible {
        let follow_classes = async {
            loop {
                self.context
                    .nodes
                    .all()
                    .iter()
                    .for_each(|node| self.review_pools_of(&ObjectKey::of(&node.metadata).name));
                sleep(REVIEW_PAUSE).await;
                self.context.classes_changed.notified().await;
            }
        };
        tokio::select! {
            never = follow_classes => never,
            never = self.keep_checking() => never,
            never = self.keep_measuring_room() => never,
            never = self.keep_summarizing() => never,
        }
    }

    /// Apart from the pools' own passes, which may be waiting for Neutron.
    async fn keep_summarizing(&self) -> Infallible {
        loop {
            self.pools.summarize.notified().await;
            sleep(SUMMARY_PAUSE).await;
            let due: HashSet<_> = lock(&self.pools.unsummarized).drain(..).collect();
            for key in due {
                let Some(pool) = self.context.pools.get(&key.object()) else { continue };
                let (ledger, is_ending) = (self.ledger(&pool), self.class_served(&pool).is_none());
                let summary = self.pools.remember(&key, |memory| Summary {
                    ready: Some(if pool.is_of(&self.context.cluster_id) { ledger.count(Standing::Ready) } else { 0 }),
                    unchecked: Some(ledger.count(Standing::Unchecked)),
                    wanted: memory.wanted.or(pool.status.summary.wanted),
                    ending: is_ending.then_some(true),
                    in_use: Some(ledger.count(Standing::InUse)),
                    trouble: memory.trouble.as_ref().map(|(_, message)| message.clone()),
                });
                if summary == pool.status.summary {
                    continue;
                }
                let (object, share) = (key.object(), Share::of_node(&key.node));
                let write = self.context.cluster.set_status::<KuryrPortPool>(&object, summary);
                if let Some(Err(error)) = self.context.shares.within(share, write).await {
                    debug!("The counts of pool {key} are not written yet. {error}");
                    self.summarize_soon(&key);
                }
            }
        }
    }
}
