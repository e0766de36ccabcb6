//! The rules for every object's metadata, and those for built-in kinds that the controller could break.

use serde_json::Value;

use super::catalog::{DEFINITIONS, NAMESPACES, Resource, storage_version};
use super::json::{items, members, text};
use super::schema;
use super::store::Object;

const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

/// Returns the errors.
pub fn of_metadata(resource: &Resource, metadata: &Value, old: Option<&Object>) -> Vec<String> {
    let mut errors = Vec::new();
    let mut refuse = |field: &str, cause: String| errors.push(format!("metadata.{field}: {cause}"));
    let name = text(&metadata["name"]);
    let is_valid_name = match resource.name.as_str() {
        NAMESPACES | "services" => name.len() <= 63 && is_dns_label(name),
        _ if resource.group == "rbac.authorization.k8s.io" => !name.is_empty() && !name.contains(['/', '%']),
        _ => is_dns_name(name),
    };
    if !is_valid_name {
        refuse("name", format!("Invalid value: {name:?}: must be a lowercase RFC 1123 name"));
    }
    for (key, value) in members(&metadata["labels"]) {
        if !is_qualified_name(key) || !value.as_str().is_some_and(|value| value.is_empty() || is_label_value(value)) {
            refuse("labels", format!("Invalid value: {key}={value}: not a valid label"));
        }
    }
    let mut annotation_bytes = 0;
    for (key, value) in members(&metadata["annotations"]) {
        annotation_bytes += key.len() + text(value).len();
        if !is_qualified_name(&key.to_ascii_lowercase()) || !value.is_string() {
            refuse("annotations", format!("Invalid value: {key}={value}: not a valid annotation"));
        }
    }
    if annotation_bytes > MAX_ANNOTATION_BYTES {
        refuse("annotations", format!("Too long: may not be more than {MAX_ANNOTATION_BYTES} bytes"));
    }
    for owner in items(&metadata["ownerReferences"]) {
        for field in ["apiVersion", "kind", "name", "uid"].into_iter().filter(|field| text(&owner[field]).is_empty()) {
            refuse("ownerReferences", format!("Invalid value: {field} must not be empty"));
        }
    }
    if let Some(old) = old {
        if metadata["uid"] != old.uid() {
            refuse("uid", format!("Invalid value: {}: field is immutable", metadata["uid"]));
        }
        if old.is_being_deleted() && items(&metadata["finalizers"]).iter().any(|it| !old.finalizers().contains(it)) {
            refuse("finalizers", "Forbidden: no new finalizers can be added if the object is being deleted".into());
        }
    }
    errors
}

/// Returns the first error.
pub fn of_built_in(resource: &Resource, object: &Value) -> Option<String> {
    let spec = &object["spec"];
    match resource.name.as_str() {
        "events" => {
            let about = object["involvedObject"]["namespace"].as_str().filter(|it| !it.is_empty()).unwrap_or("default");
            let error = format!("involvedObject.namespace: Invalid value: {about:?}: does not match event.namespace");
            (object["metadata"]["namespace"] != about).then_some(error)
        }
        "services"
            if spec["type"] != "LoadBalancer" && !items(&object["status"]["loadBalancer"]["ingress"]).is_empty() =>
        {
            Some("status.loadBalancer.ingress: Forbidden: may only be used when `spec.type` is 'LoadBalancer'".into())
        }
        DEFINITIONS => {
            if object["metadata"]["name"] != format!("{}.{}", text(&spec["names"]["plural"]), text(&spec["group"])) {
                return Some(r#"metadata.name: Invalid value: must be spec.names.plural+"."+spec.group"#.into());
            }
            let Some(version) = storage_version(object) else {
                return Some(
                    "spec.versions: Invalid value: must have exactly one version marked as storage version".into(),
                );
            };
            let keyword = schema::unknown_keyword(&version["schema"]["openAPIV3Schema"])?;
            Some(format!("spec.versions: the stand-in does not imitate the schema keyword {keyword}"))
        }
        _ => None,
    }
}

/// Whether it begins and ends with a letter or digit, and has only those and `punctuation` in between.
fn is_word(word: &str, punctuation: &[u8]) -> bool {
    let bytes = word.as_bytes();
    bytes.first().is_some_and(u8::is_ascii_alphanumeric)
        && bytes.last().is_some_and(u8::is_ascii_alphanumeric)
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(byte))
}

fn is_dns_label(label: &str) -> bool {
    is_word(label, b"-") && !label.bytes().any(|byte| byte.is_ascii_uppercase())
}

fn is_dns_name(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_dns_label)
}

fn is_label_value(value: &str) -> bool {
    value.len() <= 63 && is_word(value, b"-_.")
}

fn is_qualified_name(key: &str) -> bool {
    match key.split_once('/') {
        Some((prefix, name)) => is_dns_name(prefix) && is_label_value(name),
        None => is_label_value(key),
    }
}
