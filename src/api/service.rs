//! Services and their EndpointSlices, reduced to what the nodes and the load balancers depend on.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, Serialize};

use super::kuryr_cluster::LoadBalancerUse;
use super::labels::Labels;
use super::{ObjectKey, SharedStr, api_resource, null_as_default, parse_switch};

/// The finalizer that the Python Kuryr put on Services. While it is there, `kubectl delete service` hangs if the
/// controller is stopped.
pub const INHERITED_FINALIZER: &str = "kuryr.openstack.org/service-finalizer";
/// The finalizer that Kubernetes keeps on a Service while a cloud provider has a load balancer for it.
pub const CLOUD_PROVIDER_FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
pub const OUR_CLASS: &str = "kuryr.openstack.org/octavia";
/// Says whether a Service that is not of type LoadBalancer gets a load balancer.
pub const LOAD_BALANCER_ANNOTATION: &str = "kuryr.openstack.org/load-balancer";
/// cloud-provider-openstack records a Service's load balancer here, and lets Services that name the same one share it.
pub const LOAD_BALANCER_ID_ANNOTATION: &str = "loadbalancer.openstack.org/load-balancer-id";
/// The NodePorts that Kubernetes hands out unless its API server is told otherwise.
pub const DEFAULT_NODE_PORTS: RangeInclusive<u16> = 30_000..=32_767;
/// The default timeout of session affinity in Kubernetes, in seconds.
pub const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;
/// The cache keeps only annotations with these prefixes. Others can be large, such as kubectl's copy of the object.
const ANNOTATION_PREFIXES: [&str; 4] =
    ["kuryr.openstack.org/", "openstack.org/kuryr-", "service.beta.kubernetes.io/", "loadbalancer.openstack.org/"];
/// kube-proxy ignores a Service that has one of these labels.
const IGNORE_LABELS: [&str; 2] = ["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"];
const TRIGGER_TIME_ANNOTATION: &str = "endpoints.kubernetes.io/last-change-trigger-time";
const MANAGER_LABEL: &str = "endpointslice.kubernetes.io/managed-by";
const SELECTOR_MANAGER: &str = "endpointslice-controller.k8s.io";
const SERVICE_LABEL: &str = "kubernetes.io/service-name";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// Returns the name as Kubernetes and Octavia write it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }

    /// Returns the name as Neutron and nftables write it.
    pub fn lower_case(self) -> String {
        self.name().to_ascii_lowercase()
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "WholeService")]
pub struct Service {
    pub metadata: ObjectMeta,
    pub spec: ServiceSpec,
    /// The addresses and host names in `status.loadBalancer.ingress`.
    pub published: Vec<String>,
    /// Those of them for which a load balancer delivers packets to the nodes without changing the destination.
    pub load_balancer_ips: Vec<IpAddr>,
    is_ignored: bool,
}
api_resource!(Service, "", "Service", "services", NamespaceResourceScope);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    pub r#type: String,
    /// The list is empty for a headless or ExternalName Service.
    #[serde(rename = "clusterIPs", deserialize_with = "those_that_parse")]
    pub cluster_ips: Vec<IpAddr>,
    #[serde(rename = "externalIPs", deserialize_with = "those_that_parse")]
    pub external_ips: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    /// It is empty if the Service has no selector.
    pub selector: Labels,
    pub session_affinity: String,
    pub session_affinity_config: Option<k8s_openapi::api::core::v1::SessionAffinityConfig>,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: String,
    pub load_balancer_class: Option<String>,
    pub load_balancer_source_ranges: Vec<String>,
    pub allocate_load_balancer_node_ports: Option<bool>,
    pub external_traffic_policy: String,
    pub internal_traffic_policy: String,
    pub health_check_node_port: Option<u16>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    /// A number or a name. The EndpointSlices resolve it to a number.
    pub target_port: serde_json::Value,
    pub node_port: Option<u16>,
}

#[derive(Deserialize)]
struct WholeService {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: ServiceSpec,
    #[serde(default)]
    status: serde_json::Value,
}

impl From<WholeService> for Service {
    fn from(WholeService { mut metadata, spec, status }: WholeService) -> Self {
        metadata.annotations.take_if(|annotations| {
            annotations.retain(|key, _| ANNOTATION_PREFIXES.iter().any(|prefix| key.starts_with(prefix)));
            annotations.is_empty()
        });
        let entries = status["loadBalancer"]["ingress"].as_array().into_iter().flatten();
        let ingress = entries.clone().filter_map(|entry| entry["ip"].as_str().or(entry["hostname"].as_str()));
        let delivered = entries.filter(|entry| entry["ipMode"] != "Proxy");
        Self {
            is_ignored: metadata.labels.iter().flatten().any(|(label, _)| IGNORE_LABELS.contains(&label.as_str())),
            load_balancer_ips: delivered.filter_map(|entry| entry["ip"].as_str()?.parse().ok()).collect(),
            published: ingress.map(Into::into).collect(),
            metadata,
            spec,
        }
    }
}

