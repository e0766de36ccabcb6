//! Validates the subnets and addresses that a pod has asked for.

use std::net::IpAddr;

use ipnet::IpNet;

use super::OptionError;
use super::request::{ADDRESS, SUBNET};
use crate::api::findings::listed;
use crate::api::neutron::Subnet;
use crate::api::pod_network::{PodNetwork, PodSubnet};

/// Fails unless two subnets are an IPv4 and an IPv6 subnet of one network. Also sorts IPv4 first, which is the order
/// that every other pod has.
pub fn check_subnet_pair(subnets: &mut [Subnet]) -> Result<(), OptionError> {
    subnets.sort_by_key(|subnet| subnet.cidr);
    match subnets {
        [one, other]
            if one.network_id != other.network_id || other.cidr.addr().is_ipv4() || one.cidr.addr().is_ipv6() =>
        {
            Err(OptionError::invalid(
                SUBNET,
                "one port cannot have both. Name an IPv4 and an IPv6 subnet of one network",
            ))
        }
        _ => Ok(()),
    }
}

/// Fails if a subnet overlaps one of the `taken` ranges. Services and policies identify a pod by its address, so
/// nothing else that they can reach may have the same one.
pub fn check_no_overlap(network: &PodNetwork, taken: &[IpNet]) -> Result<(), String> {
    for PodSubnet { cidr, .. } in &network.subnets {
        if let Some(range) = taken.iter().find(|range| range.contains(cidr) || cidr.contains(*range)) {
            return Err(format!(
                "its subnet {cidr} overlaps {range}, which pods, Services or their router have. Choose another"
            ));
        }
    }
    Ok(())
}

pub fn is_routed(subnets: &[PodSubnet], on_the_router: &[Subnet]) -> bool {
    subnets.iter().any(|subnet| on_the_router.iter().any(|it| it.identity.id == subnet.id))
}

pub fn subnet_containing(network: &PodNetwork, address: IpAddr) -> Result<&PodSubnet, OptionError> {
    let why = match network.subnets.iter().find(|subnet| subnet.cidr.contains(&address)) {
        Some(subnet) if subnet.gateway != Some(address) => return Ok(subnet),
        Some(_) => format!("{address} is the subnet's gateway. Choose another"),
        None => {
            let cidrs = listed(network.subnets.iter().map(|subnet| subnet.cidr));
            format!("{address} lies outside {cidrs}. Choose another, or name its subnet in {SUBNET}")
        }
    };
    Err(OptionError::invalid(ADDRESS, why))
}

/// Returns why no pod may ask for this address, if it is reserved. Neutron may consider such an address free, because
/// it can be in use without a port.
pub fn why_reserved(address: IpAddr, network: &PodNetwork, services: &[IpNet], nodes: &[IpAddr]) -> Option<String> {
    let subnets = || network.subnets.iter();
    let whose = match () {
        () if services.iter().any(|range| range.contains(&address)) => "is on the Services' subnet",
        () if nodes.contains(&address) => "is a node's",
        () if subnets().any(|subnet| subnet.dns.contains(&address)) => "is that of the subnet's name server",
        () if subnets().flat_map(|subnet| &subnet.routes).any(|route| route.gateway == Some(address)) => {
            "is the next hop of one of the subnet's routes"
        }
        () => return None,
    };
    Some(format!("{address} {whose}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::kuryr_port::KuryrPort;
    use crate::api::vif::Route;
    use crate::features::node_network::plan::port::routed_ranges;
    use crate::features::pods::plan::options::ResolvedOptions;
    use crate::testing::{from, network, pod};

    fn ranges(texts: &[&str]) -> Vec<IpNet> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn two_subnets_are_one_of_each_family_on_one_network() {
        let pair = |cidrs: [&str; 2], other_network| {
            let subnet = |cidr, network| from::<Subnet>(json!({"id": "s", "network_id": network, "cidr": cidr}));
            let mut subnets = [subnet(cidrs[0], "net"), subnet(cidrs[1], other_network)];
            check_subnet_pair(&mut subnets).map(|()| subnets[0].cidr.to_string()).ok()
        };
        assert_eq!(pair(["fd00::/64", "10.0.0.0/24"], "net").unwrap(), "10.0.0.0/24");
        assert_eq!(pair(["fd00::/64", "10.0.0.0/24"], "other"), None);
        assert_eq!(pair(["10.1.0.0/24", "10.0.0.0/24"], "net"), None);
        assert_eq!(pair(["fd01::/64", "fd00::/64"], "net"), None);
    }

    #[test]
    fn a_subnet_must_not_overlap_a_range_of_other_pods() {
        let fits = |range| check_no_overlap(&network(), &ranges(&[range])).is_ok();
        assert_eq!(["10.0.0.0/8", "10.244.0.0/28", "10.1.0.0/16"].map(fits), [false, false, true]);
    }

    #[test]
    fn an_address_lies_in_a_subnet_and_is_not_its_gateway() {
        let network = network();
        assert_eq!(subnet_containing(&network, [10, 244, 0, 9].into()), Ok(&network.subnets[0]));
        assert!(subnet_containing(&network, network.subnets[0].gateway.unwrap()).is_err());
        assert!(subnet_containing(&network, [10, 1, 0, 9].into()).unwrap_err().to_string().contains("lies outside"));
    }

    #[test]
    fn an_address_that_others_use_without_a_port_is_reserved() {
        let mut network = network();
        let at = |last: u8| IpAddr::from([10, 244, 0, last]);
        let mut subnets = network.subnets.to_vec();
        subnets[0].dns = vec![at(2)];
        subnets[0].routes = vec![Route { destination: "10.9.0.0/16".parse().unwrap(), gateway: Some(at(3)) }];
        network.subnets = subnets.into();
        let is_reserved = |last| why_reserved(at(last), &network, &ranges(&["10.244.0.128/25"]), &[at(4)]).is_some();
        assert_eq!([2, 3, 4, 200, 5].map(is_reserved), [true, true, true, true, false]);
    }

    #[test]
    fn nodes_get_routes_only_to_new_subnets_on_the_router() {
        let kuryr_port = |routed| {
            let mut kuryr_port = KuryrPort::for_pod(&pod("uid"));
            let mut class = network();
            (class.chosen.subnets, class.chosen.routed) = (true, routed);
            kuryr_port.set_pod_options(ResolvedOptions::plain(class).to_status());
            kuryr_port
        };
        assert_eq!(routed_ranges([kuryr_port(false)].iter(), &[]), []);
        let found = routed_ranges([kuryr_port(true), kuryr_port(true)].iter(), &ranges(&["::/0"]));
        assert_eq!(found, [network().subnets[0].cidr]);
    }
}
