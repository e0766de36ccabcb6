//! Tracks the policies' security groups that exist in Neutron, and how far each one is from its plan.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::changes::{Changes, changes};
use super::groups::{GroupKey, GroupPlan, QuotaCut};
use super::{Need, Plan};
use crate::api::Id;
use crate::api::event::{PROJECT_REFUSED, QUOTA_EXCEEDED, UNAVAILABLE};
use crate::api::kuryr_security_group::SecurityGroupReport;
use crate::api::neutron::{Direction, SecurityGroupWithRules};
use crate::api::notices::WarningEvent;

/// The Event reasons that a reported error can have. Any other reason is read as `NeutronRefused`.
const REASONS: [&str; 3] = [QUOTA_EXCEEDED, UNAVAILABLE, PROJECT_REFUSED];

#[derive(Default)]
pub struct GroupState {
    existing: HashMap<GroupKey, SecurityGroupWithRules>,
    keys: HashMap<Id, GroupKey>,
    progress: HashMap<GroupKey, Progress>,
    /// The groups that we have just created, and that still have the cloud's template rules. No port has joined them.
    unfinished: HashSet<GroupKey>,
    /// Whether the state comes from the leader's KuryrSecurityGroup reports, which list no rules, instead of Neutron.
    is_from_reports: bool,
}

/// How one group compared with its plan when it was last checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    plan: Arc<GroupPlan>,
    /// The group exists, and allows nothing that its plan does not.
    pub is_safe_to_join: bool,
    /// The group has exactly the rules that its policies ask for.
    pub is_complete: bool,
    /// Waiting for the group is pointless: it is complete, or an error or the quota keeps it from getting further.
    pub is_settled: bool,
    /// The ranges that pods can still reach through egress rules that are due to be deleted.
    exposed: Vec<IpNet>,
    pub error: Option<WarningEvent>,
}

/// How soon a group should be reconciled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Urgency {
    /// A pod may be more open than it should be until the group is reconciled.
    Restricting,
    /// No pod's isolation is waiting for the group.
    Normal,
    /// None of the group's policies selects a pod.
    Idle,
}

impl GroupState {
    /// Returns an empty state that follows the leader's reports until [`Self::replace`] is called.
    pub fn from_reports() -> Self {
        Self { is_from_reports: true, ..Self::default() }
    }

    pub fn is_from_reports(&self) -> bool {
        self.is_from_reports
    }

    pub fn existing(&self) -> &HashMap<GroupKey, SecurityGroupWithRules> {
        &self.existing
    }

    /// Adds a group. The key must not have one yet.
    pub fn insert(&mut self, key: &GroupKey, group: SecurityGroupWithRules) {
        self.keys.insert(group.id.clone(), key.clone());
        self.existing.insert(key.clone(), group);
    }

    /// Like [`Self::insert`], for a group that has just been created and still has the cloud's template rules.
    pub fn insert_new(&mut self, key: &GroupKey, group: SecurityGroupWithRules) {
        self.insert(key, group);
        self.unfinished.insert(key.clone());
    }

    /// Moves a group that is about to be deleted to a retired key, which it returns. A new group can then use the old
    /// key without waiting for the deletion.
    pub fn retire(&mut self, key: &GroupKey) -> Option<GroupKey> {
        let retired = GroupKey::retired(&self.id_of(key)?);
        let group = self.remove(key)?;
        self.insert(&retired, group);
        Some(retired)
    }

    /// Whether the group's deletion must wait for another group whose rules name it. ML2/OVN fails to delete a rule
    /// whose remote group has just been deleted. A group whose own rules name one of our groups never waits, so two
    /// groups cannot wait for each other.
    pub fn is_named_by_a_rule(&self, key: &GroupKey) -> bool {
        let Some(group) = self.existing.get(key).filter(|group| self.named_by(group).next().is_none()) else {
            return false;
        };
        let mut rules = self.existing.values().flat_map(|other| &other.rules);
        rules.any(|it| it.rule.remote_group_id.as_ref() == Some(&group.id))
    }

    /// Returns the keys of our groups that the rules of `group` name as their remote group.
    pub fn named_by(&self, group: &SecurityGroupWithRules) -> impl Iterator<Item = &GroupKey> {
        group.rules.iter().filter_map(|it| self.key_of(it.rule.remote_group_id.as_ref()?))
    }

    pub fn keys_by_id(&self) -> &HashMap<Id, GroupKey> {
        &self.keys
    }

