//! A pod, reduced to what its network depends on. Caching whole pods would take many times the memory.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;

use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer};
use serde_json::json;

use super::kuryr_port::{HookBypass, KuryrPort, PRIMARY};
use super::labels::Labels;
use super::network_attachment::{NETWORKS_ANNOTATION, STATUS_ANNOTATION};
use super::network_policy::PortName;
use super::pod_options::is_pod_option;
use super::service::Protocol;
use super::stateful_set::ordinal_of;
use super::vif::Vif;
use super::{
    Addresses, CompactMeta, ObjectKey, SharedList, SharedStr, compact_object, if_readable, null_as_default,
    parse_switch, readable_items,
};

/// Tells people and tools which ports the pod has. Kuryr never acts on its content.
pub const INTERFACES_ANNOTATION: &str = "kuryr.openstack.org/interfaces";
/// With `false`, the node leaves the pod's calls to cluster IPs untranslated. With `true`, it translates them even if
/// the pod has a sidecar.
pub const HOOKS_ANNOTATION: &str = "kuryr.openstack.org/translate-cluster-ips";
/// The containers of Istio, Linkerd, Kuma and Consul, to which a pod's TCP calls are redirected.
const SIDECARS: [&str; 4] = ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane"];
/// A RuntimeClass with one of these in its name gives a pod a network stack of its own, as KubeVirt's label does.
const SANDBOXED_RUNTIMES: [&str; 3] = ["kata", "gvisor", "runsc"];
const KUBEVIRT_LABEL: &str = "kubevirt.io";
/// Istio's ambient mode sets this on a pod whose calls it redirects without a sidecar.
const AMBIENT_ANNOTATION: &str = "ambient.istio.io/redirection";
/// The finalizer that the Python Kuryr put on pods. While it is there, `kubectl delete pod` hangs if the controller is
/// stopped.
pub const INHERITED_FINALIZER: &str = "kuryr.openstack.org/pod-finalizer";
/// Marks the mirror of a static pod, and holds the UID under which kubelet runs that pod.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "WholePod")]
pub struct Pod {
    pub metadata: CompactMeta,
    pub labels: Labels,
    /// The value of [`INTERFACES_ANNOTATION`] is only ever compared, so a hash of it is enough.
    interfaces: Option<u64>,
    pub spec: PodSpec,
    pub status: PodStatus,
}
compact_object!(Pod, k8s_openapi::api::core::v1::Pod);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodSpec {
    pub node_name: SharedStr,
    pub host_network: bool,
    /// Whether the pod belongs to a StatefulSet.
    pub is_stateful: bool,
    pub named_ports: SharedList<(PortName, u16)>,
    /// The ports that the pod has on its node. With `hostNetwork`, these are all the ports that it declares.
    pub host_ports: SharedList<PortMapping>,
    pub hook_bypass: Option<HookBypass>,
}

