//! Services and their EndpointSlices, reduced to what a load balancer depends on.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, Serialize};

use super::labels::Labels;
use super::{ObjectKey, api_resource, null_as_default};

/// The finalizer that the Python Kuryr put on Services. While it is there, `kubectl delete service` hangs if the
/// controller is stopped.
pub const INHERITED_FINALIZER: &str = "kuryr.openstack.org/service-finalizer";
pub const OUR_CLASS: &str = "kuryr.openstack.org/octavia";
/// The cache keeps only annotations with these prefixes. Others can be large, such as kubectl's copy of the object.
const ANNOTATION_PREFIXES: [&str; 4] =
    ["kuryr.openstack.org/", "openstack.org/kuryr-", "service.beta.kubernetes.io/", "service.kubernetes.io/"];
const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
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
    is_for_other_proxy: bool,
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
    pub external_traffic_policy: String,
    pub internal_traffic_policy: String,
    pub traffic_distribution: String,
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
        let ingress = entries.filter_map(|entry| entry["ip"].as_str().or(entry["hostname"].as_str()));
        Self {
            is_for_other_proxy: metadata.labels.iter().flatten().any(|(label, _)| label == OTHER_PROXY_LABEL),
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

    pub fn needs_load_balancer(&self) -> bool {
        !self.spec.cluster_ips.is_empty() && !self.is_for_other_proxy && self.metadata.deletion_timestamp.is_none()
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

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub address: IpAddr,
    pub is_ready: bool,
    /// Whether the endpoint is terminating but still serving.
    pub is_draining: bool,
    pub pod: Option<String>,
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
                pod: endpoint.target_ref.and_then(|target| target.name),
            })
        });
        Self {
            service: format!("{}/{service}", ObjectKey::of(&metadata).namespace),
            has_names: address_type == "FQDN",
            follows_selector: label(MANAGER_LABEL) == SELECTOR_MANAGER,
            ports,
            endpoints: endpoints.collect(),
            metadata: ObjectMeta { annotations: None, ..metadata },
        }
    }
}

impl EndpointSlice {
    /// Returns the number on which the endpoints listen for this port of their Service.
    pub fn number_of(&self, port: &ServicePort) -> Option<u16> {
        let same = self.ports.iter().find(|it| it.name == port.name && it.protocol == port.protocol)?;
        u16::try_from(same.port?).ok().filter(|number| *number > 0)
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
            from::<Service>(json!({"metadata": metadata, "spec": {"clusterIPs": [ip]}})).needs_load_balancer()
        };
        assert!(needs(json!({}), "10.96.0.7"));
        assert!(!needs(json!({}), "None"));
        assert!(!needs(json!({"labels": {OTHER_PROXY_LABEL: "mesh"}}), "10.96.0.7"));
        assert!(!needs(json!({"deletionTimestamp": "2026-01-01T00:00:00Z"}), "10.96.0.7"));
    }

    #[test]
    fn a_placeholder_slice_is_read() {
        let metadata = json!({"namespace": "shop", "labels": {SERVICE_LABEL: "web"}});
        let slice: EndpointSlice = from(json!({"metadata": metadata, "ports": null, "endpoints": null}));
        assert_eq!(slice.service_key().unwrap().to_string(), "shop/web");
    }
}
