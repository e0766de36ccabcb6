//! Computes the desired state of a Service's load balancer, with a notice for each request that cannot be met.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::Serialize;
use serde_json::json;

use super::annotations::{CLIENT_TIMEOUT_ANNOTATION, MEMBER_TIMEOUT_ANNOTATION};
use super::capabilities::Capabilities;
use super::exposure::{floating_ip, source_ranges};
use super::external_ips::{UsedAddresses, served_addresses};
use super::members::members;
use super::notices::report_for_nodes;
use super::size::{MAX_PORTS, limit_members};
use crate::api::event::{ADDRESS_SKIPPED, NOT_HONOURED};
use crate::api::hosts::Hosts;
use crate::api::kuryr_load_balancer::Relay;
use crate::api::notices::Notices;
use crate::api::octavia::{Persistence, Vip};
use crate::api::pod_network::PodSubnet;
use crate::api::prefixes::intersect;
use crate::api::service::{DEFAULT_AFFINITY_SECONDS, EndpointSlice, Protocol, Service, ServicePort};
use crate::api::{Id, digest};
use crate::config::{Grants, Services};
use crate::features::policy::plan::AllowedClients;
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::shared::load_balancer::plan::provider::Provider;

pub const MEMBER_SKIPPED: &str = "KuryrSkipMember";

const MAX_OVN_AFFINITY_SECONDS: u32 = 65_535;

pub struct Inputs<'a> {
    pub service: &'a Service,
    pub slices: &'a [&'a EndpointSlice],
    pub settings: &'a Services,
    pub grants: &'a Grants,
    pub capabilities: &'a Capabilities,
    pub project: Option<&'a Id>,
    /// The ranges that contain the addresses of all pods.
    pub pod_ranges: &'a [IpNet],
    /// At least those pod subnets that contain an endpoint.
    pub pod_subnets: &'a [PodSubnet],
    /// The subnets that backend pods chose in their pod options, and that are not attached to the pods' router.
    pub unrouted: &'a [IpNet],
    /// The clients that the backends' NetworkPolicies allow. A proxy must enforce that, since it hides client
    /// addresses.
    pub allowed_clients: &'a AllowedClients,
    pub hosts: &'a Hosts,
    pub api_servers: &'a [IpAddr],
    /// The nodes on which the Service's namespace runs a `hostNetwork` pod.
    pub own_nodes: &'a BTreeSet<&'a str>,
    /// The floating IPs of other namespaces and of IngressClasses. Only a Service with `externalIPs` needs them.
    pub floating_ips_outside: &'a [IpAddr],
    pub tags: &'a [String],
}

#[derive(Clone, Debug, Serialize)]
pub struct DesiredLoadBalancer {
    pub name: String,
    pub project: Option<Id>,
    pub tags: Vec<String>,
    pub provider: Provider,
    /// Empty if the Service cannot have a load balancer.
    pub vips: Vec<Vip>,
    pub persistence: Option<Persistence>,
    pub client_timeout: Option<u32>,
    pub member_timeout: Option<u32>,
    /// The clients that may use the floating IP, plus the cluster's own ranges. An empty set allows every client.
    pub source_ranges: BTreeSet<IpNet>,
    pub listeners: Vec<DesiredListener>,
    pub relays: Vec<Relay>,
    /// The `externalIPs` that the nodes translate.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub external_ips: Vec<IpAddr>,
    /// The subset of `external_ips` that is granted even if it is a node's own address.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub node_addresses: Vec<IpAddr>,
    pub floating_ip: FloatingIpSpec,
    pub notices: Notices,
}

/// A listener and its pool.
#[derive(Clone, Debug, Serialize)]
pub struct DesiredListener {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    /// An empty set allows every client.
    pub allowed_cidrs: BTreeSet<IpNet>,
    pub members: BTreeMap<SocketAddr, DesiredMember>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DesiredMember {
    pub name: String,
    pub subnet: Id,
}

impl DesiredLoadBalancer {
    /// Whether a listener of this protocol, as Octavia names it, has idle timeouts.
    pub fn has_timeouts(&self, protocol: &str) -> bool {
        protocol == Protocol::Tcp.name() && !self.provider.is_ovn()
    }

