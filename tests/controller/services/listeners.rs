//! Whom the listeners of an Amphora admit. It hides its clients from the pods, so it has to enforce their policies.

use ipnet::IpNet;

use super::*;

#[test]
fn a_single_stack_service_in_a_dual_stack_cluster_admits_only_ranges_of_its_own_family() {
    let world = World::with_cloud(CloudOptions::amphora(), &[]).started();
    let shop = world.namespace("shop");
    shop.policy("guard").spec(json!({"ingress": [{"ports": [{"port": 8080}]}]})).create();
    shop.pod("web").create();
    let service = shop.service("web").create();
    shop.applied("guard");
    let pod = shop.address("web");
    shop.await_members("web", &[&pod]);
    let allowed_ranges = || {
        let listener = world.cloud.get("listeners", shop.load_balancers("web")[0]["listeners"][0].id());
        let ranges = listener["allowed_cidrs"].texts().into_iter().map(|range| range.parse().unwrap());
        IpNet::aggregate(&Vec::from_iter(ranges))
    };
    // The policy admits everyone, and so does a listener with no ranges.
    assert_eq!(allowed_ranges(), []);

    let peers = json!([{"ipBlock": {"cidr": "198.51.100.0/24"}}, {"ipBlock": {"cidr": "2001:db8:1::/48"}}]);
    shop.policy("guard").spec(json!({"ingress": [{"from": peers}]})).apply();
    shop.applied("guard");
    world.until("the listener to get ranges", || !allowed_ranges().is_empty());
    world.settle();

    let node = world.node("node1").kuryr_node();
    let node_addresses = node["spec"]["uplink"]["subnets"].items().iter().map(|subnet| subnet["address"].text());
    let (ipv6, ipv4): (Vec<_>, Vec<_>) = node_addresses.partition(|address| address.contains(':'));
    assert!(!ipv6.is_empty(), "the node should have an address that the listener must leave out");
    let hosts = [service["spec"]["clusterIP"].text(), &pod].into_iter().chain(ipv4);
    let expected = hosts.map(|address| format!("{address}/32")).chain(["198.51.100.0/24".into()]);
    assert_eq!(allowed_ranges(), IpNet::aggregate(&Vec::from_iter(expected.map(|range| range.parse().unwrap()))));
}
