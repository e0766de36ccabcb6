//! Where the node sends packets from outside.

use serde_json::{Value, json};

use super::super::forwarding::{Forwarding, client_keeping_ports, through_load_balancers};
use super::super::nftables::table;
use super::super::udp::UdpTargets;
use super::{Case, web};
use crate::api::nftables::Table;
use crate::api::service::Protocol;
use crate::api::udp_flows::Connection;
use crate::testing::from;

fn tables(cases: &[&Case]) -> (Table, UdpTargets) {
    let planned = Vec::from_iter(cases.iter().filter_map(|case| case.plan().forwarding));
    let view = web(json!({})).view();
    table(&Forwarding {
        relays: &view.relays,
        own_ports: &view.own_ports,
        subnets: &view.interface.as_ref().unwrap().subnets,
        services: planned.iter().collect(),
        ..Forwarding::default()
    })
}

/// Follows the rules from a chain's entry for `key`, and returns the rules at the end without the one that marks.
fn rules_for(table: &Table, chain: &str, key: &str) -> Option<Vec<String>> {
    let rules = table.chains[chain].rules.join("\n");
    let next = rules.split_once(&format!(" {key} : goto "))?.1.split([',', ' ']).next()?;
    Some(table.chains[next].rules.iter().filter(|rule| !rule.starts_with("ct mark")).cloned().collect())
}

fn node_port(mut spec: Value) -> Case {
    spec["ports"] = json!([{"port": 80, "nodePort": 30080}, {"port": 53, "nodePort": 30053, "protocol": "UDP"}]);
    web(spec)
}

#[test]
fn a_node_port_gives_each_backend_the_same_chance() {
    let (table, _) = tables(&[&node_port(json!({})).ready("10.244.0.5", "node1").ready("10.244.0.6", "node2")]);
    let expected = [
        "numgen random mod 2 0 meta l4proto tcp dnat ip to 10.244.0.5:8080",
        "numgen random mod 1 0 meta l4proto tcp dnat ip to 10.244.0.6:8080",
    ];
    assert_eq!(rules_for(&table, "arriving", "tcp . 30080").unwrap(), expected);
    assert_eq!(web(json!({})).ready("10.244.0.5", "node1").plan().forwarding, None);
}

#[test]
fn the_local_policy_drops_packets_from_outside_and_no_endpoint_at_all_refuses_them() {
    let local = node_port(json!({"externalTrafficPolicy": "Local"}));
    assert!(rules_for(&tables(&[&local]).0, "arriving", "tcp . 30080").unwrap()[0].contains("reject"));
    let (table, _) = tables(&[&local.ready("10.244.0.6", "node2")]);
    assert_eq!(rules_for(&table, "arriving", "tcp . 30080").unwrap(), ["drop"]);
    assert!(rules_for(&table, "own", "tcp . 30080").unwrap()[0].ends_with("10.244.0.6:8080"));
}

#[test]
fn a_backend_on_this_node_is_called_directly_and_one_on_another_through_its_port() {
    let case =
        node_port(json!({})).in_namespace("monitoring").ready("192.0.2.11", "node1").ready("192.0.2.12", "node2");
    let (table, _) = tables(&[&case.with(|it| it.target_port = 10250)]);
    let targets = |chain, key| {
        Vec::from_iter(
            rules_for(&table, chain, key).unwrap().iter().map(|it| it.rsplit(' ').next().unwrap().to_owned()),
        )
    };
    assert_eq!(targets("arriving", "tcp . 30080"), ["10.244.0.21:10250", "192.0.2.11:10250"]);
    assert_eq!(targets("own", "10.96.0.7 . tcp . 80"), ["192.0.2.11:10250"]);
    assert_eq!(targets("arriving", "10.244.0.12 . tcp . 6443"), ["192.0.2.10:6443"]);
}

