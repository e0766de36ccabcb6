//! The collector deletes this cluster's orphans. It keeps the counter that tells it whether etcd has been restored.

use crate::harness::*;

const FREQUENT_PASSES: &str = "[collector]\ninterval = 5\ngrace_period = 2";
const COUNTER_LEASE: &str = "kube-system/kuryr-counter";
const OTHER_CLUSTERS_POD: &str = "kuryr cluster=other pod=gone";

/// Creates a port with the mark of a pod that does not exist.
pub fn create_orphaned_port(world: &World) -> Value {
    create_pod_port(world, &world.description_for("pod=gone"))
}

fn create_pod_port(world: &World, description: &str) -> Value {
    let network = &world.cloud.ids().pod_network;
    let fields = json!({"network_id": network, "device_owner": "compute:kuryr", "description": description});
    world.cloud.create("ports", fields)
}

fn create_an_orphan_of_each_kind(world: &World) {
    let cloud = &world.cloud;
    let ids = cloud.ids();
    create_orphaned_port(world);

    let borrowed = json!({"device_owner": "compute:kuryr-borrowed", "device_id": world.description_for("pod=gone")});
    cloud.update("ports", cloud.find("ports", "borrowed").id(), borrowed);

    cloud.create("qos/policies", json!({"name": "limit", "description": world.description_for("bandwidth=1000/0")}));

    let of_service = world.description_for("service=gone");
    let fields = json!({"name": "shop/web", "description": of_service, "vip_subnet_id": ids.service_subnet});
    let vip_port = &cloud.create("loadbalancers", fields)["vip_port_id"];
    let fields = json!({"description": of_service, "floating_network_id": ids.public_network, "port_id": vip_port});
    cloud.create("floatingips", fields);

    let network = cloud.create("networks", json!({"description": world.description_for("namespace=gone")}));
    let subnet = cloud.create("subnets", json!({"network_id": network.id(), "ip_version": 4, "cidr": "10.128.9.0/24"}));
    let add_interface = format!("routers/{}/add_router_interface", ids.router);
    cloud.call("PUT", &add_interface, json!({"subnet_id": subnet.id()})).unwrap();

    let certificate = json!({
        "name": world.description_for("ingress=gone chain=0a"), "secret_type": "opaque", "payload": "AAAA",
        "payload_content_type": "application/octet-stream", "payload_content_encoding": "base64",
    });
    cloud.create("secrets", certificate);
}

fn has_marked_resources(world: &World) -> bool {
    let mark = world.description_for("");
    let collections = ["ports", "qos/policies", "loadbalancers", "floatingips", "networks", "secrets"];
    collections.iter().any(|collection| Value::from(world.cloud.list(collection)).to_string().contains(&mark))
}

/// The number of the counter, if Kubernetes has the counter and OpenStack has exactly one copy of it.
fn agreed_counter(world: &World) -> Option<u64> {
    let lease = world.kube.get("leases", COUNTER_LEASE)?;
    let counter = lease["metadata"]["annotations"]["kuryr.openstack.org/counter"].text();
    let scopes = world.cloud.list("address-scopes");
    let names = Vec::from_iter(scopes.iter().map(|scope| scope["name"].text()));
    let number = counter.split_once('/').unwrap().0.parse().unwrap();
    (names == [world.description_for(&format!("counter={counter}"))]).then_some(number)
}

/// The collector has to create the counter before it may delete the orphans. It counts again when a node leaves.
struct OrphansAndCounter;

impl Scenario for OrphansAndCounter {
    fn arrange() -> World {
        let cloud = CloudOptions { barbican: true, ..CloudOptions::default() };
        // The collector lists certificates only in a cluster that serves Ingresses.
        let world = World::with_cloud(cloud, &[PODS_ONLY, "enabled_handlers = vif,ingress", FREQUENT_PASSES]);
        world.cloud.create("ports", json!({"name": "borrowed", "network_id": world.cloud.ids().pod_network}));
        create_pod_port(&world, OTHER_CLUSTERS_POD);
        world.started()
    }

    fn act(world: &World) {
        world.cloud.delete("address-scopes", world.cloud.list("address-scopes")[0].id());
        world.kube.delete("leases", COUNTER_LEASE);
        world.add_node("node3");
        create_an_orphan_of_each_kind(world);
    }

    fn expect(world: &World) {
        world.until("the counter", || agreed_counter(world));
        let check = || if has_marked_resources(world) { Err("orphans are left".into()) } else { Ok(()) };
        world.settle_until(120, check);
        assert_eq!(world.cloud.find("ports", "borrowed")["device_owner"], "");
        assert_eq!(Vec::from_iter(world.pod_ports().iter().map(|port| &port["description"])), [OTHER_CLUSTERS_POD]);
    }

    fn tear_down(world: &World) {
        let number = agreed_counter(world).unwrap();
        world.node("node3").stop();
        world.kube.delete("nodes", "node3");
        world.until("the counter to rise by one", || agreed_counter(world) == Some(number + 1));
    }
}

fault_matrix!(fault_matrix, OrphansAndCounter);

#[test]
fn a_port_that_octavia_left_on_a_cluster_ip_is_deleted() {
    const DELETED_LOAD_BALANCER: &str = "0b9f6c1e-52d7-4a38-9c40-7e1d2f8a6b35";
    let world = World::start(&[PODS_AND_SERVICES, FREQUENT_PASSES]);
    world.namespace("default").settled("kubernetes");
    let ids = world.cloud.ids();
    let create_port = |name: &str, address: Option<&str>| {
        let mut fixed_ip = json!({"subnet_id": ids.service_subnet});
        if let Some(address) = address {
            fixed_ip["ip_address"] = address.into();
        }
        world.cloud.create("ports", json!({"name": name, "network_id": ids.service_network, "fixed_ips": [fixed_ip]}));
    };
    create_port("the operator's", Some("10.96.100.3"));
    create_port(&format!("octavia-lb-vrrp-{DELETED_LOAD_BALANCER}"), None);
    let before = world.resource_ids();

    create_port(&format!("ovn-lb-vip-{DELETED_LOAD_BALANCER}"), Some("10.96.100.1"));
    create_port(&format!("octavia-lb-{DELETED_LOAD_BALANCER}"), Some("10.96.100.2"));
    world.until("the two ports to go", || world.resource_ids().is_subset(&before));
    world.settle();
    assert_eq!(world.resource_ids(), before);
}
