//! Plans how an API server that is on no node reaches the pod network: by routes through a node on its own subnet.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::api::kuryr_node::{KuryrNode, NodeInterface, NodeInterfaceKind};

/// A node that can forward the API server's calls.
#[derive(Clone, Debug, PartialEq)]
pub struct Gateway {
    pub node: String,
    pub address: IpAddr,
    pub health_port: u16,
    pub interface: NodeInterface,
}

/// Returns the nodes that have an address in `subnet` and a working port of their own. `current` comes first, because a
/// change of gateway ends the open connections.
pub fn gateways(nodes: &[&KuryrNode], subnet: IpNet, current: Option<&str>) -> Vec<Gateway> {
    let gateway = |node: &&KuryrNode| {
        let interface = node.spec.node_interface.clone().filter(|it| it.kind != NodeInterfaceKind::Parent)?;
        let address = *node.spec.host.as_ref()?.addresses.iter().find(|address| subnet.contains(*address))?;
        // A daemon of release 11.0.0 reports nothing about Services, and does not forward.
        let health_port =
            node.status.host.health_port.filter(|_| node.is_plugged() && node.status.services.is_some())?;
        Some(Gateway { node: node.name().into(), address, health_port, interface })
    };
    let mut found = Vec::from_iter(nodes.iter().filter_map(gateway));
    found.sort_by_cached_key(|it| (Some(it.node.as_str()) != current, it.node.clone()));
    found
}

/// Whether the API server at `address` reaches pods through Neutron's router anyway. We assume so if all nodes are VMs.
pub fn is_on_neutron(address: IpAddr, nodes: &[&KuryrNode], ranges: &[IpNet]) -> bool {
    ranges.iter().any(|range| range.contains(&address))
        || (!nodes.is_empty() && nodes.iter().all(|node| node.spec.nesting.is_some()))
}
