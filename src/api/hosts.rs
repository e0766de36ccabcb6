//! The nodes: which addresses are theirs, and how they can stand in for a backend that is not on Neutron.

use std::collections::HashMap;
use std::net::IpAddr;

use super::kuryr_node::{KuryrNode, Node, NodeInterface, NodeInterfaceSubnet};

/// A relay that dies takes its share of new connections with it until its Node is NotReady.
const API_RELAYS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
struct Host {
    name: String,
    node_interface: NodeInterface,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hosts {
    /// The name of the node that has each address, be it one that its Node lists or one of its Neutron port.
    owners: HashMap<IpAddr, String>,
    /// By each of the addresses that Kubernetes has for the node.
    by_address: HashMap<IpAddr, Host>,
    /// Ready and plugged, in the order of their names.
    working: Vec<Host>,
}

impl Hosts {
    pub fn new<'a>(nodes: impl Iterator<Item = (&'a Node, Option<&'a KuryrNode>)>) -> Self {
        let mut hosts = Self::default();
        let mut nodes: Vec<_> = nodes.collect();
        nodes.sort_by_cached_key(|(node, _)| node.key());
        for (node, record) in nodes {
            let name = node.key().name;
            let node_interface = record.and_then(|record| record.spec.node_interface.clone());
            let on_port =
                node_interface.iter().flat_map(|it| &it.subnets).flat_map(|it| [it.address, it.forwarding_address]);
            hosts.owners.extend(node.addresses.iter().copied().chain(on_port).map(|address| (address, name.clone())));
            let Some((record, node_interface)) = record.zip(node_interface) else { continue };
            let is_plugged = record.status.node_interface.port.as_deref() == Some(node_interface.port.as_str());
            let host = Host { name, node_interface };
            hosts.by_address.extend(node.addresses.iter().map(|address| (*address, host.clone())));
            if node.is_ready && is_plugged {
                hosts.working.push(host);
            }
        }
        hosts
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.owners.keys().copied()
    }

    pub fn owner_of(&self, address: IpAddr) -> Option<&str> {
        self.owners.get(&address).map(String::as_str)
    }

    /// The connected node that has this address, and its place on the pod network.
    pub fn with_address(&self, address: IpAddr) -> Option<(&str, &NodeInterfaceSubnet)> {
        let host = self.by_address.get(&address)?;
        Some((&host.name, host.node_interface.subnet_for(address)?))
    }

    /// Pairs API servers that are on no node with the nodes that are to relay to them.
    pub fn relays_to(&self, servers: &[IpAddr]) -> Vec<(&str, &NodeInterfaceSubnet, IpAddr)> {
        let relays = self.working.iter().take(API_RELAYS.max(servers.len())).zip(servers.iter().cycle());
        relays
            .filter_map(|(host, server)| Some((&*host.name, host.node_interface.subnet_for(*server)?, *server)))
            .collect()
    }
}
