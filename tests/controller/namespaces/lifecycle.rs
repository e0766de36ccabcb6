//! The network of a namespace, from its first pod to its end.

use std::collections::BTreeSet;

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

struct NamespaceWithAPod;

impl Scenario for NamespaceWithAPod {
    fn arrange() -> World {
        World::start(&[PODS_ONLY, PER_NAMESPACE, TAGGED])
    }

    fn act(world: &World) {
        world.namespace("shop").pod("web").create();
    }

    fn expect(world: &World) {
        let shop = world.namespace("shop");
        assert!(shop.address("web").starts_with("10.128."));
        let namespace = world.kube.get("namespaces", "shop").unwrap();
        let mark = world.description_for(&format!("namespace={}", namespace.uid()));
        let mut networks = world.cloud.list("networks");
        networks.retain(|network| network["description"] == mark);
        let [network] = networks.try_into().unwrap();
        assert_eq!(shop.port("web")["network_id"], network.id());
        let [kuryr_network] = shop.list("kuryrnetworks").try_into().unwrap();
        assert_eq!(kuryr_network["status"]["netId"], network.id());

        let cloud_ids = world.cloud.ids();
        let subnets = world.cloud.list(&format!("subnets?network_id={}", network.id()));
        assert_eq!(subnets.len(), 2);
        let subnet_pools = BTreeSet::from_iter(subnets.iter().map(|subnet| subnet["subnetpool_id"].text()));
        assert_eq!(subnet_pools, [cloud_ids.subnet_pool.as_str(), cloud_ids.subnet_pool_v6.as_str()].into());
        let interfaces = world.cloud.list(&format!("ports?network_id={}&device_id={}", network.id(), cloud_ids.router));
        let addresses = interfaces.iter().flat_map(|port| port["fixed_ips"].items());
        assert_eq!(BTreeSet::from_iter(addresses.map(|it| it["subnet_id"].text().to_owned())), ids(&subnets));
    }

    fn tear_down(world: &World) {
        let shop = world.namespace("shop");
        let network = shop.port("web")["network_id"].take();
        shop.delete_namespace();
        assert_eq!(world.cloud.try_get("networks", network.text()), None, "the network should have gone first");
    }
}

fault_matrix!(fault_matrix, NamespaceWithAPod);

#[test]
fn a_pod_is_told_that_the_subnet_pool_is_full_and_starts_once_that_has_grown() {
    let world = World::new(&[PER_NAMESPACE, "[namespace_subnet]\npod_subnet_pool = tiny"]);
    let too_small = json!({"name": "tiny", "prefixes": ["10.200.0.0/28"], "default_prefixlen": 27});
    let subnet_pool = world.cloud.create("subnetpools", too_small);
    let world = world.started();
    let before = world.inventory();
    let shop = world.namespace("shop");
    shop.pod("web").create();
    assert!(shop.warning("web", "SubnetPoolFull").contains("--pool-prefix"));

    world.cloud.update("subnetpools", subnet_pool.id(), json!({"prefixes": ["10.200.0.0/27"]}));
    assert!(shop.address("web").starts_with("10.200.0."));

    shop.delete_namespace();
    world.await_inventory(&before);
}
