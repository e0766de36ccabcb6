//! Watches that fail while the API server still answers other requests.

use crate::harness::*;

const WATCH_OF_PODS: &str = "kubernetes GET /api/v1/pods?*watch=true";

#[test]
fn a_watch_that_goes_silent_or_is_cut_in_the_middle_of_an_event_is_replaced() {
    let world = World::new(&[PODS_ONLY, "watch_read_timeout = 5"]);
    let shop = world.namespace("shop");
    let controller = world.controller();
    let stall = world.inject(WATCH_OF_PODS, Fault::StallWatch);
    controller.start();
    world.until("/ready to name the silent watch", || {
        !controller.is_ready() && controller.status_line().contains("gone silent")
    });
    shop.pod("found-by-a-new-list").start();

    stall.clear();
    let cut = world.inject(WATCH_OF_PODS, Fault::CutWatch).times(3);
    world.await_fault(&cut);
    world.sleep(1);
    shop.pod("found-after-the-cuts").start();
    controller.await_ready();
    assert_eq!(world.pod_ports().len(), 2);
}
