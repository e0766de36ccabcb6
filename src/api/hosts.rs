//! An index of the nodes by address. It also knows which nodes can be members of load balancers, and chooses those that
//! relay traffic to API servers outside Neutron.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use super::kuryr_node::{KuryrNode, Node, NodeInterface, NodeInterfaceSubnet};
use super::labels::Labels;

/// How many nodes relay to the API servers, unless there are more servers than this. The number is small because the
/// connections that go to a dead relay fail until its Node becomes NotReady.
const API_RELAYS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
struct Host {
    name: String,
    node_interface: NodeInterface,
}

/// A node that has a Neutron port, as load balancers see it.
#[derive(Clone, Debug, PartialEq)]
pub struct ConnectedNode {
    pub name: String,
    pub interface: NodeInterface,
    pub labels: Labels,
    /// Whether its daemon passes the calls of load balancers on.
    pub serves_load_balancers: bool,
    pub is_ready: bool,
    pub is_leaving: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hosts {
    /// They are sorted by name.
    connected: Vec<ConnectedNode>,
    /// The name of the node that has each address. This covers the addresses of the Node and of its Neutron port.
    owners: HashMap<IpAddr, String>,
    /// The nodes that have a Neutron port, by each address that their Node lists.
    by_address: HashMap<IpAddr, Host>,
    /// The nodes that are Ready and have plugged their port, sorted by name.
    working: Vec<Host>,
}

impl Hosts {
    pub fn new<'a>(nodes: impl Iterator<Item = (&'a Node, Option<&'a KuryrNode>)>) -> Self {
        let mut hosts = Self::default();
        let mut nodes: Vec<_> = nodes.collect();
        nodes.sort_by_cached_key(|(node, _)| node.key());
        for (node, kuryr_node) in nodes {
            let name = node.key().name;
            let node_interface = kuryr_node.and_then(|kuryr_node| kuryr_node.spec.node_interface.clone());
            hosts.add_owner(&name, &node.addresses, node_interface.as_ref());
            let Some((kuryr_node, node_interface)) = kuryr_node.zip(node_interface) else { continue };
            let is_plugged = kuryr_node.is_plugged();
            hosts.connected.push(ConnectedNode {
                name: name.clone(),
                interface: node_interface.clone(),
                labels: node.labels.clone(),
                serves_load_balancers: kuryr_node.status.services.as_ref().is_some_and(|it| it.load_balancers),
                is_ready: node.is_ready && is_plugged,
                is_leaving: node.is_leaving(),
            });
            let host = Host { name, node_interface };
            hosts.by_address.extend(node.addresses.iter().map(|address| (*address, host.clone())));
            if node.is_ready && is_plugged {
                hosts.working.push(host);
            }
        }
        hosts
    }

    /// Returns an index that knows only which node has each address. It is for a daemon, which does not watch Nodes.
    pub fn of_kuryr_nodes<'a>(kuryr_nodes: impl Iterator<Item = &'a KuryrNode>) -> Self {
        let mut hosts = Self::default();
        for node in kuryr_nodes {
            let listed = node.spec.host.as_ref().map_or(&[][..], |host| &host.addresses);
            hosts.add_owner(node.name(), listed, node.spec.node_interface.as_ref());
        }
        hosts
    }

    fn add_owner(&mut self, name: &str, listed: &[IpAddr], node_interface: Option<&NodeInterface>) {
        let on_port = node_interface.into_iter().flat_map(NodeInterface::addresses);
        self.owners.extend(listed.iter().copied().chain(on_port).map(|address| (address, name.into())));
    }

    pub fn connected(&self) -> &[ConnectedNode] {
        &self.connected
    }

    pub fn connected_node(&self, name: &str) -> Option<&ConnectedNode> {
        self.connected.get(self.connected.binary_search_by(|node| node.name.as_str().cmp(name)).ok()?)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.owners.keys().copied()
    }

    pub fn owner_of(&self, address: IpAddr) -> Option<&str> {
        self.owners.get(&address).map(String::as_str)
    }

    /// Returns the name of the node whose Node lists `address`, and its port's subnet of the same IP family. Returns
    /// `None` if the node has no port in such a subnet.
    pub fn with_address(&self, address: IpAddr) -> Option<(&str, &NodeInterfaceSubnet)> {
        let host = self.by_address.get(&address)?;
        Some((&host.name, host.node_interface.subnet_for(address)?))
    }

    /// Chooses the nodes that relay to API servers which run on no node. Returns each relay's name, the address on
    /// which it takes the calls, and its server. That address is the forwarding address, so that the relay cannot clash
    /// with a process on the node that listens on the same port.
    pub fn relays_to(&self, servers: &[SocketAddr]) -> Vec<(&str, SocketAddr, SocketAddr)> {
        let relays = self.working.iter().take(API_RELAYS.max(servers.len())).zip(servers.iter().cycle());
        relays
            .filter_map(|(host, server)| {
                let address = host.node_interface.subnet_for(server.ip())?.forwarding_address;
                Some((&*host.name, (address, server.port()).into(), *server))
            })
            .collect()
    }
}
