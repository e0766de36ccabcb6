//! The EndpointSlice controller, which lists the pods that each Service selects.

use std::collections::BTreeMap;

use stand_ins::kubernetes::Kubernetes;

use super::{has_finished, is_owned_by, owner_reference};
use crate::harness::{Json, Value, json};

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const MANAGER: &str = "endpointslice-controller.k8s.io";

pub fn reconcile(kube: &Kubernetes) {
    let mut services = kube.list("services");
    services.retain(|service| service["spec"]["selector"].is_object() && !service.is_terminating());
    if services.is_empty() {
        return;
    }
    let pods = kube.list("pods");
    let slices = kube.list("endpointslices");
    for service in &services {
        let mut wanted = slices_of(service, &pods);
        for slice in slices.iter().filter(|slice| is_owned_by(slice, service)) {
            match wanted.remove(slice.name()) {
                None => kube.delete("endpointslices", &slice.key()),
                Some(new) if ["ports", "endpoints"].iter().any(|list| new[list].items() != slice[list].items()) => {
                    kube.patch("endpointslices", &slice.key(), new);
                }
                Some(_) => {}
            }
        }
        // Nothing can be created in a namespace that is being deleted.
        let namespace = service["metadata"]["namespace"].text();
        if kube.get("namespaces", namespace).is_some_and(|namespace| !namespace.is_terminating()) {
            wanted.into_values().for_each(|slice| drop(kube.create(slice)));
        }
    }
}

/// By name. Each address family has one slice for each set of target ports, or an empty one if no pod is selected.
fn slices_of(service: &Value, pods: &[Value]) -> BTreeMap<String, Value> {
    let mut slices = BTreeMap::new();
    for family in service["spec"]["ipFamilies"].texts() {
        let mut groups: Vec<(Vec<Value>, Vec<Value>)> = Vec::new();
        for pod in pods.iter().filter(|pod| selects(service, pod)) {
            let Some(endpoint) = endpoint(service, pod, family) else { continue };
            let ports = ports(service, pod);
            match groups.iter_mut().find(|(same, _)| *same == ports) {
                Some((_, endpoints)) => endpoints.push(endpoint),
                None => groups.push((ports, vec![endpoint])),
            }
        }
        if groups.is_empty() {
            groups.push(Default::default());
        }
        for (number, (ports, endpoints)) in groups.into_iter().enumerate() {
            let name = format!("{}-{}-{number}", service.name(), family.to_lowercase());
            let metadata = json!({
                "name": name,
                "namespace": service["metadata"]["namespace"],
                "labels": {"kubernetes.io/service-name": service.name(), MANAGED_BY: MANAGER},
                "ownerReferences": [owner_reference(service)],
            });
            let slice = json!({
                "kind": "EndpointSlice", "metadata": metadata,
                "addressType": family, "ports": ports, "endpoints": endpoints,
            });
            slices.insert(name, slice);
        }
    }
    slices
}

fn selects(service: &Value, pod: &Value) -> bool {
    pod["metadata"]["namespace"] == service["metadata"]["namespace"]
        && service["spec"]["selector"].entries().all(|(key, value)| pod["metadata"]["labels"][key] == *value)
        && !has_finished(pod)
}

fn endpoint(service: &Value, pod: &Value, family: &str) -> Option<Value> {
    let mut addresses = pod["status"]["podIPs"].items().iter().map(|entry| entry["ip"].text());
    let address = addresses.find(|address| address.contains(':') == (family == "IPv6"))?;
    let serving = pod["status"]["conditions"].items().iter().any(|it| it["type"] == "Ready" && it["status"] == "True");
    let ready = service["spec"]["publishNotReadyAddresses"] == true || (serving && !pod.is_terminating());
    Some(json!({
        "addresses": [address],
        "conditions": {"ready": ready, "serving": serving, "terminating": pod.is_terminating()},
        "nodeName": pod["spec"]["nodeName"],
        "targetRef": {"kind": "Pod", "namespace": pod["metadata"]["namespace"], "name": pod.name(), "uid": pod.uid()},
    }))
}

/// A target port that is given by name is left out for a pod that has no port of that name.
fn ports(service: &Value, pod: &Value) -> Vec<Value> {
    let resolve = |port: &Value| {
        let mut declared = pod["spec"]["containers"].items().iter().flat_map(|container| container["ports"].items());
        let number = match &port["targetPort"] {
            name @ Value::String(_) => &declared.find(|declared| declared["name"] == *name)?["containerPort"],
            number => number,
        };
        Some(json!({"name": port["name"].as_str().unwrap_or_default(), "protocol": port["protocol"], "port": number}))
    };
    service["spec"]["ports"].items().iter().filter_map(resolve).collect()
}
