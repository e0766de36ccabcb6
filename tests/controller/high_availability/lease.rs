//! The Lease, which lets only one controller write.

use std::time::Duration;

use crate::harness::*;

#[test]
fn a_leader_that_cannot_renew_stops_writing_within_seven_seconds() {
    let world = World::start(&[PODS_ONLY]);
    let shop = world.namespace("shop");
    let leader = world.controller();
    let standby = world.add_controller("");
    assert!(standby.is_standing_by());

    world.inject("kubernetes * */leases/kuryr-controller", Fault::Hang).only_for(leader);
    let renewal = world.requests("kubernetes PATCH */leases/kuryr-controller").pop().unwrap();
    let mark = world.mark();
    for n in 0..9 {
        shop.pod(&format!("web-{n}")).create();
        world.sleep(1);
    }
    shop.running("web-8");

    let mut writes = world.requests_since(mark, "");
    writes.retain(Request::is_write);
    let leaders_last = writes.iter().rfind(|write| write.controller == leader.number).unwrap();
    let standbys_first = writes.iter().find(|write| write.controller == standby.number).unwrap();
    assert!(leaders_last.sent <= renewal.sent + Duration::from_secs(7), "{leaders_last}");
    assert!(leaders_last.sent < standbys_first.sent);
    assert!(standby.is_serving() && !leader.is_serving());
    world.await_no_orphans();
    assert_eq!(world.pod_ports().len(), 9);
}

#[test]
fn when_somebody_deletes_the_lease_the_leader_creates_it_again_and_stays_the_only_leader() {
    const LEASE: &str = "kube-system/kuryr-controller";
    let world = World::start(&[PODS_ONLY]);
    let leader = world.controller();
    let standby = world.add_controller("");
    let mark = world.mark();

    world.kube.delete("leases", LEASE);
    world.until("a new Lease", || world.kube.get("leases", LEASE));
    world.namespace("shop").pod("web").start();
    // This is longer than a standby waits for a Lease that is not renewed.
    world.sleep(12);

    assert!(leader.is_serving() && standby.is_standing_by());
    assert_eq!(world.pod_ports().len(), 1);
    assert!(world.requests_since(mark, "").iter().all(|it| it.controller == leader.number || !it.is_write()));
}
