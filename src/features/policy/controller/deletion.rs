//! One pass over a security group that is to go.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use super::PolicyReconciler;
use super::departures::LOST_CALL_TIMEOUT;
use crate::api::Id;
use crate::api::neutron::GroupWithRules;
use crate::clients::openstack::Error;
use crate::features::policy::plan::groups::GroupKey;
use crate::framework::error::ReconcileError;
use crate::framework::queue::Outcome;
use crate::runtime::lock;

const DEPARTURE_PAUSE: Duration = Duration::from_secs(2);
/// Pods and pools have let a group go by then, unless something else holds it.
const IN_USE_GRACE_PERIOD: Duration = Duration::from_secs(120);

impl PolicyReconciler<'_> {
    /// Neutron may take long to delete a group. So that happens under the group's retired key, and beside any survey.
    pub(super) async fn delete_group(&self, key: &GroupKey) -> Result<Outcome, ReconcileError> {
        if let Some(id) = self.id_of(key) {
            if let Some(wait) = self.reason_to_keep(key, &id).await? {
                return Ok(wait);
            }
            if !key.is_retired() {
                self.free_key(key, &id);
                return Ok(Outcome::Done);
            }
            match self.clients.neutron.delete::<GroupWithRules>(&id).await {
                Err(error) if error.is_kind("SecurityGroupInUse") => return Ok(self.linger(key, &id)),
                deleted => deleted?,
            }
            info!("Deleted security group {id}");
            lock(&self.state).deleted.insert(id);
        }
        let mut state = lock(&self.state);
        state.lingering.remove(key);
        state.emptied.remove(key);
        if let Some(group) = state.group_state.remove(key) {
            state.group_state.named_by(&group).for_each(|named| self.group_queue.push(named.clone()));
        }
        self.announce(&mut state, key);
        Ok(Outcome::Done)
    }

    fn id_of(&self, key: &GroupKey) -> Option<Id> {
        lock(&self.state).group_state.id_of(key)
    }

    /// `None` if the group can be deleted now.
    async fn reason_to_keep(&self, key: &GroupKey, id: &Id) -> Result<Option<Outcome>, Error> {
        if lock(&self.state).group_state.is_named_by_a_rule(key) {
            return Ok(Some(Outcome::Failed));
        }
        // In this order: a port that left before the question is still among the departures after it.
        if self.clients.neutron.has_ports_in(id).await? {
            return Ok(Some(self.linger(key, id)));
        }
        let empty_for = lock(&self.state).emptied.entry(key.clone()).or_insert_with(Instant::now).elapsed();
        // The departures of other active controllers are out of our sight.
        let rest = LOST_CALL_TIMEOUT.checked_sub(empty_for).filter(|_| self.settings.all_active);
        Ok(rest.or_else(|| self.departures.may_concern(id).then_some(DEPARTURE_PAUSE)).map(Outcome::AgainIn))
    }

    /// If a plan has asked for the group again meanwhile, or a survey has replaced it, the key has been pushed.
    fn free_key(&self, key: &GroupKey, id: &Id) {
        let state = &mut *lock(&self.state);
        let is_wanted = state.plan.as_ref().is_some_and(|plan| plan.groups.contains_key(key));
        if is_wanted || state.group_state.key_of(id) != Some(key) {
            return;
        }
        let Some(retired) = state.group_state.retire(key) else { return };
        info!("Security group {id} ({key}) is no longer needed");
        state.lingering.remove(key);
        if let Some(since) = state.emptied.remove(key) {
            state.emptied.insert(retired.clone(), since);
        }
        self.announce(state, key);
        self.group_queue.push(retired);
    }

    fn linger(&self, key: &GroupKey, id: &Id) -> Outcome {
        let mut state = lock(&self.state);
        state.emptied.remove(key);
        let since = state.lingering.entry(key.clone()).or_insert_with(Instant::now);
        if since.elapsed() > IN_USE_GRACE_PERIOD {
            *since = Instant::now();
            warn!("Security group {id} is to go, but is in use. See `openstack port list --security-group {id}`.");
        }
        Outcome::Failed
    }
}
