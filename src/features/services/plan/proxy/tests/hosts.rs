//! Which ports of a node the controller opens to pods.

use std::sync::Arc;

use serde_json::{Value, json};

use super::super::hosts::{Inputs, host_specs};
use crate::api::hosts::Hosts;
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::service::Protocol;
use crate::testing::{STORED_NODE, from};

/// Returns node1's ports besides kubelet's. Each Service has one endpoint, given as its namespace, address and port.
fn ports(pods: &[Value], services: &[(&str, &str, u16)], extra_ports: &[(Protocol, u16)]) -> Vec<String> {
    let status = json!({
        "addresses": [{"address": "192.0.2.11"}], "conditions": [{"type": "Ready", "status": "True"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    });
    let node: Node = from(json!({"metadata": {"name": "node1"}, "status": status}));
    let kuryr_node: KuryrNode = from(STORED_NODE.parse().unwrap());
    let service = |(namespace, ..): &(&str, _, _)| {
        let spec = json!({"clusterIPs": ["10.96.0.1"], "ports": [{"port": 443}]});
        Arc::new(from(json!({"metadata": {"namespace": namespace, "name": "kubernetes"}, "spec": spec})))
    };
    let slice = |(namespace, address, port): &(&str, &str, u16)| {
        let metadata = json!({"namespace": namespace, "labels": {"kubernetes.io/service-name": "kubernetes"}});
        Arc::new(from(
            json!({"metadata": metadata, "ports": [{"port": port}], "endpoints": [{"addresses": [address]}]}),
        ))
    };
    let specs = host_specs(&Inputs {
        hosts: &Hosts::new([(&node, Some(&kuryr_node))].into_iter()),
        nodes: &[Arc::new(node.clone())],
        pods: &Vec::from_iter(pods.iter().map(|pod| Arc::new(from(pod.clone())))),
        services: &Vec::from_iter(services.iter().map(service)),
        slices: &Vec::from_iter(services.iter().map(slice)),
        pod_ranges: &["10.244.0.0/16".parse().unwrap()],
        extra_ports,
    });
    let mut ports =
        Vec::from_iter(specs["node1"].ports.iter().map(|it| format!("{} {} {}", it.protocol, it.address, it.via)));
    let kubelet = ports.iter().position(|it| it == "TCP 192.0.2.11:10250 10.244.0.11:10250");
    ports.remove(kubelet.unwrap());
    ports
}

fn pod(host_network: bool, port: Value) -> Value {
    let spec = json!({"nodeName": "node1", "hostNetwork": host_network, "containers": [{"ports": [port]}]});
    json!({"metadata": {"namespace": "shop"}, "spec": spec, "status": {"podIPs": [{"ip": "10.244.0.5"}]}})
}

#[test]
fn a_host_port_leads_to_its_pod_and_a_declared_port_to_the_node() {
    let pods = [pod(false, json!({"containerPort": 80, "hostPort": 8080})), pod(true, json!({"containerPort": 9100}))];
    let expected = [
        "TCP 127.0.0.1:8080 10.244.0.5:80",
        "TCP 192.0.2.11:8080 10.244.0.5:80",
        "TCP 192.0.2.11:9100 10.244.0.11:9100",
        "UDP 192.0.2.11:53 10.244.0.11:53",
    ];
    assert_eq!(ports(&pods, &[], &[(Protocol::Udp, 53)]), expected);
}

#[test]
fn pods_get_nothing_for_a_loopback_port_a_finished_pod_or_a_tenants_endpoint() {
    let mut finished = pod(true, json!({"containerPort": 22}));
    finished["status"]["phase"] = json!("Succeeded");
    let pods = [pod(false, json!({"containerPort": 80, "hostPort": 80, "hostIP": "127.0.0.1"})), finished];
    assert_eq!(
        ports(&pods, &[("shop", "192.0.2.11", 22), ("bar", "192.0.2.10", 3306)], &[]),
        ["TCP 127.0.0.1:80 10.244.0.5:80"]
    );
}

#[test]
fn an_endpoint_opens_its_port_if_its_namespace_runs_on_the_node() {
    assert_eq!(
        ports(&[pod(true, json!({}))], &[("shop", "192.0.2.11", 81)], &[]),
        ["TCP 192.0.2.11:81 10.244.0.11:81"]
    );
}

#[test]
fn the_node_relays_only_to_an_api_server_that_neutron_cannot_reach() {
    assert_eq!(ports(&[], &[("default", "192.0.2.10", 6443)], &[]), ["TCP 192.0.2.10:6443 10.244.0.12:6443"]);
    assert_eq!(ports(&[], &[("default", "10.244.9.9", 6443)], &[]), [""; 0]);
}
