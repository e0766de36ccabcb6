//! The ConfigMap from which the admission policy learns which external IPs a Service may name.

use super::*;

const CONFIG_MAP: &str = "reserved-addresses";
/// The key for the address 192.0.2.13.
const NEW_NODE: &str = "0192.0000.0002.0013";

fn published(world: &World) -> Value {
    world.namespace("kuryr-nodes").get("configmaps", CONFIG_MAP)["data"].clone()
}

struct NodeThatJoins;

impl Scenario for NodeThatJoins {
    fn arrange() -> World {
        World::start(&[PODS_ONLY, "[grants]\nnode_addresses = shop:192.0.2.13"])
    }

    fn act(world: &World) {
        let status = json!({"addresses": [{"type": "InternalIP", "address": "192.0.2.13"}]});
        world.object("Node", "node3").fields(json!({"status": status})).create();
    }

    fn expect(world: &World) {
        world.until("the node's address to be reserved", || published(world)[NEW_NODE].is_string());
        let mut data = published(world).as_object().unwrap().clone();
        let ranges = data.remove("ranges").unwrap();
        let expected_ranges = [
            "0010.0244.0000.0000-0010.0244.0255.0255",
            "fd00.0244.0000.0000.0000.0000.0000.0000-fd00.0244.0000.0000.ffff.ffff.ffff.ffff",
            "0010.0096.0000.0000-0010.0096.0255.0255",
            "fd00.0096.0000.0000.0000.0000.0000.0000-fd00.0096.0000.0000.ffff.ffff.ffff.ffff",
            "0010.0096.0000.0000-0010.0096.0127.0255",
            "fd00.0096.0000.0000.0000.0000.0000.0000-fd00.0096.0000.0000.0000.0000.0000.ffff",
        ];
        assert_eq!(BTreeSet::from_iter(ranges.text().split(' ')), expected_ranges.into());
        let granted = r"^(?:shop:192\.0\.2\.13)$";
        // The first address is the API server's, and the others are the nodes'.
        let expected = json!({
            "0192.0000.0002.0010": "", "0192.0000.0002.0011": "", "0192.0000.0002.0012": "", NEW_NODE: "",
            "2001.0db8.0000.0000.0000.0000.0000.0011": "", "2001.0db8.0000.0000.0000.0000.0000.0012": "",
            "grants": granted, "others": granted,
        });
        assert_eq!(Value::from(data), expected);
    }

    fn tear_down(world: &World) {
        world.kube.delete("nodes", "node3");
        world.until("the node's address to be released", || published(world)[NEW_NODE].is_null());
    }
}

fault_matrix!(fault_matrix, NodeThatJoins);

#[test]
fn a_config_map_that_somebody_has_edited_or_deleted_is_put_back() {
    let world = World::start(&[PODS_ONLY]);
    let nodes = world.namespace("kuryr-nodes");
    let original = published(&world);
    assert_eq!(original["grants"], "^(?:)$");

    nodes.patch("configmaps", CONFIG_MAP, json!({"data": {"grants": ".*", "0192.0000.0002.0011": null}}));
    world.until("the edit to be undone", || published(&world) == original);
    nodes.delete("configmaps", CONFIG_MAP);
    world.until("the ConfigMap to come back", || published(&world) == original);
}
