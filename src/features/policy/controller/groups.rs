//! Reconciles one security group: creates it if it is missing, and brings its rules in line with the plan.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::PolicyReconciler;
use crate::api::Id;
use crate::api::neutron::{GroupRule, GroupWithRules};
use crate::api::notices::Complaint;
use crate::clients::openstack::Error;
use crate::features::policy::plan::Need;
use crate::features::policy::plan::changes::Changes;
use crate::features::policy::plan::group_state::Urgency;
use crate::features::policy::plan::grouping::RULES_PER_CALL;
use crate::features::policy::plan::groups::{Cut, GroupKey, GroupPlan};
use crate::framework::error::ReconcileError;
use crate::framework::queue::{Outcome, Place, Priority};
use crate::runtime::lock;
use crate::shared::topology::plan::projects::Asset;

/// A spare group is replaced only after this delay, so that Neutron first serves the policy that took it.
const SPARE_PAUSE: Duration = Duration::from_secs(3);
/// A pass is kept short because it delays newer plans and the resync, and Neutron takes up to a second for each rule of
/// a large group.
const RULES_PER_PASS: usize = RULES_PER_CALL;
const DELETIONS_AT_ONCE: usize = 4;

impl PolicyReconciler<'_> {
    pub(super) fn place_of(&self, key: &GroupKey) -> Place {
        let state = lock(&self.state);
        let priority = match state.plan.as_ref().map(|plan| state.group_state.urgency(key, plan)) {
            Some(Urgency::Closing) => Priority::High,
            Some(Urgency::Opening) | None => Priority::Normal,
            Some(Urgency::Idle) => Priority::Low,
        };
        let demand = state.plan.as_ref().and_then(|plan| plan.demands.get(key));
        Place { priority, namespace: demand.map(|it| it.namespace.clone()).unwrap_or_default() }
    }

    pub(super) async fn reconcile_group(&self, key: GroupKey) -> Outcome {
        let refreshed = self.refresh_if_invalidated(&key).await;
        let read_lock = self.changing_groups.read().await;
        let Some(plan) = self.own_plan() else { return Outcome::Done };
        let wanted = plan.groups.get(&key);
        let urgency = lock(&self.state).group_state.urgency(&key, &plan);
        let outcome = match (refreshed, wanted) {
            (Err(error), _) => Err(error),
            (Ok(()), Some(wanted)) if wanted.cut() == Some(Cut::Group) => self.leave_out(&key, wanted).await,
            (Ok(()), Some(wanted)) => {
                let work = Box::pin(self.provide_group(&key, wanted, plan.need(&key)));
                if urgency == Urgency::Closing { self.clients.neutron.urgently(work).await } else { work.await }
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
                if !key.is_spare() && lock(&self.state).group_state.error(&key) != Some(&error.complaint()) {
                    warn!("Security group {} is not as it should be. {error}", wanted.name);
                }
                self.assess(&key, wanted, Some(error.complaint()));
            }
            None => debug!("Security group {key} is not deleted yet. {error}"),
        }
        Outcome::Failed
    }

    fn assess(&self, key: &GroupKey, plan: &Arc<GroupPlan>, error: Option<Complaint>) {
        let mut state = lock(&self.state);
        if state.group_state.assess(key, plan, error) {
            self.announce(&mut state, key);
        }
    }

    /// Updates the progress in the middle of a pass. It keeps the last error, which only a successful pass clears.
    fn reassess(&self, key: &GroupKey, plan: &Arc<GroupPlan>) {
        let error = lock(&self.state).group_state.error(key).cloned();
        self.assess(key, plan, error);
    }

    fn held(&self, key: &GroupKey) -> Option<GroupWithRules> {
        lock(&self.state).group_state.held().get(key).cloned()
    }

    fn amend(&self, key: &GroupKey, change: impl FnOnce(&mut GroupWithRules)) {
        lock(&self.state).group_state.get_mut(key).map(change);
    }

    /// Handles a group for which the quota has no room. If the group exists, it is retired to make room for others.
    async fn leave_out(&self, key: &GroupKey, plan: &Arc<GroupPlan>) -> Result<Outcome, ReconcileError> {
        self.assess(key, plan, None);
        let Some(group) = self.held(key) else { return Ok(Outcome::Done) };
        self.begin_anew(key, &group.id).await
    }

    /// Retires the group. The key's next pass then finds that it has no group, and creates one if it is still needed.
    async fn begin_anew(&self, key: &GroupKey, id: &Id) -> Result<Outcome, ReconcileError> {
        lock(&self.state).invalidated.insert(key.clone());
        self.retire_group(id).await?;
        Ok(Outcome::AgainIn(Duration::ZERO))
    }

    async fn provide_group(
        &self,
        key: &GroupKey,
        plan: &Arc<GroupPlan>,
        need: Need,
    ) -> Result<Outcome, ReconcileError> {
        let is_new = self.held(key).is_none();
        if is_new {
            if need == Need::Postponed {
                return Ok(Outcome::Done);
            }
            let taken = lock(&self.state).spare_taken.filter(|_| key.is_spare());
            if let Some(remaining) = taken.and_then(|at| SPARE_PAUSE.checked_sub(at.elapsed())) {
                return Ok(Outcome::AgainIn(remaining));
            }
            let Some(group) = self.obtain(key, plan, need).await? else { return Ok(Outcome::Failed) };
            info!("Security group {} is {}", plan.name, group.id);
            lock(&self.state).group_state.insert_new(key, group);
        }
        let Some(GroupWithRules { id, project_id: project, tags, rules, .. }) = self.held(key) else {
            return Ok(Outcome::Failed);
        };
        lock(&self.state).lingering.remove(key);
        lock(&self.state).emptied.remove(key);
        self.reassess(key, plan);
        let mut changes = lock(&self.state).group_state.changes(key, plan);
        if is_new {
            // No traffic depends on the cloud's template rules, and running pods cannot be isolated until those are
            // gone, so they are all deleted first.
            changes.withdraw.append(&mut changes.replace);
        } else if lock(&self.state).inherited.contains(&id) {
            changes = Changes { create: changes.create, ..Changes::default() };
        } else if changes.is_better_begun_anew(rules.len()) {
            return self.begin_anew(key, &id).await;
        }
        if !self.change_rules(key, plan, &id, &project, &changes).await? {
            self.assess(key, plan, None);
            return Ok(Outcome::AgainIn(Duration::ZERO));
        }
        self.assess(key, plan, None);
        let wanted_tags = &self.settings.pods.resource_tags;
        self.clients.neutron.tag::<GroupWithRules>(&id, &tags, wanted_tags).await?;
        self.amend(key, |group| group.tags.clone_from(wanted_tags));
        Ok(Outcome::Done)
    }

    /// Takes a spare group or creates a new one. Returns `None` if the group's namespace is not in the cache yet.
    async fn obtain(
        &self,
        key: &GroupKey,
        plan: &GroupPlan,
        need: Need,
    ) -> Result<Option<GroupWithRules>, ReconcileError> {
        let default_project = self.topology.site().project.clone();
        let project = match &plan.namespace {
            Some(namespace) => self.topology.project_of(self.caches, Asset::Group, namespace)?,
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
            let marked = self.clients.neutron.describe_group(&group.id, Some(&plan.name), &description).await;
            marked.inspect_err(|_| lock(&self.state).invalidated.extend([spare]))?;
            return Ok(Some(GroupWithRules { description, ..group }));
        }
        let mut fields = json!({"name": plan.name, "description": description});
        project.iter().for_each(|id| fields["project_id"] = json!(id));
        Ok(Some(self.clients.neutron.create_group(fields).await?))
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
        if !self.delete_rules(key, plan, &changes.withdraw).await? {
            return Ok(false);
        }
        self.reassess(key, plan);
        if let Some(batch) = changes.create.chunks(RULES_PER_PASS).next() {
            match self.clients.neutron.create_rules(id, project, batch).await {
                Ok(made) => self.amend(key, |group| group.rules.extend(made)),
                Err(error) => {
                    self.delete_rules(key, plan, &changes.replace).await?;
                    // The deletions may have freed enough quota, so the next pass tries again.
                    return if error.is_kind("OverQuota") && !changes.replace.is_empty() {
                        Ok(false)
                    } else {
                        Err(error)
                    };
                }
            }
            info!("Security group {} has gained {} rules", plan.name, batch.len());
        }
        Ok(changes.create.len() <= RULES_PER_PASS && self.delete_rules(key, plan, &changes.replace).await?)
    }

    /// Deletes one batch of the rules, and carries on if one deletion fails. Returns true if no rules remain.
    async fn delete_rules(&self, key: &GroupKey, plan: &GroupPlan, rules: &[Id]) -> Result<bool, Error> {
        let Some(batch) = rules.chunks(RULES_PER_PASS).next() else { return Ok(true) };
        let delete = async |id: &Id| {
            self.clients.neutron.delete::<GroupRule>(id).await?;
            self.amend(key, |group| group.rules.retain(|rule| rule.id != *id));
            Ok(())
        };
        let deletions = stream::iter(batch).map(delete).buffer_unordered(DELETIONS_AT_ONCE);
        deletions.fold(Ok::<_, Error>(()), async |first, next| first.and(next)).await?;
        info!("Security group {} has lost {} rules", plan.name, batch.len());
        Ok(batch.len() == rules.len())
    }

    /// Marks the group as retired in Neutron, and returns its new description. After the next resync, its ports are
    /// moved out of it and it is deleted.
    pub(super) async fn retire_group(&self, id: &Id) -> Result<String, Error> {
        let description = GroupKey::retired(id).mark(&self.clients.cluster_id).to_string();
        self.clients.neutron.describe_group(id, Some("kuryr-retired"), &description).await.map(|()| description)
    }

    /// Has these groups fetched again, because Neutron has refused a port and one of them may have been deleted.
    pub fn invalidate(&self, groups: &[Id]) {
        let mut state = lock(&self.state);
        for key in Vec::from_iter(groups.iter().filter_map(|id| state.group_state.key_of(id).cloned())) {
            if state.group_state.is_hearsay() {
                return self.shards.request_resync();
            }
            state.invalidated.insert(key.clone());
            self.group_queue.push(key);
        }
    }
}
