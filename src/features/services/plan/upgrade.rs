//! Finds the Services that an upgrade from 11.0.0 affects, for `kuryrctl migrate check`. They either name an address
//! that is not theirs, or ask for a restriction that 11.0.0 ignored.
//!
//! It applies the same rules as the controller, and compares the result with what the KuryrLoadBalancers say is served.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;

use super::admission::grants_with_kube_proxy;
use super::annotations::{INTERNAL_ANNOTATION, read_annotations};
use super::exposure::{is_internal, is_ours_to_publish, requested_source_ranges};
use super::external_ips::{Translation, UsedAddresses, api_servers, translation};
use crate::api::hosts::Hosts;
use crate::api::kuryr_load_balancer::{Allocation, KuryrLoadBalancer, MemberEntry, PublicIp};
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::neutron::FloatingIp;
use crate::api::notices::Notices;
use crate::api::pod::Pod;
use crate::api::service::{EndpointSlice, Service};
use crate::config::{Balancers, Grants};
use crate::shared::load_balancer::plan::endpoints::{NODE_ENDPOINT_REMEDY, forbidden_node_endpoint, host_network_node};
use crate::shared::load_balancer::plan::provider::OVN;
use crate::shared::plan::grants::{NamespaceGrants, grant_remedy};
use crate::shared::plan::upgrade::Change;

/// Every object of each kind in the cluster.
pub struct ClusterState<'a> {
    pub services: &'a [Service],
    pub slices: &'a [EndpointSlice],
    pub pods: &'a [Pod],
    pub nodes: &'a [Node],
    pub kuryr_nodes: &'a [KuryrNode],
    pub kuryr_lbs: &'a [KuryrLoadBalancer],
    /// The floating IPs in the load balancers' projects.
    pub floating_ips: &'a [FloatingIp],
    /// The subnets of pods and of cluster IPs.
    pub ranges: &'a [IpNet],
    pub grants: &'a Grants,
    pub settings: &'a Balancers,
}

type EffectAndRemedy = (String, String);

/// Returns the changes, sorted by Service. Most of a Service's entries disappear once the upgraded controller has
/// updated its KuryrLoadBalancer.
pub fn affected_services(cluster: &ClusterState<'_>) -> Vec<Change> {
    let kuryr_nodes: HashMap<_, _> = cluster.kuryr_nodes.iter().map(|it| (it.name(), it)).collect();
    let hosts = Hosts::new(cluster.nodes.iter().map(|node| (node, kuryr_nodes.get(&*node.key().name).copied())));
    let kuryr_lbs: HashMap<_, _> = cluster.kuryr_lbs.iter().map(|kuryr_lb| (kuryr_lb.key(), kuryr_lb)).collect();
    let api_servers = api_servers(cluster.slices.iter());
    let mut affected = BTreeSet::new();
    for service in cluster.services.iter().filter(|service| service.is_proxied()) {
        let Some(kuryr_lb) = kuryr_lbs.get(&service.key()).filter(|kuryr_lb| kuryr_lb.is_for(service)) else {
            continue;
        };
        let changes = [
            cluster.external_ips(service, kuryr_lb, &hosts, &api_servers),
            cluster.endpoints(service, kuryr_lb, &hosts),
            cluster.floating_ip(service, kuryr_lb),
        ];
        let entry = |(effect, remedy)| Change::new("Service", &service.key(), effect, remedy);
        affected.extend(changes.into_iter().flatten().map(entry));
    }
    affected.into_iter().collect()
}

/// Returns the Services whose external IPs the admission policy would reject where kube-proxy runs. Such Services need
/// not have a KuryrLoadBalancer.
pub fn ungranted_with_kube_proxy<'a>(
    services: impl Iterator<Item = &'a Service>,
    floating_ips: &[FloatingIp],
    grants: &Grants,
) -> Vec<Change> {
    let list = &grants_with_kube_proxy(grants);
    let change = |(service, address): (&Service, IpAddr)| {
        let is_floating = floating_ips.iter().any(|ip| ip.floating_ip_address == address);
        let remedy =
            grant_remedy(service.namespace(), address, if is_floating { "floating_ips" } else { "node_addresses" });
        let effect = format!(
            "Where kube-proxy runs, it goes on serving external IP {address}, but a tenant cannot name that address \
             anew or add a port on it"
        );
        Change::new("Service", &service.key(), effect, remedy)
    };
    services
        .flat_map(|service| service.spec.external_ips.iter().map(move |address| (service, *address)))
        .filter(|(service, address)| {
            !NamespaceGrants { list, namespace: service.namespace() }.has_name(&address.to_string())
        })
        .map(change)
        .collect()
}

