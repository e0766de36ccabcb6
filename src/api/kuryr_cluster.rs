//! KuryrCluster, in which the controller tells every daemon what it needs to know about the whole cluster to serve
//! Services. A cluster has one, and the daemons serve nothing from Services and EndpointSlices until it exists.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::{ObjectKey, api_resource, readable_items};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KuryrCluster {
    pub metadata: ObjectMeta,
    pub spec: KuryrClusterSpec,
}
api_resource!(KuryrCluster, "openstack.org", "KuryrCluster", "kuryrclusters", ClusterResourceScope);

impl KuryrCluster {
    pub fn key() -> ObjectKey {
        ObjectKey::cluster_wide("cluster")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KuryrClusterSpec {
    /// Whether the nodes attach the socket hooks.
    pub socket_hooks: bool,
    /// Whether a node that runs kube-proxy leaves cluster IPs to it.
    pub prefer_kube_proxy: bool,
    pub load_balancers: LoadBalancerUse,
    /// The subnets of pods and of cluster IPs.
    #[serde(deserialize_with = "readable_items")]
    pub ranges: Vec<IpNet>,
    /// The namespace that uses each floating IP. It is empty for that of an IngressClass.
    #[serde(rename = "floatingIPs")]
    pub floating_ips: BTreeMap<String, String>,
    pub grants: AddressGrants,
}

impl KuryrClusterSpec {
    pub fn floating_ips_outside(&self, namespace: &str) -> Vec<IpAddr> {
        let of_others = self.floating_ips.iter().filter(|(_, user)| *user != namespace);
        of_others.filter_map(|(address, _)| address.parse().ok()).collect()
    }
}

/// Which Services get a load balancer in Octavia.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LoadBalancerUse {
    #[default]
    None,
    /// Only the Services that ask for one, or that cannot work without one.
    OnRequest,
    All,
}

/// The two options of `[grants]` that decide about `externalIPs`, as pairs of patterns for a namespace and an address.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AddressGrants {
    #[serde(deserialize_with = "readable_items")]
    pub node_addresses: Vec<(String, String)>,
    #[serde(rename = "floatingIPs", deserialize_with = "readable_items")]
    pub floating_ips: Vec<(String, String)>,
}
