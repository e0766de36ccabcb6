//! Reports the status of one NetworkPolicy, in its Events and in its KuryrNetworkPolicy.

use std::time::Duration;

use crate::api::Object;
use kube::api::Patch;
use serde_json::json;
use tokio::time::Instant;
use tracing::debug;

use super::{PolicyReconciler, State};
use crate::api::ObjectKey;
use crate::api::event::POLICY_NOT_ENFORCED;
use crate::api::kuryr_network_policy::{FINALIZER, KuryrNetworkPolicy};
use crate::api::network_policy::NetworkPolicy;
use crate::api::pod::Pod;
use crate::features::policy::plan::Plan;
use crate::features::policy::plan::group_state::GroupState;
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::kuryr_network_policy::{Applied, build_manifest};
use crate::features::policy::plan::notices::NOT_IN_FULL;
use crate::framework::error::ReconcileError;
use crate::framework::queue::Outcome;
use crate::runtime::lock;

const NOT_ENFORCED: &str = "This policy is not enforced, and its pods are as open as pod_security_groups leave them. \
                            In [kubernetes] of kuryr.conf, add policy to enabled_handlers and set \
                            pod_security_groups_driver = policy.";
/// The warning is repeated this often, because Kubernetes deletes an Event after an hour.
const REMINDER_INTERVAL: Duration = Duration::from_secs(1800);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A new or changed policy is not reported as incomplete before this time. Most are applied sooner, so their
/// KuryrNetworkPolicy is written only once.
const NEW_POLICY_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// The same grace period for a policy that has been reported before, for example after a restart. It is also how long a
/// pod may lag before a notice names it.
const PENDING_GRACE_PERIOD: Duration = Duration::from_secs(10);

