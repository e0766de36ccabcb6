//! Computes the desired state of a Service's load balancer, with a notice for each request that cannot be met.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::Serialize;
use serde_json::json;

use super::annotations::{Annotations, ListenerSettings, PREFIX, read_annotations};
use super::capabilities::Capabilities;
use super::cloud_provider::is_moving_over;
use super::exposure::{floating_ip, is_ours_to_publish, listener_ranges, needs_nodes_for_ranges};
use super::external_ips::{UsedAddresses, served_addresses};
use super::floating_source::FloatingSource;
use super::members::{endpoint_members, with_subnets};
use super::node_members::{MemberKind, NodeMembers};
use super::notices::report_for_nodes;
use super::size::{MAX_PORTS, limit_members};
use crate::api::event::{ADDRESS_SKIPPED, NOT_HONOURED};
use crate::api::hosts::Hosts;
use crate::api::kuryr_load_balancer::{KuryrLoadBalancer, NODE_MEMBER_PREFIX, Relay};
use crate::api::notices::Notices;
use crate::api::octavia::{LoadBalancer, Persistence, Probes, Vip};
use crate::api::pod_network::PodSubnet;
use crate::api::prefixes::intersect;
use crate::api::service::{DEFAULT_AFFINITY_SECONDS, EndpointSlice, Protocol, Service, ServicePort};
use crate::api::{Id, digest};
use crate::config::{Grants, Services};
use crate::features::policy::plan::Restrictions;
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::shared::load_balancer::plan::provider::{NO_AFFINITY, NO_DUAL_STACK, NO_MONITORS, Provider};

const MAX_OVN_AFFINITY_SECONDS: u32 = 65_535;

pub struct Inputs<'a> {
    pub service: &'a Service,
    pub slices: &'a [&'a EndpointSlice],
    pub kuryr_lb: Option<&'a KuryrLoadBalancer>,
    pub settings: &'a Services,
    pub grants: &'a Grants,
    pub capabilities: &'a Capabilities,
    pub project: Option<&'a Id>,
    /// The ranges that contain the addresses of all pods.
    pub pod_ranges: &'a [IpNet],
    /// At least those pod subnets that contain an endpoint.
    pub pod_subnets: &'a [PodSubnet],
    pub backends: &'a BackendPods,
    pub restrictions: &'a Restrictions,
    pub hosts: &'a Hosts,
    pub api_servers: &'a [IpAddr],
    /// The nodes on which the Service's namespace runs a `hostNetwork` pod.
    pub own_nodes: &'a BTreeSet<&'a str>,
    /// The floating IPs of other namespaces and of IngressClasses. Only a Service with `externalIPs` needs them.
    pub floating_ips_outside: &'a [IpAddr],
    pub tags: &'a [String],
}

