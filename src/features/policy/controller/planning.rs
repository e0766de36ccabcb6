//! Recomputes the plan for all policies when the cluster changes, and queues whatever differs from the last plan.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::{StreamExt, stream};
use ipnet::IpNet;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::{PolicyReconciler, State};
use crate::api::ObjectKey;
use crate::api::network_policy::NetworkPolicy;
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::membership::{Scope, scopes};
use crate::features::policy::plan::quota::Quota;
use crate::features::policy::plan::{Environment, Plan, Proxy, Snapshot, TEMPORARY_GROUP_TIMEOUT, own_addresses, plan};
use crate::runtime::lock;
use crate::shared::load_balancer::plan::provider::hides_client_addresses;
use crate::shared::topology::plan::projects::ProjectResource;

/// Pods and Services change all the time but seldom change the plan. So before planning for such a change, the planner
/// pauses for this many times as long as its last run took.
const PAUSE_FACTOR: u32 = 20;
const MIN_PLANNING_INTERVAL: Duration = Duration::from_millis(200);
/// A Service does nothing else while it waits for the planner, so that pause has a limit.
const MAX_AWAITED_PAUSE: Duration = Duration::from_secs(2);

/// Lets other tasks start a run of the planner, and wait for it.
#[derive(Default)]
pub struct PlannerHandle {
    are_scopes_current: AtomicBool,
    urgent: Notify,
    /// Counts the callers that have asked to wait for a run.
    requested: watch::Sender<u64>,
    /// The value that `requested` had when the last finished run began.
    done: watch::Sender<u64>,
}

impl PlannerHandle {
    /// Has the scopes and the plan recomputed without the usual pause, because a policy or a namespace has changed.
    pub fn invalidate_scopes(&self) {
        self.are_scopes_current.store(false, Relaxed);
        self.urgent.notify_one();
    }

    /// Has the plan recomputed without the usual pause.
    pub fn plan_soon(&self) {
        self.urgent.notify_one();
    }

    /// Returns once the plan reflects everything that is in the caches now.
    pub async fn catch_up(&self) {
        let ticket = self.request_run();
        self.plan_soon();
        self.await_run(ticket).await;
    }

    /// Does the same, but lets the planner pause first. This is for callers that come more often the larger the cluster
    /// is, because each run also takes longer then.
    pub async fn catch_up_after_pause(&self) {
        self.await_run(self.request_run()).await;
    }

    fn request_run(&self) -> u64 {
        self.requested.send_modify(|count| *count += 1);
        *self.requested.borrow()
    }

    async fn await_run(&self, ticket: u64) {
        // This fails only if the sender has been dropped, and `self` owns the sender.
        let _ = self.done.subscribe().wait_for(|done| *done >= ticket).await;
    }
}

/// When each policy, identified by its UID and generation, was first planned.
type FirstSeen = HashMap<(String, Option<i64>), Instant>;

/// The input of one run of the planner. It shares its objects with the caches, so it is cheap to build.
struct PlanningJob {
    snapshot: Snapshot,
    /// This is `None` until the first resync has fetched what the planner needs.
    environment: Option<Environment>,
    needs_scopes: bool,
}

impl PlanningJob {
    /// Plans on another thread, because the main thread must keep renewing the Lease however long planning takes.
    async fn run(self) -> (Option<HashMap<String, Scope>>, Option<Plan>) {
        let Self { snapshot, environment, needs_scopes } = self;
        let work = move || {
            let scopes = needs_scopes.then(|| scopes(&snapshot.policies, &snapshot.namespaces));
            (scopes, environment.map(|environment| plan(&snapshot, &environment)))
        };
        match spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
            Ok(outcome) => outcome,
            Err(Ok(panic)) => resume_unwind(panic),
            // The runtime is shutting down.
            Err(Err(_)) => (None, None),
        }
    }
}

