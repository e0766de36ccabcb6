//! Fetches the policies' security groups from Neutron, with the quotas and address ranges that the planner needs. This
//! happens at the start, at intervals, and after a call whose outcome is unknown.

use std::collections::BTreeSet;
use std::convert::Infallible;

use ipnet::IpNet;
use tracing::{debug, warn};

use super::{PolicyReconciler, State};
use crate::api::membership::Shard;
use crate::api::neutron::SecurityGroupWithRules;
use crate::api::prefixes::{allocated, cluster_ip_ranges};
use crate::clients::openstack::{Error, none_if_misconfigured};
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::quota::Usage;
use crate::framework::error::ReconcileError;
use crate::framework::resync::Resync;
use crate::runtime::{Backoff, lock};
use crate::shared::topology::plan::projects::ProjectResource;

/// The address ranges that rules depend on.
#[derive(Default)]
pub struct Addresses {
    pub cluster_ips: Vec<IpNet>,
    /// The addresses that an amphora can have on the Service subnet.
    pub amphorae: Vec<IpNet>,
    pub node_subnets: Vec<IpNet>,
}

impl PolicyReconciler<'_> {
    pub(super) async fn run_resync(&self) -> Infallible {
        let shards = self.shards;
        let mut backoff = Backoff::default();
        let mut resync_requests = shards.resync_requests();
        let mut resync = Resync::every(self.settings.drift_interval);
        loop {
            let is_leader = shards.owns(Shard::Leader);
            let pass = async {
                let addresses = self.find_addresses().await?;
                let is_first_list = is_leader && lock(&self.state).group_state.is_from_reports();
                if is_leader {
                    let usage = {
                        let _exclusive = self.changing_groups.write().await;
                        let listed = self.list_groups().await?;
                        self.fetch_original_groups(&listed).await?;
                        self.resync_groups(listed).await?
                    };
                    self.fetch_quota(usage).await;
                } else {
                    self.fetch_original_groups(&[]).await?;
                }
                let is_first = lock(&self.state).addresses.replace(addresses).is_none();
                self.planner.catch_up().await;
                let state = lock(&self.state);
                if is_first || is_first_list {
                    self.requeue_everything(&state);
                }
                // If policies are not enforced and no group is left, no further resync is needed.
                Ok::<_, ReconcileError>(is_leader && state.group_state.existing().is_empty() && !self.are_enforced())
            };
            let outcome = pass.await;
            {
                let mut state = lock(&self.state);
                state.resync_error = outcome.as_ref().err().map(ReconcileError::warning_event);
                state.waiting.drain().for_each(|(pod, _)| self.wakeups.pods.push(pod));
            }
            match outcome {
                Ok(true) => return std::future::pending().await,
                Ok(false) => {
                    backoff = Backoff::default();
                    tokio::select! {
                        () = resync.wait_or(resync_requests.next()) => {}
                        () = self.resync_needed.notified() => {}
                        () = shards.as_leader(async {}), if !is_leader => {}
                    }
                }
                Err(error) => {
                    debug!("The policies' groups will be listed again. {error}");
                    backoff.sleep().await;
                }
            }
        }
    }

    fn requeue_everything(&self, state: &State) {
        let planned = state.plan.iter().flat_map(|plan| plan.groups.keys());
        planned.chain(state.group_state.existing().keys()).for_each(|key| self.group_queue.push(key.clone()));
        let reported = Vec::from_iter(
            self.caches.kuryr_security_groups.all().iter().map(|it| GroupKey::from_purpose(&it.spec.purpose)),
        );
        reported.iter().chain(state.group_state.existing().keys()).for_each(|key| self.report_queue.push(key.clone()));
        self.policies.all().iter().for_each(|policy| self.status_queue.push(policy.key()));
        self.kuryr_policies.all().iter().for_each(|it| self.status_queue.push(it.key()));
        self.wakeups.classes_changed.notify_one();
        if self.are_enforced() && self.settings.services.enabled {
            self.caches.services.all().iter().for_each(|service| self.wakeups.services.push(service.key()));
        }
    }

    async fn find_addresses(&self) -> Result<Addresses, ReconcileError> {
        let settings = self.settings;
        if !self.are_enforced() {
            return Ok(Addresses::default());
        }
        // A misconfigured subnet name only makes the policies stricter, so it must not keep them from being applied.
        let service_subnets = none_if_misconfigured(self.topology.cached_service_subnets().await)?;
        let node_subnets = match settings.services.connect_nodes {
            true => Ok(Vec::new()),
            false => self.topology.subnets(&settings.pods.node_subnets).await,
        };
        if let Err(Error::Config(problem)) = &node_subnets {
            warn!("{problem}");
        }
        Ok(Addresses {
            cluster_ips: cluster_ip_ranges(&self.clients.kubernetes.service_ranges().await?, &service_subnets),
            amphorae: service_subnets.iter().flat_map(allocated).collect(),
            node_subnets: none_if_misconfigured(node_subnets)?.iter().map(|subnet| subnet.cidr).collect(),
        })
    }

    /// Lists the groups again if this one has been invalidated. One list serves all invalidated groups.
    pub(super) async fn refresh_if_invalidated(&self, key: &GroupKey) -> Result<(), ReconcileError> {
        let is_invalidated = || lock(&self.state).invalidated.contains(key);
        if is_invalidated() {
            let _exclusive = self.changing_groups.write().await;
            if is_invalidated() {
                self.resync_groups(self.list_groups().await?).await?;
            }
        }
        Ok(())
    }

    /// Works out how much quota the policies may use. If the cloud does not show its quotas, the plan is not cut, and
    /// Neutron refuses whatever does not fit.
    async fn fetch_quota(&self, [groups, rules]: [Usage; 2]) {
        let project = self.topology.defaults().project.clone().filter(|_| self.are_enforced());
        match self.clients.neutron.quotas(project.as_ref()).await {
            Ok(limits) => {
                let room = |resource: &str, usage: Usage| usage.room_under(limits.get(resource)?.total);
                let quota = &mut lock(&self.state).quota;
                quota.groups = room("security_group", groups);
                quota.rules = room("security_group_rule", rules);
            }
            Err(error) => debug!("The quotas of security groups are not known. {error}"),
        }
    }

    /// Lists the project's groups for [`Self::resync_groups`].
    async fn list_groups(&self) -> Result<Vec<SecurityGroupWithRules>, Error> {
        lock(&self.state).deleted.clear();
        let project = self.topology.project_filter(ProjectResource::SecurityGroup);
        let filter = project.as_deref().map(|id| ("project_id", id));
        self.clients.neutron.list(filter.as_slice()).await
    }

    /// Replaces the stored groups with those `found`, and queues those that differ. Returns the project's usage of
    /// groups and of rules.
    async fn resync_groups(&self, mut found: Vec<SecurityGroupWithRules>) -> Result<[Usage; 2], ReconcileError> {
        // Known groups that the list lacks are fetched by id, because a project driver may have put them in another
        // project.
        let mut unseen: BTreeSet<_> =
            lock(&self.state).group_state.existing().values().map(|group| group.id.clone()).collect();
        for status in self.kuryr_policies.all().iter().map(|it| &it.status) {
            unseen.extend(status.groups.iter().map(|group| &group.id).chain(&status.security_group_id).cloned());
        }
        for group in &found {
            unseen.remove(&group.id);
        }
        found.extend(self.clients.neutron.list_any("id", &Vec::from_iter(unseen)).await?);
        self.adopt_inherited(&mut found).await?;
        let mut state = lock(&self.state);
        found.retain(|group| !state.deleted.contains(&group.id));
        let usage = self.usage_in(&found);
        let before: Vec<_> =
            state.group_state.existing().iter().map(|(key, group)| (key.clone(), group.id.clone())).collect();
        let changed = state.group_state.replace(found, &self.clients.cluster_id);
        state.invalidated.clear();
        for key in &changed {
            self.group_queue.push(key.clone());
            self.requeue_dependents(&mut state, key);
        }
        let is_replaced = before.iter().any(|(key, id)| state.group_state.id_of(key).as_ref() != Some(id));
        if is_replaced || (before.is_empty() && !changed.is_empty()) {
            self.caches.pods.all().iter().for_each(|pod| self.wakeups.pods.push(pod.key()));
            self.wakeups.classes_changed.notify_one();
        }
        Ok(usage)
    }

    fn usage_in(&self, found: &[SecurityGroupWithRules]) -> [Usage; 2] {
        let project = self.topology.defaults().project.clone();
        let in_project = found.iter().filter(|it| project.as_ref().is_some_and(|id| id.as_str() == it.project_id));
        let (ours, others): (Vec<_>, Vec<_>) =
            in_project.partition(|it| GroupKey::in_description(&it.description, &self.clients.cluster_id).is_some());
        let rules = |groups: &[&SecurityGroupWithRules]| groups.iter().map(|group| group.rules.len()).sum();
        [
            Usage { by_policies: ours.len(), by_others: others.len() },
            Usage { by_policies: rules(&ours), by_others: rules(&others) },
        ]
    }
}
