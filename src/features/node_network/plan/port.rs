//! Plans the nodes' Neutron ports and the security group that they share.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ipnet::IpNet;

use crate::api::Id;
use crate::api::kuryr_load_balancer::Relay;
use crate::api::kuryr_node::{HostPort, NodeInterface, NodeInterfaceKind, NodeInterfaceSubnet};
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::Mark;
use crate::api::neutron::{
    Direction, Family, NODE_DEVICE_OWNER, NewPort, Port, PortRange, RequestedAddress, Rule, SecurityGroupRule, Subnet,
};
use crate::api::plug::Plug;
use crate::api::pod_network::{PodNetwork, PodSubnet};
use crate::api::service::{DEFAULT_NODE_PORTS, Protocol, Service};

/// Returns the rules of the nodes' security group. A node may be a hypervisor, so they admit only ping, the ports of
/// the load balancers' `relays`, their `node_ports`, and the `host_ports` from `pod_ranges`.
///
/// kube-proxy must receive every call to a cluster IP, and an ingress rule cannot name a destination. So with
/// kube-proxy the whole pod subnets are admitted, and the node's own firewall drops the rest.
pub fn rules<'a>(
    network: &PodNetwork,
    relays: impl Iterator<Item = &'a Relay>,
    node_ports: &[PortRange],
    host_ports: impl Iterator<Item = &'a HostPort>,
    pod_ranges: &[IpNet],
    has_kube_proxy: bool,
) -> BTreeSet<Rule> {
    let mut rules = BTreeSet::from(Family::BOTH.map(|family| Rule::any(Direction::Egress, family)));
    for cidr in network.subnets.iter().map(|subnet| subnet.cidr) {
        let ingress = Rule::any(Direction::Ingress, Family::of(cidr.addr()));
        let ping = if cidr.addr().is_ipv4() { "icmp" } else { "ipv6-icmp" };
        rules.insert(Rule { protocol: Some(ping.into()), ..ingress.clone() });
        rules.extend(has_kube_proxy.then_some(Rule { remote_ip_prefix: Some(cidr), ..ingress }));
    }
    let admit = |protocol, to: SocketAddr| {
        PortRange { family: Family::of(to.ip()), protocol, first: to.port(), last: to.port() }.rule()
    };
    rules.extend(node_ports.iter().map(PortRange::rule));
    rules.extend(relays.map(|relay| admit(relay.protocol, relay.member)));
    for rule in BTreeSet::from_iter(host_ports.map(|port| admit(port.protocol, port.via))) {
        let sources = pod_ranges.iter().filter(|range| Family::of(range.addr()) == rule.ethertype);
        rules.extend(sources.map(|range| Rule { remote_ip_prefix: Some(*range), ..rule.clone() }));
    }
    rules
}

/// Returns the NodePorts on which load balancers call the nodes. The usual range is open from the start, so that a new
/// Service waits for no rule. The node's own firewall drops what is not for a Service of type LoadBalancer.
pub fn node_ports<'a>(network: &PodNetwork, services: impl Iterator<Item = &'a Service>) -> Vec<PortRange> {
    let usual = [Protocol::Tcp, Protocol::Udp];
    let mut ranges = BTreeSet::from(usual.map(|it| (it, *DEFAULT_NODE_PORTS.start(), *DEFAULT_NODE_PORTS.end())));
    for port in services.filter(|service| service.is_load_balancer()).flat_map(|service| &service.spec.ports) {
        ranges.extend(port.node_port.map(|number| match DEFAULT_NODE_PORTS.contains(&number) {
            true => (port.protocol, *DEFAULT_NODE_PORTS.start(), *DEFAULT_NODE_PORTS.end()),
            false => (port.protocol, number, number),
        }));
    }
    let families = network.subnets.iter().map(|subnet| Family::of(subnet.cidr.addr()));
    families
        .flat_map(|family| {
            ranges.iter().map(move |&(protocol, first, last)| PortRange { family, protocol, first, last })
        })
        .collect()
}

/// Returns the range of all addresses, for each IP family that pods have.
pub fn everybody(network: &PodNetwork) -> Vec<IpNet> {
    network.subnets.iter().map(|subnet| Family::of(subnet.cidr.addr()).all_addresses()).collect()
}

/// Returns the node's two addresses in each pod subnet. It returns `None` if the port lacks one, as it does after
/// `pod_subnet` has changed.
pub fn subnets(network: &PodNetwork, port: &Port) -> Option<Vec<NodeInterfaceSubnet>> {
    let subnet = |subnet: &PodSubnet| {
        let addresses = port.fixed_ips.iter().filter(|ip| ip.subnet_id == subnet.id).map(|ip| ip.ip_address);
        let mut addresses = addresses.collect::<BTreeSet<_>>().into_iter();
        let (address, forwarding_address) = addresses.next().zip(addresses.next())?;
        Some(NodeInterfaceSubnet { cidr: subnet.cidr, gateway: subnet.gateway, address, forwarding_address })
    };
    network.subnets.iter().map(subnet).collect()
}

