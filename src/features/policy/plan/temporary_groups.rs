//! Plans the temporary security groups that keep allowed traffic flowing when a policy isolates a running pod. They are
//! needed until the policy's peers have joined their peer groups, which takes one call to Neutron for each peer.
//!
//! A temporary group allows those peers by address. Only a pod that is not isolated yet joins it, and it allows nothing
//! that `pod_security_groups` do not, so it never makes a pod more open than it was. Its name in Neutron begins with
//! `bridge/`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::groups::{GroupKey, GroupPlan, PlannedRule, Remote};
use super::index::Index;
use super::rules::PeerGroup;
use super::{Environment, Snapshot};
use crate::api::Id;
use crate::api::network_policy::Ports;
use crate::api::neutron::{Direction, Family};
use crate::api::pod::Pod;
use crate::api::prefixes::{intersect, overlap};

/// This many peers need no temporary group, because they can join while the policy's own rules are being created.
const FEW_PEERS: usize = 2;
/// The limit is low because the pod is not isolated until these rules have been created.
const MAX_TEMPORARY_RULES: usize = 20;

pub struct TemporaryGroup {
    pub key: GroupKey,
    pub plan: GroupPlan,
    /// The peer groups to create later, so that updating the peers' ports does not keep Neutron busy while a selected
    /// pod is still waiting to be isolated.
    pub postponed: Vec<GroupKey>,
}

pub struct TemporaryGroupPlanner<'a, 'i> {
    pub snapshot: &'a Snapshot,
    pub index: &'i Index<'a>,
    pub environment: &'a Environment,
}

/// Whether a port in these groups has the rules of `pod_security_groups` in that direction.
pub fn is_open(direction: Direction, groups: &[Id], configured: &[Id], is_in: impl Fn(&GroupKey) -> bool) -> bool {
    is_in(&GroupKey::open(direction, None)) || configured.iter().all(|id| groups.contains(id))
}