impl Service {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::of(&self.metadata)
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.metadata.finalizers.iter().flatten().any(|finalizer| finalizer == name)
    }

    pub fn is_load_balancer(&self) -> bool {
        self.spec.r#type == "LoadBalancer"
    }

    /// Whether the Service may ask for a particular floating IP, which another Service may have too.
    pub fn may_name_an_address(&self) -> bool {
        let is_inherited =
            || self.has_finalizer(CLOUD_PROVIDER_FINALIZER) || self.annotation(LOAD_BALANCER_ID_ANNOTATION).is_some();
        self.is_load_balancer() && (!self.spec.load_balancer_ip.is_empty() || is_inherited())
    }

    /// Whether the Service has a cluster IP that is ours to serve.
    pub fn is_proxied(&self) -> bool {
        !self.spec.cluster_ips.is_empty() && !self.is_ignored
    }

    pub fn needs_load_balancer(&self, usage: LoadBalancerUse) -> bool {
        // The socket hooks see no SCTP, and an external IP may be a floating IP.
        let is_needed =
            || self.spec.ports.iter().any(|port| port.protocol == Protocol::Sctp) || !self.spec.external_ips.is_empty();
        let requested = self.annotation(LOAD_BALANCER_ANNOTATION).and_then(parse_switch);
        let is_wanted = match usage {
            LoadBalancerUse::None => false,
            _ if self.is_load_balancer() => true,
            LoadBalancerUse::OnRequest => requested.unwrap_or_else(is_needed),
            LoadBalancerUse::All => requested.unwrap_or(true),
        };
        is_wanted && self.is_proxied() && self.metadata.deletion_timestamp.is_none()
    }

    /// Whether the backends must see the address of a client that comes from outside the cluster.
    pub fn keeps_client_address(&self) -> bool {
        self.is_proxied() && self.spec.external_traffic_policy == "Local"
    }

    /// Returns for how many seconds a client stays with its backend, if the Service has session affinity.
    pub fn affinity_seconds(&self) -> Option<u32> {
        let requested =
            self.spec.session_affinity_config.as_ref().and_then(|it| it.client_ip.as_ref()?.timeout_seconds);
        (self.spec.session_affinity == "ClientIP")
            .then(|| requested.map_or(DEFAULT_AFFINITY_SECONDS, i32::unsigned_abs))
    }

    /// Whether this is `default/kubernetes`, the Service of the API server.
    pub fn is_kubernetes_api(&self) -> bool {
        self.metadata.namespace.as_deref() == Some("default") && self.metadata.name.as_deref() == Some("kubernetes")
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct ServiceCidr {
    metadata: ObjectMeta,
    pub spec: ServiceCidrSpec,
}
api_resource!(ServiceCidr, "networking.k8s.io", "ServiceCIDR", "servicecidrs", ClusterResourceScope);

#[derive(Clone, Debug, Deserialize)]
pub struct ServiceCidrSpec {
    pub cidrs: Vec<ipnet::IpNet>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "WholeSlice")]
pub struct EndpointSlice {
    pub metadata: ObjectMeta,
    /// The `namespace/name` of the slice's Service.
    pub service: String,
    /// Whether the endpoints are host names instead of addresses.
    pub has_names: bool,
    /// Whether Kubernetes maintains the slice from the Service's selector.
    pub follows_selector: bool,
    /// When the pod or Service changed that caused the slice's last change.
    pub trigger_time: Option<Timestamp>,
    pub ports: Vec<SlicePort>,
    pub endpoints: Vec<Endpoint>,
}
api_resource!(EndpointSlice, "discovery.k8s.io", "EndpointSlice", "endpointslices", NamespaceResourceScope);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct SlicePort {
    #[serde(deserialize_with = "null_as_default")]
    pub name: String,
    pub protocol: Protocol,
    /// The type is wide because the API server does not check the range of this number.
    pub port: Option<i64>,
}

impl SlicePort {
    pub fn number(&self) -> Option<u16> {
        u16::try_from(self.port?).ok().filter(|number| *number > 0)
    }
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub address: IpAddr,
    pub is_ready: bool,
    /// Whether the endpoint is terminating but still serving.
    pub is_draining: bool,
    pub pod: Option<Box<str>>,
    pub node: Option<SharedStr>,
    /// Most endpoints have no hints.
    pub hints: Option<Box<Hints>>,
}

