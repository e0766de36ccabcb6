//! A port that belongs to somebody else is neither given to a pod nor deleted.

use crate::harness::*;

#[test]
fn a_pod_whose_status_has_the_address_of_another_pod_does_not_get_that_pods_port() {
    let world = World::start(&[PODS_ONLY, SMALL_POOLS]);
    let shop = world.namespace("shop");
    shop.pod("owner").create();
    let address = shop.address("owner");
    let port = shop.port_id("owner");

    world.controller().stop();
    world.node("node1").stop_kubelet();
    shop.pod("impostor").create();
    shop.patch_status("pods", "impostor", json!({"podIP": address, "podIPs": [{"ip": address}]}));
    world.controller().start();

    assert_ne!(shop.port_id("impostor"), port);
    assert_eq!(shop.port_id("owner"), port);
}

#[test]
fn a_pooled_port_that_a_vm_has_taken_is_not_deleted_with_its_pool() {
    let world = World::start(&[PODS_ONLY, SMALL_POOLS, "[collector]\ngrace_period = 2"]);
    world.await_full_pools(2);
    let taken = world.pool("node1")["spec"]["ports"].entries().next().unwrap().0.clone();
    world.cloud.update("ports", &taken, json!({"device_owner": "compute:nova"}));

    world.configure(NO_POOLS);
    world.until("the pools to go", || world.kube.list("kuryrportpools").is_empty());
    world.until("their other ports to go", || world.pod_ports().is_empty());
    world.settle();
    assert_eq!(world.cloud.get("ports", &taken)["device_owner"], "compute:nova");
}
