//! The pods of a StatefulSet that keep their ports, and with them their addresses and floating IPs.

use std::collections::BTreeMap;

use crate::harness::*;
use crate::pods::support::*;

const GRANTS: &str = "[grants]
lasting_addresses = shop
external_networks = shop:public-net
subnets = shop:pod
";

fn db<'a>(shop: &Namespace<'a>) -> Manifest<'a> {
    shop.stateful_set("db").option("lasting-address", "true")
}

fn create_db_with_a_floating_ip_and_limits(shop: &Namespace<'_>) {
    let set = db(shop).option("floating-network", "public-net");
    set.annotation(INGRESS_BANDWIDTH, "8M").annotation(EGRESS_BANDWIDTH, "24M").create();
}

/// Waits until `db-0` runs, checks that it has the only port, floating IP and QoS policy, and returns the port.
#[track_caller]
fn await_db_with_a_floating_ip_and_limits(shop: &Namespace<'_>) -> Value {
    let world = shop.world;
    let address = shop.address("db-0");
    let port = only(world.pod_ports());
    assert_eq!(port["fixed_ips"][0]["ip_address"], address);

    let floating_ip = only(world.cloud.list("floatingips"));
    assert_eq!(floating_ip["port_id"], port.id());
    assert_eq!(floating_ip["floating_ip_address"], shop.interface("db-0")["floating_ip"]);

    let policy = only(world.cloud.list("qos/policies"));
    assert_eq!(port["qos_policy_id"], policy.id());
    let limits = policy["rules"].items().iter().map(|rule| (rule["direction"].text(), &rule["max_kbps"]));
    assert_eq!(json!(BTreeMap::from_iter(limits)), json!({"ingress": 8000, "egress": 24000}));
    port
}

struct StatefulSetThatMovesToAnotherNode;

impl Scenario for StatefulSetThatMovesToAnotherNode {
    fn arrange() -> World {
        World::start(&[PODS_ONLY, GRANTS, TAGGED])
    }

    fn act(world: &World) {
        let shop = world.namespace("shop");
        create_db_with_a_floating_ip_and_limits(&shop);
        await_db_with_a_floating_ip_and_limits(&shop);
        let before = shop.interface("db-0");

        move_db(&shop, Some("node2"));
        assert_eq!(shop.interface("db-0"), before);
    }

    fn expect(world: &World) {
        let port = await_db_with_a_floating_ip_and_limits(&world.namespace("shop"));
        assert_eq!(port["binding:host_id"], "node2.lab.test");
        assert_eq!(port["status"], "ACTIVE");
        assert_eq!(port["security_groups"], json!([world.cloud.ids().pod_security_group]));
    }

    fn tear_down(world: &World) {
        world.namespace("shop").delete("statefulsets", "db");
    }
}

fault_matrix!(fault_matrix, StatefulSetThatMovesToAnotherNode);

#[test]
fn a_controller_that_is_killed_after_a_create_makes_no_duplicate() {
    let world = World::start(&[PODS_ONLY, GRANTS]);
    let shop = world.namespace("shop");
    for (collection, filter) in [("qos/policies", ""), ("ports", "?device_owner=compute:kuryr"), ("floatingips", "")] {
        world.inject(&format!("neutron POST /v2.0/{collection}$"), Fault::CrashAfter).once();
        create_db_with_a_floating_ip_and_limits(&shop);
        assert!(world.controller().await_exit().is_err());
        assert_eq!(world.cloud.list(&format!("{collection}{filter}")).len(), 1, "{collection}");

        world.controller().start();
        await_db_with_a_floating_ip_and_limits(&shop);
        delete_pods_and_await_cleanup(&world);
    }
}

#[test]
fn scaling_down_or_deleting_a_stateful_set_frees_its_ports_without_the_collector() {
    let world = World::start(&[PODS_ONLY, GRANTS, COLLECTOR_DELETES_NOTHING]);
    let shop = world.namespace("shop");
    db(&shop).spec(json!({"replicas": 2})).create();
    shop.running("db-0");
    shop.running("db-1");
    let kept = shop.port_id("db-0");

    shop.patch("statefulsets", "db", json!({"spec": {"replicas": 1}}));
    world.within(30, "the second port to go", || unpooled_ports(&world) == [kept.as_str()]);
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn an_ordinal_that_gives_up_its_lasting_address_can_ask_for_the_same_address() {
    let world = World::start(&[PODS_ONLY, GRANTS, SHORT_GRACE_PERIOD]);
    let shop = world.namespace("shop");
    db(&shop).create();
    let address = shop.address("db-0");

    db(&shop).option("lasting-address", "false").option("address", &address).apply();
    move_db(&shop, Some("node2"));
    assert_eq!(shop.address("db-0"), address);
    assert!(!only(world.pod_ports())["description"].text().contains("ordinal="));
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn a_port_that_waits_for_its_next_pod_goes_with_its_namespace_before_the_collectors_next_pass() {
    let world = World::new(&[PODS_ONLY, GRANTS, SHORT_GRACE_PERIOD]);
    let orphan = create_pod_port(&world, &world.description_for("ordinal=default/gone-0"));
    world.controller().start();
    let shop = world.namespace("shop");
    db(&shop).create();
    shop.running("db-0");
    let waiting = shop.port_id("db-0");
    move_db(&shop, None);

    world.until("the port of no StatefulSet to go", || world.cloud.try_get("ports", orphan.id()).is_none());
    // The collector makes a second pass a minute after the start, and the next one ten minutes later.
    world.sleep(65);
    assert_eq!(only(world.pod_ports()).id(), waiting);

    shop.delete_namespace();
    world.within(30, "the port to go", || world.pod_ports().is_empty());
}
