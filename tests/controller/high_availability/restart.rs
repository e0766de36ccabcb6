//! A controller that starts in a cluster which is as it should be.

use crate::harness::*;

#[test]
fn with_a_pod_a_service_and_a_policy_a_second_pass_and_a_restart_write_nothing() {
    let world = World::start(&[]);
    let shop = world.namespace("shop");
    shop.policy("guard").spec(json!({"ingress": [{"ports": [{"port": 8080}]}]})).create();
    shop.pod("web").create();
    shop.service("web").spec(json!({"type": "LoadBalancer"})).create();

    shop.applied("guard");
    shop.await_members("web", &[&shop.address("web")]);
    world.until("the floating IP", || shop.external_addresses("services", "web").len() == 1);
    world.assert_a_second_pass_and_a_restart_write_nothing();
}
