//! Plans the filter with which a node restricts a running pod at once, while Neutron may need seconds to do the same.
//!
//! The filter has the rules that are planned for the pod's groups, with each peer group replaced by its pods'
//! addresses. It never refuses what those rules allow, so where it cannot be exact it allows more.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;

use super::group_state::GroupState;
use super::groups::{GroupKey, Remote};
use super::index::Index;
use super::membership::Membership;
use super::{Plan, Snapshot};
use crate::api::Id;
use crate::api::network_policy::Ports;
use crate::api::neutron::{Direction, Family};
use crate::api::pod::Pod;
use crate::api::temporary_filter::{FilterRule, PortRange, TemporaryFilter};

/// These two limits hold for each direction. They keep a KuryrPort small, since each selected pod gets its own copy.
const MAX_RULES: usize = 100;
const MAX_PREFIXES: usize = 500;

impl GroupState {
    /// Whether a port in the groups `present` may allow more than `membership` does. `present` is `None` while the
    /// port's groups are being changed.
    pub fn may_be_too_open(&self, membership: &Membership, plan: &Plan, present: Option<&[Id]>) -> bool {
        let allows_too_much = |id: &Id| match self.key_of(id) {
            None => !membership.kept.contains(id),
            Some(key) if key.is_peer_group() || key.is_temporary() || *key == GroupKey::common_base() => false,
            Some(key) => !membership.groups.contains(key) || (key.is_rule_group() && self.has_surplus_rules(key, plan)),
        };
        membership.isolation.is_any() && present.is_none_or(|present| present.iter().any(allows_too_much))
    }

    fn has_surplus_rules(&self, key: &GroupKey, plan: &Plan) -> bool {
        match self.progress(key, plan) {
            Some(progress) => !progress.is_safe_to_join,
            // The leader's reports list no rules that could be compared with the plan.
            None if self.is_from_reports() => true,
            None => plan.groups.get(key).is_none_or(|wanted| !self.changes(key, wanted).has_no_deletions()),
        }
    }
}

pub struct FilterPlanner<'a, F> {
    plan: &'a Plan,
    index: Index<'a>,
    addresses_of: F,
    /// The addresses of the idle pooled ports in each peer group. A node may give such a port to a peer at any moment.
    idle_ports: HashMap<GroupKey, Vec<IpAddr>>,
    /// The addresses of each peer group that has been needed so far.
    peers: HashMap<&'a GroupKey, Vec<IpNet>>,
}

impl<'a, F: Fn(&Pod) -> Vec<IpAddr>> FilterPlanner<'a, F> {
    /// Only the pods and the namespaces of `snapshot` are used.
    pub fn new(
        plan: &'a Plan,
        snapshot: &'a Snapshot,
        addresses_of: F,
        idle_ports: HashMap<GroupKey, Vec<IpAddr>>,
    ) -> Self {
        Self { plan, index: Index::new(snapshot), addresses_of, idle_ports, peers: HashMap::new() }
    }

    /// Returns `None` if there is nothing to filter.
    pub fn filter(&mut self, membership: &Membership) -> Option<TemporaryFilter> {
        let [ingress, egress] = [Direction::Ingress, Direction::Egress].map(|it| self.rules(membership, it));
        (ingress.is_some() || egress.is_some()).then_some(TemporaryFilter { ingress, egress })
    }

    fn rules(&mut self, membership: &Membership, direction: Direction) -> Option<Vec<FilterRule>> {
        if !membership.isolation.covers(direction) {
            return None;
        }
        let plan = self.plan;
        let planned = membership.groups.iter().filter_map(|key| plan.groups.get(key)).flat_map(|group| &group.rules);
        let mut allowed = BTreeMap::<Ports, Vec<IpNet>>::new();
        for rule in planned.filter(|rule| rule.direction == direction) {
            let peers = allowed.entry(rule.ports).or_default();
            match &rule.remote {
                Remote::Prefix(prefix) => peers.push(*prefix),
                Remote::Group(key, family) => {
                    peers.extend(self.addresses_in(key).iter().filter(|it| Family::of(it.addr()) == *family));
                }
            }
        }
        let rules = allowed.into_iter().filter(|(_, peers)| !peers.is_empty()).map(|(ports, peers)| FilterRule {
            peers: IpNet::aggregate(&peers),
            ports: match ports {
                Ports::All => None,
                Ports::Range(protocol, first, last) => Some(PortRange { protocol, first, last }),
            },
        });
        within_limits(rules.collect())
    }

    fn addresses_in(&mut self, key: &'a GroupKey) -> &[IpNet] {
        self.peers.entry(key).or_insert_with(|| {
            let pods = self.plan.peers.get(key).into_iter().flat_map(|peer| peer.pods(&self.index));
            let idle = self.idle_ports.remove(key).unwrap_or_default();
            IpNet::aggregate(&pods.flat_map(&self.addresses_of).chain(idle).map(IpNet::from).collect())
        })
    }
}

/// Opens the rules with the most peers to every address until the rest fit. Returns `None` if there are too many rules.
fn within_limits(mut rules: Vec<FilterRule>) -> Option<Vec<FilterRule>> {
    if rules.len() > MAX_RULES {
        return None;
    }
    while rules.iter().map(|rule| rule.peers.len()).sum::<usize>() > MAX_PREFIXES {
        rules.iter_mut().max_by_key(|rule| rule.peers.len())?.peers = Family::BOTH.map(Family::all_addresses).into();
    }
    Some(rules)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn with_peers(count: u32) -> FilterRule {
        FilterRule { peers: (0..count).map(|n| IpAddr::from(Ipv4Addr::from(2 * n)).into()).collect(), ports: None }
    }

    #[test]
    fn a_filter_that_is_too_large_allows_more_and_never_less() {
        let everyone = FilterRule { peers: Family::BOTH.map(Family::all_addresses).into(), ports: None };
        let largest = vec![with_peers(400), with_peers(100)];
        assert_eq!(within_limits(largest.clone()), Some(largest));
        assert_eq!(within_limits(vec![with_peers(401), with_peers(100)]), Some(vec![everyone, with_peers(100)]));
        assert_eq!(within_limits(vec![with_peers(6); MAX_RULES]).map(|it| it.len()), Some(MAX_RULES));
        assert_eq!(within_limits(vec![with_peers(1); MAX_RULES + 1]), None);
    }
}
