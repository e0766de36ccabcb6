//! Decides which endpoints can be the pool members for one port of a Service, and on which subnet a member is.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::desired::{DesiredMember, Inputs};
use crate::api::event::MEMBER_SKIPPED;
use crate::api::kuryr_load_balancer::{NODE_MEMBER_PREFIX, Relay};
use crate::api::notices::Notices;
use crate::api::octavia::Vip;
use crate::api::pod_network::PodSubnet;
use crate::api::service::ServicePort;
use crate::shared::load_balancer::plan::endpoints::{forbidden_node_endpoint, serving_endpoints};

/// Returns the names of the members in the address family of `vip`. An endpoint on a node, or an API server, is reached
/// through a node's Neutron port. That port then becomes the member, and an entry in `relays` tells the node to forward
/// the traffic.
pub(super) fn endpoint_members(
    inputs: &Inputs<'_>,
    port: &ServicePort,
    vip: &Vip,
    relays: &mut Vec<Relay>,
) -> BTreeMap<SocketAddr, String> {
    let key = inputs.service.key();
    let mut chosen = Vec::new();
    let mut api_servers = Vec::new();
    let mut relay = |node: &str, address: IpAddr, to: SocketAddr| {
        let member = SocketAddr::from((address, to.port()));
        relays.push(Relay { node: node.into(), protocol: port.protocol, port: port.port, member, to });
        member
    };
    for (target, endpoint) in serving_endpoints(inputs.slices.iter().copied(), port, vip.ip_address) {
        if forbidden_node_endpoint(target.ip(), inputs.service, inputs.hosts, inputs.own_nodes).is_some() {
            continue;
        }
        let name = endpoint.pod.as_deref().unwrap_or(&key.name);
        match inputs.hosts.with_address(target.ip()) {
            _ if pod_subnet(inputs, target.ip()).is_some() => chosen.push((target, name)),
            Some((node, subnet)) => chosen.push((relay(node, subnet.address, target), name)),
            None if inputs.service.is_kubernetes_api() && inputs.settings.connect_nodes => api_servers.push(target),
            None => chosen.push((target, name)),
        }
    }
    for (node, member, server) in inputs.hosts.relays_to(&api_servers) {
        chosen.push((relay(node, member.ip(), server), key.name.as_str()));
    }
    chosen.into_iter().map(|(target, name)| (target, format!("{}/{name}", key.namespace))).collect()
}

fn pod_subnet<'a>(inputs: &Inputs<'a>, address: IpAddr) -> Option<&'a PodSubnet> {
    inputs.pod_subnets.iter().find(|subnet| subnet.cidr.contains(&address))
}

/// Completes the members, which are given by their names. Each gets its own subnet, or else that of the load balancer.
pub(super) fn with_subnets(
    inputs: &Inputs<'_>,
    named: BTreeMap<SocketAddr, String>,
    vips: &[Vip],
    on_own_subnet: bool,
    notices: &mut Notices,
) -> BTreeMap<SocketAddr, DesiredMember> {
    let mut members = BTreeMap::new();
    for (target, name) in named {
        let Some(vip) = vips.iter().find(|vip| vip.ip_address.is_ipv4() == target.is_ipv4()) else { continue };
        let subnet = match pod_subnet(inputs, target.ip()) {
            Some(subnet) if on_own_subnet => &subnet.id,
            _ if !inputs.settings.balancers.members_on_own_subnet || name.starts_with(NODE_MEMBER_PREFIX) => {
                &vip.subnet_id
            }
            _ => {
                let cause = format!("Endpoint {} gets no traffic: it is outside the pods' subnets.", target.ip());
                notices
                    .add(MEMBER_SKIPPED, cause + " Set [octavia_defaults] member_mode = L3 to reach it by the router.");
                continue;
            }
        };
        if let Some(cidr) = inputs.backends.unrouted.iter().find(|cidr| cidr.contains(&target.ip())) {
            let cause = format!("Endpoints in {cidr} may not answer, since that subnet is not on the pods' router.");
            notices.add(
                "MemberNotRouted",
                cause + " Run `openstack router add subnet`, or keep such pods out of the Service.",
            );
        }
        let name = format!("{name}:{}", target.port());
        members.insert(target, DesiredMember { name, subnet: subnet.clone() });
    }
    members
}
