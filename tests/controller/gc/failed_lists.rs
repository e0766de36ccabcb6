//! The collector, when it cannot see the whole cluster.

use super::orphans::create_orphaned_port;
use crate::harness::*;

#[test]
fn the_collector_deletes_nothing_after_a_failed_list() {
    let world = World::start(&[PODS_ONLY, "[collector]\ninterval = 5\ngrace_period = 2"]);
    for resource in ["pods", "kuryrports", "kuryrportpools", "nodes"] {
        let failure = world.inject(&format!("kubernetes GET */{resource}$"), Fault::Status(500));
        let failure = failure.when(|request| !request.is_watch());
        let orphan = create_orphaned_port(&world);
        let start = world.now();
        world.until("several passes", || failure.fired() >= 3 && (world.now() - start).as_secs() > 10);
        assert_eq!(world.pod_ports(), [orphan], "the list of {resource} failed");

        failure.clear();
        world.until("the orphan to go", || world.pod_ports().is_empty());
    }
}

#[test]
fn an_empty_or_failed_list_of_services_deletes_nothing_and_a_pass_deletes_at_most_max_deletions() {
    const LIST: &str = "kubernetes GET /api/v1/services$";
    let world = World::new(&[PODS_ONLY, "[collector]\ninterval = 3\ngrace_period = 2\nmax_deletions = 2"]);
    let empty = world.inject(LIST, Fault::Reply(200, json!({"metadata": {"resourceVersion": "1"}, "items": []})));
    let world = world.started();
    for _ in 0..5 {
        create_orphaned_port(&world);
    }
    world.until("two passes", || world.controller().log().matches("Kubernetes lists no Services").count() > 1);

    empty.clear();
    let failure = world.inject(LIST, Fault::Status(500));
    world.until("three more passes", || failure.fired() > 2);
    assert_eq!(world.pod_ports().len(), 5);

    failure.clear();
    let mark = world.mark();
    world.until("the orphans to go", || world.pod_ports().is_empty());

    // A pass lists the load balancers once, before it deletes anything. The lists of Services do not tell the passes
    // apart, because the watch that has failed makes one too, at a random time.
    let requests = world.requests_since(mark, "");
    let passes = requests.split(|request| request.matches("octavia GET"));
    let deletions = passes.map(|pass| pass.iter().filter(|request| request.matches("neutron DELETE")).count());
    assert_eq!(Vec::from_iter(deletions.filter(|count| *count > 0)), [2, 2, 1]);
}