impl PodSpec {
    /// Whether the pod's calls to Services keep their destination even on a node that has the socket hooks.
    pub fn bypasses_hooks(&self, protocol: Protocol) -> bool {
        match protocol {
            Protocol::Tcp => self.hook_bypass.is_some(),
            Protocol::Udp => self.hook_bypass.is_some_and(|bypass| bypass.udp),
            Protocol::Sctp => true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortMapping {
    pub protocol: Protocol,
    /// `None` stands for every address of the node.
    pub host_ip: Option<IpAddr>,
    pub host_port: u16,
    pub container_port: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: SharedStr,
    #[serde(rename = "podIP", deserialize_with = "if_readable")]
    pub address: Option<IpAddr>,
    #[serde(rename = "podIPs", deserialize_with = "addresses")]
    pub addresses: Addresses,
    /// Whether kubelet reports that the pod has no sandbox. The address cannot tell, because kubelet keeps showing it
    /// after the sandbox has died.
    #[serde(rename = "conditions", deserialize_with = "says_no_sandbox")]
    pub lacks_sandbox: bool,
}

fn addresses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Addresses, D::Error> {
    #[derive(Deserialize)]
    struct Entry {
        ip: IpAddr,
    }
    Ok(readable_items(deserializer)?.into_iter().map(|Entry { ip }| ip).collect())
}

fn says_no_sandbox<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    #[derive(Deserialize)]
    struct Condition {
        r#type: String,
        status: String,
    }
    let conditions = Option::<Vec<Condition>>::deserialize(deserializer)?.unwrap_or_default();
    Ok(conditions.iter().any(|it| it.r#type == "PodReadyToStartContainers" && it.status == "False"))
}

#[derive(Deserialize)]
struct WholePod {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: WholeSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WholeSpec {
    node_name: SharedStr,
    host_network: bool,
    runtime_class_name: String,
    #[serde(deserialize_with = "null_as_default")]
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    security_context: SecurityContext,
    restart_policy: String,
    ports: Vec<ContainerPort>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SecurityContext {
    run_as_user: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPort {
    #[serde(rename = "hostIP")]
    host_ip: String,
    name: String,
    protocol: Protocol,
    container_port: u16,
    host_port: u16,
}

impl ContainerPort {
    fn mapping(&self, host_network: bool) -> Option<PortMapping> {
        let Self { protocol, container_port, .. } = *self;
        let host_port = if host_network { container_port } else { self.host_port };
        (host_port > 0).then(|| PortMapping { protocol, host_ip: self.host_ip.parse().ok(), host_port, container_port })
    }
}

fn hook_bypass(metadata: &ObjectMeta, spec: &WholeSpec) -> Option<HookBypass> {
    let annotation = |key| metadata.annotations.as_ref()?.get(key).map(String::as_str);
    let sidecar = spec.containers.iter().chain(&spec.init_containers).find(|it| SIDECARS.contains(&it.name.as_str()));
    let sidecar_user = sidecar.and_then(|it| it.security_context.run_as_user?.try_into().ok());
    let has_own_stack = SANDBOXED_RUNTIMES.iter().any(|name| spec.runtime_class_name.contains(name))
        || metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(KUBEVIRT_LABEL));
    match annotation(HOOKS_ANNOTATION).and_then(parse_switch).or(has_own_stack.then_some(false)) {
        Some(true) => None,
        Some(false) => Some(HookBypass { udp: true, sidecar_user: None }),
        None => (sidecar.is_some() || annotation(AMBIENT_ANNOTATION) == Some("enabled"))
            .then_some(HookBypass { udp: false, sidecar_user }),
    }
}

impl From<WholePod> for Pod {
    fn from(WholePod { mut metadata, spec, status }: WholePod) -> Self {
        let sidecars = spec.init_containers.iter().filter(|container| container.restart_policy == "Always");
        let ports = || spec.containers.iter().chain(sidecars.clone()).flat_map(|container| &container.ports);
        let named =
            |port: &ContainerPort| (PortName { protocol: port.protocol, name: port.name.clone() }, port.container_port);
        let set = ordinal_of(&ObjectKey::of(&metadata)).map(|(set, _)| set.name);
        let mut owners = metadata.owner_references.iter().flatten();
        let spec = PodSpec {
            is_stateful: owners.any(|it| it.kind == "StatefulSet" && Some(&it.name) == set.as_ref()),
            named_ports: ports().filter(|port| !port.name.is_empty()).map(named).collect(),
            host_ports: ports().filter_map(|port| port.mapping(spec.host_network)).collect(),
            hook_bypass: hook_bypass(&metadata, &spec),
            host_network: spec.host_network,
            node_name: spec.node_name,
        };
        let interfaces =
            metadata.annotations.as_mut().and_then(|all| all.remove(INTERFACES_ANNOTATION)).map(|it| hash_of(&it));
        Self { labels: metadata.labels.take().into(), interfaces, metadata: trimmed(metadata), spec, status }
    }
}

fn hash_of(text: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(text)
}

fn trimmed(mut whole: ObjectMeta) -> CompactMeta {
    let is_read = |key: &String| {
        [MIRROR_ANNOTATION, HOOKS_ANNOTATION, NETWORKS_ANNOTATION, STATUS_ANNOTATION].contains(&key.as_str())
            || is_pod_option(key)
    };
    whole.annotations.iter_mut().for_each(|all| all.retain(|key, _| is_read(key)));
    ObjectMeta { owner_references: None, ..whole }.into()
}

impl Pod {
    pub fn key(&self) -> ObjectKey {
        self.metadata.key()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid()
    }

    pub fn namespace(&self) -> &str {
        &self.metadata.namespace
    }

    /// Returns the number of a named port. If two containers use the name, the first one wins, as it does for a
    /// Service.
    pub fn port(&self, name: &PortName) -> Option<u16> {
        self.spec.named_ports.iter().find(|(own, _)| own == name).map(|(_, number)| *number)
    }

    /// The text of [`INTERFACES_ANNOTATION`] is not kept, so the next two methods must be used for that.
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }

    pub fn has_interfaces_annotation(&self) -> bool {
        self.interfaces.is_some()
    }

    pub fn has_annotation(&self, key: &str, value: &str) -> bool {
        match key {
            INTERFACES_ANNOTATION => self.interfaces == Some(hash_of(value)),
            _ => self.annotation(key) == Some(value),
        }
    }

    pub fn static_uid(&self) -> Option<&str> {
        self.annotation(MIRROR_ANNOTATION)
    }

    pub fn is_finished(&self) -> bool {
        matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    pub fn needs_port(&self) -> bool {
        !self.spec.node_name.is_empty() && !self.spec.host_network && !self.is_finished()
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp().is_some()
    }

    /// Whether the pod has a sandbox for which CNI ADD has succeeded.
    pub fn has_network(&self) -> bool {
        self.status.address.is_some() && !self.status.lacks_sandbox
    }

    pub fn has_inherited_finalizer(&self) -> bool {
        self.metadata.finalizers.iter().any(|finalizer| finalizer == INHERITED_FINALIZER)
    }
}

/// Returns the value that [`INTERFACES_ANNOTATION`] should have.
pub fn interfaces_annotation(kuryr_port: &KuryrPort) -> String {
    let describe =
        |vif: &Vif| json!({"port_id": vif.port, "mac": vif.mac, "addresses": vif.addresses().collect::<Vec<_>>()});
    let mut all = json!(BTreeMap::from_iter(kuryr_port.readable_vifs().map(|(name, vif)| (name, describe(vif)))));
    if let Some(floating) = &kuryr_port.pod_options().floating_ip {
        all[PRIMARY]["floating_ip"] = json!(floating.address);
    }
    all.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_counts_only_while_there_is_a_sandbox() {
        let has_network = |status| crate::testing::from::<Pod>(json!({"metadata": {}, "status": status})).has_network();
        let dead = json!([{"type": "PodReadyToStartContainers", "status": "False"}]);
        assert!(has_network(json!({"podIP": "10.0.0.5"})));
        assert!(!has_network(json!({"podIP": "10.0.0.5", "conditions": dead})) && !has_network(json!({})));
    }

    #[test]
    fn a_pod_without_options_keeps_an_empty_map_of_annotations() {
        let annotations = json!({INTERFACES_ANNOTATION: "{}", "prometheus.io/scrape": "true"});
        let pod: Pod = crate::testing::from(json!({"metadata": {"annotations": annotations}}));
        assert!(pod.has_interfaces_annotation());
        assert!(pod.has_annotation(INTERFACES_ANNOTATION, "{}") && !pod.has_annotation(INTERFACES_ANNOTATION, "[]"));
        assert!(pod.metadata.annotations.is_empty());
    }

    #[test]
    fn a_pod_bypasses_the_hooks_if_it_has_a_sidecar_or_asks_to() {
        let bypass = |annotations, container: &str| {
            let containers = json!([{"name": container, "securityContext": {"runAsUser": 1337}}]);
            let pod = json!({"metadata": {"annotations": annotations}, "spec": {"initContainers": containers}});
            crate::testing::from::<Pod>(pod).spec.hook_bypass.map(|it| (it.udp, it.sidecar_user))
        };
        assert_eq!(bypass(json!({}), "main"), None);
        assert_eq!(bypass(json!({}), "istio-proxy"), Some((false, Some(1337))));
        assert_eq!(bypass(json!({AMBIENT_ANNOTATION: "enabled"}), "main"), Some((false, None)));
        assert_eq!(bypass(json!({HOOKS_ANNOTATION: " False"}), "istio-proxy"), Some((true, None)));
        assert_eq!(bypass(json!({HOOKS_ANNOTATION: "true"}), "istio-proxy"), None);
    }

    #[test]
    fn the_annotation_has_port_mac_and_addresses() {
        assert_eq!(
            interfaces_annotation(&crate::testing::python_kuryr_port()),
            r#"{"eth0":{"addresses":["10.244.1.160/16"],"mac":"fa:16:3e:18:eb:da","port_id":"367ec972-1547-4db2-b00c-d36420310963"}}"#
        );
    }
}