/// How the Service's pods differ from ordinary ones.
#[derive(Clone, Debug, Default)]
pub struct BackendPods {
    /// The subnets that they chose in their pod options, and that are not attached to the pods' router.
    pub unrouted: Vec<IpNet>,
    /// Whether any has chosen its security groups.
    pub have_own_groups: bool,
    /// Whether any has a network stack of its own, as under Kata.
    pub have_own_stack: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct DesiredLoadBalancer {
    pub name: String,
    pub project: Option<Id>,
    pub tags: Vec<String>,
    pub provider: Provider,
    pub flavor: Option<Id>,
    pub zone: Option<String>,
    /// Empty if the Service cannot have a load balancer.
    pub vips: Vec<Vip>,
    /// The Service's own listeners come first, and then those of the Services that share its floating IP.
    pub listeners: Vec<DesiredListener>,
    pub relays: Vec<Relay>,
    /// The `externalIPs` that the nodes translate.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub external_ips: Vec<IpAddr>,
    /// The subset of `external_ips` that is granted even if it is a node's own address.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub node_addresses: Vec<IpAddr>,
    /// These two go into the KuryrLoadBalancer's spec, for the nodes.
    pub keeps_clients: bool,
    pub changes_traffic: bool,
    pub floating_ip: FloatingIpSpec,
    /// If this is set, it decides about the floating IP in place of `floating_ip`.
    pub floating_source: Option<FloatingSource>,
    /// Whether a floating IP that Kuryr has allocated outlasts the Service.
    pub keeps_floating_ip: bool,
    /// Whether the Service is being taken over from cloud-provider-openstack.
    pub is_moving_over: bool,
    /// The name that the Service's status shows in place of its address.
    pub hostname: Option<String>,
    pub notices: Notices,
}

/// A listener and its pool.
#[derive(Clone, Debug, Serialize)]
pub struct DesiredListener {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    /// An empty set allows every client, here and in `source_ranges`.
    pub allowed_cidrs: BTreeSet<IpNet>,
    /// The clients that may use the floating IP, plus the cluster's own ranges. `allowed_cidrs` lies within these.
    pub source_ranges: BTreeSet<IpNet>,
    /// It is `None` if the listener has no such settings, which is so on the OVN provider and for UDP and SCTP.
    pub settings: Option<ListenerSettings>,
    pub proxy_protocol: Option<&'static str>,
    pub algorithm: &'static str,
    pub persistence: Option<Persistence>,
    pub probes: Option<Probes>,
    pub members: BTreeMap<SocketAddr, DesiredMember>,
    /// Further targets that would answer. A member among them is removed only after the new ones are there. They are
    /// not in the digest, so that a rollout behind the nodes causes no call to OpenStack.
    #[serde(skip)]
    pub still_serving: BTreeSet<SocketAddr>,
    /// The nodes that have a backend, if only a terminating one. Such a node finishes its calls after it is removed.
    #[serde(skip)]
    pub finishing: BTreeSet<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DesiredMember {
    pub name: String,
    pub subnet: Id,
}

impl DesiredListener {
    /// Returns the protocol of the listener, as Octavia names it.
    pub fn listener_protocol(&self) -> &'static str {
        match &self.settings {
            Some(settings) if settings.certificate.is_some() => "TERMINATED_HTTPS",
            Some(settings) if settings.adds_forwarded_for => "HTTP",
            _ => self.protocol.name(),
        }
    }

    pub fn pool_protocol(&self) -> &'static str {
        let is_http = self.listener_protocol() != self.protocol.name();
        self.proxy_protocol.unwrap_or(if is_http { "HTTP" } else { self.protocol.name() })
    }

    /// Returns the listener as another Service's load balancer needs it, which serves it only on a floating IP.
    pub fn for_ipv4(&self) -> Self {
        let mut listener = self.clone();
        listener.members.retain(|target, _| target.is_ipv4());
        listener.allowed_cidrs.retain(|range| range.addr().is_ipv4());
        listener.source_ranges.retain(|range| range.addr().is_ipv4());
        listener
    }
}

impl DesiredLoadBalancer {
    /// Returns the plan for a Service that must wait until the floating IP that it names is released.
    pub fn awaiting_floating_ip(mut self) -> Self {
        if matches!(self.floating_ip, FloatingIpSpec::Exactly(_)) {
            self.floating_ip = FloatingIpSpec::Unchanged;
        }
        self
    }

    /// Whether a new load balancer gets its floating IP while the OVN provider is still adding the first member, which
    /// saves seconds. For the reasons at [`may_publish_during`](super::steps::may_publish_during), there must be only
    /// one protocol, and a further member that is left out of the create call.
    pub fn is_published_early(&self) -> bool {
        let has_one_protocol = self.listeners.is_sorted_by(|a, b| a.protocol == b.protocol);
        let members = self.listeners.iter().flat_map(|it| it.members.keys()).filter(|target| target.is_ipv4());
        self.floating_ip.is_requested()
            && self.provider.is_ovn()
            && !self.is_moving_over
            && has_one_protocol
            && members.count() > 1
    }

