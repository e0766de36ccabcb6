//! Holds a custom resource to the OpenAPI schema of its definition.

use jiff::Timestamp;
use serde_json::Value;

use super::json::{items, members, text};

/// Every object has these, whatever its schema says.
pub const COMMON_FIELDS: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// The keywords that this file follows, or that do not change how an object is treated.
const KEYWORDS: [&str; 19] = [
    "additionalProperties",
    "default",
    "description",
    "enum",
    "format",
    "items",
    "maxItems",
    "maxLength",
    "maximum",
    "minItems",
    "minLength",
    "minimum",
    "nullable",
    "properties",
    "required",
    "type",
    "x-kubernetes-int-or-string",
    "x-kubernetes-map-type",
    "x-kubernetes-preserve-unknown-fields",
];

pub fn of_field<'a>(schema: &'a Value, name: &str) -> Option<&'a Value> {
    schema["properties"].get(name).or_else(|| schema.get("additionalProperties"))
}

fn keeps_unknown_fields(schema: &Value) -> bool {
    schema["x-kubernetes-preserve-unknown-fields"] == true
}

/// Finds a keyword that would be ignored here. A definition with one is refused, so that no test relies on it in vain.
pub fn unknown_keyword(schema: &Value) -> Option<&str> {
    let own = members(schema).map(|(keyword, _)| keyword.as_str()).find(|keyword| !KEYWORDS.contains(keyword));
    own.or_else(|| {
        let inner = ["items", "additionalProperties"].into_iter().filter_map(|keyword| schema.get(keyword));
        members(&schema["properties"]).map(|(_, field)| field).chain(inner).find_map(unknown_keyword)
    })
}

/// Drops the fields that the schema lacks and the nulls that it does not allow, and then fills in the defaults.
///
/// A server-side apply keeps its nulls, which validation then refuses.
pub fn prune_and_default(schema: &Value, object: &mut Value, keeps_nulls: bool) {
    prune(schema, object, &COMMON_FIELDS, keeps_nulls);
}

fn prune(schema: &Value, value: &mut Value, exempt: &[&str], keeps_nulls: bool) {
    match value {
        Value::Array(list) => {
            if let Some(schema) = schema.get("items") {
                list.iter_mut().for_each(|item| prune(schema, item, &[], keeps_nulls));
            }
        }
        Value::Object(fields) => {
            fields.retain(|name, field| match of_field(schema, name) {
                _ if exempt.contains(&name.as_str()) => true,
                None => keeps_unknown_fields(schema),
                Some(schema) => {
                    prune(schema, field, &[], keeps_nulls);
                    !field.is_null() || keeps_nulls || schema["nullable"] == true
                }
            });
            for (name, schema) in members(&schema["properties"]) {
                if let Some(default) = schema.get("default").filter(|_| !fields.contains_key(name)) {
                    prune(schema, fields.entry(name).or_insert(default.clone()), &[], keeps_nulls);
                }
            }
        }
        _ => {}
    }
}

/// Returns the path of a field that pruning would drop.
pub fn undeclared_field(schema: &Value, object: &Value) -> Option<String> {
    undeclared(schema, object, &COMMON_FIELDS)
}

fn undeclared(schema: &Value, value: &Value, exempt: &[&str]) -> Option<String> {
    if let Some(schema) = schema.get("items") {
        return items(value).iter().find_map(|item| undeclared(schema, item, &[]));
    }
    members(value).filter(|(name, _)| !exempt.contains(&name.as_str())).find_map(|(name, field)| {
        let rest = match of_field(schema, name) {
            Some(schema) => undeclared(schema, field, &[]),
            None => (!keeps_unknown_fields(schema)).then(String::new),
        };
        rest.map(|rest| format!(".{name}{rest}"))
    })
}

/// Returns the errors. As in the real server, a value that an update leaves as it was is not checked again.
pub fn validate(schema: &Value, object: &Value, old: Option<&Value>) -> Vec<String> {
    let mut errors = Vec::new();
    check(schema, object, old, "", &mut errors);
    errors
}

fn check(schema: &Value, value: &Value, old: Option<&Value>, path: &str, errors: &mut Vec<String>) {
    if old == Some(value) || (value.is_null() && schema["nullable"] == true) {
        return;
    }
    if let Some(flaw) = flaw(schema, value) {
        return errors.push(format!("{path}: {flaw}"));
    }
    let path_of = |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
    let missing = items(&schema["required"]).iter().map(text).filter(|name| value.get(name).is_none());
    errors.extend(missing.map(|name| format!("{}: Required value", path_of(name))));
    for (name, field) in members(value) {
        if let Some(schema) = of_field(schema, name) {
            check(schema, field, old.and_then(|old| old.get(name)), &path_of(name), errors);
        }
    }
    for (index, item) in items(value).iter().enumerate() {
        check(&schema["items"], item, None, &format!("{path}[{index}]"), errors);
    }
}

/// What is wrong with the value itself, apart from its fields or items.
fn flaw(schema: &Value, value: &Value) -> Option<String> {
    let actual = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_i64() => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let allowed: &[&str] = match text(&schema["type"]) {
        "" if schema["x-kubernetes-int-or-string"] == true => &["integer", "string"],
        "" => &[actual],
        "number" => &["integer", "number"],
        other => &[other],
    };
    if !allowed.contains(&actual) {
        return Some(format!("Invalid value: {actual:?}: must be of type {}", allowed.join(",")));
    }
    if let Some(choices) = schema.get("enum").filter(|choices| !items(choices).contains(value)) {
        return Some(format!("Unsupported value: {value}: supported values: {choices}"));
    }
    let (size, lower, upper) = match value {
        Value::Number(number) => (number.as_f64()?, "minimum", "maximum"),
        Value::String(string) if schema["format"] == "date-time" && string.parse::<Timestamp>().is_err() => {
            return Some(format!("Invalid value: {value}: must be of type date-time"));
        }
        Value::String(string) => (string.chars().count() as f64, "minLength", "maxLength"),
        Value::Array(list) => (list.len() as f64, "minItems", "maxItems"),
        _ => return None,
    };
    let is_below = schema[lower].as_f64().is_some_and(|bound| size < bound);
    let is_above = schema[upper].as_f64().is_some_and(|bound| size > bound);
    let broken = if is_below { lower } else { upper };
    (is_below || is_above).then(|| format!("Invalid value: {value}: the {broken} is {}", schema[broken]))
}
