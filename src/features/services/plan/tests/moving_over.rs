//! Tests which floating IPs are taken over from cloud-provider-openstack, and what `kuryrctl migrate check` says of it.

use serde_json::{Value, json};

use super::super::annotations::INTERNAL_ANNOTATION;
use super::super::moving_over::forecast;
use super::{Case, published};
use crate::api::service::{CLOUD_PROVIDER_FINALIZER, Service};
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::testing::{controller_settings, from};

fn served(entry: Value) -> Case {
    published("ovn").with(|it| {
        it.settings.balancers.cloud_provider_cluster = Some("prod".into());
        it.service["metadata"]["finalizers"] = json!([CLOUD_PROVIDER_FINALIZER]);
        it.service["status"] = json!({"loadBalancer": {"ingress": [entry]}});
    })
}

fn web() -> Case {
    served(json!({"ip": "203.0.113.9"}))
}

/// The floating IP is on a load balancer with this name. Returns what happens to the last of the Services.
fn effect(cases: &[Case], name: &str) -> Result<String, String> {
    let services = Vec::from_iter(cases.iter().map(|case| from::<Service>(case.service.clone())));
    let ip = from(json!({"id": "ip", "floating_ip_address": "203.0.113.9", "port_id": "vip"}));
    let balancer = from(json!({"id": "old", "name": name, "vip_port_id": "vip", "project_id": "", "provider": "ovn",
        "provisioning_status": "ACTIVE", "admin_state_up": true}));
    let mut settings = controller_settings();
    settings.services = cases[0].settings.clone();
    let last = forecast(&Vec::from_iter(&services), &[ip], &[balancer], &settings, true).pop().unwrap();
    if last.keeps_address { Ok(last.effect) } else { Err(last.effect) }
}

#[test]
fn a_service_asks_for_the_address_that_it_has_once_the_operator_has_named_the_cluster() {
    let by_name = served(json!({"hostname": "shop.test"})).asking("load-balancer-address", "203.0.113.9");
    for case in [web(), by_name, served(json!({"hostname": "203.0.113.9.nip.io"}))] {
        assert_eq!(case.plan().floating_ip, FloatingIpSpec::Exactly([203, 0, 113, 9].into()));
        assert!(!case.with(|it| it.settings.balancers.cloud_provider_cluster = None).plan().is_moving_over);
    }
    assert_eq!(web().asking("proxy-protocol", "true").plan().floating_ip, FloatingIpSpec::Unchanged);
}

#[test]
fn the_forecast_keeps_only_an_address_that_is_on_the_services_own_load_balancer() {
    let own = "kube_service_prod_shop_web";
    let other = |namespace: &str| {
        web().with(|it| it.service["metadata"] = json!({"namespace": namespace, "name": "www", "uid": "www", "finalizers": [CLOUD_PROVIDER_FINALIZER]}))
    };
    assert!(effect(&[web()], own).unwrap().ends_with("delete the old load balancer old"));
    assert!(effect(&[web(), other("shop")], own).unwrap().contains("shares it with Service shop/web"));
    for (cases, name, expected) in [
        (vec![web()], "kube_service_prod_rival_web", "does not get 203.0.113.9"),
        (vec![web()], "kube_service_test_shop_web", "does not get 203.0.113.9"),
        (vec![web().with(|it| it.settings.balancers.cloud_provider_cluster = None)], own, "cluster_name = prod"),
        (vec![web().annotated(INTERNAL_ANNOTATION, "true")], own, "becomes its cluster IP"),
        (vec![web().asking("proxy-protocol", "true")], own, "stays on the old load balancer"),
        (vec![served(json!({"ip": "203.0.113.10"}))], own, "no floating IP of the project"),
        (vec![web(), other("team")], own, "`team:203.0.113.9` to [grants] floating_ips"),
    ] {
        let told = effect(&cases, name).unwrap_err();
        assert!(told.contains(expected), "{told}");
    }
}
