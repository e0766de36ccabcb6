//! Pods on their VM's own network under Neutron 28 and later, where they must share the VM's MAC address.

use std::collections::BTreeSet;

use super::support::*;
use crate::harness::*;

const NESTED: &str = "[kubernetes]\npod_vif_driver = nested-macvlan";
const BEFORE: Release = Release(27, 0, 2);
/// It accepts a pair with another MAC address, which then lets nothing through.
const SILENT: Release = Release(28, 0, 0);
const REFUSING: Release = Release(29, 0, 0);

/// Returns a world that has not been started.
fn on(release: Release, options: &[&str]) -> World {
    World::of_member(release, &[&[PODS_ONLY, NESTED], options].concat()).with_only_a_vm("nested-macvlan")
}

fn with_two_pods(world: World) -> World {
    let world = world.started();
    for name in ["web", "db"] {
        world.namespace("shop").pod(name).on("nested").start();
    }
    world
}

fn parent(world: &World) -> Value {
    world.cloud.find("ports", "nested")
}

fn pairs(world: &World) -> Vec<Value> {
    parent(world)["allowed_address_pairs"].items().to_vec()
}

/// The MAC addresses of the pairs, other than the VM's.
fn other_macs(world: &World) -> BTreeSet<String> {
    let own = &parent(world)["mac_address"];
    pairs(world).iter().filter(|pair| pair["mac_address"] != *own).map(|it| it["mac_address"].text().into()).collect()
}

fn is_node_told(world: &World) -> bool {
    world.node("nested").kuryr_node()["spec"]["sharedMac"] == true
}

#[test]
fn pods_share_the_mac_address_only_where_neutron_needs_that() {
    for (release, is_shared) in [(BEFORE, false), (SILENT, true), (REFUSING, true)] {
        let world = with_two_pods(on(release, &[]));
        assert_eq!(world.namespace("shop").interface("web")["mac"] == parent(&world)["mac_address"], is_shared);
        assert_eq!((other_macs(&world).is_empty(), is_node_told(&world)), (is_shared, is_shared));
        assert_eq!(pairs(&world).len(), 4);
        delete_pods_and_await_cleanup(&world);
        assert!(pairs(&world).is_empty());
    }
}

#[test]
fn a_refusal_is_enough_where_no_extension_shows_the_release() {
    let world = on(REFUSING, &[]);
    world.cloud.remove_extension("router-enable-snat");
    let world = with_two_pods(world);
    assert!(is_node_told(&world) && other_macs(&world).is_empty());
}

#[test]
fn running_pods_get_the_vms_mac_address_after_an_upgrade_of_the_cloud_although_a_write_fails() {
    let faults = [("neutron PUT", Fault::Status(500)), ("kubernetes PATCH *kuryrnodes", Fault::CrashAfter)];
    for (release, (pattern, fault)) in [SILENT, REFUSING].into_iter().zip(faults) {
        let world = on(BEFORE, &[]);
        let vrrp = json!({"ip_address": "10.244.9.9", "mac_address": "00:00:5e:00:01:07"});
        world.cloud.update("ports", parent(&world).id(), json!({"allowed_address_pairs": [vrrp]}));
        let world = with_two_pods(world);
        world.controller().restart_after_each_crash();
        world.inject(pattern, fault).once();

        world.cloud.set_neutron_release(release);
        world.within(300, "the pairs to change", || other_macs(&world).len() == 1);
        assert!(is_node_told(&world) && pairs(&world).contains(&vrrp));
        assert_eq!(pairs(&world).len(), 5);
        world.cloud.update("ports", parent(&world).id(), json!({"description": "The operator can change it"}));
        world.assert_a_second_pass_and_a_restart_write_nothing();
    }
}

#[test]
fn the_pods_of_an_older_daemon_keep_their_pairs_until_it_is_upgraded() {
    let world = on(BEFORE, &[]);
    world.node("nested").set_ipvlan(false);
    let world = with_two_pods(world);
    let shop = world.namespace("shop");
    let before = pairs(&world);

    world.cloud.set_neutron_release(REFUSING);
    shop.delete("pods", "db");
    shop.pod("new").on("nested").create();
    assert!(shop.warning("new", "NoParentPort").contains("Upgrade kuryr-daemon"));
    world.sleep(200);
    assert_eq!((pairs(&world), is_node_told(&world)), (before, false));

    world.node("nested").set_ipvlan(true);
    world.within(400, "the pods to start and end", || !shop.is_pending("new") && !shop.has("kuryrports", "db"));
    assert_eq!((other_macs(&world).len(), pairs(&world).len()), (0, 4));
}

#[test]
fn the_pairs_of_a_node_that_is_gone_do_not_keep_each_other_on_its_vm() {
    let world = with_two_pods(on(BEFORE, &[]));
    world.controller().crash();
    world.node("nested").stop();
    world.kube.delete("nodes", "nested");
    for name in ["web", "db"] {
        world.namespace("shop").remove_by_force("pods", name);
    }

    world.cloud.set_neutron_release(REFUSING);
    world.controller().restart();
    world.until("the pairs and ports to go", || pairs(&world).is_empty() && unpooled_ports(&world).is_empty());
}

#[test]
fn a_further_interface_shares_the_mac_address_and_cannot_ask_for_another() {
    let world = on(REFUSING, &[FURTHER_NETWORKS, "[grants]\nsubnets = shop:pod"]).started();
    let shop = world.namespace("shop");
    define_network(&shop, "again", &json!({"subnetId": world.cloud.ids().pod_subnet}));

    let with_mac = json!([{"name": "again", "mac": "02:00:00:00:00:01"}]);
    shop.pod("picky").on("nested").annotation(NETWORKS_ANNOTATION, &with_mac.to_string()).create();
    assert!(await_refusal(&shop, "picky", "InvalidNetworks").contains("MAC address of their VM"));

    shop.pod("web").on("nested").annotation(NETWORKS_ANNOTATION, "again").start();
    assert_eq!((other_macs(&world).len(), pairs(&world).len()), (0, 3));
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn the_collector_removes_the_pairs_that_the_python_kuryr_and_we_have_left() {
    let world = on(BEFORE, &[SHORT_GRACE_PERIOD]);
    let mark = world.description_for(&format!("pod=gone parent={}", parent(&world).id()));
    let left = ["fa:", "fe:"].map(|prefix| {
        let port = create_pod_port(&world, &mark);
        let mac = port["mac_address"].text().replacen("fa:", prefix, 1);
        json!({"ip_address": port["fixed_ips"][0]["ip_address"], "mac_address": mac})
    });
    world.cloud.update("ports", parent(&world).id(), json!({"allowed_address_pairs": left}));

    world.cloud.set_neutron_release(REFUSING);
    world.controller().start();
    world.until("the pairs and ports to go", || pairs(&world).is_empty() && unpooled_ports(&world).is_empty());
}
