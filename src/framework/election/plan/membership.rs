//! Decides which shards and call limits one active controller takes or gives up. It never changes another member's
//! entry.

use std::collections::BTreeSet;

use crate::api::membership::{Assignment, BUCKETS, CallLimits, Membership};

/// Each member needs a limit of at least one call to Octavia.
pub const MAX_MEMBERS: usize = CallLimits::TOTAL.octavia;

#[derive(Debug, PartialEq)]
pub struct PlannedAssignment {
    /// What the member may start work on, once `listed` is stored in the Lease.
    pub kept: Assignment,
    /// What the member's entry must list. This is `kept`, plus whatever it is giving up but still working on.
    pub listed: Assignment,
}

/// Plans the next assignment of the member `me`, which is still working on `busy`. `membership` must contain only live
/// members. Returns `None` if `me` is not a member and the group is full.
pub fn plan_assignment(membership: &Membership, me: &str, busy: &Assignment) -> Option<PlannedAssignment> {
    let others = || membership.iter().filter(|(identity, _)| *identity != me).map(|(_, member)| &member.assignment);
    if !membership.contains_key(me) && membership.len() >= MAX_MEMBERS {
        return None;
    }
    let own = membership.get(me).map(|member| member.assignment.clone()).unwrap_or_default();
    let members = others().count() + 1;
    let rank = membership.keys().filter(|identity| identity.as_str() < me).count();
    let fair_part = |all: usize| all / members + usize::from(rank < all % members);
    let buckets = |kind: fn(&Assignment) -> &BTreeSet<u8>| {
        let is_free = |bucket: &u8| !kind(&own).contains(bucket) && others().all(|it| !kind(it).contains(bucket));
        let candidates = kind(&own).iter().copied().chain((0..BUCKETS).filter(is_free));
        let kept: BTreeSet<_> = candidates.take(fair_part(BUCKETS.into())).collect();
        (&kept | &(kind(&own) & kind(busy)), kept)
    };
    let calls = |kind: fn(&CallLimits) -> usize| {
        let left = others().fold(kind(&CallLimits::TOTAL), |left, other| left.saturating_sub(kind(&other.calls)));
        let kept = fair_part(kind(&CallLimits::TOTAL)).min(left);
        (kept.max(kind(&own.calls).min(kind(&busy.calls))), kept)
    };
    let lead = own.lead || others().all(|other| !other.lead);
    let nodes = buckets(|it| &it.nodes);
    let services = buckets(|it| &it.services);
    let neutron = calls(|it| it.neutron);
    let octavia = calls(|it| it.octavia);
    let assignment = |nodes, services, neutron, octavia| Assignment {
        lead,
        nodes,
        services,
        calls: CallLimits { neutron, octavia },
    };
    Some(PlannedAssignment {
        listed: assignment(nodes.0, services.0, neutron.0, octavia.0),
        kept: assignment(nodes.1, services.1, neutron.1, octavia.1),
    })
}

/// Whether the membership still assigns to `me` every shard that it works on. It may not if somebody has deleted or
/// restored the Lease.
pub fn is_still_assigned(membership: &Membership, me: &str, busy: &Assignment) -> bool {
    membership.get(me).is_some_and(|member| member.assignment.shards().is_superset(&busy.shards()))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::api::membership::Member;

    #[derive(Default)]
    struct Group {
        membership: Membership,
        busy: BTreeMap<String, Assignment>,
    }

    impl Group {
        /// Runs one round for `me`. A slow member keeps working on the shards that it is giving up.
        fn round(&mut self, me: &str, is_slow: bool) {
            let busy = self.busy.get(me).cloned().unwrap_or_default();
            if let Some(PlannedAssignment { kept, listed }) = plan_assignment(&self.membership, me, &busy) {
                self.busy.insert(me.into(), if is_slow { listed.clone() } else { kept });
                self.membership.insert(me.into(), Member { assignment: listed, ..Member::default() });
            }
        }

        fn remove(&mut self, name: &str) {
            self.membership.remove(name);
            self.busy.remove(name);
        }

        fn settle(&mut self, names: &[String]) {
            names.iter().cycle().take(names.len() * 4).for_each(|name| self.round(name, false));
        }

        fn calls(&self) -> CallLimits {
            let sum = |kind: fn(&CallLimits) -> usize| self.busy.values().map(|it| kind(&it.calls)).sum();
            CallLimits { neutron: sum(|it| it.neutron), octavia: sum(|it| it.octavia) }
        }
    }

    fn names(text: &str) -> Vec<String> {
        text.split(' ').map(Into::into).collect()
    }

    #[test]
    fn a_fifth_controller_stands_by() {
        let mut group = Group::default();
        group.settle(&names("b c d e a"));
        assert_eq!(Vec::from_iter(group.membership.keys().cloned()), names("b c d e"));
    }

    #[test]
    fn survivors_keep_all_that_they_had() {
        for victim in names("a b c d") {
            let mut group = Group::default();
            group.settle(&names("a b c d"));
            let before = group.busy.clone();
            group.remove(&victim);
            group.settle(&Vec::from_iter(group.membership.keys().cloned()));
            for (name, now) in &group.busy {
                assert!(now.shards().is_superset(&before[name].shards()));
                assert!(now.calls.neutron >= before[name].calls.neutron && now.calls.octavia >= 1);
            }
        }
    }

    #[test]
    fn a_member_notices_that_a_shard_in_use_is_no_longer_assigned_to_it() {
        let mut group = Group::default();
        group.settle(&names("a b"));
        assert!(is_still_assigned(&group.membership, "a", &group.busy["a"]));
        assert!(!is_still_assigned(&group.membership, "a", &Assignment::everything()));
        assert!(!is_still_assigned(&group.membership, "c", &Assignment::default()));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_shard_has_two_owners_and_all_end_evenly_split(moves in prop::collection::vec((0..6u8, 0..8u8), 1..80)) {
            let mut group = Group::default();
            for (who, what) in moves {
                match what {
                    0 => group.remove(&who.to_string()),
                    _ => group.round(&who.to_string(), what < 4),
                }
                let all = Vec::from_iter(group.busy.values().flat_map(Assignment::shards));
                prop_assert_eq!(all.len(), BTreeSet::from_iter(&all).len());
                prop_assert!(group.calls().neutron <= 8 && group.calls().octavia <= 4);
            }
            group.round("0", false);
            group.settle(&Vec::from_iter(group.membership.keys().cloned()));
            let each = usize::from(BUCKETS) / group.busy.len();
            prop_assert!(group.busy.values().all(|it| (it.nodes.len(), it.services.len()) == (each, each)));
            prop_assert_eq!(group.busy.values().filter(|it| it.lead).count(), 1);
            prop_assert_eq!(group.calls(), CallLimits::TOTAL);
        }
    }
}
