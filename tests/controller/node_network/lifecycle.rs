//! The port that puts a node itself on the pod network.

use crate::harness::*;

#[test]
fn a_node_gets_a_port_that_goes_with_it() {
    let world = World::start(&[]);
    let before = world.inventory();
    let node = world.add_node("node3");
    let port = world.until("the port", || node.kuryr_node()["status"]["uplink"]["port"].as_str().map(String::from));
    let port = world.cloud.get("ports", &port);
    assert_eq!(port["description"], world.description_for("node=node3"));
    assert_eq!(port["binding:host_id"], "node3");
    world.await_full_pools(3);

    node.stop();
    world.kube.delete("nodes", "node3");
    world.await_inventory(&before);
}
