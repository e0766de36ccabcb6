//! Neutron: which module serves which call, and what all its resources have in common.

mod addresses;
pub mod binding;
pub mod extensions;
mod floating_ips;
mod networks;
mod policy;
pub mod ports;
mod qos;
pub mod quotas;
mod routers;
mod security_groups;
mod subnet_pools;
mod subnets;
mod trunks;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::call::{Call, Caller, Refusal, Reply, Result};
use super::cloud::Cloud;
use super::fields::{Fields, changed, fill, public, take, too_long};
use super::kind::{Kind, Service};
use super::listing;

#[derive(Default)]
pub struct State {
    /// The limits that differ from the defaults, by project.
    quotas: BTreeMap<String, BTreeMap<String, i64>>,
    /// Pairs of a port and a host that has plugged it.
    plugged: BTreeSet<(String, String)>,
    /// The address that each subnet gave out last.
    last_addresses: BTreeMap<String, u128>,
    removed_extensions: BTreeSet<&'static str>,
}

pub fn serve(cloud: &mut Cloud, caller: &Caller, call: &Call<'_>) -> Result<Reply> {
    extensions::check_path(cloud, call.path)?;
    let (kind, rest) = match (call.method, call.path) {
        ("GET", ["extensions"]) => return Ok(extensions::list(cloud)),
        (_, ["quotas", project, rest @ ..]) => return quotas::serve(cloud, caller, call, project, rest),
        ("GET", ["network-ip-availabilities", rest @ ..]) => return addresses::availability(cloud, caller, call, rest),
        (_, ["qos", "policies", rest @ ..]) => (Kind::QosPolicy, rest),
        // The tags of a QoS policy are not under `qos`.
        ("PUT", ["policies", _, "tags"]) => (Kind::QosPolicy, &call.path[1..]),
        (_, [collection, rest @ ..]) => {
            let is_served = |kind: &Kind| {
                kind.service() == Service::Neutron
                    && ![Kind::IpAllocation, Kind::QosPolicy, Kind::QosRule].contains(kind)
            };
            (Kind::of(collection).filter(is_served).ok_or_else(|| Refusal::not_imitated("this collection"))?, rest)
        }
        _ => return Err(Refusal::not_imitated("this call")),
    };
    if kind == Kind::SecurityGroup && (call.method, rest) == ("GET", &[][..]) {
        security_groups::ensure_default(cloud, &caller.project)?;
    }
    let adjust = |shown: &mut Value| adjust(cloud, caller, kind, shown);
    match (call.method, rest) {
        ("GET", []) => listing::list(cloud, call, kind, |row| policy::can_see(cloud, caller, kind, row), adjust),
        ("GET", [id]) => listing::show(call, kind, policy::visible(cloud, caller, kind, id)?, adjust),
        ("POST", []) => create_all(cloud, caller, call, kind),
        ("PUT" | "POST" | "DELETE", [id, rest @ ..]) => write(cloud, caller, call, kind, id, rest),
        _ => Err(Refusal::not_imitated("this call")),
    }
}

/// A call that changes one resource.
fn write(cloud: &mut Cloud, caller: &Caller, call: &Call<'_>, kind: Kind, id: &str, rest: &[&str]) -> Result<Reply> {
    let current = &policy::writable(cloud, caller, kind, id)?["revision_number"];
    if let Some(wanted) = call.revision.filter(|wanted| current != wanted) {
        let message = format!("Constrained to {wanted}, but current revision is {current}");
        return Err(Refusal::new(412, "RevisionNumberConstraintFailed", message));
    }
    match (call.method, kind, rest) {
        ("PUT", _, []) => {
            let changes = call.fields(kind.singular())?;
            check_request(cloud, caller, kind, "update", changes)?;
            update(cloud, caller, kind, id, changes)?;
            let reply = Reply::under(200, kind.singular(), render(cloud, caller, kind, id)?);
            if kind == Kind::Port {
                // The real status follows the reply too, since an agent reports it.
                binding::refresh_status(cloud, id);
            }
            Ok(reply)
        }
        ("DELETE", _, []) => delete(cloud, caller, kind, id).map(|()| Reply::no_content()),
        ("PUT", _, ["tags"]) if cloud.store.get(kind, id)?.has("tags") => {
            let tags = sorted_texts(call.body.items("tags"));
            amend(cloud, kind, id, json!({"tags": tags}))?;
            Ok(Reply::under(200, "tags", tags.into()))
        }
        ("PUT", Kind::Router, ["add_router_interface"]) => routers::add_interface(cloud, id, &call.body),
        ("PUT", Kind::Router, ["remove_router_interface"]) => routers::remove_interface(cloud, id, &call.body),
        ("PUT", Kind::Trunk, [action @ ("add_subports" | "remove_subports")]) => {
            let change = if *action == "add_subports" { trunks::add_subports } else { trunks::remove_subports };
            change(cloud, id, call.body.items("sub_ports"))?;
            Ok(Reply::new(200, render(cloud, caller, kind, id)?))
        }
        ("POST", Kind::QosPolicy, ["bandwidth_limit_rules"]) => qos::add_rule(cloud, id, call),
        ("DELETE", Kind::QosPolicy, ["bandwidth_limit_rules", rule]) => qos::remove_rule(cloud, id, rule),
        _ => Err(Refusal::not_imitated("this call")),
    }
}

