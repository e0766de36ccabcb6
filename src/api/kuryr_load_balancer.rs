//! KuryrLoadBalancer, in which the controller stores the state of a Service's load balancer. The fields that are stored
//! in snake case come from the Python Kuryr.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::event::{MEMBER_SKIPPED, NO_FLOATING_IP, NOT_GRANTED, NOT_HONOURED, Warning};
use super::membership::Shard;
use super::service::{Protocol, Service};
use super::{Addresses, Id, ObjectKey, SharedStr, api_resource, if_readable, readable_items};

pub const FINALIZER: &str = "kuryr.openstack.org/kuryrloadbalancer-finalizers";
/// Marks the KuryrLoadBalancers that the daemons need, so that they do not have to watch the others.
pub const NODES_LABEL: &str = "kuryr.openstack.org/for-nodes";
/// The name of a member that is a node begins with this.
pub const NODE_MEMBER_PREFIX: &str = "node ";

/// Everything that the CRD's schema allows can be parsed, so that one malformed object never fails a whole list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "WholeRecord")]
pub struct KuryrLoadBalancer {
    pub metadata: ObjectMeta,
    pub spec: KuryrLoadBalancerSpec,
    pub status: KuryrLoadBalancerStatus,
    /// The value of [`NODES_LABEL`]. It is copied here because the cache drops labels.
    #[serde(skip)]
    is_shown_to_nodes: bool,
}
api_resource!(KuryrLoadBalancer, "openstack.org", "KuryrLoadBalancer", "kuryrloadbalancers", NamespaceResourceScope);

#[derive(Default, Deserialize)]
#[serde(default)]
struct WholeRecord {
    metadata: ObjectMeta,
    spec: KuryrLoadBalancerSpec,
    status: KuryrLoadBalancerStatus,
}

