//! One pass over one NetworkPolicy: its Events, and its KuryrNetworkPolicy.

use std::time::Duration;

use kube::Resource;
use kube::api::Patch;
use serde_json::json;
use tokio::time::Instant;
use tracing::debug;

use super::{Policies, State};
use crate::controller::queue::Outcome;
use crate::controller::trouble::Trouble;
use crate::model::ObjectKey;
use crate::model::event::POLICY_NOT_ENFORCED;
use crate::model::kuryr_policy::{FINALIZER, KuryrNetworkPolicy};
use crate::model::policy::NetworkPolicy;
use crate::plan::policy::Plan;
use crate::plan::policy::groups::GroupKey;
use crate::plan::policy::notices::NOT_IN_FULL;
use crate::plan::policy::record::{Applied, record};
use crate::plan::policy::stock::Stock;
use crate::runtime::lock;

const NOT_ENFORCED: &str = "This policy is not enforced, and its pods are as open as pod_security_groups leave them. \
                            In [kubernetes] of kuryr.conf, add policy to enabled_handlers and set \
                            pod_security_groups_driver = policy.";
/// Kubernetes forgets an Event after an hour.
const REMINDER: Duration = Duration::from_secs(1800);
const SOON: Duration = Duration::from_millis(500);
/// Most policies are applied sooner, and then their records are written once.
const NEW_PATIENCE: Duration = Duration::from_secs(2);
/// For a policy that was applied, as after a restart, and before pods that lag are told of.
const PATIENCE: Duration = Duration::from_secs(10);

