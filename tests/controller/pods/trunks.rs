//! The trunk that the controller makes for a VM that has none, and deletes before it blocks the VM's deletion.

use super::support::*;
use crate::harness::*;

const BY_LABEL: &str = "[kubernetes]
vif_pool_driver = multi_pool
[vif_pool]
vif_pool_mapping = neutron-vif:noop,nested-vlan:nested
ports_pool_min = 2
";

fn with_vm(options: &str) -> World {
    let world = World::new(&[BY_LABEL, options]);
    world.add_vm_without_a_trunk("vm", "nested-vlan");
    world
}

fn trunks(world: &World) -> Vec<Value> {
    world.cloud.list("trunks")
}

fn cordon(world: &World, is_cordoned: bool) {
    world.kube.patch("nodes", "vm", json!({"spec": {"unschedulable": is_cordoned}}));
}

/// The node's own port has the same name.
fn vm_port(world: &World) -> String {
    let ports = world.cloud.list("ports").into_iter().filter(|port| port["name"] == "vm" && port["description"] == "");
    only(Vec::from_iter(ports)).id().into()
}

/// Does to the VM's port what Nova does to a port that it did not create.
fn delete_vm(world: &World) {
    world.node("vm").stop();
    let unbound = json!({"device_id": "", "device_owner": "", "binding:host_id": ""});
    world.cloud.update("ports", &vm_port(world), unbound);
}

fn trouble(world: &World) -> String {
    world.until("the node's error", || {
        world.node("vm").kuryr_node()["spec"]["nesting"]["trouble"].as_str().map(String::from)
    })
}

struct PodOnADrainedVm;

impl Scenario for PodOnADrainedVm {
    fn arrange() -> World {
        let world = World::new(&[PODS_ONLY, BY_LABEL, "[vif_pool]\nvif_pool_mapping = nested-vlan:noop"]);
        world.add_vm_without_a_trunk("vm", "nested-vlan");
        cordon(&world, true);
        world.started()
    }

    fn act(world: &World) {
        world.namespace("shop").pod("web").on("vm").create();
    }

    fn expect(world: &World) {
        world.namespace("shop").running("web");
        let trunk = only(trunks(world));
        assert_eq!(trunk["description"], world.description_for("node=vm"));
        assert_eq!(only(trunk["sub_ports"].items().to_vec())["port_id"], world.namespace("shop").port_id("web"));
    }

    fn tear_down(world: &World) {
        world.namespace("shop").delete("pods", "web");
        world.until("the trunk to go", || trunks(world).is_empty());
    }
}

fault_matrix!(fault_matrix, PodOnADrainedVm);

#[test]
fn a_drained_node_has_no_trunk_until_it_is_uncordoned() {
    let world = with_vm("").started();
    let shop = world.namespace("shop");
    shop.pod("web").on("vm").start();

    cordon(&world, true);
    world.settle();
    assert_eq!(trunks(&world).len(), 1);
    shop.delete("pods", "web");
    world.until("the trunk to go", || trunks(&world).is_empty());
    let mark = world.mark();
    world.sleep(900);
    assert!(world.requests_since(mark, "neutron POST /v2.0/trunks").is_empty());

    cordon(&world, false);
    shop.pod("back").on("vm").start();
    assert_eq!(trunks(&world).len(), 1);
}

#[test]
fn the_port_of_a_deleted_vm_can_be_deleted_while_its_node_and_pods_still_exist() {
    let world = with_vm("").started();
    world.namespace("shop").pod("web").on("vm").start();

    delete_vm(&world);
    world.sleep(10);
    assert_eq!(trunks(&world), [] as [Value; 0]);
    world.sleep(900);
    assert_eq!(trunks(&world), [] as [Value; 0]);
    world.cloud.call("DELETE", &format!("ports/{}", vm_port(&world)), Value::Null).unwrap();
}

#[test]
fn a_vm_that_is_only_switched_off_keeps_its_trunk() {
    let world = with_vm("").started();
    world.namespace("shop").pod("web").on("vm").start();
    let before = only(trunks(&world)).id().to_owned();

    world.node("vm").stop();
    world.sleep(900);
    assert_eq!(only(trunks(&world)).id(), before);
}

#[test]
fn the_trunk_goes_with_its_node_also_if_no_controller_ran_then() {
    for runs in [true, false] {
        let world = with_vm(SHORT_GRACE_PERIOD).started();
        world.until("the trunk", || trunks(&world).len() == 1);
        if !runs {
            world.controller().stop();
        }
        world.node("vm").stop();
        world.kube.delete("nodes", "vm");
        if !runs {
            world.controller().start();
        }
        world.until("the trunk to go", || trunks(&world).is_empty());
    }
}

#[test]
fn a_trunk_that_somebody_else_made_stays() {
    let world = World::new(&[BY_LABEL, SHORT_GRACE_PERIOD]);
    world.add_nested_node("vm", "nested-vlan");
    let world = world.started();

    delete_vm(&world);
    world.kube.delete("nodes", "vm");
    world.sleep(900);
    assert_eq!(only(trunks(&world))["name"], "vm");
}

#[test]
fn a_refused_trunk_is_explained_on_the_node() {
    let refusal = |kind| json!({"NeutronError": {"type": kind, "message": "No"}});
    for (status, kind, remedy) in [
        (409, "ParentPortInUse", "trunk: true"),
        (404, "HTTPNotFound", "add trunk to service_plugins"),
        (403, "PolicyNotAuthorized", "may not create trunks"),
    ] {
        let world = with_vm("");
        world.inject("neutron POST /v2.0/trunks", Fault::Reply(status, refusal(kind)));
        let world = world.started();
        assert!(trouble(&world).contains(remedy), "{}", trouble(&world));
        assert!(world.cloud.list("ports").iter().all(|port| !port["description"].text().contains("parent=")));
    }
}
