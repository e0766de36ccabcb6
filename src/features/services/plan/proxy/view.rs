//! What one node knows of the cluster besides its Services: the other nodes, and the controller's settings.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use super::endpoints::distinct;
use crate::api::frontend::{Frontend, FrontendKey, Scope};
use crate::api::hosts::Hosts;
use crate::api::kuryr_cluster::KuryrClusterSpec;
use crate::api::kuryr_node::{HostPort, KuryrNode, NodeInterface};
use crate::api::service::{Endpoint, Protocol, Service};
use crate::shared::load_balancer::plan::endpoints::may_reach_node;

#[derive(Debug, Default, PartialEq)]
pub struct ClusterView {
    pub node: String,
    pub zone: String,
    /// This is `None` if the node is not on the pod network.
    pub interface: Option<NodeInterface>,
    pub cluster: KuryrClusterSpec,
    pub hosts: Hosts,
    pub api_servers: Vec<IpAddr>,
    /// The addresses that the Nodes list.
    pub node_addresses: BTreeSet<IpAddr>,
    /// The host ports that this node passes on from its Neutron port.
    pub relays: Vec<HostPort>,
    /// This node's host ports, which include the API server that it relays to.
    pub own_ports: Vec<HostPort>,
    /// Those of them that lead to a pod.
    pub pod_ports: Vec<HostPort>,
    /// The address of the Neutron port of the node that lists each address.
    neutron_addresses: HashMap<IpAddr, IpAddr>,
    /// Where a pod's call to each host port goes. An API server may have several relays.
    host_ports: BTreeMap<(SocketAddr, Protocol), Vec<SocketAddr>>,
    /// The namespaces that have a pod with `hostNetwork`, by node.
    host_network: HashMap<String, BTreeSet<String>>,
}

impl ClusterView {
    /// `nodes` must be sorted by name, and should include `own`.
    pub fn new(own: &KuryrNode, nodes: &[&KuryrNode], cluster: KuryrClusterSpec, api_servers: Vec<IpAddr>) -> Self {
        let mut view = Self {
            node: own.name().into(),
            zone: own.spec.host.as_ref().map(|host| host.zone.clone()).unwrap_or_default(),
            interface: own.spec.node_interface.clone(),
            hosts: Hosts::of_kuryr_nodes(nodes.iter().copied()),
            relays: own.relayed_ports().copied().collect(),
            own_ports: own.host_ports().copied().collect(),
            pod_ports: own.pod_ports().copied().collect(),
            cluster,
            api_servers,
            ..Self::default()
        };
        for (node, host) in nodes.iter().filter_map(|node| Some((node, node.spec.host.as_ref()?))) {
            let on_neutron =
                |address: &IpAddr| Some((*address, node.spec.node_interface.as_ref()?.subnet_for(*address)?.address));
            view.node_addresses.extend(&host.addresses);
            view.neutron_addresses.extend(host.addresses.iter().filter_map(on_neutron));
            view.host_network.insert(node.name().into(), host.namespaces.clone());
            for port in host.ports.iter().filter(|port| port.via != port.address && !port.address.ip().is_loopback()) {
                view.host_ports.entry((port.address, port.protocol)).or_default().push(port.via);
            }
        }
        view
    }

    pub fn is_local(&self, endpoint: &Endpoint) -> bool {
        endpoint.node.as_deref() == Some(&self.node)
    }

    /// Whether the Service may have an endpoint at this address.
    pub fn may_call(&self, service: &Service, address: IpAddr) -> bool {
        let has_pod_on = |node| self.host_network.get(node).is_some_and(|it| it.contains(service.namespace()));
        // An IPv4 address in IPv6's form would escape the check for a node's address.
        let is_unicast = address == address.to_canonical() && !address.is_loopback() && !address.is_unspecified();
        is_unicast && self.hosts.owner_of(address).is_none_or(|node| may_reach_node(service, has_pod_on(node)))
    }

    /// Whether the address is one of a node or of an API server, which pods reach only through a node's Neutron port.
    pub fn is_host(&self, address: IpAddr) -> bool {
        self.node_addresses.contains(&address) || self.api_servers.contains(&address)
    }

    /// Returns the addresses under which the pod network knows these backends.
    pub fn on_pod_network(&self, backends: &[SocketAddr], protocol: Protocol) -> Vec<SocketAddr> {
        let mut translated = Vec::with_capacity(backends.len());
        for &backend in backends {
            match self.host_ports.get(&(backend, protocol)) {
                Some(via) => translated.extend(via),
                // The controller opens the port a moment later, and the caller's retransmission then gets through.
                None => translated
                    .push(self.neutron_addresses.get(&backend.ip()).map_or(backend, |ip| (*ip, backend.port()).into())),
            }
        }
        distinct(translated.into_iter())
    }

    /// Returns the frontends through which pods reach the nodes' addresses, and through which the node reaches its
    /// `hostPort`s on loopback.
    pub fn host_port_frontends(&self) -> Vec<(FrontendKey, Frontend)> {
        let for_pods =
            self.host_ports.iter().map(|(&(address, protocol), via)| (address, protocol, Scope::Pods, via.clone()));
        let on_loopback = self.pod_ports.iter().filter(|port| port.address.ip().is_loopback());
        let all = for_pods.chain(on_loopback.map(|port| (port.address, port.protocol, Scope::Host, vec![port.via])));
        let frontend = |(address, protocol, scope, via): (_, _, _, Vec<_>)| {
            (
                FrontendKey { address, protocol, scope },
                Frontend { backends: distinct(via.into_iter()), ..Frontend::default() },
            )
        };
        all.filter(|(_, protocol, ..)| *protocol != Protocol::Sctp).map(frontend).collect()
    }

    /// Whether `use_kube_proxy` leaves the cluster IPs on this node to kube-proxy.
    pub fn leaves_cluster_ips_to_kube_proxy(&self) -> bool {
        self.cluster.prefer_kube_proxy && self.routes_pods_to_kube_proxy()
    }

    pub fn routes_pods_to_kube_proxy(&self) -> bool {
        self.interface.as_ref().is_some_and(|it| it.kube_proxy)
    }
}
