//! Tests which Services share a floating IP.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::{Value, json};

use super::super::annotations::INTERNAL_ANNOTATION;
use super::super::desired::DesiredLoadBalancer;
use super::super::sharing::{Claim, share};
use super::{Case, published};
use crate::api::service::Service;
use crate::config::GrantList;
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::testing::from;

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 50));

fn naming(key: &str, port: u16) -> Case {
    let (namespace, name) = key.split_once('/').unwrap();
    let spec = json!({"loadBalancerIP": ADDRESS, "ports": [{"port": port, "nodePort": 30000 + port}]});
    published("ovn")
        .spec(spec)
        .with(|it| it.service["metadata"] = json!({"namespace": namespace, "name": name, "uid": key}))
}

/// Gives the Service a KuryrLoadBalancer with the address, and with these further fields in its status.
fn having(case: Case, mut status: Value) -> Case {
    status["service_pub_ip_info"] = json!({"ip_id": "ip", "ip_addr": ADDRESS, "alloc_method": "user"});
    case.with(|it| it.kuryr_lb = Some(from(json!({"status": status}))))
}

fn owner() -> Case {
    having(naming("shop/mail", 25), json!({}))
}

fn shared(cases: &[Case], grant: &str) -> Vec<DesiredLoadBalancer> {
    let services = Vec::from_iter(cases.iter().map(|case| from::<Service>(case.service.clone())));
    let claim =
        |at: usize| Claim { service: &services[at], kuryr_lb: cases[at].kuryr_lb.as_ref(), desired: cases[at].plan() };
    let mut claims = Vec::from_iter((0..cases.len()).map(claim));
    share(&mut claims, ADDRESS, &GrantList { option: "floating_ips", items: vec![("*".into(), grant.into())] });
    claims.sort_by_key(|claim| services.iter().position(|it| it.uid() == claim.service.uid()));
    claims.into_iter().map(|claim| claim.desired).collect()
}

fn listeners(desired: &DesiredLoadBalancer) -> Vec<&str> {
    desired.listeners.iter().map(|listener| &*listener.name).collect()
}

fn notices(desired: &DesiredLoadBalancer) -> String {
    desired.notices.iter().map(|(reason, text)| format!("{reason}: {text}")).collect()
}

#[test]
fn a_service_shows_the_address_only_once_the_owner_has_its_listeners() {
    let plans = shared(&[naming("shop/imap", 143), owner()], "");
    assert_eq!(listeners(&plans[1]), ["shop/mail:TCP:25", "shop/imap:TCP:143"]);
    assert_eq!((listeners(&plans[0]), &plans[0].floating_ip), (vec!["shop/imap:TCP:143"], &FloatingIpSpec::Unchanged));
    let listener = json!({"id": "l", "loadbalancer_id": "b", "name": "shop/imap:TCP:143", "port": 143, "project_id": "", "protocol": "TCP"});
    let plans = shared(&[naming("shop/imap", 143), having(owner(), json!({"listeners": [listener]}))], "");
    assert!(matches!(plans[0].floating_ip, FloatingIpSpec::Shared(_)));
}

#[test]
fn a_port_stays_with_the_service_that_has_it() {
    let sharing = having(naming("shop/post", 143), json!({"floatingIpShared": true}));
    let plans = shared(&[naming("shop/imap", 143), sharing.clone(), owner()], "");
    assert_eq!(listeners(&plans[2]), ["shop/mail:TCP:25", "shop/post:TCP:143"]);
    assert!(notices(&plans[0]).contains("Service post has port 143/TCP"));

    // When the owner has gone, the Service that shares the address takes it, and not the one that has waited.
    let plans = shared(&[naming("shop/imap", 993), sharing], "");
    assert_eq!((plans[1].listeners.len(), &plans[1].floating_ip), (2, &FloatingIpSpec::Exactly(ADDRESS)));
}

#[test]
fn a_service_that_may_not_share_gets_no_listener_and_is_told_why() {
    let is_served = |other: Case, grant| {
        let plans = shared(&[other, owner()], grant);
        if plans[1].listeners.len() == 2 { Ok(()) } else { Err(notices(&plans[0])) }
    };
    assert_eq!(is_served(naming("rival/imap", 143), "203.0.113.50"), Ok(()));
    for (other, expected) in [
        (naming("rival/imap", 143), "NotGranted"),
        (naming("shop/imap", 143).spec(json!({"sessionAffinity": "ClientIP"})), "session affinity"),
        (naming("shop/imap", 143).with(|it| it.provider = "amphora"), "another provider"),
        (naming("shop/imap", 143).asking("proxy-protocol", "true"), "proxy-protocol"),
        (naming("shop/imap", 143).annotated(INTERNAL_ANNOTATION, "true"), "loadBalancerIP is ignored"),
    ] {
        let told = is_served(other, "203.0.113.*").unwrap_err();
        assert!(told.contains(expected) && !told.contains("shop/mail"), "{told}");
    }
}
