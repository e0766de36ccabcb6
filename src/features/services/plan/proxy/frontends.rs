//! Plans the entries of the socket hooks for one port of a Service.
//!
//! External IPs get none. A tenant may write any address there, and would take over other pods' calls to it.
//! A floating IP does get them, because it comes from the KuryrLoadBalancer, which only the controller writes.

use std::net::{IpAddr, SocketAddr};

use super::PortPlan;
use super::view::ClusterView;
use crate::api::frontend::{Frontend, FrontendKey, Scope};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::NodeInterfaceKind;
use crate::api::neutron::Family;
use crate::api::service::{Protocol, Service};

const DISCARD_PORT: u16 = 9;

pub(super) fn of_port(
    service: &Service,
    plan: &PortPlan<'_>,
    kuryr_lb: Option<&KuryrLoadBalancer>,
    view: &ClusterView,
) -> Vec<(FrontendKey, Frontend)> {
    let PortPlan { cluster_ip, port, endpoints } = plan;
    let protocol = port.protocol;
    if protocol == Protocol::Sctp {
        return Vec::new();
    }
    let has_load_balancer = service.needs_load_balancer(view.cluster.load_balancers);
    let entry = |address, scope, mut backends: Vec<SocketAddr>| {
        // A UDP client expects `connect` and `sendto` to succeed without a server, and may never try again if they
        // fail. So its datagrams are sent where nothing answers.
        if protocol == Protocol::Udp && backends.is_empty() {
            backends.push((cluster_ip.ip(), DISCARD_PORT).into());
        }
        let is_cluster_ip = scope != Scope::NodePort;
        let has_fallback = is_cluster_ip && (has_load_balancer || view.routes_pods_to_kube_proxy());
        let frontend = Frontend { backends, affinity_seconds: service.affinity_seconds(), is_cluster_ip, has_fallback };
        (FrontendKey { address, protocol, scope }, frontend)
    };
    // A node that is not on the pod network has no way to hosts for its pods. A load balancer may have one.
    let for_pods = |backends: &[SocketAddr]| {
        let is_reachable = view.interface.is_some() || backends.iter().all(|it| !view.is_host(it.ip()));
        is_reachable.then(|| view.on_pod_network(backends, protocol))
    };

    let mut frontends = Vec::new();
    if !view.leaves_cluster_ips_to_kube_proxy() {
        let internal =
            if service.spec.internal_traffic_policy == "Local" { &endpoints.local } else { &endpoints.cluster };
        let public = kuryr_lb.filter(|it| !it.spec.changes_traffic).and_then(KuryrLoadBalancer::public_address);
        let public = public.filter(|address| address.is_ipv4() == cluster_ip.is_ipv4());
        // `internalTrafficPolicy` is only about the cluster IP.
        let public = public.map(|address| ((address, port.port).into(), &endpoints.cluster));
        for (address, backends) in [(*cluster_ip, internal)].into_iter().chain(public) {
            // The node may have no route to a VM that only Neutron's router reaches, but it has one to the load
            // balancer.
            let is_routed = || backends.iter().all(|backend| has_route(view, backend.ip()));
            let for_host = (view.interface.is_some() && (!has_load_balancer || is_routed())).then(|| backends.clone());
            match (for_pods(backends), for_host) {
                (Some(pods), Some(host)) if pods == host => frontends.push(entry(address, Scope::All, pods)),
                (pods, host) => {
                    frontends.extend(pods.map(|backends| entry(address, Scope::Pods, backends)));
                    frontends.extend(host.map(|backends| entry(address, Scope::Host, backends)));
                }
            }
        }
    }
    // `externalTrafficPolicy` does not apply to a client within the cluster.
    if let Some(node_port) = port.node_port {
        let any_node = (Family::of(cluster_ip.ip()).all_addresses().addr(), node_port).into();
        frontends.extend(for_pods(&endpoints.cluster).map(|backends| entry(any_node, Scope::NodePort, backends)));
    }
    frontends
}

fn has_route(view: &ClusterView, address: IpAddr) -> bool {
    view.is_host(address)
        || view.interface.as_ref().is_some_and(|interface| {
            let subnets = interface.subnets.iter().map(|subnet| &subnet.cidr);
            let mut ranges = subnets.chain(&interface.namespace_ranges).chain(&interface.chosen_ranges);
            interface.kind == NodeInterfaceKind::Parent || ranges.any(|range| range.contains(&address))
        })
}
