//! Tests of the node's nftables table, its routes and its Neutron port.

use serde_json::json;

use super::{firewall, port, routes};
use crate::api::kuryr_node::{KuryrNode, NodeInterface};
use crate::api::neutron::{Direction, Family, PortRange};
use crate::api::service::Service;
use crate::api::vif::Route;
use crate::testing;
use crate::testing::{STORED_NODE, from};

fn node_interface() -> NodeInterface {
    from::<KuryrNode>(STORED_NODE.parse().unwrap()).spec.node_interface.unwrap()
}

#[test]
fn a_stored_node_is_read_and_written_back_the_same() {
    let stored: serde_json::Value = include_str!("../../../../tests/fixtures/kuryrnode.nested.json").parse().unwrap();
    let written = json!(from::<KuryrNode>(stored.clone()));
    assert_eq!((&written["spec"], &written["status"]), (&stored["spec"], &stored["status"]));
}

#[test]
fn the_nodes_group_admits_ping_relays_and_host_ports_and_only_pods_to_the_last() {
    let node: KuryrNode = from(testing::STORED_HOST.parse().unwrap());
    let relay = from(
        json!({"node": "n", "protocol": "TCP", "port": 80, "member": "10.244.0.21:8080", "to": "192.0.2.12:8080"}),
    );
    let admitted = |has_kube_proxy| {
        let pods = ["10.244.0.0/16", "fd00::/64"].map(|it| it.parse().unwrap());
        let rules =
            port::rules(&testing::network(), [&relay].into_iter(), &[], node.relayed_ports(), &pods, has_kube_proxy);
        let ingress =
            rules.into_iter().filter(|rule| (rule.direction, rule.ethertype) == (Direction::Ingress, Family::IPv4));
        json!(Vec::from_iter(ingress.map(|rule| (rule.protocol, rule.port_range_min, rule.remote_ip_prefix))))
    };
    let from_pods = |port| json!(["tcp", port, "10.244.0.0/16"]);
    assert_eq!(admitted(false), json!([["icmp", null, null], from_pods(6443), ["tcp", 8080, null], from_pods(10250)]));
    assert_eq!(admitted(true)[0], json!([null, null, "10.244.0.0/16"]));
}

#[test]
fn a_port_needs_two_addresses_in_each_subnet() {
    let mut port = testing::port("uplink");
    assert_eq!(port::subnets(&testing::network(), &port), None);
    for (subnet, address) in [("v4", "10.244.0.4"), ("v6", "fd00::6")] {
        port.fixed_ips.push(from(json!({"subnet_id": subnet, "ip_address": address})));
    }
    let subnets = port::subnets(&testing::network(), &port).unwrap();
    assert_eq!(json!([subnets[0].address, subnets[0].forwarding_address]), json!(["10.244.0.4", "10.244.0.5"]));
}

#[test]
fn pods_call_their_node_only_for_kube_proxy() {
    assert_eq!(routes::of_pods(Some(&node_interface())), []);
    let first = routes::of_pods(Some(&NodeInterface { kube_proxy: true, ..node_interface() })).remove(0);
    assert_eq!(json!([first.destination, first.gateway]), json!(["10.96.0.0/17", "10.244.0.11"]));
}

#[test]
fn the_node_reaches_services_and_the_namespaces_subnets_through_the_router() {
    let routes =
        routes::of_node(&node_interface()).into_iter().filter(|route| route.gateway == "10.244.0.1".parse().ok());
    assert_eq!(json!(Vec::from_iter(routes.map(|route| route.destination))), json!(["10.96.0.0/17", "10.128.0.0/14"]));
}

#[test]
fn a_route_of_the_nodes_own_is_never_overridden() {
    let clashes = |destination: &str, gateway: Option<&str>| {
        let route = Route { destination: destination.parse().unwrap(), gateway: gateway.map(|it| it.parse().unwrap()) };
        routes::find_conflict(&node_interface(), &[route]).is_some()
    };
    assert!(
        clashes("10.244.7.0/24", Some("192.0.2.1")) && clashes("10.96.0.0/17", None) && clashes("10.0.0.0/8", None)
    );
    assert!(!clashes("10.0.0.0/8", Some("192.0.2.1")) && !clashes("0.0.0.0/0", None) && !clashes("192.0.2.0/24", None));
}

#[test]
fn a_nested_node_forwards_from_an_address_of_ours_and_drops_nothing() {
    let node_interface = crate::testing::nested_node().spec.node_interface.unwrap();
    let ruleset = firewall::nested_table(&node_interface, 2).script_from(&Default::default(), firewall::TABLE);
    assert!(ruleset.contains("oif 2 meta nfproto ipv4 ct status dnat fib saddr type != local snat ip to 10.244.0.12"));
    assert!(!ruleset.contains("drop") && !ruleset.contains("kuryr0"), "{ruleset}");
}

#[test]
fn a_chosen_subnet_is_routed_unless_the_node_has_its_own_way_there() {
    let chosen_ranges = ["10.1.0.0/24", "10.2.0.0/24"].map(|range| range.parse().unwrap()).into();
    let node_interface = NodeInterface { chosen_ranges, ..node_interface() };
    let own = [crate::api::vif::Route { destination: "10.2.0.0/16".parse().unwrap(), gateway: None }];
    let routed = Vec::from_iter(routes::to_chosen(&node_interface, &own).iter().map(|it| it.destination.to_string()));
    assert_eq!((routed, routes::find_conflict(&node_interface, &own)), (vec!["10.1.0.0/24".into()], None));
}

#[test]
fn load_balancers_may_call_the_usual_node_ports_and_those_of_their_services() {
    let service = |kind: &str, protocol: &str, node_port: u16| -> Service {
        let ports = json!([{"port": 80, "protocol": protocol, "nodePort": node_port}]);
        from(json!({"metadata": {}, "spec": {"type": kind, "ports": ports}}))
    };
    let services =
        [service("LoadBalancer", "SCTP", 31000), service("LoadBalancer", "TCP", 8443), service("NodePort", "TCP", 22)];
    let ranges = port::node_ports(&testing::network(), services.iter());
    let of_ipv4 =
        ranges.iter().filter(|it| it.family == Family::IPv4).map(|it| json!([it.protocol, it.first, it.last]));
    let usual = |protocol| json!([protocol, 30000, 32767]);
    assert_eq!(Vec::from_iter(of_ipv4), [json!(["TCP", 8443, 8443]), usual("TCP"), usual("UDP"), usual("SCTP")]);
    assert_eq!(PortRange::open_to_all(&Vec::from_iter(ranges.iter().map(PortRange::rule))), ranges);
}
