//! Short ways to read and edit JSON. Like the real server, they take a missing field for an empty one.

use serde_json::Value;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// The items of the list in the field `name`.
pub fn items_mut<'a>(parent: &'a mut Value, name: &str) -> &'a mut [Value] {
    parent.get_mut(name).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

pub fn remove(parent: &mut Value, name: &str) -> Option<Value> {
    parent.as_object_mut()?.remove(name)
}

/// Null removes the field.
pub fn set(parent: &mut Value, name: &str, value: Value) {
    if value.is_null() {
        remove(parent, name);
    } else {
        parent[name] = value;
    }
}

pub fn set_default(parent: &mut Value, name: &str, value: impl Into<Value>) {
    if parent.get(name).is_none() {
        set(parent, name, value.into());
    }
}

/// Drops the nulls, empty lists and empty maps that do not survive the real server's Go types.
pub fn omit_empty(value: &mut Value) {
    const MAPS: [&str; 5] = ["labels", "annotations", "matchLabels", "selector", "data"];
    match value {
        Value::Array(list) => list.iter_mut().for_each(omit_empty),
        Value::Object(fields) => fields.retain(|name, field| {
            omit_empty(field);
            match field {
                Value::Null => false,
                Value::Array(list) => !list.is_empty(),
                Value::Object(map) => !map.is_empty() || !MAPS.contains(&name.as_str()),
                _ => true,
            }
        }),
        _ => {}
    }
}