/// A create call for one resource or, in bulk, for several.
fn create_all(cloud: &mut Cloud, caller: &Caller, call: &Call<'_>, kind: Kind) -> Result<Reply> {
    let bulk = call.body[kind.plural()].as_array();
    let requests = match bulk {
        Some(requests) if requests.is_empty() => return Err(Refusal::new(400, "HTTPBadRequest", "Resources required")),
        Some(requests) => requests.as_slice(),
        None => std::slice::from_ref(call.fields(kind.singular())?),
    };
    let mut by_project = BTreeMap::new();
    for given in requests {
        check_request(cloud, caller, kind, "create", given)?;
        *by_project.entry(given.optional("project_id").unwrap_or(&caller.project)).or_default() += 1;
    }
    for (project, count) in by_project {
        quotas::check(cloud, project, kind, count)?;
    }
    if kind == Kind::SecurityGroupRule {
        security_groups::check_bulk(requests)?;
    }
    let mut made = Vec::new();
    for given in requests {
        let id = create(cloud, caller, kind, given).inspect_err(|refusal| {
            if bulk.is_some() && kind == Kind::Port {
                addresses::abandon_bulk(cloud, refusal);
            }
        })?;
        made.push(render(cloud, caller, kind, &id)?);
    }
    Ok(match bulk {
        Some(_) => Reply::under(201, &kind.plural(), made.into()),
        None => Reply::under(201, kind.singular(), made.remove(0)),
    })
}

fn check_request(cloud: &Cloud, caller: &Caller, kind: Kind, action: &str, given: &Value) -> Result<()> {
    if let Some((name, text)) = too_long(given) {
        return Err(invalid_field(name, format!("'{text}' exceeds maximum length of 255")));
    }
    extensions::check_fields(cloud, given)?;
    policy::check_request(caller, kind, action, given)
}

fn create(cloud: &mut Cloud, caller: &Caller, kind: Kind, given: &Value) -> Result<String> {
    match kind {
        Kind::Network => networks::create(cloud, caller, given),
        Kind::Subnet => subnets::create(cloud, caller, given),
        Kind::SubnetPool => subnet_pools::create(cloud, caller, given),
        Kind::AddressScope => subnet_pools::create_address_scope(cloud, caller, given),
        Kind::Port => ports::create(cloud, caller, given),
        Kind::Router => routers::create(cloud, caller, given),
        Kind::SecurityGroup => security_groups::create(cloud, caller, given),
        Kind::SecurityGroupRule => security_groups::create_rule(cloud, caller, given),
        Kind::FloatingIp => floating_ips::create(cloud, caller, given),
        Kind::Trunk => trunks::create(cloud, caller, given),
        Kind::QosPolicy => qos::create(cloud, caller, given),
        _ => Err(Refusal::not_imitated("this call")),
    }
}

fn update(cloud: &mut Cloud, caller: &Caller, kind: Kind, id: &str, changes: &Value) -> Result<()> {
    let old = cloud.store.get(kind, id)?.clone();
    let new = match kind {
        Kind::Network => networks::updated(cloud, caller, &old, changes),
        Kind::Subnet => subnets::updated(&old, changes),
        Kind::SubnetPool => subnet_pools::updated(&old, changes),
        Kind::Port => ports::updated(cloud, caller, &old, changes),
        Kind::Router => routers::updated(cloud, &old, changes),
        Kind::FloatingIp => floating_ips::updated(cloud, caller, &old, changes),
        Kind::AddressScope => changed(&old, changes, &["name"]),
        Kind::SecurityGroup | Kind::Trunk | Kind::QosPolicy => changed(&old, changes, &["name", "description"]),
        _ => Err(Refusal::not_imitated("this call")),
    }?;
    if new != old {
        cloud.store.put(kind, new);
        revise(cloud, kind, id)?;
    }
    Ok(())
}

