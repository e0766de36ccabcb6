//! KuryrLoadBalancer: the controller's record of a Service's load balancer. Fields in snake case are the Python Kuryr's.

use std::net::{IpAddr, SocketAddr};

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::membership::Shard;
use super::service::{Protocol, Service};
use super::{Id, ObjectKey, api_resource, if_readable, readable_items};

pub const FINALIZER: &str = "kuryr.openstack.org/kuryrloadbalancer-finalizers";
/// On the records that nodes have work for, so that they need not watch the rest.
pub const NODES_LABEL: &str = "kuryr.openstack.org/for-nodes";

/// Whatever the schema admits can be read, so that one odd record never fails a whole list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "WholeRecord")]
pub struct KuryrLoadBalancer {
    pub metadata: ObjectMeta,
    pub spec: BalancerSpec,
    pub status: BalancerStatus,
    /// What [`NODES_LABEL`] says. A cache keeps no labels.
    #[serde(skip)]
    is_shown_to_nodes: bool,
}
api_resource!(KuryrLoadBalancer, "openstack.org", "KuryrLoadBalancer", "kuryrloadbalancers", NamespaceResourceScope);

#[derive(Default, Deserialize)]
#[serde(default)]
struct WholeRecord {
    metadata: ObjectMeta,
    spec: BalancerSpec,
    status: BalancerStatus,
}

impl From<WholeRecord> for KuryrLoadBalancer {
    fn from(WholeRecord { metadata, spec, status }: WholeRecord) -> Self {
        Self::new(metadata, spec, status)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BalancerSpec {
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
    /// Empty in the Python Kuryr's records.
    #[serde(rename = "serviceUid")]
    pub service_uid: String,
    #[serde(rename = "clusterIPs", deserialize_with = "readable_items")]
    pub cluster_ips: Vec<IpAddr>,
    #[serde(rename = "externalIPs", deserialize_with = "readable_items")]
    pub external_ips: Vec<IpAddr>,
    /// Those of `external_ips` that a node translates even if it has the address itself.
    #[serde(rename = "nodeAddresses", deserialize_with = "readable_items", skip_serializing_if = "Vec::is_empty")]
    pub node_addresses: Vec<IpAddr>,
    #[serde(deserialize_with = "readable_items")]
    pub relays: Vec<Relay>,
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
    pub addresses: Vec<IpAddr>,
}

/// A member that is a node's port. The node passes its connections on to an address that Neutron cannot reach.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relay {
    pub node: String,
    pub protocol: Protocol,
    /// The Service's.
    pub port: u16,
    pub member: SocketAddr,
    pub to: SocketAddr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BalancerStatus {
    #[serde(deserialize_with = "if_readable")]
    pub loadbalancer: Option<BalancerEntry>,
    #[serde(deserialize_with = "readable_items")]
    pub listeners: Vec<ListenerEntry>,
    #[serde(deserialize_with = "readable_items")]
    pub pools: Vec<PoolEntry>,
    #[serde(deserialize_with = "readable_items")]
    pub members: Vec<MemberEntry>,
    /// The addresses of the members that `members` has no room for.
    #[serde(rename = "moreMembers", deserialize_with = "readable_items", skip_serializing_if = "Vec::is_empty")]
    pub more_members: Vec<IpAddr>,
    #[serde(rename = "service_pub_ip_info", deserialize_with = "if_readable")]
    pub public_ip: Option<PublicIp>,
    /// `public_ip` is kept for the Service, and does not lead to it.
    #[serde(rename = "floatingIpDetached", skip_serializing_if = "std::ops::Not::not")]
    pub is_detached: bool,
    /// Present while `public_ip` is the Python Kuryr's and the Service asks for the same as at the takeover: a digest
    /// of that.
    #[serde(rename = "adoptedFor")]
    pub adopted_for: Option<String>,
    /// Present while there is nothing left to do.
    #[serde(deserialize_with = "if_readable")]
    pub settled: Option<Settled>,
    /// What the Service's Events said, which Kubernetes forgets after an hour.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BalancerEntry {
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
    pub project_id: String,
    pub subnet_id: String,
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
    /// It outlasts the Service.
    User,
    Pool,
}

/// With this, a controller that starts knows that a Service needs no call to OpenStack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settled {
    /// A digest of the plan.
    pub plan: String,
    /// The balancer's version when it matched that plan.
    pub octavia: String,
}

impl KuryrLoadBalancer {
    pub fn new(metadata: ObjectMeta, spec: BalancerSpec, status: BalancerStatus) -> Self {
        let label = metadata.labels.as_ref().and_then(|labels| labels.get(NODES_LABEL));
        Self { is_shown_to_nodes: label.is_some_and(|value| value == "true"), metadata, spec, status }
    }

