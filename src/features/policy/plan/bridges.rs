//! Keeps a policy's allowed traffic going from the moment that it closes a running pod until its peers have joined
//! their groups, which takes a call for each.
//!
//! A bridge is a group that allows those peers by address. Only a pod that is still open joins it, and it allows
//! nothing that `pod_security_groups` do not, so it makes no pod more open than it was.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::groups::{GroupKey, GroupPlan, Permit, Remote};
use super::index::Index;
use super::rules::PeerGroup;
use super::{Environment, Snapshot};
use crate::api::Id;
use crate::api::network_policy::Ports;
use crate::api::neutron::{Direction, Family};
use crate::api::pod::Pod;
use crate::api::prefixes::{intersect, overlap};

/// So few peers join in the time that the policy's own rules take.
const FEW_PEERS: usize = 2;
/// The pod stays open until they are made.
const MOST_RULES: usize = 20;

pub struct Bridge {
    pub key: GroupKey,
    pub plan: GroupPlan,
    /// The peer groups that are to wait, so that their pods do not keep Neutron busy while a selected pod is open.
    pub postponed: Vec<GroupKey>,
}

pub struct Bridges<'a, 'i> {
    pub snapshot: &'a Snapshot,
    pub index: &'i Index<'a>,
    pub environment: &'a Environment,
}

/// Whether a port in these groups has the rules of `pod_security_groups` in that direction.
pub fn is_open(direction: Direction, groups: &[Id], configured: &[Id], is_in: impl Fn(&GroupKey) -> bool) -> bool {
    is_in(&GroupKey::open(direction, None)) || configured.iter().all(|id| groups.contains(id))
}

impl<'a> Bridges<'a, '_> {
    /// `None` for a pod with no port, and `Some(None)` while its groups are being changed.
    fn groups_of(&self, pod: &Pod) -> Option<Option<&'a [Id]>> {
        self.snapshot.ports.get(&pod.key()).map(Option::as_deref)
    }

    fn is_in(&self, groups: &[Id], key: &GroupKey) -> bool {
        groups.iter().any(|id| self.snapshot.existing.get(id) == Some(key))
    }

    /// The bridge for one direction of a policy's own group, if its `selected` pods need one now.
    pub fn of(
        &self,
        (own_key, own): (&GroupKey, &GroupPlan),
        direction: Direction,
        selected: &[&Pod],
        peers: &BTreeMap<GroupKey, PeerGroup>,
    ) -> Option<Bridge> {
        let mut named = BTreeMap::<Ports, BTreeSet<&GroupKey>>::new();
        for rule in own.rules.iter().filter(|rule| rule.direction == direction) {
            if let Remote::Group(peer, _) = &rule.remote {
                named.entry(rule.ports).or_default().insert(peer);
            }
        }
        if named.is_empty() {
            return None;
        }
        let key = own_key.bridge(direction);
        let ports = || selected.iter().filter_map(|pod| self.groups_of(pod));
        let configured = &self.environment.usual.configured;
        let has_open_pod = ports().flatten().any(|it| is_open(direction, it, configured, |key| self.is_in(it, key)));
        let is_in_use = ports().flatten().any(|groups| self.is_in(groups, &key))
            || (ports().any(|groups| groups.is_none()) && self.snapshot.existing.values().any(|it| *it == key));
        if !has_open_pod && !is_in_use {
            return None;
        }

        let mut members = BTreeMap::new();
        let mut lagging = BTreeSet::new();
        for key in BTreeSet::from_iter(named.values().flatten().copied()) {
            let pods = Vec::from_iter(peers.get(key)?.pods(self.index));
            let lags = |pod: &&&Pod| self.groups_of(pod).is_some_and(|it| it.is_none_or(|it| !self.is_in(it, key)));
            let late = Vec::from_iter(pods.iter().filter(lags).map(|pod| pod.uid()));
            if !late.is_empty() {
                members.insert(key, pods);
                lagging.extend(late);
            }
        }
        if lagging.len() <= if is_in_use { 0 } else { FEW_PEERS } {
            return None;
        }
        for pod in selected {
            lagging.remove(pod.uid());
        }
        let rules = self.rules(direction, &named, &members);
        let plan = GroupPlan { rules, ..GroupPlan::named(format!("bridge/{}", own.name), own.namespace.as_deref()) };
        let postponed = members.into_keys().filter(|_| has_open_pod && lagging.len() > FEW_PEERS).cloned().collect();
        (!plan.rules.is_empty()).then_some(Bridge { key, plan, postponed })
    }

    /// Where not all fit, those that serve the most peers.
    fn rules(
        &self,
        direction: Direction,
        named: &BTreeMap<Ports, BTreeSet<&GroupKey>>,
        members: &BTreeMap<&GroupKey, Vec<&Pod>>,
    ) -> BTreeSet<Permit> {
        let usual = self.environment.usual.rules_for(direction, None).into_iter();
        let by_address = usual.filter(|it| it.remote_group_id.is_none() && it.remote_address_group_id.is_none());
        let open = by_address.filter(|it| it.protocol.is_none());
        let open = BTreeSet::from_iter(open.map(|it| it.remote_ip_prefix.unwrap_or(it.ethertype.everything())));
        let neighbours = self.neighbours();
        let mut covers = BTreeMap::new();
        let mut rules = Vec::new();
        for (ports, keys) in named {
            let prefixes = covers.entry(keys).or_insert_with(|| {
                let pods = keys.iter().filter_map(|key| members.get(key)).flatten();
                let addresses = BTreeSet::from_iter(pods.flat_map(|pod| pod.status.addresses.iter().copied()));
                let (v4, v6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(IpAddr::is_ipv4);
                [neighbours.cover(&v4), neighbours.cover(&v6)].concat()
            });
            for (prefix, served) in prefixes {
                let permit = |prefix| Permit { direction, remote: Remote::Prefix(prefix), ports: *ports };
                rules.extend(intersect(&[*prefix].into(), &open).into_iter().map(|it| (Reverse(*served), permit(it))));
            }
        }
        rules.sort();
        rules.into_iter().take(MOST_RULES).map(|(_, permit)| permit).collect()
    }

    fn neighbours(&self) -> Neighbours<'a> {
        let of_pods = self.snapshot.pods.iter().filter(|pod| !pod.is_finished());
        let of_nodes = self.environment.nodes.values().flatten().chain(&self.environment.forwarders).map(IpNet::addr);
        let all = BTreeSet::from_iter(of_pods.flat_map(|pod| pod.status.addresses.iter().copied()).chain(of_nodes));
        Neighbours { addresses: Vec::from_iter(all), cluster_ips: &self.environment.cluster_ips }
    }
}

