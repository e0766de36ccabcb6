//! Load balancers that Octavia leaves in a PENDING status.

use super::*;

#[test]
fn a_stuck_load_balancer_delays_no_other_service_or_pod() {
    let world = World::start(&["[neutron_defaults]\nlbaas_activation_timeout = 30"]);
    let shop = world.namespace("shop");
    let time_to_serve = |name| {
        let start = world.now();
        shop.service(name).create();
        shop.pod(name).create();
        shop.await_members(name, &[&shop.address(name)]);
        world.now() - start
    };
    let undisturbed = time_to_serve("stuck");
    let load_balancer = shop.load_balancers("stuck").remove(0);
    world.cloud.hold(load_balancer.id());
    shop.pod("second").label("role", "stuck").start();
    world.await_request(world.mark(), &format!("octavia GET */loadbalancers/{}", load_balancer.id()));

    // The time is simulated. The margin covers one more poll of Octavia.
    assert!(time_to_serve("other").as_secs() <= undisturbed.as_secs() + 2);
    assert!(shop.warning("stuck", "LoadBalancerStuck").contains(load_balancer.id()));
    assert_eq!(shop.members("stuck"), [shop.address("stuck")].into());

    world.cloud.release(load_balancer.id());
    shop.await_members("stuck", &[&shop.address("stuck"), &shop.address("second")]);
}

#[test]
fn a_locked_load_balancer_does_not_hold_up_its_namespace_and_is_collected_later() {
    let timeouts = "[neutron_defaults]\nlbaas_activation_timeout = 8\n[collector]\ninterval = 4\ngrace_period = 4";
    let world = World::start(&[NO_POOLS, FREQUENT_DRIFT_CHECKS, timeouts]);
    let before = service_resources(&world);
    let shop = world.namespace("shop");
    create_web(&shop, "LoadBalancer");
    shop.await_members("web", &[FIRST]);
    assert_eq!(shop.external_addresses("services", "web").len(), 1);
    let load_balancer = shop.load_balancers("web").remove(0);

    world.cloud.set_provisioning_status("loadbalancers", load_balancer.id(), "PENDING_UPDATE");
    shop.delete_namespace();
    assert_eq!(ids(&shop.load_balancers("web")), [load_balancer.id().into()].into());
    assert!(floating_addresses(&world).is_empty());

    world.cloud.set_provisioning_status("loadbalancers", load_balancer.id(), "ACTIVE");
    world.until("the collector to delete the load balancer", || service_resources(&world) == before);
}

#[test]
fn changes_to_a_locked_load_balancer_merge_into_one_call_and_nothing_is_written_afterwards() {
    let world = World::start(&[NO_POOLS, FREQUENT_DRIFT_CHECKS, "[neutron_defaults]\nlbaas_activation_timeout = 8"]);
    let before = service_resources(&world);
    let shop = world.namespace("shop");
    create_web(&shop, "ClusterIP");
    shop.await_members("web", &[FIRST]);
    let load_balancer = shop.load_balancers("web").remove(0);

    world.cloud.set_provisioning_status("loadbalancers", load_balancer.id(), "PENDING_UPDATE");
    for number in 10..25 {
        shop.set_endpoints("web", &[FIRST, &format!("10.244.255.{number}")]);
        world.sleep(1);
    }
    shop.set_endpoints("web", &[FIRST, SECOND]);
    shop.event_saying("LoadBalancerStuck", &format!("{} has been PENDING_UPDATE", load_balancer.id()));
    world.settle();

    let mark = world.mark();
    world.cloud.set_provisioning_status("loadbalancers", load_balancer.id(), "ACTIVE");
    shop.await_members("web", &[FIRST, SECOND]);
    let mut writes = world.writes_since(mark);
    writes.retain(|write| !write.starts_with("kubernetes"));
    assert_eq!(writes, [format!("octavia POST /v2/lbaas/pools/{}/members", load_balancer["pools"][0].id())]);

    let mark = world.mark();
    let settled = shop.get("kuryrloadbalancers", "web");
    world.controller().restart();
    let drift_checks = || world.requests_since(mark, "octavia GET /v2/lbaas/loadbalancers?project_id").len();
    world.until("three drift checks", || drift_checks() > 2);
    world.assert_no_writes_since(mark);
    assert_eq!(shop.get("kuryrloadbalancers", "web"), settled);
    delete_services(&shop, &before);
}
