//! Answers the questions that the reconcilers of pods, pools, Services and Ingresses have about the policies.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use crate::api::Object;
use kube::api::ObjectMeta;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::PolicyReconciler;
use crate::api::kuryr_port_pool::GroupGenerations;
use crate::api::network_policy::NetworkPolicy;
use crate::api::pod::Pod;
use crate::api::pod_options::Chosen;
use crate::api::{Id, ObjectKey};
use crate::clients::kubernetes::Error;
use crate::features::policy::plan::assignment::ClassGroups;
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::membership::Membership;
use crate::features::policy::plan::{Need, Plan, Restrictions};
use crate::framework::queue::{Outcome, Queue};
use crate::runtime::lock;

type PolicyList = Result<Arc<Vec<ObjectMeta>>, Error>;

/// The pending requests for a list of each namespace's policies. All pods that ask while one list call is in progress
/// share the next call.
#[derive(Default)]
pub struct PolicyLists {
    waiters: Mutex<HashMap<String, Vec<oneshot::Sender<PolicyList>>>>,
    queue: Queue<String>,
}

impl PolicyReconciler<'_> {
    pub(super) async fn run_policy_lists(&self) {
        let list = async |namespace: String| {
            let waiters = lock(&self.policy_lists.waiters).remove(&namespace).unwrap_or_default();
            if !waiters.is_empty() {
                let listing = self.clients.kubernetes.list_metadata::<NetworkPolicy>(&namespace).await.map(Arc::new);
                waiters.into_iter().for_each(|waiter| drop(waiter.send(listing.clone())));
            }
            Outcome::Done
        };
        self.policy_lists.queue.run("listings", &CancellationToken::new(), list).await;
    }

    /// Asks the API server whether the namespace's scope has its current policies. The watches of pods and of policies
    /// are not ordered, and a policy that was created just before a pod must not be missed.
    pub async fn are_current_in(&self, namespace: &str) -> Result<bool, Error> {
        if !self.are_enforced() {
            return Ok(true);
        }
        let (reply, answer) = oneshot::channel();
        lock(&self.policy_lists.waiters).entry(namespace.into()).or_default().push(reply);
        self.policy_lists.queue.push(namespace.into());
        let Ok(listing) = answer.await else { return Ok(false) };
        let listed = listing?;
        Ok(lock(&self.state).scopes.get(namespace).is_some_and(|scope| scope.has_policies(listed.iter())))
    }

    /// Returns the security groups for the pod's port. `present` holds the port's current groups, if the port exists.
    /// If the result is `None`, the pod must wait, and is queued again when it can go on.
    pub async fn groups_for(&self, pod: &Pod, chosen: &Chosen, present: Option<&[Id]>) -> Option<Vec<Id>> {
        let defaults = self.topology.defaults();
        let original = chosen.groups.as_ref().unwrap_or(&defaults.security_groups);
        if !self.are_enforced() {
            return Some(original.clone());
        }
        let wanted = self.planned_membership(pod, chosen.groups.as_deref()).await?;
        if wanted.groups.is_empty() {
            return Some(wanted.kept);
        }
        let mut state = lock(&self.state);
        let assignment = state.plan.as_ref().and_then(|plan| match present.filter(|_| !state.inherited.is_empty()) {
            Some(present) => state.group_state.assignment_in_takeover(&wanted, plan, present, &state.inherited),
            None => state.group_state.assignment(&wanted, plan, present),
        });
        let error = match &assignment {
            Some(assignment) if assignment.missing.is_empty() => return Some(assignment.groups.clone()),
            Some(assignment) => assignment.missing.iter().find_map(|key| state.group_state.error(key)),
            None => state.resync_error.as_ref().filter(|_| state.plan.is_none() && present.is_none()),
        };
        if let Some(error) = error {
            let message = format!("The pod lacks a security group that NetworkPolicies give it. {}", error.message);
            self.clients.events.warn(pod.reference(), error.reason, message, None);
        }
        let temporary =
            state.plan.as_ref().zip(present).map(|(plan, it)| state.group_state.temporary_groups(&wanted, plan, it));
        state.waiting.insert(pod.key(), wanted.groups.into_iter().chain(temporary.into_iter().flatten()).collect());
        assignment.map(|assignment| assignment.groups)
    }

    /// Returns the pod's membership. If the plan does not account for the pod yet, this waits for a new plan first.
    async fn planned_membership(&self, pod: &Pod, chosen: Option<&[Id]>) -> Option<Membership> {
        let membership = || {
            let state = &mut *lock(&self.state);
            state.chosen_groups.extend(chosen.map(|groups| (pod.key(), groups.to_vec())));
            let membership = self.membership(state, pod, chosen);
            if membership.is_none() && !state.original_groups.are_fetched(chosen.unwrap_or_default()) {
                self.resync_needed.notify_one();
            }
            membership
        };
        let wanted = membership()?;
        // The pod may be the first that a policy selects, or the first in which a named port has this number.
        let is_unplanned = |plan: &Plan, key: &GroupKey| {
            let is_unready = || lock(&self.state).group_state.progress(key, plan).is_none_or(|it| !it.is_settled);
            !plan.groups.contains_key(key) || (plan.need(key) == Need::Idle && !key.is_peer_group() && is_unready())
        };
        if self.plan().is_some_and(|plan| wanted.groups.iter().any(|key| is_unplanned(&plan, key))) {
            self.planner.catch_up().await;
            return membership();
        }
        Some(wanted)
    }

    /// Whether the change of groups restricts a port. Such an update goes ahead of other calls to Neutron.
    pub fn is_restricting(&self, present: &[Id], wanted: &[Id]) -> bool {
        let state = lock(&self.state);
        state.plan.as_ref().is_some_and(|plan| state.group_state.is_restricting(plan, present, wanted))
    }

    /// Whether Kuryr may change a port that is in these groups. If policies are not enforced, it changes only a port
    /// that may still be in a group that policies left behind.
    pub fn may_change_groups(&self, groups: Option<&[Id]>) -> bool {
        let group_state = &lock(&self.state).group_state;
        let is_left_over = |groups: &[Id]| groups.iter().any(|id| group_state.key_of(id).is_some());
        self.are_enforced() || (!group_state.existing().is_empty() && groups.is_none_or(is_left_over))
    }

    /// Whether a new pod with these options could be given exactly these groups.
    pub fn could_assign(&self, chosen: &Chosen, groups: &[Id]) -> bool {
        let state = lock(&self.state);
        let defaults = self.topology.defaults();
        let original = chosen.groups.as_ref().unwrap_or(&defaults.security_groups);
        match &state.plan {
            _ if groups == original => true,
            _ if !self.are_enforced() => false,
            None => true,
            Some(plan) => {
                let is_planned =
                    |id: &Id| state.group_state.key_of(id).is_some_and(|key| plan.groups.contains_key(key));
                let others: Vec<_> = groups.iter().filter(|id| !is_planned(id)).collect();
                let are_kept = chosen.groups.is_some() && others.iter().all(|id| original.contains(id));
                others.is_empty() || are_kept || others.into_iter().eq(original)
            }
        }
    }

    pub fn class_groups(&self, groups: &[Id]) -> ClassGroups {
        let state = lock(&self.state);
        match &state.plan {
            _ if groups == self.topology.defaults().security_groups => ClassGroups::Complete(GroupGenerations::new()),
            _ if !self.are_enforced() => ClassGroups::Unfit,
            Some(plan) => state.group_state.class_groups(groups, plan),
            None => ClassGroups::Changing,
        }
    }

    /// Returns what a node will work out for a pod that has chosen no groups, or `None` if its namespace is not known.
    pub fn group_generations(&self, pod: &Pod) -> Option<GroupGenerations> {
        Some(lock(&self.state).scopes.get(pod.namespace())?.group_generations(pod))
    }

    /// Waits until [`Self::class_groups`] may have a new answer for some groups, and returns those.
    pub async fn next_progressed_groups(&self) -> HashSet<Id> {
        self.has_progressed.notified().await;
        std::mem::take(&mut lock(&self.state).progressed)
    }

    /// Has the groups of these pods set up as urgently as if the pods were on a node already.
    pub fn expect_pods(&self, pods: Vec<Arc<Pod>>) {
        let state = &mut *lock(&self.state);
        let is_idle =
            |key: &GroupKey| key.is_rule_group() && state.plan.as_ref().is_some_and(|it| it.need(key) == Need::Idle);
        let has_idle_group = |pod: &Arc<Pod>| {
            let membership =
                state.scopes.get(pod.namespace()).and_then(|it| it.membership(pod, None, &state.original_groups));
            membership.is_some_and(|it| it.groups.iter().any(is_idle))
        };
        if pods != state.upcoming && pods.iter().any(has_idle_group) {
            self.planner.plan_soon();
        }
        state.upcoming = pods;
    }

    /// Returns the groups of a pod that is yet to come and will choose none, if they are all ready.
    pub fn ready_groups_for(&self, pod: &Pod) -> Option<Vec<Id>> {
        if !self.are_enforced() {
            return Some(self.topology.defaults().security_groups.clone());
        }
        let state = &mut *lock(&self.state);
        let wanted = self.membership(state, pod, None)?;
        let assignment = state.group_state.assignment(&wanted, state.plan.as_ref()?, None)?;
        assignment.missing.is_empty().then_some(assignment.groups)
    }

    pub fn are_planned(&self) -> bool {
        self.plan().is_some() || self.are_absent()
    }

    /// Returns the plan if its isolated pods admit all load balancers, so that those must enforce the policies.
    pub fn plan_for_load_balancers(&self) -> Option<Arc<Plan>> {
        self.plan().filter(|plan| plan.trusts_load_balancers)
    }

    /// Waits for an up-to-date plan, and returns whether it has the same allowed clients as `plan`. A plan lags behind
    /// the caches, so it may have none yet for a new Service.
    pub async fn are_allowed_clients_current(&self, plan: Option<&Plan>) -> bool {
        if !self.are_absent() {
            self.planner.catch_up().await;
        }
        self.plan_for_load_balancers().as_ref().map(|now| &now.allowed_clients)
            == plan.map(|plan| &plan.allowed_clients)
    }

    /// Returns `None` until the policies have been planned. Every Service is queued again at that point.
    pub fn restrictions_of(&self, service: &ObjectKey) -> Option<Restrictions> {
        self.are_planned().then(|| self.plan().map(|plan| plan.restrictions_of(service)).unwrap_or_default())
    }

    /// Whether there is no policy to enforce.
    pub fn are_absent(&self) -> bool {
        !self.are_enforced() || self.policies.count() == 0
    }

    /// Returns once the plan reflects everything that is in the caches now.
    pub async fn catch_up(&self) {
        self.planner.catch_up().await;
    }

    /// Does the same, but lets the planner pause first, so that one run serves many callers.
    pub async fn catch_up_after_pause(&self) {
        self.planner.catch_up_after_pause().await;
    }

    /// Whether a Service's load balancer may gain members. It may if `restrictions` are still what the policies ask
    /// for, and no outdated egress rule would let a pod reach the members through these cluster IPs. The caller must
    /// have waited for [`Self::catch_up`] since it learnt of the members.
    pub fn are_ready_for(&self, service: &ObjectKey, restrictions: &Restrictions, cluster_ips: &[IpAddr]) -> bool {
        if self.are_absent() {
            return true;
        }
        self.restrictions_of(service).as_ref() == Some(restrictions)
            && self.plan().is_some_and(|plan| !lock(&self.state).group_state.exposes(cluster_ips, &plan))
    }
}
