//! Decides which of a Service's `externalIPs` the nodes may translate.
//!
//! Kubernetes lets anyone put any address there, and translating an address takes its traffic away from its real owner.

use std::net::IpAddr;

use ipnet::IpNet;

use super::size::MAX_EXTERNAL_IPS;
use crate::api::event::{NOT_GRANTED, NOT_HONOURED};
use crate::api::hosts::Hosts;
use crate::api::notices::Notices;
use crate::api::service::{EndpointSlice, Service};
use crate::config::Grants;
use crate::shared::plan::grants::{NamespaceGrants, grant_remedy};

pub const API_SERVICE: &str = "default/kubernetes";

/// The addresses that the cluster itself uses.
pub struct UsedAddresses<'a> {
    pub hosts: &'a Hosts,
    pub api_servers: &'a [IpAddr],
    /// The subnets of pods and of cluster IPs.
    pub ranges: &'a [IpNet],
    /// The floating IPs of other namespaces and of IngressClasses.
    pub floating_ips: &'a [IpAddr],
}

/// Which nodes translate an external IP.
#[derive(Clone, Debug, PartialEq)]
pub enum Translation {
    /// Every node does, even one that has the address itself.
    Everywhere,
    /// Every node does, except one that has the address itself. Each node checks that locally, because a Node object
    /// does not list all of the node's addresses.
    UnlessLocal,
    Nowhere {
        cause: String,
        remedy: String,
    },
}

pub fn api_servers<'a>(slices: impl Iterator<Item = &'a EndpointSlice>) -> Vec<IpAddr> {
    slices.filter(|slice| slice.service == API_SERVICE).flat_map(|it| &it.endpoints).map(|it| it.address).collect()
}

pub fn translation(address: IpAddr, namespace: &str, grants: &Grants, used: &UsedAddresses<'_>) -> Translation {
    let is_in = |list| NamespaceGrants { list, namespace }.has_name(&address.to_string());
    if is_in(&grants.node_addresses) {
        return Translation::Everywhere;
    }
    let (what, remedy) = if let Some(node) = used.hosts.owner_of(address) {
        (format!("an address of node {node}"), grant_remedy(namespace, address, "node_addresses"))
    } else if used.api_servers.contains(&address) {
        ("an address of the API server".into(), grant_remedy(namespace, address, "node_addresses"))
    } else if let Some(range) = used.ranges.iter().find(|range| range.contains(&address)) {
        (format!("in {range}, which is for pods or cluster IPs"), "Remove it from the Service".into())
    } else if used.floating_ips.contains(&address) && !is_in(&grants.floating_ips) {
        ("a floating IP that is in use outside this namespace".into(), "Remove it from the Service".into())
    } else {
        return Translation::UnlessLocal;
    };
    let cause = format!("External IP {address} is {what}, so Kuryr does not serve it, though a kube-proxy would");
    Translation::Nowhere { cause, remedy }
}

/// Returns the external IPs that the nodes translate, and the subset that may also be a node's own address.
pub fn served_addresses(
    service: &Service,
    grants: &Grants,
    used: &UsedAddresses<'_>,
    notices: &mut Notices,
) -> (Vec<IpAddr>, Vec<IpAddr>) {
    if service.spec.external_ips.len() > MAX_EXTERNAL_IPS {
        notices.add(NOT_HONOURED, format!("The nodes serve only the first {MAX_EXTERNAL_IPS} externalIPs."));
    }
    let mut served = Vec::new();
    let mut granted = Vec::new();
    for &address in service.spec.external_ips.iter().take(MAX_EXTERNAL_IPS) {
        match translation(address, service.namespace(), grants, used) {
            Translation::Everywhere => {
                served.push(address);
                granted.push(address);
            }
            Translation::UnlessLocal => served.push(address),
            Translation::Nowhere { cause, remedy } => notices.add(NOT_GRANTED, format!("{cause}. {remedy}.")),
        }
    }
    (served, granted)
}
