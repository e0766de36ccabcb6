//! Divides the project's quotas among the namespaces when their policies need more groups or rules than fit.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::groups::{GroupKey, QuotaCut, Remote};
use super::notices::NOT_IN_FULL;
use super::{Plan, Snapshot};

/// This much of the rule quota is left free, because each new group briefly has the cloud's template rules, and several
/// groups are created at once.
const RESERVED_RULES: usize = 16;
/// This many spare groups are kept even if the quota is too small for the policies, but never more than a tenth of it.
const FEWEST_SPARES: usize = 2;
/// Spare groups leave this much of the quota free, because a tenant's project has other uses too.
const RESERVED_GROUPS: usize = 2;

/// How much of the project's quotas the policies may use. `None` means that there is no limit.
#[derive(Clone, Debug, Default)]
pub struct Quota {
    pub groups: Option<usize>,
    pub rules: Option<usize>,
    /// The namespaces whose own groups are in other projects, and so do not count against this quota.
    pub exempt: BTreeSet<String>,
}

/// How many groups, or how many rules, a project has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub by_policies: usize,
    pub by_others: usize,
}

impl Usage {
    /// Returns how much of `limit` is left for the policies, or `None` if usage exceeds the limit by more than a tenth.
    /// Neutron deletes nothing when a limit is set far below the usage, so the plan is not cut then either.
    pub fn room_under(self, limit: usize) -> Option<usize> {
        (self.by_policies + self.by_others <= limit + limit / 10).then(|| limit.saturating_sub(self.by_others))
    }
}

fn most_spares(room: usize, needed: usize) -> usize {
    room.saturating_sub(needed + RESERVED_GROUPS).max(FEWEST_SPARES.min(room / 10))
}

/// Cuts the plan down to the quota. Some spare groups go first, and the other shared groups are never cut.
pub fn apply(quota: &Quota, snapshot: &Snapshot, plan: &mut Plan) {
    if let Some(room) = quota.groups {
        let needed = plan.groups.keys().filter(|key| !key.is_spare()).count();
        for spare in GroupKey::spares().skip(most_spares(room, needed)) {
            plan.groups.remove(&spare);
            plan.demands.remove(&spare);
        }
    }
    let size = |plan: &Plan, key: &GroupKey| plan.groups.get(key).map_or(0, |group| group.rule_count());
    let shared = Vec::from_iter(plan.groups.keys().filter(|key| key.is_shared()));
    let shared_groups = shared.len();
    let shared_rules = shared.into_iter().map(|key| size(plan, key)).sum::<usize>();
    let mut claims = groups_by_namespace(quota, snapshot, plan);

    if let Some(room) = quota.groups {
        let shares = fair_shares(&Vec::from_iter(claims.iter().map(Vec::len)), room.saturating_sub(shared_groups));
        let left_out =
            HashSet::from_iter(claims.iter_mut().zip(shares).flat_map(|(keys, share)| keys.split_off(share)));
        leave_out(plan, &left_out);
        add_notices(plan, "security groups", "--secgroups", |key| left_out.contains(key));
    }

    let demands = Vec::from_iter(claims.iter().map(|keys| keys.iter().map(|key| size(plan, key)).sum::<usize>()));
    let room = quota.rules.map(|room| room.saturating_sub(shared_rules));
    let Some(room) = room.filter(|room| demands.iter().sum::<usize>() > *room) else { return };
    let mut shortened = HashSet::new();
    for (keys, mut share) in claims.iter().zip(fair_shares(&demands, room.saturating_sub(RESERVED_RULES))) {
        for key in keys {
            let count = size(plan, key);
            if let Some(group) = plan.groups.get_mut(key).filter(|_| count > share).map(Arc::make_mut) {
                group.note_cut(QuotaCut::Rules);
                group.rules = std::mem::take(&mut group.rules).into_iter().take(share).collect();
                shortened.insert(key);
            }
            share = share.saturating_sub(count);
        }
    }
    add_notices(plan, "security group rules", "--secgroup-rules", |key| shortened.contains(key));
}

