//! Computes the routes that come with a node's port: the node's own routes, and its pods' routes to kube-proxy.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::api::kuryr_node::{NodeInterface, NodeInterfaceSubnet};
use crate::api::neutron::Family;
use crate::api::vif::Route;

fn routes_to(
    ranges: &[IpNet],
    node_interface: &NodeInterface,
    hop: impl Fn(&NodeInterfaceSubnet) -> Option<IpAddr>,
) -> Vec<Route> {
    let route = |range: &IpNet| {
        Some(Route { destination: range.trunc(), gateway: hop(node_interface.subnet_for(range.addr())?) })
    };
    ranges.iter().filter_map(route).collect()
}

/// Returns the node's routes to the Service ranges and the namespaces' subnets. The kernel adds the routes to the pod
/// subnets by itself.
pub fn of_node(node_interface: &NodeInterface) -> Vec<Route> {
    routes_to(
        &[&node_interface.service_ranges[..], &node_interface.namespace_ranges].concat(),
        node_interface,
        |subnet| subnet.gateway,
    )
}

/// Returns the routes to the subnets that pods have chosen. A route that overlaps another is left out, because a
/// tenant's choice must neither take over a route of the node's nor disconnect the node.
pub fn to_chosen(node_interface: &NodeInterface, existing: &[Route]) -> Vec<Route> {
    let mut routes = routes_to(&node_interface.chosen_ranges, node_interface, |subnet| subnet.gateway);
    let taken = [existing, &of_node(node_interface)].concat();
    routes.retain(|route| !taken.iter().any(|other| overlaps(&route.destination, other)));
    routes
}

pub fn of_replies(node_interface: &NodeInterface) -> Vec<Route> {
    let routes = node_interface.subnets.iter().flat_map(|&NodeInterfaceSubnet { cidr, gateway, .. }| {
        let default = gateway.map(|hop| Route { destination: Family::of(hop).all_addresses(), gateway });
        [Some(Route { destination: cidr, gateway: None }), default]
    });
    routes.flatten().collect()
}

pub fn of_pods(node_interface: Option<&NodeInterface>) -> Vec<Route> {
    node_interface
        .filter(|it| it.kube_proxy)
        .map(|it| routes_to(&it.service_ranges, it, |subnet| Some(subnet.address)))
        .unwrap_or_default()
}

/// Returns routes to the ranges that `gateway`'s node reaches, for a machine that has the routes `existing`. A range that
/// overlaps one of those is left out.
pub fn through_node(node_interface: &NodeInterface, gateway: IpAddr, existing: &[Route]) -> Vec<Route> {
    let is_free =
        |range: &IpNet| range.addr().is_ipv4() == gateway.is_ipv4() && !existing.iter().any(|it| overlaps(range, it));
    let ranges = IpNet::aggregate(&node_interface.ranges().filter(is_free).collect());
    ranges.into_iter().map(|destination| Route { destination, gateway: Some(gateway) }).collect()
}

/// Whether our route to `range` would take traffic from the node's `route`, or lose traffic to it. A wider route
/// through a gateway does not conflict, just as the default route does not.
fn overlaps(range: &IpNet, route: &Route) -> bool {
    let is_own_network = route.gateway.is_none() && route.destination.prefix_len() > 0;
    range.contains(&route.destination) || (is_own_network && route.destination.contains(range))
}

/// Returns the first of our ranges that conflicts with a route of the node's, and that route's destination.
pub fn find_conflict(node_interface: &NodeInterface, existing: &[Route]) -> Option<(IpNet, IpNet)> {
    let ours = node_interface
        .subnets
        .iter()
        .map(|subnet| subnet.cidr)
        .chain(of_node(node_interface).into_iter().map(|it| it.destination));
    ours.into_iter().find_map(|range| Some((range, existing.iter().find(|it| overlaps(&range, it))?.destination)))
}
