//! Pods with several interfaces, from NetworkAttachmentDefinitions.

use super::support::*;
use crate::harness::*;

#[test]
fn a_further_interface_cannot_take_a_cluster_ip() {
    let world = World::start(&[PODS_ONLY, FURTHER_NETWORKS, "[grants]\nsubnets = shop:service"]);
    let shop = world.namespace("shop");
    define_network(&shop, "services", &json!({"subnetId": world.cloud.ids().service_subnet}));

    let networks = json!([{"name": "services", "ips": ["10.96.0.10"]}]);
    shop.pod("web").annotation(NETWORKS_ANNOTATION, &networks.to_string()).create();
    assert!(await_refusal(&shop, "web", "InvalidNetworks").contains("10.96.0.10 is on the Services' subnet"));
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn a_pod_that_waits_for_an_address_on_one_network_holds_and_loses_none_on_the_other() {
    let zed = CloudOptions { neutron: Release(21, 0, 0), ..CloudOptions::default() };
    let options = "[grants]\nsubnets = shop:second\n[neutron_defaults]\npod_subnet = first";
    let world = World::with_cloud(zed, &[PODS_ONLY, FURTHER_NETWORKS, options]);
    // Each subnet has one address to give out.
    create_subnet(&world, "first", "10.7.0.0/30");
    let second = create_subnet(&world, "second", "10.8.0.0/30");
    let vm = world.cloud.create("ports", json!({"network_id": second["network_id"]}));
    let world = world.started();
    let shop = world.namespace("shop");
    define_network(&shop, "second", &json!({"subnetId": second.id()}));

    shop.pod("web").annotation(NETWORKS_ANNOTATION, "second").create();
    shop.warning("web", "SubnetFull");
    world.until("the pod to hold no port", || shop.ports_marked_for("web").is_empty());
    world.cloud.delete("ports", vm.id());
    assert_eq!(shop.address("web"), "10.7.0.2");
    delete_pods_and_await_cleanup(&world);
}