    pub fn urgency(&self, key: &GroupKey, plan: &Plan) -> Urgency {
        let progress = self.progress(key, plan);
        let exists = self.existing.contains_key(key);
        let is_safe_to_join = progress.is_some_and(|it| it.is_safe_to_join);
        let is_awaited = plan.is_worth_waiting_for(key) && progress.is_none_or(|it| !it.is_settled);
        match plan.need(key) {
            _ if key.is_spare() || !plan.groups.contains_key(key) => Urgency::Normal,
            // Its surplus rules may keep a Service's load balancer from gaining members.
            Need::Idle if exists && !is_safe_to_join && !self.unfinished.contains(key) => Urgency::Normal,
            Need::Idle => Urgency::Idle,
            _ if key.is_peer_group() || (is_safe_to_join && !is_awaited) => Urgency::Normal,
            _ => Urgency::Restricting,
        }
    }

    /// The caller must not change the group's id, because the group is also indexed by that.
    pub fn get_mut(&mut self, key: &GroupKey) -> Option<&mut SecurityGroupWithRules> {
        self.existing.get_mut(key)
    }

    pub fn id_of(&self, key: &GroupKey) -> Option<Id> {
        self.existing.get(key).map(|group| group.id.clone())
    }

    pub fn key_of(&self, id: &Id) -> Option<&GroupKey> {
        self.keys.get(id)
    }

    pub fn changes(&self, key: &GroupKey, plan: &GroupPlan) -> Changes {
        changes(plan, self.existing.get(key).map_or(&[], |group| &group.rules), |peer| self.id_of(peer))
    }

    /// Returns `None` if the group has not been compared with its plan since that plan last changed.
    pub fn progress(&self, key: &GroupKey, plan: &Plan) -> Option<&Progress> {
        self.progress.get(key).filter(|it| plan.groups.get(key).is_some_and(|wanted| Arc::ptr_eq(wanted, &it.plan)))
    }

    pub fn error(&self, key: &GroupKey) -> Option<&WarningEvent> {
        self.progress.get(key)?.error.as_ref()
    }

    /// Compares the group with its plan, and stores the result. Returns true if the result or the plan has changed.
    pub fn update_progress(&mut self, key: &GroupKey, plan: &Arc<GroupPlan>, error: Option<WarningEvent>) -> bool {
        let remaining = self.changes(key, plan);
        let is_safe_to_join =
            self.existing.contains_key(key) && remaining.has_no_deletions() && plan.cut() != Some(QuotaCut::Group);
        let has_no_changes = is_safe_to_join && remaining.create.is_empty();
        let awaits_a_peer = plan.peers().any(|peer| !self.existing.contains_key(peer) && self.error(peer).is_none());
        if is_safe_to_join {
            self.unfinished.remove(key);
        }
        let progress = Progress {
            plan: plan.clone(),
            is_safe_to_join,
            is_complete: has_no_changes && !remaining.lacks_peers && plan.cut().is_none(),
            is_settled: error.is_some() || plan.cut() == Some(QuotaCut::Group) || (has_no_changes && !awaits_a_peer),
            exposed: self.exposed(key, &remaining),
            error,
        };
        let before = self.progress.insert(key.clone(), progress.clone());
        before.is_none_or(|before| before != progress || !Arc::ptr_eq(&before.plan, plan))
    }

    pub fn remove(&mut self, key: &GroupKey) -> Option<SecurityGroupWithRules> {
        self.progress.remove(key);
        self.unfinished.remove(key);
        let group = self.existing.remove(key)?;
        // Reports arrive in any order, so the group may already have been stored under another key.
        if self.key_of(&group.id) == Some(key) {
            self.keys.remove(&group.id);
        }
        Some(group)
    }

    /// Returns the group's report for the other active controllers, or `None` if there is nothing to report.
    pub fn report(&self, key: &GroupKey, plan: &Plan) -> Option<SecurityGroupReport> {
        let bare =
            SecurityGroupReport { purpose: key.to_string(), id: self.id_of(key), ..SecurityGroupReport::default() };
        let Some(progress) = self.progress(key, plan) else { return Some(bare).filter(|it| it.id.is_some()) };
        let (reason, error) = progress.error.clone().map(|it| (it.reason.into(), it.message)).unwrap_or_default();
        let is_safe_to_join = progress.is_safe_to_join;
        let is_complete = progress.is_complete;
        let settled = progress.is_settled;
        let plan = progress.plan.digest();
        let exposed = progress.exposed.clone();
        Some(SecurityGroupReport { plan, is_safe_to_join, is_complete, settled, exposed, reason, error, ..bare })
    }