    /// Adds a notice for each setting that the load balancer lacks, and that Octavia takes only when it creates one.
    pub fn report_fixed_settings(&mut self, balancer: &LoadBalancer) {
        let flavor = ("flavor-id", self.flavor.as_ref().map(Id::as_str), &balancer.flavor_id);
        for (name, wanted, actual) in [flavor, ("availability-zone", self.zone.as_deref(), &balancer.availability_zone)]
        {
            if wanted.is_some() && wanted != actual.as_deref() {
                let why = "Octavia cannot change that. To rebuild the load balancer, with a short outage, delete the \
                           Service's KuryrLoadBalancer";
                self.notices.add_about(NOT_HONOURED, &format!("{PREFIX}{name}"), why);
            }
        }
    }

    /// Drops the members in the family of a cluster IP that Octavia lists for the load balancer, but does not serve.
    pub fn drop_family_of(&mut self, unserved: IpAddr) {
        for listener in &mut self.listeners {
            listener.members.retain(|target, _| target.is_ipv4() != unserved.is_ipv4());
            listener.still_serving.retain(|target| target.is_ipv4() != unserved.is_ipv4());
        }
        let text = format!(
            "Only the nodes serve cluster IP {unserved}, and its load balancer does not: {NO_DUAL_STACK}. Once the \
             cloud has that, delete the Service's KuryrLoadBalancer."
        );
        self.notices.add(ADDRESS_SKIPPED, text);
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
            service.published,
            service.load_balancer_ips
        ]))
    }
}

pub fn desired_load_balancer(inputs: &Inputs<'_>) -> DesiredLoadBalancer {
    let Inputs { service, capabilities, settings, .. } = inputs;
    let mut notices = Notices::default();
    let vips = vips(inputs, &mut notices);
    let is_published = is_ours_to_publish(service, &settings.balancers);
    let is_ovn = capabilities.provider.is_ovn();
    let mut annotations = read_annotations(service, is_published, is_ovn, &inputs.grants.certificates, &mut notices);
    if !capabilities.provider.has_health_monitors() && annotations.probes.take().is_some() {
        notices.add_about(NOT_HONOURED, &format!("{PREFIX}enable-health-monitor"), NO_MONITORS);
    }
    if is_ovn && inputs.restrictions.needs_client_addresses && annotations.probes.take().is_some() {
        let why = "the backends' NetworkPolicies would refuse OVN's probes. Remove the annotation";
        notices.add_about(NOT_HONOURED, &format!("{PREFIX}enable-health-monitor"), why);
    }
    let nodes = is_published.then(|| {
        NodeMembers::new(inputs, &vips, &annotations.node_selector, needs_nodes_for_ranges(inputs), &mut notices)
    });
    let kind = nodes.as_ref().map_or(MemberKind::Endpoints(""), |nodes| nodes.kind);
    let subnets = inputs.pod_subnets.iter().map(|it| it.cidr).chain(capabilities.subnets.iter().map(|(_, it)| *it));
    let ranges = Vec::from_iter(inputs.pod_ranges.iter().copied().chain(subnets));
    let Inputs { hosts, api_servers, floating_ips_outside: floating_ips, .. } = *inputs;
    let used = UsedAddresses { hosts, api_servers, ranges: &ranges, floating_ips };
    let (external_ips, node_addresses) = served_addresses(service, inputs.grants, &used, &mut notices);
    report_for_nodes(service, inputs.slices, settings, hosts, inputs.own_nodes, &mut notices);
    let mut relays = Vec::new();
    let listeners = listeners(inputs, &vips, &annotations, nodes.as_ref(), &mut relays, &mut notices);
    report_ignored_fields(inputs, &annotations, &mut notices);
    let mut floating_notices = Notices::default();
    let floating_ip = floating_ip(inputs, &vips, &annotations, kind, &mut floating_notices);
    // A Service that names its network needs no `external_svc_net`.
    let is_unnamed = matches!(floating_ip, FloatingIpSpec::Any(_) | FloatingIpSpec::Keep)
        && service.spec.load_balancer_ip.is_empty()
        && vips.iter().any(|vip| vip.ip_address.is_ipv4());
    let floating_source = annotations.floating_source.clone().filter(|_| is_unnamed);
    if floating_source.is_none() || capabilities.external.is_ok() {
        notices.merge(floating_notices);
    }
    let mut desired = DesiredLoadBalancer {
        name: service.key().to_string(),
        project: inputs.project.cloned(),
        tags: inputs.tags.to_vec(),
        provider: capabilities.provider.clone(),
        keeps_clients: kind == MemberKind::NodesOfBackends,
        changes_traffic: annotations.changes_traffic(),
        is_moving_over: is_moving_over(service, &settings.balancers),
        keeps_floating_ip: annotations.keeps_floating_ip,
        flavor: annotations.flavor,
        zone: annotations.zone,
        hostname: annotations.hostname,
        floating_ip,
        floating_source,
        vips,
        listeners,
        relays,
        external_ips,
        node_addresses,
        notices,
    };
    limit_members(&mut desired);
    desired
}

