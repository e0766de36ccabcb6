//! Controllers that share the work.

use crate::harness::*;

#[test]
fn a_controller_without_the_service_handler_keeps_the_load_balancers_of_the_shards_that_it_gains() {
    let world = World::start(&[PODS_AND_SERVICES, "[collector]\ngrace_period = 2"]);
    let shop = world.namespace("shop");
    shop.pod("web").create();
    shop.service("web").create();
    shop.await_members("web", &[&shop.address("web")]);
    let before = ids(&shop.load_balancers("web"));
    assert_eq!(before.len(), 1);

    world.configure(&format!("{ACTIVE_ACTIVE}enabled_handlers = vif"));
    world.until("the controller to gain every shard", || world.controller().log().contains("and 48 of Services"));
    world.sleep(10);
    assert_eq!(ids(&shop.load_balancers("web")), before);
    assert!(shop.has("kuryrloadbalancers", "web") && !shop.get("kuryrloadbalancers", "web").is_terminating());

    world.configure("");
    shop.delete("services", "web");
    world.until("the load balancer to go", || shop.load_balancers("web").is_empty());
}