#[test]
fn an_external_ip_goes_to_the_oldest_service_and_a_nodes_address_only_with_a_grant() {
    let with_addresses =
        |ip: &str| web(json!({"clusterIPs": [ip], "externalIPs": ["192.0.2.11", "198.51.100.7", "203.0.113.9"]}));
    let older = with_addresses("10.96.0.7").in_namespace("bar").ready("10.244.0.5", "node1");
    let granted = with_addresses("10.96.0.8").in_namespace("ingress").ready("10.244.0.6", "node1");
    let (table, _) = tables(&[&older, &granted]);
    let backend = |chain, address| {
        Some(rules_for(&table, chain, &format!("{address} . tcp . 80"))?[0].rsplit(' ').next()?.to_owned())
    };
    assert_eq!(backend("arriving", "192.0.2.11").unwrap(), "10.244.0.6:8080");
    assert_eq!(backend("arriving", "198.51.100.7").unwrap(), "10.244.0.5:8080");
    assert_eq!([backend("own", "198.51.100.7"), backend("arriving", "203.0.113.9")], [None, None]);
}

#[test]
fn another_controllers_address_admits_only_the_source_ranges() {
    let rules = |ranges: Value, entry: Value| {
        let case =
            web(json!({"type": "LoadBalancer", "loadBalancerSourceRanges": ranges})).ready("10.244.0.5", "node1");
        let case = case.with(|it| it.service["status"] = json!({"loadBalancer": {"ingress": [entry]}}));
        rules_for(&tables(&[&case]).0, "arriving", "198.51.100.7 . tcp . 80")
    };
    let entry = json!({"ip": "198.51.100.7"});
    let allowed = rules(json!(["10.1.0.0/16", " 10.1.2.3/24", "fd00::/8"]), entry.clone()).unwrap();
    assert_eq!(allowed, ["ip saddr { 10.1.0.0/16 } goto cluster-10.96.0.7-tcp-80", "drop"]);
    assert_eq!(rules(json!(["office"]), entry).unwrap(), ["drop"]);
    assert_eq!(rules(json!([]), json!({"ip": "198.51.100.7", "ipMode": "Proxy"})), None);
}

#[test]
fn only_a_local_backend_on_the_nodes_subnet_sees_its_clients_and_only_if_neutron_allows_it() {
    let ports = |case: &Case| json!(client_keeping_ports(&case.view(), case.plan().forwarding.iter()));
    let backends =
        |spec| node_port(spec).ready("10.244.0.5", "node1").ready("10.244.0.6", "node2").ready("10.128.0.5", "node1");
    let local = backends(json!({"externalTrafficPolicy": "Local"}));
    assert_eq!(ports(&local), json!([["10.244.0.5:8080", "TCP"], ["10.244.0.5:8080", "UDP"]]));
    assert_eq!(ports(&backends(json!({}))), json!([]));
    assert_eq!(ports(&local.with(|it| it.own.spec.node_interface.as_mut().unwrap().any_source = false)), json!([]));
}

#[test]
fn a_node_keeps_only_the_client_addresses_from_which_its_port_may_send() {
    let pods = ["10.244.0.5:8080", "[fd00::5]:8080"].map(|pod| (pod.parse().unwrap(), Protocol::Tcp));
    let rules = |client_ranges: &[ipnet::IpNet]| {
        let (table, _) = table(&Forwarding { keeping_clients: &pods, client_ranges, ..Forwarding::default() });
        table.chains["keep_clients"].rules.clone()
    };
    assert_eq!(rules(&[]).len(), 2);
    let limited = rules(&["128.0.0.0/1".parse().unwrap()]);
    assert!(matches!(&limited[..], [only] if only.contains(" ip saddr { 128.0.0.0/1 } ")), "{limited:?}");
}

#[test]
fn a_huge_service_gets_a_bounded_number_of_rules() {
    let case = (0..4000)
        .fold(node_port(json!({})), |case, n| case.ready(&format!("10.244.{}.{}", 1 + n / 250, n % 250), "node2"));
    assert_eq!(rules_for(&tables(&[&case]).0, "arriving", "tcp . 30080").unwrap().len(), 2500);
}

