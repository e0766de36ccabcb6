//! A pool from the arrival of its node to the node's deletion.

use super::{ONE_PORT, assert_everything_can_be_removed, end_pod, listed_ports, world_with_full_pools};
use crate::harness::*;

/// The cluster has no node until `act`, so every write is for the one pool.
struct PoolOfANewNode;

impl Scenario for PoolOfANewNode {
    fn arrange() -> World {
        let checks = "[vif_pool]\nports_pool_update_frequency = 1";
        let world = World::new(&[PODS_ONLY, SMALL_POOLS, ONE_PORT, checks]);
        world.namespace("shop");
        delete_node(&world, "node1");
        delete_node(&world, "node2");
        world.started()
    }

    fn act(world: &World) {
        let shop = world.namespace("shop");
        world.node("node1").start();
        world.await_full_pools(1);
        shop.pod("brief").start();
        end_pod(&shop, "brief");
        shop.pod("web").create();
    }

    fn expect(world: &World) {
        let shop = world.namespace("shop");
        let address = shop.address("web");
        assert_eq!(shop.port("web")["fixed_ips"][0]["ip_address"], address);
        world.until("the pool to have one port in use and one ready", || {
            let status = &world.pool("node1")["status"];
            status["inUse"] == 1 && status["ready"] == 1 && listed_ports(world, "node1").len() == 2
        });
        let ports = world.pod_ports();
        assert_eq!(ids(&ports), listed_ports(world, "node1"));
        assert!(ids(&ports).contains(&shop.port_id("web")));
        for port in &ports {
            assert_eq!(port["description"], world.description_for(&format!("pool={}", world.pool("node1").name())));
            assert_eq!(port["binding:host_id"], "node1");
            assert_eq!(port["status"], "ACTIVE");
        }
    }

    fn tear_down(world: &World) {
        let shop = world.namespace("shop");
        // This is what `kuryrctl pool drain` writes.
        let request = json!({"until": "2999-01-01T00:00:00Z", "drain": true});
        world.kube.patch("kuryrportpools", world.pool("node1").name(), json!({"spec": {"request": request}}));
        let in_use = [shop.port_id("web")].into();
        world.until("the pool to shrink to the port in use", || listed_ports(world, "node1") == in_use);
        assert_eq!(ids(&world.pod_ports()), in_use);

        shop.delete("pods", "web");
        delete_node(world, "node1");
        world.until("the pool to go", || world.kube.list("kuryrportpools").is_empty());
        assert!(world.pod_ports().is_empty());
    }
}

fault_matrix!(fault_matrix, PoolOfANewNode);

fn delete_node(world: &World, name: &str) {
    world.node(name).stop();
    world.kube.delete("nodes", name);
}

#[test]
fn the_pool_of_a_deleted_node_goes_with_its_ports() {
    let world = World::start(&[SMALL_POOLS]);
    world.await_full_pools(2);

    delete_node(&world, "node2");
    world.until("only the pool of node1 to be left", || {
        let pools = world.kube.list("kuryrportpools");
        pools.iter().map(|pool| pool["spec"]["nodeName"].text()).eq(["node1"])
    });
    assert_eq!(ids(&world.pod_ports()), listed_ports(&world, "node1"));

    world.node("node2").start();
    world.await_full_pools(2);
    assert_everything_can_be_removed(&world);
}

#[test]
fn with_port_debug_a_port_has_its_pods_name_from_the_pods_start_until_it_is_idle() {
    let world = world_with_full_pools(&[
        "[vif_pool]\nports_pool_update_frequency = 1",
        "[kubernetes]\nport_debug = true",
        TAGGED,
    ]);
    let shop = world.namespace("shop");
    let idle = world.pod_ports();
    assert_eq!(idle.len(), 4);
    for port in &idle {
        assert_eq!((port["name"].text(), port["tags"].texts()), ("kuryr-pool-port", vec!["k8s"]));
    }

    shop.pod("web").create();
    world.until("a port to have the pod's UID", || !shop.ports_marked_for("web").is_empty());
    let [port] = shop.ports_marked_for("web").try_into().unwrap();
    assert_eq!(port["name"], "shop/web");
    assert!(shop.get("pods", "web")["status"]["podIP"].is_string(), "the pod should not have waited for the name");

    end_pod(&shop, "web");
    world.until("the name to be reset", || world.cloud.get("ports", port.id())["name"] == "kuryr-pool-port");
    assert_everything_can_be_removed(&world);
}