impl Policies<'_> {
    pub(super) async fn keep_record(&self, key: ObjectKey) -> Outcome {
        let (policy, record) = (self.policies.get(&key), self.records.get(&key));
        if policy.is_none() {
            lock(&self.state).pending.remove(&key);
        }
        match self.record_pass(policy.as_deref(), record.as_deref()).await {
            Ok(outcome) => return outcome,
            Err(trouble) => match policy.filter(|_| !trouble.is_outdated_view()) {
                Some(policy) => self.context.events.warn(
                    policy.object_ref(&()),
                    trouble.reason(),
                    trouble.to_string(),
                    trouble.request_id(),
                ),
                None => debug!("NetworkPolicy {key} will be looked at again. {trouble}"),
            },
        }
        Outcome::Failed
    }

    async fn record_pass(
        &self,
        policy: Option<&NetworkPolicy>,
        record: Option<&KuryrNetworkPolicy>,
    ) -> Result<Outcome, Trouble> {
        let mut outcome = Outcome::Done;
        if let Some(policy) = policy {
            self.context.cluster.remove_finalizer(policy, FINALIZER).await?;
            if !self.are_enforced() {
                self.context.events.warn(policy.object_ref(&()), POLICY_NOT_ENFORCED, NOT_ENFORCED.into(), None);
                outcome = Outcome::AgainIn(REMINDER);
            }
        }
        match (policy.filter(|_| self.are_enforced()), record) {
            (None, None) => {}
            (Some(_), Some(record)) if record.is_inherited() && self.is_handing_over() => {}
            (Some(policy), record) if !record.is_some_and(KuryrNetworkPolicy::is_terminating) => {
                outcome = self.store(policy, record).await?;
            }
            (policy, record) => {
                let Some(record) = record.filter(|_| self.own_plan().is_some()) else { return Ok(outcome) };
                let is_its_own = |key: &GroupKey| key.is_of_policy(&record.status.policy_uid);
                let has_groups = || {
                    let stock = &lock(&self.state).stock;
                    let mut listed = record.status.groups.iter().filter_map(|group| stock.key_of(&group.id));
                    stock.held().keys().any(is_its_own) || listed.any(GroupKey::is_retired)
                };
                // It outlasts its groups, so that one who waits for the records to go may then remove Kuryr.
                if policy.is_none() && has_groups() {
                    return Ok(Outcome::AgainIn(SOON));
                }
                self.context.cluster.let_go(record, FINALIZER).await?;
                self.records.catch_up_with_deletion(record).await;
            }
        }
        Ok(outcome)
    }

    /// A pod's port has not taken its groups, so the policies of its namespace may not hold any more.
    pub fn review(&self, namespace: &str) {
        self.policies.in_group(namespace).iter().for_each(|policy| self.record_queue.push(policy.key()));
    }

    /// The first of the policy's pods whose port has other groups than it should.
    fn straggler(&self, policy: &NetworkPolicy, state: &State, plan: &Plan) -> Option<String> {
        let (context, scope) = (self.context, state.scopes.get(policy.namespace())?);
        let mut pods = context.pods.in_group(policy.namespace());
        pods.retain(|pod| {
            let record = context.port_records.get(&pod.key()).filter(|it| it.is_for(pod) && it.ports().count() > 0);
            record.filter(|_| policy.selector.matches(&pod.labels) && !pod.is_finished()).is_some_and(|record| {
                let present = record.status.security_groups.as_deref();
                let membership = scope.membership(pod, record.choices().class.groups.as_deref(), &state.usual);
                let wanted = membership.and_then(|membership| state.stock.grouping(&membership, plan, present));
                wanted.is_none_or(|it| Some(&it.groups[..]) != present || it.lacking.iter().any(GroupKey::is_base))
            })
        });
        pods.iter().map(|pod| pod.key().name).min()
    }

    async fn store(&self, policy: &NetworkPolicy, stored: Option<&KuryrNetworkPolicy>) -> Result<Outcome, Trouble> {
        let (key, Some(plan)) = (policy.key(), self.own_plan()) else { return Ok(Outcome::Done) };
        let Some(planned) = plan.policies.get(&key).filter(|it| it.edition == policy.edition()) else {
            return Ok(Outcome::Done);
        };
        let has_group = stored.is_some_and(|it| it.status.security_group_id.is_some());
        let stored = stored.map(|it| &it.status).filter(|status| status.policy_uid == policy.uid());
        let (mut notices, mut outcome) = (planned.notices.clone(), Outcome::Done);
        let wanted = {
            let state = &mut *lock(&self.state);
            let (stock, straggler) = (&state.stock, self.straggler(policy, state, &plan));
            let progress: Vec<_> = planned.groups.iter().map(|group| stock.progress(group, &plan)).collect();
            let is_bridged = planned.groups.iter().any(GroupKey::is_bridge);
            if straggler.is_some() || is_bridged || !progress.iter().all(|it| it.is_some_and(|it| it.is_settled)) {
                let waited = state.pending.entry(key.clone()).or_insert_with(Instant::now).elapsed();
                let is_new = stored.is_none_or(|status| status.policy_generation != policy.metadata.generation);
                outcome = Outcome::AgainIn(SOON.max(waited / 10).min(PATIENCE));
                if waited < if is_new { NEW_PATIENCE } else { PATIENCE } {
                    return Ok(outcome);
                }
                if let Some(pod) = straggler.as_ref().filter(|_| waited >= PATIENCE) {
                    let text =
                        format!("Pod {pod} is not in its groups yet, and may be as open as before. See its Events.");
                    notices.add(NOT_IN_FULL, text);
                }
            } else {
                state.pending.remove(&key);
            }
            for trouble in progress.iter().flatten().flat_map(|it| &it.trouble) {
                notices.add(trouble.reason, format!("It is not applied in full. {}", trouble.message));
            }
            let main = GroupKey::of_policy(policy);
            let applied = Applied {
                main: stock
                    .held()
                    .get(&main)
                    .filter(|_| planned.groups.contains(&main))
                    .map(|it| (&it.id, &it.rules[..])),
                groups: planned.groups.iter().filter_map(|key| Some((key, &stock.held().get(key)?.id))).collect(),
                rules: rule_counts(planned.groups.iter().filter(|key| key.is_of_policy(policy.uid())), stock, &plan),
                is_whole: straggler.is_none()
                    && !is_bridged
                    && progress.iter().all(|it| it.is_some_and(|it| it.is_whole)),
                notices: notices.iter().map(|(_, message)| message).collect(),
            };
            record(policy, &applied)
        };
        for (reason, message) in notices.iter().filter(|(_, text)| stored.is_none_or(|it| !it.notices.contains(text))) {
            self.context.events.warn(policy.object_ref(&()), reason, message, None);
        }
        if stored.is_none_or(|status| wanted["status"]["digest"] != status.digest) {
            // Applying takes away only what we wrote, and the Python Kuryr's group may have been replaced by none.
            if has_group && wanted["status"]["securityGroupId"].is_null() {
                let forget = Patch::Merge(json!({"status": {"securityGroupId": null}}));
                self.context.cluster.patch::<KuryrNetworkPolicy>(&key, forget).await?;
            }
            self.records.catch_up_with(&self.context.cluster.apply(&key, wanted).await?).await;
        }
        Ok(outcome)
    }
}

/// How many of their planned rules these groups have, and how many are planned.
fn rule_counts<'a>(keys: impl Iterator<Item = &'a GroupKey>, stock: &Stock, plan: &Plan) -> (usize, usize) {
    let groups = keys.filter_map(|key| Some((key, plan.groups.get(key)?)));
    groups.fold((0, 0), |(made, planned), (key, group)| {
        (made + stock.changes(key, group).in_place, planned + group.rule_count())
    })
}
