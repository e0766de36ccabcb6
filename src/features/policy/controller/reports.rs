//! Among active controllers the lead reports how far each group is, and the others go by that.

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
        let key = GroupKey::of_report(&report.spec);
        let mut state = lock(&self.state);
        if state.group_state.is_hearsay() {
            self.believe(&mut state, &key);
        } else {
            self.report_queue.push(key);
        }
    }

    pub(super) fn believe(&self, state: &mut State, key: &GroupKey) {
        let before = state.group_state.id_of(key);
        let report = self.caches.kuryr_security_groups.get(&KuryrSecurityGroup::key_for(&key.to_string()));
        let plan = state.plan.as_ref().and_then(|plan| plan.groups.get(key));
        // Nobody keeps those up that one who leads alone finds.
        let report = report.as_ref().filter(|_| self.settings.all_active);
        state.group_state.believe(key, report.map(|it| &it.spec), plan);
        self.announce(state, key);
        let now = state.group_state.id_of(key);
        let is_planned = state.plan.as_ref().is_some_and(|plan| plan.groups.contains_key(key));
        // One that has been replaced, or that policies have left from when they were enforced.
        let to_leave = if self.are_enforced() { before.as_ref().filter(|_| is_planned) } else { now.as_ref() };
        if let Some(group) = to_leave.filter(|_| now != before) {
            let may_be_in_it =
                |record: &&Arc<KuryrPort>| record.status.security_groups.as_ref().is_none_or(|all| all.contains(group));
            self.caches
                .kuryr_ports
                .all()
                .iter()
                .filter(may_be_in_it)
                .for_each(|record| self.wakeups.pods.push(record.key()));
            self.wakeups.classes_changed.notify_one();
        }
    }

    /// The lead rewrites the Python Kuryr's records once pods may leave its groups.
    pub(super) fn follow_handover(&self) {
        let mut state = lock(&self.state);
        if state.group_state.is_hearsay() && !state.inherited.is_empty() {
            let left = takeover::inherited_groups(self.settings, self.caches);
            if std::mem::replace(&mut state.inherited, left.clone()) != left {
                self.caches.pods.all().iter().for_each(|pod| self.wakeups.pods.push(pod.key()));
            }
        }
    }

    pub(super) async fn reconcile_report(&self, key: GroupKey) -> Outcome {
        let object = KuryrSecurityGroup::key_for(&key.to_string());
        let (Some(plan), stored) = (self.own_plan(), self.caches.kuryr_security_groups.get(&object)) else {
            return Outcome::Done;
        };
        let wanted = lock(&self.state).group_state.report(&key, &plan);
        let written = match (wanted.filter(|_| self.settings.all_active && !key.is_spare()), stored) {
            (None, None) => return Outcome::Done,
            (None, Some(stored)) => self.clients.kubernetes.delete(&*stored).await,
            // A group that we are about to look at is as far as it was, and the others' pods need not wait.
            (Some(it), Some(stored)) if it == stored.spec || (it.plan.is_empty() && it.id == stored.spec.id) => {
                return Outcome::Done;
            }
            (Some(wanted), _) => {
                let whole = json!({"metadata": {"name": object.name}, "spec": wanted});
                self.clients.kubernetes.apply::<KuryrSecurityGroup>(&object, whole).await.map(drop)
            }
        };
        written
            .inspect_err(|error| debug!("Group {key} is not reported yet. {error}"))
            .map_or(Outcome::Failed, |()| Outcome::Done)
    }
}
