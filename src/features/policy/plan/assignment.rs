//! Decides which security groups a pod's port can be in right now, given that some of them may not be ready.

use std::collections::{BTreeSet, HashSet};

use super::group_state::GroupState;
use super::groups::GroupKey;
use super::membership::Membership;
use super::temporary_groups::is_open;
use super::{Need, Plan};
use crate::api::Id;
use crate::api::kuryr_port_pool::GroupGenerations;
use crate::api::neutron::Direction;

/// A running pod joins a group with more rules than this before the group has them all. Its node filters it while it
/// waits, but a privileged pod could lift that filter, so the wait must be short.
const MAX_AWAITED_RULES: usize = 50;
/// If a running pod that is not isolated yet waits for more groups than this, it is isolated without them.
const MAX_AWAITED_GROUPS: usize = 8;

#[derive(Debug, Default, PartialEq)]
pub struct GroupAssignment {
    /// The groups for the port, sorted by id.
    pub groups: Vec<Id>,
    /// The groups that the port goes without, so that the pod is allowed less than its policies say.
    pub missing: Vec<GroupKey>,
}

/// How far the groups of a pool's class are from what their policies ask for.
#[derive(Debug, PartialEq)]
pub enum ClassGroups {
    /// The groups have exactly the rules of these generations of their policies.
    Complete(GroupGenerations),
    /// Some group is being changed, or has not been compared with its plan yet.
    Changing,
    /// No pod without options should have exactly these groups.
    Unfit,
}

impl Plan {
    /// Whether a running pod should wait for the group's rules before it joins, so that traffic which remains allowed
    /// is not interrupted.
    pub(super) fn is_worth_waiting_for(&self, key: &GroupKey) -> bool {
        let is_quick = self.groups.get(key).is_some_and(|group| {
            group.rule_count() <= MAX_AWAITED_RULES && group.peers().all(|peer| self.need(peer) != Need::Postponed)
        });
        is_quick || key.is_shared() || key.is_temporary()
    }
}

impl GroupState {
    fn is_in(&self, present: &[Id], key: &GroupKey) -> bool {
        self.existing().get(key).is_some_and(|group| present.contains(&group.id))
    }

    fn is_open(&self, direction: Direction, present: &[Id], plan: &Plan) -> bool {
        is_open(direction, present, &plan.configured, |key| self.is_in(present, key))
    }

    /// Returns the planned temporary groups that a port is in already, or may join because it is not isolated yet.
    pub fn temporary_groups(&self, membership: &Membership, plan: &Plan, present: &[Id]) -> Vec<GroupKey> {
        let own = membership.groups.iter().filter(|key| !key.is_shared() && !key.is_peer_group());
        let all = own.flat_map(|own| [Direction::Ingress, Direction::Egress].map(|it| (it, own.temporary(it))));
        let planned = all.filter(|(_, key)| plan.groups.contains_key(key));
        let usable =
            planned.filter(|(direction, key)| self.is_in(present, key) || self.is_open(*direction, present, plan));
        usable.map(|(_, key)| key).collect()
    }

