//! Pods whose ports are created when they are scheduled, and deleted when they end.

use super::support::*;
use crate::harness::*;

struct PodWithoutAPool;

impl Scenario for PodWithoutAPool {
    fn arrange() -> World {
        World::start(&[PODS_ONLY, TAGGED])
    }

    fn act(world: &World) {
        world.namespace("shop").pod("web").create();
    }

    fn expect(world: &World) {
        let shop = world.namespace("shop");
        let address = shop.address("web");
        let port = shop.port("web");
        assert_eq!(port["fixed_ips"][0]["ip_address"], address);
        assert_eq!(port["status"], "ACTIVE");
        assert_eq!(port["tags"], json!(["k8s"]));
    }

    fn tear_down(world: &World) {
        world.namespace("shop").delete("pods", "web");
    }
}

fault_matrix!(fault_matrix, PodWithoutAPool);

#[test]
fn a_lost_reply_to_a_create_leaves_exactly_one_port() {
    let world = World::start(&[NO_POOLS]);
    let shop = world.namespace("shop");
    let mark = world.mark();
    world.inject("neutron POST /v2.0/ports", Fault::LoseReply).once();
    shop.pod("web").start();
    assert_eq!(ids(&world.pod_ports()), [shop.port_id("web")].into());
    assert_eq!(only(shop.ports_marked_for("web")).id(), shop.port_id("web"));
    assert_eq!(world.requests_since(mark, "neutron POST").len(), 1);
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn a_pod_that_is_recreated_on_another_node_gets_its_own_port() {
    let world = World::start(&[NO_POOLS]);
    let shop = world.namespace("shop");
    shop.pod("web").start();
    let first = shop.port_id("web");

    // The controller never sees the moment in which there is no pod of that name.
    world.controller().stop();
    shop.delete("pods", "web");
    let pod = shop.pod("web").on("node2").create();
    world.controller().start();

    shop.running("web");
    let port = shop.port("web");
    assert_ne!(port.id(), first);
    assert_eq!(port["binding:host_id"], "node2.lab.test");
    assert_eq!(shop.get("kuryrports", "web")["spec"]["podUid"], pod.uid());
    assert_eq!(world.pod_ports(), [port]);
}

#[test]
fn an_exhausted_quota_is_reported_and_a_released_port_unblocks_the_pod() {
    let world = World::start(&[NO_POOLS]);
    let shop = world.namespace("shop");
    shop.pod("first").start();
    let project = &world.cloud.ids().project;
    let in_use = world.cloud.list(&format!("ports?project_id={project}")).len();
    world.cloud.update("quotas", project, json!({"port": in_use}));

    shop.pod("second").create();
    assert!(shop.warning("second", "QuotaExceeded").contains("openstack quota set"));

    // By then the pod backs off for ten seconds or more, so only the release can start it right after an attempt.
    world.sleep(45);
    world.await_request(world.mark(), "neutron POST /v2.0/ports");
    assert!(shop.is_pending("second"));
    shop.delete("pods", "first");
    world.within(5, "the second pod to run", || !shop.is_pending("second"));
    assert_eq!(ids(&world.pod_ports()), [shop.port_id("second")].into());
}
