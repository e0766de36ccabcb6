//! Plans how a node serves Services by itself, as kube-proxy would.
//!
//! [`view`] gathers what the node knows of the cluster, and `endpoints` chooses the endpoints that Kubernetes wants
//! used. [`plan`] turns one Service into a [`ServicePlan`], which has a part for each way that a call can come:
//!
//! - A call from a pod or from the node meets the socket hooks. `frontends` plans their entries, and [`table`] keeps
//!   those of all Services within the node's limit.
//! - A packet from outside meets nftables. [`forwarding`] plans where it goes, [`nftables`] writes the rules, and
//!   [`udp`] finds the tracked connections that a change makes stale.
//!
//! The controller uses [`hosts`] to tell the nodes about each other. [`api_server`] plans for a machine that has an API
//! server and is no node.

pub mod api_server;
mod endpoints;
pub mod forwarding;
mod frontends;
pub mod hosts;
pub mod nftables;
pub mod table;
#[cfg(test)]
mod tests;
pub mod udp;
pub mod view;

use std::collections::BTreeSet;
use std::net::SocketAddr;

use self::endpoints::Selection;
use self::forwarding::ServiceForwarding;
use self::view::ClusterView;
use crate::api::frontend::{Frontend, FrontendKey};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::service::{EndpointSlice, Service, ServicePort};

#[derive(Debug, Default)]
pub struct ServicePlan {
    pub frontends: Vec<(FrontendKey, Frontend)>,
    /// Most Services have no address that packets from outside could come to.
    pub forwarding: Option<ServiceForwarding>,
    /// The `healthCheckNodePort`, and the number of ready endpoints on this node.
    pub health_check: Option<(u16, usize)>,
}

/// One port of a Service in one IP family, with its endpoints.
struct PortPlan<'a> {
    cluster_ip: SocketAddr,
    port: &'a ServicePort,
    endpoints: Selection,
}

/// Returns a bound on the backends that the Service's cluster IPs have. It is cheap, so a Service that is far too large
/// is never planned.
pub fn size_bound(service: &Service, slices: &[&EndpointSlice]) -> usize {
    slices.iter().map(|slice| slice.endpoints.len() * slice.ports.len().min(service.spec.ports.len())).sum()
}

pub fn plan(
    service: &Service,
    slices: &[&EndpointSlice],
    kuryr_lb: Option<&KuryrLoadBalancer>,
    view: &ClusterView,
) -> ServicePlan {
    let kuryr_lb = kuryr_lb.filter(|kuryr_lb| kuryr_lb.is_for(service));
    if !service.is_proxied() {
        return ServicePlan::default();
    }
    let mut ports = Vec::new();
    for (&address, port) in
        service.spec.cluster_ips.iter().flat_map(|ip| service.spec.ports.iter().map(move |it| (ip, it)))
    {
        let endpoints = endpoints::select(service, slices, port, address, view);
        ports.push(PortPlan { cluster_ip: (address, port.port).into(), port, endpoints });
    }
    let local_endpoints = || {
        let of_first_family = slices.iter().flat_map(|slice| &slice.endpoints).filter(|endpoint| {
            endpoint.address.is_ipv4() == service.spec.cluster_ips[0].is_ipv4() && endpoint.is_ready
        });
        BTreeSet::from_iter(of_first_family.filter(|it| view.is_local(it)).map(|it| it.address)).len()
    };
    ServicePlan {
        frontends: ports.iter().flat_map(|port| frontends::of_port(service, port, kuryr_lb, view)).collect(),
        forwarding: forwarding::of_service(service, &ports, kuryr_lb, view),
        health_check: service.spec.health_check_node_port.map(|port| (port, local_endpoints())),
    }
}