    /// Returns the groups for a pod's port, or `None` while the pod must wait. `present` holds the port's current
    /// groups, if the port exists.
    ///
    /// A new pod waits for all rules, so that its first connection works. A running pod waits only for the groups that
    /// are quick to complete, because it is not isolated until then.
    pub fn assignment(&self, membership: &Membership, plan: &Plan, present: Option<&[Id]>) -> Option<GroupAssignment> {
        let is_running = present.is_some();
        let present = present.unwrap_or_default();
        let temporary = if is_running { self.temporary_groups(membership, plan, present) } else { Vec::new() };
        let mut groups = BTreeSet::from_iter(membership.kept.clone());
        let mut missing = vec![];
        let mut awaited = vec![];
        for key in membership.groups.iter().chain(&temporary) {
            let joins_early = || is_running && !plan.is_worth_waiting_for(key);
            match (self.id_of(key), self.progress(key, plan)) {
                _ if !plan.groups.contains_key(key) => missing.push(key),
                (Some(id), _) if present.contains(&id) => groups.extend([id]),
                (Some(id), Some(it)) if it.is_safe_to_join && (it.is_settled || joins_early()) => groups.extend([id]),
                (_, Some(it)) if it.is_settled => missing.push(key),
                _ if key.is_peer_group() && plan.need(key) == Need::Idle => missing.push(key),
                _ => awaited.push(key),
            }
            // The port stays in the base group of release 11.0.0 until its node's base group is complete. That keeps
            // probes working if the new group cannot be completed, for example because the quota is full.
            if key.is_base() && !self.progress(key, plan).is_some_and(|it| it.is_complete) {
                groups.extend(self.id_of(&GroupKey::common_base()).filter(|id| present.contains(id)));
            }
        }
        if !awaited.is_empty() {
            let is_leaving = present.iter().any(|id| !groups.contains(id));
            let is_exposed =
                |direction| membership.isolation.covers(direction) && self.is_open(direction, present, plan);
            let is_exposed = is_running && (is_exposed(Direction::Ingress) || is_exposed(Direction::Egress));
            let awaits_too_many =
                is_exposed && awaited.iter().filter(|key| !key.is_peer_group()).count() > MAX_AWAITED_GROUPS;
            let can_do_without =
                |key: &&GroupKey| if key.is_peer_group() { is_leaving } else { awaits_too_many && !key.is_shared() };
            if !awaited.iter().all(can_do_without) {
                return None;
            }
        }
        Some(GroupAssignment {
            groups: Vec::from_iter(groups),
            missing: missing.into_iter().chain(awaited).cloned().collect(),
        })
    }

    /// Like [`Self::assignment`], for a running pod while the `inherited` groups still have the Python Kuryr's rules.
    /// The pod may join those groups despite their old rules, and it leaves none of them.
    pub fn assignment_in_takeover(
        &self,
        membership: &Membership,
        plan: &Plan,
        present: &[Id],
        inherited: &HashSet<Id>,
    ) -> Option<GroupAssignment> {
        let joinable = membership.groups.iter().filter_map(|key| self.id_of(key)).filter(|id| inherited.contains(id));
        let as_if_present = Vec::from_iter(joinable.chain(present.iter().cloned()));
        let GroupAssignment { groups, missing } = self.assignment(membership, plan, Some(&as_if_present))?;
        let kept = present.iter().filter(|id| inherited.contains(id)).cloned();
        Some(GroupAssignment { groups: Vec::from_iter(BTreeSet::from_iter(kept.chain(groups))), missing })
    }

    pub fn class_groups(&self, groups: &[Id], plan: &Plan) -> ClassGroups {
        let keys = Vec::from_iter(groups.iter().filter_map(|id| self.key_of(id)));
        let is_isolated = keys.iter().any(|key| key.is_base() || key.is_copy());
        let original = if is_isolated { &[][..] } else { &plan.configured };
        if !groups.iter().filter(|id| self.key_of(id).is_none()).eq(original) {
            return ClassGroups::Unfit;
        }
        if !keys.iter().all(|key| self.progress(key, plan).is_some_and(|it| it.is_complete)) {
            return ClassGroups::Changing;
        }
        let generation_of = |key: &GroupKey| plan.generations.get(key.policy_uid()?).copied();
        ClassGroups::Complete(
            keys.iter().map(|key| (key.to_string().into(), generation_of(key).unwrap_or_default())).collect(),
        )
    }

    /// Whether a change of groups restricts a port. It does if the port leaves an original group or a group that is
    /// still planned, and joins only groups of the policies.
    pub fn is_restricting(&self, plan: &Plan, present: &[Id], wanted: &[Id]) -> bool {
        let mut left = present.iter().filter(|id| !wanted.contains(id));
        let mut joined = wanted.iter().filter(|id| !present.contains(id));
        left.any(|id| self.key_of(id).is_none_or(|key| plan.groups.contains_key(key)))
            && joined.all(|id| self.key_of(id).is_some())
    }
}
