//! Pods on a node that is itself a VM.

use crate::harness::*;

const BY_LABEL: &str = "[kubernetes]
vif_pool_driver = multi_pool
[vif_pool]
vif_pool_mapping = neutron-vif:noop,nested-vlan:noop
";

#[test]
fn a_pods_port_is_on_the_trunk_of_its_node_until_the_pod_ends() {
    let world = World::new(&[BY_LABEL]);
    world.add_nested_node("nested", "nested-vlan");
    let world = world.started();
    let before = world.inventory();
    let shop = world.namespace("shop");
    let subports = || world.cloud.find("trunks", "nested")["sub_ports"].items().to_vec();

    shop.pod("web").on("nested").start();
    assert_eq!(subports().len(), 1);
    assert_eq!(subports()[0]["port_id"], shop.port_id("web"));

    shop.delete("pods", "web");
    world.await_inventory(&before);
    assert!(subports().is_empty());
}
