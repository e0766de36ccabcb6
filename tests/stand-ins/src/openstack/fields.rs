//! Reads and fills the JSON objects that stand for resources.
//!
//! A field whose name begins with `_` is kept for the stand-in's own use, and no reply shows it.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::call::{Refusal, Result};

pub trait Fields {
    /// The empty string if the field is null or missing.
    fn text(&self, name: &str) -> &str;
    /// `None` if the field is null, missing or empty.
    fn optional(&self, name: &str) -> Option<&str>;
    fn items(&self, name: &str) -> &[Value];
    fn items_mut(&mut self, name: &str) -> &mut Vec<Value>;
    fn is(&self, name: &str) -> bool;
    fn has(&self, name: &str) -> bool;
    fn id(&self) -> &str;
    fn address(&self, name: &str) -> Option<IpAddr>;
    fn prefix(&self, name: &str) -> Option<IpNet>;
    /// Sets each field that `more` has.
    fn merge(&mut self, more: Value);
}

impl Fields for Value {
    fn text(&self, name: &str) -> &str {
        self[name].as_str().unwrap_or_default()
    }

    fn optional(&self, name: &str) -> Option<&str> {
        self[name].as_str().filter(|text| !text.is_empty())
    }

    fn items(&self, name: &str) -> &[Value] {
        self[name].as_array().map_or(&[], Vec::as_slice)
    }

    fn items_mut(&mut self, name: &str) -> &mut Vec<Value> {
        self[name].as_array_mut().unwrap_or_else(|| panic!("{name} is not a list"))
    }

    fn is(&self, name: &str) -> bool {
        self[name] == true
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn id(&self) -> &str {
        self.text("id")
    }

    fn address(&self, name: &str) -> Option<IpAddr> {
        self.text(name).parse().ok()
    }

    fn prefix(&self, name: &str) -> Option<IpNet> {
        self.text(name).parse().ok().or_else(|| self.address(name).map(IpNet::from))
    }

    fn merge(&mut self, more: Value) {
        if let (Value::Object(own), Value::Object(more)) = (self, more) {
            own.extend(more);
        }
    }
}

/// The `defaults` with the `given` values in their place. Only fields that have a default may be given.
pub fn fill(mut defaults: Value, given: &Value) -> Result<Value> {
    for (name, value) in given.as_object().into_iter().flatten() {
        *defaults.get_mut(name).ok_or_else(|| unknown(name))? = value.clone();
    }
    Ok(defaults)
}

/// A copy of `row` with the `changes`, which may name only `writable` fields.
pub fn changed(row: &Value, changes: &Value, writable: &[&str]) -> Result<Value> {
    let mut row = row.clone();
    for (name, value) in changes.as_object().into_iter().flatten() {
        if !writable.contains(&name.as_str()) {
            return Err(unknown(name));
        }
        row[name] = value.clone();
    }
    Ok(row)
}

/// Removes a field that belongs to the request and not to the resource.
pub fn take(row: &mut Value, name: &str) -> Value {
    row.as_object_mut().and_then(|fields| fields.remove(name)).unwrap_or_default()
}

/// A copy of `row` as a reply shows it.
pub fn public(row: &Value) -> Value {
    let fields = row.as_object().into_iter().flatten().filter(|(name, _)| !name.starts_with('_'));
    Value::Object(fields.map(|(name, value)| (name.clone(), value.clone())).collect())
}

/// The first field whose text is longer than the 255 characters that OpenStack's databases hold.
pub fn too_long(given: &Value) -> Option<(&String, &str)> {
    let mut texts = given.as_object()?.iter().filter_map(|(name, value)| Some((name, value.as_str()?)));
    texts.find(|(_, text)| text.chars().count() > 255)
}

fn unknown(name: &str) -> Refusal {
    Refusal::not_imitated(format!("the field {name} in this call"))
}
