//! The groups that exist, and how far each is from its plan.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::changes::{Changes, changes};
use super::groups::{Cut, GroupKey, GroupPlan};
use super::{Need, Plan};
use crate::api::Id;
use crate::api::event::{PROJECT_REFUSED, QUOTA_EXCEEDED, UNAVAILABLE};
use crate::api::kuryr_security_group::GroupReport;
use crate::api::neutron::{Direction, GroupWithRules};
use crate::api::notices::Complaint;

/// Of a group's trouble, beside a plain refusal.
const REASONS: [&str; 3] = [QUOTA_EXCEEDED, UNAVAILABLE, PROJECT_REFUSED];

#[derive(Default)]
pub struct GroupState {
    held: HashMap<GroupKey, GroupWithRules>,
    keys: HashMap<Id, GroupKey>,
    progress: HashMap<GroupKey, Progress>,
    /// Those that we have made, and that still have template rules. No port has been let into them.
    unfinished: HashSet<GroupKey>,
    /// It is from the lead's reports, which have no rules.
    is_hearsay: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    plan: Arc<GroupPlan>,
    /// It exists, and allows nothing that its plan does not.
    pub is_tight: bool,
    pub is_whole: bool,
    /// It is whole, or as near as it can be for now.
    pub is_settled: bool,
    exposed: Vec<IpNet>,
    pub error: Option<Complaint>,
}

/// How soon a group is to be worked on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Urgency {
    /// A pod may be more open than it should be until then.
    Closing,
    Opening,
    Idle,
}

impl GroupState {
    /// Until [`Self::replace`].
    pub fn by_hearsay() -> Self {
        Self { is_hearsay: true, ..Self::default() }
    }

    pub fn is_hearsay(&self) -> bool {
        self.is_hearsay
    }

    pub fn held(&self) -> &HashMap<GroupKey, GroupWithRules> {
        &self.held
    }

    /// For a key that has no group.
    pub fn insert(&mut self, key: &GroupKey, group: GroupWithRules) {
        self.keys.insert(group.id.clone(), key.clone());
        self.held.insert(key.clone(), group);
    }

    /// The same for a group that has just been made.
    pub fn insert_new(&mut self, key: &GroupKey, group: GroupWithRules) {
        self.insert(key, group);
        self.unfinished.insert(key.clone());
    }

    /// Frees the key of a group that is about to be deleted, so that a new group need not wait for that.
    pub fn retire(&mut self, key: &GroupKey) -> Option<GroupKey> {
        let retired = GroupKey::retired(&self.id_of(key)?);
        let group = self.remove(key)?;
        self.insert(&retired, group);
        Some(retired)
    }

    /// Whether the group must outlast another, since ML2/OVN fails to delete a rule whose remote group has just gone.
    /// One that names a group itself never waits, so there is no circle.
    pub fn is_named_by_a_rule(&self, key: &GroupKey) -> bool {
        let Some(group) = self.held.get(key).filter(|group| self.named_by(group).next().is_none()) else {
            return false;
        };
        let mut rules = self.held.values().flat_map(|other| &other.rules);
        rules.any(|it| it.rule.remote_group_id.as_ref() == Some(&group.id))
    }

    /// Those of our groups that the rules of this one name.
    pub fn named_by(&self, group: &GroupWithRules) -> impl Iterator<Item = &GroupKey> {
        group.rules.iter().filter_map(|it| self.key_of(it.rule.remote_group_id.as_ref()?))
    }

    pub fn keys_by_id(&self) -> &HashMap<Id, GroupKey> {
        &self.keys
    }

    pub fn urgency(&self, key: &GroupKey, plan: &Plan) -> Urgency {
        let progress = self.progress(key, plan);
        let exists = self.held.contains_key(key);
        let is_tight = progress.is_some_and(|it| it.is_tight);
        let is_awaited = plan.is_worth_waiting_for(key) && progress.is_none_or(|it| !it.is_settled);
        match plan.need(key) {
            _ if key.is_spare() || !plan.groups.contains_key(key) => Urgency::Opening,
            // Its rules may hold up the members of a Service.
            Need::Idle if exists && !is_tight && !self.unfinished.contains(key) => Urgency::Opening,
            Need::Idle => Urgency::Idle,
            _ if key.is_of_peers() || (is_tight && !is_awaited) => Urgency::Opening,
            _ => Urgency::Closing,
        }
    }

