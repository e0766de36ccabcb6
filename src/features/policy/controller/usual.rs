//! Keeps track of pods' usual groups, whose rules decide what an isolated pod keeps of them.

use std::collections::{BTreeSet, HashMap};

use tokio::time::Instant;

use super::{PolicyReconciler, State};
use crate::api::membership::Shard;
use crate::api::neutron::GroupWithRules;
use crate::api::pod::Pod;
use crate::api::pod_options::Chosen;
use crate::api::{Id, ObjectKey};
use crate::clients::openstack::Error;
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::membership::Membership;
use crate::runtime::lock;

impl PolicyReconciler<'_> {
    /// `None` until the pod's namespace is known, and the groups that it has chosen are listed if that matters.
    pub(super) fn membership(&self, state: &mut State, pod: &Pod, chosen: Option<&[Id]>) -> Option<Membership> {
        self.follow_site(state);
        state.scopes.get(pod.namespace())?.membership(pod, chosen, &state.usual)
    }

    /// The groups that the pod has chosen, and must stay out of.
    pub fn set_aside(&self, pod: &Pod, chosen: &Chosen) -> Vec<Id> {
        let Some(chosen) = &chosen.groups else { return Vec::new() };
        let membership = self.membership(&mut lock(&self.state), pod, Some(chosen));
        chosen.iter().filter(|id| membership.as_ref().is_some_and(|it| !it.kept.contains(id))).cloned().collect()
    }

    /// A name in `pod_security_groups` may come to mean another group.
    pub(super) fn follow_site(&self, state: &mut State) {
        state.usual.configured.clone_from(&self.topology.site().security_groups);
    }

    /// By pod, as the records have them.
    pub(super) fn recorded_choices(&self) -> HashMap<ObjectKey, Vec<Id>> {
        let records = self.caches.kuryr_ports.all();
        records.iter().filter_map(|it| it.choices().class.groups.clone().map(|groups| (it.key(), groups))).collect()
    }

    /// Whether a port that goes from one set of groups to the other joins a copy of its usual groups' rules.
    pub fn joins_copy(&self, present: &[Id], wanted: &[Id]) -> bool {
        let group_state = &lock(&self.state).group_state;
        wanted.iter().any(|id| !present.contains(id) && group_state.key_of(id).is_some_and(GroupKey::is_copy))
    }

    /// Plans the copies from the originals as they are now, since an old copy would lift a limit that has just been
    /// set. Pods that ask while one list is under way share the next.
    pub async fn refresh_copies(&self) -> Result<(), Error> {
        let asked = Instant::now();
        let mut last_listed = self.usual_groups_listed.lock().await;
        if last_listed.is_none_or(|listed| listed < asked) {
            let began = Instant::now();
            if self.list_usual_groups().await? {
                if !self.shards.has(Shard::Lead) {
                    self.shards.request_resync();
                }
                self.rounds.catch_up().await;
            }
            *last_listed = Some(began);
        }
        Ok(())
    }

    /// True if their rules have changed.
    pub(super) async fn list_usual_groups(&self) -> Result<bool, Error> {
        if !self.are_enforced() {
            return Ok(false);
        }
        let mut chosen = self.recorded_choices();
        chosen.extend(lock(&self.state).choices.clone());
        let configured = self.topology.site().security_groups.clone();
        let ids = Vec::from_iter(BTreeSet::from_iter(chosen.values().flatten().chain(&configured).cloned()));
        let found: Vec<GroupWithRules> = self.clients.neutron.list_any("id", &ids).await?;
        let rules_of = |id: &Id| {
            let group = found.iter().find(|group| group.id == *id)?;
            Some(Vec::from_iter(BTreeSet::from_iter(group.rules.iter().map(|it| it.rule.clone()))))
        };
        let rules = HashMap::from_iter(ids.iter().map(|id| (id.clone(), rules_of(id))));
        let usual = &mut lock(&self.state).usual;
        let has_changed = |id: &Id| usual.rules.get(id) != rules.get(id);
        let concerned = chosen.into_iter().filter(|(_, groups)| groups.iter().any(has_changed));
        concerned.for_each(|(pod, _)| self.wakeups.pods.push(pod));
        Ok(std::mem::replace(&mut usual.rules, rules) != usual.rules)
    }
}
