//! KuryrNetwork, in which the controller stores a namespace's own network. The object is in that namespace and has the
//! same name.

use std::collections::BTreeMap;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::namespace::Namespace;
use super::pod_network::PodNetwork;
use super::{Id, ObjectKey, api_resource, if_readable};

pub const FINALIZER: &str = "kuryrnetwork.finalizers.kuryr.openstack.org";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrNetwork {
    pub metadata: ObjectMeta,
    pub spec: NetworkSpec,
    pub status: NetworkStatus,
}
api_resource!(KuryrNetwork, "openstack.org", "KuryrNetwork", "kuryrnetworks", NamespaceResourceScope);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkSpec {
    pub ns_name: String,
    pub project_id: String,
    pub ns_labels: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkStatus {
    #[serde(deserialize_with = "if_readable")]
    pub net_id: Option<Id>,
    /// The first subnet, which `subnet_cidr` describes too.
    pub subnet_id: Option<String>,
    #[serde(rename = "subnetCIDR")]
    pub subnet_cidr: Option<String>,
    pub router_id: Option<String>,
    /// It is set once pods can use the network. The Python Kuryr did not write it.
    #[serde(deserialize_with = "if_readable")]
    pub network: Option<PodNetwork>,
}

impl KuryrNetwork {
    pub fn key_in(namespace: &str) -> ObjectKey {
        ObjectKey { namespace: namespace.into(), name: namespace.into() }
    }

    pub fn for_namespace(namespace: &Namespace, project: Option<&Id>) -> Self {
        let name = Some(namespace.name().to_owned());
        let finalizers = Some(vec![FINALIZER.into()]);
        Self {
            metadata: ObjectMeta { namespace: name.clone(), name, finalizers, ..ObjectMeta::default() },
            spec: NetworkSpec {
                ns_name: namespace.name().into(),
                project_id: project.map(Id::to_string).unwrap_or_default(),
                ns_labels: namespace.labels.to_map().into_iter().map(|(key, value)| (key, value.into())).collect(),
            },
            status: NetworkStatus::default(),
        }
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{STORED_NETWORK, from};

    #[test]
    fn a_stored_object_is_read_and_written_back_the_same() {
        let stored: Value = STORED_NETWORK.parse().unwrap();
        let written = json!(from::<KuryrNetwork>(stored.clone()));
        assert_eq!((&written["spec"], &written["status"]), (&stored["spec"], &stored["status"]));
    }
}
