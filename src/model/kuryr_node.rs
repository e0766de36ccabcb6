//! KuryrNode: what a node's daemon tells the controller. It has the name of its Node, which owns it.

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::api_resource;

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
    /// `ovn` or `ovs`.
    pub backend: String,
    pub version: String,
}
