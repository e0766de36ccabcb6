//! Filters, pages and the parameter `fields`, which Neutron and Octavia treat alike.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::call::{Call, Refusal, Reply, Result};
use super::cloud::Cloud;
use super::fields::{Fields, public};
use super::kind::{Kind, Service};

/// One page of the rows that pass `is_listed` and the call's filters, in the order of their ids. `adjust` makes
/// the last changes to each copy, which may have only some of the fields.
pub fn list(
    cloud: &Cloud,
    call: &Call<'_>,
    kind: Kind,
    is_listed: impl Fn(&Value) -> bool,
    adjust: impl Fn(&mut Value),
) -> Result<Reply> {
    let mut filters = BTreeMap::<&str, Vec<&str>>::new();
    for (name, value) in call.query.iter().filter(|(name, _)| !["fields", "limit", "marker"].contains(&name.as_str())) {
        filters.entry(name).or_default().push(value);
    }
    let limit = call.parameter("limit").and_then(|limit| limit.parse().ok()).filter(|limit| *limit > 0);
    let marker = call.parameter("marker").unwrap_or_default();
    if !marker.is_empty() {
        cloud.store.get(kind, marker).map_err(|refusal| match kind.service() {
            Service::Octavia => Refusal::untyped(400, format!("Supplied pagination marker '{marker}' is not valid.")),
            _ => refusal,
        })?;
    }
    let table = cloud.store.table(kind);
    let candidates: Vec<_> = match filters.remove("id") {
        Some(ids) => {
            BTreeMap::from_iter(ids.into_iter().filter_map(|id| table.get_key_value(id))).into_iter().collect()
        }
        None => table.iter().collect(),
    };
    let mut page = Vec::new();
    let mut next = None;
    for (id, row) in candidates.into_iter().filter(|(id, _)| id.as_str() > marker) {
        if passes(row, &filters)? && is_listed(row) {
            page.push(select(call, row, &adjust)?);
        }
        // The services do not look ahead, so a last page that is full has a link too.
        if Some(page.len()) == limit {
            next = Some(link(cloud, call, id));
            break;
        }
    }
    let mut reply = Reply::under(200, &kind.plural(), page.into());
    if let Some(next) = next {
        reply.body[format!("{}_links", kind.plural())] = json!([{"rel": "next", "href": next}]);
    }
    Ok(reply)
}

/// An `adjust` for resources that are shown as they are stored.
pub fn as_stored(_: &mut Value) {}

/// The reply to a GET of one resource.
pub fn show(call: &Call<'_>, kind: Kind, row: &Value, adjust: impl Fn(&mut Value)) -> Result<Reply> {
    call.allow_parameters(&["fields"])?;
    Ok(Reply::under(200, kind.singular(), select(call, row, &adjust)?))
}

/// Copies only the fields that the call asks for, if it asks for any.
fn select(call: &Call<'_>, row: &Value, adjust: &impl Fn(&mut Value)) -> Result<Value> {
    let mut selected = serde_json::Map::new();
    for (_, name) in call.query.iter().filter(|(key, _)| key == "fields") {
        let value = row.get(name).ok_or_else(|| Refusal::not_imitated(format!("the field {name}")))?;
        selected.insert(name.clone(), value.clone());
    }
    let mut shown = if selected.is_empty() { public(row) } else { Value::Object(selected) };
    adjust(&mut shown);
    Ok(shown)
}

fn passes(row: &Value, filters: &BTreeMap<&str, Vec<&str>>) -> Result<bool> {
    for (name, wanted) in filters {
        let value = row.get(name).or_else(|| row.get(format!("_{name}")));
        let value = value.ok_or_else(|| Refusal::not_imitated(format!("the filter {name}")))?;
        let passes = match *name {
            "fixed_ips" => has_fixed_ip(row, wanted)?,
            "tags" => wanted.iter().flat_map(|tags| tags.split(',')).all(|tag| equals(value, tag)),
            _ => wanted.iter().any(|wanted| equals(value, wanted)),
        };
        if !passes {
            return Ok(false);
        }
    }
    Ok(true)
}

fn equals(value: &Value, wanted: &str) -> bool {
    match value {
        Value::String(text) => text == wanted,
        Value::Bool(flag) => wanted.eq_ignore_ascii_case(if *flag { "true" } else { "false" }),
        Value::Number(number) => number.as_i64() == wanted.parse().ok(),
        Value::Array(items) => items.iter().any(|item| equals(item, wanted)),
        Value::Null | Value::Object(_) => false,
    }
}

/// A condition is like `ip_address=10.0.0.1`. For each field that is named, some fixed IP must have one of its values.
fn has_fixed_ip(port: &Value, conditions: &[&str]) -> Result<bool> {
    let mut wanted = BTreeMap::<&str, Vec<&str>>::new();
    for condition in conditions {
        match condition.split_once('=') {
            Some((name @ ("ip_address" | "subnet_id"), value)) => wanted.entry(name).or_default().push(value),
            _ => return Err(Refusal::not_imitated(format!("the filter fixed_ips={condition}"))),
        }
    }
    Ok(wanted.iter().all(|(name, values)| port.items("fixed_ips").iter().any(|ip| values.contains(&ip.text(name)))))
}

fn link(cloud: &Cloud, call: &Call<'_>, marker: &str) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(call.query.iter().filter(|(name, _)| name != "marker")).append_pair("marker", marker);
    format!("{}?{}", cloud.url_of(call.service, call.path), query.finish())
}
