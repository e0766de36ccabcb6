//! Plans where a node sends the packets that arrive for a Service: on a NodePort, on an external IP, from its load
//! balancer, or on the address of another controller's load balancer.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde_json::json;

use super::PortPlan;
use super::endpoints::distinct;
use super::view::ClusterView;
use crate::api::kuryr_load_balancer::{KuryrLoadBalancer, KuryrLoadBalancerSpec};
use crate::api::kuryr_node::{HostPort, NodeInterfaceSubnet};
use crate::api::service::{Protocol, Service};
use crate::api::strong_digest;
use crate::config::{GrantList, Grants};
use crate::features::services::plan::exposure::requested_source_ranges;
use crate::features::services::plan::external_ips::{Translation, UsedAddresses, translation};
use crate::features::services::plan::size::{MAX_EXTERNAL_IPS, MAX_PORTS};

/// The limit on the rules that one Service gets for its backends, and on those for its addresses. Beyond it, one
/// Service could make nft too slow for all the others.
const MAX_RULES: usize = 5000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceForwarding {
    pub addresses: Vec<ExternalAddress>,
    pub ports: Vec<PortForwarding>,
    pub affinity_seconds: Option<u32>,
    /// Whether the Service has `externalTrafficPolicy: Local`.
    pub is_local: bool,
    /// It is set if the node may be a member of the Service's load balancer.
    pub membership: Option<Membership>,
}

/// How the node passes on what the Service's load balancer sends to the NodePorts of its forwarding addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    /// The clients that may call. `None` allows all.
    pub source_ranges: Option<Vec<IpNet>>,
    /// Whether the calls go only to the node's own backends, which then see the client's address.
    pub keeps_clients: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExternalAddress {
    pub address: IpAddr,
    /// Whether the node translates the address even if it is its own.
    pub is_granted: bool,
    /// The clients that may call the address. `None` allows all.
    pub source_ranges: Option<Vec<IpNet>>,
}

/// One port of a Service in one IP family.
#[derive(Clone, Debug, PartialEq)]
pub struct PortForwarding {
    pub cluster_ip: SocketAddr,
    pub protocol: Protocol,
    pub node_port: Option<u16>,
    pub backends: Vec<SocketAddr>,
    /// The backends on this node, if any calls go only to those.
    pub local: Option<Vec<SocketAddr>>,
    /// The backends for which the load balancer may call this node. If the node's own call to the cluster IP gets past
    /// the socket hooks, it goes straight to these. The load balancer could send it back to the node, which would then
    /// receive a packet from its own address.
    pub relayed: Vec<SocketAddr>,
}

/// All that the node forwards.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Forwarding<'a> {
    pub relays: &'a [HostPort],
    /// The only destinations that a forwarded packet may reach without passing the pod network.
    pub own_ports: &'a [HostPort],
    /// The node's addresses on the pod network.
    pub subnets: &'a [NodeInterfaceSubnet],
    /// Whether kube-proxy serves the NodePorts and external IPs.
    pub has_kube_proxy: bool,
    /// If two Services ask for the same address and port, the first one gets it.
    pub services: Vec<&'a ServiceForwarding>,
    /// The ports of the pods that are ready to see their clients' own addresses.
    pub keeping_clients: &'a [(SocketAddr, Protocol)],
    /// If there are any, only the clients in these ranges can keep their addresses.
    pub client_ranges: &'a [IpNet],
    /// The API servers that are on no node, and which may reach the pod network through this one.
    pub api_servers: &'a [IpAddr],
    /// The ranges of the pod network.
    pub ranges: &'a [IpNet],
}

pub(super) fn of_service(
    service: &Service,
    plans: &[PortPlan<'_>],
    kuryr_lb: Option<&KuryrLoadBalancer>,
    view: &ClusterView,
) -> Option<ServiceForwarding> {
    let plans = &plans[..plans.len().min(2 * MAX_PORTS)];
    let mut addresses = external_addresses(service, view);
    addresses.truncate(MAX_RULES / plans.len().max(1));
    let has_load_balancer = service.needs_load_balancer(view.cluster.load_balancers);
    let membership = kuryr_lb.filter(|_| service.is_load_balancer()).map(|kuryr_lb| Membership {
        // The same load balancer serves the cluster IP, to which source ranges do not apply.
        source_ranges: source_ranges(service).map(|ranges| [&ranges[..], &view.cluster.ranges].concat()),
        keeps_clients: kuryr_lb.spec.keeps_clients || service.keeps_client_address(),
    });
    let has_local = service.keeps_client_address() || membership.as_ref().is_some_and(|it| it.keeps_clients);
    let port = |PortPlan { cluster_ip, port, endpoints }: &PortPlan<'_>| {
        let protocol = port.protocol;
        let relay_to = |is_it: &dyn Fn(&HostPort) -> bool| {
            view.relays.iter().find(|relay| relay.protocol == protocol && is_it(relay)).map(|relay| relay.address)
        };
        let reachable = |backends: &[SocketAddr]| {
            let on_pod_network = view.on_pod_network(backends, protocol).into_iter();
            let all = distinct(on_pod_network.map(|via| relay_to(&|relay| relay.via == via).unwrap_or(via)));
            some_of(all, MAX_RULES / plans.len(), &view.node)
        };
        let is_relayed = |backend: &SocketAddr| has_load_balancer && relay_to(&|it| it.address == *backend).is_some();
        let relayed = match membership.is_some() && port.node_port.is_some() {
            true => reachable(&endpoints.cluster),
            false => endpoints.cluster.iter().copied().filter(is_relayed).collect(),
        };
        let is_published = port.node_port.is_some() || !addresses.is_empty();
        (is_published || !relayed.is_empty()).then(|| PortForwarding {
            cluster_ip: *cluster_ip,
            protocol,
            node_port: port.node_port,
            backends: if is_published { reachable(&endpoints.cluster) } else { Vec::new() },
            local: has_local.then(|| reachable(&endpoints.local)),
            relayed,
        })
    };
    let ports = Vec::from_iter(plans.iter().filter_map(port));
    let (affinity_seconds, is_local) = (service.affinity_seconds(), service.keeps_client_address());
    (!ports.is_empty()).then_some(ServiceForwarding { addresses, ports, affinity_seconds, is_local, membership })
}

