//! Each node's ServiceAccount, and the Role and RoleBinding that let it and the node's kubelet request its tokens. The
//! Node owns all three.

use std::borrow::Cow;
use std::marker::PhantomData;

use k8s_openapi::api::{core, rbac};
use kube::Resource;
use kube::api::{ObjectMeta, Patch};
use serde::Deserialize;
use serde_json::{Value, json};

use super::joining::kubelet_user;
use super::{Cluster, Error};
use crate::api::kuryr_node::Node;
use crate::api::{ObjectKey, owned_by};

/// Each ServiceAccount, Role and RoleBinding in this namespace is named after its node.
pub const NODES_NAMESPACE: &str = "kuryr-nodes";
const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

pub type ServiceAccount = InNodesNamespace<core::v1::ServiceAccount>;
pub type Role = InNodesNamespace<rbac::v1::Role>;
pub type RoleBinding = InNodesNamespace<rbac::v1::RoleBinding>;

/// The metadata of a `K`. Every request and watch is limited to [`NODES_NAMESPACE`], because the controller may access
/// these kinds only there.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Whole", bound = "")]
pub struct InNodesNamespace<K> {
    metadata: ObjectMeta,
    /// The UID of the Node that owns the object. It has its own field because a cache strips the owner references.
    node_uid: Option<String>,
    kind: PhantomData<K>,
}

#[derive(Deserialize)]
struct Whole {
    metadata: ObjectMeta,
}

impl<K> From<Whole> for InNodesNamespace<K> {
    fn from(Whole { mut metadata }: Whole) -> Self {
        let node = metadata.owner_references.take().into_iter().flatten().find(|owner| owner.kind == "Node");
        Self { metadata, node_uid: node.map(|owner| owner.uid), kind: PhantomData }
    }
}

impl<K: Resource<DynamicType = ()>> Resource for InNodesNamespace<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind(_: &()) -> Cow<'_, str> {
        K::kind(&())
    }
    fn group(_: &()) -> Cow<'_, str> {
        K::group(&())
    }
    fn version(_: &()) -> Cow<'_, str> {
        K::version(&())
    }
    fn plural(_: &()) -> Cow<'_, str> {
        K::plural(&())
    }
    fn url_path(_: &(), _: Option<&str>) -> String {
        K::url_path(&(), Some(NODES_NAMESPACE))
    }
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    None,
    ThisNode,
    /// The owner is a deleted Node with the same name. The account must never pass to the new Node, or its old tokens
    /// would stay valid.
    EarlierNode,
}

impl ServiceAccount {
    /// `node` is the Node that currently has the same name as the account.
    pub fn owner(&self, node: Option<&Node>) -> Owner {
        match self.node_uid {
            None => Owner::None,
            Some(_) if node.is_some_and(|node| node.metadata.uid == self.node_uid) => Owner::ThisNode,
            Some(_) => Owner::EarlierNode,
        }
    }
}

pub fn key_of(node: &str) -> ObjectKey {
    ObjectKey { namespace: NODES_NAMESPACE.into(), name: node.into() }
}

fn metadata(name: &str, owner: Option<&Node>) -> Value {
    json!({"namespace": NODES_NAMESPACE, "name": name, "ownerReferences": owner.and_then(owned_by)})
}

/// `owner` is `None` for a node that has not joined the cluster yet.
pub fn service_account(name: &str, owner: Option<&Node>) -> Value {
    json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata(name, owner)})
}

/// Each node needs its own Role, because an RBAC rule cannot refer to the account that makes the request.
pub fn role(node: &Node) -> Value {
    let name = node.key().name;
    json!({
        "apiVersion": format!("{RBAC_GROUP}/v1"),
        "kind": "Role",
        "metadata": metadata(&name, Some(node)),
        "rules": [
            {"apiGroups": [""], "resources": ["serviceaccounts/token"], "resourceNames": [name], "verbs": ["create"]},
            {"apiGroups": [""], "resources": ["serviceaccounts"], "resourceNames": [name], "verbs": ["impersonate"]},
        ],
    })
}

pub fn role_binding(node: &Node) -> Value {
    let name = node.key().name;
    json!({
        "apiVersion": format!("{RBAC_GROUP}/v1"),
        "kind": "RoleBinding",
        "metadata": metadata(&name, Some(node)),
        "roleRef": {"apiGroup": RBAC_GROUP, "kind": "Role", "name": name},
        "subjects": [
            {"kind": "ServiceAccount", "namespace": NODES_NAMESPACE, "name": name},
            {"kind": "User", "apiGroup": RBAC_GROUP, "name": kubelet_user(&name)},
        ],
    })
}

impl Cluster {
    /// Adds the Node to the account's owners. The UID keeps the patch from applying to a new account with the same
    /// name.
    pub async fn set_owner(&self, account: &ServiceAccount, node: &Node) -> Result<ServiceAccount, Error> {
        let changes = json!({"metadata": {"uid": account.metadata.uid, "ownerReferences": owned_by(node)}});
        self.patch(&ObjectKey::of(&account.metadata), Patch::Strategic(changes)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::from;

    #[test]
    fn an_account_belongs_to_one_node_object_and_not_to_a_new_one_with_the_same_name() {
        let [node, recreated] = ["1", "2"].map(|uid| from::<Node>(json!({"metadata": {"name": "n", "uid": uid}})));
        let owned: ServiceAccount = from(service_account("n", Some(&node)));
        let owners = [Some(&node), Some(&recreated), None].map(|node| owned.owner(node));
        assert_eq!(owners, [Owner::ThisNode, Owner::EarlierNode, Owner::EarlierNode]);
        assert_eq!(from::<ServiceAccount>(service_account("n", None)).owner(Some(&node)), Owner::None);
    }
}
