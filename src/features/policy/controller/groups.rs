//! Reconciles one security group: creates it if it is missing, and brings its rules in line with the plan.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::PolicyReconciler;
use crate::api::Id;
use crate::api::neutron::{SecurityGroupRule, SecurityGroupWithRules};
use crate::api::notices::WarningEvent;
use crate::clients::openstack::Error;
use crate::features::policy::plan::Need;
use crate::features::policy::plan::changes::Changes;
use crate::features::policy::plan::group_state::Urgency;
use crate::features::policy::plan::groups::{GroupKey, GroupPlan, QuotaCut};
use crate::framework::error::ReconcileError;
use crate::framework::queue::Outcome;
use crate::framework::queue::{FairnessKey, Priority};
use crate::runtime::lock;
use crate::shared::topology::plan::projects::ProjectResource;

/// A spare group is replaced only after this delay, so that Neutron first serves the policy that took it.
const SPARE_REFILL_DELAY: Duration = Duration::from_secs(3);
/// A group that no pod needs is created only after this delay. Its pods are usually created right after their policies,
/// and it can then take a spare group.
const IDLE_GROUP_DELAY: Duration = Duration::from_millis(500);
/// A pass is kept short because it delays newer plans and the resync, and Neutron takes up to a second for each rule of
/// a large group.
const RULES_PER_PASS: usize = 10;
const MAX_CONCURRENT_DELETIONS: usize = 4;