/// Returns the groups that each namespace needs, the most important first: the groups of policies that select a pod,
/// and among those the oldest. The namespaces are ordered by their first policy in the same way, so that the older of
/// two namespaces with equal demands keeps what it has.
fn groups_by_namespace(quota: &Quota, snapshot: &Snapshot, plan: &Plan) -> Vec<Vec<GroupKey>> {
    let mut policies =
        Vec::from_iter(snapshot.policies.iter().filter_map(|it| Some((it, plan.policies.get(&it.key())?))));
    policies.sort_by_key(|(it, planned)| (!planned.selects_a_pod, &it.metadata.creation_timestamp, it.uid()));
    let mut by_namespace = BTreeMap::new();
    for (age, (policy, planned)) in policies.into_iter().enumerate() {
        let (peers, mut own): (Vec<_>, Vec<_>) =
            planned.groups.iter().filter(|key| !key.is_shared()).partition(|key| key.is_peer_group());
        own.retain(|_| !quota.exempt.contains(policy.namespace()));
        by_namespace.entry(policy.namespace()).or_insert((age, Vec::new())).1.extend(own.into_iter().chain(peers));
    }
    // A peer group that several namespaces need is counted for the one that needs the fewest groups.
    let mut claims = Vec::from_iter(by_namespace.into_values());
    let mut counted = HashSet::new();
    claims.sort_by_key(|(age, keys)| (keys.len(), *age));
    claims.iter_mut().for_each(|(_, keys)| keys.retain(|key| counted.insert(*key)));
    claims.sort_by_key(|(age, _)| *age);
    claims.into_iter().map(|(_, keys)| keys.into_iter().cloned().collect()).collect()
}

/// Divides `room` so that small demands are met in full, and the large ones get equal parts of the rest.
fn fair_shares(demands: &[usize], mut room: usize) -> Vec<usize> {
    let mut smallest_first = Vec::from_iter(0..demands.len());
    let mut shares = vec![0; demands.len()];
    smallest_first.sort_by_key(|index| demands[*index]);
    for (served, index) in smallest_first.into_iter().enumerate() {
        shares[index] = demands[index].min(room.div_ceil(demands.len() - served));
        room -= shares[index];
    }
    shares
}

/// Cuts these groups out of the plan, together with the rules that name them.
fn leave_out(plan: &mut Plan, keys: &HashSet<GroupKey>) {
    for (key, group) in &mut plan.groups {
        if keys.contains(key) {
            let group = Arc::make_mut(group);
            group.note_cut(QuotaCut::Group);
            group.rules.clear();
        } else if group.peers().any(|peer| keys.contains(peer)) {
            let group = Arc::make_mut(group);
            group.note_cut(QuotaCut::Rules);
            group.rules.retain(|rule| !matches!(&rule.remote, Remote::Group(peer, _) if keys.contains(peer)));
        }
    }
}

fn add_notices(plan: &mut Plan, resource: &str, flag: &str, is_cut: impl Fn(&GroupKey) -> bool) {
    let text = format!(
        "The project's quota of {resource} is too small for all policies, and this namespace has had its share, so a \
         part of the policy allows nothing. Merge or delete policies, or raise the quota with \
         `openstack quota set {flag}`."
    );
    let cut = plan.policies.values_mut().filter(|planned| planned.groups.iter().any(&is_cut));
    cut.for_each(|planned| planned.notices.add(NOT_IN_FULL, &text));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_demands_are_cut_first_and_no_room_is_wasted() {
        assert_eq!(fair_shares(&[500, 2, 40, 3], 100), [55, 2, 40, 3]);
        assert_eq!(fair_shares(&[500, 2, 400], 100), [49, 2, 49]);
        assert_eq!(fair_shares(&[1, 1, 1], 2), [1, 1, 0]);
        assert_eq!(fair_shares(&[5, 2], 100), [5, 2]);
    }

    #[test]
    fn under_neutrons_default_quota_no_spare_group_takes_the_place_of_a_policy() {
        assert_eq!([3, 5, 9].map(|needed| most_spares(5, needed)), [0, 0, 0]);
        assert_eq!([3, 595, 900].map(|needed| most_spares(600, needed)), [595, 3, 2]);
    }

    #[test]
    fn a_limit_far_below_what_is_in_use_cuts_nothing() {
        let usage = Usage { by_policies: 90, by_others: 10 };
        assert_eq!([200, 100, 95, 10].map(|limit| usage.room_under(limit)), [Some(190), Some(90), Some(85), None]);
    }
}
