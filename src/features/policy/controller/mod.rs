//! Makes security groups of NetworkPolicies, and says which of them each pod's port must be in.

mod deletion;
mod departures;
mod groups;
mod planning;
mod queries;
mod records;
mod reports;
mod resync;
mod takeover;
mod usual;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, RwLock};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::departures::Departures;
use self::planning::Rounds;
use self::queries::Listings;
use self::resync::Addresses;
use super::plan::Plan;
use super::plan::group_state::GroupState;
use super::plan::groups::GroupKey;
use super::plan::membership::Scope;
use super::plan::quota::Quota;
use super::plan::usual::UsualGroups;
use crate::api::kuryr_network_policy::KuryrNetworkPolicy;
use crate::api::membership::Shard;
use crate::api::network_policy::NetworkPolicy;
use crate::api::notices::Complaint;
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

/// Where policies are not enforced this runs all the same, as if there were none, and so removes what it once made.
pub struct PolicyReconciler<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    wakeups: &'a Wakeups,
    shards: &'a Shards,
    topology: &'a Topology,
    /// By namespace.
    policies: &'a Cache<NetworkPolicy>,
    records: &'a Cache<KuryrNetworkPolicy>,
    state: Mutex<State>,
    pub departures: Departures,
    rounds: Rounds,
    listings: Listings,
    group_queue: Queue<GroupKey>,
    record_queue: Queue<ObjectKey>,
    report_queue: Queue<GroupKey>,
    /// Passes over groups share it. A survey has it alone, so that what it lists is not changed meanwhile.
    changing_groups: RwLock<()>,
    /// A pod has a usual group whose rules we do not know.
    survey_needed: Notify,
    /// When the last list of the usual groups for the sake of a port began.
    usual_groups_listed: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Default)]
struct State {
    /// By namespace.
    scopes: HashMap<String, Scope>,
    /// `None` until Neutron has been surveyed, as is `plan`.
    addresses: Option<Addresses>,
    plan: Option<Arc<Plan>>,
    usual: UsualGroups,
    /// The groups that pods have chosen. A new pod asks before it has a record.
    choices: HashMap<ObjectKey, Vec<Id>>,
    /// Only the lead knows it.
    quota: Quota,
    resync_error: Option<Complaint>,
    group_state: GroupState,
    /// The Python Kuryr's groups, for as long as they keep their rules and their ports.
    inherited: HashSet<Id>,
    /// Groups that may not be as `stock` has them.
    invalidated: HashSet<GroupKey>,
    /// Those deleted since the last survey began, which may still list them.
    deleted: HashSet<Id>,
    /// Pods that wait for a group, or go without one, and the groups that each is to be in.
    waiting: HashMap<ObjectKey, BTreeSet<GroupKey>>,
    /// Since when each policy has been waiting for a group or a port.
    pending: HashMap<ObjectKey, Instant>,
    spare_taken: Option<Instant>,
    /// Since when each group that is to go has been found in use.
    lingering: HashMap<GroupKey, Instant>,
    /// And since when empty.
    emptied: HashMap<GroupKey, Instant>,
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
            records: &context.caches.kuryr_network_policies,
            state: Mutex::new(State {
                group_state: GroupState::by_hearsay(),
                inherited: takeover::inherited_groups(&context.settings, &context.caches),
                ..State::default()
            }),
            departures: Departures::new(),
            rounds: Rounds::default(),
            listings: Listings::default(),
            group_queue: Queue::default(),
            record_queue: Queue::default(),
            report_queue: Queue::default(),
            changing_groups: RwLock::new(()),
            survey_needed: Notify::new(),
            usual_groups_listed: tokio::sync::Mutex::default(),
        }
    }

    pub fn are_enforced(&self) -> bool {
        self.settings.enforce_policies
    }

    pub fn policy_changed(&self, policy: &NetworkPolicy) {
        self.rounds.rescope();
        self.record_queue.push(policy.key());
    }

    pub fn record_changed(&self, record: &KuryrNetworkPolicy) {
        self.record_queue.push(record.key());
        self.follow_handover();
    }

    pub fn namespace_changed(&self) {
        self.rounds.rescope();
    }

    /// Runs passes until `stopping`, and then lets those in hand finish.
    pub async fn work(&self, stopping: &CancellationToken) {
        let shards = self.shards;
        let reconcile_group = |key| shards.pass(Shard::Lead, Box::pin(self.reconcile_group(key)));
        tokio::join!(
            self.group_queue.work_fairly("groups", stopping, |key| self.place_of(key), reconcile_group),
            self.record_queue.work("policies", stopping, |key| shards.pass(Shard::Lead, self.reconcile_record(key))),
            self.report_queue.work("reports", stopping, |key| shards.pass(Shard::Lead, self.reconcile_report(key))),
        );
    }

    /// The work that the passes of pods and Services wait for, and so must outlast them.
    pub async fn run_background_tasks(&self) -> Infallible {
        let handover = self.shards.as_lead(self.hand_over());
        tokio::join!(self.run_planner(), self.run_resync(), self.serve_listings(), handover).0
    }

    fn plan(&self) -> Option<Arc<Plan>> {
        lock(&self.state).plan.clone()
    }

    /// `None` until we have listed the groups ourselves, which only the lead does.
    fn own_plan(&self) -> Option<Arc<Plan>> {
        let state = lock(&self.state);
        state.plan.clone().filter(|_| !state.group_state.is_hearsay())
    }

    /// Has all looked at again that depends on how far this group is.
    fn announce(&self, state: &mut State, key: &GroupKey) {
        let concerned = state.waiting.extract_if(|_, groups| groups.contains(key));
        concerned.for_each(|(pod, _)| self.wakeups.pods.push(pod));
        let Some(plan) = state.plan.as_ref().filter(|_| !state.group_state.is_hearsay()) else { return };
        self.report_queue.push(key.clone());
        for (policy, planned) in plan.policies.iter().filter(|(_, planned)| planned.groups.contains(key)) {
            self.record_queue.push(policy.clone());
            let names_it =
                |other: &&GroupKey| plan.groups.get(*other).is_some_and(|it| it.peers().any(|peer| peer == key));
            planned.groups.iter().filter(names_it).for_each(|other| self.group_queue.push(other.clone()));
        }
    }
}
