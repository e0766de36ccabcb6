//! Keeps the security groups in Neutron in line with the NetworkPolicies, and tells the pod reconciler which groups
//! each port must be in.
//!
//! - `planning` recomputes the plan when the cluster changes, and queues what differs.
//! - `resync` lists the policies' groups in Neutron, and `original_groups` lists the groups that pods have without
//!   policies.
//! - `groups` reconciles one planned group. `deletion` deletes one that is no longer planned, once `port_updates` shows
//!   that no port is still leaving it.
//! - `temporary_filters` has the nodes restrict a pod until its groups do.
//! - `status` writes each policy's Events and its KuryrNetworkPolicy.
//! - `reports` passes the state of the groups from the leader to the other active controllers.
//! - `new_policies` orders the work for policies that are applied together with each other and with their pods.
//! - `queries` answers the reconcilers of pods, pools, Services and Ingresses.
//! - `takeover` adopts the groups of the Python Kuryr.

mod deletion;
mod groups;
mod new_policies;
mod original_groups;
mod planning;
mod port_updates;
mod queries;
mod reports;
mod resync;
mod status;
mod takeover;
mod temporary_filters;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, RwLock};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::planning::PlannerHandle;
use self::port_updates::PortUpdates;
use self::queries::PolicyLists;
use self::resync::Addresses;
use self::temporary_filters::FilterQueue;
use super::plan::Plan;
use super::plan::group_state::GroupState;
use super::plan::groups::GroupKey;
use super::plan::membership::Scope;
use super::plan::original_groups::OriginalGroups;
use super::plan::quota::Quota;
use crate::api::kuryr_network_policy::KuryrNetworkPolicy;
use crate::api::membership::Shard;
use crate::api::network_policy::NetworkPolicy;
use crate::api::notices::WarningEvent;
use crate::api::pod::Pod;
use crate::api::{Id, ObjectKey};
use crate::clients::kubernetes::Cache;
use crate::config::ControllerSettings;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::queue::Queue;
use crate::framework::shards::Shards;
use crate::framework::wakeups::Wakeups;
use crate::runtime::lock;
use crate::shared::context::Context;
use crate::shared::topology::controller::Topology;

/// The reconciler also runs when policies are not enforced. It then acts as if there were none, which removes the
/// groups that it created earlier.
pub struct PolicyReconciler<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    wakeups: &'a Wakeups,
    shards: &'a Shards,
    topology: &'a Topology,
    /// This cache is indexed by namespace.
    policies: &'a Cache<NetworkPolicy>,
    kuryr_policies: &'a Cache<KuryrNetworkPolicy>,
    state: Mutex<State>,
    pub port_updates: PortUpdates,
    planner: PlannerHandle,
    policy_lists: PolicyLists,
    group_queue: Queue<GroupKey>,
    status_queue: Queue<ObjectKey>,
    report_queue: Queue<GroupKey>,
    filter_queue: FilterQueue,
    /// Signals that `progressed` in the state has gained a group.
    has_progressed: Notify,
    /// A pass over a group takes this lock for reading. A resync takes it for writing, so that no group changes while
    /// the groups are being listed.
    changing_groups: RwLock<()>,
    /// Signals that a pod has an original group whose rules have not been fetched yet.
    resync_needed: Notify,
    /// When the last fetch by [`Self::refresh_copies`] began.
    original_groups_fetched: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Default)]
struct State {
    /// The scope of each namespace, by name.
    scopes: HashMap<String, Scope>,
    /// This and `plan` are `None` until the first resync has fetched what the planner needs.
    addresses: Option<Addresses>,
    plan: Option<Arc<Plan>>,
    original_groups: OriginalGroups,
    /// The groups that pods have chosen. They are kept here because a new pod asks before it has a KuryrPort.
    chosen_groups: HashMap<ObjectKey, Vec<Id>>,
    /// Only the leader fetches the quota.
    quota: Quota,
    resync_error: Option<WarningEvent>,
    group_state: GroupState,
    /// The Python Kuryr's groups, for as long as they keep their old rules and their ports.
    inherited: HashSet<Id>,
    /// The groups that may differ in Neutron from what `group_state` holds.
    invalidated: HashSet<GroupKey>,
    /// The groups that were deleted since the last resync began, and that its list may still include.
    deleted: HashSet<Id>,
    /// The pods that are waiting for a group or going without one, each with the groups that it should be in.
    waiting: HashMap<ObjectKey, BTreeSet<GroupKey>>,
    /// When the latest run of changes to each namespace's policies began, if that was moments ago.
    policies_changed: HashMap<String, Instant>,
    /// The pods that are about to be created or scheduled.
    upcoming: Vec<Arc<Pod>>,
    /// The groups whose progress or policy has changed since the pools last asked.
    progressed: HashSet<Id>,
    /// Since when each policy has been waiting for a group or a port.
    pending: HashMap<ObjectKey, Instant>,
    spare_taken: Option<Instant>,
    /// Since when each group that should be deleted has been in use.
    in_use_since: HashMap<GroupKey, Instant>,
    /// Since when each group that should be deleted has had no ports.
    empty_since: HashMap<GroupKey, Instant>,
}