    /// For anything but its id.
    pub fn get_mut(&mut self, key: &GroupKey) -> Option<&mut GroupWithRules> {
        self.held.get_mut(key)
    }

    pub fn id_of(&self, key: &GroupKey) -> Option<Id> {
        self.held.get(key).map(|group| group.id.clone())
    }

    pub fn key_of(&self, id: &Id) -> Option<&GroupKey> {
        self.keys.get(id)
    }

    pub fn changes(&self, key: &GroupKey, plan: &GroupPlan) -> Changes {
        changes(plan, self.held.get(key).map_or(&[], |group| &group.rules), |peer| self.id_of(peer))
    }

    /// `None` if the group has not been looked at since its plan last changed.
    pub fn progress(&self, key: &GroupKey, plan: &Plan) -> Option<&Progress> {
        self.progress.get(key).filter(|it| plan.groups.get(key).is_some_and(|wanted| Arc::ptr_eq(wanted, &it.plan)))
    }

    pub fn error(&self, key: &GroupKey) -> Option<&Complaint> {
        self.progress.get(key)?.error.as_ref()
    }

    /// Notes where the group stands. True if that is news.
    pub fn assess(&mut self, key: &GroupKey, plan: &Arc<GroupPlan>, error: Option<Complaint>) -> bool {
        let left = self.changes(key, plan);
        let is_tight = self.held.contains_key(key) && left.is_tight() && plan.cut() != Some(Cut::Group);
        let has_done_its_part = is_tight && left.create.is_empty();
        let awaits_a_peer = plan.peers().any(|peer| !self.held.contains_key(peer) && self.error(peer).is_none());
        if is_tight {
            self.unfinished.remove(key);
        }
        let progress = Progress {
            plan: plan.clone(),
            is_tight,
            is_whole: has_done_its_part && !left.lacks_peers && plan.cut().is_none(),
            is_settled: error.is_some() || plan.cut() == Some(Cut::Group) || (has_done_its_part && !awaits_a_peer),
            exposed: self.exposed(key, &left),
            error,
        };
        let before = self.progress.insert(key.clone(), progress.clone());
        before.is_none_or(|before| before != progress || !Arc::ptr_eq(&before.plan, plan))
    }

    pub fn remove(&mut self, key: &GroupKey) -> Option<GroupWithRules> {
        self.progress.remove(key);
        self.unfinished.remove(key);
        let group = self.held.remove(key)?;
        // By hearsay, another key may have taken the group over first.
        if self.key_of(&group.id) == Some(key) {
            self.keys.remove(&group.id);
        }
        Some(group)
    }

    /// For the other active controllers. `None` if there is nothing to tell.
    pub fn report(&self, key: &GroupKey, plan: &Plan) -> Option<GroupReport> {
        let bare = GroupReport { purpose: key.to_string(), id: self.id_of(key), ..GroupReport::default() };
        let Some(progress) = self.progress(key, plan) else { return Some(bare).filter(|it| it.id.is_some()) };
        let (reason, error) = progress.error.clone().map(|it| (it.reason.into(), it.message)).unwrap_or_default();
        let tight = progress.is_tight;
        let whole = progress.is_whole;
        let settled = progress.is_settled;
        let plan = progress.plan.digest();
        let exposed = progress.exposed.clone();
        Some(GroupReport { plan, tight, whole, settled, exposed, reason, error, ..bare })
    }

