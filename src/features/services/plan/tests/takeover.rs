use serde_json::{Value, json};

use super::{Case, mark, on};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::service::INTERNAL_ANNOTATION;
use crate::features::services::plan::takeover::{keep_floating_ip, spare_rebuild};
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::testing::from;

fn python_record() -> KuryrLoadBalancer {
    let mut record: Value =
        include_str!("../../../../../tests/fixtures/python-kuryrloadbalancer.json").parse().unwrap();
    record["status"]["service_pub_ip_info"] = json!({"ip_id": "ip", "ip_addr": "203.0.113.1", "alloc_method": "pool"});
    from(record)
}

fn asking_for(address: &str) -> Case {
    on("ovn").spec(json!({"type": "LoadBalancer", "loadBalancerIP": address}))
}

fn outcome(case: &Case, record: &KuryrLoadBalancer) -> (FloatingIpSpec, Option<String>) {
    let mut wanted = case.plan();
    let adopted_for = keep_floating_ip(&mut wanted, &from(case.service.clone()), Some(record));
    (wanted.floating_ip, adopted_for)
}

#[test]
fn a_floating_ip_stays_until_the_service_asks_for_something_else() {
    let case = asking_for("203.0.113.2");
    let mut record = python_record();
    let (desired, adopted_for) = outcome(&case, &record);
    assert_eq!(desired, FloatingIpSpec::Keep);
    (record.spec.service_uid, record.status.adopted_for) = ("uid".into(), adopted_for.clone());
    assert_eq!(outcome(&case, &record), (FloatingIpSpec::Keep, adopted_for));
    assert_eq!(outcome(&asking_for("203.0.113.3"), &record), (FloatingIpSpec::Exactly([203, 0, 113, 3].into()), None));
    assert_eq!(outcome(&on("ovn"), &record), (FloatingIpSpec::None, None));
}

#[test]
fn a_floating_ip_does_not_stay_on_a_service_that_asks_to_be_closed() {
    let internal = asking_for("").annotated(INTERNAL_ANNOTATION, "true");
    let ranged = asking_for("").spec(json!({"loadBalancerSourceRanges": ["198.51.100.0/24"]}));
    assert_eq!(
        [internal, ranged].map(|case| outcome(&case, &python_record()).0),
        [FloatingIpSpec::Internal, FloatingIpSpec::Detached]
    );
}

#[test]
fn only_an_unmarked_ovn_balancer_goes_without_affinity() {
    let has_affinity = |provider, description: &str| {
        let mut wanted = on(provider).spec(json!({"sessionAffinity": "ClientIP"})).plan();
        let balancer = json!({"id": "lb", "provisioning_status": "ACTIVE", "operating_status": "ONLINE",
            "admin_state_up": true, "project_id": "project", "provider": provider, "description": description});
        spare_rebuild(&mut wanted, &from(balancer));
        wanted.persistence.is_some()
    };
    assert!(!has_affinity("ovn", ""));
    assert!(has_affinity("ovn", &mark().to_string()) && has_affinity("amphora", ""));
}
