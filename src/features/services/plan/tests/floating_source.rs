//! Tests from which network and subnets a floating IP comes.

use serde_json::{Value, json};

use super::super::floating_source::Offer;
use super::{Case, published};
use crate::config::GrantList;
use crate::shared::floating_ip::plan::{ExternalNetwork, FloatingIpSpec};
use crate::shared::plan::grants::NamespaceGrants;
use crate::testing::{from, id};

/// The default network `public` has the subnets `dmz-1`, `dmz-2` and `office`. `current` is the Service's address on
/// it.
fn choice(case: Case, default_subnets: &[&str], current: Option<&str>, grant: &str) -> Value {
    let source = case.plan().floating_source.unwrap();
    let network = source.network.clone().unwrap_or(id("public"));
    let subnet = |(number, (name, tags)): (usize, (&str, Value))| {
        from(
            json!({"id": name, "name": name, "network_id": "public", "cidr": format!("198.18.{number}.0/24"), "tags": tags}),
        )
    };
    let subnets = [("dmz-1", json!(["dmz", "small"])), ("dmz-2", json!(["dmz"])), ("office", json!([]))];
    let offer = Offer {
        network: Some(from(json!({"id": network, "router:external": network != id("inner")}))),
        subnets: subnets.into_iter().enumerate().map(subnet).collect(),
        same_name: Vec::new(),
    };
    let current =
        current.map(|it| from(json!({"id": "ip", "floating_ip_address": it, "floating_network_id": "public"})));
    let default = ExternalNetwork { network: id("public"), subnets: default_subnets.iter().map(|it| id(it)).collect() };
    let list = &GrantList { option: "external_networks", items: vec![("shop".into(), grant.into())] };
    match source.choose(&offer, current.as_ref(), Some(&default), NamespaceGrants { list, namespace: "shop" }, None) {
        Ok(FloatingIpSpec::New(external)) => json!([external.network, external.subnets]),
        Ok(other) => json!(other),
        Err(refusal) => json!(refusal.reason),
    }
}

fn asking(name: &str, value: &str) -> Case {
    published("ovn").asking(name, value)
}

#[test]
fn subnets_are_chosen_by_the_patterns_of_cloud_provider_openstack() {
    for (name, value, expected) in [
        ("floating-subnet", "dmz-?", json!(["dmz-1", "dmz-2"])),
        ("floating-subnet", "!dmz*", json!(["office"])),
        ("floating-subnet", "~dmz-[2-9]|off.*", json!(["dmz-2", "office"])),
        ("floating-subnet-tags", "small, dmz", json!(["dmz-1", "dmz-2"])),
        ("floating-subnet-tags", "&small,dmz", json!(["dmz-1"])),
        ("floating-subnet-tags", "!&small,dmz", json!(["dmz-2", "office"])),
    ] {
        assert_eq!(choice(asking(name, value), &[], None, ""), json!(["public", expected]), "{value}");
    }
    let both = asking("floating-subnet", "office").asking("floating-subnet-id", "dmz-2");
    assert_eq!(choice(both, &[], None, ""), json!(["public", ["dmz-2"]]));
    assert_eq!(choice(asking("floating-subnet", "dmz.1"), &[], None, "*"), "NoFloatingIP");
}

#[test]
fn only_what_the_operator_has_configured_or_the_service_has_already_needs_no_grant() {
    let other = || asking("floating-network-id", "other");
    assert_eq!(choice(other(), &[], Some("198.18.0.5"), ""), "NotGranted");
    assert_eq!(choice(other(), &[], Some("198.18.0.5"), "other"), json!(["other", []]));
    assert_eq!(choice(asking("floating-network-id", "inner"), &[], None, "*"), "NoFloatingIP");
    assert_eq!(choice(asking("floating-network-id", "public"), &["office"], None, ""), json!(["public", ["office"]]));
    let dmz = || asking("floating-subnet", "dmz-1");
    assert_eq!(choice(dmz(), &["office"], Some("198.18.2.5"), ""), "NotGranted");
    assert_eq!(choice(dmz(), &["office"], Some("198.18.0.5"), ""), "Keep");
}
