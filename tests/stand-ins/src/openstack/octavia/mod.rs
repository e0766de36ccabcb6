//! Octavia: which module serves which call, and what all its resources have in common.
//!
//! Every part of a load balancer names it in the hidden field `_load_balancer_id`.

mod l7;
mod listeners;
mod load_balancers;
mod members;
mod pools;
mod providers;
pub mod provisioning;
mod quotas;
mod tree;
mod vip_ports;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};

use super::call::{Call, Caller, Refusal, Reply, Result};
use super::cloud::Cloud;
use super::fields::{Fields, fill, public, too_long};
use super::kind::{Kind, Service};
use super::listing::{self, as_stored};
use super::options::OctaviaRelease;

pub struct State {
    pub provisioning_time: Duration,
    /// How many of the next writes to each kind are to end in ERROR.
    pub failures: BTreeMap<Kind, usize>,
    jobs: Vec<provisioning::Job>,
    held: BTreeSet<String>,
    /// The limits that have been set, by project.
    quotas: BTreeMap<String, Value>,
}

impl Default for State {
    fn default() -> Self {
        Self {
            // `updated_at` counts in seconds, so with this time it differs after each write.
            provisioning_time: Duration::from_secs(1),
            failures: BTreeMap::new(),
            jobs: Vec::new(),
            held: BTreeSet::new(),
            quotas: BTreeMap::new(),
        }
    }
}

pub fn versions(cloud: &Cloud) -> Reply {
    let newest = match cloud.options.octavia_release {
        OctaviaRelease::Oldest => 26,
        OctaviaRelease::Default => 28,
        OctaviaRelease::Newest => 30,
    };
    let status = |minor| if minor == newest { "CURRENT" } else { "SUPPORTED" };
    let versions = (0..=newest).map(|minor| json!({"id": format!("v2.{minor}"), "status": status(minor)}));
    Reply::under(200, "versions", versions.collect())
}

pub fn serve(cloud: &mut Cloud, caller: &Caller, call: &Call<'_>) -> Result<Reply> {
    if !caller.acts_as(if call.method == "GET" { "reader" } else { "member" }) {
        return Err(forbidden());
    }
    let (kind, parent, rest) = match (call.method, call.path) {
        ("GET", ["providers"]) => return Ok(providers::list(cloud)),
        (_, ["quotas", project]) => return quotas::serve(cloud, caller, call, project),
        ("GET", ["loadbalancers", id, "status" | "statuses"]) => {
            return Ok(tree::statuses(cloud, accessible(cloud, caller, Kind::LoadBalancer, id)?));
        }
        (_, ["pools", pool, "members", rest @ ..]) => (Kind::Member, Some((Kind::Pool, *pool)), rest),
        (_, ["l7policies", policy, "rules", rest @ ..]) => (Kind::L7Rule, Some((Kind::L7Policy, *policy)), rest),
        (_, [collection, rest @ ..]) => {
            let is_served =
                |kind: &Kind| kind.service() == Service::Octavia && ![Kind::Member, Kind::L7Rule].contains(kind);
            let kind =
                Kind::of(collection).filter(is_served).ok_or_else(|| Refusal::not_imitated("this collection"))?;
            (kind, None, rest)
        }
        _ => return Err(Refusal::not_imitated("this call")),
    };
    if let Some((kind, id)) = parent {
        accessible(cloud, caller, kind, id)?;
    }
    let parent = parent.map_or("", |(_, id)| id);
    let is_in_parent = |row: &Value| parent.is_empty() || row["_parent_id"] == parent;
    match (call.method, rest) {
        ("GET", []) => listing::list(cloud, call, kind, |row| is_in_parent(row) && may_access(caller, row), as_stored),
        ("POST", []) => {
            let id = create(cloud, caller, kind, parent, call.fields(kind.singular())?)?;
            Ok(Reply::under(201, kind.singular(), public(cloud.store.get(kind, &id)?)))
        }
        ("PUT", []) if kind == Kind::Member => members::replace_all(cloud, parent, &call.body),
        (_, [id]) if !is_in_parent(accessible(cloud, caller, kind, id)?) => Err(Refusal::not_found(kind, id)),
        ("GET", [id]) => listing::show(call, kind, cloud.store.get(kind, id)?, as_stored),
        ("PUT", [id]) => {
            update(cloud, kind, id, call.fields(kind.singular())?)?;
            Ok(Reply::under(200, kind.singular(), public(cloud.store.get(kind, id)?)))
        }
        ("DELETE", [id]) => {
            let cascade = call.parameter("cascade").is_some_and(|value| value.eq_ignore_ascii_case("true"));
            delete(cloud, kind, id, cascade).map(|()| Reply::no_content())
        }
        _ => Err(Refusal::not_imitated("this call")),
    }
}

fn create(cloud: &mut Cloud, caller: &Caller, kind: Kind, parent: &str, given: &Value) -> Result<String> {
    let (owner_kind, owner) = match kind {
        Kind::LoadBalancer => return load_balancers::create(cloud, caller, given),
        Kind::Pool if !given.has("loadbalancer_id") => (Kind::Listener, given.text("listener_id")),
        Kind::Listener | Kind::Pool => (Kind::LoadBalancer, given.text("loadbalancer_id")),
        Kind::HealthMonitor => (Kind::Pool, given.text("pool_id")),
        Kind::L7Policy => (Kind::Listener, given.text("listener_id")),
        Kind::Member => (Kind::Pool, parent),
        _ => (Kind::L7Policy, parent),
    };
    let load_balancer = load_balancer_of(accessible(cloud, caller, owner_kind, owner)?).to_owned();
    let mut job = provisioning::lock(cloud, &load_balancer)?;
    if owner_kind == Kind::Pool {
        job.lock_pool(cloud, owner)?;
    }
    let id = match kind {
        Kind::Listener => listeners::add(cloud, &load_balancer, given),
        Kind::Pool => pools::check_persistence(given).and_then(|()| pools::add(cloud, &load_balancer, given)),
        Kind::HealthMonitor => pools::add_monitor(cloud, owner, given),
        Kind::Member => members::add(cloud, owner, given),
        Kind::L7Policy => l7::add_policy(cloud, owner, given),
        _ => l7::add_rule(cloud, owner, given),
    }?;
    job.mark(cloud, kind, &id, "PENDING_CREATE")?;
    job.start(cloud, kind);
    Ok(id)
}