    /// The report tells how far the group is only if the lead has planned the same rules as `plan`.
    pub fn believe(&mut self, key: &GroupKey, report: Option<&GroupReport>, plan: Option<&Arc<GroupPlan>>) {
        self.remove(key);
        let Some(report) = report else { return };
        if let Some(id) = report.id.clone() {
            let (project_id, description, rules, tags) = Default::default();
            self.insert(key, GroupWithRules { id, project_id, description, rules, tags });
        }
        if let Some(plan) = plan.filter(|plan| plan.digest() == report.plan).cloned() {
            let reason = REASONS.into_iter().find(|known| *known == report.reason).unwrap_or("NeutronRefused");
            let error = (!report.error.is_empty()).then(|| Complaint { reason, message: report.error.clone() });
            let is_tight = report.tight;
            let is_whole = report.whole;
            let is_settled = report.settled;
            let exposed = report.exposed.clone();
            self.progress.insert(key.clone(), Progress { plan, is_tight, is_whole, is_settled, exposed, error });
        }
    }

    pub fn take_spare(&mut self) -> Option<(GroupKey, GroupWithRules)> {
        let key = GroupKey::spares().find(|key| self.progress.get(key).is_some_and(|it| it.is_whole))?;
        self.remove(&key).map(|group| (key, group))
    }

    /// Takes Neutron's list for the truth. Returns the keys whose groups are not what we thought.
    pub fn replace(&mut self, mut found: Vec<GroupWithRules>, cluster: &str) -> BTreeSet<GroupKey> {
        let known = &self.keys;
        found.sort_by_key(|group| (!known.contains_key(&group.id), group.id.clone()));
        let mut held = HashMap::new();
        for group in found {
            // A group that has served one purpose never serves another: ports and rules may still name it.
            let key = match (GroupKey::in_description(&group.description, cluster), known.get(&group.id)) {
                (None, None) => continue,
                (Some(key), known) if known.is_none_or(|known| *known == key) && !held.contains_key(&key) => key,
                _ => GroupKey::retired(&group.id),
            };
            held.insert(key, group);
        }
        let content = |all: &HashMap<GroupKey, GroupWithRules>, key: &GroupKey| {
            all.get(key)
                .map(|group| (group.id.clone(), BTreeSet::from_iter(group.rules.iter().map(|it| it.id.clone()))))
        };
        let keys = held.keys().chain(self.held.keys());
        let changed: BTreeSet<_> =
            keys.filter(|key| content(&held, key) != content(&self.held, key)).cloned().collect();
        self.progress.retain(|key, _| !changed.contains(key));
        self.unfinished.retain(|key| !changed.contains(key));
        self.keys = held.iter().map(|(key, group)| (group.id.clone(), key.clone())).collect();
        self.held = held;
        self.is_hearsay = false;
        changed
    }

    /// Whether a rule that is to go still lets pods call one of these addresses.
    pub fn exposes(&self, addresses: &[IpAddr], plan: &Plan) -> bool {
        let covers = |prefixes: &[IpNet]| prefixes.iter().any(|prefix| addresses.iter().any(|ip| prefix.contains(ip)));
        plan.groups.iter().any(|(key, wanted)| match self.progress(key, plan) {
            _ if !self.is_hearsay && !self.held.contains_key(key) => false,
            Some(progress) if progress.is_tight || self.is_hearsay => covers(&progress.exposed),
            // Only a policy's own group has rules that come and go with Services.
            None if self.is_hearsay => wanted.namespace.is_some() && self.held.contains_key(key),
            _ => covers(&self.exposed(key, &self.changes(key, wanted))),
        })
    }

    fn exposed(&self, key: &GroupKey, left: &Changes) -> Vec<IpNet> {
        let group = self.held.get(key).filter(|_| !self.unfinished.contains(key));
        let going: HashSet<_> = left.withdraw.iter().chain(&left.replace).collect();
        let surplus = group.into_iter().flat_map(|group| &group.rules).filter(|it| going.contains(&it.id));
        let outward =
            surplus.map(|it| &it.rule).filter(|it| it.direction == Direction::Egress && it.remote_group_id.is_none());
        IpNet::aggregate(&outward.map(|rule| rule.remote_ip_prefix.unwrap_or(rule.ethertype.everything())).collect())
    }
}
