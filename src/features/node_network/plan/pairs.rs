//! Plans the allowed address pairs of a node's port, within what the cloud accepts.
//!
//! Some releases of Neutron refuse a prefix that contains an address of OVN's metadata port. Such a prefix is split
//! into the parts around that address. A port may have few pairs, so the parts that matter most come first.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};

use crate::api::prefixes::{overlap, subtract};

/// Neutron picks among a subnet's lowest free addresses, so most pods are within the first 2^11.
const BUSY_BITS: u8 = 11;
const GLOBAL_UNICAST: IpNet = IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 0), 3));
const LOWER_HALF: IpNet = IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 1));
const UNIQUE_LOCAL: IpNet = IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(0xfc00, 0, 0, 0, 0, 0, 0, 0), 7));

/// Returns the prefixes that stand for all clients of one family. Neutron 29 refuses `::/0`, because that contains the
/// multicast range, although it accepts `0.0.0.0/0`.
pub fn as_sources(everybody: IpNet) -> Vec<IpNet> {
    if everybody.addr().is_ipv4() { vec![everybody] } else { vec![LOWER_HALF, UNIQUE_LOCAL] }
}

/// The ranges from which a node's port should be able to send.
#[derive(Default)]
pub struct Sources {
    /// kube-proxy's replies come from cluster IPs.
    pub services: Vec<IpNet>,
    /// If OVN also has a load balancer for a cluster IP, it replaces that address with a pod's before the packet
    /// reaches kube-proxy, whose reply then comes from the pod's address.
    pub pods: Vec<IpNet>,
    /// The node passes on packets that keep their client's address.
    pub clients: Vec<IpNet>,
}

/// What Neutron's refusals have shown.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    /// No pair may contain one of these addresses.
    pub metadata: Vec<IpAddr>,
    pub max_pairs: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub struct Pairs {
    pub allowed: BTreeSet<IpNet>,
    /// The clients whose addresses the node may keep.
    pub shown_clients: Vec<IpNet>,
    /// The ranges for which the port has no room.
    pub hidden_clients: Vec<IpNet>,
    pub lost_pods: Vec<IpNet>,
    /// How many pairs the port would need to lose nothing.
    pub needed: usize,
}

pub fn plan(sources: &Sources, limits: &Limits) -> Pairs {
    let holes = Vec::from_iter(limits.metadata.iter().copied().map(IpNet::from));
    let pods = parts_in_order(&sources.pods, &holes, |whole, part| {
        let busy = IpNet::new(whole.network(), whole.max_prefix_len() - BUSY_BITS).unwrap_or(whole);
        // Going by the number of addresses lets the two families take turns.
        let host_bits = part.max_prefix_len() - part.prefix_len();
        if overlap(busy, part) { (false, u8::MAX - host_bits) } else { (true, host_bits) }
    });
    let mut clients = parts_in_order(&sources.clients, &holes, |_, part| (false, part.prefix_len()));
    // Few clients have an IPv6 address that is not global, so those ranges come last.
    clients.sort_by_key(|part| part.addr().is_ipv6() && !overlap(*part, GLOBAL_UNICAST));

    let mut allowed = BTreeSet::from_iter(sources.services.iter().copied());
    let needed = BTreeSet::from_iter(allowed.iter().chain(&pods).chain(&clients)).len();
    for part in pods.iter().chain(&clients) {
        if limits.max_pairs.is_none_or(|max| allowed.len() < max) {
            allowed.insert(*part);
        }
    }
    let (shown_clients, hidden): (Vec<_>, Vec<_>) = clients.into_iter().partition(|part| allowed.contains(part));
    let lost = Vec::from_iter(pods.into_iter().filter(|part| !allowed.contains(part)));
    // With the holes, the parts that are left out merge into a few prefixes.
    let merged = |parts: Vec<IpNet>| {
        let mut all = IpNet::aggregate(&[&parts[..], &holes].concat());
        all.retain(|range| !holes.contains(range));
        all
    };
    Pairs { hidden_clients: merged(hidden), lost_pods: merged(lost), shown_clients, allowed, needed }
}

/// Returns the `ranges` without the `holes`. Those that stay whole come first, and then the parts with the lowest rank.
fn parts_in_order(ranges: &[IpNet], holes: &[IpNet], rank: impl Fn(IpNet, IpNet) -> (bool, u8)) -> Vec<IpNet> {
    let mut parts = Vec::new();
    for &whole in ranges {
        let ranked = |part: IpNet| ((part != whole).then(|| rank(whole, part)), part);
        parts.extend(subtract(whole, holes).into_iter().map(ranked));
    }
    parts.sort_by_key(|(rank, _)| *rank);
    parts.into_iter().map(|(_, part)| part).collect()
}

/// Reads the limit from Neutron's "The number of allowed address pair exceeds the maximum 10".
pub fn max_pairs_in(message: &str) -> Option<usize> {
    message.split(|it: char| !it.is_ascii_digit()).find_map(|number| number.parse().ok())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    fn both_families(max_pairs: Option<usize>) -> Limits {
        Limits { metadata: from(json!(["10.244.0.2", "fd00::2"])), max_pairs }
    }

    fn for_kube_proxy() -> Sources {
        let (services, pods) = from(json!([["10.96.0.0/17", "fd01::/112"], ["10.244.0.0/16", "fd00::/64"]]));
        Sources { services, pods, clients: Vec::new() }
    }

    fn for_clients() -> Sources {
        Sources { clients: from(json!(["0.0.0.0/0", "::/0"])), ..Sources::default() }
    }

    #[test]
    fn a_cloud_without_limits_gets_the_whole_ranges() {
        assert!(plan(&Sources::default(), &Limits::default()).allowed.is_empty());
        assert_eq!(json!(plan(&for_clients(), &Limits::default()).allowed), json!(["0.0.0.0/0", "::/0"]));
        assert_eq!(plan(&for_kube_proxy(), &Limits::default()).allowed.len(), 4);
    }

    #[test]
    fn with_enough_pairs_only_the_metadata_port_is_left_out() {
        let pairs = plan(&Sources { clients: for_clients().clients, ..for_kube_proxy() }, &both_families(None));
        assert_eq!((pairs.allowed.len(), pairs.needed), (2 + 32 + 128, 2 + 32 + 128));
        assert!(pairs.lost_pods.is_empty() && pairs.hidden_clients.is_empty());
    }

    #[test]
    fn both_families_keep_the_part_of_their_subnet_where_most_pods_are() {
        let pairs = plan(&for_kube_proxy(), &both_families(Some(10)));
        assert_eq!(pairs.allowed.len(), 10);
        for address in ["10.96.0.1", "10.244.0.128", "10.244.7.255", "fd00::80", "fd00::7ff"] {
            assert!(pairs.allowed.iter().any(|it| it.contains(&address.parse::<IpAddr>().unwrap())), "{address}");
        }
    }

    #[test]
    fn ten_pairs_show_all_clients_on_the_internet() {
        let pairs = plan(&for_clients(), &both_families(Some(10)));
        assert_eq!(json!(pairs.hidden_clients), json!(["10.128.0.0/9", "8000::/1"]));
    }

    #[test]
    fn the_limit_is_read_from_neutrons_message() {
        assert_eq!(max_pairs_in("The number of allowed address pair exceeds the maximum 25"), Some(25));
        assert_eq!(max_pairs_in("no reason given"), None);
    }
}
