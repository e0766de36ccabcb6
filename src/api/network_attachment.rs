//! The annotations and the custom resource with which a pod asks for further networks and learns its addresses on them.
//! They follow the standard of the Network Plumbing Working Group.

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

/// Returns the value of [`STATUS_ANNOTATION`]. A pod with only one interface gets none, because Multus may be writing
/// that annotation.
pub fn network_status(kuryr_port: &KuryrPort) -> Option<String> {
    let entry = |(name, vif): (&str, &super::vif::Vif)| {
        let network =
            if name == PRIMARY { "kuryr" } else { kuryr_port.definition_of(name).unwrap_or(&vif.network.name) };
        let ips = Vec::from_iter(vif.addresses().map(|address| address.addr()));
        json!({"name": network, "interface": name, "ips": ips, "mac": vif.mac, "default": name == PRIMARY})
    };
    (!kuryr_port.status.vifs.further.is_empty())
        .then(|| Value::from_iter(kuryr_port.readable_vifs().map(entry)).to_string())
}
