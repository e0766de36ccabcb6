//! Ports that belong to another cluster in the same project, such as the one from which this cluster was cloned.

use super::{assert_everything_can_be_removed, listed_ports};
use crate::harness::*;

/// With this, a collector that took the other cluster's port for an orphan would delete it before the test ends.
const EAGER_COLLECTOR: &str = "[collector]\ninterval = 2\ngrace_period = 2";

#[test]
fn a_pool_leaves_the_idle_port_of_another_kuryr_alone() {
    let world = World::start(&[PODS_ONLY, EAGER_COLLECTOR]);
    let cloud_ids = world.cloud.ids();
    let fields = json!({
        "network_id": cloud_ids.pod_network,
        "fixed_ips": [{"subnet_id": cloud_ids.pod_subnet}, {"subnet_id": cloud_ids.pod_subnet_v6}],
        "device_owner": "compute:kuryr",
        "binding:host_id": "node1",
    });
    let theirs = world.cloud.create("ports", fields);

    world.configure(SMALL_POOLS);
    world.await_full_pools(2);
    world.settle();
    assert!(!listed_ports(&world, "node1").contains(theirs.id()));
    assert_eq!(world.cloud.get("ports", theirs.id())["description"], "");

    world.cloud.delete("ports", theirs.id());
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_cloned_cluster_does_not_bind_the_originals_port_to_its_own_node() {
    let world = World::start(&[PODS_ONLY, EAGER_COLLECTOR]);
    let shop = world.namespace("shop");
    shop.pod("copied").without_sandbox().create();
    let theirs = shop.port("copied");

    world.controller().stop();
    let description = theirs["description"].text().replace(&world.cluster_id(), "original");
    world.cloud.update("ports", theirs.id(), json!({"description": description, "binding:host_id": "node2.lab.test"}));
    world.controller().start();
    world.until("the pod to get a port of its own", || shop.port_id("copied") != theirs.id());
    world.settle();
    assert_eq!(world.cloud.get("ports", theirs.id())["binding:host_id"], "node2.lab.test");

    world.cloud.delete("ports", theirs.id());
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_cloned_cluster_does_not_delete_a_port_that_the_original_has_from_the_python_kuryr() {
    let world = World::start(&[PODS_ONLY, EAGER_COLLECTOR]);
    let shop = world.namespace("shop");
    shop.pod("copied").without_sandbox().create();
    let theirs = shop.port_id("copied");

    // The Python Kuryr's ports have no mark. Only this annotation shows that the data comes from another cluster.
    world.controller().stop();
    world.cloud.update("ports", &theirs, json!({"description": ""}));
    let annotation = json!({"metadata": {"annotations": {"kuryr.openstack.org/cluster": "original"}}});
    world.kube.patch("leases", "kube-system/kuryr-counter", annotation);
    world.kube.force_delete("pods", "shop/copied");
    world.controller().start();
    world.until("the KuryrPort to go", || !shop.has("kuryrports", "copied"));
    world.settle();
    assert_eq!(ids(&world.pod_ports()), [theirs].into());
}
