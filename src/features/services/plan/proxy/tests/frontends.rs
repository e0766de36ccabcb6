//! Which backends a pod's or the node's call goes to.

use serde_json::json;

use super::super::table::describe;
use super::{Case, web};
use crate::api::kuryr_cluster::LoadBalancerUse;

#[test]
fn terminating_endpoints_are_used_only_while_none_is_ready() {
    let unready =
        web(json!({})).endpoint("10.244.0.4", "node1", json!({"conditions": {"ready": false, "serving": false}}));
    assert_eq!(unready.table(), "10.96.0.7:80/TCP refused");
    let draining = unready.terminating("10.244.0.5", "node1");
    assert_eq!(draining.table(), "10.96.0.7:80/TCP to 10.244.0.5:8080");
    let twice = draining.ready("10.244.0.6", "node2").ready("10.244.0.6", "node2");
    assert_eq!(twice.table(), "10.96.0.7:80/TCP to 10.244.0.6:8080");
}

#[test]
fn the_internal_policy_keeps_calls_on_the_node_but_not_those_to_a_node_port() {
    let spec = json!({"internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local", "ports": [{"port": 80, "nodePort": 30080}]});
    let remote = web(spec).ready("10.244.0.6", "node2");
    assert_eq!(remote.table(), "NodePort 30080/TCP to 10.244.0.6:8080; 10.96.0.7:80/TCP refused");
    assert!(remote.terminating("10.244.0.5", "node1").table().ends_with("10.96.0.7:80/TCP to 10.244.0.5:8080"));
}

#[test]
fn hints_count_only_if_every_ready_endpoint_has_them_and_one_names_us() {
    let backends = |hints: [serde_json::Value; 3]| {
        let add = |case: Case, (at, hints)| case.endpoint(&format!("10.244.1.{at}"), "node2", json!({"hints": hints}));
        let plan = hints.into_iter().enumerate().fold(web(json!({})), add).plan();
        String::from_iter(plan.frontends[0].1.backends.iter().map(|it| it.ip().to_string().pop().unwrap()))
    };
    let zone = |name| json!({"forZones": [{"name": name}]});
    let node = |name| json!({"forZones": [{"name": "a"}], "forNodes": [{"name": name}]});
    assert_eq!(backends([zone("a"), zone("b"), zone("a")]), "02");
    assert_eq!(backends([zone("a"), zone("b"), json!(null)]), "012");
    assert_eq!(backends([zone("c"), zone("b"), zone("b")]), "012");
    assert_eq!(backends([node("node2"), node("node1"), node("node2")]), "1");
    assert_eq!(backends([node("node2"), node("node1"), zone("b")]), "01");
}

#[test]
fn each_family_has_its_own_backends_and_sctp_has_no_entry() {
    let ports = json!([{"port": 80}, {"port": 80, "protocol": "SCTP"}]);
    let case = web(json!({"clusterIPs": ["10.96.0.7", "fd00:96::7"], "ports": ports}));
    let case = case.ready("10.244.0.5", "node1").ready("fd00::5", "node1").ready("::ffff:192.0.2.11", "node1");
    assert_eq!(case.table(), "10.96.0.7:80/TCP to 10.244.0.5:8080; [fd00:96::7]:80/TCP to [fd00::5]:8080");
}

#[test]
fn udp_without_a_backend_is_discarded_and_not_refused() {
    assert_eq!(web(json!({"ports": [{"port": 53, "protocol": "UDP"}]})).table(), "10.96.0.7:53/UDP to 10.96.0.7:9");
}

#[test]
fn pods_reach_a_host_through_a_nodes_port_and_only_for_a_namespace_that_may() {
    let on_node = web(json!({})).ready("192.0.2.12", "node2");
    assert_eq!(on_node.table(), "10.96.0.7:80/TCP refused");
    assert_eq!(web(json!({})).ready("10.244.0.21", "node2").table(), "10.96.0.7:80/TCP refused");
    let expected = "10.96.0.7:80/TCP for pods to 10.244.0.21:8080; 10.96.0.7:80/TCP for the node to 192.0.2.12:8080";
    assert_eq!(on_node.in_namespace("monitoring").table(), expected);
    let api = web(json!({})).ready("192.0.2.10", "").with(|it| it.target_port = 6443);
    assert_eq!(
        api.table(),
        "10.96.0.7:80/TCP for pods to 10.244.0.12:6443; 10.96.0.7:80/TCP for the node to 192.0.2.10:6443"
    );
    assert_eq!(api.with(|it| it.own.spec.node_interface = None).table(), "no entry");
}

#[test]
fn pods_reach_every_nodes_host_ports() {
    let frontends = web(json!({})).view().host_port_frontends().into_iter().map(|(key, it)| (key, it.backends));
    let expected = "192.0.2.10:6443/TCP for pods to 10.244.0.12:6443; 192.0.2.11:10250/TCP for pods to 10.244.0.11:10250; \
                    192.0.2.12:10250/TCP for pods to 10.244.0.21:10250";
    assert_eq!(describe(frontends), expected);
}

#[test]
fn the_node_leaves_a_backend_that_it_has_no_route_to_to_the_load_balancer() {
    let vm = web(json!({})).ready("172.16.0.9", "");
    assert_eq!(vm.table(), "10.96.0.7:80/TCP for pods to 172.16.0.9:8080");
    assert!(vm.plan().frontends[0].1.has_fallback);
    let alone = vm.with(|it| it.cluster.load_balancers = LoadBalancerUse::OnRequest);
    assert_eq!(alone.table(), "10.96.0.7:80/TCP to 172.16.0.9:8080");
    assert!(!alone.plan().frontends[0].1.has_fallback);
}

#[test]
fn external_ips_are_never_translated_and_use_kube_proxy_takes_the_cluster_ip() {
    let case = web(json!({"externalIPs": ["198.51.100.7"]})).ready("10.244.0.5", "node1");
    let preferred = case.with(|it| it.cluster.prefer_kube_proxy = true);
    assert_eq!(preferred.table(), "10.96.0.7:80/TCP to 10.244.0.5:8080");
    assert_eq!(preferred.with(|it| it.own.spec.node_interface.as_mut().unwrap().kube_proxy = true).table(), "no entry");
}

#[test]
fn the_health_check_counts_the_ready_endpoints_on_the_node() {
    let case =
        web(json!({"healthCheckNodePort": 31000})).ready("10.244.0.6", "node2").terminating("10.244.0.4", "node1");
    assert_eq!(case.plan().health_check, Some((31000, 0)));
    assert_eq!(case.ready("10.244.0.5", "node1").ready("fd00::5", "node1").plan().health_check, Some((31000, 1)));
}

#[test]
fn a_floating_ip_is_translated_while_it_leads_to_the_service_unchanged() {
    let case = web(json!({"internalTrafficPolicy": "Local"})).ready("10.244.0.6", "node2").published();
    assert_eq!(case.table(), "10.96.0.7:80/TCP refused; 203.0.113.9:80/TCP to 10.244.0.6:8080");
    let changes: [fn(&mut crate::api::kuryr_load_balancer::KuryrLoadBalancer); 3] = [
        |it| it.spec.changes_traffic = true,
        |it| it.status.is_detached = true,
        |it| it.spec.service_uid = "an earlier Service".into(),
    ];
    for change in changes {
        assert_eq!(case.clone().with(|it| change(it.kuryr_lb.as_mut().unwrap())).table(), "10.96.0.7:80/TCP refused");
    }
}
