//! KuryrNode, through which a node's daemon and the controller communicate, and the parts of a Node that Kuryr reads. A
//! KuryrNode is owned by the Node with the same name.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::labels::Labels;
use super::neutron::PortRange;
use super::plug::{DRIVER_LABEL, Driver, Parent};
use super::service::Protocol;
use super::{Id, Mac, ObjectKey, api_resource, if_readable};

/// The values of `status.backend` on a node with Open vSwitch. A nested node reports its driver instead.
pub const OVN: &str = "ovn";
pub const OVS_AGENT: &str = "ovs";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrNode {
    pub metadata: ObjectMeta,
    pub spec: KuryrNodeSpec,
    pub status: KuryrNodeStatus,
}
api_resource!(KuryrNode, "openstack.org", "KuryrNode", "kuryrnodes", ClusterResourceScope);

impl KuryrNodeSpec {
    /// Returns the merge patch that gives the node this interface. With `None`, the patch makes the daemon disconnect
    /// the node from the pod network.
    pub fn with_node_interface(node_interface: Option<&NodeInterface>) -> serde_json::Value {
        let mut changes =
            serde_json::json!({"spec": {"uplink": node_interface, "disconnected": node_interface.is_none()}});
        // These fields are not serialized when they are empty, but a merge patch needs a null to remove an old value.
        for field in
            ["chosenRanges", "anySource", "clientRanges", "nodePorts"].into_iter().filter(|_| node_interface.is_some())
        {
            changes["spec"]["uplink"][field] = changes["spec"]["uplink"][field].take();
        }
        changes
    }
}

impl KuryrNode {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn parent(&self) -> Option<&Parent> {
        self.spec.nesting.as_ref()?.parent.as_ref()
    }

    /// Returns the VM's MAC address if the pods on the VM's network share it.
    pub fn shared_mac(&self) -> Option<Mac> {
        self.parent().filter(|_| self.spec.shared_mac).map(|parent| parent.mac)
    }

    pub fn error(&self) -> Option<&str> {
        let nesting_error = self.spec.nesting.as_ref().and_then(|nesting| nesting.error.as_deref());
        let services_error = self.status.services.as_ref().and_then(|report| report.error.as_deref());
        nesting_error.or(self.status.node_interface.error.as_deref()).or(services_error)
    }

    pub fn chooses_ports(&self) -> bool {
        self.status.host.chooses_ports == Some(true)
    }

    pub fn uses_kube_proxy(&self) -> bool {
        self.spec.node_interface.as_ref().is_some_and(|node_interface| node_interface.kube_proxy)
    }

    /// Whether the daemon has plugged the port that the spec names.
    pub fn is_plugged(&self) -> bool {
        let plugged = self.status.node_interface.port.as_deref();
        self.spec.node_interface.as_ref().is_some_and(|wanted| plugged == Some(wanted.port.as_str()))
    }

    pub fn serves_cluster_ips(&self) -> bool {
        self.status.services.as_ref().is_some_and(|report| report.cluster_ips)
    }

    /// Whether the node's pods can call cluster IPs without a load balancer.
    pub fn serves_services(&self) -> bool {
        self.serves_cluster_ips() || self.uses_kube_proxy()
    }

    /// Whether the node's pods call cluster IPs through kube-proxy, which hides their addresses from the backends.
    pub fn hides_pods(&self) -> bool {
        self.uses_kube_proxy() && !self.serves_cluster_ips()
    }

    pub fn host_ports(&self) -> impl Iterator<Item = &HostPort> {
        self.spec.host.iter().flat_map(|host| &host.ports)
    }

    /// Returns the host ports that lead to a pod, which are the `hostPort`s.
    pub fn pod_ports(&self) -> impl Iterator<Item = &HostPort> {
        self.host_ports()
            .filter(|port| !self.spec.node_interface.as_ref().is_some_and(|it| it.has_address(port.via.ip())))
    }

