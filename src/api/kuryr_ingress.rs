//! KuryrIngress, in which the controller stores the state of the load balancer of the IngressClass with the same name.

use std::collections::BTreeSet;
use std::net::IpAddr;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::kuryr_load_balancer::PublicIp;
use super::{Id, ObjectKey, api_resource, if_readable, readable_items};

pub const FINALIZER: &str = "kuryr.openstack.org/kuryringress-finalizer";
/// The name of the Neutron port that holds the load balancer's address.
pub const VIP_PORT_NAME: &str = "kuryr-ingress";
/// The value of `status.settled` while a class has no Ingress or Route, and so keeps only its address.
pub const NO_LOAD_BALANCER: &str = "no balancer";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrIngress {
    pub metadata: ObjectMeta,
    pub spec: IngressSpec,
    pub status: IngressStatus,
}

api_resource!(KuryrIngress, "openstack.org", "KuryrIngress", "kuryringresses", ClusterResourceScope);

/// The spec is immutable. If it has to change, the KuryrIngress is replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IngressSpec {
    pub class_uid: String,
    /// A load balancer that somebody else created, and to which Kuryr only adds.
    #[serde(deserialize_with = "if_readable")]
    pub existing_balancer: Option<Id>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IngressStatus {
    #[serde(deserialize_with = "if_readable")]
    pub balancer: Option<Id>,
    /// The address that is published in the status of the Ingresses.
    #[serde(deserialize_with = "if_readable")]
    pub address: Option<IpAddr>,
    #[serde(deserialize_with = "if_readable")]
    pub public_ip: Option<PublicIp>,
    /// The addresses to which the load balancer sends traffic, or is about to.
    #[serde(deserialize_with = "readable_items")]
    pub members: Vec<IpAddr>,
    #[serde(deserialize_with = "readable_items")]
    pub certificates: Vec<CertificateEntry>,
    pub uses_barbican: bool,
    #[serde(deserialize_with = "readable_items")]
    pub hosts: Vec<HostEntry>,
    /// Whether the class serves any Route. If so, a 404 from listing Routes is treated as an error, and not as an empty
    /// list.
    pub serves_routes: bool,
    /// The UIDs of objects that were created in the same second, in the order in which we saw them. It breaks the tie
    /// when the oldest object must win.
    pub seniority: Vec<String>,
    /// The version of the load balancer. It is set only while the load balancer needs no change.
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
    /// Where the certificate comes from, such as `Secret shop/tls`.
    pub source: String,
    /// A digest of the certificate chain.
    pub digest: String,
    pub names: BTreeSet<String>,
    /// The digest of the previous certificate, which stays on the listener until this one is attached.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
    /// Why the certificate is unusable, or differs from the one in its source.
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
