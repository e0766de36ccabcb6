//! KuryrNode: what a node's daemon tells the controller. It has the name of its Node, which owns it.

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::api_resource;

/// The two back ends.
pub const OVN: &str = "ovn";
pub const OVS_AGENT: &str = "ovs";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KuryrNode {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub status: KuryrNodeStatus,
}
api_resource!(KuryrNode, "openstack.org", "KuryrNode", "kuryrnodes", ClusterResourceScope);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KuryrNodeStatus {
    /// The name under which Neutron knows this node, and to which its ports must be bound.
    pub neutron_host: String,
    pub backend: String,
    pub version: String,
}

/// Kubernetes' own Node, of which we need to know only that it exists.
#[derive(Clone, Debug, Deserialize)]
pub struct Node {
    pub metadata: ObjectMeta,
}
api_resource!(Node, "", "Node", "nodes", ClusterResourceScope);
