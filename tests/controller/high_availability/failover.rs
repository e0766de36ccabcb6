//! A standby takes over from a leader that ends while pods are starting.

use std::collections::BTreeSet;

use crate::harness::*;

#[test]
fn the_standby_takes_over_from_a_killed_leader_without_listing_the_pods_again() {
    check_failover(|leader| leader.crash());
}

#[test]
fn the_standby_takes_over_from_a_stopped_leader_without_listing_the_pods_again() {
    check_failover(|leader| leader.stop());
}

fn check_failover(end_leader: fn(Controller<'_>)) {
    let world = World::start(&[PODS_ONLY, SMALL_POOLS, "[collector]\ngrace_period = 2"]);
    let shop = world.namespace("shop");
    let standby = world.add_controller("");
    assert!(standby.is_standing_by());
    world.await_full_pools(2);
    let standbys_lists = || {
        let requests = world.requests("kubernetes GET /api/v1/pods$");
        requests.iter().filter(|request| request.controller == standby.number && !request.is_watch()).count()
    };
    let lists_before = standbys_lists();
    assert!(lists_before > 0);

    let names = Vec::from_iter((0..8).map(|n| format!("web-{n}")));
    let mark = world.mark();
    for name in &names[..4] {
        shop.pod(name).create();
    }
    // The pool is too small for these pods, so the leader ends while it waits for more ports.
    world.await_request(mark, "neutron POST /v2.0/ports");
    end_leader(world.controller());
    for name in &names[4..] {
        shop.pod(name).create();
    }

    assert_eq!(BTreeSet::from_iter(names.iter().map(|name| shop.address(name))).len(), names.len());
    world.until("the standby to serve", || standby.is_serving());
    assert_eq!(standbys_lists(), lists_before);
    world.until("every port to be in a pool", || ids(&world.pod_ports()) == world.pooled_ports());
}