    /// Stores what the leader has reported about a group. The reported progress is used only if the leader has planned
    /// the same rules as `plan`.
    pub fn apply_report(
        &mut self,
        key: &GroupKey,
        report: Option<&SecurityGroupReport>,
        plan: Option<&Arc<GroupPlan>>,
    ) {
        self.remove(key);
        let Some(report) = report else { return };
        if let Some(id) = report.id.clone() {
            let (project_id, description, rules, tags) = Default::default();
            self.insert(key, SecurityGroupWithRules { id, project_id, description, rules, tags });
        }
        if let Some(plan) = plan.filter(|plan| plan.digest() == report.plan).cloned() {
            let reason = REASONS.into_iter().find(|known| *known == report.reason).unwrap_or("NeutronRefused");
            let error = (!report.error.is_empty()).then(|| WarningEvent { reason, message: report.error.clone() });
            let progress = Progress {
                plan,
                is_safe_to_join: report.is_safe_to_join,
                is_complete: report.is_complete,
                is_settled: report.settled,
                exposed: report.exposed.clone(),
                error,
            };
            self.progress.insert(key.clone(), progress);
        }
    }

    pub fn take_spare(&mut self) -> Option<(GroupKey, SecurityGroupWithRules)> {
        let key = GroupKey::spares().find(|key| self.progress.get(key).is_some_and(|it| it.is_complete))?;
        self.remove(&key).map(|group| (key, group))
    }

    /// Replaces the state with the groups that Neutron has listed. Returns the keys whose group or rules differ from
    /// what was stored.
    pub fn replace(&mut self, mut found: Vec<SecurityGroupWithRules>, cluster: &str) -> BTreeSet<GroupKey> {
        let known = &self.keys;
        found.sort_by_key(|group| (!known.contains_key(&group.id), group.id.clone()));
        let mut listed = HashMap::new();
        for group in found {
            // A duplicate, or a group whose mark has changed, is retired. A group is never reused for another purpose,
            // because ports and rules may still name it.
            let key = match (GroupKey::in_description(&group.description, cluster), known.get(&group.id)) {
                (None, None) => continue,
                (Some(key), known) if known.is_none_or(|known| *known == key) && !listed.contains_key(&key) => key,
                _ => GroupKey::retired(&group.id),
            };
            listed.insert(key, group);
        }
        let content = |all: &HashMap<GroupKey, SecurityGroupWithRules>, key: &GroupKey| {
            all.get(key)
                .map(|group| (group.id.clone(), BTreeSet::from_iter(group.rules.iter().map(|it| it.id.clone()))))
        };
        let keys = listed.keys().chain(self.existing.keys());
        let changed: BTreeSet<_> =
            keys.filter(|key| content(&listed, key) != content(&self.existing, key)).cloned().collect();
        self.progress.retain(|key, _| !changed.contains(key));
        self.unfinished.retain(|key| !changed.contains(key));
        self.keys = listed.iter().map(|(key, group)| (group.id.clone(), key.clone())).collect();
        self.existing = listed;
        self.is_from_reports = false;
        changed
    }

    /// Whether an egress rule that is due to be deleted may still let pods reach one of these addresses.
    pub fn exposes(&self, addresses: &[IpAddr], plan: &Plan) -> bool {
        let covers = |prefixes: &[IpNet]| prefixes.iter().any(|prefix| addresses.iter().any(|ip| prefix.contains(ip)));
        plan.groups.iter().any(|(key, wanted)| match self.progress(key, plan) {
            _ if !self.is_from_reports && !self.existing.contains_key(key) => false,
            Some(progress) if progress.is_safe_to_join || self.is_from_reports => covers(&progress.exposed),
            // Without a matching report, assume that a policy's own group does. Only such a group has rules that change
            // with the Services.
            None if self.is_from_reports => wanted.namespace.is_some() && self.existing.contains_key(key),
            _ => covers(&self.exposed(key, &self.changes(key, wanted))),
        })
    }

    /// Returns the ranges that the group's surplus egress rules allow.
    fn exposed(&self, key: &GroupKey, remaining: &Changes) -> Vec<IpNet> {
        let group = self.existing.get(key).filter(|_| !self.unfinished.contains(key));
        let to_delete: HashSet<_> = remaining.delete_first.iter().chain(&remaining.delete_last).collect();
        let surplus = group.into_iter().flat_map(|group| &group.rules).filter(|it| to_delete.contains(&it.id));
        let egress =
            surplus.map(|it| &it.rule).filter(|it| it.direction == Direction::Egress && it.remote_group_id.is_none());
        IpNet::aggregate(&egress.map(|rule| rule.remote_ip_prefix.unwrap_or(rule.ethertype.all_addresses())).collect())
    }
}
