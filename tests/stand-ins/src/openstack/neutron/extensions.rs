//! Neutron's extensions, and what a cloud lacks without one.

use serde_json::{Value, json};

use crate::openstack::call::{Refusal, Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, take};
use crate::openstack::{Backend, Release};

const ALWAYS: [&str; 13] = [
    "agent",
    "allowed-address-pairs",
    "binding",
    "external-net",
    "network-ip-availability",
    "port-security",
    "quota_details",
    "revision-if-match",
    "router",
    "security-group",
    "security-groups-rules-belongs-to-default-sg",
    "standard-attr-tag",
    "subnet_allocation",
];

struct Optional {
    alias: &'static str,
    /// The first segment of its calls.
    path: Option<&'static str>,
    field: Option<&'static str>,
}

const OPTIONAL: [Optional; 6] = [
    Optional { alias: "address-scope", path: Some("address-scopes"), field: Some("address_scope_id") },
    Optional { alias: "dns-integration", path: None, field: Some("dns_name") },
    Optional { alias: "qos", path: Some("qos"), field: Some("qos_policy_id") },
    Optional { alias: "router-enable-snat", path: None, field: None },
    Optional { alias: "stateful-security-group", path: None, field: Some("stateful") },
    Optional { alias: "trunk", path: Some("trunks"), field: Some("trunk_details") },
];

pub fn remove(cloud: &mut Cloud, alias: &str) {
    let extension = OPTIONAL.iter().find(|extension| extension.alias == alias);
    cloud.neutron.removed_extensions.insert(extension.unwrap_or_else(|| panic!("{alias} cannot be removed")).alias);
}

pub fn list(cloud: &Cloud) -> Reply {
    let release = cloud.options.neutron;
    let is_in_release = |alias: &&str| match *alias {
        "security-groups-rules-belongs-to-default-sg" => release >= Release(24, 0, 0),
        "router-enable-snat" => release >= Release(28, 0, 0) && cloud.options.backend == Backend::Ovn,
        _ => true,
    };
    let aliases = ALWAYS.into_iter().chain(OPTIONAL.iter().map(|extension| extension.alias)).filter(is_in_release);
    let present = aliases.filter(|alias| !cloud.neutron.removed_extensions.contains(alias));
    Reply::under(200, "extensions", present.map(|alias| json!({"alias": alias})).collect())
}

pub fn check_path(cloud: &Cloud, path: &[&str]) -> Result<()> {
    match removed(cloud).any(|extension| extension.path == path.first().copied()) {
        true => Err(Refusal::new(404, "HTTPNotFound", "The resource could not be found.")),
        false => Ok(()),
    }
}

pub fn check_fields(cloud: &Cloud, given: &Value) -> Result<()> {
    match removed(cloud).filter_map(|extension| extension.field).find(|field| given.has(field)) {
        Some(field) => Err(Refusal::new(400, "HTTPBadRequest", format!("Unrecognized attribute(s) '{field}'"))),
        None => Ok(()),
    }
}

pub fn hide_fields(cloud: &Cloud, shown: &mut Value) {
    for field in removed(cloud).filter_map(|extension| extension.field) {
        take(shown, field);
    }
}

fn removed(cloud: &Cloud) -> impl Iterator<Item = &'static Optional> {
    cloud.neutron.removed_extensions.iter().filter_map(|alias| OPTIONAL.iter().find(|it| it.alias == *alias))
}
