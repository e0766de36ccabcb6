//! Tests how the load balancers and floating IPs of the Python Kuryr are taken over.

use serde_json::{Value, json};

use super::{Case, mark, on};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::features::services::plan::annotations::INTERNAL_ANNOTATION;
use crate::features::services::plan::takeover::{avoid_affinity_rebuild, keep_floating_ip};
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::testing::from;

fn python_kuryr_lb() -> KuryrLoadBalancer {
    let mut kuryr_lb: Value =
        include_str!("../../../../../tests/fixtures/python-kuryrloadbalancer.json").parse().unwrap();
    kuryr_lb["status"]["service_pub_ip_info"] =
        json!({"ip_id": "ip", "ip_addr": "203.0.113.1", "alloc_method": "pool"});
    from(kuryr_lb)
}

fn asking_for(address: &str) -> Case {
    on("ovn").spec(json!({"type": "LoadBalancer", "loadBalancerIP": address}))
}

fn outcome(case: &Case, kuryr_lb: &KuryrLoadBalancer) -> (FloatingIpSpec, Option<String>) {
    let mut desired = case.plan();
    let adopted_for = keep_floating_ip(&mut desired, &from(case.service.clone()), Some(kuryr_lb));
    (desired.floating_ip, adopted_for)
}

#[test]
fn a_floating_ip_stays_until_the_service_asks_for_something_else() {
    let case = asking_for("203.0.113.2");
    let mut kuryr_lb = python_kuryr_lb();
    let (spec, adopted_for) = outcome(&case, &kuryr_lb);
    assert_eq!(spec, FloatingIpSpec::Keep);
    (kuryr_lb.spec.service_uid, kuryr_lb.status.adopted_for) = ("uid".into(), adopted_for.clone());
    assert_eq!(outcome(&case, &kuryr_lb), (FloatingIpSpec::Keep, adopted_for));
    assert_eq!(
        outcome(&asking_for("203.0.113.3"), &kuryr_lb),
        (FloatingIpSpec::Exactly([203, 0, 113, 3].into()), None)
    );
    assert_eq!(outcome(&on("ovn"), &kuryr_lb), (FloatingIpSpec::None, None));
}

#[test]
fn a_floating_ip_does_not_stay_on_a_service_that_must_not_be_public() {
    let internal = asking_for("").annotated(INTERNAL_ANNOTATION, "true");
    let ranged = asking_for("").spec(json!({"loadBalancerSourceRanges": ["198.51.100.0/24"]}));
    assert_eq!(
        [internal, ranged].map(|case| outcome(&case, &python_kuryr_lb()).0),
        [FloatingIpSpec::Internal, FloatingIpSpec::Detached]
    );
}

#[test]
fn affinity_is_dropped_only_for_an_unmarked_ovn_load_balancer() {
    let has_affinity = |provider, description: &str| {
        let mut desired = on(provider).spec(json!({"sessionAffinity": "ClientIP"})).plan();
        let balancer = json!({"id": "lb", "provisioning_status": "ACTIVE", "operating_status": "ONLINE",
            "admin_state_up": true, "project_id": "project", "provider": provider, "description": description});
        avoid_affinity_rebuild(&mut desired, &from(balancer));
        desired.listeners[0].persistence.is_some()
    };
    assert!(!has_affinity("ovn", ""));
    assert!(has_affinity("ovn", &mark().to_string()) && has_affinity("amphora", ""));
}
