//! Simulates Neutron's security groups and ports in memory. It applies the controller's steps one at a time, and
//! filters connections as OVN does.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use super::cluster::{Rng, TestCluster, environment};
use crate::api::neutron::{Direction, Family, Rule, SecurityGroupRule, SecurityGroupWithRules};
use crate::api::notices::WarningEvent;
use crate::api::pod::Pod;
use crate::api::temporary_filter::TemporaryFilter;
use crate::api::{Id, ObjectKey};
use crate::features::policy::plan::group_state::GroupState;
use crate::features::policy::plan::groups::{GroupKey, QuotaCut};
use crate::features::policy::plan::membership::{Membership, scopes};
use crate::features::policy::plan::temporary_filters::FilterPlanner;
use crate::features::policy::plan::{Environment, Need, Plan, Snapshot, plan};
use crate::testing::id;

#[derive(Default)]
pub struct Cloud {
    pub group_state: GroupState,
    pub plan: Plan,
    pub environment: Environment,
    /// The groups that each pod has chosen.
    pub chosen: HashMap<ObjectKey, Vec<Id>>,
    snapshot: Snapshot,
    /// The security groups of each port, by the port's addresses.
    pub ports: HashMap<IpAddr, Vec<Id>>,
    wanted: Vec<(crate::api::Addresses, Membership)>,
    made: usize,
    pub rule_writes: usize,
    /// The most rules that all groups together may have.
    pub rule_quota: Option<usize>,
}

#[derive(Clone)]
enum Task {
    Group(GroupKey),
    Port(usize),
}

impl Cloud {
    pub fn empty() -> Self {
        Self { environment: environment(), ..Self::default() }
    }

    pub fn of(cluster: &TestCluster) -> Self {
        let mut cloud = Self::empty();
        cloud.settle(cluster);
        cloud
    }

    pub fn set_desired_state(&mut self, cluster: &TestCluster) {
        let snapshot = Snapshot { chosen: self.chosen.clone(), ..cluster.snapshot() };
        let scopes = scopes(&snapshot.policies, &snapshot.namespaces);
        let want = |pod: &Pod| {
            let chosen = self.chosen.get(&pod.key()).map(Vec::as_slice);
            (
                pod.status.addresses.clone(),
                scopes[pod.namespace()].membership(pod, chosen, &self.environment.original_groups).unwrap(),
            )
        };
        self.wanted = snapshot.pods.iter().map(|pod| want(pod)).collect();
        self.ports.retain(|address, _| self.wanted.iter().any(|(addresses, _)| addresses.contains(address)));
        self.snapshot = snapshot;
        self.replan();
    }

    fn replan(&mut self) {
        let kuryr_port = |pod: &Pod| {
            let mut kuryr_port = crate::testing::kuryr_port_with(pod, crate::testing::vif());
            kuryr_port.status.security_groups = Some(self.ports.get(&pod.status.addresses[0])?.clone().into());
            Some(kuryr_port.into())
        };
        self.snapshot.kuryr_ports = self.snapshot.pods.iter().filter_map(|pod| kuryr_port(pod)).collect();
        self.snapshot.policy_ages =
            self.snapshot.policies.iter().map(|policy| (policy.key(), Duration::ZERO)).collect();
        self.snapshot.existing_groups = self.group_state.keys_by_id().clone();
        self.plan = plan(&self.snapshot, &self.environment);
    }

    /// Plans again while there are temporary groups, as the controller does. Returns true if a demand has changed.
    fn replan_temporary_groups(&mut self) -> bool {
        let before = self.plan.demands.clone();
        if self.plan.has_temporary_groups() {
            self.replan();
        }
        self.plan.demands != before
    }

    pub fn settle(&mut self, cluster: &TestCluster) {
        self.set_desired_state(cluster);
        while self.tasks().iter().filter(|task| self.perform(task, usize::MAX)).count() > 0
            || self.replan_temporary_groups()
        {}
    }

    /// Takes one of the possible steps, chosen at random. Returns false if there is nothing left to do.
    pub fn step(&mut self, rng: &mut Rng) -> bool {
        let mut tasks = self.tasks();
        while !tasks.is_empty() {
            if self.perform(&tasks.swap_remove(rng.below(tasks.len())), 1 + rng.below(40)) {
                return true;
            }
        }
        self.replan_temporary_groups()
    }

    fn tasks(&self) -> Vec<Task> {
        let mut keys: Vec<_> = self.plan.groups.keys().chain(self.group_state.existing().keys()).cloned().collect();
        keys.sort();
        keys.dedup();
        keys.into_iter().map(Task::Group).chain((0..self.wanted.len()).map(Task::Port)).collect()
    }

