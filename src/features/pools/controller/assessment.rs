//! Gathers what the controller knows about one pool, and asks the planners what to do about it.

use std::collections::HashSet;
use std::time::Duration;

use litemap::LiteMap;
use tokio::time::Instant;

use super::capacity::Load;
use super::{PoolKey, PoolManager, PoolState};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{KuryrPortPool, PoolPortChange};
use crate::api::pod_network::PodNetwork;
use crate::api::{Id, Object, ObjectKey, SharedStr};
use crate::features::pools::plan::changes::{PoolChanges, PoolInputs, plan_changes};
use crate::features::pools::plan::class::has_class;
use crate::features::pools::plan::jobs::Job;
use crate::features::pools::plan::port_state::{PoolView, PortState};
use crate::features::pools::plan::sizing::{Demand, Role, Size, SizeInputs, size};
use crate::runtime::{clock, lock};
use crate::shared::ports::controller::error::PortError;
use crate::shared::ports::plan::activation::activation_timeout;

/// A refill that is not urgent waits until its node has gained no pod for this long.
const PAUSE_IN_POD_STARTS: Duration = Duration::from_secs(3);
const DELETION_RETRY_INTERVAL: Duration = Duration::from_secs(20);

pub struct Assessment<'a> {
    /// The pool's current class, or `None` if it takes no new pods.
    pub class: Option<PodNetwork>,
    pub role: Role,
    /// In this view, a port counts as in use if a pod is about to take it.
    pub view: PoolView<'a>,
    pub member_changes: Vec<PoolPortChange>,
    pub inputs: PoolInputs,
    pub plan: PoolChanges,
    /// The jobs that should start now.
    pub jobs: Vec<Job>,
    /// Whether the pool will change its size by itself when some time has passed.
    pub may_shrink: bool,
}

impl PoolManager<'_> {
    pub(super) async fn assess<'p>(&self, key: &PoolKey, pool: &'p KuryrPortPool) -> Result<Assessment<'p>, PortError> {
        let node_is_gone = self.caches.is_node_lost(&self.clients.kubernetes, &key.node).await?;
        let now = Instant::now();
        let class = self.served_class(pool);
        let mut view = self.view(pool);
        let member_changes = view.member_changes();
        let expected = if class.is_some() { self.pods_without_a_port(key, pool) } else { Vec::new() };
        let waiting = view.set_aside(expected.iter().map(|pod| &*pod.namespace));
        let role = self.role_of(key, pool, expected.len());
        let (size, may_shrink) = self.size_of(key, &view, role, waiting, class.is_some());
        let is_node_busy = lock(&self.busy_nodes).get(&key.node).is_some_and(|until| now < *until);
        let others_wait = self.does_any_pod_wait();
        let lacks_network =
            |it: &&KuryrPort| self.caches.pods.by_names(it.names()).is_some_and(|pod| !pod.has_network());
        let kuryr_ports = self.caches.kuryr_ports.by_index(&key.node);
        let starting = kuryr_ports.iter().map(|it| &**it).filter(lacks_network).count() + expected.len() - waiting;
        let batch = self.pool_settings().batch;
        self.with_state(key, |state| {
            let inputs = PoolInputs {
                size,
                batch: state.jobs.reduced_batch.unwrap_or(batch),
                waiting,
                on_their_way: state.jobs.on_their_way(),
                starting,
                is_node_busy,
                others_wait,
                deferred_for: state.deferred_since.map(|since| now - since).unwrap_or_default(),
                overdue: state.overdue_ports(&view, now),
                node_is_gone,
            };
            let mut plan = plan_changes(&view, &inputs);
            // The time is kept until the refill has run, or its job would find it postponed again.
            state.deferred_since =
                state.deferred_since.or(plan.deferred.then_some(now)).filter(|_| plan.deferred || plan.refill > 0);
            state.undeletable.retain(|_, refused| now - *refused < DELETION_RETRY_INTERVAL);
            plan.delete.retain(|change| !state.undeletable.contains_key(&change.port));
            let jobs = match pool.belongs_to_cluster(&self.clients.cluster_id) {
                _ if state.is_being_deleted || state.pause().is_some() => Vec::new(),
                true => state.due_jobs(&view, &plan),
                false => vec![Job::CheckMarks],
            };
            Ok(Assessment { class, role, view, member_changes, inputs, plan, jobs, may_shrink })
        })
    }

    /// Returns the pods that wait for this pool, without those to which the node has just given a port.
    pub(super) fn pods_without_a_port(&self, key: &PoolKey, pool: &KuryrPortPool) -> Vec<ObjectKey> {
        let has_port =
            |pod: &ObjectKey| pool.status.report.claims.values().any(|it| it.pod == *pod && pool.is_current(&it.claim));
        let waiting = self.with_state(key, |state| state.waiting.clone());
        waiting.iter().filter(|pod| !has_port(pod)).cloned().collect()
    }

    fn role_of(&self, key: &PoolKey, pool: &KuryrPortPool, expected: usize) -> Role {
        if self.default_pool(&key.node).as_ref() == Some(key) {
            return Role::Default;
        }
        let running = pool.spec.network.as_ref().map_or(0, |class| self.pods_of_class(&key.node, class));
        Role::Special { pods: running + expected }
    }

    /// Counts the node's pods that have this class, including those that a policy has moved into it.
    pub(super) fn pods_of_class(&self, node: &str, class: &PodNetwork) -> usize {
        self.kuryr_ports_on(node).iter().filter(|kuryr_port| has_class(kuryr_port, class)).count()
    }

    fn note_new_pod(&self, node: &SharedStr, now: Instant) {
        let mut busy = lock(&self.busy_nodes);
        busy.retain(|_, until| now < *until);
        busy.insert(node.clone(), now + PAUSE_IN_POD_STARTS);
    }

    /// Returns the pool's size, and whether it is larger than it will be at rest.
    fn size_of(
        &self,
        key: &PoolKey,
        view: &PoolView<'_>,
        role: Role,
        waiting: usize,
        is_serving: bool,
    ) -> (Size, bool) {
        let settings = &self.pool_settings();
        let now = Instant::now();
        let in_use = view.count(PortState::InUse);
        let keeps_spares = is_serving && !self.caches.node(&key.node).is_some_and(|node| node.is_unschedulable());
        let is_failing = self.with_state(key, |state| state.error.is_some());
        let allowance = self.update_load(view.pool, role, Load { in_use, waiting, is_failing, keeps_spares });
        let request = view.pool.spec.request.as_deref().filter(|request| request.until > clock::now());
        let upcoming = lock(&self.upcoming).get(key).map_or(0, |upcoming| upcoming.pods);
        self.with_state(key, |state| {
            let demand = state.demand.get_or_insert_with(|| Demand::new(in_use + waiting, now));
            if demand.observe(in_use + waiting, now) {
                self.note_new_pod(&key.node, now);
            }
            let inputs = SizeInputs { role, budget: usize::MAX, share: usize::MAX, upcoming, request };
            let size = match allowance {
                _ if !keeps_spares => Size::default(),
                Some(it) => size(settings, SizeInputs { budget: it.budget, share: it.share, ..inputs }, demand, now),
                // Until the capacity has been measured, the pool keeps its spare ports but creates no more.
                None => Size { max: size(settings, inputs, demand, now).max, ..Size::default() },
            };
            state.wanted = (allowance.is_some() || !keeps_spares).then_some(size.wanted);
            let (at_rest, surplus) = role.at_rest(settings, allowance.map_or(0, |it| it.budget));
            let idle = view.count(PortState::Ready) + view.count(PortState::Unchecked);
            let is_surplus = idle > at_rest + surplus || (at_rest == 0 && (idle > 0 || role != Role::Default));
            let may_be_kept = at_rest > 0 && demand.has_rested(settings, now) && idle <= size.max;
            (size, size.wanted > at_rest || (is_surplus && !may_be_kept))
        })
    }
}

