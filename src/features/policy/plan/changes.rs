//! Compares a security group's plan with its rules in Neutron, and decides which rules to delete and to create.

use std::collections::BTreeSet;

use super::groups::{GroupKey, GroupPlan, PlannedRule, Remote};
use crate::api::Id;
use crate::api::network_policy::Ports;
use crate::api::neutron::{Family, Rule, SecurityGroupRule};
use crate::api::prefixes::overlap;

/// Up to this many new rules are created before the old rules that they replace are deleted. It is enough for one
/// exception to an IPv4 block. With more, a rule that allows too much would stay for too long.
pub const MAX_RULES_BEFORE_REPLACING: usize = 32;

/// The changes are made in the order of the fields. Forbidden traffic then stops as early as possible, and traffic that
/// remains allowed is not interrupted.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// These rules are deleted first.
    pub delete_first: Vec<Id>,
    pub create: Vec<Rule>,
    /// These rules overlap new ones, so they are deleted after `create`, whether or not that succeeded.
    pub delete_last: Vec<Id>,
    /// The number of planned rules that the group already has.
    pub in_place: usize,
    /// Whether a rule is left out because its peer group does not exist.
    pub lacks_peers: bool,
}

impl Changes {
    /// Whether so many rules must be deleted that moving the ports to a new group is faster. Neutron deletes rules only
    /// one at a time.
    pub fn is_faster_to_recreate(&self, rules_now: usize) -> bool {
        self.delete_first.len() > MAX_RULES_BEFORE_REPLACING.max(rules_now / 2)
    }

    /// Whether the group has no rule that must be deleted.
    pub fn has_no_deletions(&self) -> bool {
        self.delete_first.is_empty() && self.delete_last.is_empty()
    }
}

/// Converts a planned rule to the form in which Neutron stores it, where a full range of addresses or ports is omitted.
/// Returns `None` if the rule's remote group does not exist.
pub fn rule(planned: &PlannedRule, id_of: impl Fn(&GroupKey) -> Option<Id>) -> Option<Rule> {
    let mut rule = match &planned.remote {
        Remote::Group(key, family) => {
            Rule { remote_group_id: Some(id_of(key)?), ..Rule::any(planned.direction, *family) }
        }
        Remote::Prefix(prefix) => Rule {
            remote_ip_prefix: Some(*prefix).filter(|prefix| prefix.prefix_len() > 0),
            ..Rule::any(planned.direction, Family::of(prefix.addr()))
        },
    };
    if let Ports::Range(protocol, first, last) = planned.ports {
        rule.protocol = Some(protocol.lower_case());
        (rule.port_range_min, rule.port_range_max) = Some((first, last)).filter(|it| *it != (1, u16::MAX)).unzip();
    }
    Some(rule)
}

pub fn changes(plan: &GroupPlan, present: &[SecurityGroupRule], id_of: impl Fn(&GroupKey) -> Option<Id>) -> Changes {
    let mut missing: BTreeSet<_> = plan.rules.iter().filter_map(|planned| rule(planned, &id_of)).collect();
    let lacks_peers = missing.len() < plan.rules.len();
    missing.extend(plan.copied.iter().cloned());
    let surplus: Vec<_> = present.iter().filter(|it| !missing.remove(&normalize(&it.rule))).collect();
    let in_place = present.len() - surplus.len();
    let (replace, withdraw): (Vec<_>, Vec<_>) = surplus.into_iter().partition(|old| {
        missing.len() <= MAX_RULES_BEFORE_REPLACING && missing.iter().any(|new| rules_overlap(&old.rule, new))
    });
    let ids = |rules: Vec<&SecurityGroupRule>| rules.into_iter().map(|rule| rule.id.clone()).collect();
    Changes {
        delete_first: ids(withdraw),
        create: Vec::from_iter(missing),
        delete_last: ids(replace),
        in_place,
        lacks_peers,
    }
}

/// Normalizes a rule, so that rules which Neutron treats as the same compare as equal.
pub(super) fn normalize(rule: &Rule) -> Rule {
    let protocol = rule.protocol.as_deref().map(|protocol| match (protocol, rule.ethertype) {
        ("1" | "icmp" | "58" | "icmpv6", Family::IPv6) => "ipv6-icmp",
        ("1", _) => "icmp",
        ("6", _) => "tcp",
        ("17", _) => "udp",
        ("132", _) => "sctp",
        _ => protocol,
    });
    let ports = (rule.port_range_min, rule.port_range_max);
    let (port_range_min, port_range_max) = if ports == (Some(1), Some(u16::MAX)) { (None, None) } else { ports };
    let remote_ip_prefix = rule.remote_ip_prefix.filter(|prefix| prefix.prefix_len() > 0).map(|prefix| prefix.trunc());
    Rule { protocol: protocol.map(Into::into), port_range_min, port_range_max, remote_ip_prefix, ..rule.clone() }
}

fn rules_overlap(one: &Rule, other: &Rule) -> bool {
    let ports = |rule: &Rule| (rule.port_range_min.unwrap_or(0), rule.port_range_max.unwrap_or(u16::MAX));
    let is_for_any = |rule: &Rule| rule.remote_ip_prefix.is_none() && rule.remote_group_id.is_none();
    (one.direction, one.ethertype) == (other.direction, other.ethertype)
        && one.protocol.as_ref().zip(other.protocol.as_ref()).is_none_or(|(one, other)| one == other)
        && ports(one).0 <= ports(other).1
        && ports(other).0 <= ports(one).1
        && match one.remote_ip_prefix.zip(other.remote_ip_prefix) {
            Some((one, other)) => overlap(one, other),
            None => is_for_any(one) || is_for_any(other) || one.remote_group_id == other.remote_group_id,
        }
}
