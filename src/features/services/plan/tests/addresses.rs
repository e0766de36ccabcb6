//! Tests which addresses a Service and its EndpointSlices may name.

use serde_json::json;

use super::{Case, on};
use crate::features::services::plan::kuryr_load_balancer;
use crate::testing::from;

/// Returns the addresses that the KuryrLoadBalancer tells the nodes to translate, and those that may be a node's own.
fn node_addresses_of(case: &Case) -> serde_json::Value {
    let spec = kuryr_load_balancer::spec(&from(case.service.clone()), &case.plan(), &[]);
    json!([spec.external_ips, spec.node_addresses])
}

fn with_external_ip(address: &str) -> Case {
    let case = on("ovn").spec(json!({"externalIPs": [address]}));
    case.with(|it| it.floating_ips_outside = vec![[203, 0, 113, 9].into()])
}

#[test]
fn an_external_ip_that_is_somebody_elses_is_not_translated() {
    for (address, expected) in [
        ("192.0.2.11", "`shop:192.0.2.11` to [grants] node_addresses"),
        ("192.0.2.10", "an address of the API server"),
        ("10.244.0.11", "an address of node node1"),
        ("10.244.3.4", "in 10.244.0.0/16"),
        ("10.96.0.10", "in 10.96.0.0/16"),
        ("203.0.113.9", "a floating IP that is in use"),
    ] {
        let case = with_external_ip(address);
        let notices = with_external_ip(address).notices();
        assert_eq!(node_addresses_of(&case), json!([[], []]), "{address}");
        assert!(notices.starts_with("NotGranted") && notices.contains(expected), "{notices}");
    }
    let other = with_external_ip("198.51.100.7");
    assert_eq!((node_addresses_of(&other), other.notices()), (json!([["198.51.100.7"], []]), String::new()));
}

#[test]
fn a_grant_gives_a_nodes_address_to_its_namespace_alone() {
    let granted_to = |namespace: &str| {
        node_addresses_of(
            &with_external_ip("192.0.2.11")
                .with(|it| it.grants.node_addresses.items = vec![(namespace.into(), "192.0.2.*".into())]),
        )
    };
    assert_eq!(granted_to("shop"), json!([["192.0.2.11"], ["192.0.2.11"]]));
    assert_eq!(granted_to("ingress"), json!([[], []]));
}

#[test]
fn a_node_is_an_endpoint_only_for_a_host_network_pod_on_it_or_for_the_clusters_own_services() {
    for address in ["192.0.2.11", "10.244.0.11", "10.244.0.12"] {
        let case = on("ovn").ready(&[address, "10.244.0.5"]).with(|it| it.own_nodes = vec!["node2"]);
        assert_eq!((case.members(), case.plan().relays), (vec!["10.244.0.5:8080".into()], Vec::new()));
        assert!(case.notices().starts_with(&format!("KuryrSkipMember: Endpoint {address} ")), "{}", case.notices());
    }
    let relays = |namespace: &str, name: &str| {
        let metadata = json!({"namespace": namespace, "name": name});
        on("ovn").ready(&["192.0.2.11"]).with(|it| it.service["metadata"] = metadata).plan().relays.len()
    };
    assert_eq!([relays("kube-system", "etcd"), relays("default", "kubernetes"), relays("default", "ssh")], [1, 1, 0]);
}
