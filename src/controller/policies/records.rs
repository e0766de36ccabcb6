//! One pass over one NetworkPolicy: its Events, and its KuryrNetworkPolicy.

use std::time::Duration;

use kube::Resource;
use tracing::debug;

use super::Policies;
use crate::controller::queue::Outcome;
use crate::controller::setback::Setback;
use crate::model::ObjectKey;
use crate::model::kuryr_policy::{FINALIZER, KuryrNetworkPolicy};
use crate::model::policy::NetworkPolicy;
use crate::plan::policy::groups::GroupKey;
use crate::plan::policy::record::{Applied, record};
use crate::runtime::lock;

const NOT_ENFORCED: &str = "This policy is not enforced, and its pods are as open as pod_security_groups leave them. \
                            In [kubernetes] of kuryr.conf, add policy to enabled_handlers and set \
                            pod_security_groups_driver = policy.";
/// Kubernetes forgets an Event after an hour.
const REMINDER: Duration = Duration::from_secs(1800);
const SOON: Duration = Duration::from_secs(1);

impl Policies<'_> {
    pub(super) async fn keep_record(&self, key: ObjectKey) -> Outcome {
        let (policy, record) = (self.policies.get(&key), self.records.get(&key));
        match self.record_pass(policy.as_deref(), record.as_deref()).await {
            Ok(outcome) => return outcome,
            Err(setback) => match policy.filter(|_| !setback.is_outdated_view()) {
                Some(policy) => {
                    self.context.events.warn(policy.object_ref(&()), setback.reason(), setback.to_string(), None)
                }
                None => debug!("NetworkPolicy {key} will be looked at again. {setback}"),
            },
        }
        Outcome::Failed
    }

    async fn record_pass(
        &self,
        policy: Option<&NetworkPolicy>,
        record: Option<&KuryrNetworkPolicy>,
    ) -> Result<Outcome, Setback> {
        let mut outcome = Outcome::Done;
        if let Some(policy) = policy {
            self.context.cluster.remove_finalizer(policy, FINALIZER).await?;
            if !self.are_enforced() {
                self.context.events.warn(policy.object_ref(&()), "PolicyNotEnforced", NOT_ENFORCED.into(), None);
                outcome = Outcome::AgainIn(REMINDER);
            }
        }
        match (policy.filter(|_| self.are_enforced()), record) {
            (None, None) => {}
            (Some(policy), record) if !record.is_some_and(KuryrNetworkPolicy::is_terminating) => {
                self.store(policy, record).await?
            }
            (policy, record) => {
                let Some(record) = record.filter(|_| self.plan().is_some()) else { return Ok(outcome) };
                let is_its_own = |key: &GroupKey| key.is_of_policy(&record.status.policy_uid);
                // It outlasts its groups, so that one who waits for the records to go may then remove Kuryr.
                if policy.is_none() && lock(&self.state).stock.held.keys().any(is_its_own) {
                    return Ok(Outcome::AgainIn(SOON));
                }
                self.context.cluster.let_go(record, FINALIZER).await?;
                self.records.catch_up_with_deletion(record).await;
            }
        }
        Ok(outcome)
    }

    /// Does nothing while a group is on its way. That group's end has the policy looked at again.
    async fn store(&self, policy: &NetworkPolicy, stored: Option<&KuryrNetworkPolicy>) -> Result<(), Setback> {
        let (key, Some(plan)) = (policy.key(), self.plan()) else { return Ok(()) };
        let Some(planned) = plan.policies.get(&key).filter(|it| it.edition == policy.edition()) else { return Ok(()) };
        let mut notices = planned.notices.clone();
        let wanted = {
            let stock = &lock(&self.state).stock;
            let progress = planned.groups.iter().map(|group| stock.progress(group, &plan).filter(|it| it.is_settled));
            let Some(progress) = progress.collect::<Option<Vec<_>>>() else { return Ok(()) };
            for trouble in progress.iter().flat_map(|it| &it.trouble) {
                notices.add(trouble.reason, format!("It is not applied in full. {}", trouble.message));
            }
            let main = GroupKey::of_policy(policy);
            let applied = Applied {
                main: stock
                    .held
                    .get(&main)
                    .filter(|_| planned.groups.contains(&main))
                    .map(|it| (&it.id, &it.rules[..])),
                groups: planned.groups.iter().filter_map(|key| Some((key, &stock.held.get(key)?.id))).collect(),
                is_whole: progress.iter().all(|it| it.is_whole),
                notices: notices.iter().map(|(_, message)| message).collect(),
            };
            record(policy, &applied)
        };
        let stored = stored.map(|it| &it.status).filter(|status| status.policy_uid == policy.uid());
        for (reason, message) in notices.iter().filter(|(_, text)| stored.is_none_or(|it| !it.notices.contains(text))) {
            self.context.events.warn(policy.object_ref(&()), reason, message, None);
        }
        if stored.is_none_or(|status| wanted["status"]["digest"] != status.digest) {
            self.records.catch_up_with(&self.context.cluster.apply(&key, wanted).await?).await;
        }
        Ok(())
    }
}