impl ClusterState<'_> {
    fn external_ips(
        &self,
        service: &Service,
        kuryr_lb: &KuryrLoadBalancer,
        hosts: &Hosts,
        api_servers: &[IpAddr],
    ) -> Vec<EffectAndRemedy> {
        let namespace = service.namespace();
        let change = |&address: &IpAddr| {
            let floating_ips = self.floating_ips_outside(namespace);
            let used = UsedAddresses { hosts, api_servers, ranges: self.ranges, floating_ips: &floating_ips };
            match translation(address, namespace, self.grants, &used) {
                Translation::Nowhere { cause, remedy } => Some((cause, remedy)),
                Translation::UnlessLocal if self.floating_ips.iter().all(|ip| ip.floating_ip_address != address) => {
                    let cause = format!("External IP {address} is not served on a node that has that address itself");
                    let remedy = grant_remedy(namespace, address, "node_addresses");
                    Some((cause, format!("If none has, do nothing. {remedy}")))
                }
                _ => None,
            }
        };
        kuryr_lb.spec.external_ips.iter().filter_map(change).collect()
    }

    fn floating_ips_outside(&self, namespace: &str) -> Vec<IpAddr> {
        let others = self.kuryr_lbs.iter().filter(|kuryr_lb| kuryr_lb.key().namespace != namespace);
        others.filter_map(|kuryr_lb| Some(kuryr_lb.status.public_ip.as_ref()?.ip_addr)).collect()
    }

    fn endpoints(&self, service: &Service, kuryr_lb: &KuryrLoadBalancer, hosts: &Hosts) -> Vec<EffectAndRemedy> {
        let served = kuryr_lb.member_addresses().chain(kuryr_lb.spec.relays.iter().map(|relay| relay.to.ip()));
        let on_nodes = BTreeSet::from_iter(served.filter(|address| hosts.owner_of(*address).is_some()));
        if on_nodes.is_empty() {
            return Vec::new();
        }
        let pods = self.pods.iter().filter(|pod| pod.namespace() == service.namespace());
        let own_nodes = pods.filter_map(host_network_node).collect();
        let slices = self.slices.iter().filter(|slice| slice.service_key() == Some(service.key()));
        let named = slices.flat_map(|slice| &slice.endpoints).map(|it| it.address).filter(|it| on_nodes.contains(it));
        let causes = named.filter_map(|address| forbidden_node_endpoint(address, service, hosts, &own_nodes));
        causes.map(|cause| (cause, NODE_ENDPOINT_REMEDY.into())).collect()
    }

    /// Says why a Service of type LoadBalancer loses the floating IP that leads to it, for good or for a while.
    fn lost_address(&self, service: &Service, kuryr_lb: &KuryrLoadBalancer, ip: &PublicIp) -> Option<EffectAndRemedy> {
        let address = ip.ip_addr;
        let is_ovn = kuryr_lb.provider() == OVN;
        let annotations = read_annotations(service, true, is_ovn, &self.grants.certificates, &mut Notices::default());
        if is_internal(service) == Ok(true) {
            let is_deleted = ip.alloc_method == Allocation::Pool && !annotations.keeps_floating_ip;
            let fate = if is_deleted { "deleted" } else { "detached" };
            let change = format!("Floating IP {address} is {fate}, since the Service is marked as internal");
            return Some((change, format!("To keep it, remove the annotation {INTERNAL_ANNOTATION}")));
        }
        let ranges = requested_source_ranges(service);
        let of_annotations = annotations.unenforceable.into_iter().map(|(_, why)| why);
        if let Some(why) =
            is_internal(service).err().into_iter().chain(ranges.clone().err()).chain(of_annotations).next()
        {
            let (cause, remedy) = why.split_once(". ").unwrap_or((&why, ""));
            return Some((format!("Floating IP {address} is detached, since {cause}"), remedy.into()));
        }
        let has_endpoint_members = !kuryr_lb.own_members().all(MemberEntry::is_node);
        (is_ovn && has_endpoint_members && ranges.is_ok_and(|ranges| !ranges.is_empty())).then(|| {
            let change = format!("Floating IP {address} is detached until the nodes enforce loadBalancerSourceRanges");
            (change, "Upgrade the nodes right after the controller, or remove the field until you have".into())
        })
    }

    fn floating_ip(&self, service: &Service, kuryr_lb: &KuryrLoadBalancer) -> Vec<EffectAndRemedy> {
        let attached = kuryr_lb.status.public_ip.as_ref().filter(|_| !kuryr_lb.status.is_detached);
        let is_published = is_ours_to_publish(service, self.settings);
        if let Some(change) = attached.filter(|_| is_published).and_then(|ip| self.lost_address(service, kuryr_lb, ip))
        {
            return vec![change];
        }
        let named = match is_published {
            true if is_internal(service) == Ok(false) => Vec::from_iter(service.spec.load_balancer_ip.parse().ok()),
            true => Vec::new(),
            false => service.spec.external_ips.clone(),
        };
        let granted = NamespaceGrants { list: &self.grants.floating_ips, namespace: service.namespace() };
        let existing = self.floating_ips.iter().filter(|ip| ip.mark().is_none()).map(|ip| ip.floating_ip_address);
        let change = |address: IpAddr| {
            let change = match attached.is_some_and(|ip| ip.ip_addr == address) {
                true => format!("Floating IP {address} stays, but a Service that is made anew does not get it"),
                false => format!("Floating IP {address} is not attached, even when it is free"),
            };
            (change, grant_remedy(service.namespace(), address, "floating_ips"))
        };
        existing.filter(|it| named.contains(it) && !granted.has_name(&it.to_string())).map(change).collect()
    }
}
