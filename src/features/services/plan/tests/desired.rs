//! Tests the desired state that a Service's fields and annotations lead to.

use serde_json::json;

use super::{Case, external, on};
use crate::api::service::{OUR_CLASS, Protocol};
use crate::features::services::plan::annotations::{
    CLIENT_TIMEOUT_ANNOTATION, INTERNAL_ANNOTATION, SOURCE_RANGES_ANNOTATION,
};
use crate::features::services::plan::capabilities::Capabilities;
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::shared::load_balancer::plan::provider::{choose_provider, with_provider_in_use};
use crate::testing::{from, id, located};

#[test]
fn the_provider_and_the_algorithm_are_ones_that_work() {
    let choose = |provider: Option<&str>, algorithm, offered: &[&str]| {
        let mut settings = on("ovn").settings.balancers;
        (settings.provider, settings.algorithm) = (located(provider.map(Into::into)), located(algorithm));
        let offered = Vec::from_iter(offered.iter().map(ToString::to_string));
        choose_provider(&settings, &offered, None).map(|(it, warning)| (it.name, it.algorithm, warning.is_some()))
    };
    assert_eq!(choose(None, None, &["ovn"]).unwrap(), ("ovn".into(), "SOURCE_IP_PORT", false));
    assert_eq!(choose(None, None, &["ovn", "amphora"]).unwrap(), ("amphora".into(), "ROUND_ROBIN", false));
    assert_eq!(choose(Some("ovn"), Some("ROUND_ROBIN"), &["ovn"]).unwrap(), ("ovn".into(), "SOURCE_IP_PORT", true));
    assert_eq!(choose(None, Some("SOURCE_IP"), &["amphora"]).unwrap(), ("amphora".into(), "SOURCE_IP", false));
    assert!(choose(Some("f5"), None, &["ovn"]).unwrap_err().to_string().contains("Name one that it has: ovn"));
}

#[test]
fn a_cluster_keeps_the_provider_of_its_load_balancers_unless_another_is_named() {
    let chosen = |named: Option<&str>, in_use: &[&str]| {
        let mut settings = on("ovn").settings.balancers;
        let offered = ["amphora", "ovn"].map(String::from);
        settings.provider = located(named.map(Into::into));
        let for_new = with_provider_in_use(&settings, &offered, in_use.iter().copied());
        let (provider, _) = choose_provider(&for_new, &offered, None).unwrap();
        let capabilities =
            Capabilities { provider, subnets: Vec::new(), open_pod_ports: Vec::new(), external: Ok(external()) };
        let of_ovn_balancer = capabilities.with_existing_provider("ovn", &settings).provider;
        format!("{}, {} {}", capabilities.provider.name, of_ovn_balancer.name, of_ovn_balancer.algorithm)
    };
    assert_eq!(chosen(None, &["ovn", "amphora", "ovn"]), "ovn, ovn SOURCE_IP_PORT");
    assert_eq!(chosen(None, &["amphora", "ovn", "amphora"]), "amphora, ovn SOURCE_IP_PORT");
    assert_eq!(chosen(None, &["withdrawn"]), "amphora, ovn SOURCE_IP_PORT");
    assert_eq!(chosen(Some("amphora"), &["ovn"]), "amphora, amphora ROUND_ROBIN");
}

#[test]
fn a_port_takes_the_endpoints_of_its_name_protocol_and_family() {
    let case = on("ovn")
        .spec(json!({"ports": [{"name": "a", "port": 80}, {"name": "b", "port": 80, "protocol": "UDP"}]}))
        .slice(json!([{"name": "a", "port": 8080}]), &["10.244.0.5", "fd00::5"], json!({}))
        .slice(json!([{"name": "a", "port": 9090}, {"name": "b", "port": 53}]), &["10.244.0.6"], json!({}))
        .slice(
            json!([{"name": "b", "port": 53, "protocol": "UDP"}, {"name": "a", "port": 70000}]),
            &["10.244.0.7"],
            json!({}),
        );
    assert_eq!(case.members(), ["10.244.0.5:8080 10.244.0.6:9090", "10.244.0.7:53"]);
    let dual = case.spec(json!({"clusterIPs": ["fd00:96::7", "10.96.0.7"]}));
    assert_eq!(dual.members()[0], "10.244.0.5:8080 10.244.0.6:9090 [fd00::5]:8080");
}

