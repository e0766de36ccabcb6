//! Which endpoints become the members of one Service port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::hosts::Hosts;
use super::wanted::{Inputs, MEMBER_SKIPPED, WantedMember};
use crate::model::kuryr_balancer::Relay;
use crate::model::octavia::Vip;
use crate::model::pod::Pod;
use crate::model::service::{Endpoint, EndpointSlice, Service, ServicePort};
use crate::plan::notices::Notices;

pub const NODE_ENDPOINT_CURE: &str =
    "Serve it from a pod of this namespace with hostNetwork, or move the Service to kube-system";

/// The node on whose own network the pod runs.
pub fn host_network_node(pod: &Pod) -> Option<&str> {
    (pod.spec.host_network && !pod.is_finished()).then_some(&pod.spec.node_name)
}

/// Why the address cannot be an endpoint, if it is that of a node which the Service may not reach. `own_nodes` are
/// those on whose network its namespace runs a pod. An endpoint's `targetRef` proves nothing: a tenant can write it.
pub fn refused_node(address: IpAddr, service: &Service, hosts: &Hosts, own_nodes: &BTreeSet<&str>) -> Option<String> {
    let node = hosts.owner_of(address)?;
    let may_reach = service.is_the_api() || service.namespace() == "kube-system" || own_nodes.contains(node);
    (!may_reach).then(|| format!("Endpoint {address} gets no traffic: it is an address of node {node}"))
}

/// As kube-proxy chooses: the ready ones, and if there are none, those that still serve while they terminate.
pub fn serving<'a>(
    slices: impl Iterator<Item = &'a EndpointSlice>,
    port: &ServicePort,
    family_of: IpAddr,
) -> BTreeMap<SocketAddr, &'a Endpoint> {
    let mut all = Vec::new();
    for slice in slices {
        let Some(number) = slice.number_of(port) else { continue };
        let endpoints = slice.endpoints.iter().filter(|it| it.address.is_ipv4() == family_of.is_ipv4());
        all.extend(endpoints.map(|endpoint| (SocketAddr::from((endpoint.address, number)), endpoint)));
    }
    let any_is_ready = all.iter().any(|(_, endpoint)| endpoint.is_ready);
    all.into_iter()
        .filter(|(_, endpoint)| if any_is_ready { endpoint.is_ready } else { endpoint.is_draining })
        .collect()
}

pub(super) fn members(
    inputs: &Inputs<'_>,
    port: &ServicePort,
    vip: &Vip,
    relays: &mut Vec<Relay>,
    notices: &mut Notices,
) -> BTreeMap<SocketAddr, WantedMember> {
    let (key, mut chosen, mut api_servers) = (inputs.service.key(), Vec::new(), Vec::new());
    let mut relay = |node: &str, address: IpAddr, to: SocketAddr| {
        let member = SocketAddr::from((address, to.port()));
        relays.push(Relay { node: node.into(), protocol: port.protocol, port: port.port, member, to });
        member
    };
    let pod_subnet = |address: IpAddr| inputs.pod_subnets.iter().find(|subnet| subnet.cidr.contains(&address));
    for (target, endpoint) in serving(inputs.slices.iter().copied(), port, vip.ip_address) {
        if let Some(cause) = refused_node(target.ip(), inputs.service, inputs.hosts, inputs.own_nodes) {
            notices.add(MEMBER_SKIPPED, format!("{cause}. {NODE_ENDPOINT_CURE}."));
            continue;
        }
        let name = endpoint.pod.as_deref().unwrap_or(&key.name);
        match inputs.hosts.with_address(target.ip()) {
            _ if pod_subnet(target.ip()).is_some() => chosen.push((target, name)),
            Some((node, subnet)) => chosen.push((relay(node, subnet.address, target), name)),
            None if inputs.service.is_the_api() && inputs.settings.connect_nodes => api_servers.push(target),
            None => chosen.push((target, name)),
        }
    }
    let addresses: Vec<_> = api_servers.iter().map(SocketAddr::ip).collect();
    for (node, subnet, server) in inputs.hosts.relays_to(&addresses) {
        // On the other address, where it cannot clash with a process of the node that has the same port.
        let to = api_servers.iter().find(|target| target.ip() == server);
        chosen.extend(to.map(|to| (relay(node, subnet.forwarding_address, *to), key.name.as_str())));
    }
    let mut members = BTreeMap::new();
    for (target, name) in chosen {
        let subnet = match pod_subnet(target.ip()) {
            _ if !inputs.settings.balancers.members_on_own_subnet => &vip.subnet_id,
            Some(subnet) => &subnet.id,
            None => {
                let cause = format!("Endpoint {} gets no traffic: it is outside the pods' subnets.", target.ip());
                notices
                    .add(MEMBER_SKIPPED, cause + " Set [octavia_defaults] member_mode = L3 to reach it by the router.");
                continue;
            }
        };
        if let Some(cidr) = inputs.unrouted.iter().find(|cidr| cidr.contains(&target.ip())) {
            let cause = format!("Endpoints in {cidr} may not answer, since that subnet is not on the pods' router.");
            notices.add(
                "MemberNotRouted",
                cause + " Run `openstack router add subnet`, or keep such pods out of the Service.",
            );
        }
        let name = format!("{}/{name}:{}", key.namespace, target.port());
        members.insert(target, WantedMember { name, subnet: subnet.clone() });
    }
    members
}