impl PolicyReconciler<'_> {
    pub(super) async fn run_planner(&self) -> Infallible {
        let mut changes = stream::select_all([
            self.caches.pods.changes().boxed(),
            self.caches.services.changes().boxed(),
            self.caches.endpoint_slices.changes().boxed(),
            self.caches.kuryr_nodes.changes().boxed(),
            self.caches.nodes.changes().boxed(),
            self.caches.kuryr_load_balancers.changes().boxed(),
        ]);
        let mut first_seen = FirstSeen::new();
        loop {
            let began = Instant::now();
            let ticket = *self.planner.requested.borrow();
            self.replan(&mut first_seen).await;
            self.planner.done.send_replace(ticket);
            let cost = began.elapsed();
            sleep(cost).await;
            let routine = async {
                sleep(MIN_PLANNING_INTERVAL.max(cost * PAUSE_FACTOR)).await;
                // A temporary group also ends when it times out or when ports change, which `changes` does not report.
                if !self.plan().is_some_and(|plan| plan.has_temporary_groups()) {
                    changes.next().await;
                }
            };
            let awaited = async {
                sleep(MAX_AWAITED_PAUSE.min(cost * PAUSE_FACTOR)).await;
                let _ = self.planner.requested.subscribe().wait_for(|count| *count > ticket).await;
            };
            tokio::select! {
                () = self.planner.urgent.notified() => {}
                () = awaited => {}
                () = routine, if self.are_enforced() => {}
            }
        }
    }

    async fn replan(&self, first_seen: &mut FirstSeen) {
        if !self.are_enforced() {
            let state = &mut *lock(&self.state);
            return state.plan = state.addresses.as_ref().map(|_| Arc::default());
        }
        let job = self.next_job(&mut lock(&self.state), first_seen);
        let (scopes, plan) = job.run().await;
        let state = &mut *lock(&self.state);
        if let Some(new) = scopes {
            let mut changed = Vec::new();
            for (name, scope) in &new {
                let old = state.scopes.get(name);
                if !old.is_some_and(|old| old.is_equivalent(scope)) {
                    self.wakeups.wake_pods_in(self.caches, name);
                }
                if !old.is_some_and(|old| old.has_policies_of(scope)) {
                    changed.extend(old.map(|_| name.clone()));
                    let pods = self.caches.pods.by_index(name);
                    self.filter_queue.extend(pods.iter().filter(|pod| scope.selects(pod)).map(|pod| pod.key()));
                }
            }
            state.scopes = new;
            state.note_changed_policies(changed);
        }
        if let Some(plan) = plan {
            self.adopt_plan(state, plan);
        }
    }

    fn next_job(&self, state: &mut State, first_seen: &mut FirstSeen) -> PlanningJob {
        let policies = self.policies.all();
        let needs_scopes = !self.planner.are_scopes_current.swap(true, Relaxed);
        self.update_configured_groups(state);
        state.chosen_groups.retain(|pod, _| self.caches.pods.get(pod).is_some());
        let mut snapshot = Snapshot {
            policy_ages: policy_ages(&policies, first_seen),
            namespaces: self.caches.namespaces.all(),
            ..Snapshot::default()
        };
        if !policies.is_empty() {
            snapshot.pods = self.caches.pods.all();
            snapshot.upcoming.clone_from(&state.upcoming);
            snapshot.services = self.caches.services.all();
            snapshot.slices = self.caches.endpoint_slices.all();
            snapshot.chosen = self.chosen_groups_by_pod();
        }
        // Only the leader adds the choices that are not in a KuryrPort yet. It creates the groups, and it knows the
        // pods of the other controllers only by their KuryrPorts.
        if !state.group_state.is_from_reports() {
            snapshot.chosen.extend(state.chosen_groups.clone());
        }
        if !snapshot.policy_ages.is_empty() {
            snapshot.kuryr_ports = self.caches.kuryr_ports.all();
            snapshot.existing_groups = state.group_state.keys_by_id().clone();
        }
        let original = snapshot.chosen.values().flatten().chain(&state.original_groups.configured);
        if state.addresses.is_some() && !state.original_groups.are_fetched(original) {
            self.resync_needed.notify_one();
        }
        PlanningJob {
            environment: self.environment(state, &policies),
            snapshot: Snapshot { policies, ..snapshot },
            needs_scopes,
        }
    }

    fn environment(&self, state: &State, policies: &[Arc<NetworkPolicy>]) -> Option<Environment> {
        let addresses = state
            .addresses
            .as_ref()
            .filter(|_| state.original_groups.are_fetched(&state.original_groups.configured))?;
        let nodes = self.caches.kuryr_nodes.all();
        let load_balancers = self.caches.kuryr_load_balancers.all();
        let settings = &self.settings.services;
        let mut node_addresses = BTreeMap::<_, Vec<IpNet>>::new();
        node_addresses.extend(
            self.caches.nodes.all().iter().map(|it| (it.key().name, own_addresses(it, &addresses.node_subnets))),
        );
        for node in &nodes {
            let subnets = node.spec.node_interface.iter().flat_map(|it| &it.subnets);
            node_addresses
                .entry(node.name().into())
                .or_default()
                .extend(subnets.map(|subnet| IpNet::from(subnet.address)));
        }
        let defaults = self.topology.defaults();
        let is_elsewhere = |namespace: &&str| {
            self.topology
                .project_of(self.caches, ProjectResource::SecurityGroup, namespace)
                .is_ok_and(|it| it.is_some_and(|it| it != defaults.project))
        };
        let exempt = policies.iter().map(|policy| policy.namespace()).filter(is_elsewhere).map(Into::into).collect();
        let subnets = || nodes.iter().flat_map(|node| &node.spec.node_interface).flat_map(|it| &it.subnets);
        // The listeners enforce the policies only while the Service reconciler keeps them up to date.
        let has_proxy = settings.enabled && load_balancers.iter().any(|it| hides_client_addresses(&it.spec.provider));
        Some(Environment {
            families: defaults.families(),
            nodes: node_addresses,
            forwarding_addresses: subnets().map(|subnet| subnet.forwarding_address.into()).collect(),
            cluster_ips: addresses.cluster_ips.clone(),
            relays: nodes.iter().flat_map(|node| node.relayed_ports()).copied().collect(),
            proxy: has_proxy.then(|| match settings.balancers.members_on_own_subnet {
                true => Proxy::Unknown,
                false => Proxy::From(addresses.amphorae.clone()),
            }),
            has_kube_proxy: nodes.iter().any(|node| node.hides_pods()),
            shows_clients: !self.settings.pods.per_namespace
                && nodes.iter().flat_map(|it| &it.spec.node_interface).any(|it| it.any_source),
            nodes_without_hooks: nodes
                .iter()
                .filter(|it| !it.serves_cluster_ips())
                .map(|it| it.name().into())
                .collect(),
            original_groups: state.original_groups.clone(),
            quota: Quota { exempt, ..state.quota.clone() },
        })
    }

    fn adopt_plan(&self, state: &mut State, mut new: Plan) {
        let old = state.plan.take().unwrap_or_else(|| {
            // Until the first plan, every pool counted as one that a pod could use, so the pools are checked again.
            self.wakeups.classes_changed.notify_one();
            Arc::default()
        });
        let mut changed = Vec::new();
        for (key, group) in &mut new.groups {
            match old.groups.get(key) {
                // `GroupState` compares plans by pointer, so an unchanged plan must keep its `Arc`.
                Some(same) if same == group => *group = same.clone(),
                _ => changed.push(key.clone()),
            }
        }
        for (key, group) in old.groups.iter().filter(|(key, _)| !new.groups.contains_key(key)) {
            self.group_queue.push(key.clone());
            self.wakeups.classes_changed.notify_one();
            if key.is_temporary() {
                group.namespace.iter().for_each(|namespace| self.wakeups.wake_pods_in(self.caches, namespace));
            }
        }
        if !state.group_state.is_from_reports() {
            let is_unready = |key: &GroupKey| state.group_state.progress(key, &new).is_none_or(|it| !it.is_complete);
            let reprioritized = new.groups.keys().filter(|key| new.need(key) != old.need(key) && is_unready(key));
            reprioritized.for_each(|key| self.group_queue.push(key.clone()));
        }
        // A pod may be waiting for a group that is no longer needed, or going without one that has only now been
        // planned.
        let has_new_need =
            |key: &GroupKey| new.demands.get(key).map(|it| it.need) != old.demands.get(key).map(|it| it.need);
        let concerned = state.waiting.extract_if(|_, groups| groups.iter().any(has_new_need));
        concerned.for_each(|(pod, _)| self.wakeups.pods.push(pod));
        for (key, planned) in new.policies.iter().filter(|(key, planned)| old.policies.get(key) != Some(planned)) {
            self.status_queue.push(key.clone());
            // A policy can get a new generation without any change to its rules.
            planned.groups.iter().filter(|it| it.is_rule_group()).for_each(|it| self.tell_pools_about(state, it));
        }
        let services = new.allowed_clients.keys().chain(old.allowed_clients.keys());
        services
            .filter(|key| new.allowed_clients.get(key) != old.allowed_clients.get(key))
            .chain(new.restricted_services.symmetric_difference(&old.restricted_services))
            .for_each(|key| self.wakeups.services.push(key.clone()));
        if new.allowed_clients != old.allowed_clients || (new.trusts_load_balancers && new.policies != old.policies) {
            self.wakeups.allowed_clients_changed.notify_one();
        }
        state.plan = Some(Arc::new(new));
        for key in changed {
            if state.group_state.is_from_reports() {
                self.apply_report(state, &key)
            } else {
                self.group_queue.push(key)
            }
        }
    }
}

