//! KuryrPortPool, which holds the ports of one class (see [`PodNetwork`]) on one node. The controller lists the ports
//! in the spec. In the status, the daemon acknowledges them and says which ones it has given to pods.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::api::ObjectMeta;
use litemap::LiteMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::kuryr_node::OVN;
use super::plug::Parent;
use super::pod_network::{Binding, PodNetwork};
use super::{CompactMeta, Id, ObjectKey, SharedList, SharedStr, api_resource, compact_object, if_readable};

pub const FINALIZER: &str = "kuryr.openstack.org/pool-finalizer";
/// Names the cluster whose mark the controller has verified on the pool's ports. It is needed because a copy of a
/// cluster starts with the pools of the original.
pub const CLUSTER_ANNOTATION: &str = "kuryr.openstack.org/cluster";
/// The `lastNamespace` of a port that may have been used by any namespace. No real namespace has this name.
pub const UNKNOWN_NAMESPACE: &str = "";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KuryrPortPool {
    pub metadata: CompactMeta,
    #[serde(default)]
    pub spec: PoolSpec,
    #[serde(default)]
    pub status: PoolStatus,
}
compact_object!(KuryrPortPool, KuryrPortPoolKind);

pub struct KuryrPortPoolKind {
    metadata: ObjectMeta,
}
api_resource!(KuryrPortPoolKind, "openstack.org", "KuryrPortPool", "kuryrportpools", ClusterResourceScope);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolSpec {
    pub node_name: SharedStr,
    pub neutron_host: SharedStr,
    pub backend: SharedStr,
    /// On a nested node, the VM's port, whose trunk carries the pool's ports.
    #[serde(deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
    /// A digest of the options from which `network` was looked up.
    pub settings: SharedStr,
    #[serde(deserialize_with = "if_readable")]
    pub network: Option<PodNetwork>,
    #[serde(deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub request: Option<Box<Request>>,
    /// Without an offer, only the controller gives out the pool's ports.
    #[serde(deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub offer: Option<Offer>,
    /// Most pools list two or three ports, and a `BTreeMap` would allocate room for eleven.
    #[serde(deserialize_with = "readable_entries", serialize_with = "as_map")]
    pub ports: LiteMap<Id, PoolPort>,
}

/// Describes the pods to which the daemon may give the pool's ports by itself. An offer with a field from a later
/// release cannot be read, so a daemon never overlooks a condition that it does not know.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Offer {
    /// If the network belongs to one namespace, this is that namespace's UID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_uid: Option<SharedStr>,
    /// If namespaces choose their project, these are the values of that annotation which lead to the pool's project.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub projects: Option<SharedList<String>>,
    #[serde(deserialize_with = "whole_map", serialize_with = "as_map")]
    pub groups: GroupGenerations,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ignores_policies: bool,
}

/// The security groups that NetworkPolicies give a port, by their purpose. Each has the generation of the policy whose
/// rules it holds, or 0 if it belongs to no single policy.
pub type GroupGenerations = LiteMap<SharedStr, i64>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolPort {
    /// It is incremented each time the port must be plugged again or retired.
    pub generation: u64,
    #[serde(flatten)]
    pub binding: Binding,
    /// Whether Neutron has reported the port ACTIVE. This is only needed without OVN.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub active: bool,
    /// The namespace whose pods have used the port since it was last compared with Neutron.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_namespace: Option<SharedStr>,
    /// Whether a load balancer may still send the last pod's traffic to this port, so that no other pod may get it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub member: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retire: bool,
    /// The UID of a pod that still runs on this retiring port. That pod may get the port again in a new sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_for: Option<SharedStr>,
}

/// An operator's temporary request to fill or drain the pool, made with `kuryrctl pool`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub until: Timestamp,
    /// The requested number of ports. It includes the ports in use, so that the pool is not refilled while a rollout
    /// uses it up.
    #[serde(default)]
    pub total: usize,
    #[serde(default)]
    pub drain: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolStatus {
    #[serde(flatten)]
    pub report: NodeReport,
    #[serde(flatten)]
    pub summary: Summary,
}

