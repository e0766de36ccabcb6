//! Pools on a Neutron that loses the addresses of a bulk create which finds too few.

use crate::harness::*;

const ZED: Release = Release(21, 0, 0);
const CREATE_PORTS: &str = "neutron POST /v2.0/ports";
const POOLS_OF_TEN: &str = "[vif_pool]\nports_pool_min = 10\nports_pool_batch = 10";
const ON_CROWDED: &str = "[neutron_defaults]\npod_subnet = crowded";

fn of_admin(neutron: Release, options: &[&str]) -> World {
    World::with_cloud(CloudOptions { neutron, ..CloudOptions::default() }, options)
}

/// Creates a subnet of 100 addresses, with a network of the same name. Returns the id of the network.
fn create_crowded_subnet(world: &World, project: &str) -> String {
    let network = world.cloud.create("networks", json!({"name": "crowded", "project_id": project, "shared": true}));
    let subnet = json!({
        "name": "crowded", "project_id": project, "network_id": network.id(), "ip_version": 4, "enable_dhcp": false,
        "cidr": "10.7.0.0/24", "allocation_pools": [{"start": "10.7.0.2", "end": "10.7.0.101"}],
    });
    world.cloud.create("subnets", subnet);
    network.id().into()
}

/// Gives addresses to the VMs of another project, until they have `count` more or none is left.
fn add_vms(world: &World, network: &str, count: usize) -> usize {
    let port = json!({"port": {"network_id": network, "project_id": world.cloud.find("projects", "admin").id()}});
    (0..count).take_while(|_| world.cloud.call("POST", "ports", port.clone()).is_ok()).count()
}

#[track_caller]
fn assert_no_address_is_lost(world: &World, network: &str) {
    add_vms(world, network, 100);
    assert_eq!(world.cloud.list(&format!("ports?network_id={network}")).len(), 100);
}

/// Returns a world of a plain member, whose only node is a VM with a trunk.
fn of_member(neutron: Release, options: &[&str]) -> World {
    let nested = "[kubernetes]\npod_vif_driver = nested-vlan\nvif_pool_driver = nested";
    World::of_member(neutron, &[&[PODS_ONLY, nested, POOLS_OF_TEN], options].concat()).with_only_a_vm("nested-vlan")
}

fn batch_sizes(world: &World) -> Vec<usize> {
    world.requests(CREATE_PORTS).iter().map(|request| request.body["ports"].items().len().max(1)).collect()
}

#[test]
fn a_member_loses_no_address_of_its_own_or_of_a_shared_network() {
    for owner in ["kuryr", "admin"] {
        let world = of_member(ZED, &[ON_CROWDED]);
        let network = create_crowded_subnet(&world, world.cloud.find("projects", owner).id());
        add_vms(&world, &network, 94);
        let world = world.started();

        let shop = world.namespace("shop");
        for number in 0..6 {
            shop.pod(&format!("p{number}")).on("nested").start();
        }
        assert_no_address_is_lost(&world, &network);
    }
}

#[test]
fn no_address_is_lost_if_vms_have_taken_most_since_the_pools_measured_the_subnet() {
    let empty = "[vif_pool]\nports_pool_min = 0\nports_pool_batch = 10";
    let world = of_admin(ZED, &[PODS_ONLY, SMALL_POOLS, empty, ON_CROWDED]);
    let network = create_crowded_subnet(&world, &world.cloud.ids().project);
    let world = world.started();

    add_vms(&world, &network, 94);
    assert_eq!(world.controller().reload(POOLS_OF_TEN), Ok(()));
    world.sleep(30);
    assert!(!world.requests(CREATE_PORTS).is_empty());
    assert_no_address_is_lost(&world, &network);
}

#[test]
fn a_subnet_with_room_is_filled_in_batches_on_any_release() {
    for release in [ZED, Release(26, 0, 3)] {
        let world = of_admin(release, &[PODS_ONLY, SMALL_POOLS, POOLS_OF_TEN]).started();
        world.await_full_pools(2);
        assert_eq!(batch_sizes(&world), [10, 10]);
        drop(world);

        let world = of_member(release, &[]).started();
        world.await_full_pools(1);
        assert_eq!(batch_sizes(&world), [10]);
    }
}

#[test]
fn a_newer_neutron_gets_batches_on_a_shared_network_and_is_not_asked_for_the_room() {
    let world = of_member(Release(24, 0, 0), &[ON_CROWDED]);
    create_crowded_subnet(&world, world.cloud.find("projects", "admin").id());
    let world = world.started();
    world.await_full_pools(1);
    assert_eq!(batch_sizes(&world), [10]);
    assert_eq!(world.requests("neutron GET /v2.0/ports?network_id=*&fields=id&fields=fixed_ips&limit"), []);
}
