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
