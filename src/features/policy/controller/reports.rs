//! Shares the progress of the security groups among active controllers. The leader writes a KuryrSecurityGroup for each
//! group, and the other controllers read those instead of listing the groups in Neutron.

use std::sync::Arc;

use serde_json::json;
use tracing::debug;

use super::{PolicyReconciler, State, takeover};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_security_group::KuryrSecurityGroup;
use crate::features::policy::plan::groups::GroupKey;
use crate::framework::queue::Outcome;
use crate::runtime::lock;

impl PolicyReconciler<'_> {
    pub fn report_changed(&self, report: &KuryrSecurityGroup) {
        let key = GroupKey::from_purpose(&report.spec.purpose);
        let mut state = lock(&self.state);
        if state.group_state.is_from_reports() {
            self.apply_report(&mut state, &key);
        } else {
            self.report_queue.push(key);
        }
    }

    pub(super) fn apply_report(&self, state: &mut State, key: &GroupKey) {
        let before = state.group_state.id_of(key);
        let report = self.caches.kuryr_security_groups.get(&KuryrSecurityGroup::key_for(&key.to_string()));
        let plan = state.plan.as_ref().and_then(|plan| plan.groups.get(key));
        // Reports are kept up to date only if all controllers are active. Otherwise any that exist are stale.
        let report = report.as_ref().filter(|_| self.settings.all_active);
        state.group_state.apply_report(key, report.map(|it| &it.spec), plan);
        self.requeue_dependents(state, key);
        let now = state.group_state.id_of(key);
        let is_planned = state.plan.as_ref().is_some_and(|plan| plan.groups.contains_key(key));
        // Ports must leave a group that has been replaced, or that is left over from when policies were enforced.
        let to_leave = if self.are_enforced() { before.as_ref().filter(|_| is_planned) } else { now.as_ref() };
        if let Some(group) = to_leave.filter(|_| now != before) {
            let may_be_in_it =
                |it: &&Arc<KuryrPort>| it.status.security_groups.as_ref().is_none_or(|all| all.contains(group));
            self.caches.kuryr_ports.all().iter().filter(may_be_in_it).for_each(|it| self.wakeups.pods.push(it.key()));
            self.wakeups.classes_changed.notify_one();
        }
    }

    /// Lets a controller that is not the leader follow the takeover. The leader rewrites the Python Kuryr's
    /// KuryrNetworkPolicies once pods may leave the old groups.
    pub(super) fn follow_takeover(&self) {
        let mut state = lock(&self.state);
        if state.group_state.is_from_reports() && !state.inherited.is_empty() {
            let remaining = takeover::inherited_groups(self.settings, self.caches);
            if std::mem::replace(&mut state.inherited, remaining.clone()) != remaining {
                self.caches.pods.all().iter().for_each(|pod| self.wakeups.pods.push(pod.key()));
            }
        }
    }

    pub(super) async fn reconcile_report(&self, key: GroupKey) -> Outcome {
        let object = KuryrSecurityGroup::key_for(&key.to_string());
        let plan = self.plan_as_leader();
        let stored = self.caches.kuryr_security_groups.get(&object);
        let Some(plan) = plan else { return Outcome::Done };
        let wanted = lock(&self.state).group_state.report(&key, &plan);
        let written = match (wanted.filter(|_| self.settings.all_active && !key.is_spare()), stored) {
            (None, None) => return Outcome::Done,
            (None, Some(stored)) => self.clients.kubernetes.delete(&*stored).await,
            // A report without a plan digest means only that the group has yet to be checked. The stored report is kept
            // then, so that the pods of the other controllers need not wait.
            (Some(it), Some(stored)) if it == stored.spec || (it.plan.is_empty() && it.id == stored.spec.id) => {
                return Outcome::Done;
            }
            (Some(wanted), _) => {
                let manifest = json!({"metadata": {"name": object.name}, "spec": wanted});
                self.clients.kubernetes.apply::<KuryrSecurityGroup>(&object, manifest).await.map(drop)
            }
        };
        written
            .inspect_err(|error| debug!("Group {key} is not reported yet. {error}"))
            .map_or(Outcome::Failed, |()| Outcome::Done)
    }
}
