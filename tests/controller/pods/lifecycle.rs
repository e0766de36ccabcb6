//! Which pods get a port, and when they give it back.

use super::support::*;
use crate::harness::*;

#[test]
fn finished_pods_give_their_addresses_to_pods_that_wait_for_one() {
    let world = World::new(&[PODS_ONLY, "[neutron_defaults]\npod_subnet = tiny"]);
    let subnet = create_subnet(&world, "tiny", "10.7.0.0/29");
    world.cloud.update("subnets", subnet.id(), json!({"allocation_pools": [{"start": "10.7.0.2", "end": "10.7.0.3"}]}));
    let world = world.started();
    let shop = world.namespace("shop");
    for number in 0..6 {
        shop.pod(&format!("job-{number}")).on(["node1", "node2"][number % 2]).create();
    }

    let message = shop.event("SubnetFull");
    assert!(message.contains(subnet["network_id"].text()) && message.contains("widen the allocation pool"));
    for phase in ["Succeeded", "Failed"].repeat(3) {
        let find = || shop.list("pods").into_iter().find(|pod| pod["status"]["phase"] == "Running");
        shop.finish(world.until("the next pod to run", find).name(), phase);
    }
    world.until("the ports of the finished pods to go", || world.pod_ports().is_empty());
    assert_eq!(shop.list("pods").len(), 6);
    delete_pods_and_await_cleanup(&world);
}

/// The deletion ends although no controller runs, because Kuryr puts no finalizer on a pod.
fn delete_a_pod_while_the_controller_is_down(shop: &Namespace<'_>) {
    shop.pod("web").start();
    shop.world.controller().stop();
    shop.delete("pods", "web");
}

#[test]
fn a_port_is_released_if_its_pod_went_while_the_controller_was_down() {
    let world = World::start(&[PODS_ONLY, COLLECTOR_DELETES_NOTHING]);
    let shop = world.namespace("shop");
    delete_a_pod_while_the_controller_is_down(&shop);
    assert_eq!(world.pod_ports().len(), 1);

    world.controller().start();
    world.until("the port and its KuryrPort to go", || world.pod_ports().is_empty() && !shop.has("kuryrports", "web"));
}

#[test]
fn a_port_is_released_if_its_pod_and_its_kuryr_port_went_while_the_controller_was_down() {
    let world = World::start(&[PODS_ONLY, SHORT_GRACE_PERIOD]);
    let shop = world.namespace("shop");
    delete_a_pod_while_the_controller_is_down(&shop);
    shop.remove_by_force("kuryrports", "web");
    assert_eq!(world.pod_ports().len(), 1);

    world.controller().start();
    world.until("the port to go", || world.pod_ports().is_empty());
    assert!(!shop.has("kuryrports", "web"));
}

#[test]
fn pods_that_need_no_port_get_none_and_hold_nothing_up() {
    let world = World::start(&[PODS_ONLY]);
    let shop = world.namespace("shop");
    let mark = world.mark();
    shop.policy("all").spec(json!({"ingress": [{}]})).create();
    shop.pod("host").spec(json!({"hostNetwork": true})).create();
    shop.pod("nowhere").on("").create();
    shop.pod("no-address").without_sandbox().create();
    shop.running("host");
    shop.pod("ordinary").start();
    let warning = shop.event("PolicyNotEnforced");
    world.settle();

    let kuryr_ports = shop.list("kuryrports");
    assert_eq!(Vec::from_iter(kuryr_ports.iter().map(Json::name)), ["no-address", "ordinary"]);
    assert_eq!(world.pod_ports().len(), 2);
    assert_eq!(world.requests_since(mark, "neutron POST").len(), 2);
    assert_eq!(shop.events(), [warning]);
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn the_python_kuryrs_finalizer_is_removed_from_a_pod_and_others_are_kept() {
    let world = World::start(&[]);
    let shop = world.namespace("shop");
    shop.pod("web").metadata(json!({"finalizers": ["kuryr.openstack.org/pod-finalizer", "example.org/keep"]})).create();
    let finalizers = || shop.get("pods", "web")["metadata"]["finalizers"].take();
    world.until("the finalizer to go", || finalizers() == json!(["example.org/keep"]));

    shop.patch("pods", "web", json!({"metadata": {"finalizers": null}}));
    delete_pods_and_await_cleanup(&world);
}
