//! Plans what the controller tells the daemons about each node: its addresses, and the ports that pods may call there.
//!
//! A node may be a hypervisor, so only the ports that Kubernetes knows of are opened.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use crate::api::ObjectKey;
use crate::api::hosts::Hosts;
use crate::api::kuryr_node::{HostPort, HostSpec, Node};
use crate::api::pod::Pod;
use crate::api::service::{EndpointSlice, Protocol, Service};
use crate::features::services::plan::external_ips::API_SERVICE;
use crate::shared::load_balancer::plan::endpoints::{host_network_node, may_reach_node, serving_endpoints};

/// This keeps a KuryrNode far below etcd's limit, however many ports the pods declare.
const MAX_HOST_PORTS: usize = 2000;

pub struct Inputs<'a> {
    pub nodes: &'a [Arc<Node>],
    pub hosts: &'a Hosts,
    pub pods: &'a [Arc<Pod>],
    pub services: &'a [Arc<Service>],
    pub slices: &'a [Arc<EndpointSlice>],
    /// An API server in one of these needs no relay.
    pub pod_ranges: &'a [IpNet],
    pub extra_ports: &'a [(Protocol, u16)],
}

#[derive(Default)]
struct Draft {
    spec: HostSpec,
    /// The first entry for an address and port wins.
    ports: BTreeMap<(Protocol, SocketAddr), SocketAddr>,
}

impl Draft {
    fn open(&mut self, protocol: Protocol, address: SocketAddr, via: SocketAddr) {
        if self.ports.len() < MAX_HOST_PORTS {
            self.ports.entry((protocol, address)).or_insert(via);
        }
    }

    /// Opens a port on which a process of the node listens. `only` limits that to one of the node's addresses.
    fn open_on_node(&mut self, hosts: &Hosts, protocol: Protocol, port: u16, only: Option<IpAddr>) {
        for address in self.addresses(only) {
            if let Some((_, subnet)) = hosts.with_address(address) {
                self.open(protocol, (address, port).into(), (subnet.address, port).into());
            }
        }
    }

    /// Returns the node's addresses that a `hostIP` stands for. An unspecified address stands for its whole family.
    fn addresses(&self, host_ip: Option<IpAddr>) -> Vec<IpAddr> {
        let is_meant =
            |it: &IpAddr| host_ip.is_none_or(|ip| ip == *it || (ip.is_unspecified() && ip.is_ipv4() == it.is_ipv4()));
        self.spec.addresses.iter().copied().filter(is_meant).collect()
    }

    fn add_pod(&mut self, pod: &Pod, hosts: &Hosts) {
        for mapping in &pod.spec.host_ports {
            if pod.spec.host_network {
                self.open_on_node(hosts, mapping.protocol, mapping.host_port, mapping.host_ip);
                continue;
            }
            // Only the node's own calls can reach its loopback address. portmap serves none over IPv6.
            let loopback = match mapping.host_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()) {
                IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Some(Ipv4Addr::LOCALHOST.into()),
                named => Some(named).filter(|it| it.is_ipv4() && it.is_loopback()),
            };
            for address in self.addresses(mapping.host_ip).into_iter().chain(loopback) {
                if let Some(own) = pod.status.addresses.iter().find(|own| own.is_ipv4() == address.is_ipv4()) {
                    self.open(
                        mapping.protocol,
                        (address, mapping.host_port).into(),
                        (*own, mapping.container_port).into(),
                    );
                }
            }
        }
    }
}

