//! Decides which endpoints of a Service may get traffic, from its own load balancer or from that of an Ingress.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use crate::api::hosts::Hosts;
use crate::api::pod::Pod;
use crate::api::service::{Endpoint, EndpointSlice, Service, ServicePort};

pub const NODE_ENDPOINT_REMEDY: &str =
    "Serve it from a pod of this namespace with hostNetwork, or move the Service to kube-system";

/// Returns the pod's node if the pod has `hostNetwork` and has not finished.
pub fn host_network_node(pod: &Pod) -> Option<&str> {
    (pod.spec.host_network && !pod.is_finished()).then_some(&pod.spec.node_name)
}

/// Whether the Service may have an endpoint at a node's address. `has_own_pod` says whether its namespace runs a
/// `hostNetwork` pod on that node.
pub fn may_reach_node(service: &Service, has_own_pod: bool) -> bool {
    has_own_pod || service.is_kubernetes_api() || service.namespace() == "kube-system"
}

/// Returns why the endpoint must not get traffic, if its address belongs to a node that the Service may not reach.
///
/// `own_nodes` are the nodes on which the Service's namespace runs a `hostNetwork` pod. We cannot rely on the
/// endpoint's `targetRef`, because a tenant can write anything there.
pub fn forbidden_node_endpoint(
    address: IpAddr,
    service: &Service,
    hosts: &Hosts,
    own_nodes: &BTreeSet<&str>,
) -> Option<String> {
    let node = hosts.owner_of(address)?;
    (!may_reach_node(service, own_nodes.contains(node)))
        .then(|| format!("Endpoint {address} gets no traffic: it is an address of node {node}"))
}

/// Returns the endpoints that get the traffic of `port`, in the address family of `family_of`. Like kube-proxy, it
/// takes the ready endpoints, or if none is ready, those that are terminating but still serving.
pub fn serving_endpoints<'a>(
    slices: impl Iterator<Item = &'a EndpointSlice>,
    port: &ServicePort,
    family_of: IpAddr,
) -> BTreeMap<SocketAddr, &'a Endpoint> {
    let mut all = Vec::new();
    for slice in slices {
        let Some(number) = slice.number_of(port) else { continue };
        let endpoints = slice.endpoints.iter().filter(|it| it.address.is_ipv4() == family_of.is_ipv4());
        all.extend(endpoints.map(|endpoint| (SocketAddr::from((endpoint.address, number)), endpoint)));
    }
    let any_is_ready = all.iter().any(|(_, endpoint)| endpoint.is_ready);
    all.into_iter()
        .filter(|(_, endpoint)| if any_is_ready { endpoint.is_ready } else { endpoint.is_draining })
        .collect()
}