    /// Whether the nodes miss a record that they have work for, or watch one for nothing.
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

    /// False for a namesake.
    pub fn is_for(&self, service: &Service) -> bool {
        match self.spec.service_uid.as_str() {
            "" => self.spec.ip == service.spec.cluster_ips.first().copied(),
            uid => uid == service.uid(),
        }
    }

    pub fn balancer_id(&self) -> Option<&Id> {
        self.status.loadbalancer.as_ref().map(|entry| &entry.id)
    }

    /// That of the balancer, or of the one that is being made.
    pub fn provider(&self) -> &str {
        self.status.loadbalancer.as_ref().map_or(&self.spec.provider, |entry| &entry.provider)
    }

    /// The addresses that the balancer sends to, or is about to.
    pub fn member_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let planned = self.spec.slices.iter().flat_map(|slice| &slice.endpoints).flat_map(|it| &it.addresses);
        planned.chain(&self.status.more_members).copied().chain(self.status.members.iter().map(|member| member.ip))
    }
}

impl BalancerSpec {
    pub fn concerns_nodes(&self) -> bool {
        let concerns = |port: &PortSpec| port.protocol == Protocol::Udp || port.node_port.is_some();
        self.ports.iter().any(concerns) || !self.relays.is_empty() || !self.external_ips.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing;
    use crate::testing::{PYTHON_BALANCER, STORED_BALANCER, from};

    #[test]
    fn a_stored_record_is_read_and_written_back_the_same() {
        let stored: Value = STORED_BALANCER.parse().unwrap();
        let written = json!(from::<KuryrLoadBalancer>(stored.clone()));
        assert_eq!((&written["spec"], &written["status"]), (&stored["spec"], &stored["status"]));
    }

    #[test]
    fn a_record_that_concerns_nodes_is_mislabelled_unless_its_label_says_so() {
        let is_mislabelled = |labels| {
            let mut stored: Value = STORED_BALANCER.parse().unwrap();
            stored["metadata"]["labels"] = labels;
            from::<KuryrLoadBalancer>(stored).is_mislabelled()
        };
        let labels = [json!({NODES_LABEL: "true"}), json!({NODES_LABEL: "false"}), Value::Null];
        assert_eq!(labels.map(is_mislabelled), [false, true, true]);
    }

    #[test]
    fn a_python_record_names_its_balancer_members_and_floating_ip() {
        let record: KuryrLoadBalancer = from(PYTHON_BALANCER.parse().unwrap());
        assert!(record.balancer_id().is_some() && record.spec.service_uid.is_empty());
        assert_eq!(record.member_addresses().count(), 2);
        assert_eq!(record.status.public_ip.unwrap().alloc_method, Allocation::Pool);
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn a_damaged_member_hides_only_itself(
            member in testing::damaged(STORED_BALANCER.parse::<Value>().unwrap()["status"]["members"][0].take())
        ) {
            let mut stored: Value = STORED_BALANCER.parse().unwrap();
            stored["status"]["members"].as_array_mut().unwrap().push(member);
            prop_assert!(!from::<KuryrLoadBalancer>(stored).status.members.is_empty());
        }
    }
}
