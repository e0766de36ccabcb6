//! When a port that one pod has used may go to the next.

use super::{ONE_PORT, assert_everything_can_be_removed, end_pod, world_with_full_pools};
use crate::harness::*;

/// Within a test, only a pod that waits for a used port has it checked.
const RARE_CHECKS: &str = "[vif_pool]\nports_pool_update_frequency = 600";

/// The matrix cannot tell this write from the pool's refill, which comes first and gets its faults.
#[test]
fn a_port_is_given_back_exactly_once_whatever_happens_to_that_write() {
    let world = world_with_full_pools(&[RARE_CHECKS]);
    let shop = world.namespace("shop");
    world.controller().restart_after_each_crash();
    for fault in
        [Fault::LoseReply, Fault::CrashAfter, Fault::Status(409), Fault::TooManyRequests(2), Fault::Status(500)]
    {
        shop.pod("web").start();
        let port = shop.port_id("web");
        let entry = || world.pool("node1")["spec"]["ports"][&port].clone();
        let used = entry()["generation"].as_u64().unwrap();
        world.inject("kubernetes PATCH */kuryrportpools/", fault).with_body(r#""lastNamespace":"shop""#).once();

        end_pod(&shop, "web");
        world.until("the KuryrPort to go", || !shop.has("kuryrports", "web"));
        assert_eq!(entry()["generation"], used + 1);
        assert_eq!(entry()["lastNamespace"], "shop");
        assert_ne!(entry()["retire"], true);
    }
    world.await_no_orphans();
}

#[test]
fn an_unchanged_port_goes_to_another_namespace_once_it_is_checked() {
    offer_a_used_port_to_another_namespace(Verdict::Reused, |_, _| {});
}

#[test]
fn a_port_is_not_given_up_because_its_check_was_rate_limited() {
    offer_a_used_port_to_another_namespace(Verdict::Reused, |world, _| {
        world.inject("neutron GET /v2.0/floatingips?port_id", Fault::Status(429)).once();
    });
}

#[test]
fn a_port_whose_security_groups_were_changed_does_not_go_to_another_namespace() {
    offer_a_used_port_to_another_namespace(Verdict::Deleted, |world, port| {
        world.cloud.update("ports", port, json!({"security_groups": []}));
    });
}

#[test]
fn a_port_that_was_given_a_floating_ip_does_not_go_to_another_namespace() {
    offer_a_used_port_to_another_namespace(Verdict::Deleted, |world, port| {
        let public = &world.cloud.ids().public_network;
        world.cloud.create("floatingips", json!({"floating_network_id": public, "port_id": port}));
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Reused,
    Deleted,
}

/// `interfere` gets the id of the port while the first pod runs on it.
fn offer_a_used_port_to_another_namespace(verdict: Verdict, interfere: fn(&World, &str)) {
    let world = world_with_full_pools(&[ONE_PORT, RARE_CHECKS, "[neutron_defaults]\npod_subnet = pod"]);
    let (shop, bank) = (world.namespace("shop"), world.namespace("bank"));
    let mark = world.mark();
    let no_new_ports = world.inject("neutron POST", Fault::Status(503));
    shop.pod("first").start();
    let port = shop.port_id("first");
    interfere(&world, &port);

    end_pod(&shop, "first");
    world.until("the only idle port to count as unchecked", || {
        let status = &world.pool("node1")["status"];
        status["ready"] == 0 && status["unchecked"] == 1
    });
    assert_eq!(world.pool("node1")["spec"]["ports"][&port]["lastNamespace"], "shop");

    bank.pod("second").create();
    world.await_request(mark, &format!("neutron GET /v2.0/floatingips?port_id={port}"));
    assert!(bank.is_pending("second"));
    if verdict == Verdict::Deleted {
        no_new_ports.clear();
        world.until("the changed port to be deleted", || world.cloud.try_get("ports", &port).is_none());
    }
    bank.running("second");
    assert_eq!(bank.port_id("second") == port, verdict == Verdict::Reused);
    assert_everything_can_be_removed(&world);
}

#[test]
fn after_a_restart_a_used_port_serves_no_other_pod_until_the_load_balancers_are_listed() {
    let world = world_with_full_pools(&[RARE_CHECKS]);
    let shop = world.namespace("shop");
    let in_use = || world.pool("node1")["status"]["inUse"].clone();
    shop.pod("first").start();
    let used = shop.port_id("first");
    // If the restart cut a refill short, its ports would be adopted, and would then be held like a used one.
    world.until("the pool to count the pod", || in_use() == 1);
    world.await_full_pools(2);

    world.controller().stop();
    let hang = world.inject("kubernetes GET /apis/openstack.org/v1/kuryringresses", Fault::Hang);
    world.controller().start_without_waiting();
    end_pod(&shop, "first");
    assert_eq!(world.pool("node1")["status"]["ports"][&used], 2);
    shop.pod("second").start();
    assert_ne!(shop.port_id("second"), used);
    world.until("both ports to count as in use", || in_use() == 2);

    hang.clear();
    world.within(180, "the used port to be free", || in_use() == 1);
    assert_everything_can_be_removed(&world);
}