/// `None` allows every client. Ranges that cannot be parsed allow nobody.
fn source_ranges(service: &Service) -> Option<Vec<IpNet>> {
    requested_source_ranges(service).map_or(Some(Vec::new()), |ranges| Some(ranges).filter(|it| !it.is_empty()))
}

/// Returns the ports of this node's pods that should see their clients' own addresses. The replies must come back
/// through the node, which a pod can arrange only if it is on the node's subnet.
pub fn client_keeping_ports<'a>(
    view: &ClusterView,
    services: impl Iterator<Item = &'a ServiceForwarding>,
) -> BTreeSet<(SocketAddr, Protocol)> {
    let Some(interface) = view.interface.as_ref().filter(|it| it.any_source || !it.client_ranges.is_empty()) else {
        return BTreeSet::new();
    };
    let local =
        services.flat_map(|it| &it.ports).flat_map(|port| port.local.iter().flatten().map(|it| (*it, port.protocol)));
    let is_on_subnet = |address: IpAddr| interface.subnet_for(address).is_some_and(|it| it.cidr.contains(&address));
    let host_ports = view.pod_ports.iter().map(|port| (port.via, port.protocol));
    local.chain(host_ports).filter(|(backend, _)| is_on_subnet(backend.ip())).collect()
}

/// Keeps at most `limit` backends. Each node keeps different ones, so that all of them get traffic.
fn some_of(mut backends: Vec<SocketAddr>, limit: usize, node: &str) -> Vec<SocketAddr> {
    if backends.len() > limit {
        backends.sort_by_cached_key(|backend| strong_digest(&json!([node, backend])));
        backends.truncate(limit);
    }
    backends
}

fn external_addresses(service: &Service, view: &ClusterView) -> Vec<ExternalAddress> {
    // Neutron delivers a floating IP's packets to the load balancer, and never to a node.
    let delivered =
        service.load_balancer_ips.iter().filter(|it| !view.cluster.floating_ips.contains_key(&it.to_string()));
    let delivered = delivered.filter(|_| service.is_load_balancer());
    let external = service.spec.external_ips.iter().map(|address| (*address, false));
    let named = Vec::from_iter(external.chain(delivered.map(|address| (*address, true))).take(MAX_EXTERNAL_IPS));
    if named.is_empty() {
        return Vec::new();
    }
    let list = |items: &Vec<_>| GrantList { option: "", items: items.clone() };
    let granted = &view.cluster.grants;
    let grants = Grants {
        node_addresses: list(&granted.node_addresses),
        floating_ips: list(&granted.floating_ips),
        ..Grants::default()
    };
    let floating_ips = view.cluster.floating_ips_outside(service.namespace());
    let used = UsedAddresses {
        hosts: &view.hosts,
        api_servers: &view.api_servers,
        ranges: &view.cluster.ranges,
        floating_ips: &floating_ips,
    };
    let source_ranges = source_ranges(service);
    let address = |(address, is_load_balancer): (IpAddr, bool)| {
        let is_granted = match translation(address, service.namespace(), &grants, &used) {
            Translation::Everywhere => true,
            Translation::UnlessLocal => false,
            Translation::Nowhere { .. } => return None,
        };
        Some(ExternalAddress { address, is_granted, source_ranges: source_ranges.clone().filter(|_| is_load_balancer) })
    };
    named.into_iter().filter_map(address).collect()
}

/// Returns the relays and the forwarding for a node that cannot read Services. It sends each packet to the cluster IP,
/// and leaves the choice of a backend to the load balancer.
pub fn through_load_balancers(node: &str, specs: &[&KuryrLoadBalancerSpec]) -> (Vec<HostPort>, Vec<ServiceForwarding>) {
    let own_relays =
        |spec: &KuryrLoadBalancerSpec| Vec::from_iter(spec.relays.iter().filter(|it| it.node == node).cloned());
    let service = |spec: &&KuryrLoadBalancerSpec| {
        let relays = own_relays(spec);
        let mut ports = Vec::new();
        for (vip, port) in spec.cluster_ips.iter().flat_map(|vip| spec.ports.iter().map(move |port| (vip, port))) {
            let same = relays
                .iter()
                .filter(|it| (it.protocol, it.port, it.to.is_ipv4()) == (port.protocol, port.port, vip.is_ipv4()));
            let relayed = Vec::from_iter(same.map(|relay| relay.to));
            let cluster_ip = (*vip, port.port).into();
            let backends = if relayed.is_empty() { vec![cluster_ip] } else { relayed.clone() };
            ports.push(PortForwarding {
                cluster_ip,
                protocol: port.protocol,
                node_port: port.node_port,
                backends,
                local: None,
                relayed,
            });
        }
        let address = |&address| ExternalAddress {
            address,
            is_granted: spec.node_addresses.contains(&address),
            source_ranges: None,
        };
        let addresses = spec.external_ips.iter().map(address).collect();
        ServiceForwarding { addresses, ports, ..ServiceForwarding::default() }
    };
    let relays = specs.iter().flat_map(|spec| own_relays(spec));
    let relays = relays.map(|relay| HostPort { protocol: relay.protocol, address: relay.to, via: relay.member });
    (relays.collect(), specs.iter().map(service).collect())
}