/// The daemon's part of the status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeReport {
    /// The generation in which the daemon has plugged each port. For a retiring port, it is the generation in which the
    /// daemon has unplugged it for good.
    #[serde(deserialize_with = "readable_entries", serialize_with = "as_map")]
    pub ports: LiteMap<Id, u64>,
    /// The claims of KuryrPorts that the daemon will never honour, by pod UID.
    #[serde(deserialize_with = "readable_entries")]
    pub refused: BTreeMap<String, Claim>,
    /// The ports that the daemon has given to pods whose KuryrPorts do not name them yet, by pod UID.
    #[serde(deserialize_with = "readable_entries", skip_serializing_if = "BTreeMap::is_empty")]
    pub claims: BTreeMap<String, NodeClaim>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeClaim {
    #[serde(flatten)]
    pub pod: ObjectKey,
    #[serde(flatten)]
    pub claim: Claim,
}

/// The controller's part of the status. It is meant for people and `kuryrctl`, and neither the controller nor the
/// daemon decides anything from it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Summary {
    /// The number of idle ports that any pod can take.
    pub ready: Option<usize>,
    /// The number of idle ports that only the namespace of their last pod can take, until they have been compared with
    /// Neutron.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unchecked: Option<usize>,
    pub wanted: Option<usize>,
    pub in_use: Option<usize>,
    /// Whether the pool gives out no more ports, and is deleted when its last pod ends.
    pub ending: Option<bool>,
    #[serde(rename = "trouble")]
    pub error: Option<String>,
}

/// One generation of a pooled port, which lasts from when the port is plugged until it is released. It serves at most
/// one pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub port: Id,
    pub generation: u64,
}

/// A change to one entry of `spec.ports`. It applies only if the entry's generation has not changed in the meantime.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolPortChange {
    pub port: Id,
    /// The generation that the entry must have. With `None`, the port must not be listed yet.
    pub from_generation: Option<u64>,
    /// The new entry. `None` removes the port from the pool.
    pub to: Option<PoolPort>,
}

impl Summary {
    pub fn idle(&self) -> usize {
        self.ready.unwrap_or(0) + self.unchecked.unwrap_or(0)
    }
}

impl PoolPort {
    /// Returns the first generation of a port.
    pub fn new(binding: Binding, last_namespace: Option<SharedStr>) -> Self {
        Self { generation: 1, binding, active: false, last_namespace, member: false, retire: false, kept_for: None }
    }

    pub fn removal(&self, id: &Id) -> PoolPortChange {
        PoolPortChange { port: id.clone(), from_generation: Some(self.generation), to: None }
    }

    pub fn amended(&self, id: &Id, change: impl FnOnce(&mut Self)) -> PoolPortChange {
        let mut amended = self.clone();
        change(&mut amended);
        PoolPortChange { port: id.clone(), from_generation: Some(self.generation), to: Some(amended) }
    }
}

impl KuryrPortPool {
    pub fn name(&self) -> &str {
        self.metadata.name()
    }

    pub fn key(&self) -> ObjectKey {
        self.metadata.key()
    }

    pub fn belongs_to_cluster(&self, cluster: &str) -> bool {
        self.metadata.annotations.get(CLUSTER_ANNOTATION).is_some_and(|id| id == cluster)
    }

    pub fn is_on_ovn(&self) -> bool {
        self.spec.backend == OVN
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp().is_some()
    }

    /// Whether the pool still lists the claimed generation of the port.
    pub fn is_current(&self, claim: &Claim) -> bool {
        self.spec.ports.get(&claim.port).is_some_and(|listed| listed.generation == claim.generation)
    }