fn delete(cloud: &mut Cloud, caller: &Caller, kind: Kind, id: &str) -> Result<()> {
    match kind {
        Kind::Network => networks::delete(cloud, id),
        Kind::Subnet => subnets::delete(cloud, id),
        Kind::SubnetPool => subnet_pools::delete(cloud, id),
        Kind::AddressScope => subnet_pools::delete_address_scope(cloud, id),
        Kind::Port => policy::check_port_deletion(cloud, caller, id).and_then(|()| ports::delete(cloud, id)),
        Kind::Router => routers::delete(cloud, id),
        Kind::SecurityGroup => security_groups::delete(cloud, caller, id),
        Kind::SecurityGroupRule => security_groups::delete_rule(cloud, id),
        Kind::FloatingIp => floating_ips::delete(cloud, id),
        Kind::Trunk => trunks::delete(cloud, id),
        Kind::QosPolicy => qos::delete(cloud, id),
        Kind::Agent => cloud.store.remove(kind, id).map(drop),
        _ => Err(Refusal::not_imitated("this call")),
    }
}

fn render(cloud: &Cloud, caller: &Caller, kind: Kind, id: &str) -> Result<Value> {
    let mut shown = public(cloud.store.get(kind, id)?);
    adjust(cloud, caller, kind, &mut shown);
    Ok(shown)
}

fn adjust(cloud: &Cloud, caller: &Caller, kind: Kind, shown: &mut Value) {
    match kind {
        Kind::Port if shown["trunk_details"].is_null() => drop(take(shown, "trunk_details")),
        Kind::SecurityGroup => security_groups::embed_rules(cloud, shown),
        _ => {}
    }
    extensions::hide_fields(cloud, shown);
    policy::hide_fields(caller, kind, shown);
}

/// A resource that is not stored yet, with the `given` fields in the place of its `defaults`.
fn new_row(cloud: &mut Cloud, caller: &Caller, mut defaults: Value, given: &Value) -> Result<Value> {
    defaults.merge(json!({"description": "", "project_id": caller.project}));
    let mut row = fill(defaults, given)?;
    let now = timestamp(cloud);
    row.merge(json!({
        "id": cloud.store.new_id(), "tenant_id": row["project_id"], "tags": [],
        "revision_number": 1, "created_at": now, "updated_at": now,
    }));
    Ok(row)
}

/// Gives a resource its next revision number, and returns it for the change that is the reason.
fn revise<'a>(cloud: &'a mut Cloud, kind: Kind, id: &str) -> Result<&'a mut Value> {
    let now = timestamp(cloud);
    let row = cloud.store.edit(kind, id)?;
    if let Some(revision) = row["revision_number"].as_u64() {
        row.merge(json!({"revision_number": revision + 1, "updated_at": now}));
    }
    Ok(row)
}

/// Sets these fields, in a new revision if any of them changes.
fn amend(cloud: &mut Cloud, kind: Kind, id: &str, fields: Value) -> Result<()> {
    let row = cloud.store.get(kind, id)?;
    if fields.as_object().into_iter().flatten().any(|(name, value)| row[name] != *value) {
        revise(cloud, kind, id)?.merge(fields);
    }
    Ok(())
}

fn timestamp(cloud: &Cloud) -> String {
    format!("{:.0}", cloud.now())
}

fn sorted_texts(items: &[Value]) -> Vec<&str> {
    BTreeSet::from_iter(items.iter().filter_map(Value::as_str)).into_iter().collect()
}

fn bad_request(resource: &str, why: impl AsRef<str>) -> Refusal {
    Refusal::new(400, "BadRequest", format!("Bad {resource} request: {}.", why.as_ref()))
}

fn invalid_input(why: impl AsRef<str>) -> Refusal {
    Refusal::new(400, "InvalidInput", format!("Invalid input for operation: {}.", why.as_ref()))
}

fn invalid_field(name: &str, why: impl AsRef<str>) -> Refusal {
    Refusal::new(400, "HTTPBadRequest", format!("Invalid input for {name}. Reason: {}.", why.as_ref()))
}
