//! What a pod keeps of its usual groups, which are `pod_security_groups` or those that it has chosen, under a policy.
//!
//! Groups only allow, so one with a rule for an isolated direction would undo the policy. The port leaves it, and
//! joins a copy of its rules for the other direction.

use std::collections::{BTreeSet, HashMap};

use super::changes::normal;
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

    /// For a pod that is isolated in just one direction, the other.
    pub fn open_direction(self) -> Option<Direction> {
        [Direction::Ingress, Direction::Egress].into_iter().find(|it| self.is_any() && !self.covers(*it))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsualGroups {
    /// `pod_security_groups`.
    pub configured: Vec<Id>,
    /// Of those and of chosen groups, as Neutron last listed them. `None` for a group that has been deleted.
    pub rules: HashMap<Id, Option<Vec<Rule>>>,
}

/// What becomes of the groups that an isolated pod has chosen.
#[derive(Default)]
pub struct Split<'a> {
    pub kept: Vec<Id>,
    /// Those that it leaves, but whose rules it keeps in this direction.
    pub copied: Vec<(Direction, &'a Id)>,
}

impl UsualGroups {
    pub fn are_listed<'a>(&self, groups: impl IntoIterator<Item = &'a Id>) -> bool {
        groups.into_iter().all(|id| self.rules.contains_key(id))
    }

    /// `None` until each of them has been listed.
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

    /// Those of a chosen group, or else of `pod_security_groups`.
    pub fn rules_for(&self, direction: Direction, chosen: Option<&Id>) -> BTreeSet<Rule> {
        let sources = chosen.map_or(&self.configured[..], std::slice::from_ref);
        let rules = sources.iter().filter_map(|id| self.rules.get(id)?.as_ref()).flatten();
        rules.filter(|rule| rule.direction == direction).map(normal).collect()
    }

    pub(super) fn copy(&self, direction: Direction, chosen: Option<&Id>) -> (GroupKey, GroupPlan) {
        let key = GroupKey::open(direction, chosen);
        let plan = GroupPlan { copied: self.rules_for(direction, chosen), ..GroupPlan::shared(&key) };
        (key, plan)
    }
}
