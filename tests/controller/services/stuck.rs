//! Load balancers that Octavia leaves in a PENDING status.

use crate::harness::*;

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
