//! The network of a namespace, from its first pod to its end.

use crate::harness::*;

#[test]
fn a_namespace_gets_a_network_that_goes_with_it() {
    let world = World::start(&[PER_NAMESPACE]);
    let before = world.inventory();
    let shop = world.namespace("shop");
    shop.pod("web").create();
    assert!(shop.address("web").starts_with("10.128."));
    let network = world.cloud.get("networks", shop.port("web")["network_id"].text());
    let uid = world.kube.get("namespaces", "shop").unwrap().uid().to_owned();
    assert_eq!(network["description"], world.description_for(&format!("namespace={uid}")));

    shop.delete_namespace();
    world.await_inventory(&before);
}
