//! A user who has only the role `member`, which Neutron 29 forbids to delete a port with an owner like `compute:kuryr`.

use super::support::*;
use crate::harness::*;

const NESTED: &str = "[kubernetes]\npod_vif_driver = nested-macvlan";

/// Returns a world that has not been started, whose only node is a VM.
fn with_member(options: &[&str]) -> World {
    World::of_member(Release(29, 0, 0), &[&[PODS_ONLY, NESTED], options].concat()).with_only_a_vm("nested-macvlan")
}

/// The collector is off, so the pod's reconciler must finish a deletion that a fault has interrupted.
struct PodOfAMember;

impl Scenario for PodOfAMember {
    fn arrange() -> World {
        with_member(&[COLLECTOR_DELETES_NOTHING]).started()
    }

    fn act(world: &World) {
        world.namespace("shop").pod("web").on("nested").create();
    }

    fn expect(world: &World) {
        world.namespace("shop").running("web");
    }

    fn tear_down(world: &World) {
        world.namespace("shop").delete("pods", "web");
    }
}

fault_matrix!(pod_fault_matrix, PodOfAMember);

struct NodeOfAMember;

impl Scenario for NodeOfAMember {
    fn arrange() -> World {
        with_member(&[COLLECTOR_DELETES_NOTHING]).started()
    }

    fn act(world: &World) {
        world.configure("[kubernetes]\nconnect_nodes = true");
    }

    fn expect(world: &World) {
        world.until("the node's port", || world.node("nested").kuryr_node()["spec"]["uplink"].is_object());
    }

    fn tear_down(world: &World) {
        world.configure("");
        world.until("the node to be disconnected", || world.node("nested").kuryr_node()["spec"]["uplink"].is_null());
    }
}

fault_matrix!(node_fault_matrix, NodeOfAMember);

#[test]
fn the_collector_deletes_each_kind_of_orphan_although_it_crashes_after_changing_its_owner() {
    let world = with_member(&[SHORT_GRACE_PERIOD]);
    let before = world.resource_ids();
    for owner in ["pod=gone", "pool=gone", "ordinal=shop/db-0"] {
        create_pod_port(&world, &world.description_for(owner));
    }
    create_port(
        &world,
        json!({"device_owner": "compute:kuryr-node", "description": world.description_for("node=gone")}),
    );
    let crashes = world.inject("neutron PUT /v2.0/ports", Fault::CrashAfter).with_body("device_owner");

    world.controller().start();
    world.controller().restart_after_each_crash();
    world.within(900, "the orphans to go", || world.resource_ids() == before);
    assert_eq!(crashes.fired(), 4);
}

#[test]
fn a_port_that_a_server_takes_at_the_last_moment_keeps_its_owner() {
    let world = with_member(&[]).started();
    let shop = world.namespace("shop");
    shop.pod("web").on("nested").start();
    let port = shop.port_id("web");

    let change_of_owner = world.inject("neutron PUT /v2.0/ports", Fault::Delay(5)).with_body("device_owner").once();
    shop.delete("pods", "web");
    world.await_fault(&change_of_owner);
    world.cloud.update("ports", &port, json!({"device_owner": "compute:nova"}));
    world.until("the KuryrPort to go", || !shop.has("kuryrports", "web"));
    assert_eq!(world.cloud.get("ports", &port)["device_owner"], "compute:nova");
}