pub fn node_interface(
    network: &PodNetwork,
    port: &Port,
    plug: &Plug,
    service_ranges: &[IpNet],
    namespace_ranges: &[IpNet],
    kube_proxy: bool,
) -> Option<NodeInterface> {
    Some(NodeInterface {
        port: port.id.clone(),
        // Neutron binds every port of a DPDK node as vhost-user. It finds the interface by the port's id alone, so a
        // veth works there too.
        kind: if matches!(plug, Plug::Hybrid(_)) { NodeInterfaceKind::Hybrid } else { NodeInterfaceKind::Veth },
        mac: port.mac_address,
        bridge: plug.switch_port(&port.id)?.bridge,
        mtu: network.mtu,
        subnets: subnets(network, port)?,
        service_ranges: service_ranges.to_vec(),
        namespace_ranges: namespace_ranges.to_vec(),
        chosen_ranges: Vec::new(),
        kube_proxy,
        any_source: false,
        client_ranges: Vec::new(),
        node_ports: Vec::new(),
    })
}

/// Returns the port that reserves a nested node's forwarding addresses. It is never bound, and only keeps Neutron from
/// giving those addresses to another port.
pub fn forwarding_port(parent: &Port, subnets: &[Subnet], mark: &Mark, project: Option<&Id>, group: &Id) -> NewPort {
    let any_address = |subnet: &Subnet| RequestedAddress { subnet_id: subnet.identity.id.clone(), ip_address: None };
    NewPort {
        project_id: project.cloned(),
        network_id: parent.network_id.clone(),
        fixed_ips: subnets.iter().map(any_address).collect(),
        mac_address: None,
        security_groups: Vec::from_iter(parent.has_port_security().then(|| group.clone())),
        name: mark.owner.id().into(),
        description: mark.description(Some(&parent.id)),
        device_owner: NODE_DEVICE_OWNER,
        device_id: mark.owner.to_string(),
        host: String::new(),
        tags: Vec::new(),
        qos_policy_id: None,
        dns_name: String::new(),
    }
}

/// A nested node sends its own traffic from the addresses of its VM's port `parent`, and forwards from those of `own`.
/// Returns `None` if either port has no address in one of the subnets.
pub fn nested_node_interface(parent: &Port, own: &Port, subnets: &[Subnet]) -> Option<NodeInterface> {
    let subnet = |subnet: &Subnet| {
        let on_it =
            |port: &Port| port.fixed_ips.iter().find(|ip| ip.subnet_id == subnet.identity.id).map(|ip| ip.ip_address);
        let (address, forwarding_address) = on_it(parent).zip(on_it(own))?;
        Some(NodeInterfaceSubnet { cidr: subnet.cidr, gateway: subnet.gateway_ip, address, forwarding_address })
    };
    Some(NodeInterface {
        port: own.id.clone(),
        kind: NodeInterfaceKind::Parent,
        mac: parent.mac_address,
        bridge: String::new(),
        mtu: None,
        subnets: subnets.iter().map(subnet).collect::<Option<_>>()?,
        service_ranges: Vec::new(),
        namespace_ranges: Vec::new(),
        chosen_ranges: Vec::new(),
        kube_proxy: false,
        any_source: false,
        client_ranges: Vec::new(),
        node_ports: Vec::new(),
    })
}

/// Returns the first of `ranges` that no ingress rule of the pods' security groups admits.
pub fn range_not_admitted(ranges: &[IpNet], pod_rules: &[SecurityGroupRule]) -> Option<IpNet> {
    let admits = |range: &IpNet, rule: &Rule| {
        (rule.direction, rule.ethertype) == (Direction::Ingress, Family::of(range.addr()))
            && rule.remote_group_id.is_none()
            && rule.remote_ip_prefix.is_none_or(|prefix| prefix.contains(range))
    };
    ranges.iter().copied().find(|range| !pod_rules.iter().any(|it| admits(range, &it.rule)))
}

/// Returns the routed subnets that pods have chosen, except those within `known`. The nodes reach them through the
/// router.
pub fn routed_ranges<'a>(kuryr_ports: impl Iterator<Item = &'a KuryrPort>, known: &[IpNet]) -> Vec<IpNet> {
    let routed = kuryr_ports.map(KuryrPort::pod_options).filter(|pod_options| pod_options.class.routed);
    let cidrs = routed.flat_map(|pod_options| &pod_options.subnets).map(|subnet| subnet.cidr);
    let new = cidrs.filter(|cidr| !known.iter().any(|range| range.contains(cidr)));
    Vec::from_iter(std::collections::BTreeSet::from_iter(new))
}
