//! The controller's side: the nodes' Neutron ports and their security group.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::model::kuryr_balancer::Relay;
use crate::model::kuryr_node::{Uplink, UplinkSubnet};
use crate::model::neutron::{GroupRule, Port, Rule};
use crate::model::pod_network::{Binding, PodNetwork, PodSubnet};

fn rule(direction: &str, family_of: IpAddr) -> Rule {
    Rule {
        direction: direction.into(),
        ethertype: if family_of.is_ipv4() { "IPv4" } else { "IPv6" }.into(),
        protocol: None,
        port_range_min: None,
        port_range_max: None,
        remote_ip_prefix: None,
        remote_group_id: None,
    }
}

/// A node may be a hypervisor, so only ping and what Services publish get in. kube-proxy must get every call to a
/// cluster IP, and a rule cannot name a destination: there the node's own firewall keeps the rest out.
pub fn rules<'a>(
    network: &PodNetwork,
    relays: impl Iterator<Item = &'a Relay>,
    has_kube_proxy: bool,
) -> BTreeSet<Rule> {
    let mut rules = BTreeSet::from([IpAddr::from([0; 4]), IpAddr::from([0; 16])].map(|any| rule("egress", any)));
    for cidr in network.subnets.iter().map(|subnet| subnet.cidr) {
        let (ingress, ping) = (rule("ingress", cidr.addr()), if cidr.addr().is_ipv4() { "icmp" } else { "ipv6-icmp" });
        rules.insert(Rule { protocol: Some(ping.into()), ..ingress.clone() });
        rules.extend(has_kube_proxy.then(|| Rule { remote_ip_prefix: Some(cidr.to_string()), ..ingress }));
    }
    rules.extend(relays.map(|Relay { protocol, member, .. }| {
        let (protocol, port) = (Some(protocol.lower_case()), Some(member.port()));
        Rule { protocol, port_range_min: port, port_range_max: port, ..rule("ingress", member.ip()) }
    }));
    rules
}

/// For kube-proxy the port answers as the cluster IPs. Where OVN has a balancer for one as well, that has put a pod's
/// address in its place before the packet gets to the node.
pub fn address_pairs(network: &PodNetwork, service_ranges: &[IpNet], has_kube_proxy: bool) -> BTreeSet<String> {
    let ranges = service_ranges.iter().chain(network.subnets.iter().map(|subnet| &subnet.cidr));
    ranges.filter(|_| has_kube_proxy).map(ToString::to_string).collect()
}

/// `None` if the port lacks an address, as it does after `pod_subnet` has changed.
pub fn subnets(network: &PodNetwork, port: &Port) -> Option<Vec<UplinkSubnet>> {
    let subnet = |subnet: &PodSubnet| {
        let addresses = port.fixed_ips.iter().filter(|ip| ip.subnet_id == subnet.id).map(|ip| ip.ip_address);
        let mut addresses = addresses.collect::<BTreeSet<_>>().into_iter();
        let (address, forwarding_address) = addresses.next().zip(addresses.next())?;
        Some(UplinkSubnet { cidr: subnet.cidr, gateway: subnet.gateway, address, forwarding_address })
    };
    network.subnets.iter().map(subnet).collect()
}

pub fn uplink(
    network: &PodNetwork,
    port: &Port,
    binding: Binding,
    service_ranges: &[IpNet],
    kube_proxy: bool,
) -> Option<Uplink> {
    Some(Uplink {
        port: port.id.clone(),
        mac: binding.mac,
        bridge: binding.bridge,
        mtu: network.mtu,
        subnets: subnets(network, port)?,
        service_ranges: service_ranges.to_vec(),
        kube_proxy,
    })
}

/// A pod subnet from which the pods' groups admit nothing. kubelet's probes come from there.
pub fn subnet_shut_out(network: &PodNetwork, pod_rules: &[GroupRule]) -> Option<IpNet> {
    let admits = |cidr: &IpNet, Rule { direction, ethertype, remote_ip_prefix, remote_group_id, .. }: &Rule| {
        let covers = |prefix: &String| prefix.parse::<IpNet>().is_ok_and(|prefix| prefix.contains(cidr));
        let ingress = rule("ingress", cidr.addr());
        (direction, ethertype) == (&ingress.direction, &ingress.ethertype)
            && remote_group_id.is_none()
            && remote_ip_prefix.as_ref().is_none_or(covers)
    };
    network.subnets.iter().map(|subnet| subnet.cidr).find(|cidr| !pod_rules.iter().any(|it| admits(cidr, &it.rule)))
}