impl<'a> PolicyReconciler<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self {
            settings: &context.settings,
            clients: &context.clients,
            caches: &context.caches,
            wakeups: &context.wakeups,
            shards: &context.shards,
            topology: &context.topology,
            policies: &context.caches.network_policies,
            kuryr_policies: &context.caches.kuryr_network_policies,
            state: Mutex::new(State {
                group_state: GroupState::from_reports(),
                inherited: takeover::inherited_groups(&context.settings, &context.caches),
                ..State::default()
            }),
            port_updates: PortUpdates::new(),
            planner: PlannerHandle::default(),
            policy_lists: PolicyLists::default(),
            group_queue: Queue::default(),
            status_queue: Queue::default(),
            report_queue: Queue::default(),
            filter_queue: FilterQueue::default(),
            has_progressed: Notify::new(),
            changing_groups: RwLock::new(()),
            resync_needed: Notify::new(),
            original_groups_fetched: tokio::sync::Mutex::default(),
        }
    }

    pub fn are_enforced(&self) -> bool {
        self.settings.enforce_policies
    }

    pub fn policy_changed(&self, policy: &NetworkPolicy) {
        self.planner.invalidate_scopes();
        self.status_queue.push(policy.key());
    }

    pub fn kuryr_policy_changed(&self, kuryr_policy: &KuryrNetworkPolicy) {
        self.status_queue.push(kuryr_policy.key());
        self.follow_takeover();
    }

    pub fn namespace_changed(&self) {
        self.planner.invalidate_scopes();
    }

    /// Works through the queues until `stopping` is cancelled, and then lets the running passes finish.
    pub async fn work(&self, stopping: &CancellationToken) {
        let shards = self.shards;
        let reconcile_group = |key| shards.reconcile_if_owned(Shard::Leader, Box::pin(self.reconcile_group(key)));
        tokio::join!(
            self.group_queue.run_fairly("groups", stopping, |key| self.place_of(key), reconcile_group),
            self.status_queue
                .run("policies", stopping, |key| shards.reconcile_if_owned(Shard::Leader, self.reconcile_status(key))),
            self.report_queue
                .run("reports", stopping, |key| shards.reconcile_if_owned(Shard::Leader, self.reconcile_report(key))),
        );
    }

    /// Runs the tasks that the passes of pods and Services wait for. They must keep running until those have ended.
    pub async fn run_background_tasks(&self) -> Infallible {
        let finish_takeover = self.shards.as_leader(self.finish_takeover());
        let filters = Box::pin(self.run_temporary_filters());
        tokio::join!(self.run_planner(), self.run_resync(), self.run_policy_lists(), filters, finish_takeover).0
    }

    fn plan(&self) -> Option<Arc<Plan>> {
        lock(&self.state).plan.clone()
    }

    /// Returns the plan once this controller has listed the groups in Neutron itself, which only the leader does.
    fn plan_as_leader(&self) -> Option<Arc<Plan>> {
        let state = lock(&self.state);
        state.plan.clone().filter(|_| !state.group_state.is_from_reports())
    }

    fn tell_pools_about(&self, state: &mut State, key: &GroupKey) {
        state.progressed.extend(state.group_state.id_of(key));
        self.has_progressed.notify_one();
    }

    /// Queues the pods, the pools, the report, the policies and the other groups that depend on this group's progress.
    fn requeue_dependents(&self, state: &mut State, key: &GroupKey) {
        self.tell_pools_about(state, key);
        let concerned = state.waiting.extract_if(|_, groups| groups.contains(key));
        concerned.for_each(|(pod, _)| self.wakeups.pods.push(pod));
        let Some(plan) = state.plan.as_ref().filter(|_| !state.group_state.is_from_reports()) else { return };
        self.report_queue.push(key.clone());
        for (policy, planned) in plan.policies.iter().filter(|(_, planned)| planned.groups.contains(key)) {
            self.status_queue.push(policy.clone());
            let names_it =
                |other: &&GroupKey| plan.groups.get(*other).is_some_and(|it| it.peers().any(|peer| peer == key));
            planned.groups.iter().filter(names_it).for_each(|other| self.group_queue.push(other.clone()));
        }
    }
}
