//! KuryrSecurityGroup: how far the lead is with one group of the policies. The other active controllers go by it.

use ipnet::IpNet;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Id, ObjectKey, api_resource, if_readable, readable_items, strong_digest};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrSecurityGroup {
    pub metadata: ObjectMeta,
    pub spec: GroupReport,
}

api_resource!(KuryrSecurityGroup, "openstack.org", "KuryrSecurityGroup", "kuryrsecuritygroups", ClusterResourceScope);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupReport {
    pub purpose: String,
    #[serde(deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub id: Option<Id>,
    /// A digest of the rules that the rest is measured against. Empty if it is not.
    pub plan: String,
    pub tight: bool,
    pub whole: bool,
    pub settled: bool,
    /// What pods may still call by a rule that is to go.
    #[serde(deserialize_with = "readable_items")]
    pub exposed: Vec<IpNet>,
    /// With `trouble`, the words of an Event. Empty if there is none.
    pub reason: String,
    #[serde(rename = "trouble")]
    pub error: String,
}

impl KuryrSecurityGroup {
    pub fn key_for(purpose: &str) -> ObjectKey {
        ObjectKey::cluster_wide(&strong_digest(&json!(purpose)))
    }
}