fn listeners(
    inputs: &Inputs<'_>,
    vips: &[Vip],
    annotations: &Annotations,
    nodes: Option<&NodeMembers<'_>>,
    relays: &mut Vec<Relay>,
    notices: &mut Notices,
) -> Vec<DesiredListener> {
    let Inputs { service, capabilities: Capabilities { provider, .. }, settings, .. } = inputs;
    let source_ranges = listener_ranges(inputs, vips);
    let persistence = persistence(inputs, notices);
    let proxy_settings = ListenerSettings {
        client_timeout: annotations.listener.client_timeout.or(settings.balancers.client_timeout),
        member_timeout: annotations.listener.member_timeout.or(settings.balancers.member_timeout),
        ..annotations.listener.clone()
    };
    if service.spec.ports.len() > MAX_PORTS {
        notices.add(NOT_HONOURED, format!("Only the first {MAX_PORTS} ports are served. Split the Service."));
    }
    let mut listeners = Vec::new();
    for port in service.spec.ports.iter().take(MAX_PORTS) {
        if port.protocol == Protocol::Sctp && !provider.has_sctp {
            notices.add(NOT_HONOURED, format!("SCTP port {} is not served: that needs Octavia API 2.23.", port.port));
            continue;
        }
        let mut probes = annotations.probes;
        if port.protocol == Protocol::Sctp && provider.is_ovn() && probes.take().is_some() {
            let text =
                format!("{PREFIX}enable-health-monitor does not apply to SCTP ports: the OVN provider lacks that.");
            notices.add(NOT_HONOURED, text);
        }
        // The relays are needed whatever the members are, because an Ingress may lead to the same endpoints.
        let endpoints = BTreeMap::from_iter(vips.iter().flat_map(|vip| endpoint_members(inputs, port, vip, relays)));
        let mut still_serving = nodes.map(|nodes| nodes.able_to_serve(port)).unwrap_or_default();
        let members = match nodes.filter(|nodes| !matches!(nodes.kind, MemberKind::Endpoints(_))) {
            Some(nodes) => {
                still_serving.extend(endpoints.into_keys());
                nodes.of_port(port).into_iter().map(|(it, node)| (it, format!("{NODE_MEMBER_PREFIX}{node}"))).collect()
            }
            None => endpoints,
        };
        // OVN sends its probes from a port on the member's own subnet.
        let on_own_subnet = settings.balancers.members_on_own_subnet || (probes.is_some() && provider.is_ovn());
        let is_proxied = port.protocol == Protocol::Tcp && !provider.is_ovn();
        listeners.push(DesiredListener {
            name: format!("{}:{}:{}", service.key(), port.protocol, port.port),
            protocol: port.protocol,
            port: port.port,
            allowed_cidrs: allowed_cidrs(inputs, port, &source_ranges),
            source_ranges: source_ranges.clone(),
            settings: is_proxied.then(|| proxy_settings.clone()),
            proxy_protocol: annotations.proxy_protocol.filter(|_| is_proxied),
            algorithm: annotations.algorithm.unwrap_or(provider.algorithm),
            persistence: persistence.clone(),
            probes,
            members: with_subnets(inputs, members, vips, on_own_subnet, notices),
            still_serving,
            finishing: nodes.map(|nodes| nodes.finishing(port)).unwrap_or_default(),
        });
    }
    listeners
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
    // The OVN provider gives each address a port of its own, and names only the first, which a floating IP needs.
    if capabilities.provider.is_ovn() {
        vips.sort_by_key(|vip| vip.ip_address.is_ipv6());
    }
    vips
}

