//! Some releases of Neutron refuse an address pair whose prefix contains an address of OVN's metadata port.

use std::net::IpAddr;

use ipnet::IpNet;

use super::lifecycle::addresses_in;
use crate::harness::*;

const CONNECTED: &str = "[kubernetes]\nconnect_nodes = true";
const UPDATE_PORT: &str = "neutron PUT /v2.0/ports";

/// Returns a world that has not been started, whose metadata port has the address 10.244.0.2.
fn with_metadata_port(max_allowed_address_pairs: usize, options: &[&str]) -> World {
    let cloud = CloudOptions { neutron: Release(26, 0, 2), max_allowed_address_pairs, ..CloudOptions::default() };
    let world = World::with_cloud(cloud, options);
    let port = json!({
        "network_id": world.cloud.ids().pod_network, "device_owner": "network:distributed",
        "fixed_ips": [{"ip_address": "10.244.0.2"}],
    });
    world.cloud.create("ports", port);
    world
}

fn interface(world: &World) -> Value {
    world.node("node1").kuryr_node()["spec"]["uplink"].clone()
}

fn may_send_from(world: &World, address: &str) -> bool {
    let port = world.cloud.find("ports", "node1");
    let address: IpAddr = address.parse().unwrap();
    addresses_in(&port["allowed_address_pairs"]).iter().any(|pair| pair.parse::<IpNet>().unwrap().contains(&address))
}

fn await_event(world: &World, reason: &str) -> String {
    let find = || world.kube.list("events").into_iter().find(|event| event["reason"] == reason);
    world.until(reason, find)["message"].text().into()
}

fn publish_a_local_node_port(world: &World) {
    let spec = json!({"type": "NodePort", "externalTrafficPolicy": "Local", "ports": [{"port": 80}]});
    world.namespace("shop").object("Service", "web").spec(spec).create();
}

#[test]
fn a_node_with_kube_proxy_is_connected_with_most_of_the_subnet_and_gets_all_once_the_cloud_is_mended() {
    let world = with_metadata_port(10, &[PODS_ONLY, CONNECTED]);
    world.node("node1").set_kube_proxy(true);
    let world = world.started();
    world.until("the node to use kube-proxy", || interface(&world)["kubeProxy"] == true);
    for address in ["10.96.0.1", "fd00:96::1", "fd00:244::5", "10.244.0.40", "10.244.7.255"] {
        assert!(may_send_from(&world, address), "{address}");
    }
    let message = await_event(&world, "AddressPairRefused");
    assert!(message.contains("10.244.0.0/28") && message.contains("26.0.3"), "{message}");

    let mark = world.mark();
    world.sleep(300);
    assert_eq!(world.requests_since(mark, UPDATE_PORT), []);

    world.cloud.set_neutron_release(Release(26, 0, 3));
    world.within(4000, "the whole subnet to be allowed", || may_send_from(&world, "10.244.0.2"));
}

#[test]
fn pods_see_the_clients_for_which_the_port_has_room() {
    let world = with_metadata_port(10, &[PODS_AND_SERVICES]).started();
    publish_a_local_node_port(&world);
    assert!(await_event(&world, "ClientHidden").contains("10.128.0.0/9"));
    world.settle();

    let interface = interface(&world);
    assert_eq!(interface["anySource"], Value::Null);
    let shown = interface["clientRanges"].items().iter().map(Json::text).collect();
    assert_eq!(addresses_in(&world.cloud.find("ports", "node1")["allowed_address_pairs"]), shown);
    for address in ["203.0.113.1", "8.8.8.8", "10.1.0.1", "2001:db8::1"] {
        assert!(may_send_from(&world, address), "{address}");
    }
}

#[test]
fn nothing_is_lost_where_a_port_may_have_enough_pairs() {
    let world = with_metadata_port(40, &[PODS_AND_SERVICES]).started();
    publish_a_local_node_port(&world);
    world.until("the node to show all clients", || interface(&world)["anySource"] == true);
    assert!(may_send_from(&world, "10.244.0.3") && !may_send_from(&world, "10.244.0.2"));
    assert!(world.kube.list("events").iter().all(|event| event["reason"] != "ClientHidden"));
}
