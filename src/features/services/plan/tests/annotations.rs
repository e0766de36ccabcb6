//! Tests what each annotation of cloud-provider-openstack does to the plan, and what a mistake in it does.

use proptest::prelude::*;
use serde_json::json;

use super::super::annotations::PREFIX;
use super::super::status::changed_entries;
use super::{Case, external, on, published};
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::testing::{from, seeded};

const CERTIFICATE: &str = "https://barbican.test:9311/v1/containers/0a1b";
/// Without these, a Service would be more open than it has asked to be.
const REQUIRED: [&str; 7] = [
    "proxy-protocol",
    "default-tls-container-ref",
    "class",
    "floating-network-id",
    "floating-subnet-id",
    "floating-subnet",
    "floating-subnet-tags",
];
const OPTIONAL: [&str; 19] = [
    "timeout-client-data",
    "timeout-member-data",
    "timeout-member-connect",
    "timeout-tcp-inspect",
    "connection-limit",
    "x-forwarded-for",
    "lb-method",
    "enable-health-monitor",
    "health-monitor-delay",
    "health-monitor-timeout",
    "health-monitor-max-retries",
    "health-monitor-max-retries-down",
    "flavor-id",
    "hostname",
    "keep-floatingip",
    "subnet-id",
    "port-id",
    "member-subnet-id",
    "no-such-thing",
];

fn with_certificate() -> Case {
    let granted = published("amphora").with(|it| it.grants.certificates.items = vec![("shop".into(), "0a1b".into())]);
    granted.asking("default-tls-container-ref", CERTIFICATE)
}

#[test]
fn each_mistake_is_named_and_only_those_that_would_open_the_service_withhold_its_address() {
    let all = OPTIONAL.iter().fold(published("amphora"), |case, name| case.asking(name, "~("));
    assert_eq!((all.plan().floating_ip, all.plan().keeps_floating_ip), (FloatingIpSpec::Any(external()), true));
    for name in OPTIONAL {
        assert!(all.notices().contains(&format!("{PREFIX}{name} ")), "{name}: {}", all.notices());
    }
    for name in REQUIRED {
        let case = published("amphora").asking(name, if name == "floating-subnet-tags" { "!" } else { "~(" });
        assert_eq!(case.plan().floating_ip, FloatingIpSpec::Detached, "{name}");
        assert!(case.notices().contains(&format!("{PREFIX}{name} ")), "{name}: {}", case.notices());
    }
    assert_eq!(on("amphora").asking("proxy-protocol", "~(").notices(), "");
}

#[test]
fn the_annotations_choose_the_protocols_of_tcp_ports_only() {
    let protocols = |case: Case| {
        let case = case.spec(json!({"ports": [{"port": 80}, {"port": 53, "protocol": "UDP"}]}));
        let [tcp, udp] = &case.plan().listeners[..] else { panic!("not two listeners") };
        assert_eq!((udp.listener_protocol(), udp.pool_protocol(), case.notices()), ("UDP", "UDP", String::new()));
        (tcp.listener_protocol(), tcp.pool_protocol())
    };
    assert_eq!(protocols(published("amphora").asking("proxy-protocol", " True\n")), ("TCP", "PROXY"));
    assert_eq!(protocols(published("amphora").asking("x-forwarded-for", "true")), ("HTTP", "HTTP"));
    assert_eq!(protocols(with_certificate()), ("TERMINATED_HTTPS", "HTTP"));
    assert_eq!(protocols(with_certificate().asking("proxy-protocol", "v2")), ("TERMINATED_HTTPS", "PROXYV2"));
}

#[test]
fn a_certificate_needs_a_grant_for_the_very_id_that_octavia_will_read() {
    let ungranted = with_certificate().with(|it| it.grants.certificates.items.clear());
    assert!(ungranted.notices().contains("NotGranted") && ungranted.notices().contains("`shop:0a1b`"));
    let disguised = with_certificate().asking("default-tls-container-ref", &format!("{CERTIFICATE}?/secrets/ffff"));
    for plan in [ungranted.plan(), disguised.plan()] {
        assert_eq!((plan.listeners[0].listener_protocol(), plan.floating_ip), ("TCP", FloatingIpSpec::Detached));
    }
}

#[test]
fn the_status_says_whether_the_nodes_may_bypass_the_load_balancer() {
    let record =
        from(json!({"service_pub_ip_info": {"ip_id": "ip", "ip_addr": "203.0.113.9", "alloc_method": "pool"}}));
    let entries = |case: Case| {
        let entries = json!(changed_entries(&from(case.service.clone()), &case.plan(), &record));
        let written = case.with(|it| it.service["status"] = json!({"loadBalancer": {"ingress": entries}}));
        assert_eq!(changed_entries(&from(written.service.clone()), &written.plan(), &record), None);
        entries
    };
    assert_eq!(entries(published("amphora")), json!([{"ip": "203.0.113.9", "ipMode": "VIP"}]));
    assert_eq!(entries(with_certificate()), json!([{"ip": "203.0.113.9", "ipMode": "Proxy"}]));
    assert_eq!(entries(published("ovn").asking("hostname", "Shop.test.")), json!([{"hostname": "shop.test"}]));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_service_that_loses_its_address_over_an_annotation_is_told_which(
        name in prop::sample::select([&REQUIRED[..], &OPTIONAL].concat()),
        value in "[!~&*(,0-9a-z -]{0,8}|\\PC{0,300}",
        provider in prop::sample::select(&["ovn", "amphora"][..]),
    ) {
        let case = published(provider).asking(name, &value);
        let is_withheld = case.plan().floating_ip == FloatingIpSpec::Detached;
        prop_assert!(!is_withheld || (REQUIRED.contains(&name) && case.notices().contains(name)));
    }
}
