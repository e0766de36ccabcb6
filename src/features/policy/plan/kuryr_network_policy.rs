//! Builds the KuryrNetworkPolicy that reports on a NetworkPolicy. It keeps the fields that the Python Kuryr reads, so
//! that a cluster can go back to that.

use serde_json::{Value, json};

use super::groups::GroupKey;
use crate::api::kuryr_network_policy::{FINALIZER, LINK_ANNOTATION};
use crate::api::network_policy::NetworkPolicy;
use crate::api::neutron::{Direction, SecurityGroupRule};
use crate::api::{Id, digest, owned_by};

/// Each rule is listed in both the spec and the status, and the object must fit into etcd.
pub const MAX_RULES_LISTED: usize = 1000;

pub struct Applied<'a> {
    /// The id and rules of the policy's main group, if it has one.
    pub main: Option<(&'a Id, &'a [SecurityGroupRule])>,
    pub groups: Vec<(&'a GroupKey, &'a Id)>,
    /// Whether every group is as planned, and every selected pod is in its groups.
    pub is_complete: bool,
    /// How many of their planned rules the policy's own groups have, and how many are planned.
    pub rules: (usize, usize),
    pub notices: Vec<String>,
}

/// Returns the description that the Python Kuryr gives to a policy's security group.
pub fn inherited_description(namespace: &str, name: &str) -> String {
    format!("Kuryr-Kubernetes Network Policy {namespace}/{name} SG")
}

pub fn build_manifest(policy: &NetworkPolicy, applied: &Applied<'_>) -> Value {
    let mut rules: Vec<_> = applied.main.iter().flat_map(|(_, rules)| *rules).collect();
    rules.sort();
    rules.truncate(MAX_RULES_LISTED);
    let one_way = |direction| -> Vec<_> {
        rules.iter().filter(|it| it.rule.direction == direction).map(|it| json!({"sgRule": it.rule})).collect()
    };
    let with_ids = |SecurityGroupRule { id, security_group_id, rule }: &&SecurityGroupRule| {
        let mut fields = json!(rule);
        fields["id"] = json!(id);
        fields["security_group_id"] = json!(security_group_id);
        fields
    };
    let types = [policy.ingress.as_ref().map(|_| "Ingress"), policy.egress.as_ref().map(|_| "Egress")];
    let groups: Vec<_> = applied.groups.iter().map(|(key, id)| json!({"purpose": key.to_string(), "id": id})).collect();
    let key = policy.key();
    let mut object = json!({
        "metadata": {
            "namespace": key.namespace,
            "name": key.name,
            "annotations": {
                LINK_ANNOTATION: format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies/{}", key.namespace, key.name),
            },
            "finalizers": [FINALIZER],
            "ownerReferences": owned_by(policy),
        },
        "spec": {
            "podSelector": policy.written_selector,
            "policyTypes": Vec::from_iter(types.into_iter().flatten()),
            "ingressSgRules": one_way(Direction::Ingress),
            "egressSgRules": one_way(Direction::Egress),
        },
        "status": {
            "podSelector": policy.written_selector,
            "securityGroupRules": Vec::from_iter(rules.iter().map(with_ids)),
            "policyUid": policy.uid(),
            "policyGeneration": policy.metadata.generation.unwrap_or_default(),
            "groups": groups,
            "applied": applied.is_complete,
            "notices": applied.notices,
        },
    });
    if let Some((id, _)) = applied.main {
        object["status"]["securityGroupId"] = json!(id);
    }
    if !applied.is_complete {
        object["status"]["rulesMade"] = applied.rules.0.into();
        object["status"]["rulesPlanned"] = applied.rules.1.into();
    }
    object["status"]["digest"] = digest(&object).into();
    object
}