#[test]
fn terminating_endpoints_serve_only_when_none_is_ready() {
    let port = || json!([{"port": 8080}]);
    let case = on("ovn")
        .slice(port(), &["10.244.0.1"], json!({"ready": false, "serving": true, "terminating": true}))
        .slice(port(), &["10.244.0.2"], json!({"ready": false, "serving": false, "terminating": true}))
        .slice(port(), &["10.244.0.3"], json!({"ready": false}));
    assert_eq!(case.members(), ["10.244.0.1:8080"]);
    assert_eq!(case.ready(&["10.244.0.4"]).members(), ["10.244.0.4:8080"]);
}

#[test]
fn the_member_mode_decides_the_subnet_and_who_can_be_served() {
    let l3 = on("ovn").ready(&["10.244.0.5", "198.51.100.9"]);
    let l2 = l3.clone().with(|it| it.settings.balancers.members_on_own_subnet = true);
    let subnets = |case: &Case| Vec::from_iter(case.plan().listeners[0].members.values().map(|it| it.subnet.clone()));
    assert_eq!((subnets(&l3), l3.notices()), (vec![id("service"); 2], String::new()));
    assert_eq!(subnets(&l2), [id("v4")]);
    assert!(l2.notices().starts_with("KuryrSkipMember: Endpoint 198.51.100.9"));
}

#[test]
fn a_node_relays_to_its_own_processes_and_to_the_api_server() {
    let relays =
        |case: &super::Case| Vec::from_iter(case.plan().relays.iter().map(|it| format!("{} {}", it.member, it.to)));
    let on_host = on("ovn").ready(&["192.0.2.11"]).with(|it| it.own_nodes = vec!["node1"]);
    assert_eq!(on_host.members(), ["10.244.0.11:8080"]);
    assert_eq!(relays(&on_host), ["10.244.0.11:8080 192.0.2.11:8080"]);
    let api = on("ovn").ready(&["192.0.2.10"]);
    let api = api.with(|it| it.service["metadata"] = json!({"namespace": "default", "name": "kubernetes"}));
    assert_eq!(relays(&api), ["10.244.0.12:8080 192.0.2.10:8080"]);
    assert_eq!(api.with(|it| it.settings.connect_nodes = false).members(), ["192.0.2.10:8080"]);
}

