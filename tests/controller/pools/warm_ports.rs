//! Pods that take the ports which their nodes have plugged ahead of time.

use super::{ONE_PORT, assert_everything_can_be_removed, listed_ports, world_with_full_pools};
use crate::harness::*;

#[test]
fn a_pod_takes_a_warm_port_without_a_call_to_openstack() {
    let world = World::start(&[]);
    let shop = world.namespace("shop");
    world.await_full_pools(2);
    let warm = world.pool("node1")["spec"]["ports"].clone();
    let mark = world.mark();
    for service in ["keystone", "neutron", "octavia"] {
        world.inject(service, Fault::Hang).may_not_fire();
    }

    shop.pod("web").start();
    assert!(warm.get(shop.port_id("web")).is_some());
    let requests = world.requests_since(mark, "");
    let mut before_the_kuryr_port = requests.iter().take_while(|it| !it.matches("kubernetes POST */kuryrports$"));
    assert!(before_the_kuryr_port.all(|request| request.service == "kubernetes"));
}

#[test]
fn a_port_is_not_reused_while_it_is_a_member_of_a_load_balancer() {
    let world = World::start(&["[vif_pool]\nports_pool_min = 1\nports_pool_max = 3\nports_pool_batch = 1"]);
    let shop = world.namespace("shop");
    shop.service("web").create();
    shop.pod("web").create();
    let address = shop.address("web");
    let port = shop.port_id("web");
    shop.await_members("web", &[&address]);
    world.settle();

    // No new port can be made, so the pods take every port that the pool is willing to give.
    world.inject("neutron POST /v2.0/ports", Fault::Status(503));
    let outage = world.inject("octavia", Fault::Status(503));
    shop.delete("pods", "web");
    let names = Vec::from_iter((0..world.pool("node1")["spec"]["ports"].entries().count()).map(|n| format!("p{n}")));
    names.iter().for_each(|name| drop(shop.pod(name).create()));
    world.sleep(45);
    assert_eq!(shop.members("web"), [address.clone()].into());
    let waiting = Vec::from_iter(names.iter().filter(|name| shop.is_pending(name)));
    assert_eq!(waiting.len(), 1);

    outage.clear();
    assert_eq!(shop.address(waiting[0]), address);
    assert_eq!(shop.port_id(waiting[0]), port);
    assert!(shop.members("web").is_empty());
}

#[test]
fn a_pod_never_starts_on_a_generation_of_a_port_that_its_node_has_refused() {
    let world = world_with_full_pools(&[ONE_PORT]);
    let shop = world.namespace("shop");
    let refused = listed_ports(&world, "node1").pop_first().unwrap();
    world.node("node1").refuse(&refused);
    shop.pod("web").start();
    let port = shop.port_id("web");
    // The pod may get the same port once the node has plugged it afresh, which makes it the next generation.
    let generation = shop.get("kuryrports", "web")["status"]["pool"]["generation"].as_u64().unwrap();
    assert_ne!((port, generation), (refused, 1));
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_pod_starts_on_a_warm_port_while_neutron_refuses_connections() {
    let world = world_with_full_pools(&[]);
    let shop = world.namespace("shop");
    let warm = listed_ports(&world, "node1");
    let outage = world.inject("neutron", Fault::Refuse);
    shop.pod("web").start();
    assert!(warm.contains(&shop.port_id("web")));
    world.await_fault(&outage);
    world.clear_faults();
    world.await_full_pools(2);
}
