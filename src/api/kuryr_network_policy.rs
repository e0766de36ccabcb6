//! KuryrNetworkPolicy: shows a NetworkPolicy's security groups and rules. Only the parts that we read back are here.

use kube::api::ObjectMeta;
use serde::Deserialize;

use super::network_policy::NetworkPolicy;
use super::neutron::GroupRule;
use super::{Id, ObjectKey, api_resource, if_readable, readable_items};

/// The Python Kuryr put it on the NetworkPolicy too.
pub const FINALIZER: &str = "kuryr.openstack.org/networkpolicy-finalizer";
/// The Python Kuryr finds the NetworkPolicy by it.
pub const LINK_ANNOTATION: &str = "networkPolicyLink";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct KuryrNetworkPolicy {
    pub metadata: ObjectMeta,
    pub status: PolicyStatus,
}
api_resource!(
    KuryrNetworkPolicy,
    "openstack.org",
    "KuryrNetworkPolicy",
    "kuryrnetworkpolicies",
    NamespaceResourceScope
);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyStatus {
    #[serde(deserialize_with = "if_readable")]
    pub security_group_id: Option<Id>,
    /// Empty in the Python Kuryr's records, as is `digest`.
    pub policy_uid: String,
    /// Of the whole record, so that it need not be held in memory to be compared.
    pub digest: String,
    pub policy_generation: Option<i64>,
    pub applied: bool,
    #[serde(deserialize_with = "readable_items")]
    pub groups: Vec<ListedGroup>,
    /// What the policy's Events said, which Kubernetes forgets after an hour.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ListedGroup {
    pub id: Id,
}

/// With the parts that only `kuryrctl explain` reads, which the controller has no memory for.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PolicyRecordInFull {
    pub metadata: ObjectMeta,
    pub status: StatusInFull,
}
api_resource!(
    PolicyRecordInFull,
    "openstack.org",
    "KuryrNetworkPolicy",
    "kuryrnetworkpolicies",
    NamespaceResourceScope
);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatusInFull {
    #[serde(deserialize_with = "readable_items")]
    pub groups: Vec<DescribedGroup>,
    #[serde(deserialize_with = "readable_items")]
    pub security_group_rules: Vec<GroupRule>,
    /// In all of the policy's own groups. Both are there only until it is applied.
    pub rules_made: usize,
    pub rules_planned: usize,
    #[serde(flatten)]
    pub brief: PolicyStatus,
}

#[derive(Clone, Debug, Deserialize)]
pub struct DescribedGroup {
    pub id: Id,
    pub purpose: String,
}

impl PolicyStatus {
    /// As it is written now.
    pub fn has_applied(&self, policy: &NetworkPolicy) -> bool {
        self.applied && (self.policy_uid.clone(), self.policy_generation) == policy.edition()
    }
}

impl KuryrNetworkPolicy {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::of(&self.metadata)
    }

    /// The Python Kuryr wrote it.
    pub fn is_inherited(&self) -> bool {
        self.status.digest.is_empty()
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}
