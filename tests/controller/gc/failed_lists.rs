//! The collector, when it cannot see the whole cluster.

use crate::harness::*;

#[test]
fn the_collector_deletes_nothing_after_a_failed_list() {
    let world = World::start(&[PODS_ONLY, "[collector]\ninterval = 5\ngrace_period = 2"]);
    let fields = json!({
        "network_id": world.cloud.ids().pod_network,
        "device_owner": "compute:kuryr",
        "description": world.description_for("pod=gone"),
    });
    for resource in ["pods", "kuryrports", "kuryrportpools", "nodes"] {
        let failure = world.inject(&format!("kubernetes GET */{resource}$"), Fault::Status(500));
        let failure = failure.when(|request| !request.is_watch());
        let orphan = world.cloud.create("ports", fields.clone());
        let start = world.now();
        world.until("several passes", || failure.fired() >= 3 && (world.now() - start).as_secs() > 10);
        assert_eq!(world.pod_ports(), [orphan], "the list of {resource} failed");

        failure.clear();
        world.until("the orphan to go", || world.pod_ports().is_empty());
    }
}
