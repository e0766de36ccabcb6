//! Pods on a node that is itself a VM.

use super::support::*;
use crate::harness::*;

const BY_LABEL: &str = "[kubernetes]
vif_pool_driver = multi_pool
[vif_pool]
vif_pool_mapping = neutron-vif:noop,nested-vlan:noop,nested-macvlan:noop
";

/// Returns a world that has not been started, with a node `nested` that has this driver.
fn with_nested_node(driver: &str, options: &str) -> World {
    let world = World::new(&[PODS_ONLY, BY_LABEL, options]);
    world.add_nested_node("nested", driver);
    world
}

/// Sets or removes the label that chooses the node's driver, and waits until the KuryrNode agrees.
fn set_driver(world: &World, driver: Option<&str>) {
    world.kube.patch("nodes", "nested", json!({"metadata": {"labels": {"pod_vif": driver}}}));
    world.until("the node to be told of its driver", || nesting(world)["driver"].as_str() == driver);
}

fn nesting(world: &World) -> Value {
    world.node("nested").kuryr_node()["spec"]["nesting"].clone()
}

fn subports(world: &World) -> Vec<Value> {
    world.cloud.find("trunks", "nested")["sub_ports"].items().to_vec()
}

/// `action` is `add_subports` or `remove_subports`.
fn change_trunk(world: &World, action: &str, subport: &Value) {
    let path = format!("trunks/{}/{action}", world.cloud.find("trunks", "nested").id());
    world.cloud.call("PUT", &path, json!({"sub_ports": [subport]})).unwrap();
}

/// Puts the port on the node's trunk, and returns its entry there.
fn attach(world: &World, port: &Value, vlan: u16) -> Value {
    let subport = json!({"port_id": port.id(), "segmentation_type": "vlan", "segmentation_id": vlan});
    change_trunk(world, "add_subports", &subport);
    subport
}

struct PodOnATrunk;

impl Scenario for PodOnATrunk {
    fn arrange() -> World {
        let world = with_nested_node("nested-vlan", "").started();
        set_driver(&world, None);
        world.settle();
        world
    }

    fn act(world: &World) {
        set_driver(world, Some("nested-vlan"));
        world.namespace("shop").pod("web").on("nested").create();
    }

    fn expect(world: &World) {
        let shop = world.namespace("shop");
        let address = shop.address("web");
        let port = shop.port("web");
        assert_eq!(port["fixed_ips"][0]["ip_address"], address);
        assert_eq!(port["status"], "ACTIVE");
        assert_eq!(nesting(world)["parent"]["port"], world.cloud.find("ports", "nested").id());

        let subport = only(subports(world));
        assert_eq!(subport["port_id"], port.id());
        let kuryr_port = shop.get("kuryrports", "web");
        let vif = &kuryr_port["status"]["vifs"]["eth0"]["vif"]["versioned_object.data"];
        assert_eq!(vif["vlan_id"], subport["segmentation_id"]);
    }

    fn tear_down(world: &World) {
        world.namespace("shop").delete("pods", "web");
        world.until("the subport to leave the trunk", || subports(world).is_empty());
        set_driver(world, None);
    }
}

fault_matrix!(fault_matrix, PodOnATrunk);

#[test]
fn a_pods_port_is_on_the_trunk_of_its_node_until_the_pod_ends() {
    let world = World::new(&[BY_LABEL]);
    world.add_nested_node("nested", "nested-vlan");
    let world = world.started();
    let before = world.inventory();
    let shop = world.namespace("shop");

    shop.pod("web").on("nested").start();
    assert_eq!(only(subports(&world))["port_id"], shop.port_id("web"));

    shop.delete("pods", "web");
    world.await_inventory(&before);
    assert!(subports(&world).is_empty());
}