    /// Returns the host ports whose calls arrive on the node's Neutron port, and which the node passes on from there.
    pub fn relayed_ports(&self) -> impl Iterator<Item = &HostPort> {
        let is_own = |address| self.spec.node_interface.as_ref().is_some_and(|it| it.has_address(address));
        let is_listed = |address| self.spec.host.as_ref().is_some_and(|host| host.addresses.contains(&address));
        self.host_ports().filter(move |port| is_own(port.via.ip()) && !is_listed(port.via.ip()))
    }
}

/// The controller writes the spec. While it is empty, as in a KuryrNode that was just recreated, the daemon changes
/// nothing on the node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrNodeSpec {
    #[serde(deserialize_with = "if_readable")]
    #[serde(rename = "uplink")]
    pub node_interface: Option<NodeInterface>,
    /// The node had an interface on the pod network, and the daemon must remove it.
    pub disconnected: bool,
    /// It is set if the node is a VM whose pods send through the VM's port. Such a node needs no Open vSwitch.
    #[serde(deserialize_with = "if_readable")]
    pub nesting: Option<Nesting>,
    /// Whether the pods on the VM's own network have its MAC address, even those whose VIFs name another. It is never
    /// cleared, because the kernel allows no macvlan beside their ipvlans.
    #[serde(rename = "sharedMac", skip_serializing_if = "std::ops::Not::not")]
    pub shared_mac: bool,
    #[serde(deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub host: Option<HostSpec>,
}

/// What the daemons need to know about a node to serve Services. It spares them a watch of all Nodes and pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostSpec {
    /// The addresses that the Node lists.
    pub addresses: Vec<IpAddr>,
    pub zone: String,
    /// The namespaces that have a pod with `hostNetwork` on the node.
    pub namespaces: BTreeSet<String>,
    pub ports: Vec<HostPort>,
}

/// A port that pods may call on a node, or on an API server that the node relays to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HostPort {
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// Where a pod's call is sent instead. That is the node's Neutron port, or for a `hostPort` the pod behind it.
    pub via: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nesting {
    pub driver: Driver,
    pub parent: Option<Parent>,
    /// Why no pod can get a port on this node.
    #[serde(rename = "trouble")]
    pub error: Option<String>,
}

impl Nesting {
    pub fn usable_parent(&self) -> Result<&Parent, &str> {
        match (&self.parent, &self.error) {
            (Some(parent), None) => Ok(parent),
            (_, error) => Err(error.as_deref().unwrap_or("The controller has not found the node's port yet.")),
        }
    }
}

/// The node's own port on the pod network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeInterface {
    pub port: Id,
    #[serde(default)]
    pub kind: NodeInterfaceKind,
    pub mac: Mac,
    /// The bridge of Open vSwitch that the port is plugged into. It is empty on a nested node.
    pub bridge: String,
    pub mtu: Option<u32>,
    pub subnets: Vec<NodeInterfaceSubnet>,
    pub service_ranges: Vec<IpNet>,
    /// The ranges from which the namespaces' own subnets come. The node reaches them through the router.
    #[serde(default)]
    pub namespace_ranges: Vec<IpNet>,
    /// The subnets behind the router that pods have chosen by annotation. The node adds no route to a subnet for which
    /// it already has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub chosen_ranges: Vec<IpNet>,
    /// Whether Neutron lets the port answer from cluster IPs. If so, this node's pods reach Services through the port
    /// and kube-proxy.
    pub kube_proxy: bool,
    /// Whether Neutron lets the port send from any address, and the pods admit any. If so, the node can show the
    /// client's own address to a pod behind a `hostPort` or `externalTrafficPolicy: Local`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub any_source: bool,
    /// If Neutron allows only some addresses instead of any, the node shows the clients in these ranges.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub client_ranges: Vec<IpNet>,
    /// The NodePorts on which the port's security groups admit every client of a load balancer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_ports: Vec<PortRange>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeInterfaceKind {
    #[default]
    Veth,
    Hybrid,
    /// The node is already on Neutron through its VM's port. Kuryr's port only reserves the forwarding addresses.
    Parent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeInterfaceSubnet {
    pub cidr: IpNet,
    pub gateway: Option<IpAddr>,
    /// The source address of the node's own traffic.
    pub address: IpAddr,
    /// The source address of traffic that the node forwards. It differs from `address`, so that a security group can
    /// trust the node without trusting the clients behind it.
    pub forwarding_address: IpAddr,
}

