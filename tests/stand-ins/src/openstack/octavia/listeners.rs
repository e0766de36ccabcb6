//! Listeners.

use serde_json::{Value, json};

use super::load_balancers::vips;
use super::{check_choice, check_port_number, invalid, invalid_field, load_balancer_of, new_part, providers, tree};
use crate::openstack::barbican;
use crate::openstack::call::{Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed, take};
use crate::openstack::kind::Kind;

const TERMINATED_HTTPS: &str = "TERMINATED_HTTPS";
/// The numbers that a listener has, with Octavia's defaults.
const LIMITS: [(&str, i64); 5] = [
    ("timeout_client_data", 50_000),
    ("timeout_member_data", 50_000),
    ("timeout_member_connect", 5_000),
    ("timeout_tcp_inspect", 0),
    ("connection_limit", -1),
];

pub fn add(cloud: &mut Cloud, load_balancer: &str, given: &Value) -> Result<String> {
    let defaults = json!({
        "name": "", "description": "", "loadbalancer_id": null, "protocol": null, "protocol_port": null,
        "default_pool_id": null, "allowed_cidrs": null, "insert_headers": {},
        "timeout_client_data": null, "timeout_member_data": null, "timeout_member_connect": null,
        "timeout_tcp_inspect": null, "connection_limit": null,
        "default_tls_container_ref": null, "sni_container_refs": [],
    });
    let mut row = new_part(cloud, Kind::Listener, (Kind::LoadBalancer, load_balancer), defaults, given)?;
    take(&mut row, "loadbalancer_id");
    row.merge(json!({"loadbalancers": [{"id": load_balancer}], "l7policies": []}));
    check_choice(&row, "protocol", &["TCP", "UDP", "SCTP", "HTTP", "HTTPS", TERMINATED_HTTPS])?;
    check_port_number(&row)?;
    let mut others = tree::children(cloud, cloud.store.get(Kind::LoadBalancer, load_balancer)?, Kind::Listener);
    let rival = others.find(|it| it["protocol_port"] == row["protocol_port"] && transport(it) == transport(&row));
    if let Some(rival) = rival {
        let taken = format!("protocol {} and protocol_port {}", rival.text("protocol"), rival["protocol_port"]);
        return Err(Refusal::untyped(409, format!("Another Listener on this Load Balancer is already using {taken}")));
    }
    drop(others);
    normalize(cloud, &mut row)?;
    tree::set_pools_listener(cloud, row.optional("default_pool_id"), Some(row.id()))?;
    tree::attach(cloud, Kind::Listener, row)
}

pub fn updated(cloud: &mut Cloud, old: &Value, changes: &Value) -> Result<Value> {
    let certificates = ["default_tls_container_ref", "sni_container_refs"];
    let others = ["name", "description", "admin_state_up", "tags", "default_pool_id", "allowed_cidrs"];
    let mut row = changed(old, changes, &[&others[..], &LIMITS.map(|(name, _)| name), &certificates].concat())?;
    normalize(cloud, &mut row)?;
    tree::set_pools_listener(cloud, old.optional("default_pool_id"), None)?;
    tree::set_pools_listener(cloud, row.optional("default_pool_id"), Some(row.id()))?;
    Ok(row)
}

/// Refuses a pool that this listener cannot send to.
pub fn check_pool(cloud: &Cloud, listener: &Value, pool: &str) -> Result<()> {
    let found = cloud.store.get(Kind::Pool, pool)?;
    if load_balancer_of(found) != load_balancer_of(listener) {
        return Err(Refusal::not_found(Kind::Pool, pool));
    }
    match (listener.text("protocol"), found.text("protocol")) {
        ("TCP" | TERMINATED_HTTPS, "HTTP") | ("TCP", "HTTPS") | ("HTTPS", "TCP") => Ok(()),
        (own, pools) if own == pools => Ok(()),
        (own, pools) => {
            Err(invalid(format!("The pool protocol '{pools}' is invalid while the listener protocol is '{own}'.")))
        }
    }
}

/// Amphora reads the certificates again at each change to the load balancer.
pub fn fail_those_without_certificates(cloud: &mut Cloud, load_balancer: &str) -> Result<()> {
    let Ok(load_balancer) = cloud.store.get(Kind::LoadBalancer, load_balancer) else { return Ok(()) };
    let broken =
        tree::children(cloud, load_balancer, Kind::Listener).filter(|it| missing_certificate(cloud, it).is_some());
    for id in Vec::from_iter(broken.map(|listener| listener.id().to_owned())) {
        cloud.store.edit(Kind::Listener, &id)?["provisioning_status"] = "ERROR".into();
    }
    Ok(())
}

fn transport(listener: &Value) -> &str {
    match listener.text("protocol") {
        own @ ("UDP" | "SCTP") => own,
        _ => "TCP",
    }
}

fn certificates(listener: &Value) -> impl Iterator<Item = &str> {
    let further = listener.items("sni_container_refs").iter().filter_map(Value::as_str);
    listener.optional("default_tls_container_ref").into_iter().chain(further)
}

fn missing_certificate<'a>(cloud: &Cloud, listener: &'a Value) -> Option<&'a str> {
    certificates(listener).find(|reference| barbican::resolve(cloud, reference).is_none())
}

/// Checks a new or changed listener, and puts Octavia's defaults where it has null.
fn normalize(cloud: &Cloud, row: &mut Value) -> Result<()> {
    for (name, default) in LIMITS {
        row[name] = row[name].as_i64().unwrap_or(default).into();
    }
    row["sni_container_refs"] = row.items("sni_container_refs").into();
    if row.items("allowed_cidrs").is_empty() {
        row["allowed_cidrs"] = Value::Null;
    }
    let load_balancer = cloud.store.get(Kind::LoadBalancer, load_balancer_of(row))?;
    for cidr in row.items("allowed_cidrs") {
        let cidr = cidr.as_str().and_then(|text| text.parse::<ipnet::IpNet>().ok());
        let cidr = cidr.ok_or_else(|| invalid_field(row, "allowed_cidrs"))?;
        if !vips(load_balancer).any(|vip| vip.is_ipv4() == cidr.addr().is_ipv4()) {
            return Err(invalid(format!("CIDR {cidr} IP version incompatible with all VIPs IP version.")));
        }
    }
    if let Some(pool) = row.optional("default_pool_id") {
        check_pool(cloud, row, pool)?;
    }
    check_http_settings(cloud, row)?;
    providers::check(cloud, Kind::Listener, row)
}

fn check_http_settings(cloud: &Cloud, row: &Value) -> Result<()> {
    let protocol = row.text("protocol");
    if row["insert_headers"] != json!({}) && !["HTTP", TERMINATED_HTTPS].contains(&protocol) {
        return Err(Refusal::untyped(
            400,
            format!("insert-headers is not a valid option for a {protocol} protocol listener."),
        ));
    }
    match (protocol == TERMINATED_HTTPS, certificates(row).next().is_some(), missing_certificate(cloud, row)) {
        (true, false, _) => Err(invalid(format!(
            "An SNI or default certificate container reference must be provided for {protocol} protocol listeners."
        ))),
        (false, true, _) => {
            Err(invalid(format!("Certificate container references are not allowed on {protocol} protocol listeners.")))
        }
        (_, _, Some(missing)) => Err(Refusal::untyped(400, format!("Could not retrieve certificate: ['{missing}']"))),
        _ => Ok(()),
    }
}
