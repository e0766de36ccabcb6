//! KuryrSecurityGroup, in which the leader reports its progress on one security group of the network policies. The
//! other active controllers rely on this report.

use ipnet::IpNet;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Id, ObjectKey, api_resource, if_readable, readable_items, strong_digest};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrSecurityGroup {
    pub metadata: ObjectMeta,
    pub spec: SecurityGroupReport,
}

api_resource!(KuryrSecurityGroup, "openstack.org", "KuryrSecurityGroup", "kuryrsecuritygroups", ClusterResourceScope);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SecurityGroupReport {
    pub purpose: String,
    #[serde(deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub id: Option<Id>,
    /// A digest of the planned rules to which the following fields refer. It is empty if the leader has no progress to
    /// report.
    pub plan: String,
    /// Whether the security group exists and allows nothing that the plan does not.
    #[serde(rename = "tight")]
    pub is_safe_to_join: bool,
    /// Whether the security group has exactly the planned rules.
    #[serde(rename = "whole")]
    pub is_complete: bool,
    /// Whether the security group is complete, or as close to that as it can be for now.
    pub settled: bool,
    /// The destinations that pods can still reach through egress rules that are about to be deleted.
    #[serde(deserialize_with = "readable_items")]
    pub exposed: Vec<IpNet>,
    /// The reason of the Event whose message is `error`. Both are empty if there is no error.
    pub reason: String,
    #[serde(rename = "trouble")]
    pub error: String,
}

impl KuryrSecurityGroup {
    pub fn key_for(purpose: &str) -> ObjectKey {
        ObjectKey::cluster_wide(&strong_digest(&json!(purpose)))
    }
}
