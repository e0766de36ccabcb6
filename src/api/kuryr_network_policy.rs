//! KuryrNetworkPolicy, which reports the security groups and rules of a NetworkPolicy. These types have only the fields
//! that Kuryr reads back.

use kube::api::ObjectMeta;
use serde::Deserialize;

use super::network_policy::NetworkPolicy;
use super::neutron::SecurityGroupRule;
use super::{Id, ObjectKey, api_resource, if_readable, readable_items};

/// The Python Kuryr put this finalizer on the NetworkPolicy too.
pub const FINALIZER: &str = "kuryr.openstack.org/networkpolicy-finalizer";
/// The Python Kuryr finds the NetworkPolicy through this annotation.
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
    /// This and `digest` are empty if the Python Kuryr wrote the object.
    pub policy_uid: String,
    /// A digest of the whole object, so that the controller can detect a change without keeping the object in memory.
    pub digest: String,
    pub policy_generation: Option<i64>,
    pub applied: bool,
    #[serde(deserialize_with = "readable_items")]
    pub groups: Vec<ListedGroup>,
    /// The messages of the policy's Events. They are kept here because Kubernetes deletes Events after an hour.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ListedGroup {
    pub id: Id,
}

/// A KuryrNetworkPolicy with the fields that only `kuryrctl explain` reads. The controller leaves them out to save
/// memory.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct FullKuryrNetworkPolicy {
    pub metadata: ObjectMeta,
    pub status: FullPolicyStatus,
}
api_resource!(
    FullKuryrNetworkPolicy,
    "openstack.org",
    "KuryrNetworkPolicy",
    "kuryrnetworkpolicies",
    NamespaceResourceScope
);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FullPolicyStatus {
    #[serde(deserialize_with = "readable_items")]
    pub groups: Vec<DescribedGroup>,
    #[serde(deserialize_with = "readable_items")]
    pub security_group_rules: Vec<SecurityGroupRule>,
    /// This and `rules_planned` count the rules in all of the policy's own security groups. They are stored only until
    /// the policy is applied.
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
    /// Whether the current generation of `policy` has been applied.
    pub fn has_applied(&self, policy: &NetworkPolicy) -> bool {
        self.applied && (self.policy_uid.clone(), self.policy_generation) == policy.uid_and_generation()
    }
}

impl KuryrNetworkPolicy {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::of(&self.metadata)
    }

    /// Whether the Python Kuryr wrote this object.
    pub fn is_inherited(&self) -> bool {
        self.status.digest.is_empty()
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}
