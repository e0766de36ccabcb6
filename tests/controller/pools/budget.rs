//! The sizes of pools for which no minimum is set, and the ports that are made ahead of pods.

use crate::harness::*;

const BUDGET: &str = "[kubernetes]\nvif_pool_driver = neutron\n[vif_pool]\nports_pool_min =";
const CREATE_PORTS: &str = "neutron POST /v2.0/ports";

fn isolating(app: &str) -> Value {
    json!({"podSelector": {"matchLabels": {"app": app}}, "ingress": [{"ports": [{"port": 80}]}]})
}

/// The number of ports in each pool that has security groups of a policy, sorted.
fn sizes_under_policies(world: &World) -> Vec<usize> {
    let mut pools = world.kube.list("kuryrportpools");
    pools.retain(|pool| pool["spec"]["offer"]["groups"].entries().next().is_some());
    let mut sizes = Vec::from_iter(pools.iter().map(|pool| pool["spec"]["ports"].entries().count()));
    sizes.sort();
    sizes
}

#[test]
fn two_nodes_start_a_hundred_pods_in_a_row_without_a_call_to_neutron_and_refill_afterwards() {
    let world = World::start(&[PODS_ONLY, BUDGET]);
    world.await_full_pools(2);
    assert_eq!(world.pod_ports().len(), 220);
    let shop = world.namespace("shop");
    let mark = world.mark();
    for number in 0..100 {
        shop.pod(&format!("p{number}")).start();
    }
    assert!(world.requests_since(mark, CREATE_PORTS).is_empty());
    world.until("the pool to be full again", || world.pod_ports().len() == 320);
}

/// A world whose pods have a /24 with `free` addresses left, in a cloud that does not say how many those are.
fn world_with_unknown_room(free: u8) -> World {
    let world = World::new(&[PODS_ONLY, BUDGET, "[neutron_defaults]\npod_subnet = small"]);
    let network = world.cloud.create("networks", json!({"name": "small"}));
    let subnet = json!({
        "name": "small", "network_id": network.id(), "ip_version": 4, "enable_dhcp": false,
        "cidr": "10.7.0.0/24", "allocation_pools": [{"start": "10.7.0.2", "end": format!("10.7.0.{}", free + 1)}],
    });
    world.cloud.create("subnets", subnet);
    world.inject("neutron GET /v2.0/network-ip-availabilities", Fault::Status(403));
    world.started()
}

#[test]
fn idle_ports_take_little_of_a_small_subnet_whose_use_is_unknown() {
    let world = world_with_unknown_room(250);
    world.sleep(120);
    assert_eq!(world.pod_ports().len(), 20);
}

#[test]
fn pools_that_have_run_into_an_unknown_limit_give_way_and_come_to_rest() {
    let world = world_with_unknown_room(14);
    world.sleep(600);
    let mark = world.mark();
    world.sleep(600);
    assert!(world.requests_since(mark, CREATE_PORTS).is_empty());
    assert!((2..=8).contains(&world.pod_ports().len()), "{}", world.pod_ports().len());
}

#[test]
fn a_waiting_pod_gets_its_port_while_a_refill_of_its_pool_hangs() {
    let world = World::new(&[PODS_ONLY, BUDGET]);
    world.inject(CREATE_PORTS, Fault::Delay(50)).times(2);
    let world = world.started();
    world.until("both refills to begin", || world.requests(CREATE_PORTS).len() == 2);
    let began = world.now();
    world.namespace("shop").pod("web").start();
    assert!((world.now() - began).as_secs() < 5);
    assert_eq!(world.pod_ports().len(), 1);
}

#[test]
fn a_deployments_pods_find_their_ports_ready_in_a_class_that_is_new() {
    let world = World::start(&[SMALL_POOLS, "[vif_pool]\nports_pool_batch = 10"]);
    let shop = world.namespace("shop");
    shop.policy("web").spec(isolating("web")).create();
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": []}});
    let spec = json!({"replicas": 12, "selector": {"matchLabels": {"app": "web"}}, "template": template});
    shop.object("Deployment", "web").spec(spec).create();
    world.until("each node to have ports for half of the pods", || sizes_under_policies(&world) == [6, 6]);

    // The stand-in has no controller for Deployments, so these pods never come, as when a quota refuses them.
    world.within(600, "the pools to go again", || sizes_under_policies(&world).is_empty());
}

#[test]
fn a_pod_that_is_not_scheduled_yet_has_a_port_made_on_each_of_a_few_nodes() {
    let world = World::start(&[SMALL_POOLS]);
    let shop = world.namespace("shop");
    shop.policy("web").spec(isolating("web")).create();
    shop.pod("web").label("app", "web").on("").create();
    world.until("both nodes to have a port for the pod", || sizes_under_policies(&world) == [1, 1]);
}

#[test]
fn a_pod_that_a_policy_has_isolated_can_be_replaced_while_the_controller_is_away() {
    let world = World::start(&[BUDGET]);
    let shop = world.namespace("shop");
    shop.pod("old").label("app", "web").start();
    shop.policy("web").spec(isolating("web")).create();
    world.until("a pool for the pod's new class", || sizes_under_policies(&world) == [1]);
    world.sleep(600);
    world.controller().crash();
    shop.pod("new").label("app", "web").start();
}
