//! KuryrIngress: the controller's record of the load balancer of the IngressClass with the same name.

use std::collections::BTreeSet;
use std::net::IpAddr;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::kuryr_load_balancer::PublicIp;
use super::{Id, ObjectKey, api_resource, if_readable, readable_items};

pub const FINALIZER: &str = "kuryr.openstack.org/kuryringress-finalizer";
/// Of the port that holds a balancer's address.
pub const VIP_PORT_NAME: &str = "kuryr-ingress";
/// What `status.settled` says while a class has no object, and keeps only its address.
pub const NO_BALANCER: &str = "no balancer";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrIngress {
    pub metadata: ObjectMeta,
    pub spec: IngressSpec,
    pub status: IngressStatus,
}

api_resource!(KuryrIngress, "openstack.org", "KuryrIngress", "kuryringresses", ClusterResourceScope);

/// It never changes. Another spec takes another record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IngressSpec {
    pub class_uid: String,
    /// Somebody else's, to which we only add.
    #[serde(deserialize_with = "if_readable")]
    pub existing_balancer: Option<Id>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IngressStatus {
    #[serde(deserialize_with = "if_readable")]
    pub balancer: Option<Id>,
    /// What the Ingresses' statuses say.
    #[serde(deserialize_with = "if_readable")]
    pub address: Option<IpAddr>,
    #[serde(deserialize_with = "if_readable")]
    pub public_ip: Option<PublicIp>,
    /// The addresses that the balancer sends to, or is about to.
    #[serde(deserialize_with = "readable_items")]
    pub members: Vec<IpAddr>,
    #[serde(deserialize_with = "readable_items")]
    pub certificates: Vec<CertificateEntry>,
    pub uses_barbican: bool,
    #[serde(deserialize_with = "readable_items")]
    pub hosts: Vec<HostEntry>,
    /// While this is set, a 404 for Routes is a failure and no sign that there are none.
    pub serves_routes: bool,
    /// The UIDs of objects that were made in one second, in the order in which we saw them.
    pub seniority: Vec<String>,
    /// The balancer's version, while there is nothing left to do.
    pub settled: Option<String>,
    #[serde(rename = "trouble")]
    pub error: Option<String>,
}

/// A host, and the namespace that claimed it first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostEntry {
    pub host: String,
    pub namespace: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CertificateEntry {
    /// Such as `Secret shop/tls`.
    pub source: String,
    /// Of the chain.
    pub digest: String,
    pub names: BTreeSet<String>,
    /// The digest of the one that stays on the listener until this one is there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
    /// Why it is not what the source holds, or is no good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "trouble")]
    pub error: Option<String>,
}

impl KuryrIngress {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::of(&self.metadata)
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}
