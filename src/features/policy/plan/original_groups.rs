//! Decides what an isolated pod keeps of its original security groups. Those are the groups that it would have without
//! policies: `pod_security_groups`, or the groups that it has chosen.
//!
//! Security groups can only allow traffic, so an original group with a rule for an isolated direction would defeat the
//! policy. The port leaves such a group, and joins a copy that has only the rules for the other direction.

use std::collections::{BTreeSet, HashMap};

use super::changes::normalize;
use super::groups::{GroupKey, GroupPlan};
use crate::api::Id;
use crate::api::neutron::{Direction, Rule};

/// The directions in which policies isolate a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Isolation {
    pub ingress: bool,
    pub egress: bool,
}

impl Isolation {
    pub fn is_any(self) -> bool {
        self.ingress || self.egress
    }

    pub fn covers(self, direction: Direction) -> bool {
        if direction == Direction::Ingress { self.ingress } else { self.egress }
    }

    /// If the pod is isolated in exactly one direction, this returns the other direction.
    pub fn open_direction(self) -> Option<Direction> {
        [Direction::Ingress, Direction::Egress].into_iter().find(|it| self.is_any() && !self.covers(*it))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OriginalGroups {
    /// The groups in `pod_security_groups`.
    pub configured: Vec<Id>,
    /// The rules of the configured and chosen groups, as last fetched from Neutron. A deleted group has `None`.
    pub rules: HashMap<Id, Option<Vec<Rule>>>,
}

/// What happens to the groups that an isolated pod has chosen.
#[derive(Default)]
pub struct Split<'a> {
    pub kept: Vec<Id>,
    /// The groups that the pod leaves, each with the direction for which it joins a copy of the rules.
    pub copied: Vec<(Direction, &'a Id)>,
}

impl OriginalGroups {
    pub fn are_fetched<'a>(&self, groups: impl IntoIterator<Item = &'a Id>) -> bool {
        groups.into_iter().all(|id| self.rules.contains_key(id))
    }

    /// Returns `None` until the rules of every chosen group have been fetched.
    pub fn split<'a>(&self, chosen: &'a [Id], isolation: Isolation) -> Option<Split<'a>> {
        let mut split = Split::default();
        for id in chosen {
            let Some(rules) = self.rules.get(id)? else { continue };
            if rules.iter().any(|rule| isolation.covers(rule.direction)) {
                let open = isolation.open_direction().filter(|open| rules.iter().any(|rule| rule.direction == *open));
                split.copied.extend(open.map(|direction| (direction, id)));
            } else {
                split.kept.push(id.clone());
            }
        }
        Some(split)
    }

    /// Returns the rules for one direction of the `chosen` group, or of `pod_security_groups` if that is `None`.
    pub fn rules_for(&self, direction: Direction, chosen: Option<&Id>) -> BTreeSet<Rule> {
        let sources = chosen.map_or(&self.configured[..], std::slice::from_ref);
        let rules = sources.iter().filter_map(|id| self.rules.get(id)?.as_ref()).flatten();
        rules.filter(|rule| rule.direction == direction).map(normalize).collect()
    }

    pub(super) fn copy(&self, direction: Direction, chosen: Option<&Id>) -> (GroupKey, GroupPlan) {
        let key = GroupKey::open(direction, chosen);
        let plan = GroupPlan { copied: self.rules_for(direction, chosen), ..GroupPlan::shared(&key) };
        (key, plan)
    }
}
