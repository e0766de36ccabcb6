//! Pods while Neutron or Keystone misbehaves, or while somebody else changes Neutron.

use super::support::*;
use crate::harness::*;

#[test]
fn a_controller_that_is_killed_before_it_tags_a_new_port_uses_and_tags_that_port() {
    let world = World::start(&[PODS_ONLY, TAGGED]);
    let shop = world.namespace("shop");
    world.inject("neutron POST /v2.0/ports", Fault::CrashAfter).once();
    shop.pod("web").create();
    assert!(world.controller().await_exit().is_err());
    let created = only(shop.ports_marked_for("web"));
    assert_eq!(created["tags"], json!([]));

    world.controller().start();
    shop.running("web");
    let port = only(shop.ports_marked_for("web"));
    assert_eq!(port.id(), created.id());
    assert_eq!(port["tags"], json!(["k8s"]));
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn orphans_are_found_on_every_page_and_ports_that_are_not_ours_are_left_alone() {
    let world = World::new(&[PODS_ONLY, SHORT_GRACE_PERIOD]);
    let foreign = ["", "kuryr cluster=other pod=gone"].map(|description| create_pod_port(&world, description));
    for _ in 0..3 {
        create_pod_port(&world, &world.description_for("pod=gone"));
    }
    world.inject("neutron GET /v2.0/ports", Fault::SmallPages);

    world.controller().start();
    world.until("our orphans to go", || world.pod_ports().len() <= foreign.len());
    world.settle();
    assert_eq!(ids(&world.pod_ports()), ids(&foreign));
    assert!(!world.requests("neutron GET /v2.0/ports?*marker=").is_empty());
}

#[test]
fn a_port_that_is_deleted_before_its_pod_starts_is_replaced() {
    let world = World::start(&[PODS_ONLY]);
    let shop = world.namespace("shop");
    shop.pod("web").without_sandbox().create();
    let first = shop.port_id("web");

    world.cloud.delete("ports", &first);
    world.until("a new port", || shop.port_id("web") != first);
    assert!(shop.event("ActivatePortFailed").contains(&first));
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn a_revoked_token_is_replaced_without_an_event() {
    let world = World::start(&[PODS_ONLY]);
    let shop = world.namespace("shop");
    let mark = world.mark();
    world.inject("neutron POST", Fault::Status(401)).once();

    shop.pod("web").start();
    world.settle();
    assert_eq!(world.requests_since(mark, "keystone POST /v3/auth/tokens").len(), 1);
    assert_eq!(shop.events(), Vec::<String>::new());
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn an_exhausted_quota_is_reported_and_raising_it_starts_the_pod() {
    let world = World::start(&[PODS_ONLY]);
    let shop = world.namespace("shop");
    let set_quota =
        |ports: i32| world.cloud.update("quotas", &world.cloud.ids().project, json!({"port": ports, "force": true}));
    set_quota(0);
    shop.pod("web").create();
    assert!(shop.event("QuotaExceeded").contains("openstack quota set"));

    set_quota(-1);
    assert_eq!(shop.address("web"), shop.port("web")["fixed_ips"][0]["ip_address"]);
    delete_pods_and_await_cleanup(&world);
}
