//! Limits on a pod's bandwidth.

use crate::harness::*;
use crate::pods::support::*;

#[test]
fn a_pod_cannot_lift_the_limit_of_its_network_or_port() {
    let world = World::start(&["[grants]\nsubnets = shop:metered\nports = shop:metered"]);
    let shop = world.namespace("shop");
    let policy = world.cloud.create("qos/policies", json!({"name": "bronze"}));
    let rules = format!("qos/policies/{}/bandwidth_limit_rules", policy.id());
    world.cloud.create(&rules, json!({"direction": "egress", "max_kbps": 8000}));
    let network = world.cloud.create("networks", json!({"name": "metered", "qos_policy_id": policy.id()}));
    create_subnet_on(&world, network.id(), "metered", "10.85.0.0/24");
    create_port(&world, json!({"name": "metered", "qos_policy_id": policy.id()}));

    for (pod, option, ports_policy) in [("on-network", "subnet", None), ("on-port", "port", Some(policy.id()))] {
        shop.pod(pod).option(option, "metered").annotation(EGRESS_BANDWIDTH, "1G").start();
        shop.warning(pod, "BandwidthNotLimited");
        assert_eq!(shop.port(pod)["qos_policy_id"].as_str(), ports_policy);
    }
    assert_eq!(only(world.cloud.list("qos/policies")).id(), policy.id());
    delete_pods_and_await_cleanup(&world);
}
