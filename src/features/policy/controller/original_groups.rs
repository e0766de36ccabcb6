//! Keeps track of the rules of the pods' original security groups, which are the groups that they would have without
//! policies. Those rules decide which of the groups an isolated pod stays in, and what the copies must contain.

use std::collections::{BTreeSet, HashMap};

use tokio::time::Instant;

use super::{PolicyReconciler, State};
use crate::api::membership::Shard;
use crate::api::neutron::SecurityGroupWithRules;
use crate::api::pod::Pod;
use crate::api::pod_options::Chosen;
use crate::api::{Id, ObjectKey};
use crate::clients::openstack::Error;
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::membership::Membership;
use crate::runtime::lock;

impl PolicyReconciler<'_> {
    /// Returns `None` until the pod's namespace is known and, if the pod is isolated, its chosen groups have been
    /// fetched.
    pub(super) fn membership(&self, state: &mut State, pod: &Pod, chosen: Option<&[Id]>) -> Option<Membership> {
        self.update_configured_groups(state);
        state.scopes.get(pod.namespace())?.membership(pod, chosen, &state.original_groups)
    }

    /// Returns the groups that the pod has chosen, but must stay out of because policies isolate it.
    pub fn excluded_groups(&self, pod: &Pod, chosen: &Chosen) -> Vec<Id> {
        let Some(chosen) = &chosen.groups else { return Vec::new() };
        let membership = self.membership(&mut lock(&self.state), pod, Some(chosen));
        chosen.iter().filter(|id| membership.as_ref().is_some_and(|it| !it.kept.contains(id))).cloned().collect()
    }

    /// Updates the ids of `pod_security_groups`, because a name in that option may come to mean another group.
    pub(super) fn update_configured_groups(&self, state: &mut State) {
        state.original_groups.configured.clone_from(&self.topology.defaults().security_groups);
    }

    /// Returns the groups that each pod has chosen, according to the KuryrPorts.
    pub(super) fn chosen_groups_by_pod(&self) -> HashMap<ObjectKey, Vec<Id>> {
        let kuryr_ports = self.caches.kuryr_ports.all();
        kuryr_ports
            .iter()
            .filter_map(|it| it.pod_options().class.groups.clone().map(|groups| (it.key(), groups)))
            .collect()
    }

    /// Whether this change of a port's groups makes it join a copy of an original group.
    pub fn joins_copy(&self, present: &[Id], wanted: &[Id]) -> bool {
        let group_state = &lock(&self.state).group_state;
        wanted.iter().any(|id| !present.contains(id) && group_state.key_of(id).is_some_and(GroupKey::is_copy))
    }

    /// Fetches the original groups again and updates the plan of their copies, because an outdated copy could allow
    /// what an operator has just forbidden. Pods that ask while one fetch is in progress share the next one.
    pub async fn refresh_copies(&self) -> Result<(), Error> {
        let asked = Instant::now();
        let mut last_listed = self.original_groups_fetched.lock().await;
        if last_listed.is_none_or(|listed| listed < asked) {
            let began = Instant::now();
            if self.fetch_original_groups(&[]).await? {
                if !self.shards.owns(Shard::Leader) {
                    self.shards.request_resync();
                }
                self.planner.catch_up().await;
            }
            *last_listed = Some(began);
        }
        Ok(())
    }

    /// Updates the rules of the original groups, and fetches those that have not just been `listed`. Returns true if
    /// the rules have changed.
    pub(super) async fn fetch_original_groups(&self, listed: &[SecurityGroupWithRules]) -> Result<bool, Error> {
        if !self.are_enforced() {
            return Ok(false);
        }
        let mut chosen = self.chosen_groups_by_pod();
        chosen.extend(lock(&self.state).chosen_groups.clone());
        let configured = self.topology.defaults().security_groups.clone();
        let ids = Vec::from_iter(BTreeSet::from_iter(chosen.values().flatten().chain(&configured).cloned()));
        let unlisted = Vec::from_iter(ids.iter().filter(|id| listed.iter().all(|group| group.id != **id)));
        let fetched: Vec<SecurityGroupWithRules> = self.clients.neutron.list_any("id", &unlisted).await?;
        let rules_of = |id: &Id| {
            let group = listed.iter().chain(&fetched).find(|group| group.id == *id)?;
            Some(Vec::from_iter(BTreeSet::from_iter(group.rules.iter().map(|it| it.rule.clone()))))
        };
        let rules = HashMap::from_iter(ids.iter().map(|id| (id.clone(), rules_of(id))));
        let original = &mut lock(&self.state).original_groups;
        let has_changed = |id: &Id| original.rules.get(id) != rules.get(id);
        let concerned = chosen.into_iter().filter(|(_, groups)| groups.iter().any(has_changed));
        concerned.for_each(|(pod, _)| self.wakeups.pods.push(pod));
        Ok(std::mem::replace(&mut original.rules, rules) != original.rules)
    }
}
