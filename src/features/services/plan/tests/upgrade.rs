//! Tests which Services `kuryrctl migrate check` reports.

use serde_json::{Value, json};

use super::{Case, node1, on};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::features::services::plan::annotations::INTERNAL_ANNOTATION;
use crate::features::services::plan::upgrade::{ClusterState, affected_services, ungranted_with_kube_proxy};
use crate::testing::{STORED_LOAD_BALANCER, from};

/// The KuryrLoadBalancer relays to 192.0.2.11 and has the floating IP 203.0.113.9. 203.0.113.3 is free.
fn changes(case: &Case, pods: Value) -> Vec<String> {
    let mut kuryr_lb: KuryrLoadBalancer = from(STORED_LOAD_BALANCER.parse().unwrap());
    kuryr_lb.spec.external_ips = from(case.service["spec"].get("externalIPs").cloned().unwrap_or(json!([])));
    kuryr_lb.status.public_ip = from(json!({"ip_id": "ip", "ip_addr": "203.0.113.9", "alloc_method": "pool"}));
    let mut slices = case.slices.clone();
    for slice in &mut slices {
        slice["metadata"] = json!({"namespace": "shop", "labels": {"kubernetes.io/service-name": "web"}});
    }
    let (node, kuryr_node) = node1();
    let affected = affected_services(&ClusterState {
        services: &[from(case.service.clone())],
        slices: &from::<Vec<_>>(json!(slices)),
        pods: &from::<Vec<_>>(pods),
        nodes: &[node],
        kuryr_nodes: &[kuryr_node],
        kuryr_lbs: &[kuryr_lb],
        floating_ips: &[from(json!({"id": "free", "floating_ip_address": "203.0.113.3"}))],
        ranges: &[],
        grants: &case.grants,
        settings: &case.settings.balancers,
    });
    affected.into_iter().map(|it| format!("{}: {}. {}", it.object, it.effect, it.remedy)).collect()
}

#[test]
fn each_affected_service_is_reported_with_its_remedy() {
    let public = || on("ovn").spec(json!({"type": "LoadBalancer"}));
    for (case, expected) in [
        (on("ovn").spec(json!({"externalIPs": ["192.0.2.11"]})), "`shop:192.0.2.11` to [grants] node_addresses"),
        (on("ovn").spec(json!({"externalIPs": ["192.0.2.99"]})), "on a node that has that address itself"),
        (on("ovn").ready(&["192.0.2.11"]), "Endpoint 192.0.2.11 gets no traffic"),
        (on("ovn").spec(json!({"externalIPs": ["203.0.113.3"]})), "`shop:203.0.113.3` to [grants] floating_ips"),
        (public().spec(json!({"loadBalancerIP": "203.0.113.3"})), "`shop:203.0.113.3` to [grants] floating_ips"),
        (
            public().ready(&["10.244.0.5"]).spec(json!({"loadBalancerSourceRanges": ["198.51.100.0/24"]})),
            "203.0.113.9 is detached",
        ),
        (public().asking("proxy-protocol", "true"), "203.0.113.9 is detached"),
        (public().annotated(INTERNAL_ANNOTATION, "true"), "203.0.113.9 is deleted"),
    ] {
        let found = changes(&case, json!([]));
        assert!(
            matches!(&found[..], [it] if it.starts_with("Service shop/web: ") && it.contains(expected)),
            "{expected}: {found:?}"
        );
    }
}

#[test]
fn a_service_that_names_only_its_own_addresses_is_not_reported() {
    let fields = json!({"type": "LoadBalancer", "loadBalancerIP": "203.0.113.3", "externalIPs": ["192.0.2.11"]});
    let case = on("ovn").spec(fields).ready(&["192.0.2.11", "10.244.0.5"]).with(|it| {
        it.grants.node_addresses.items = vec![("shop".into(), "192.0.2.11".into())];
        it.grants.floating_ips.items = vec![("shop".into(), "203.0.113.3".into())];
    });
    let pod = json!({"metadata": {"namespace": "shop"}, "spec": {"hostNetwork": true, "nodeName": "node1"}});
    assert_eq!(changes(&case, json!([pod])), [""; 0]);
}

#[test]
fn with_kube_proxy_each_ungranted_external_ip_is_reported_with_the_option_to_set() {
    let case = on("ovn")
        .spec(json!({"externalIPs": ["198.51.100.7", "198.51.100.8", "203.0.113.3"]}))
        .with(|it| it.grants.node_addresses.items = vec![("shop".into(), "198.51.100.7".into())]);
    let floating_ips = [from(json!({"id": "free", "floating_ip_address": "203.0.113.3"}))];
    let found = ungranted_with_kube_proxy([from(case.service.clone())].iter(), &floating_ips, &case.grants);
    let [other, floating] = &found[..] else { panic!("{found:?}") };
    assert!(other.remedy.contains("`shop:198.51.100.8` to [grants] node_addresses"), "{other:?}");
    assert!(floating.remedy.contains("`shop:203.0.113.3` to [grants] floating_ips"), "{floating:?}");
}