impl NodeInterface {
    /// Returns the ranges that the node routes to the pod network.
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        let routed = [&self.service_ranges, &self.namespace_ranges, &self.chosen_ranges].into_iter().flatten();
        self.subnets.iter().map(|subnet| subnet.cidr).chain(routed.copied())
    }

    /// Returns the node's own address and its forwarding address in each subnet.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.subnets.iter().flat_map(|subnet| [subnet.address, subnet.forwarding_address])
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses().any(|own| own == address)
    }

    /// Returns the subnet that has the same IP family as `address`.
    pub fn subnet_for(&self, address: IpAddr) -> Option<&NodeInterfaceSubnet> {
        self.subnets.iter().find(|subnet| subnet.address.is_ipv4() == address.is_ipv4())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrNodeStatus {
    #[serde(flatten)]
    pub host: HostReport,
    #[serde(rename = "uplink")]
    pub node_interface: NodeInterfaceReport,
    /// The UIDs of the pods whose recalled ports the daemon has unplugged. It will not plug them for these pods again.
    #[serde(rename = "letGo", skip_serializing_if = "BTreeSet::is_empty")]
    pub let_go: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub services: Option<ServicesReport>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServicesReport {
    /// Whether the node serves cluster IPs itself.
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: bool,
    /// Whether the node passes the calls of load balancers on to the backends, so that it can be their member.
    #[serde(rename = "loadBalancers", skip_serializing_if = "std::ops::Not::not")]
    pub load_balancers: bool,
    #[serde(rename = "trouble")]
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostReport {
    /// The name under which Neutron knows this node, and to which its ports must be bound.
    pub neutron_host: String,
    pub backend: String,
    pub version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health_port: Option<u16>,
    /// Whether the daemon gives pods the ports of its pools by itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chooses_ports: Option<bool>,
    /// Whether the daemon and the kernel of a nested node can give pods an ipvlan.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ipvlan: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInterfaceReport {
    /// The id of the port that the daemon has plugged.
    pub port: Option<String>,
    /// Whether kube-proxy runs on the node.
    pub kube_proxy: bool,
    #[serde(rename = "trouble")]
    pub error: Option<String>,
}

/// A Kubernetes Node, reduced to the fields that Kuryr reads.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "WholeNode")]
pub struct Node {
    pub metadata: ObjectMeta,
    pub addresses: Vec<IpAddr>,
    /// The id of the node's server in Nova, from its `providerID`.
    pub server: Option<Id>,
    /// The value of [`DRIVER_LABEL`].
    pub driver_label: Option<String>,
    /// It is empty if the Node has no label for its zone.
    pub zone: String,
    pub kubelet_port: Option<u16>,
    /// How many pods the scheduler may put on the node.
    pub max_pods: Option<usize>,
    pub labels: Labels,
    pub is_ready: bool,
    is_cordoned: bool,
    is_being_removed: bool,
    is_out_of_service: bool,
}
api_resource!(Node, "", "Node", "nodes", ClusterResourceScope);

impl Node {
    /// Whether an operator has declared, with the out-of-service taint, that nothing runs on the node. Like Kubernetes
    /// itself, we also require that the node is not Ready.
    pub fn is_dead(&self) -> bool {
        self.is_out_of_service && !self.is_ready
    }

    /// Whether the node gets no new pods, and so needs no idle ports.
    pub fn is_unschedulable(&self) -> bool {
        self.is_cordoned || self.is_out_of_service
    }

    /// Whether the node is being drained or removed, so that it may stop at any moment.
    pub fn is_leaving(&self) -> bool {
        self.is_unschedulable() || self.is_being_removed
    }

    pub fn key(&self) -> ObjectKey {
        ObjectKey::of(&self.metadata)
    }
}

#[derive(Deserialize)]
struct WholeNode {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: serde_json::Value,
    #[serde(default)]
    status: serde_json::Value,
}

impl From<WholeNode> for Node {
    fn from(WholeNode { metadata, spec, status }: WholeNode) -> Self {
        let each = |list: &str| status[list].as_array().into_iter().flatten();
        let label = |key| metadata.labels.as_ref().and_then(|labels| labels.get(key)).cloned();
        let kubelet_port = status["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64();
        let has_taint = |key| spec["taints"].as_array().into_iter().flatten().any(|it| it["key"] == key);
        let provider_id = spec["providerID"].as_str().and_then(|id| id.strip_prefix("openstack://"));
        let server: Option<Id> = provider_id.and_then(|path| path.rsplit('/').next()?.parse().ok());
        let listed = each("addresses").filter_map(|it| Some((it["address"].as_str()?.parse().ok()?, &it["type"])));
        Self {
            addresses: if server.is_some() { without_subports(listed) } else { listed.map(|(it, _)| it).collect() },
            server,
            labels: metadata.labels.clone().into(),
            is_being_removed: has_taint(AUTOSCALER_TAINT) || metadata.deletion_timestamp.is_some(),
            driver_label: label(DRIVER_LABEL),
            zone: label(ZONE_LABEL).unwrap_or_default(),
            kubelet_port: kubelet_port.and_then(|port| port.try_into().ok()).filter(|port| *port > 0),
            max_pods: status["allocatable"]["pods"].as_str().and_then(|count| count.parse().ok()),
            metadata: ObjectMeta { annotations: None, labels: None, ..metadata },
            is_cordoned: spec["unschedulable"] == true,
            is_out_of_service: has_taint(OUT_OF_SERVICE),
            is_ready: each("conditions").any(|condition| condition["type"] == "Ready" && condition["status"] == "True"),
        }
    }
}

/// Takes each address with its type. cloud-provider-openstack lists the addresses of a VM's subports, which are pods, as
/// further InternalIPs of its Node. The VM's own come first, so those count only until an IP family is repeated.
fn without_subports<'a>(listed: impl Iterator<Item = (IpAddr, &'a serde_json::Value)>) -> Vec<IpAddr> {
    let mut families = BTreeSet::new();
    let mut are_primary = true;
    let is_own = |(address, kind): &(IpAddr, &serde_json::Value)| {
        let is_internal = *kind == "InternalIP";
        are_primary &= !is_internal || families.insert(address.is_ipv4());
        are_primary || !is_internal
    };
    listed.filter(is_own).map(|(address, _)| address).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_pods_that_the_cloud_provider_lists_are_no_addresses_of_their_node() {
        let addresses = |provider_id: &str| {
            let listed =
                ["10.6.0.5", "10.244.0.7", "fd00:244::7"].map(|it| json!({"type": "InternalIP", "address": it}));
            let listed = [&listed[..], &[json!({"type": "ExternalIP", "address": "203.0.113.5"})]].concat();
            let whole = json!({"metadata": {}, "spec": {"providerID": provider_id}, "status": {"addresses": listed}});
            crate::api::findings::listed(crate::testing::from::<Node>(whole).addresses)
        };
        assert_eq!(addresses("openstack:///server"), "10.6.0.5, 203.0.113.5");
        assert_eq!(addresses(""), "10.6.0.5, 10.244.0.7, fd00:244::7, 203.0.113.5");
    }

    #[test]
    fn a_tainted_node_is_dead_only_once_it_is_not_ready() {
        let state = |spec, ready: &str| {
            let status = json!({"conditions": [{"type": "Ready", "status": ready}]});
            let node: Node = crate::testing::from(json!({"metadata": {}, "spec": spec, "status": status}));
            (node.is_unschedulable(), node.is_dead())
        };
        let tainted = || json!({"taints": [{"key": OUT_OF_SERVICE, "effect": "NoExecute"}]});
        assert_eq!(state(json!({}), "Unknown"), (false, false));
        assert_eq!(state(json!({"unschedulable": true}), "Unknown"), (true, false));
        assert_eq!([state(tainted(), "True"), state(tainted(), "Unknown")], [(true, false), (true, true)]);
    }
}