impl PolicyReconciler<'_> {
    pub(super) async fn reconcile_status(&self, key: ObjectKey) -> Outcome {
        let policy = self.policies.get(&key);
        let kuryr_policy = self.kuryr_policies.get(&key);
        if policy.is_none() {
            lock(&self.state).pending.remove(&key);
        }
        match self.try_reconcile_status(policy.as_deref(), kuryr_policy.as_deref()).await {
            Ok(outcome) => return outcome,
            Err(error) => match policy.filter(|_| !error.is_stale_read()) {
                Some(policy) => {
                    self.clients.events.warn(policy.reference(), error.reason(), error.to_string(), error.request_id())
                }
                None => debug!("NetworkPolicy {key} will be reconciled again. {error}"),
            },
        }
        Outcome::Failed
    }

    async fn try_reconcile_status(
        &self,
        policy: Option<&NetworkPolicy>,
        kuryr_policy: Option<&KuryrNetworkPolicy>,
    ) -> Result<Outcome, ReconcileError> {
        let mut outcome = Outcome::Done;
        if let Some(policy) = policy {
            self.clients.kubernetes.remove_finalizer(policy, FINALIZER).await?;
            if !self.are_enforced() {
                self.clients.events.warn(policy.reference(), POLICY_NOT_ENFORCED, NOT_ENFORCED.into(), None);
                outcome = Outcome::RequeueAfter(REMINDER_INTERVAL);
            }
        }
        match (policy.filter(|_| self.are_enforced()), kuryr_policy) {
            (None, None) => {}
            (Some(_), Some(kuryr_policy)) if kuryr_policy.is_inherited() && self.is_taking_over() => {}
            (Some(policy), kuryr_policy) if !kuryr_policy.is_some_and(KuryrNetworkPolicy::is_terminating) => {
                outcome = self.write_status(policy, kuryr_policy).await?;
            }
            (policy, kuryr_policy) => {
                let Some(kuryr_policy) = kuryr_policy.filter(|_| self.plan_as_leader().is_some()) else {
                    return Ok(outcome);
                };
                let is_its_own = |key: &GroupKey| key.is_of_policy(&kuryr_policy.status.policy_uid);
                let has_groups = || {
                    let group_state = &lock(&self.state).group_state;
                    let mut listed =
                        kuryr_policy.status.groups.iter().filter_map(|group| group_state.key_of(&group.id));
                    group_state.existing().keys().any(is_its_own) || listed.any(GroupKey::is_retired)
                };
                // The KuryrNetworkPolicy stays until the policy's groups are deleted, so that an operator who waits for
                // it to disappear can then safely remove Kuryr.
                if policy.is_none() && has_groups() {
                    return Ok(Outcome::RequeueAfter(POLL_INTERVAL));
                }
                self.clients.kubernetes.finalize_and_delete(kuryr_policy, FINALIZER).await?;
                self.kuryr_policies.catch_up_with_deletion(kuryr_policy).await;
            }
        }
        Ok(outcome)
    }

    /// Has the status of the namespace's policies checked again, because a pod's port has not been given its groups.
    pub fn requeue_policies_in(&self, namespace: &str) {
        self.policies.by_index(namespace).iter().for_each(|policy| self.status_queue.push(policy.key()));
    }

    /// Returns the name of the first selected pod whose port is not in the groups that it should be in.
    fn first_lagging_pod(&self, policy: &NetworkPolicy, state: &State, plan: &Plan) -> Option<String> {
        let pods = self.caches.pods.by_index(policy.namespace());
        let selected = pods.iter().filter(|pod| policy.selector.matches(&pod.labels));
        selected.filter(|pod| self.is_lagging(pod, state, plan)).map(|pod| pod.key().name).min()
    }

    /// Whether the pod has a port that is not in the groups that it should be in.
    pub(super) fn is_lagging(&self, pod: &Pod, state: &State, plan: &Plan) -> bool {
        let Some(scope) = state.scopes.get(pod.namespace()).filter(|_| !pod.is_finished()) else { return false };
        let Some(kuryr_port) = self.caches.kuryr_ports.get(&pod.key()).filter(|it| it.has_port_for(pod)) else {
            // The node has given the pod a port that is not recorded yet, and its groups are not known.
            return pod.has_network() && pod.needs_port() && !pod.is_terminating();
        };
        let present = kuryr_port.status.security_groups.as_deref();
        let membership =
            scope.membership(pod, kuryr_port.pod_options().class.groups.as_deref(), &state.original_groups);
        let wanted = membership.and_then(|membership| state.group_state.assignment(&membership, plan, present));
        wanted.is_none_or(|it| Some(&it.groups[..]) != present || it.missing.iter().any(GroupKey::is_base))
    }

    async fn write_status(
        &self,
        policy: &NetworkPolicy,
        stored: Option<&KuryrNetworkPolicy>,
    ) -> Result<Outcome, ReconcileError> {
        let key = policy.key();
        let Some(plan) = self.plan_as_leader() else { return Ok(Outcome::Done) };
        let Some(planned) = plan.policies.get(&key).filter(|it| it.uid_and_generation == policy.uid_and_generation())
        else {
            return Ok(Outcome::Done);
        };
        let has_group = stored.is_some_and(|it| it.status.security_group_id.is_some());
        let stored = stored.map(|it| &it.status).filter(|status| status.policy_uid == policy.uid());
        let mut notices = planned.notices.clone();
        let mut outcome = Outcome::Done;
        let wanted = {
            let state = &mut *lock(&self.state);
            let group_state = &state.group_state;
            let lagging_pod = self.first_lagging_pod(policy, state, &plan);
            let progress: Vec<_> = planned.groups.iter().map(|group| group_state.progress(group, &plan)).collect();
            let has_temporary_group = planned.groups.iter().any(GroupKey::is_temporary);
            if lagging_pod.is_some()
                || has_temporary_group
                || !progress.iter().all(|it| it.is_some_and(|it| it.is_settled))
            {
                let waited = state.pending.entry(key.clone()).or_insert_with(Instant::now).elapsed();
                let is_new = stored.is_none_or(|status| status.policy_generation != policy.metadata.generation);
                outcome = Outcome::RequeueAfter(POLL_INTERVAL.max(waited / 10).min(PENDING_GRACE_PERIOD));
                if waited < if is_new { NEW_POLICY_GRACE_PERIOD } else { PENDING_GRACE_PERIOD } {
                    return Ok(outcome);
                }
                if let Some(pod) = lagging_pod.as_ref().filter(|_| waited >= PENDING_GRACE_PERIOD) {
                    let text =
                        format!("Pod {pod} is not in its groups yet, and may be as open as before. See its Events.");
                    notices.add(NOT_IN_FULL, text);
                }
            } else {
                state.pending.remove(&key);
            }
            for error in progress.iter().flatten().flat_map(|it| &it.error) {
                notices.add(error.reason, format!("It is not applied in full. {}", error.message));
            }
            let main = GroupKey::of_policy(policy);
            let applied = Applied {
                main: group_state
                    .existing()
                    .get(&main)
                    .filter(|_| planned.groups.contains(&main))
                    .map(|it| (&it.id, &it.rules[..])),
                groups: planned
                    .groups
                    .iter()
                    .filter_map(|key| Some((key, &group_state.existing().get(key)?.id)))
                    .collect(),
                rules: rule_counts(
                    planned.groups.iter().filter(|key| key.is_of_policy(policy.uid())),
                    group_state,
                    &plan,
                ),
                is_complete: lagging_pod.is_none()
                    && !has_temporary_group
                    && progress.iter().all(|it| it.is_some_and(|it| it.is_complete)),
                notices: notices.iter().map(|(_, message)| message).collect(),
            };
            build_manifest(policy, &applied)
        };
        for (reason, message) in notices.iter().filter(|(_, text)| stored.is_none_or(|it| !it.notices.contains(text))) {
            self.clients.events.warn(policy.reference(), reason, message, None);
        }
        if stored.is_none_or(|status| wanted["status"]["digest"] != status.digest) {
            // Server-side apply removes only the fields that we wrote. An id that the Python Kuryr wrote must be
            // cleared with a patch if the policy no longer has a main group.
            if has_group && wanted["status"]["securityGroupId"].is_null() {
                let forget = Patch::Merge(json!({"status": {"securityGroupId": null}}));
                self.clients.kubernetes.patch::<KuryrNetworkPolicy>(&key, forget).await?;
            }
            self.kuryr_policies.catch_up_with(&self.clients.kubernetes.apply(&key, wanted).await?).await;
        }
        Ok(outcome)
    }
}

/// Returns how many of their planned rules these groups have, and how many are planned.
fn rule_counts<'a>(keys: impl Iterator<Item = &'a GroupKey>, group_state: &GroupState, plan: &Plan) -> (usize, usize) {
    let groups = keys.filter_map(|key| Some((key, plan.groups.get(key)?)));
    groups.fold((0, 0), |(made, planned), (key, group)| {
        (made + group_state.changes(key, group).in_place, planned + group.rule_count())
    })
}
