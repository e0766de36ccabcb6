//! What differs between the releases of the OVN provider, and how the controller finds that out.

use stand_ins::openstack::OctaviaRelease;

use super::*;

fn world_with(release: OctaviaRelease) -> World {
    World::with_cloud(CloudOptions::with_octavia(release), &[PODS_AND_SERVICES]).started()
}

fn addresses(numbers: std::ops::Range<u8>) -> Vec<String> {
    numbers.map(|number| format!("10.244.255.{number}")).collect()
}

fn await_endpoints(shop: &Namespace<'_>, addresses: &[String]) {
    let addresses = Vec::from_iter(addresses.iter().map(String::as_str));
    shop.set_endpoints("web", &addresses);
    shop.await_members("web", &addresses);
}

/// Gives the Service these endpoints, and returns the method of each write to Octavia that this takes.
fn methods_to_reach(shop: &Namespace<'_>, numbers: std::ops::Range<u8>) -> Vec<String> {
    let mark = shop.world.mark();
    await_endpoints(shop, &addresses(numbers));
    let writes = shop.world.writes_since(mark);
    writes.iter().filter_map(|it| Some(it.strip_prefix("octavia ")?.split_once(' ')?.0.into())).collect()
}

fn serving_one<'a>(world: &'a World, service_type: &str) -> Namespace<'a> {
    let shop = world.namespace("shop");
    create_web(&shop, service_type);
    shop.await_members("web", &[FIRST]);
    shop
}

#[test]
fn a_provider_that_adds_members_together_gets_batches_after_the_first() {
    let world = world_with(OctaviaRelease::Newest);
    let shop = serving_one(&world, "ClusterIP");
    // The trial has five members, and the next batch twenty.
    assert_eq!(methods_to_reach(&shop, 1..29), ["PUT", "PUT", "POST", "POST"]);
    assert_eq!(methods_to_reach(&shop, 21..35), ["PUT", "PUT"]);
    assert_eq!(methods_to_reach(&shop, 22..36), ["DELETE", "POST"]);
}

#[test]
fn a_provider_that_adds_members_one_by_one_gets_no_second_batch() {
    let world = world_with(OctaviaRelease::Default);
    let shop = serving_one(&world, "ClusterIP");
    assert_eq!(methods_to_reach(&shop, 1..13), [&["PUT"][..], &["POST"; 6]].concat());
    assert_eq!(methods_to_reach(&shop, 9..13), ["DELETE"; 8]);
}

#[test]
fn the_oldest_provider_gets_no_batch_on_trial() {
    let world = world_with(OctaviaRelease::Oldest);
    assert_eq!(methods_to_reach(&serving_one(&world, "ClusterIP"), 1..8), ["POST"; 6]);
}

#[test]
fn a_large_pool_gets_no_batch_on_trial() {
    let world = world_with(OctaviaRelease::Newest);
    let shop = serving_one(&world, "ClusterIP");
    methods_to_reach(&shop, 1..12);
    world.controller().restart();
    assert_eq!(methods_to_reach(&shop, 1..18), ["POST"; 6]);
}

#[test]
fn a_batch_leaves_one_member_until_its_replacements_are_there() {
    let world = world_with(OctaviaRelease::Newest);
    let shop = serving_one(&world, "ClusterIP");
    methods_to_reach(&shop, 1..7);
    let pool = format!("pools/{}/members", shop.load_balancers("web")[0]["pools"][0].id());
    world.always("the pool has a member", move |world| !world.cloud.list(&pool).is_empty());
    assert_eq!(methods_to_reach(&shop, 11..17), ["PUT", "PUT", "DELETE"]);
}

#[test]
fn a_load_balancer_with_a_floating_ip_gets_no_batch() {
    let world = world_with(OctaviaRelease::Newest);
    world.configure("[octavia_defaults]\nnodes_as_members = false");
    let shop = serving_one(&world, "LoadBalancer");
    assert_eq!(methods_to_reach(&shop, 1..8), ["POST"; 6]);
}

struct Batches;

impl Scenario for Batches {
    fn arrange() -> World {
        world_with(OctaviaRelease::Newest)
    }

    fn act(world: &World) {
        let shop = serving_one(world, "ClusterIP");
        await_endpoints(&shop, &addresses(1..7));
        await_endpoints(&shop, &addresses(4..10));
    }

    fn expect(world: &World) {
        await_endpoints(&world.namespace("shop"), &addresses(4..10));
    }

    fn tear_down(world: &World) {
        world.namespace("shop").delete("services", "web");
    }
}

fault_matrix!(fault_matrix, Batches);

/// Creates a Service with both address families and session affinity, and an endpoint in each family.
fn create_demanding_web(shop: &Namespace<'_>) -> Value {
    shop.set_endpoints("web", &[FIRST]);
    let slice = json!({"addressType": "IPv6", "ports": [{"port": 8080}], "endpoints": [{"addresses": [FIRST_V6]}]});
    shop.object("EndpointSlice", "web-v6").label("kubernetes.io/service-name", "web").fields(slice).apply();
    let spec = json!({"selector": null, "ipFamilyPolicy": "RequireDualStack", "sessionAffinity": "ClientIP"});
    shop.service("web").spec(spec).create()
}

const FIRST_V6: &str = "fd00:244::ff:1";

fn affinity(world: &World) -> Value {
    let pool = world.namespace("shop").load_balancers("web")[0]["pools"][0].clone();
    world.cloud.get("pools", pool.id())["session_persistence"]["type"].clone()
}

#[test]
fn the_oldest_provider_gets_neither_a_second_family_nor_affinity_and_the_service_is_told() {
    let world = world_with(OctaviaRelease::Oldest);
    let shop = world.namespace("shop");
    let service = create_demanding_web(&shop);
    shop.await_members("web", &[FIRST]);
    assert!(shop.warning("web", "ClusterIPNotServed").contains(service["spec"]["clusterIPs"][1].text()));
    assert!(shop.warning("web", "FieldNotHonoured").contains("sessionAffinity"));
    assert_eq!((shop.events().len(), affinity(&world)), (2, Value::Null));

    world.settle();
    let mark = world.mark();
    world.controller().restart();
    world.settle();
    world.assert_no_writes_since(mark);
    shop.set_endpoints("web", &[SECOND]);
    shop.await_members("web", &[SECOND]);
}

#[test]
fn a_later_provider_gets_both() {
    let world = world_with(OctaviaRelease::Default);
    let shop = world.namespace("shop");
    create_demanding_web(&shop);
    shop.await_members("web", &[FIRST, FIRST_V6]);
    assert_eq!((shop.events(), affinity(&world)), (vec![], json!("SOURCE_IP")));
}