#[test]
fn every_ignored_field_gets_a_notice() {
    let ovn = |fields| on("ovn").spec(fields);
    let old = |fields| ovn(fields).with(|it| it.minor_version = 20);
    let unconnected = |fields| ovn(fields).with(|it| it.settings.connect_nodes = false);
    let affinity = json!({"type": "LoadBalancer", "sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 70000}}});
    let local = ovn(json!({"type": "NodePort", "internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local"}));
    let hints = json!([{"addresses": ["10.244.0.5"], "hints": {"forZones": [{"name": "a"}]}}]);
    let local = local.with(|it| it.slices.push(json!({"metadata": {}, "endpoints": hints})));
    assert_eq!(local.notices(), "");
    for (case, expected) in [
        (
            on("amphora").spec(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"})),
            "the backends see the amphora",
        ),
        (
            local.clone().spec(json!({"ports": [{"port": 9, "protocol": "SCTP"}]})),
            "internalTrafficPolicy: Local is ignored for SCTP",
        ),
        (local.with(|it| it.settings.socket_hooks = false), "trafficDistribution"),
        (on("ovn").annotated("kuryr.openstack.org/load-balancer", "maybe"), "true or false"),
        (on("ovn").annotated(CLIENT_TIMEOUT_ANNOTATION, "5"), "has no timeouts"),
        (on("amphora").annotated(CLIENT_TIMEOUT_ANNOTATION, "5s"), "milliseconds"),
        (ovn(affinity.clone()), "65535 s"),
        (on("amphora").spec(affinity), "timeoutSeconds"),
        (ovn(json!({"clusterIPs": ["10.97.0.1"]})), "service_subnet"),
        (old(json!({"clusterIPs": ["10.96.0.7", "fd00:96::7"]})), "2.26"),
        (old(json!({"ports": [{"port": 9, "protocol": "SCTP"}]})), "2.23"),
        (unconnected(json!({"type": "NodePort"})), "nodePort"),
        (unconnected(json!({"externalIPs": ["192.0.2.9"]})), "externalIPs"),
        (ovn(json!({"type": "LoadBalancer", "clusterIPs": ["fd00:96::7"]})), "floating IPs are IPv4"),
        (ovn(json!({"type": "LoadBalancer", "loadBalancerIP": "soon"})), "soon is no address"),
        (on("ovn").with(|it| it.slices.push(json!({"metadata": {}, "addressType": "FQDN"}))), "FQDN"),
    ] {
        assert!(case.notices().contains(expected), "{expected}: {}", case.notices());
    }
    assert_eq!(ovn(json!({"type": "LoadBalancer", "sessionAffinity": "ClientIP"})).notices(), "");
}

#[test]
fn a_floating_ip_needs_our_class_and_source_ranges_that_can_be_enforced() {
    let public = |provider| on(provider).spec(json!({"type": "LoadBalancer"}));
    let strict = || public("ovn").with(|it| it.settings.balancers.require_class = true);
    let ranges = || json!({"loadBalancerSourceRanges": [" 198.51.100.9/24", "2001:db8::/32"]});
    for (case, desired) in [
        (on("ovn"), FloatingIpSpec::None),
        (public("ovn"), FloatingIpSpec::Any(external())),
        (public("ovn").spec(json!({"loadBalancerClass": "other"})), FloatingIpSpec::None),
        (strict(), FloatingIpSpec::None),
        (strict().spec(json!({"loadBalancerClass": OUR_CLASS})), FloatingIpSpec::Any(external())),
        (public("ovn").spec(ranges()), FloatingIpSpec::Detached),
        (public("ovn").annotated(SOURCE_RANGES_ANNOTATION, "10.0.0.0/8"), FloatingIpSpec::Detached),
        (public("ovn").spec(json!({"loadBalancerSourceRanges": ["0.0.0.0/0"]})), FloatingIpSpec::Any(external())),
        (public("amphora").spec(ranges()), FloatingIpSpec::Any(external())),
        (public("amphora").annotated(SOURCE_RANGES_ANNOTATION, "office"), FloatingIpSpec::Detached),
        (public("ovn").annotated(INTERNAL_ANNOTATION, "true"), FloatingIpSpec::Internal),
        (public("ovn").annotated(INTERNAL_ANNOTATION, "True").spec(ranges()), FloatingIpSpec::Internal),
        (public("ovn").annotated(INTERNAL_ANNOTATION, "false"), FloatingIpSpec::Any(external())),
        (public("ovn").annotated(INTERNAL_ANNOTATION, "yes"), FloatingIpSpec::Detached),
        (on("ovn").annotated(INTERNAL_ANNOTATION, "true"), FloatingIpSpec::None),
    ] {
        assert_eq!(case.plan().floating_ip, desired, "{}", case.service);
    }
    let allowed = public("amphora").spec(ranges()).plan().listeners.remove(0).source_ranges;
    assert_eq!(json!(allowed), json!(["10.96.0.0/16", "10.244.0.0/16", "198.51.100.0/24"]));
}

#[test]
fn the_digest_follows_the_plan_and_not_the_order_of_slices() {
    let digest = |case: super::Case| case.plan().digest(&from(case.service));
    let a = ["10.244.0.5"];
    let b = ["10.244.0.6"];
    assert_eq!(digest(on("ovn").ready(&a).ready(&b)), digest(on("ovn").ready(&b).ready(&a)));
    assert_ne!(digest(on("ovn").ready(&a)), digest(on("ovn").ready(&b)));
    assert_ne!(digest(on("ovn")), digest(on("ovn").spec(json!({"ports": [{"port": 80, "nodePort": 30080}]}))));
}

#[test]
fn network_policies_restrict_the_listeners_only_on_a_proxy() {
    let admitted = |case: Case| {
        let allowed = from(json!(["10.96.0.7/32", "10.244.0.5/32", "198.51.0.0/16"]));
        let case = case.with(|case| case.restrictions.allowed_clients = [((Protocol::Tcp, 80), allowed)].into());
        json!(case.plan().listeners[0].allowed_cidrs)
    };
    assert_eq!(admitted(on("ovn")), json!([]));
    assert_eq!(admitted(on("amphora")), json!(["10.96.0.7/32", "10.244.0.5/32", "198.51.0.0/16"]));
    let ranged = on("amphora").spec(json!({"type": "LoadBalancer", "loadBalancerSourceRanges": ["198.51.100.0/24"]}));
    assert_eq!(admitted(ranged), json!(["10.96.0.7/32", "10.244.0.5/32", "198.51.100.0/24"]));
}

#[test]
fn a_backend_on_an_unrouted_subnet_is_a_member_and_gets_a_warning() {
    let case = on("ovn").ready(&["10.1.0.5"]).with(|case| case.backends.unrouted = from(json!(["10.1.0.0/24"])));
    assert_eq!(case.members(), ["10.1.0.5:8080"]);
    assert!(case.notices().starts_with("MemberNotRouted: Endpoints in 10.1.0.0/24"), "{}", case.notices());
}