#[test]
fn without_its_services_a_node_forwards_to_the_cluster_ip() {
    let spec = from(
        json!({"clusterIPs": ["10.96.0.7"], "ports": [{"port": 80, "protocol": "TCP", "targetPort": "80", "nodePort": 30080}]}),
    );
    let (relays, services) = through_load_balancers("node1", &[&spec]);
    let (table, _) = table(&Forwarding {
        relays: &relays,
        own_ports: &relays,
        services: services.iter().collect(),
        ..Forwarding::default()
    });
    assert!(rules_for(&table, "arriving", "tcp . 30080").unwrap()[0].ends_with("dnat ip to 10.96.0.7:80"));
}

#[test]
fn a_tracked_udp_connection_is_stale_if_it_began_too_early_or_its_backend_has_left() {
    let targets = |backends: &[&str]| {
        tables(&[&backends
            .iter()
            .fold(node_port(json!({"externalIPs": ["198.51.100.7"]})), |case, it| case.ready(it, "node1"))])
        .1
    };
    let is_stale = |before: &UdpTargets, now: &UdpTargets, sent_to: &str, answered_by: &str| {
        let connection = Connection { sent_to: sent_to.parse().unwrap(), answered_by: answered_by.parse().unwrap() };
        now.makes_stale(before, connection, &[[192, 0, 2, 11].into(), [127, 0, 0, 1].into()])
    };
    let (none, both, one) = (UdpTargets::default(), targets(&["10.244.0.5", "10.244.0.6"]), targets(&["10.244.0.6"]));
    let too_early = |address| is_stale(&none, &both, address, address);
    assert!(too_early("192.0.2.11:30053") && too_early("198.51.100.7:53"));
    assert!(!too_early("192.0.2.12:30053") && !too_early("127.0.0.1:30053") && !too_early("192.0.2.11:30080"));
    assert!(is_stale(&both, &one, "192.0.2.11:30053", "10.244.0.5:8080"));
    assert!(!is_stale(&both, &one, "192.0.2.11:30053", "10.244.0.6:8080"));
    assert!(is_stale(&one, &none, "192.0.2.11:30053", "10.244.0.6:8080"));
    assert!(!is_stale(&one, &none, "192.0.2.11:30053", "10.244.0.9:8080"), "somebody else has translated it");
}

#[test]
fn a_load_balancers_call_goes_to_any_backend_unless_the_backends_must_see_the_client() {
    let backends = |case: &Case, key| rules_for(&tables(&[case]).0, "arriving", key).map(|rules| rules.len());
    let member = "10.244.0.12 . tcp . 30080";
    let case = node_port(json!({})).ready("10.244.0.5", "node1").ready("10.244.0.6", "node2");
    assert_eq!(backends(&case, member), None);
    let case = case.published();
    assert_eq!(backends(&case, member), Some(2));
    let keeping = case.with(|it| it.kuryr_lb.as_mut().unwrap().spec.keeps_clients = true);
    assert_eq!(backends(&keeping, member), Some(1));
    assert!(tables(&[&keeping]).0.chains["arriving"].rules.last().unwrap().contains("tcp . 30080 : goto cluster-"));
}

#[test]
fn a_load_balancers_clients_must_be_in_the_source_ranges_or_in_the_cluster() {
    let check = |range: &str| {
        let (table, _) = tables(&[&node_port(json!({"loadBalancerSourceRanges": [range]})).published()]);
        let chain = table.chains.get("clients-of-10.96.0.7-tcp-80")?;
        assert!(
            table.chains["source_ranges"].rules[0]
                .contains("10.244.0.12 . tcp . 30080 : jump clients-of-10.96.0.7-tcp-80")
        );
        Some(chain.rules.join("; "))
    };
    let only_inside = check("office").unwrap();
    assert!(only_inside.contains("10.244.0.0/16") && only_inside.ends_with("} return; drop"), "{only_inside}");
    assert_eq!(check("198.51.100.9/24").unwrap(), only_inside.replace(" }", ", 198.51.100.0/24 }"));
    assert_eq!(check("0.0.0.0/0"), None);
}
