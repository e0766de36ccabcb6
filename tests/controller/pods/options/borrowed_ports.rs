//! Pods that run on a port of the user's, and hand it back as it was.

use crate::harness::*;
use crate::pods::support::*;

const GRANTS: &str = "[grants]
ports = shop:ledger
security_groups = shop:own
dns_names = shop:*
floating_ips = shop:*
";

fn with_a_port_to_borrow() -> World {
    let world = World::start(&[PODS_ONLY, GRANTS]);
    create_port(&world, json!({"name": "ledger", "description": "mine", "dns_name": "before"}));
    create_security_group(&world, "own");
    world
}

fn borrower(world: &World) -> Manifest<'_> {
    let pod = world.namespace("shop").pod("web");
    pod.option("port", "ledger").option("security-groups", "own").option("dns-name", "during")
}

#[track_caller]
fn await_the_pod_on_the_port(world: &World) -> Value {
    let shop = world.namespace("shop");
    let address = shop.address("web");
    let port = shop.port("web");
    assert_eq!(port["name"], "ledger");
    assert_eq!(port["fixed_ips"][0]["ip_address"], address);
    assert_eq!(port["device_owner"], BORROWED_DEVICE_OWNER);
    assert_eq!(port["binding:host_id"], "node1");
    assert_eq!(port["security_groups"], json!([world.cloud.find("security-groups", "own").id()]));
    assert_eq!(port["dns_name"], "during");
    port
}

#[track_caller]
fn await_the_port_as_it_was(world: &World) {
    let port = || world.cloud.find("ports", "ledger");
    world.until("the port to be free", || world.kube.list("kuryrports").is_empty() && port()["device_owner"] == "");
    let original = json!({
        "device_id": "", "binding:host_id": "", "security_groups": [world.cloud.ids().pod_security_group],
        "dns_name": "before", "description": "mine", "qos_policy_id": null,
    });
    let port = port();
    for (field, value) in original.entries() {
        assert_eq!(port[field], *value, "{field}");
    }
    assert!(world.pod_ports().is_empty());
}

struct PodWithTheUsersPortAndFloatingIp;

impl Scenario for PodWithTheUsersPortAndFloatingIp {
    fn arrange() -> World {
        let world = with_a_port_to_borrow();
        create_floating_ip(&world, None);
        world
    }

    fn act(world: &World) {
        let floating_ip = only(world.cloud.list("floatingips"));
        borrower(world).option("floating-ip", floating_ip["floating_ip_address"].text()).create();
    }

    fn expect(world: &World) {
        let port = await_the_pod_on_the_port(world);
        assert_eq!(only(world.cloud.list("floatingips"))["port_id"], port.id());
    }

    fn tear_down(world: &World) {
        world.namespace("shop").delete("pods", "web");
        await_the_port_as_it_was(world);
        assert_eq!(only(world.cloud.list("floatingips"))["port_id"], Value::Null);
    }
}

fault_matrix!(fault_matrix, PodWithTheUsersPortAndFloatingIp);

fn with_the_controller_killed_as_it_takes_the_port() -> World {
    let world = with_a_port_to_borrow();
    let port = world.cloud.find("ports", "ledger");
    world.inject(&format!("neutron PUT /v2.0/ports/{}", port.id()), Fault::CrashAfter).once();
    borrower(&world).create();
    assert!(world.controller().await_exit().is_err());
    assert_eq!(world.cloud.get("ports", port.id())["device_owner"], BORROWED_DEVICE_OWNER);
    world
}

#[test]
fn a_controller_that_is_killed_as_it_takes_a_port_starts_the_pod_and_later_restores_the_port() {
    let world = with_the_controller_killed_as_it_takes_the_port();
    world.controller().start();
    await_the_pod_on_the_port(&world);

    world.namespace("shop").delete("pods", "web");
    await_the_port_as_it_was(&world);
}

#[test]
fn a_controller_that_is_killed_as_it_takes_a_port_restores_it_if_the_pod_has_gone_meanwhile() {
    let world = with_the_controller_killed_as_it_takes_the_port();
    world.kube.force_delete("pods", "shop/web");

    world.controller().start();
    await_the_port_as_it_was(&world);
}