    /// Returns a JSON patch that applies either all of `changes` or none. It tests generations instead of the resource
    /// version, so that changes to different ports of one pool do not conflict.
    pub fn patch(&self, changes: &[PoolPortChange]) -> Value {
        let mut operations = vec![json!({"op": "test", "path": "/metadata/uid", "value": self.metadata.uid()})];
        for PoolPortChange { port, from_generation, to } in changes {
            let path = format!("/spec/ports/{port}");
            operations.push(match from_generation {
                Some(generation) => json!({"op": "test", "path": format!("{path}/generation"), "value": generation}),
                // To the API server, a key that is absent equals null.
                None => json!({"op": "test", "path": path, "value": null}),
            });
            operations.push(match to {
                Some(entry) => json!({"op": "add", "path": path, "value": entry}),
                None => json!({"op": "remove", "path": path}),
            });
        }
        operations.into()
    }
}

impl NodeReport {
    /// Returns the merge patch that turns `old` into this report.
    pub fn changes_from(&self, old: &Self) -> Value {
        fn changes<'a, K: Ord + Serialize + 'a, V: PartialEq + Serialize + 'a>(
            old: impl IntoIterator<Item = (&'a K, &'a V)>,
            new: impl IntoIterator<Item = (&'a K, &'a V)>,
        ) -> Value {
            let (old, new) = (BTreeMap::from_iter(old), BTreeMap::from_iter(new));
            let differing = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
            json!(differing.map(|key| (key, new.get(key))).collect::<BTreeMap<_, _>>())
        }
        json!({
            "ports": changes(&old.ports, &self.ports),
            "refused": changes(&old.refused, &self.refused),
            "claims": changes(&old.claims, &self.claims),
        })
    }
}

fn as_map<S: Serializer, K: Serialize, V: Serialize>(map: &LiteMap<K, V>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(map.iter())
}

fn whole_map<'de, D: Deserializer<'de>>(deserializer: D) -> Result<GroupGenerations, D::Error> {
    Ok(BTreeMap::<SharedStr, i64>::deserialize(deserializer)?.into_iter().collect())
}

fn readable_entries<'de, D, M, K, V>(deserializer: D) -> Result<M, D::Error>
where
    D: Deserializer<'de>,
    M: FromIterator<(K, V)> + IntoIterator<Item = (K, V)>,
    K: std::str::FromStr + Ord,
    V: DeserializeOwned,
{
    let entries = BTreeMap::<String, Value>::deserialize(deserializer)?.into_iter();
    Ok(entries.filter_map(|(key, value)| Some((key.parse().ok()?, serde_json::from_value(value).ok()?))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{STORED_POOL, from, id};

    #[test]
    fn a_stored_pool_is_read_and_written_back_the_same() {
        let stored: Value = STORED_POOL.parse().unwrap();
        let pool: KuryrPortPool = from(stored.clone());
        assert_eq!(pool.spec.ports[&id("used")].last_namespace.as_deref(), Some("shop"));
        assert_eq!((&json!(pool)["spec"], &json!(pool)["status"]), (&stored["spec"], &stored["status"]));
    }

    #[test]
    fn a_damaged_entry_hides_only_itself() {
        let mut stored: Value = STORED_POOL.parse().unwrap();
        stored["spec"]["ports"]["used"]["mac"] = json!("nonsense");
        stored["spec"]["network"] = json!({});
        let pool: KuryrPortPool = from(stored);
        assert_eq!((pool.spec.ports.keys().cloned().collect(), pool.spec.network), (vec![id("old")], None));
    }

    #[test]
    fn a_report_is_sent_as_its_difference() {
        let old: NodeReport = from(json!({"ports": {"same": 1, "raised": 1, "gone": 1}}));
        let new: NodeReport = from(json!({"ports": {"same": 1, "raised": 2, "new": 1}}));
        let changes = json!({"ports": {"raised": 2, "new": 1, "gone": null}, "refused": {}, "claims": {}});
        assert_eq!(new.changes_from(&old), changes);
    }

    #[test]
    fn an_offer_with_an_unknown_condition_is_no_offer() {
        let offer = |offer: Value| from::<PoolSpec>(json!({"offer": offer})).offer;
        assert_eq!(offer(json!({"groups": {}})), Some(Offer::default()));
        assert_eq!(offer(json!({"groups": {}, "ofALaterRelease": true})), None);
    }
}