fn update(cloud: &mut Cloud, kind: Kind, id: &str, changes: &Value) -> Result<()> {
    check_lengths(changes)?;
    let old = cloud.store.get(kind, id)?.clone();
    let mut job = lock_for(cloud, kind, &old)?;
    let new = match kind {
        Kind::LoadBalancer => load_balancers::updated(&old, changes),
        Kind::Listener => listeners::updated(cloud, &old, changes),
        Kind::Pool => pools::updated(cloud, &old, changes, &mut job),
        Kind::HealthMonitor => pools::updated_monitor(&old, changes),
        Kind::Member => members::updated(&old, changes),
        Kind::L7Policy => l7::updated_policy(cloud, &old, changes),
        _ => l7::updated_rule(&old, changes),
    }?;
    cloud.store.put(kind, new);
    job.mark(cloud, kind, id, "PENDING_UPDATE")?;
    job.start(cloud, kind);
    Ok(())
}

fn delete(cloud: &mut Cloud, kind: Kind, id: &str, cascade: bool) -> Result<()> {
    let row = cloud.store.get(kind, id)?.clone();
    if kind == Kind::Pool {
        l7::check_pool_is_unused(cloud, id)?;
    }
    let mut job = match kind {
        Kind::LoadBalancer => load_balancers::lock_for_deletion(cloud, &row, cascade)?,
        _ => lock_for(cloud, kind, &row)?,
    };
    job.mark(cloud, kind, id, "PENDING_DELETE")?;
    job.start(cloud, kind);
    Ok(())
}

fn lock_for(cloud: &mut Cloud, kind: Kind, row: &Value) -> Result<provisioning::Job> {
    if kind == Kind::LoadBalancer && row["provisioning_status"] != "ACTIVE" {
        return Err(load_balancers::invalid_state(row));
    }
    let mut job = provisioning::lock(cloud, load_balancer_of(row))?;
    if [Kind::Member, Kind::HealthMonitor].contains(&kind) {
        job.lock_pool(cloud, row.text("_parent_id"))?;
    }
    Ok(job)
}

fn load_balancer_of(row: &Value) -> &str {
    row.optional("_load_balancer_id").unwrap_or(row.id())
}

fn may_access(caller: &Caller, row: &Value) -> bool {
    caller.is_admin() || row["project_id"] == caller.project
}

fn accessible<'a>(cloud: &'a Cloud, caller: &Caller, kind: Kind, id: &str) -> Result<&'a Value> {
    Some(cloud.store.get(kind, id)?).filter(|row| may_access(caller, row)).ok_or_else(forbidden)
}

/// A resource that is not stored yet, with the `given` fields in the place of its `defaults`.
fn new_row(cloud: &mut Cloud, kind: Kind, project: &str, mut defaults: Value, given: &Value) -> Result<Value> {
    check_lengths(given)?;
    defaults.merge(json!({"admin_state_up": true, "tags": [], "project_id": null}));
    let mut row = fill(defaults, given)?;
    quotas::check(cloud, project, kind)?;
    row.merge(json!({
        "id": cloud.store.new_id(), "project_id": project, "provisioning_status": "PENDING_CREATE",
        "operating_status": "OFFLINE", "created_at": timestamp(cloud.now()), "updated_at": null,
    }));
    Ok(row)
}

/// Like [`new_row`], for a part that hangs from another resource.
fn new_part(cloud: &mut Cloud, kind: Kind, parent: (Kind, &str), defaults: Value, given: &Value) -> Result<Value> {
    let owner = cloud.store.get(parent.0, parent.1)?;
    let links = json!({"_load_balancer_id": load_balancer_of(owner), "_parent_id": parent.1});
    let project = owner.text("project_id").to_owned();
    let mut row = new_row(cloud, kind, &project, defaults, given)?;
    row.merge(links);
    Ok(row)
}

fn timestamp(time: jiff::Timestamp) -> String {
    format!("{time:.0}").trim_end_matches('Z').into()
}

fn check_lengths(given: &Value) -> Result<()> {
    too_long(given).map_or(Ok(()), |(name, _)| Err(invalid_field(given, name)))
}

fn check_choice(row: &Value, name: &str, choices: &[&str]) -> Result<()> {
    if choices.contains(&row.text(name)) { Ok(()) } else { Err(invalid_field(row, name)) }
}

fn check_port_number(row: &Value) -> Result<()> {
    match row["protocol_port"].as_u64() {
        Some(1..=65535) => Ok(()),
        _ => Err(invalid_field(row, "protocol_port")),
    }
}

fn invalid_field(row: &Value, name: &str) -> Refusal {
    Refusal::untyped(400, format!("Invalid input for field/attribute {name}. Value: {}.", row[name]))
}

fn invalid(detail: impl AsRef<str>) -> Refusal {
    Refusal::untyped(400, format!("Validation failure: {}", detail.as_ref()))
}

fn forbidden() -> Refusal {
    Refusal::untyped(403, "Policy does not allow this request to be performed.")
}
