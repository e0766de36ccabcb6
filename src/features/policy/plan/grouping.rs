//! Which groups a pod's port can be in now, given how far they are.

use std::collections::{BTreeSet, HashSet};

use super::bridges::is_open;
use super::group_state::GroupState;
use super::groups::GroupKey;
use super::membership::Membership;
use super::{Need, Plan};
use crate::api::Id;
use crate::api::neutron::Direction;

/// Neutron makes so many rules in one call.
pub const RULES_PER_CALL: usize = 10;
/// An open pod that lacks more groups than these is closed without them.
const MOST_AWAITED: usize = 8;

#[derive(Debug, Default, PartialEq)]
pub struct Grouping {
    /// In order.
    pub groups: Vec<Id>,
    /// The groups that are left out, which makes the pod tighter than asked.
    pub lacking: Vec<GroupKey>,
}

impl Plan {
    /// Whether a running pod waits for the group's rules, so that traffic which stays allowed has no gap.
    pub(super) fn is_worth_waiting_for(&self, key: &GroupKey) -> bool {
        let is_quick = self.groups.get(key).is_some_and(|group| {
            group.rule_count() <= RULES_PER_CALL && group.peers().all(|peer| self.need(peer) != Need::Postponed)
        });
        is_quick || key.is_shared() || key.is_bridge()
    }
}

impl GroupState {
    fn is_in(&self, present: &[Id], key: &GroupKey) -> bool {
        self.held().get(key).is_some_and(|group| present.contains(&group.id))
    }

    fn is_open(&self, direction: Direction, present: &[Id], plan: &Plan) -> bool {
        is_open(direction, present, &plan.configured, |key| self.is_in(present, key))
    }

    /// The bridges that a port is on, or may join.
    pub fn bridges(&self, membership: &Membership, plan: &Plan, present: &[Id]) -> Vec<GroupKey> {
        let own = membership.groups.iter().filter(|key| !key.is_shared() && !key.is_of_peers());
        let all = own.flat_map(|own| [Direction::Ingress, Direction::Egress].map(|it| (it, own.bridge(it))));
        let planned = all.filter(|(_, key)| plan.groups.contains_key(key));
        let usable =
            planned.filter(|(direction, key)| self.is_in(present, key) || self.is_open(*direction, present, plan));
        usable.map(|(_, key)| key).collect()
    }

    /// `None` while the pod must wait. `present` are the groups of its port, if it has one.
    ///
    /// A new pod waits for all rules, so that its first connection works. A running one waits only for what is quick.
    pub fn grouping(&self, membership: &Membership, plan: &Plan, present: Option<&[Id]>) -> Option<Grouping> {
        let is_running = present.is_some();
        let present = present.unwrap_or_default();
        let bridges = if is_running { self.bridges(membership, plan, present) } else { Vec::new() };
        let mut groups = BTreeSet::from_iter(membership.kept.clone());
        let mut lacking = vec![];
        let mut awaited = vec![];
        for key in membership.groups.iter().chain(&bridges) {
            let is_hurried = || is_running && !plan.is_worth_waiting_for(key);
            match (self.id_of(key), self.progress(key, plan)) {
                _ if !plan.groups.contains_key(key) => lacking.push(key),
                (Some(id), _) if present.contains(&id) => groups.extend([id]),
                (Some(id), Some(it)) if it.is_tight && (it.is_settled || is_hurried()) => groups.extend([id]),
                (_, Some(it)) if it.is_settled => lacking.push(key),
                _ if key.is_of_peers() && plan.need(key) == Need::Idle => lacking.push(key),
                _ => awaited.push(key),
            }
            // Probes must go on if the node's own group cannot be completed, as under a full quota.
            if key.is_base() && !self.progress(key, plan).is_some_and(|it| it.is_whole) {
                groups.extend(self.id_of(&GroupKey::common_base()).filter(|id| present.contains(id)));
            }
        }
        if !awaited.is_empty() {
            let is_leaving = present.iter().any(|id| !groups.contains(id));
            let is_exposed =
                |direction| membership.isolation.covers(direction) && self.is_open(direction, present, plan);
            let is_exposed = is_running && (is_exposed(Direction::Ingress) || is_exposed(Direction::Egress));
            let is_a_crowd = is_exposed && awaited.iter().filter(|key| !key.is_of_peers()).count() > MOST_AWAITED;
            let can_do_without =
                |key: &&GroupKey| if key.is_of_peers() { is_leaving } else { is_a_crowd && !key.is_shared() };
            if !awaited.iter().all(can_do_without) {
                return None;
            }
        }
        Some(Grouping {
            groups: Vec::from_iter(groups),
            lacking: lacking.into_iter().chain(awaited).cloned().collect(),
        })
    }

    /// While the `inherited` groups keep their old rules, a running pod joins them all the same, and leaves none.
    pub fn grouping_in_handover(
        &self,
        membership: &Membership,
        plan: &Plan,
        present: &[Id],
        inherited: &HashSet<Id>,
    ) -> Option<Grouping> {
        let joinable = membership.groups.iter().filter_map(|key| self.id_of(key)).filter(|id| inherited.contains(id));
        let as_if_present = Vec::from_iter(joinable.chain(present.iter().cloned()));
        let Grouping { groups, lacking } = self.grouping(membership, plan, Some(&as_if_present))?;
        let kept = present.iter().filter(|id| inherited.contains(id)).cloned();
        Some(Grouping { groups: Vec::from_iter(BTreeSet::from_iter(kept.chain(groups))), lacking })
    }

    /// Whether the change takes a port out of a group that still serves others, and not back into a usual one.
    pub fn is_closing(&self, plan: &Plan, present: &[Id], wanted: &[Id]) -> bool {
        let mut left = present.iter().filter(|id| !wanted.contains(id));
        let mut joined = wanted.iter().filter(|id| !present.contains(id));
        left.any(|id| self.key_of(id).is_none_or(|key| plan.groups.contains_key(key)))
            && joined.all(|id| self.key_of(id).is_some())
    }
}