#[test]
fn a_pool_takes_the_python_kuryrs_idle_subport_and_leaves_the_operators() {
    let world = with_nested_node("nested-vlan", "").started();
    let network = &world.cloud.ids().pod_network;
    let idle = world.cloud.create("ports", json!({"network_id": network, "device_owner": "compute:kuryr"}));
    attach(&world, &idle, 700);
    let operators = world.cloud.create("ports", json!({"network_id": network, "name": "storage"}));
    let operators_subport = attach(&world, &operators, 2);

    world.configure(
        "[vif_pool]
vif_pool_mapping = neutron-vif:noop,nested-vlan:nested
ports_pool_min = 3
ports_pool_batch = 3",
    );
    world.await_full_pools(1);
    assert_eq!(world.pool("nested")["spec"]["ports"][idle.id()]["vlan"], 700);
    assert!(!world.pooled_ports().contains(operators.id()));

    world.configure("");
    world.until("the pool to go", || world.kube.list("kuryrportpools").is_empty());
    world.until("the pool's ports to go", || unpooled_ports(&world) == [operators.id()]);
    assert_eq!(only(subports(&world)), operators_subport);
    assert_eq!(world.cloud.try_get("ports", idle.id()), None);
}

#[test]
fn the_collector_deletes_orphans_on_and_off_the_trunk() {
    let world = with_nested_node("nested-vlan", SHORT_GRACE_PERIOD);
    let before = world.resource_ids();
    let mark = world.description_for(&format!("pod=gone parent={}", world.cloud.find("ports", "nested").id()));
    attach(&world, &create_pod_port(&world, &mark), 5);
    let detached = attach(&world, &create_pod_port(&world, &mark), 6);
    change_trunk(&world, "remove_subports", &detached);

    world.controller().start();
    world.until("the orphans to go", || unpooled_ports(&world).is_empty());
    assert!(subports(&world).is_empty());
    assert_eq!(world.resource_ids(), before);
}

#[test]
fn a_node_that_is_no_longer_nested_gets_one_port_for_a_pod_however_often_binding_fails() {
    let world = with_nested_node("nested-vlan", "").started();
    world.until("the node's port to be found", || nesting(&world)["parent"]["port"].is_string());
    set_driver(&world, None);
    assert_eq!(nesting(&world), Value::Null);

    let mark = world.mark();
    world.namespace("shop").pod("web").on("nested").create();
    world.until("three attempts to bind", || world.requests_since(mark, "neutron GET /v2.0/agents").len() >= 3);
    assert_eq!(unpooled_ports(&world).len(), 1);
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn a_macvlan_parent_without_port_security_is_reported_with_the_remedy() {
    let world = with_nested_node("nested-macvlan", "");
    let parent = world.cloud.find("ports", "nested");
    world.cloud.update("ports", parent.id(), json!({"port_security_enabled": false, "security_groups": []}));
    let world = world.started();
    let shop = world.namespace("shop");

    shop.pod("web").on("nested").create();
    assert!(shop.event("NoParentPort").contains("--enable-port-security"));
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn a_pod_on_a_macvlan_is_refused_options_that_would_have_no_effect() {
    let world = with_nested_node("nested-macvlan", "[grants]\nsecurity_groups = shop:web\nports = shop:mine").started();
    let shop = world.namespace("shop");
    create_security_group(&world, "web");
    create_port(&world, json!({"name": "mine"}));

    for (pod, option, value) in [("grouped", "security-groups", "web"), ("borrower", "port", "mine")] {
        shop.pod(pod).on("nested").option(option, value).create();
        assert!(await_refusal(&shop, pod, "InvalidAnnotation").contains("nested"));
    }
    shop.pod("limited").on("nested").annotation(EGRESS_BANDWIDTH, "10M").create();
    assert!(shop.warning("limited", "BandwidthNotLimited").contains("nested-macvlan"));

    shop.running("limited");
    delete_pods_and_await_cleanup(&world);
    assert_eq!(world.cloud.find("ports", "nested")["allowed_address_pairs"], json!([]));
}