/// The zones and the nodes whose clients should use an endpoint.
#[derive(Clone, Debug, Default)]
pub struct Hints {
    pub zones: Vec<String>,
    pub nodes: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WholeSlice {
    metadata: ObjectMeta,
    #[serde(default)]
    address_type: String,
    #[serde(default, deserialize_with = "null_as_default")]
    ports: Vec<SlicePort>,
    #[serde(default, deserialize_with = "null_as_default")]
    endpoints: Vec<k8s_openapi::api::discovery::v1::Endpoint>,
}

impl From<WholeSlice> for EndpointSlice {
    fn from(WholeSlice { metadata, address_type, ports, endpoints }: WholeSlice) -> Self {
        let label = |key| metadata.labels.as_ref().and_then(|labels| labels.get(key)).map_or("", String::as_str);
        let service = label(SERVICE_LABEL);
        let endpoints = endpoints.into_iter().filter_map(|endpoint| {
            let conditions = endpoint.conditions.unwrap_or_default();
            Some(Endpoint {
                // The API defines no meaning for any address but the first.
                address: endpoint.addresses.first()?.parse().ok()?,
                is_ready: conditions.ready != Some(false),
                is_draining: conditions.serving != Some(false) && conditions.terminating == Some(true),
                pod: endpoint.target_ref.and_then(|target| target.name).map(Into::into),
                node: endpoint.node_name.map(Into::into),
                hints: endpoint.hints.map(|hints| {
                    let zones = hints.for_zones.into_iter().flatten().map(|zone| zone.name).collect();
                    let nodes = hints.for_nodes.into_iter().flatten().map(|node| node.name).collect();
                    Box::new(Hints { zones, nodes })
                }),
            })
        });
        let mut endpoints = Vec::from_iter(endpoints);
        // The vector has reused the allocation of the whole endpoints, which is several times as large.
        endpoints.shrink_to_fit();
        Self {
            service: format!("{}/{service}", ObjectKey::of(&metadata).namespace),
            has_names: address_type == "FQDN",
            follows_selector: label(MANAGER_LABEL) == SELECTOR_MANAGER,
            trigger_time: metadata.annotations.as_ref().and_then(|all| all.get(TRIGGER_TIME_ANNOTATION)?.parse().ok()),
            ports,
            endpoints,
            metadata: ObjectMeta { annotations: None, ..metadata },
        }
    }
}

impl EndpointSlice {
    /// Returns the number on which the endpoints listen for this port of their Service.
    pub fn number_of(&self, port: &ServicePort) -> Option<u16> {
        self.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol)?.number()
    }

    pub fn service_key(&self) -> Option<ObjectKey> {
        ObjectKey::parse(&self.service)
    }
}

fn those_that_parse<'de, D: Deserializer<'de>, T: FromStr>(deserializer: D) -> Result<Vec<T>, D::Error> {
    Ok(Vec::<String>::deserialize(deserializer)?.iter().filter_map(|text| text.parse().ok()).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    #[test]
    fn only_a_service_with_a_cluster_ip_and_no_other_proxy_needs_a_load_balancer() {
        let needs = |metadata, ip| {
            from::<Service>(json!({"metadata": metadata, "spec": {"clusterIPs": [ip]}}))
                .needs_load_balancer(LoadBalancerUse::All)
        };
        assert!(needs(json!({}), "10.96.0.7"));
        assert!(!needs(json!({}), "None"));
        for label in IGNORE_LABELS {
            assert!(!needs(json!({"labels": {label: ""}}), "10.96.0.7"));
        }
        assert!(!needs(json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}), "10.96.0.7"));
    }

    #[test]
    fn the_annotation_overrides_the_option_unless_the_type_is_load_balancer() {
        let needs = |annotation: &str, mut spec: serde_json::Value| {
            spec["clusterIPs"] = json!(["10.96.0.7"]);
            let metadata = json!({"annotations": {LOAD_BALANCER_ANNOTATION: annotation}});
            let service: Service = from(json!({"metadata": metadata, "spec": spec}));
            [LoadBalancerUse::None, LoadBalancerUse::OnRequest, LoadBalancerUse::All]
                .map(|usage| service.needs_load_balancer(usage))
        };
        assert_eq!(needs("", json!({})), [false, false, true]);
        assert_eq!(needs("True", json!({})), [false, true, true]);
        assert_eq!(needs("false", json!({})), [false, false, false]);
        assert_eq!(needs("false", json!({"type": "LoadBalancer"})), [false, true, true]);
        assert_eq!(needs("", json!({"ports": [{"port": 9, "protocol": "SCTP"}]})), [false, true, true]);
        assert_eq!(needs("", json!({"externalIPs": ["203.0.113.9"]})), [false, true, true]);
    }

    #[test]
    fn a_placeholder_slice_is_read() {
        let metadata = json!({"namespace": "shop", "labels": {SERVICE_LABEL: "web"}});
        let slice: EndpointSlice = from(json!({"metadata": metadata, "ports": null, "endpoints": null}));
        assert_eq!(slice.service_key().unwrap().to_string(), "shop/web");
    }
}