impl PolicyReconciler<'_> {
    pub(super) fn place_of(&self, key: &GroupKey) -> FairnessKey {
        let state = lock(&self.state);
        let priority = match state.plan.as_ref().map(|plan| state.group_state.urgency(key, plan)) {
            Some(Urgency::Restricting) => Priority::High,
            Some(Urgency::Normal) | None => Priority::Normal,
            Some(Urgency::Idle) => Priority::Low,
        };
        let demand = state.plan.as_ref().and_then(|plan| plan.demands.get(key));
        FairnessKey { priority, namespace: demand.map(|it| it.namespace.clone()).unwrap_or_default() }
    }

    pub(super) async fn reconcile_group(&self, key: GroupKey) -> Outcome {
        let refreshed = self.refresh_if_invalidated(&key).await;
        let read_lock = self.changing_groups.read().await;
        let Some(plan) = self.plan_as_leader() else { return Outcome::Done };
        let wanted = plan.groups.get(&key);
        let urgency = lock(&self.state).group_state.urgency(&key, &plan);
        let outcome = match (refreshed, wanted) {
            (Err(error), _) => Err(error),
            (Ok(()), Some(wanted)) if wanted.cut() == Some(QuotaCut::Group) => self.leave_out(&key, wanted).await,
            (Ok(()), Some(wanted)) => {
                let work = Box::pin(self.ensure_group(&key, wanted, plan.need(&key)));
                if urgency == Urgency::Restricting { self.clients.neutron.urgently(work).await } else { work.await }
            }
            (Ok(()), None) => {
                drop(read_lock);
                self.delete_group(&key).await
            }
        };
        let error = match outcome {
            Ok(outcome) => return outcome,
            Err(error) => error,
        };
        // Unless the quota caused it, the error may mean that the group is not as we have it stored.
        if matches!(&error, ReconcileError::OpenStack(cause) if !cause.is_kind("OverQuota")) {
            lock(&self.state).invalidated.insert(key.clone());
        }
        match wanted {
            Some(wanted) => {
                if !key.is_spare() && lock(&self.state).group_state.error(&key) != Some(&error.warning_event()) {
                    warn!("Security group {} is not as it should be. {error}", wanted.name);
                }
                self.update_progress(&key, wanted, Some(error.warning_event()));
            }
            None => debug!("Security group {key} is not deleted yet. {error}"),
        }
        Outcome::Failed
    }

    fn update_progress(&self, key: &GroupKey, plan: &Arc<GroupPlan>, error: Option<WarningEvent>) {
        let mut state = lock(&self.state);
        if state.group_state.update_progress(key, plan, error) {
            self.requeue_dependents(&mut state, key);
        }
    }

    /// Updates the progress in the middle of a pass. It keeps the last error, which only a successful pass clears.
    fn update_progress_keeping_error(&self, key: &GroupKey, plan: &Arc<GroupPlan>) {
        let error = lock(&self.state).group_state.error(key).cloned();
        self.update_progress(key, plan, error);
    }

    fn existing_group(&self, key: &GroupKey) -> Option<SecurityGroupWithRules> {
        lock(&self.state).group_state.existing().get(key).cloned()
    }

    fn update_stored_group(&self, key: &GroupKey, change: impl FnOnce(&mut SecurityGroupWithRules)) {
        lock(&self.state).group_state.get_mut(key).map(change);
    }

    /// Handles a group for which the quota has no room. If the group exists, it is retired to make room for others.
    async fn leave_out(&self, key: &GroupKey, plan: &Arc<GroupPlan>) -> Result<Outcome, ReconcileError> {
        self.update_progress(key, plan, None);
        let Some(group) = self.existing_group(key) else { return Ok(Outcome::Done) };
        self.retire_and_requeue(key, &group.id).await
    }

    /// Retires the group. The key's next pass then finds that it has no group, and creates one if it is still needed.
    async fn retire_and_requeue(&self, key: &GroupKey, id: &Id) -> Result<Outcome, ReconcileError> {
        lock(&self.state).invalidated.insert(key.clone());
        self.retire_group(id).await?;
        Ok(Outcome::RequeueAfter(Duration::ZERO))
    }

    async fn ensure_group(&self, key: &GroupKey, plan: &Arc<GroupPlan>, need: Need) -> Result<Outcome, ReconcileError> {
        let is_new = self.existing_group(key).is_none();
        if is_new {
            if need == Need::Postponed {
                return Ok(Outcome::Done);
            }
            let taken = lock(&self.state).spare_taken.filter(|_| key.is_spare());
            if let Some(remaining) = taken.and_then(|at| SPARE_REFILL_DELAY.checked_sub(at.elapsed())) {
                return Ok(Outcome::RequeueAfter(remaining));
            }
            let changed = self.since_policies_changed(&self.place_of(key).namespace);
            if let Some(remaining) = changed.and_then(|since| IDLE_GROUP_DELAY.checked_sub(since))
                && need == Need::Idle
            {
                return Ok(Outcome::RequeueAfter(remaining));
            }
            let Some(group) = self.take_or_create_group(key, plan, need).await? else { return Ok(Outcome::Failed) };
            info!("Security group {} is {}", plan.name, group.id);
            lock(&self.state).group_state.insert_new(key, group);
        }
        let Some(SecurityGroupWithRules { id, project_id: project, tags, rules, .. }) = self.existing_group(key) else {
            return Ok(Outcome::Failed);
        };
        lock(&self.state).in_use_since.remove(key);
        lock(&self.state).empty_since.remove(key);
        self.update_progress_keeping_error(key, plan);
        let mut changes = lock(&self.state).group_state.changes(key, plan);
        if is_new {
            // No traffic depends on the cloud's template rules, and running pods cannot be isolated until those are
            // gone, so they are all deleted first.
            changes.delete_first.append(&mut changes.delete_last);
        } else if lock(&self.state).inherited.contains(&id) {
            changes = Changes { create: changes.create, ..Changes::default() };
        } else if changes.is_faster_to_recreate(rules.len()) {
            return self.retire_and_requeue(key, &id).await;
        }
        if !self.change_rules(key, plan, &id, &project, &changes).await? {
            self.update_progress(key, plan, None);
            return Ok(Outcome::RequeueAfter(Duration::ZERO));
        }
        self.update_progress(key, plan, None);
        let wanted_tags = &self.settings.pods.resource_tags;
        self.clients.neutron.tag::<SecurityGroupWithRules>(&id, &tags, wanted_tags).await?;
        self.update_stored_group(key, |group| group.tags.clone_from(wanted_tags));
        Ok(Outcome::Done)
    }

    /// Takes a spare group or creates a new one. Returns `None` if the group's namespace is not in the cache yet.
    async fn take_or_create_group(
        &self,
        key: &GroupKey,
        plan: &GroupPlan,
        need: Need,
    ) -> Result<Option<SecurityGroupWithRules>, ReconcileError> {
        let default_project = self.topology.defaults().project.clone();
        let project = match &plan.namespace {
            Some(namespace) => self.topology.project_of(self.caches, ProjectResource::SecurityGroup, namespace)?,
            None => Some(default_project.clone()),
        };
        let Some(project) = project else { return Ok(None) };
        let description = key.mark(&self.clients.cluster_id).to_string();
        let spare = (project == default_project && need != Need::Idle)
            .then(|| lock(&self.state).group_state.take_spare())
            .flatten();
        if let Some((spare, group)) = spare {
            lock(&self.state).spare_taken = Some(Instant::now());
            self.group_queue.push(spare.clone());
            // The new mark is written before any port joins, so that a group that is marked as a spare is never in use.
            // A pod may be waiting for it, and there are too few spares for this to hold up other urgent calls.
            let marking = self.clients.neutron.update_security_group(&group.id, Some(&plan.name), &description);
            let marked = self.clients.neutron.urgently(marking).await;
            marked.inspect_err(|_| lock(&self.state).invalidated.extend([spare]))?;
            return Ok(Some(SecurityGroupWithRules { description, ..group }));
        }
        let mut fields = json!({"name": plan.name, "description": description});
        project.iter().for_each(|id| fields["project_id"] = json!(id));
        Ok(Some(self.clients.neutron.create_security_group(fields).await?))
    }

    /// Makes one batch of the changes. Returns true if no changes remain.
    async fn change_rules(
        &self,
        key: &GroupKey,
        plan: &Arc<GroupPlan>,
        id: &Id,
        project: &str,
        changes: &Changes,
    ) -> Result<bool, Error> {
        if !self.delete_rules(key, plan, &changes.delete_first).await? {
            return Ok(false);
        }
        self.update_progress_keeping_error(key, plan);
        if let Some(batch) = changes.create.chunks(RULES_PER_PASS).next() {
            match self.clients.neutron.create_rules(id, project, batch).await {
                Ok(made) => self.update_stored_group(key, |group| group.rules.extend(made)),
                Err(error) => {
                    self.delete_rules(key, plan, &changes.delete_last).await?;
                    // The deletions may have freed enough quota, so the next pass tries again.
                    return if error.is_kind("OverQuota") && !changes.delete_last.is_empty() {
                        Ok(false)
                    } else {
                        Err(error)
                    };
                }
            }
            info!("Security group {} has gained {} rules", plan.name, batch.len());
        }
        Ok(changes.create.len() <= RULES_PER_PASS && self.delete_rules(key, plan, &changes.delete_last).await?)
    }

    /// Deletes one batch of the rules, and carries on if one deletion fails. Returns true if no rules remain.
    async fn delete_rules(&self, key: &GroupKey, plan: &GroupPlan, rules: &[Id]) -> Result<bool, Error> {
        let Some(batch) = rules.chunks(RULES_PER_PASS).next() else { return Ok(true) };
        let delete = async |id: &Id| {
            self.clients.neutron.delete::<SecurityGroupRule>(id).await?;
            self.update_stored_group(key, |group| group.rules.retain(|rule| rule.id != *id));
            Ok(())
        };
        let deletions = stream::iter(batch).map(delete).buffer_unordered(MAX_CONCURRENT_DELETIONS);
        deletions.fold(Ok::<_, Error>(()), async |first, next| first.and(next)).await?;
        info!("Security group {} has lost {} rules", plan.name, batch.len());
        Ok(batch.len() == rules.len())
    }

    /// Marks the group as retired in Neutron, and returns its new description. After the next resync, its ports are
    /// moved out of it and it is deleted.
    pub(super) async fn retire_group(&self, id: &Id) -> Result<String, Error> {
        let description = GroupKey::retired(id).mark(&self.clients.cluster_id).to_string();
        self.clients.neutron.update_security_group(id, Some("kuryr-retired"), &description).await.map(|()| description)
    }

    /// Has these groups fetched again, because Neutron has refused a port and one of them may have been deleted.
    pub fn invalidate(&self, groups: &[Id]) {
        let mut state = lock(&self.state);
        for key in Vec::from_iter(groups.iter().filter_map(|id| state.group_state.key_of(id).cloned())) {
            if state.group_state.is_from_reports() {
                return self.shards.request_resync();
            }
            state.invalidated.insert(key.clone());
            self.group_queue.push(key);
        }
    }
}
