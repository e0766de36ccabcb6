//! Deletes a security group that the plan no longer has, once no port and no rule uses it.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use super::PolicyReconciler;
use super::port_updates::UNKNOWN_OUTCOME_GRACE_PERIOD;
use crate::api::Id;
use crate::api::neutron::SecurityGroupWithRules;
use crate::clients::openstack::Error;
use crate::features::policy::plan::groups::GroupKey;
use crate::framework::error::ReconcileError;
use crate::framework::queue::Outcome;
use crate::runtime::lock;

/// How long to wait before checking again whether a port is still leaving the group.
const PORT_UPDATE_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Pods and pools leave a group within this time. If it is in use for longer, a warning is logged.
const IN_USE_GRACE_PERIOD: Duration = Duration::from_secs(120);

impl PolicyReconciler<'_> {
    /// Neutron may take a long time to delete a group. So the group first moves to a retired key, and is then deleted
    /// under that key without blocking a resync.
    pub(super) async fn delete_group(&self, key: &GroupKey) -> Result<Outcome, ReconcileError> {
        if let Some(id) = self.id_of(key) {
            if let Some(wait) = self.reason_to_keep(key, &id).await? {
                return Ok(wait);
            }
            if !key.is_retired() {
                self.free_key(key, &id);
                return Ok(Outcome::Done);
            }
            match self.clients.neutron.delete::<SecurityGroupWithRules>(&id).await {
                Err(error) if error.is_kind("SecurityGroupInUse") => return Ok(self.note_in_use(key, &id)),
                deleted => deleted?,
            }
            info!("Deleted security group {id}");
            lock(&self.state).deleted.insert(id);
        }
        let mut state = lock(&self.state);
        state.in_use_since.remove(key);
        state.empty_since.remove(key);
        if let Some(group) = state.group_state.remove(key) {
            state.group_state.named_by(&group).for_each(|named| self.group_queue.push(named.clone()));
        }
        self.requeue_dependents(&mut state, key);
        Ok(Outcome::Done)
    }

    fn id_of(&self, key: &GroupKey) -> Option<Id> {
        lock(&self.state).group_state.id_of(key)
    }

    /// Returns the outcome with which to try again later, or `None` if the group can be deleted now.
    async fn reason_to_keep(&self, key: &GroupKey, id: &Id) -> Result<Option<Outcome>, Error> {
        if lock(&self.state).group_state.is_named_by_a_rule(key) {
            return Ok(Some(Outcome::Failed));
        }
        // The ports are checked before `port_updates`. If a port left the group just before this call, its update is
        // then still listed there.
        if self.clients.neutron.has_ports_in(id).await? {
            return Ok(Some(self.note_in_use(key, id)));
        }
        let empty_for = lock(&self.state).empty_since.entry(key.clone()).or_insert_with(Instant::now).elapsed();
        // We cannot see the port updates of other active controllers, so the group must stay empty long enough for
        // them.
        let remaining = UNKNOWN_OUTCOME_GRACE_PERIOD.checked_sub(empty_for).filter(|_| self.settings.all_active);
        Ok(remaining
            .or_else(|| self.port_updates.may_be_leaving(id).then_some(PORT_UPDATE_POLL_INTERVAL))
            .map(Outcome::RequeueAfter))
    }

    /// Moves the group to a retired key. It does nothing if the group has been planned again or a resync has replaced
    /// it in the meantime, because the key has then been queued again.
    fn free_key(&self, key: &GroupKey, id: &Id) {
        let state = &mut *lock(&self.state);
        let is_wanted = state.plan.as_ref().is_some_and(|plan| plan.groups.contains_key(key));
        if is_wanted || state.group_state.key_of(id) != Some(key) {
            return;
        }
        let Some(retired) = state.group_state.retire(key) else { return };
        info!("Security group {id} ({key}) is no longer needed");
        state.in_use_since.remove(key);
        if let Some(since) = state.empty_since.remove(key) {
            state.empty_since.insert(retired.clone(), since);
        }
        self.requeue_dependents(state, key);
        self.group_queue.push(retired);
    }

    fn note_in_use(&self, key: &GroupKey, id: &Id) -> Outcome {
        let mut state = lock(&self.state);
        state.empty_since.remove(key);
        let since = state.in_use_since.entry(key.clone()).or_insert_with(Instant::now);
        if since.elapsed() > IN_USE_GRACE_PERIOD {
            *since = Instant::now();
            warn!(
                "Security group {id} is no longer needed, but is in use. See `openstack port list --security-group {id}`."
            );
        }
        Outcome::Failed
    }
}
