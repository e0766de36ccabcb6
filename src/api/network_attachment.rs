//! Further networks, as the Network Plumbing Working Group's standard has a pod ask for them and learn of them.

use std::net::IpAddr;

use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use super::kuryr_port::{KuryrPort, PRIMARY};
use super::{Mac, ObjectKey, api_resource};

pub const NETWORKS_ANNOTATION: &str = "k8s.v1.cni.cncf.io/networks";
pub const STATUS_ANNOTATION: &str = "k8s.v1.cni.cncf.io/network-status";
pub const CONFIG_ANNOTATION: &str = "openstack.org/kuryr-config";

#[derive(Clone, Debug, Deserialize)]
pub struct NetworkAttachmentDefinition {
    pub metadata: ObjectMeta,
}

api_resource!(
    NetworkAttachmentDefinition,
    "k8s.cni.cncf.io",
    "NetworkAttachmentDefinition",
    "network-attachment-definitions",
    NamespaceResourceScope
);

/// One further interface that a pod asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    pub definition: ObjectKey,
    pub interface: String,
    pub addresses: Vec<IpAddr>,
    pub mac: Option<Mac>,
}

/// The value of [`STATUS_ANNOTATION`]. A pod with one interface gets none, since Multus may be writing it.
pub fn network_status(record: &KuryrPort) -> Option<String> {
    let entry = |(name, vif): (&str, &super::vif::Vif)| {
        let network = if name == PRIMARY { "kuryr" } else { record.definition_of(name).unwrap_or(&vif.network.name) };
        let ips = Vec::from_iter(vif.addresses().map(|address| address.addr()));
        json!({"name": network, "interface": name, "ips": ips, "mac": vif.mac, "default": name == PRIMARY})
    };
    (!record.status.vifs.further.is_empty()).then(|| Value::from_iter(record.readable_vifs().map(entry)).to_string())
}