/// Returns the age of each policy that is recent enough to have a temporary group, and updates `first_seen`.
fn policy_ages(policies: &[Arc<NetworkPolicy>], first_seen: &mut FirstSeen) -> HashMap<ObjectKey, Duration> {
    let before = std::mem::take(first_seen);
    let mut ages = HashMap::new();
    for policy in policies {
        let since = before.get(&policy.uid_and_generation()).copied().unwrap_or_else(Instant::now);
        first_seen.insert(policy.uid_and_generation(), since);
        if since.elapsed() < TEMPORARY_GROUP_TIMEOUT {
            ages.insert(policy.key(), since.elapsed());
        }
    }
    ages
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn planning_does_not_run_on_the_calling_thread() {
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
        runtime.block_on(async {
            let (release, released) = std::sync::mpsc::channel::<()>();
            let only_other_thread = spawn_blocking(move || released.recv());
            let environment = Some(Environment::default());
            let job = PlanningJob { snapshot: Snapshot::default(), environment, needs_scopes: true };
            let mut run = Box::pin(job.run());
            assert!(run.as_mut().now_or_never().is_none());
            release.send(()).unwrap();
            only_other_thread.await.unwrap().unwrap();
            assert!(matches!(run.await, (Some(_), Some(_))));
        });
    }
}