fn allowed_cidrs(inputs: &Inputs<'_>, port: &ServicePort, source_ranges: &BTreeSet<IpNet>) -> BTreeSet<IpNet> {
    let allowed = inputs.restrictions.allowed_clients.get(&(port.protocol, port.port));
    match allowed.filter(|_| !inputs.capabilities.provider.is_ovn()) {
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
    if !capabilities.provider.has_affinity() {
        let text = format!("Only the nodes honour sessionAffinity, and the load balancer does not: {NO_AFFINITY}.");
        notices.add(NOT_HONOURED, text);
        return None;
    }
    let persistence_timeout = capabilities.provider.is_ovn().then_some(seconds.min(MAX_OVN_AFFINITY_SECONDS));
    let has_other_clients = service.is_load_balancer() || !settings.socket_hooks;
    if has_other_clients && persistence_timeout.unwrap_or(DEFAULT_AFFINITY_SECONDS) != seconds {
        let kept = persistence_timeout.map_or("as long as it sees fit".into(), |most| format!("{most} s at most"));
        notices.add(
            NOT_HONOURED,
            format!("The load balancer ignores the affinity's timeoutSeconds: it keeps a client for {kept}."),
        );
    }
    Some(Persistence { r#type: "SOURCE_IP".into(), persistence_timeout })
}

/// Reports the fields that only the nodes can honour, if the Service has clients that go through its load balancer
/// although they are in the cluster or are its intended users.
fn report_ignored_fields(inputs: &Inputs<'_>, annotations: &Annotations, notices: &mut Notices) {
    let Inputs { service, slices, settings, capabilities, .. } = inputs;
    let spec = &service.spec;
    let has_hints = slices.iter().flat_map(|slice| &slice.endpoints).any(|endpoint| endpoint.hints.is_some());
    let calls = match spec.ports.iter().any(|port| port.protocol == Protocol::Sctp) {
        _ if !settings.socket_hooks => Some("while [kubernetes] socket_hooks is off"),
        has_sctp => has_sctp.then_some("for SCTP"),
    };
    for (is_set, field) in [
        (spec.internal_traffic_policy == "Local", "internalTrafficPolicy: Local"),
        (has_hints, "trafficDistribution or the topology mode"),
    ] {
        if let Some(calls) = calls.filter(|_| is_set) {
            notices
                .add(NOT_HONOURED, format!("{field} is ignored {calls}: Octavia spreads traffic over all backends."));
        }
    }
    let names_client = annotations.proxy_protocol.is_some() || annotations.listener.adds_forwarded_for;
    let is_proxied = is_ours_to_publish(service, &settings.balancers) && !capabilities.provider.is_ovn();
    if service.keeps_client_address() && is_proxied && !names_client {
        let text = format!(
            "With externalTrafficPolicy: Local, the backends see the amphora and not the client. Set \
             {PREFIX}proxy-protocol or {PREFIX}x-forwarded-for."
        );
        notices.add(NOT_HONOURED, text);
    }
}
