//! Collects from the caches what the planner needs to know about each backend's Service.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use crate::api::ObjectKey;
use crate::api::hosts::Hosts;
use crate::api::service::{EndpointSlice, Protocol, Service};
use crate::features::ingress::plan::desired::BackendService;
use crate::features::policy::plan::Plan;
use crate::framework::caches::Caches;
use crate::shared::load_balancer::plan::endpoints::{forbidden_node_endpoint, host_network_node};

pub struct Backends<'a> {
    caches: &'a Caches,
    vip: IpAddr,
    /// The plan of the NetworkPolicies, if Services use a proxy such as Amphora. Every pod's security groups then allow
    /// the load balancers' subnet, so the policies must be enforced at the load balancer.
    policy_plan: Option<&'a Plan>,
    nodes: Hosts,
}

impl<'a> Backends<'a> {
    pub fn new(caches: &'a Caches, vip: IpAddr, policy_plan: Option<&'a Plan>) -> Self {
        Self { caches, vip, policy_plan, nodes: caches.hosts() }
    }

    pub fn backend_service(&self, key: &ObjectKey) -> Option<BackendService> {
        let service = self.caches.services.get(key)?;
        let relays = self.caches.kuryr_load_balancers.get(key).map(|it| it.spec.relays.clone()).unwrap_or_default();
        let slices = self.caches.endpoint_slices.by_index(&key.to_string());
        let closed_ports = self.closed_ports(&service, &slices);
        let refused = self.forbidden_endpoints(&service, &slices);
        Some(BackendService { service, slices, relays, closed_ports, refused })
    }

    fn closed_ports(&self, service: &Service, slices: &[Arc<EndpointSlice>]) -> BTreeSet<u16> {
        let Some(plan) = self.policy_plan else { return BTreeSet::new() };
        let all = &self.caches.network_policies;
        let key = service.key();
        // We cannot tell which clients a headless Service allows, so any ingress policy that may apply closes all its
        // ports. EndpointSlices that were written by hand may lead to any namespace, and then every policy counts.
        let stays_in_namespace = slices.iter().all(|slice| slice.follows_selector);
        let policies = if stays_in_namespace { all.by_index(&key.namespace) } else { all.all() };
        let is_unknown = !service.is_proxied() && policies.iter().any(|policy| policy.ingress.is_some());
        let allowed_clients = |port| plan.allowed_clients.get(&key)?.get(&(Protocol::Tcp, port));
        let keeps_out =
            |port| allowed_clients(port).is_some_and(|admitted| !admitted.iter().any(|it| it.contains(&self.vip)));
        service.spec.ports.iter().map(|it| it.port).filter(|port| is_unknown || keeps_out(*port)).collect()
    }

    fn forbidden_endpoints(&self, service: &Service, slices: &[Arc<EndpointSlice>]) -> BTreeMap<IpAddr, String> {
        let addresses = slices.iter().flat_map(|slice| &slice.endpoints).map(|endpoint| endpoint.address);
        let on_nodes = Vec::from_iter(addresses.filter(|address| self.nodes.owner_of(*address).is_some()));
        if on_nodes.is_empty() {
            return BTreeMap::new();
        }
        let pods = self.caches.pods.by_index(service.namespace());
        let own_nodes = pods.iter().filter_map(|pod| host_network_node(pod)).collect();
        let refusal = |address| Some((address, forbidden_node_endpoint(address, service, &self.nodes, &own_nodes)?));
        on_nodes.into_iter().filter_map(refusal).collect()
    }
}