impl From<WholeRecord> for KuryrLoadBalancer {
    fn from(WholeRecord { metadata, spec, status }: WholeRecord) -> Self {
        Self::new(metadata, spec, status)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrLoadBalancerSpec {
    #[serde(deserialize_with = "if_readable")]
    pub ip: Option<IpAddr>,
    pub lb_ip: Option<String>,
    pub r#type: String,
    pub provider: String,
    pub project_id: String,
    pub subnet_id: String,
    pub security_groups_ids: Vec<String>,
    pub timeout_client_data: i64,
    pub timeout_member_data: i64,
    #[serde(deserialize_with = "readable_items")]
    pub ports: Vec<PortSpec>,
    #[serde(rename = "endpointSlices", deserialize_with = "readable_items")]
    pub slices: Vec<Slice>,
    /// It is empty if the Python Kuryr wrote the object.
    #[serde(rename = "serviceUid")]
    pub service_uid: String,
    #[serde(rename = "clusterIPs", deserialize_with = "readable_items")]
    pub cluster_ips: Vec<IpAddr>,
    #[serde(rename = "externalIPs", deserialize_with = "readable_items")]
    pub external_ips: Vec<IpAddr>,
    /// The external IPs that a node translates even if it has the address itself.
    #[serde(rename = "nodeAddresses", deserialize_with = "readable_items", skip_serializing_if = "Vec::is_empty")]
    pub node_addresses: Vec<IpAddr>,
    #[serde(deserialize_with = "readable_items")]
    pub relays: Vec<Relay>,
    /// Whether a node that is a member passes calls only to its own pods, which then see the client's address.
    #[serde(rename = "keepsClients", skip_serializing_if = "std::ops::Not::not")]
    pub keeps_clients: bool,
    /// Whether the load balancer changes what clients send, so that calls to its floating IP must not bypass it.
    #[serde(rename = "changesTraffic", skip_serializing_if = "std::ops::Not::not")]
    pub changes_traffic: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortSpec {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub port: u16,
    pub protocol: Protocol,
    pub target_port: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Slice {
    pub ports: Vec<SlicePort>,
    pub endpoints: Vec<SliceEndpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlicePort {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub port: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SliceEndpoint {
    pub addresses: Addresses,
}

/// A member of the load balancer that is a node's port. The node forwards its connections to an address that Neutron
/// cannot reach.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relay {
    pub node: String,
    pub protocol: Protocol,
    /// The port of the Service.
    pub port: u16,
    pub member: SocketAddr,
    pub to: SocketAddr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrLoadBalancerStatus {
    #[serde(deserialize_with = "if_readable")]
    pub loadbalancer: Option<LoadBalancerEntry>,
    #[serde(deserialize_with = "readable_items")]
    pub listeners: Vec<ListenerEntry>,
    #[serde(deserialize_with = "readable_items")]
    pub pools: Vec<PoolEntry>,
    #[serde(deserialize_with = "readable_items")]
    pub members: Vec<MemberEntry>,
    /// The addresses of the members that do not fit into `members`.
    #[serde(rename = "moreMembers", deserialize_with = "readable_items", skip_serializing_if = "Vec::is_empty")]
    pub more_members: Vec<IpAddr>,
    #[serde(rename = "service_pub_ip_info", deserialize_with = "if_readable")]
    pub public_ip: Option<PublicIp>,
    /// Whether `public_ip` is reserved for the Service without being attached to its load balancer.
    #[serde(rename = "floatingIpDetached", skip_serializing_if = "std::ops::Not::not")]
    pub is_detached: bool,
    /// Whether `public_ip` is attached to another Service's load balancer, which has listeners for this Service too.
    #[serde(rename = "floatingIpShared", skip_serializing_if = "std::ops::Not::not")]
    pub is_shared: bool,
    /// The host name that Kuryr has put into the Service's status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    /// A digest of the Service's `loadBalancerIP` and `loadBalancerClass` at the takeover from the Python Kuryr. While
    /// they still match it, the Service keeps the floating IP that it had then.
    #[serde(rename = "adoptedFor")]
    pub adopted_for: Option<String>,
    /// It is set only while the load balancer needs no change.
    #[serde(deserialize_with = "if_readable")]
    pub settled: Option<Settled>,
    /// The messages of the Service's Events. They are kept here because Kubernetes deletes Events after an hour.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoadBalancerEntry {
    pub id: Id,
    pub ip: String,
    pub name: String,
    pub port_id: String,
    pub project_id: String,
    pub provider: String,
    pub security_groups: Vec<String>,
    pub subnet_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListenerEntry {
    pub id: Id,
    pub loadbalancer_id: Id,
    pub name: String,
    pub port: u16,
    pub project_id: String,
    pub protocol: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolEntry {
    pub id: Id,
    pub listener_id: String,
    pub loadbalancer_id: Id,
    pub name: String,
    pub project_id: String,
    pub protocol: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberEntry {
    pub id: Id,
    pub ip: IpAddr,
    pub name: String,
    pub pool_id: Id,
    pub port: u16,
    pub project_id: SharedStr,
    pub subnet_id: SharedStr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublicIp {
    pub ip_id: Id,
    pub ip_addr: IpAddr,
    pub alloc_method: Allocation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Allocation {
    /// The user supplied the floating IP, so it is not deleted with the Service.
    User,
    /// Kuryr allocated the floating IP.
    Pool,
}

/// Lets a controller that has just started see that a Service needs no call to OpenStack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settled {
    /// A digest of the plan.
    pub plan: String,
    /// The version of the load balancer when it matched that plan.
    pub octavia: String,
}

impl KuryrLoadBalancer {
    pub fn new(metadata: ObjectMeta, spec: KuryrLoadBalancerSpec, status: KuryrLoadBalancerStatus) -> Self {
        let label = metadata.labels.as_ref().and_then(|labels| labels.get(NODES_LABEL));
        Self { is_shown_to_nodes: label.is_some_and(|value| value == "true"), metadata, spec, status }
    }

    /// Whether [`NODES_LABEL`] is wrong, so that the daemons either miss this object or watch it needlessly.
    pub fn is_mislabelled(&self) -> bool {
        self.is_shown_to_nodes != self.spec.concerns_nodes()
    }

    pub fn key(&self) -> ObjectKey {
        ObjectKey::of(&self.metadata)
    }

    pub fn shard(&self) -> Shard {
        Shard::of_cluster_ip(self.spec.ip)
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether this object belongs to `service`. It does not belong to a new Service with the same name.
    pub fn is_for(&self, service: &Service) -> bool {
        match self.spec.service_uid.as_str() {
            "" => self.spec.ip == service.spec.cluster_ips.first().copied(),
            uid => uid == service.uid(),
        }
    }

    pub fn load_balancer_id(&self) -> Option<&Id> {
        self.status.loadbalancer.as_ref().map(|entry| &entry.id)
    }

    /// Returns the provider of the load balancer, or the provider in the spec if there is no load balancer yet.
    pub fn provider(&self) -> &str {
        self.status.loadbalancer.as_ref().map_or(&self.spec.provider, |entry| &entry.provider)
    }

    /// Returns the floating IP that leads to the Service now.
    pub fn public_address(&self) -> Option<IpAddr> {
        self.status.public_ip.as_ref().filter(|_| !self.status.is_detached).map(|ip| ip.ip_addr)
    }

    /// Whether the Event can be why the load balancer is not up to date. An Event outlasts its cause by an hour.
    pub fn may_wait_for(&self, warning: &Warning) -> bool {
        match &*warning.reason {
            NO_FLOATING_IP | NOT_GRANTED => self.public_address().is_none(),
            reason => ![NOT_HONOURED, MEMBER_SKIPPED].contains(&reason),
        }
    }

    /// Returns the floating IP that is reserved for this load balancer, and not shared from another.
    pub fn own_floating_ip(&self) -> Option<&PublicIp> {
        self.status.public_ip.as_ref().filter(|_| !self.status.is_shared)
    }

    /// Returns the members that serve this Service, without those of the Services that share the load balancer.
    pub fn own_members(&self) -> impl Iterator<Item = &MemberEntry> {
        let prefix = format!("{}:", self.key());
        let pools = self.status.pools.iter().filter(|pool| pool.name.starts_with(&prefix));
        let pools = HashSet::<_>::from_iter(pools.map(|pool| &pool.id));
        self.status.members.iter().filter(move |member| pools.contains(&member.pool_id))
    }

    /// Returns the addresses to which the load balancer sends traffic, or is about to.
    pub fn member_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let planned = self.spec.slices.iter().flat_map(|slice| &slice.endpoints).flat_map(|it| &it.addresses);
        planned.chain(&self.status.more_members).copied().chain(self.status.members.iter().map(|member| member.ip))
    }
}

impl MemberEntry {
    /// Whether the member is a node's NodePort. Any other has its endpoint's `namespace/name` in its name.
    pub fn is_node(&self) -> bool {
        self.name.starts_with(NODE_MEMBER_PREFIX)
    }
}

impl KuryrLoadBalancerSpec {
    pub fn concerns_nodes(&self) -> bool {
        let concerns = |port: &PortSpec| port.protocol == Protocol::Udp || port.node_port.is_some();
        let has_addresses = self.r#type == "LoadBalancer" || !self.external_ips.is_empty();
        self.ports.iter().any(concerns) || !self.relays.is_empty() || has_addresses
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing;
    use crate::testing::{PYTHON_LOAD_BALANCER, STORED_LOAD_BALANCER, from};

    #[test]
    fn a_stored_object_is_read_and_written_back_the_same() {
        let stored: Value = STORED_LOAD_BALANCER.parse().unwrap();
        let written = json!(from::<KuryrLoadBalancer>(stored.clone()));
        assert_eq!((&written["spec"], &written["status"]), (&stored["spec"], &stored["status"]));
    }

    #[test]
    fn an_event_whose_cause_is_gone_or_blocks_nothing_is_no_reason_to_wait() {
        let mut stored: KuryrLoadBalancer = from(STORED_LOAD_BALANCER.parse().unwrap());
        let reasons = [NOT_GRANTED, NO_FLOATING_IP, NOT_HONOURED, MEMBER_SKIPPED, "QuotaExceeded"];
        let warnings = reasons.map(|reason| Warning { is_ours: true, reason: reason.into(), message: String::new() });
        assert_eq!(warnings.each_ref().map(|it| stored.may_wait_for(it)), [false, false, false, false, true]);
        stored.status.public_ip = None;
        assert_eq!(warnings.each_ref().map(|it| stored.may_wait_for(it)), [true, true, false, false, true]);
    }

    #[test]
    fn an_object_that_concerns_nodes_is_mislabelled_without_the_nodes_label() {
        let is_mislabelled = |labels| {
            let mut stored: Value = STORED_LOAD_BALANCER.parse().unwrap();
            stored["metadata"]["labels"] = labels;
            from::<KuryrLoadBalancer>(stored).is_mislabelled()
        };
        let labels = [json!({NODES_LABEL: "true"}), json!({NODES_LABEL: "false"}), Value::Null];
        assert_eq!(labels.map(is_mislabelled), [false, true, true]);
    }

    #[test]
    fn a_python_object_names_its_load_balancer_members_and_floating_ip() {
        let python: KuryrLoadBalancer = from(PYTHON_LOAD_BALANCER.parse().unwrap());
        assert!(python.load_balancer_id().is_some() && python.spec.service_uid.is_empty());
        assert_eq!(python.member_addresses().count(), 2);
        assert_eq!(python.status.public_ip.unwrap().alloc_method, Allocation::Pool);
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn a_damaged_member_hides_only_itself(
            member in testing::damaged(STORED_LOAD_BALANCER.parse::<Value>().unwrap()["status"]["members"][0].take())
        ) {
            let mut stored: Value = STORED_LOAD_BALANCER.parse().unwrap();
            stored["status"]["members"].as_array_mut().unwrap().push(member);
            prop_assert!(!from::<KuryrLoadBalancer>(stored).status.members.is_empty());
        }
    }
}
