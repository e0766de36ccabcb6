//! The defaults of the built-in kinds, as far as Kuryr reads them. A Service's addresses and ports have their own file.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::catalog::{DEFINITIONS, NAMESPACES, PODS, Resource};
use super::json::{items_mut, members, remove, set, set_default, text};

pub fn fill_in(resource: &Resource, object: &mut Value, old: Option<&Value>) {
    match resource.name.as_str() {
        DEFINITIONS => {
            let names = &mut object["spec"]["names"];
            let kind = text(&names["kind"]).to_owned();
            set_default(names, "singular", kind.to_lowercase());
            set_default(names, "listKind", format!("{kind}List"));
        }
        "endpointslices.discovery.k8s.io" => endpoint_slice(object),
        "ingresses.networking.k8s.io" => set_default(&mut object["status"], "loadBalancer", json!({})),
        NAMESPACES => {
            object["metadata"]["labels"]["kubernetes.io/metadata.name"] = object["metadata"]["name"].clone();
            object["spec"] = old.map_or_else(|| json!({"finalizers": ["kubernetes"]}), |old| old["spec"].clone());
            set_default(&mut object["status"], "phase", "Active");
        }
        "networkpolicies.networking.k8s.io" => network_policy(&mut object["spec"]),
        "nodes" => ["spec", "status"].into_iter().for_each(|part| set_default(object, part, json!({}))),
        PODS => pod(object),
        "secrets" => {
            set_default(object, "type", "Opaque");
            for (key, plain) in members(&remove(object, "stringData").unwrap_or_default()) {
                object["data"][key] = BASE64_STANDARD.encode(text(plain)).into();
            }
        }
        "services" => service(object, old),
        "statefulsets.apps" => set_default(&mut object["spec"], "replicas", 1),
        _ => {}
    }
}

fn default_protocols(parent: &mut Value) {
    items_mut(parent, "ports").iter_mut().for_each(|port| set_default(port, "protocol", "TCP"));
}

fn endpoint_slice(slice: &mut Value) {
    default_protocols(slice);
    items_mut(slice, "ports").iter_mut().for_each(|port| set_default(port, "name", ""));
    items_mut(slice, "endpoints").iter_mut().for_each(|endpoint| set_default(endpoint, "conditions", json!({})));
    // Unlike other empty lists, these two are sent as null.
    for list in ["endpoints", "ports"] {
        slice[list] = slice[list].take();
    }
}

fn network_policy(spec: &mut Value) {
    set_default(spec, "podSelector", json!({}));
    let types = if spec.get("egress").is_some() { json!(["Ingress", "Egress"]) } else { json!(["Ingress"]) };
    set_default(spec, "policyTypes", types);
    for direction in ["ingress", "egress"] {
        items_mut(spec, direction).iter_mut().for_each(default_protocols);
    }
}

fn pod(pod: &mut Value) {
    let spec = &mut pod["spec"];
    set_default(spec, "restartPolicy", "Always");
    set_default(spec, "terminationGracePeriodSeconds", 30);
    let is_on_host_network = spec["hostNetwork"] == true;
    for list in ["containers", "initContainers"] {
        for port in items_mut(spec, list).iter_mut().flat_map(|container| items_mut(container, "ports")) {
            set_default(port, "protocol", "TCP");
            if is_on_host_network {
                let number = port["containerPort"].clone();
                set_default(port, "hostPort", number);
            }
        }
    }
    let status = &mut pod["status"];
    set_default(status, "phase", "Pending");
    // Where the two disagree, the older field wins.
    match status.get("podIP").cloned() {
        Some(address) if status["podIPs"][0]["ip"] != address => status["podIPs"] = json!([{"ip": address}]),
        Some(_) => {}
        None => {
            let first = status.pointer("/podIPs/0/ip").cloned().unwrap_or_default();
            set(status, "podIP", first);
        }
    }
}

fn service(service: &mut Value, old: Option<&Value>) {
    let spec = &mut service["spec"];
    set_default(spec, "type", "ClusterIP");
    set_default(spec, "sessionAffinity", "None");
    if spec["sessionAffinity"] == "ClientIP" {
        set_default(spec, "sessionAffinityConfig", json!({"clientIP": {"timeoutSeconds": 10800}}));
    } else {
        remove(spec, "sessionAffinityConfig");
    }
    default_protocols(spec);
    for port in items_mut(spec, "ports") {
        let number = port["port"].clone();
        set_default(port, "targetPort", number);
    }
    let kind = text(&spec["type"]).to_owned();
    let is_load_balancer = kind == "LoadBalancer";
    let is_external =
        is_load_balancer || kind == "NodePort" || (kind == "ClusterIP" && spec.get("externalIPs").is_some());
    for (field, applies, default) in [
        ("internalTrafficPolicy", kind != "ExternalName", json!("Cluster")),
        ("externalTrafficPolicy", is_external, json!("Cluster")),
        ("allocateLoadBalancerNodePorts", is_load_balancer, json!(true)),
        ("loadBalancerClass", is_load_balancer, Value::Null),
    ] {
        if applies {
            set_default(spec, field, default);
        } else {
            remove(spec, field);
        }
    }
    let status = &mut service["status"];
    if !is_load_balancer && old.is_some_and(|old| old["spec"]["type"] == "LoadBalancer") {
        remove(status, "loadBalancer");
    }
    set_default(status, "loadBalancer", json!({}));
    for ingress in items_mut(&mut status["loadBalancer"], "ingress").iter_mut().filter(|it| it.get("ip").is_some()) {
        set_default(ingress, "ipMode", "VIP");
    }
}