/// Returns the spec of each node, by its name.
pub fn host_specs(inputs: &Inputs<'_>) -> HashMap<String, HostSpec> {
    let hosts = inputs.hosts;
    let health_checks = inputs.services.iter().filter_map(|it| Some((Protocol::Tcp, it.spec.health_check_node_port?)));
    let health_checks = BTreeSet::from_iter(health_checks);
    let mut drafts = HashMap::new();
    for node in inputs.nodes {
        let spec = HostSpec { addresses: node.addresses.clone(), zone: node.zone.clone(), ..HostSpec::default() };
        let mut draft = Draft { spec, ..Draft::default() };
        let kubelet = node.kubelet_port.map(|port| (Protocol::Tcp, port));
        for (protocol, port) in kubelet.iter().chain(inputs.extra_ports).chain(&health_checks) {
            draft.open_on_node(hosts, *protocol, *port, None);
        }
        drafts.insert(node.key().name, draft);
    }
    add_api_servers(inputs, &mut drafts);

    let has_ports = |pod: &&Arc<Pod>| (pod.spec.host_network || !pod.spec.host_ports.is_empty()) && !pod.is_finished();
    let mut pods = Vec::from_iter(inputs.pods.iter().filter(has_ports));
    // A pod that is shutting down may have a successor with the same `hostPort` already.
    pods.sort_by_cached_key(|pod| (pod.is_terminating(), pod.key()));
    for pod in pods {
        if let Some(draft) = drafts.get_mut(&*pod.spec.node_name) {
            draft.spec.namespaces.extend(host_network_node(pod).map(|_| pod.namespace().to_owned()));
            draft.add_pod(pod, hosts);
        }
    }
    add_endpoints(inputs, &mut drafts);

    let finish = |Draft { spec, ports }| {
        let mut ports =
            Vec::from_iter(ports.into_iter().map(|((protocol, address), via)| HostPort { protocol, address, via }));
        // A node relays each port to the first of its addresses that has it, which is its InternalIP.
        ports.sort_by_key(|port| spec.addresses.iter().position(|address| *address == port.address.ip()));
        HostSpec { ports, ..spec }
    };
    drafts.into_iter().map(|(name, draft)| (name, finish(draft))).collect()
}

/// Makes some nodes relay to the API servers that run on no node.
fn add_api_servers(inputs: &Inputs<'_>, drafts: &mut HashMap<String, Draft>) {
    let Some(service) = inputs.services.iter().find(|service| service.is_kubernetes_api()) else { return };
    let slices = || inputs.slices.iter().filter(|slice| slice.service == API_SERVICE).map(|slice| &**slice);
    let needs_relay = |server: &SocketAddr| {
        inputs.hosts.with_address(server.ip()).is_none()
            && !inputs.pod_ranges.iter().any(|it| it.contains(&server.ip()))
    };
    for (port, address) in
        service.spec.ports.iter().flat_map(|port| service.spec.cluster_ips.iter().map(move |it| (port, it)))
    {
        let servers = Vec::from_iter(serving_endpoints(slices(), port, *address).into_keys().filter(needs_relay));
        for (node, via, server) in inputs.hosts.relays_to(&servers) {
            drafts.get_mut(node).into_iter().for_each(|draft| draft.open(port.protocol, server, via));
        }
    }
}

/// Opens the ports of the endpoints that are on a node's address, whether or not a pod declares them. An endpoint that
/// is not ready counts too, so that its port is open by the time that it is.
fn add_endpoints(inputs: &Inputs<'_>, drafts: &mut HashMap<String, Draft>) {
    let mut on_nodes = BTreeMap::<ObjectKey, BTreeSet<_>>::new();
    for slice in inputs.slices {
        for address in slice.endpoints.iter().map(|it| it.address).filter(|it| inputs.hosts.with_address(*it).is_some())
        {
            let ports = slice.ports.iter().filter_map(|port| Some((address, port.protocol, port.number()?)));
            slice.service_key().into_iter().for_each(|key| on_nodes.entry(key).or_default().extend(ports.clone()));
        }
    }
    let mut services =
        Vec::from_iter(inputs.services.iter().filter(|it| !on_nodes.is_empty() && on_nodes.contains_key(&it.key())));
    services.sort_by_cached_key(|service| service.key());
    for service in services {
        for &(address, protocol, port) in on_nodes.get(&service.key()).into_iter().flatten() {
            if let Some(draft) = inputs.hosts.with_address(address).and_then(|(node, _)| drafts.get_mut(node))
                && may_reach_node(service, draft.spec.namespaces.contains(service.namespace()))
            {
                draft.open_on_node(inputs.hosts, protocol, port, Some(address));
            }
        }
    }
}