impl<'a> TemporaryGroupPlanner<'a, '_> {
    /// Returns `None` for a pod that has no port, and `Some(None)` while the port's groups are being changed.
    fn groups_of(&self, pod: &Pod) -> Option<Option<&'a [Id]>> {
        Some(self.index.kuryr_port_of(pod)?.status.security_groups.as_deref())
    }

    fn is_in(&self, groups: &[Id], key: &GroupKey) -> bool {
        groups.iter().any(|id| self.snapshot.existing_groups.get(id) == Some(key))
    }

    /// Returns the temporary group for one direction of a policy's own group, if the `selected` pods need one now.
    pub fn of(
        &self,
        (own_key, own): (&GroupKey, &GroupPlan),
        direction: Direction,
        selected: &[&Pod],
        peers: &BTreeMap<GroupKey, PeerGroup>,
    ) -> Option<TemporaryGroup> {
        let mut peers_by_ports = BTreeMap::<Ports, BTreeSet<&GroupKey>>::new();
        for rule in own.rules.iter().filter(|rule| rule.direction == direction) {
            if let Remote::Group(peer, _) = &rule.remote {
                peers_by_ports.entry(rule.ports).or_default().insert(peer);
            }
        }
        if peers_by_ports.is_empty() {
            return None;
        }
        let key = own_key.temporary(direction);
        let ports = || selected.iter().filter_map(|pod| self.groups_of(pod));
        let configured = &self.environment.original_groups.configured;
        let has_open_pod = ports().flatten().any(|it| is_open(direction, it, configured, |key| self.is_in(it, key)));
        let is_in_use = ports().flatten().any(|groups| self.is_in(groups, &key))
            || (ports().any(|groups| groups.is_none()) && self.snapshot.existing_groups.values().any(|it| *it == key));
        if !has_open_pod && !is_in_use {
            return None;
        }

        let mut members = BTreeMap::new();
        let mut lagging = BTreeSet::new();
        for key in BTreeSet::from_iter(peers_by_ports.values().flatten().copied()) {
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
        let rules = self.rules(direction, &peers_by_ports, &members);
        let plan = GroupPlan { rules, ..GroupPlan::named(format!("bridge/{}", own.name), own.namespace.as_deref()) };
        let postponed = members.into_keys().filter(|_| has_open_pod && lagging.len() > FEW_PEERS).cloned().collect();
        (!plan.rules.is_empty()).then_some(TemporaryGroup { key, plan, postponed })
    }

    /// Returns rules that allow the peers by address. If there are too many, it keeps those that cover the most peers.
    fn rules(
        &self,
        direction: Direction,
        peers_by_ports: &BTreeMap<Ports, BTreeSet<&GroupKey>>,
        members: &BTreeMap<&GroupKey, Vec<&Pod>>,
    ) -> BTreeSet<PlannedRule> {
        let original = self.environment.original_groups.rules_for(direction, None).into_iter();
        let by_address = original.filter(|it| it.remote_group_id.is_none() && it.remote_address_group_id.is_none());
        let open = by_address.filter(|it| it.protocol.is_none());
        let open = BTreeSet::from_iter(open.map(|it| it.remote_ip_prefix.unwrap_or(it.ethertype.all_addresses())));
        let known = self.known_addresses();
        let mut covers = BTreeMap::new();
        let mut rules = Vec::new();
        for (ports, keys) in peers_by_ports {
            let prefixes = covers.entry(keys).or_insert_with(|| {
                let pods = keys.iter().filter_map(|key| members.get(key)).flatten();
                let addresses = BTreeSet::from_iter(pods.flat_map(|pod| pod.status.addresses.iter().copied()));
                let (v4, v6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(IpAddr::is_ipv4);
                [known.cover(&v4), known.cover(&v6)].concat()
            });
            for (prefix, served) in prefixes {
                let rule = |prefix| PlannedRule { direction, remote: Remote::Prefix(prefix), ports: *ports };
                rules.extend(intersect(&[*prefix].into(), &open).into_iter().map(|it| (Reverse(*served), rule(it))));
            }
        }
        rules.sort();
        rules.into_iter().take(MAX_TEMPORARY_RULES).map(|(_, rule)| rule).collect()
    }

    fn known_addresses(&self) -> KnownAddresses<'a> {
        let of_pods = self.snapshot.pods.iter().filter(|pod| !pod.is_finished());
        let of_nodes =
            self.environment.nodes.values().flatten().chain(&self.environment.forwarding_addresses).map(IpNet::addr);
        let all = BTreeSet::from_iter(of_pods.flat_map(|pod| pod.status.addresses.iter().copied()).chain(of_nodes));
        KnownAddresses { addresses: Vec::from_iter(all), cluster_ips: &self.environment.cluster_ips }
    }
}

/// All addresses that are known to belong to a pod, a node or a Service.
struct KnownAddresses<'a> {
    /// The addresses of pods and nodes, sorted.
    addresses: Vec<IpAddr>,
    cluster_ips: &'a [IpNet],
}

impl KnownAddresses<'_> {
    /// Returns a short list of prefixes that contain `peers` and no other known address, each with the number of peers
    /// in it. `peers` must be sorted, and of one address family.
    fn cover(&self, peers: &[IpAddr]) -> Vec<(IpNet, usize)> {
        let (Some(first), Some(last)) = (peers.first(), peers.last()) else { return Vec::new() };
        let mut around = std::iter::successors(Some(IpNet::from(*first)), IpNet::supernet);
        let Some(prefix) = around.find(|prefix| prefix.contains(last)) else { return Vec::new() };
        match prefix.subnets(prefix.prefix_len() + 1).into_iter().flatten().next() {
            Some(lower_half) if !self.contains_only(prefix, peers.len()) => {
                let (lower, upper) = peers.split_at(peers.partition_point(|peer| lower_half.contains(peer)));
                [self.cover(lower), self.cover(upper)].concat()
            }
            _ => vec![(prefix, peers.len())],
        }
    }

    /// Whether the prefix contains at most `count` known addresses and no cluster IP. A prefix wider than /22, or /64
    /// for IPv6, is rejected because it would probably reach beyond the pod subnet.
    fn contains_only(&self, prefix: IpNet, count: usize) -> bool {
        let shortest = if Family::of(prefix.addr()) == Family::IPv4 { 22 } else { 64 };
        let before = self.addresses.partition_point(|address| *address < prefix.network());
        prefix.prefix_len() >= shortest
            && self.addresses.partition_point(|address| *address <= prefix.broadcast()) - before <= count
            && !self.cluster_ips.iter().any(|range| overlap(*range, prefix))
    }
}
