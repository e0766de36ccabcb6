//! What the controller asks of Neutron while nothing changes.

use crate::harness::*;

#[test]
fn a_cluster_at_rest_makes_fewer_than_seven_calls_to_neutron_a_minute() {
    let world = World::start(&[SMALL_POOLS]);
    world.await_full_pools(2);
    world.sleep(200);
    let mark = world.mark();
    world.sleep(20 * 70);
    let calls = Vec::from_iter(world.requests_since(mark, "neutron").into_iter().map(|request| request.line));
    assert!((1..20 * 7).contains(&calls.len()), "{} calls: {calls:#?}", calls.len());
}
