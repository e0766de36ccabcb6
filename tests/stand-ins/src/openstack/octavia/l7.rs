//! L7 policies and their rules. A listener lists its policies in the order of their positions.

use serde_json::{Value, json};

use super::{check_choice, invalid_field, listeners, new_part, providers, tree};
use crate::openstack::call::{Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed};
use crate::openstack::kind::Kind;

const MOST_RULES: usize = 50;
/// Each action that redirects, with the field that says where to.
const TARGETS: [(&str, &str); 3] = [
    ("REDIRECT_TO_POOL", "redirect_pool_id"),
    ("REDIRECT_PREFIX", "redirect_prefix"),
    ("REDIRECT_TO_URL", "redirect_url"),
];

pub fn add_policy(cloud: &mut Cloud, listener: &str, given: &Value) -> Result<String> {
    let defaults = json!({
        "name": "", "description": "", "listener_id": null, "position": null, "action": null,
        "redirect_pool_id": null, "redirect_prefix": null, "redirect_url": null, "redirect_http_code": null,
    });
    let mut row = new_part(cloud, Kind::L7Policy, (Kind::Listener, listener), defaults, given)?;
    row["rules"] = json!([]);
    normalize_policy(cloud, &mut row)?;
    let id = tree::attach(cloud, Kind::L7Policy, row)?;
    place(cloud, listener, &id, given)?;
    Ok(id)
}

pub fn updated_policy(cloud: &mut Cloud, old: &Value, changes: &Value) -> Result<Value> {
    let others = ["name", "description", "admin_state_up", "tags", "position", "action", "redirect_http_code"];
    let mut row = changed(old, changes, &[&others[..], &TARGETS.map(|(_, field)| field)].concat())?;
    // A new target brings its action with it.
    if let Some((action, _)) = TARGETS.iter().find(|(_, field)| changes.optional(field).is_some()) {
        row["action"] = (*action).into();
    }
    normalize_policy(cloud, &mut row)?;
    if changes.has("position") {
        place(cloud, old.text("listener_id"), old.id(), changes)?;
        row["position"] = cloud.store.get(Kind::L7Policy, old.id())?["position"].clone();
    }
    Ok(row)
}

pub fn check_pool_is_unused(cloud: &Cloud, pool: &str) -> Result<()> {
    match cloud.store.with(Kind::L7Policy, "redirect_pool_id", pool).next() {
        Some(policy) => Err(Refusal::untyped(409, format!("Pool {pool} is in use by L7 policy {}", policy.id()))),
        None => Ok(()),
    }
}

/// Positions count from 1 and have no gaps.
pub fn renumber(cloud: &mut Cloud, listener: &str) -> Result<()> {
    let numbered = tree::children(cloud, cloud.store.get(Kind::Listener, listener)?, Kind::L7Policy).zip(1u64..);
    let moved = numbered.filter(|(policy, position)| policy["position"] != *position);
    for (id, position) in Vec::from_iter(moved.map(|(policy, position)| (policy.id().to_owned(), position))) {
        cloud.store.edit(Kind::L7Policy, &id)?["position"] = position.into();
    }
    Ok(())
}

/// Moves a policy to the position that the call has `given`. With none, or one beyond the end, it comes last.
fn place(cloud: &mut Cloud, listener: &str, id: &str, given: &Value) -> Result<()> {
    let position = given["position"].as_u64().map_or(usize::MAX, |position| position as usize);
    let index = position.checked_sub(1).ok_or_else(|| invalid_field(given, "position"))?;
    let policies = cloud.store.edit(Kind::Listener, listener)?.items_mut("l7policies");
    policies.retain(|policy| policy.id() != id);
    policies.insert(index.min(policies.len()), json!({"id": id}));
    renumber(cloud, listener)
}

/// Checks a new or changed policy, and clears the targets that its action does not use.
fn normalize_policy(cloud: &Cloud, row: &mut Value) -> Result<()> {
    check_choice(row, "action", &[&TARGETS.map(|(action, _)| action)[..], &["REJECT"]].concat())?;
    for (action, field) in TARGETS {
        if row["action"] != action {
            row[field] = Value::Null;
        } else if row.optional(field).is_none() {
            return Err(Refusal::untyped(400, format!("Invalid L7 Policy arguments: {field} must not be None")));
        }
    }
    row["redirect_http_code"] = match row.optional("redirect_prefix").or(row.optional("redirect_url")) {
        Some(url) if !url.starts_with("http://") && !url.starts_with("https://") => {
            return Err(Refusal::untyped(400, format!("Not a valid URL: {url}")));
        }
        Some(_) => row["redirect_http_code"].as_u64().unwrap_or(302).into(),
        None => Value::Null,
    };
    if let Some(pool) = row.optional("redirect_pool_id") {
        listeners::check_pool(cloud, cloud.store.get(Kind::Listener, row.text("listener_id"))?, pool)?;
    }
    providers::check(cloud, Kind::L7Policy, row)
}

pub fn add_rule(cloud: &mut Cloud, policy: &str, given: &Value) -> Result<String> {
    let defaults = json!({"type": null, "compare_type": null, "key": null, "value": null, "invert": false});
    let row = new_part(cloud, Kind::L7Rule, (Kind::L7Policy, policy), defaults, given)?;
    check_rule(&row)?;
    if cloud.store.get(Kind::L7Policy, policy)?.items("rules").len() >= MOST_RULES {
        return Err(Refusal::untyped(409, format!("Too many rules on L7 policy {policy}")));
    }
    tree::attach(cloud, Kind::L7Rule, row)
}

pub fn updated_rule(old: &Value, changes: &Value) -> Result<Value> {
    let row = changed(old, changes, &["admin_state_up", "tags", "type", "compare_type", "key", "value", "invert"])?;
    check_rule(&row).map(|()| row)
}

fn check_rule(row: &Value) -> Result<()> {
    check_choice(row, "type", &["HOST_NAME", "PATH", "HEADER", "COOKIE", "FILE_TYPE"])?;
    check_choice(row, "compare_type", &["EQUAL_TO", "STARTS_WITH", "ENDS_WITH", "CONTAINS", "REGEX"])?;
    let value = row.text("value");
    if value.is_empty() || (row["compare_type"] != "REGEX" && !value.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(Refusal::untyped(400, "Error parsing L7Rule: Invalid characters in comparison value"));
    }
    Ok(())
}