    fn perform(&mut self, task: &Task, most_rules: usize) -> bool {
        match task {
            Task::Group(key) if self.plan.groups.contains_key(key) => self.reconcile_group(key, most_rules),
            Task::Group(key) => {
                let is_unused = |id: Id| self.ports.values().all(|groups| !groups.contains(&id));
                let can_go =
                    self.group_state.id_of(key).is_some_and(is_unused) && !self.group_state.is_named_by_a_rule(key);
                let Some(gone) = can_go.then(|| self.group_state.remove(key)).flatten() else { return false };
                let mut rules = self.group_state.existing().values().flat_map(|group| &group.rules);
                assert!(rules.all(|it| it.rule.remote_group_id.as_ref() != Some(&gone.id)), "a rule names {key}");
                true
            }
            Task::Port(index) => {
                let (addresses, membership) = &self.wanted[*index];
                let present = self.ports.get(&addresses[0]).map(Vec::as_slice);
                let assignment = self.group_state.assignment(membership, &self.plan, present);
                let Some(assignment) = assignment.filter(|it| Some(&it.groups[..]) != present) else { return false };
                self.ports.extend(addresses.iter().map(|address| (*address, assignment.groups.clone())));
                true
            }
        }
    }

    pub fn reconcile_group(&mut self, key: &GroupKey, most_rules: usize) -> bool {
        let plan = self.plan.groups[key].clone();
        if self.group_state.progress(key, &self.plan).is_some_and(|it| it.is_complete) {
            return false;
        }
        if plan.cut() == Some(QuotaCut::Group) {
            return self.group_state.retire(key).is_some() | self.group_state.update_progress(key, &plan, None);
        }
        if self.plan.need(key) == Need::Postponed && !self.group_state.existing().contains_key(key) {
            return false;
        }
        let room = self
            .rule_quota
            .map(|quota| quota.saturating_sub(self.group_state.existing().values().map(|it| it.rules.len()).sum()));
        let mut new_id = || {
            self.made += 1;
            id(&format!("id{}", self.made))
        };
        if !self.group_state.existing().contains_key(key) {
            // A new group starts with a rule from the cloud's template.
            let group = new_id();
            let rule = Rule::any(Direction::Egress, Family::IPv4);
            let rules = vec![SecurityGroupRule { id: new_id(), security_group_id: group.clone(), rule }];
            let (project_id, description, tags) = Default::default();
            self.group_state
                .insert_new(key, SecurityGroupWithRules { id: group, rules, project_id, description, tags });
            self.group_state.update_progress(key, &plan, None);
            return true;
        }
        let changes = self.group_state.changes(key, &plan);
        let group = self.group_state.get_mut(key).unwrap();
        let before = group.rules.len();
        let is_refused = room.is_some_and(|room| room < changes.create.len());
        let is_creating = changes.delete_first.is_empty() && !changes.create.is_empty() && !is_refused;
        if is_creating {
            let stored = |rule| SecurityGroupRule { id: new_id(), security_group_id: group.id.clone(), rule };
            let made: Vec<_> = changes.create.into_iter().take(most_rules).map(stored).collect();
            group.rules.extend(made);
        } else {
            let due = if changes.delete_first.is_empty() { changes.delete_last } else { changes.delete_first };
            group.rules.retain(|rule| !due.iter().take(most_rules).any(|id| *id == rule.id));
        }
        let writes = group.rules.len().abs_diff(before);
        self.rule_writes += writes;
        let error =
            (is_refused && writes == 0).then(|| WarningEvent { reason: "QuotaExceeded", message: String::new() });
        self.group_state.update_progress(key, &plan, error) || writes > 0
    }

    /// Whether the port with the address `own` lets a connection with `other` pass. An address without a port is not
    /// filtered.
    pub fn passes(&self, direction: Direction, own: IpAddr, other: IpAddr, protocol: &str, port: u16) -> bool {
        let Some(groups) = self.ports.get(&own) else { return true };
        let matches = |rule: &Rule| {
            (rule.direction, rule.ethertype) == (direction, Family::of(other))
                && rule.port_range_min.zip(rule.port_range_max).is_none_or(|(min, max)| (min..=max).contains(&port))
                && rule.protocol.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(protocol))
                && rule.remote_ip_prefix.is_none_or(|prefix| prefix.contains(&other))
                && rule
                    .remote_group_id
                    .as_ref()
                    .is_none_or(|id| self.ports.get(&other).is_some_and(|its| its.contains(id)))
        };
        let joined = self.group_state.existing().values().filter(|group| groups.contains(&group.id));
        let original =
            groups.iter().filter_map(|id| self.environment.original_groups.rules.get(id)?.as_ref()).flatten();
        joined.flat_map(|group| &group.rules).map(|it| &it.rule).chain(original).any(matches)
    }

    /// Returns the temporary filter that each address would have, and whether its port counts as too open.
    pub fn temporary_filters(&self) -> HashMap<IpAddr, (Option<TemporaryFilter>, bool)> {
        let mut planner =
            FilterPlanner::new(&self.plan, &self.snapshot, |pod| pod.status.addresses.to_vec(), [].into());
        let mut filters = HashMap::new();
        for (addresses, membership) in &self.wanted {
            let present = self.ports.get(&addresses[0]).map_or(&[][..], Vec::as_slice);
            let is_too_open = self.group_state.may_be_too_open(membership, &self.plan, Some(present));
            filters.extend(addresses.iter().map(|address| (*address, (planner.filter(membership), is_too_open))));
        }
        filters
    }

    pub fn has_port(&self, address: &IpAddr) -> bool {
        self.ports.contains_key(address)
    }
}
