//! The pools of ports that nodes plug before any pod needs them.

mod budget;
mod bulk_creates;
mod choices;
mod lifecycle;
mod other_clusters;
mod refills;
mod used_ports;
mod warm_ports;

use std::collections::BTreeSet;

use crate::harness::*;

/// Each pool has one idle port, and no more.
const ONE_PORT: &str = "[vif_pool]\nports_pool_min = 1\nports_pool_max = 1";

/// A world in which both nodes have full pools. `options` follow [`SMALL_POOLS`].
#[track_caller]
fn world_with_full_pools(options: &[&str]) -> World {
    let world = World::start(&[&[PODS_ONLY, SMALL_POOLS], options].concat());
    world.await_full_pools(2);
    world
}

/// The ids of the ports that the node's pool lists, whether they are idle or in use.
#[track_caller]
fn listed_ports(world: &World, node: &str) -> BTreeSet<String> {
    world.pool(node)["spec"]["ports"].entries().map(|(port, _)| port.clone()).collect()
}

/// Deletes a pod that runs on `node1`, and waits until the node has plugged its port afresh for the next pod.
#[track_caller]
fn end_pod(namespace: &Namespace<'_>, pod: &str) {
    let world = namespace.world;
    let port = namespace.port_id(pod);
    let used = world.pool("node1")["spec"]["ports"][&port]["generation"].as_u64().unwrap();
    namespace.delete("pods", pod);
    world
        .until("the port to be plugged afresh", || world.pool("node1")["status"]["ports"][&port].as_u64() > Some(used));
}

/// Deletes every pod and turns the pools off, after which no KuryrPort, pool or port may be left.
#[track_caller]
fn assert_everything_can_be_removed(world: &World) {
    world.clear_faults();
    world.kube.list("pods").iter().for_each(|pod| world.kube.delete("pods", &pod.key()));
    world.until("the KuryrPorts to go", || world.kube.list("kuryrports").is_empty());
    world.configure(NO_POOLS);
    world.until("the pools to go", || world.kube.list("kuryrportpools").is_empty());
    world.until("the ports to go", || world.pod_ports().is_empty());
}
