//! What pods, pools and balancers ask of the policies.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use kube::Resource;
use kube::api::ObjectMeta;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::PolicyReconciler;
use crate::api::network_policy::NetworkPolicy;
use crate::api::pod::Pod;
use crate::api::pod_options::Chosen;
use crate::api::{Id, ObjectKey};
use crate::clients::kubernetes::Error;
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::membership::Membership;
use crate::features::policy::plan::{Guards, Need, Plan};
use crate::framework::queue::{Outcome, Queue};
use crate::runtime::lock;

type Listing = Result<Arc<Vec<ObjectMeta>>, Error>;

/// All pods of a namespace that ask while one list is under way share the next.
#[derive(Default)]
pub struct Listings {
    asked: Mutex<HashMap<String, Vec<oneshot::Sender<Listing>>>>,
    queue: Queue<String>,
}

impl PolicyReconciler<'_> {
    pub(super) async fn serve_listings(&self) {
        let list = async |namespace: String| {
            let askers = lock(&self.listings.asked).remove(&namespace).unwrap_or_default();
            if !askers.is_empty() {
                let listing = self.clients.kubernetes.metadata_in::<NetworkPolicy>(&namespace).await.map(Arc::new);
                askers.into_iter().for_each(|asker| drop(asker.send(listing.clone())));
            }
            Outcome::Done
        };
        self.listings.queue.work("listings", &CancellationToken::new(), list).await;
    }

    /// Whether we know the namespace's policies as they are now. The watches of pods and of policies are not ordered,
    /// and a policy that was made just before its pod must not be missed.
    pub async fn are_current_in(&self, namespace: &str) -> Result<bool, Error> {
        if !self.are_enforced() {
            return Ok(true);
        }
        let (reply, answer) = oneshot::channel();
        lock(&self.listings.asked).entry(namespace.into()).or_default().push(reply);
        self.listings.queue.push(namespace.into());
        let Ok(listing) = answer.await else { return Ok(false) };
        let listed = listing?;
        Ok(lock(&self.state).scopes.get(namespace).is_some_and(|scope| scope.has_policies(listed.iter())))
    }

    /// The groups for the pod's port, which has `present` if it exists. With `None` the pod waits, and is woken.
    pub async fn groups_for(&self, pod: &Pod, chosen: &Chosen, present: Option<&[Id]>) -> Option<Vec<Id>> {
        let site = self.topology.site();
        let usual = chosen.groups.as_ref().unwrap_or(&site.security_groups);
        if !self.are_enforced() {
            return Some(usual.clone());
        }
        let wanted = self.planned_membership(pod, chosen.groups.as_deref()).await?;
        if wanted.groups.is_empty() {
            return Some(wanted.kept);
        }
        let mut state = lock(&self.state);
        let grouping = state.plan.as_ref().and_then(|plan| match present.filter(|_| !state.inherited.is_empty()) {
            Some(present) => state.group_state.grouping_in_handover(&wanted, plan, present, &state.inherited),
            None => state.group_state.grouping(&wanted, plan, present),
        });
        let error = match &grouping {
            Some(grouping) if grouping.lacking.is_empty() => return Some(grouping.groups.clone()),
            Some(grouping) => grouping.lacking.iter().find_map(|key| state.group_state.error(key)),
            None => state.resync_error.as_ref().filter(|_| state.plan.is_none() && present.is_none()),
        };
        if let Some(error) = error {
            let message = format!("The pod lacks a security group that NetworkPolicies give it. {}", error.message);
            self.clients.events.warn(pod.object_ref(&()), error.reason, message, None);
        }
        let bridges = state.plan.as_ref().zip(present).map(|(plan, it)| state.group_state.bridges(&wanted, plan, it));
        state.waiting.insert(pod.key(), wanted.groups.into_iter().chain(bridges.into_iter().flatten()).collect());
        grouping.map(|grouping| grouping.groups)
    }

    /// Has the plan take the pod into account first, where it does not yet.
    async fn planned_membership(&self, pod: &Pod, chosen: Option<&[Id]>) -> Option<Membership> {
        let membership = || {
            let state = &mut *lock(&self.state);
            state.choices.extend(chosen.map(|groups| (pod.key(), groups.to_vec())));
            let membership = self.membership(state, pod, chosen);
            if membership.is_none() && !state.usual.are_listed(chosen.unwrap_or_default()) {
                self.survey_needed.notify_one();
            }
            membership
        };
        let wanted = membership()?;
        // It may be the first pod that a policy selects, or the first in which a port's name has this number.
        let is_unforeseen = |plan: &Plan, key: &GroupKey| {
            let is_unready = || lock(&self.state).group_state.progress(key, plan).is_none_or(|it| !it.is_settled);
            !plan.groups.contains_key(key) || (plan.need(key) == Need::Idle && !key.is_of_peers() && is_unready())
        };
        if self.plan().is_some_and(|plan| wanted.groups.iter().any(|key| is_unforeseen(&plan, key))) {
            self.rounds.catch_up().await;
            return membership();
        }
        Some(wanted)
    }

    /// Whether the change makes a port tighter, and so is to overtake other calls.
    pub fn is_closing(&self, present: &[Id], wanted: &[Id]) -> bool {
        let state = lock(&self.state);
        state.plan.as_ref().is_some_and(|plan| state.group_state.is_closing(plan, present, wanted))
    }

    /// Whether a port's groups are ours to change. Without policies they stay, but for those that policies left.
    pub fn govern(&self, groups: Option<&[Id]>) -> bool {
        let group_state = &lock(&self.state).group_state;
        let is_left_over = |groups: &[Id]| groups.iter().any(|id| group_state.key_of(id).is_some());
        self.are_enforced() || (!group_state.held().is_empty() && groups.is_none_or(is_left_over))
    }

    /// Whether a new pod that has chosen so could get just these groups.
    pub fn could_give(&self, chosen: &Chosen, groups: &[Id]) -> bool {
        let state = lock(&self.state);
        let site = self.topology.site();
        let usual = chosen.groups.as_ref().unwrap_or(&site.security_groups);
        match &state.plan {
            _ if groups == usual => true,
            _ if !self.are_enforced() => false,
            None => true,
            Some(plan) => {
                let is_planned =
                    |id: &Id| state.group_state.key_of(id).is_some_and(|key| plan.groups.contains_key(key));
                let others: Vec<_> = groups.iter().filter(|id| !is_planned(id)).collect();
                let are_kept = chosen.groups.is_some() && others.iter().all(|id| usual.contains(id));
                others.is_empty() || are_kept || others.into_iter().eq(usual)
            }
        }
    }

    pub fn are_planned(&self) -> bool {
        self.plan().is_some() || !self.are_enforced() || self.policies.count() == 0
    }

    /// The plan, if by it isolated pods admit all balancers.
    pub fn guarding_plan(&self) -> Option<Arc<Plan>> {
        self.plan().filter(|plan| plan.trusts_balancers)
    }

    /// Whether that is what all in the caches leads to. A plan lags, and a new Service has no guards in it.
    pub async fn still_guard_as(&self, plan: Option<&Plan>) -> bool {
        if self.are_enforced() && self.policies.count() > 0 {
            self.rounds.catch_up().await;
        }
        self.guarding_plan().as_ref().map(|now| &now.guards) == plan.map(|plan| &plan.guards)
    }

    /// `None` until they are known, which has every Service looked at again.
    pub fn guards_of(&self, service: &ObjectKey) -> Option<Guards> {
        self.are_planned().then(|| self.plan().and_then(|plan| plan.guards.get(service).cloned()).unwrap_or_default())
    }

    /// Whether a balancer that was planned with these guards may gain members: no policy's rule is left that would
    /// let a pod reach them through these cluster IPs and should not.
    pub async fn are_ready_for(&self, service: &ObjectKey, guards: &Guards, cluster_ips: &[IpAddr]) -> bool {
        if !self.are_enforced() || self.policies.count() == 0 {
            return true;
        }
        self.rounds.catch_up().await;
        self.guards_of(service).as_ref() == Some(guards)
            && self.plan().is_some_and(|plan| !lock(&self.state).group_state.exposes(cluster_ips, &plan))
    }
}
