//! The objects that a new cluster has.

use serde_json::json;

use super::Kubernetes;
use super::services::{IPV4_RANGE, IPV6_RANGE};

/// The same as in the lab.
const API_SERVER_ADDRESS: &str = "192.0.2.10";

pub fn populate(cluster: &Kubernetes) {
    for name in ["default", "kube-system"] {
        cluster.create(json!({"kind": "Namespace", "metadata": {"name": name}}));
    }
    cluster.create(json!({
        "kind": "ServiceCIDR",
        "metadata": {"name": "kubernetes"},
        "spec": {"cidrs": [IPV4_RANGE, IPV6_RANGE]},
    }));
    cluster.create(json!({
        "kind": "Service",
        "metadata": {"name": "kubernetes", "labels": {"component": "apiserver", "provider": "kubernetes"}},
        "spec": {"clusterIP": "10.96.0.1", "ports": [{"name": "https", "port": 443, "targetPort": 6443}]},
    }));
    cluster.create(json!({
        "kind": "EndpointSlice",
        "metadata": {"name": "kubernetes", "labels": {"kubernetes.io/service-name": "kubernetes"}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [API_SERVER_ADDRESS], "conditions": {"ready": true}}],
        "ports": [{"name": "https", "port": 6443}],
    }));
}