/// All that we know to have an address.
struct Neighbours<'a> {
    /// In order.
    addresses: Vec<IpAddr>,
    cluster_ips: &'a [IpNet],
}

impl Neighbours<'_> {
    /// Few prefixes that hold `peers` and no other neighbour, each with the number of peers in it. The peers are of one
    /// family, and in order.
    fn cover(&self, peers: &[IpAddr]) -> Vec<(IpNet, usize)> {
        let (Some(first), Some(last)) = (peers.first(), peers.last()) else { return Vec::new() };
        let mut around = std::iter::successors(Some(IpNet::from(*first)), IpNet::supernet);
        let Some(prefix) = around.find(|prefix| prefix.contains(last)) else { return Vec::new() };
        match prefix.subnets(prefix.prefix_len() + 1).into_iter().flatten().next() {
            Some(lower_half) if !self.holds_only(prefix, peers.len()) => {
                let (lower, upper) = peers.split_at(peers.partition_point(|peer| lower_half.contains(peer)));
                [self.cover(lower), self.cover(upper)].concat()
            }
            _ => vec![(prefix, peers.len())],
        }
    }

    /// A wider prefix than these would be likely to reach beyond the pods' subnet.
    fn holds_only(&self, prefix: IpNet, count: usize) -> bool {
        let shortest = if Family::of(prefix.addr()) == Family::IPv4 { 22 } else { 64 };
        let before = self.addresses.partition_point(|address| *address < prefix.network());
        prefix.prefix_len() >= shortest
            && self.addresses.partition_point(|address| *address <= prefix.broadcast()) - before <= count
            && !self.cluster_ips.iter().any(|range| overlap(*range, prefix))
    }
}
