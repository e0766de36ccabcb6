//! A node that is a VM gets a port that only reserves the addresses from which the node forwards.

use super::lifecycle::addresses_in;
use crate::harness::*;

const OPTIONS: &str = "[kubernetes]
connect_nodes = true
vif_pool_driver = multi_pool
[vif_pool]
vif_pool_mapping = neutron-vif:noop,nested-vlan:noop
";

fn vm_port(world: &World) -> Value {
    world.cloud.list("ports?device_id=vm-nested").remove(0)
}

fn remove_node(world: &World) {
    world.node("nested").stop();
    world.kube.delete("nodes", "nested");
}

struct NestedNode;

impl Scenario for NestedNode {
    fn arrange() -> World {
        let world = World::new(&[PODS_ONLY, OPTIONS]);
        // The VM stays throughout, and only its Node comes and goes.
        world.add_nested_node("nested", "nested-vlan");
        remove_node(&world);
        world.started()
    }

    fn act(world: &World) {
        world.node("nested").start();
        world.kube.patch("nodes", "nested", json!({"metadata": {"labels": {"pod_vif": "nested-vlan"}}}));
    }

    fn expect(world: &World) {
        let find = || Some(world.node("nested").kuryr_node()["spec"]["uplink"].clone()).filter(Value::is_object);
        let interface = world.until("the node's interface", find);
        assert_eq!(interface["kind"], "parent");
        let port = world.cloud.get("ports", interface["port"].text());
        let vm_port = vm_port(world);
        assert_eq!(port["description"], world.description_for(&format!("node=nested parent={}", vm_port.id())));
        assert_eq!(port["binding:host_id"], "");

        let addresses = |field| interface["subnets"].items().iter().map(move |subnet| subnet[field].text());
        assert_eq!(addresses("address").count(), 2);
        assert_eq!(addresses_in(&vm_port["fixed_ips"]), addresses("address").collect());
        assert_eq!(addresses_in(&port["fixed_ips"]), addresses("forwardingAddress").collect());
        assert_eq!(addresses_in(&vm_port["allowed_address_pairs"]), addresses_in(&port["fixed_ips"]));
    }

    fn tear_down(world: &World) {
        remove_node(world);
        // The collector would take longer than this.
        world.within(50, "the port to go", || world.cloud.list("ports?device_id=node=nested").is_empty());
        assert_eq!(vm_port(world)["allowed_address_pairs"], json!([]));
    }
}

fault_matrix!(fault_matrix, NestedNode);