impl PoolState {
    fn due_jobs(&self, view: &PoolView<'_>, plan: &PoolChanges) -> Vec<Job> {
        let awaits_active = view.in_state(PortState::Warming).any(|(id, port)| view.is_acknowledged(id, port));
        let others = [
            (plan.check, Job::CheckUsed),
            (awaits_active, Job::Activate),
            (!plan.delete.is_empty(), Job::DeleteRetired),
        ];
        let others = others.into_iter().filter(|(is_due, job)| *is_due && !self.jobs.running.contains(job));
        others.map(|(_, job)| job).chain(self.jobs.for_growth(plan)).collect()
    }

    /// Updates how long each port has been in its state, and returns the ports that have been warming for too long.
    fn overdue_ports(&mut self, view: &PoolView<'_>, now: Instant) -> HashSet<Id> {
        let mut since = Vec::new();
        for (id, port, state) in view.ports().filter(|(.., state)| *state != PortState::InUse) {
            let earlier = self.state_since.get(id).filter(|(generation, ..)| *generation == port.generation);
            if state < PortState::Warming && earlier.is_some_and(|(_, previous, _)| *previous == PortState::Warming) {
                self.failed_rounds = 0;
            }
            let began = earlier.filter(|(_, previous, _)| *previous == state).map_or(now, |(.., began)| *began);
            // Nothing depends on how long a port has been ready.
            since.extend((state != PortState::Ready).then(|| (id.clone(), (port.generation, state, began))));
        }
        self.state_since = LiteMap::from_iter(since);
        let is_late = |state: PortState, began: Instant| {
            state == PortState::Warming && now - began >= activation_timeout(self.failed_rounds)
        };
        self.state_since
            .iter()
            .filter(|(_, (_, state, began))| is_late(*state, *began))
            .map(|(id, _)| id.clone())
            .collect()
    }
}
