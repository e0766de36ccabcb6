//! Pools that need new ports from a Neutron that fails, is slow, or has few addresses left.

use std::collections::BTreeSet;

use super::{assert_everything_can_be_removed, listed_ports, world_with_full_pools};
use crate::harness::*;

const CREATE_PORTS: &str = "neutron POST /v2.0/ports";
const EMPTY_POOLS: &str = "[vif_pool]\nports_pool_min = 0";

#[test]
fn a_burst_of_8_pods_on_empty_pools_survives_failed_bulk_creates() {
    start_a_burst_while_bulk_creates_fail(8);
}

#[test]
fn a_burst_of_50_pods_on_empty_pools_survives_failed_bulk_creates() {
    start_a_burst_while_bulk_creates_fail(50);
}

fn start_a_burst_while_bulk_creates_fail(count: usize) {
    let world = World::start(&[PODS_ONLY, SMALL_POOLS, EMPTY_POOLS, "[vif_pool]\nports_pool_batch = 10"]);
    let shop = world.namespace("shop");
    world.inject(CREATE_PORTS, Fault::Status(500)).once();
    world.inject(CREATE_PORTS, Fault::LoseReply).once();

    let pods = Vec::from_iter((0..count).map(|number| format!("p{number}")));
    for (pod, node) in pods.iter().zip(["node1", "node2"].into_iter().cycle()) {
        shop.pod(pod).on(node).create();
    }
    assert_eq!(BTreeSet::from_iter(pods.iter().map(|pod| shop.address(pod))).len(), count);

    let has_enough = |pool: &Value| {
        let number = |field: &str| pool["status"][field].as_u64().unwrap_or(0);
        number("ready") + number("unchecked") >= number("wanted")
    };
    world.settle();
    world.until("the refills to end", || {
        world.kube.list("kuryrportpools").iter().all(has_enough)
            && world.requests("neutron POST").iter().all(|request| request.ended.is_some())
    });
    world.until("every port to be listed", || ids(&world.pod_ports()) == world.pooled_ports());
    assert!(world.most_at_once("neutron POST") <= 6, "calls that isolate a pod should find room");
    assert_everything_can_be_removed(&world);
}

#[test]
fn the_ports_of_a_refill_that_a_crash_cut_short_are_adopted() {
    let world = World::new(&[PODS_ONLY, SMALL_POOLS]);
    world.inject(CREATE_PORTS, Fault::DelayReply(60)).times(2);
    world.controller().start();
    world.until("both refills to reach Neutron", || world.pod_ports().len() == 4);
    let created = ids(&world.pod_ports());
    assert!(world.pooled_ports().is_empty());

    world.controller().crash();
    world.controller().restart();
    world.await_full_pools(2);
    assert_eq!(world.pooled_ports(), created);
    assert_eq!(ids(&world.pod_ports()), created);
    world.namespace("shop").pod("web").start();
    assert_everything_can_be_removed(&world);
}

#[test]
fn idle_ports_leave_a_reserve_of_addresses_and_give_way_to_pods() {
    let sizes = "[vif_pool]\nports_pool_min = 5\nports_pool_batch = 10";
    let world = World::new(&[PODS_ONLY, SMALL_POOLS, sizes, "[neutron_defaults]\npod_subnet = small"]);
    let network = world.cloud.create("networks", json!({"name": "small"}));
    let nine_addresses = json!({
        "name": "small", "network_id": network.id(), "ip_version": 4, "enable_dhcp": false,
        "cidr": "10.7.0.0/24", "allocation_pools": [{"start": "10.7.0.2", "end": "10.7.0.10"}],
    });
    world.cloud.create("subnets", nine_addresses);
    let world = world.started();
    world.await_full_pools(2);
    assert_eq!(["node1", "node2"].map(|node| listed_ports(&world, node).len()), [4, 4]);

    world.cloud.create("ports", json!({"name": "vm", "network_id": network.id()}));
    let shop = world.namespace("shop");
    let pods = Vec::from_iter((0..6).map(|number| format!("p{number}")));
    for pod in &pods {
        shop.pod(pod).on("node2").create();
    }
    assert_eq!(BTreeSet::from_iter(pods.iter().map(|pod| shop.address(pod))).len(), 6);
    world.until("the reserve to be free again", || world.pod_ports().len() <= 7);
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_pod_that_waits_for_its_pool_is_told_of_a_failed_binding() {
    let world = World::new(&[PODS_ONLY, SMALL_POOLS]);
    world.node("node1").set_neutron_host(Some("nowhere"));
    let world = world.started();
    let shop = world.namespace("shop");
    shop.pod("web").create();
    assert!(shop.warning("web", "PortBindingFailed").contains("neutron_host"));

    world.node("node1").set_neutron_host(None);
    shop.running("web");
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_pod_without_a_pool_is_told_that_it_waits_for_a_busy_neutron() {
    start_a_pod_while_neutron_is_busy(&[PODS_ONLY], "create its port");
}

#[test]
fn a_pod_with_an_empty_pool_is_told_that_it_waits_for_a_busy_neutron() {
    start_a_pod_while_neutron_is_busy(&[PODS_ONLY, SMALL_POOLS, EMPTY_POOLS], "pool");
}

fn start_a_pod_while_neutron_is_busy(options: &[&str], awaited: &str) {
    let world = World::start(options);
    let shop = world.namespace("shop");
    world.inject(CREATE_PORTS, Fault::Delay(45)).once();
    shop.pod("web").create();
    let message = shop.warning("web", "WaitingForPort");
    assert!(message.contains("waits for Neutron") && message.contains(awaited), "{message}");
    shop.running("web");
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_reload_resizes_the_pools_without_a_restart() {
    let world = world_with_full_pools(&[]);
    let options = "[vif_pool]\nports_pool_min = 4\nports_pool_max = 4";
    assert!(listed_ports(&world, "node1").len() < 4);
    assert_eq!(world.controller().reload(options), Ok(()));
    world.until("the pools to grow", || world.pod_ports().len() == 8);
}