    /// Hashes the desired state, together with the other fields of the Service that affect its KuryrLoadBalancer or its
    /// status.
    pub fn digest(&self, service: &Service) -> String {
        let node_ports: Vec<_> = service.spec.ports.iter().map(|port| port.node_port).collect();
        digest(&json!([
            self,
            service.uid(),
            service.spec.r#type,
            service.spec.external_ips,
            node_ports,
            service.published
        ]))
    }
}

pub fn desired_load_balancer(inputs: &Inputs<'_>) -> DesiredLoadBalancer {
    let Inputs { service, capabilities, settings, .. } = inputs;
    let name = service.key().to_string();
    let mut notices = Notices::default();
    let mut relays = Vec::new();
    let vips = vips(inputs, &mut notices);
    let source_ranges = source_ranges(inputs, &vips);
    let subnets = inputs.pod_subnets.iter().map(|it| it.cidr).chain(capabilities.subnets.iter().map(|(_, it)| *it));
    let ranges = Vec::from_iter(inputs.pod_ranges.iter().copied().chain(subnets));
    let Inputs { hosts, api_servers, floating_ips_outside: floating_ips, .. } = *inputs;
    let used = UsedAddresses { hosts, api_servers, ranges: &ranges, floating_ips };
    let (external_ips, node_addresses) = served_addresses(service, inputs.grants, &used, &mut notices);
    report_for_nodes(service, inputs.slices, settings, hosts, inputs.own_nodes, &mut notices);
    if service.spec.ports.len() > MAX_PORTS {
        notices.add(NOT_HONOURED, format!("Only the first {MAX_PORTS} ports are served. Split the Service."));
    }
    let mut listeners = Vec::new();
    for port in service.spec.ports.iter().take(MAX_PORTS) {
        if port.protocol == Protocol::Sctp && !capabilities.provider.has_sctp {
            notices.add(NOT_HONOURED, format!("SCTP port {} is not served: that needs Octavia API 2.23.", port.port));
            continue;
        }
        listeners.push(DesiredListener {
            name: format!("{name}:{}:{}", port.protocol, port.port),
            protocol: port.protocol,
            port: port.port,
            allowed_cidrs: allowed_cidrs(inputs, port, &source_ranges),
            members: vips.iter().flat_map(|vip| members(inputs, port, vip, &mut relays, &mut notices)).collect(),
        });
    }
    report_ignored_fields(inputs, &mut notices);
    let mut desired = DesiredLoadBalancer {
        project: inputs.project.cloned(),
        tags: inputs.tags.to_vec(),
        provider: capabilities.provider.clone(),
        persistence: persistence(inputs, &mut notices),
        client_timeout: timeout(inputs, CLIENT_TIMEOUT_ANNOTATION, settings.balancers.client_timeout, &mut notices),
        member_timeout: timeout(inputs, MEMBER_TIMEOUT_ANNOTATION, settings.balancers.member_timeout, &mut notices),
        floating_ip: floating_ip(inputs, &vips, &mut notices),
        name,
        vips,
        source_ranges,
        listeners,
        relays,
        external_ips,
        node_addresses,
        notices,
    };
    limit_members(&mut desired);
    desired
}

fn vips(Inputs { service, capabilities, .. }: &Inputs<'_>, notices: &mut Notices) -> Vec<Vip> {
    let mut vips = Vec::new();
    for &ip_address in &service.spec.cluster_ips {
        let why = match capabilities.subnet_containing(ip_address) {
            None => "it is in no subnet of [neutron_defaults] service_subnet. Name a subnet that holds it",
            Some(_) if !vips.is_empty() && !capabilities.provider.has_dual_stack => "dual stack needs Octavia API 2.26",
            Some(subnet) => {
                vips.push(Vip { ip_address, subnet_id: subnet.clone() });
                continue;
            }
        };
        notices.add(ADDRESS_SKIPPED, format!("Cluster IP {ip_address} gets no load balancer: {why}."));
    }
    vips
}

fn allowed_cidrs(inputs: &Inputs<'_>, port: &ServicePort, source_ranges: &BTreeSet<IpNet>) -> BTreeSet<IpNet> {
    match inputs.allowed_clients.get(&(port.protocol, port.port)).filter(|_| !inputs.capabilities.provider.is_ovn()) {
        None => source_ranges.clone(),
        Some(allowed) if source_ranges.is_empty() => allowed.clone(),
        // Both sets contain the cluster IP, so the result is never empty, which would allow every client.
        Some(allowed) => intersect(allowed, source_ranges),
    }
}

fn persistence(
    Inputs { service, capabilities, settings, .. }: &Inputs<'_>,
    notices: &mut Notices,
) -> Option<Persistence> {
    let seconds = service.affinity_seconds()?;
    let persistence_timeout = capabilities.provider.is_ovn().then_some(seconds.min(MAX_OVN_AFFINITY_SECONDS));
    let has_other_clients = service.spec.r#type == "LoadBalancer" || !settings.socket_hooks;
    if has_other_clients && persistence_timeout.unwrap_or(DEFAULT_AFFINITY_SECONDS) != seconds {
        let kept = persistence_timeout.map_or("as long as it sees fit".into(), |most| format!("{most} s at most"));
        notices.add(
            NOT_HONOURED,
            format!("The load balancer ignores the affinity's timeoutSeconds: it keeps a client for {kept}."),
        );
    }
    Some(Persistence { r#type: "SOURCE_IP".into(), persistence_timeout })
}

/// Returns an idle timeout in milliseconds, from the annotation or else from kuryr.conf. `None` leaves it to Octavia.
fn timeout(inputs: &Inputs<'_>, annotation: &str, configured: Option<u32>, notices: &mut Notices) -> Option<u32> {
    let is_ovn = inputs.capabilities.provider.is_ovn();
    let why = match inputs.service.annotation(annotation).map(|text| text.trim().parse::<i32>()) {
        None | Some(Ok(0)) => None,
        Some(_) if is_ovn => Some("the OVN provider has no idle timeouts"),
        Some(Ok(milliseconds @ 1..)) => return Some(milliseconds.unsigned_abs()),
        Some(_) => Some("it must be a number of milliseconds"),
    };
    if let Some(why) = why {
        notices.add(NOT_HONOURED, format!("The annotation {annotation} is ignored: {why}."));
    }
    configured.filter(|_| !is_ovn)
}

/// Reports the fields that only the nodes can honour, if the Service has clients that go through its load balancer
/// although they are in the cluster or are its intended users.
fn report_ignored_fields(Inputs { service, slices, settings, .. }: &Inputs<'_>, notices: &mut Notices) {
    let spec = &service.spec;
    let has_hints = slices.iter().flat_map(|slice| &slice.endpoints).any(|endpoint| endpoint.hints.is_some());
    let calls = match spec.ports.iter().any(|port| port.protocol == Protocol::Sctp) {
        _ if !settings.socket_hooks => Some("while [kubernetes] socket_hooks is off"),
        has_sctp => has_sctp.then_some("for SCTP"),
    };
    let floating = (spec.r#type == "LoadBalancer").then_some("for the floating IP");
    for (is_set, field, calls) in [
        (spec.external_traffic_policy == "Local", "externalTrafficPolicy: Local", floating),
        (spec.internal_traffic_policy == "Local", "internalTrafficPolicy: Local", calls),
        (has_hints, "trafficDistribution or the topology mode", calls),
    ] {
        if let Some(calls) = calls.filter(|_| is_set) {
            notices
                .add(NOT_HONOURED, format!("{field} is ignored {calls}: Octavia spreads traffic over all backends."));
        }
    }
}
