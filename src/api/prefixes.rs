//! Set operations on IP prefixes. A security group rule can only allow traffic, so an exception has to be subtracted
//! from a prefix.

use std::collections::BTreeSet;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::neutron::Subnet;

/// Returns the fewest prefixes that cover `whole` except for `holes`.
pub fn subtract(whole: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    let holes: Vec<_> = holes.iter().copied().filter(|hole| overlap(*hole, whole)).collect();
    if holes.is_empty() {
        return vec![whole];
    }
    if holes.iter().any(|hole| hole.contains(&whole)) {
        return Vec::new();
    }
    whole.subnets(whole.prefix_len() + 1).into_iter().flatten().flat_map(|half| subtract(half, &holes)).collect()
}

pub fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other) || other.contains(&one)
}

pub fn intersect(one: &BTreeSet<IpNet>, other: &BTreeSet<IpNet>) -> BTreeSet<IpNet> {
    let within = |inner: &BTreeSet<IpNet>, outer: &BTreeSet<IpNet>| -> Vec<IpNet> {
        let is_covered = |net: &IpNet| std::iter::successors(Some(*net), IpNet::supernet).any(|it| outer.contains(&it));
        inner.iter().copied().filter(is_covered).collect()
    };
    within(one, other).into_iter().chain(within(other, one)).collect()
}

/// Returns the subnet's allocation pools as prefixes.
pub fn allocated(subnet: &Subnet) -> Vec<IpNet> {
    use std::net::IpAddr::{V4, V6};
    let pools = subnet.allocation_pools.iter().filter_map(|pool| match (pool.start, pool.end) {
        (V4(start), V4(end)) => Some(IpSubnets::from(Ipv4Subnets::new(start, end, 0))),
        (V6(start), V6(end)) => Some(IpSubnets::from(Ipv6Subnets::new(start, end, 0))),
        _ => None,
    });
    pools.flatten().collect()
}

/// Returns the ranges in which only a Service can have an address. `published` holds the cluster's ServiceCIDRs. It is
/// empty before Kubernetes 1.33, and the Service subnets are then used instead.
pub fn cluster_ip_ranges(published: &[IpNet], service_subnets: &[Subnet]) -> Vec<IpNet> {
    let used_by_neutron = |subnet: &Subnet| allocated(subnet).into_iter().chain(subnet.gateway_ip.map(IpNet::from));
    let holes: Vec<_> = service_subnets.iter().flat_map(used_by_neutron).collect();
    let guessed = service_subnets.iter().map(|subnet| subnet.cidr).filter(|_| published.is_empty());
    published.iter().copied().chain(guessed).flat_map(|range| subtract(range, &holes)).collect()
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{from, seeded};

    fn small_prefix() -> impl Strategy<Value = IpNet> {
        (any::<u8>(), 23u8..=32).prop_map(|(last, length)| IpNet::new([10, 0, 0, last].into(), length).unwrap().trunc())
    }

    fn covers<'a>(prefixes: impl IntoIterator<Item = &'a IpNet>, address: &IpAddr) -> bool {
        prefixes.into_iter().any(|prefix| prefix.contains(address))
    }

    #[test]
    fn without_a_published_range_cluster_ips_are_what_neutron_leaves() {
        let pools = json!([{"start": "10.96.128.0", "end": "10.96.255.254"}]);
        let subnet = json!({
            "id": "s", "network_id": "n", "cidr": "10.96.0.0/16", "gateway_ip": "10.96.255.255",
            "allocation_pools": pools,
        });
        assert_eq!(json!(cluster_ip_ranges(&[], &[from(subnet)])), json!(["10.96.0.0/17"]));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn differences_and_intersections_hold_just_the_right_addresses(
            whole in small_prefix(), holes in prop::collection::vec(small_prefix(), 0..4)
        ) {
            let rest = subtract(whole, &holes);
            let common = intersect(&[whole].into(), &holes.iter().copied().collect());
            for address in (0..=255).map(|last| IpAddr::from([10, 0, 0, last])) {
                prop_assert_eq!(covers(&rest, &address), whole.contains(&address) && !covers(&holes, &address));
                prop_assert_eq!(covers(&common, &address), whole.contains(&address) && covers(&holes, &address));
            }
            prop_assert_eq!(IpNet::aggregate(&rest), rest);
        }
    }
}
