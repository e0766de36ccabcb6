//! The port that puts a node itself on the pod network, and the security group that all such ports share.

use std::collections::BTreeSet;

use crate::harness::*;

const CONNECTED: &str = "[kubernetes]\nconnect_nodes = true";
const POD_RANGES: [&str; 2] = ["10.244.0.0/16", "fd00:244::/64"];
const SERVICE_RANGES: [&str; 2] = ["10.96.0.0/17", "fd00:96::/112"];
/// The rule for TCP lets pods reach the API server through a node.
const USUAL_RULES: [&str; 5] = [
    "egress IPv4 any any",
    "egress IPv6 any any",
    "ingress IPv4 icmp any",
    "ingress IPv6 ipv6-icmp any",
    "ingress IPv4 tcp 10.244.0.0/16",
];
const RULES_FOR_KUBE_PROXY: [&str; 2] = ["ingress IPv4 any 10.244.0.0/16", "ingress IPv6 any fd00:244::/64"];

/// Waits until the node has plugged its port and has been told whether to use kube-proxy. Checks and returns the port.
fn await_port(world: &World, name: &str, host: &str, uses_kube_proxy: bool) -> Value {
    let interface = world.until(&format!("{name} to be connected"), || {
        let node = world.node(name).kuryr_node();
        let interface = &node["spec"]["uplink"];
        let is_plugged = node["status"]["uplink"]["port"] == interface["port"];
        (is_plugged && interface["kubeProxy"] == uses_kube_proxy).then(|| interface.clone())
    });
    let port = world.cloud.find("ports", name);
    assert_eq!(port["id"], interface["port"]);
    assert_eq!(port["mac_address"], interface["mac"]);
    assert_eq!(port["description"], world.description_for(&format!("node={name}")));
    assert_eq!(port["binding:host_id"], host);
    assert_eq!(port["status"], "ACTIVE");
    assert_eq!(port["security_groups"], json!([world.cloud.find("security-groups", "kuryr-nodes").id()]));

    let subnets = interface["subnets"].items().iter();
    let addresses = subnets.flat_map(|subnet| [subnet["address"].text(), subnet["forwardingAddress"].text()]);
    assert_eq!(addresses_in(&port["fixed_ips"]).len(), 4);
    assert_eq!(addresses_in(&port["fixed_ips"]), addresses.collect());
    let ranges = if uses_kube_proxy { [POD_RANGES, SERVICE_RANGES].concat() } else { Vec::new() };
    assert_eq!(addresses_in(&port["allowed_address_pairs"]), BTreeSet::from_iter(ranges));
    port
}

/// Takes a port's fixed IPs or its allowed address pairs.
pub fn addresses_in(list: &Value) -> BTreeSet<&str> {
    list.items().iter().map(|entry| entry["ip_address"].text()).collect()
}

fn await_rules(world: &World, wanted: &[&str]) {
    let describe = |rule: &Value| {
        let fields = ["direction", "ethertype", "protocol", "remote_ip_prefix"];
        fields.map(|field| rule[field].as_str().unwrap_or("any")).join(" ")
    };
    world.until(&format!("the nodes' security group to have the rules {wanted:?}"), || {
        let group = world.cloud.find("security-groups", "kuryr-nodes");
        let rules = BTreeSet::from_iter(group["security_group_rules"].items().iter().map(describe));
        rules == wanted.iter().map(ToString::to_string).collect()
    });
}

/// The operator switches `connect_nodes` on, and later off again.
struct ConnectedNodes;

impl Scenario for ConnectedNodes {
    fn arrange() -> World {
        World::start(&[PODS_ONLY, TAGGED])
    }

    fn act(world: &World) {
        world.configure(CONNECTED);
    }

    fn expect(world: &World) {
        await_port(world, "node1", "node1", false);
        await_port(world, "node2", "node2.lab.test", false);
        await_rules(world, &USUAL_RULES);
    }

    fn tear_down(world: &World) {
        world.configure("");
        for name in ["node1", "node2"] {
            world.until(&format!("{name} to be disconnected"), || {
                let spec = &world.node(name).kuryr_node()["spec"];
                spec["disconnected"] == true && spec["uplink"].is_null()
            });
        }
    }
}

fault_matrix!(connect_nodes_fault_matrix, ConnectedNodes);

/// The node is the only one with kube-proxy, so the security group changes when it joins and when it leaves.
struct NodeWithKubeProxy;

impl Scenario for NodeWithKubeProxy {
    fn arrange() -> World {
        World::start(&[PODS_ONLY, CONNECTED, TAGGED])
    }

    fn act(world: &World) {
        world.add_node("node3").set_kube_proxy(true);
    }

    fn expect(world: &World) {
        assert_eq!(await_port(world, "node3", "node3", true)["tags"], json!(["k8s"]));
        await_rules(world, &[&USUAL_RULES[..], &RULES_FOR_KUBE_PROXY].concat());
    }

    fn tear_down(world: &World) {
        world.node("node3").stop();
        world.kube.delete("nodes", "node3");
        // The collector would take longer than this.
        world.within(50, "the port to go", || world.cloud.list("ports?name=node3").is_empty());
        await_rules(world, &USUAL_RULES);
    }
}

fault_matrix!(new_node_fault_matrix, NodeWithKubeProxy);

#[test]
fn a_node_gets_a_port_that_goes_with_it() {
    let world = World::start(&[]);
    let before = world.inventory();
    let node = world.add_node("node3");
    let port = world.until("the port", || node.kuryr_node()["status"]["uplink"]["port"].as_str().map(String::from));
    let port = world.cloud.get("ports", &port);
    assert_eq!(port["description"], world.description_for("node=node3"));
    assert_eq!(port["binding:host_id"], "node3");
    world.await_full_pools(3);

    node.stop();
    world.kube.delete("nodes", "node3");
    world.await_inventory(&before);
}
