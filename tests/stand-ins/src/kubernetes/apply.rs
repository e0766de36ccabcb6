//! Server-side apply: a field that a manager no longer applies is removed, unless someone else owns it too.
//!
//! Ownership is kept beside the object, and `metadata.managedFields` is never shown.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::catalog::Resource;
use super::json::{items, members, remove, text};
use super::patch::merge_key;
use super::schema;
use super::server::{Server, Target, WriteOptions};
use super::status::Status;
use super::store::Object;

/// Field names. The last step may be the merge key of a finalizer or of an owner reference.
type Path = Vec<String>;
type Fields<'a> = BTreeMap<Path, &'a Value>;

#[derive(Clone, PartialEq)]
pub struct Ownership {
    /// By field manager.
    applied: BTreeMap<String, BTreeSet<Path>>,
    /// What any other kind of write has set. Even under the same manager's name, that counts as another owner.
    updated: BTreeSet<Path>,
}

pub struct Applied {
    manager: String,
    paths: BTreeSet<Path>,
}

impl Ownership {
    fn of(resource: &Resource, object: &Object) -> Self {
        object.ownership.clone().unwrap_or_else(|| Self {
            applied: BTreeMap::new(),
            updated: fields(resource, &object.value).into_keys().collect(),
        })
    }

    fn is_owned_by_other(&self, manager: &str, path: &Path) -> bool {
        self.updated.contains(path) || self.applied.iter().any(|(name, paths)| name != manager && paths.contains(path))
    }
}

impl Server {
    pub fn apply(
        &mut self,
        target: &Target,
        configuration: &Value,
        manager: String,
        is_forced: bool,
        is_dry_run: bool,
    ) -> Result<Arc<Object>, Status> {
        let resource = &target.resource;
        check(target, configuration, &manager)?;
        let mut wanted = fields(resource, configuration);
        wanted.retain(|path, _| !resource.has_status || (path[0] == "status") == target.is_status);
        let applied = Applied { manager: manager.clone(), paths: wanted.keys().cloned().collect() };
        let options = WriteOptions { is_dry_run, applied: Some(applied) };
        let old = match self.get(target) {
            Err(_) if !target.is_status => {
                let mut new = configuration.clone();
                new["metadata"]["name"] = target.name.as_str().into();
                return self.create(target, new, &options);
            }
            found => found?,
        };

        let ownership = Ownership::of(resource, &old);
        let present = fields(resource, &old.value);
        let mut new = old.value.clone();
        for path in ownership.applied.get(&manager).into_iter().flatten() {
            if !wanted.contains_key(path) && !ownership.is_owned_by_other(&manager, path) && present.contains_key(path)
            {
                remove_field(&mut new, path);
            }
        }
        for (path, value) in &wanted {
            if !is_forced && present.get(path) != Some(value) && ownership.is_owned_by_other(&manager, path) {
                return Err(Status::new(409, "Conflict", format!("Apply failed with a conflict: .{}", path.join("."))));
            }
            set_field(&mut new, path, value, schema_of(resource));
        }
        for precondition in ["resourceVersion", "uid"] {
            if let Some(value) = configuration["metadata"].get(precondition) {
                new["metadata"][precondition] = value.clone();
            }
        }
        self.update(target, &old, new, &options)
    }
}

fn check(target: &Target, configuration: &Value, manager: &str) -> Result<(), Status> {
    let Target { resource, name, .. } = target;
    if manager.is_empty() {
        return Err(Status::new(422, "Invalid", "fieldManager: Required value: is required for apply patch"));
    }
    if configuration["apiVersion"] != resource.api_version || configuration["kind"] != resource.kind {
        return Err(Status::bad_request("invalid object type"));
    }
    if configuration["metadata"].get("name").is_some_and(|given| given != name) {
        return Err(Status::bad_request("the name of the object does not match the name on the URL"));
    }
    // Other writes drop such a field silently.
    if let Some(path) = resource.schema.as_ref().and_then(|schema| schema::undeclared_field(schema, configuration)) {
        let message = format!("failed to create typed patch object: {path}: field not declared in schema");
        return Err(Status::new(500, "", message));
    }
    Ok(())
}

/// Whoever changes a field takes it from its other owners.
pub fn ownership_after(
    resource: &Resource,
    old: Option<&Object>,
    new: &Value,
    applied: Option<&Applied>,
) -> Option<Ownership> {
    let mut ownership = match (old, applied) {
        (Some(old), Some(_)) => Ownership::of(resource, old),
        (Some(old), None) => old.ownership.clone()?,
        (None, Some(_)) => Ownership { applied: BTreeMap::new(), updated: BTreeSet::new() },
        (None, None) => return None,
    };
    let before = old.map(|old| fields(resource, &old.value)).unwrap_or_default();
    let after = fields(resource, new);
    let is_unchanged = |path: &Path| before.get(path) == after.get(path);
    ownership.applied.values_mut().for_each(|paths| paths.retain(is_unchanged));
    ownership.updated.retain(is_unchanged);
    match applied {
        Some(Applied { manager, paths }) => drop(ownership.applied.insert(manager.clone(), paths.clone())),
        None => ownership.updated.extend(after.keys().filter(|path| !is_unchanged(path)).cloned()),
    }
    Some(ownership)
}

fn schema_of(resource: &Resource) -> &Value {
    resource.schema.as_ref().unwrap_or(&Value::Null)
}

fn is_atomic(schema: &Value) -> bool {
    schema["x-kubernetes-map-type"] == "atomic"
}

/// The parts of an object that can have an owner.
fn fields<'a>(resource: &Resource, object: &'a Value) -> Fields<'a> {
    let mut found = Fields::new();
    for (name, value) in members(object).filter(|(name, _)| !schema::COMMON_FIELDS.contains(&name.as_str())) {
        collect(&mut found, vec![name.clone()], value, schema::of_field(schema_of(resource), name));
    }
    for map in ["annotations", "labels"] {
        for (key, value) in members(&object["metadata"][map]) {
            found.insert(vec!["metadata".into(), map.into(), key.clone()], value);
        }
    }
    for list in ["finalizers", "ownerReferences"] {
        for item in items(&object["metadata"][list]) {
            found.insert(vec!["metadata".into(), list.into(), merge_key(list, item).map_or("", text).into()], item);
        }
    }
    found
}

fn collect<'a>(found: &mut Fields<'a>, path: Path, value: &'a Value, schema: Option<&Value>) {
    match value {
        Value::Object(inner) if !inner.is_empty() && !schema.is_some_and(is_atomic) => {
            for (name, value) in inner {
                let path = path.iter().chain([name]).cloned().collect();
                collect(found, path, value, schema.and_then(|schema| schema::of_field(schema, name)));
            }
        }
        _ => drop(found.insert(path, value)),
    }
}

/// Where the list has the item with this merge key.
fn position(list: &Value, name: &str, key: &str) -> Option<usize> {
    items(list).iter().position(|item| merge_key(name, item).is_some_and(|it| it == key))
}

fn set_field(object: &mut Value, path: &[String], value: &Value, schema: &Value) {
    match path {
        [metadata, name, key] if metadata == "metadata" && merge_key(name, value).is_some() => {
            let mut list = items(&object[metadata][name]).to_vec();
            match position(&object[metadata][name], name, key) {
                Some(index) => list[index] = value.clone(),
                None => list.push(value.clone()),
            }
            object[metadata][name] = list.into();
        }
        [name, rest @ ..] => {
            if !object.is_object() {
                *object = json!({});
            }
            set_field(&mut object[name], rest, value, schema::of_field(schema, name).unwrap_or(&Value::Null));
        }
        // An empty map says nothing about the keys that others have put there.
        [] if value.is_object() && object.is_object() && !is_atomic(schema) => {}
        [] => *object = value.clone(),
    }
}

/// A map goes with its last key.
fn remove_field(object: &mut Value, path: &[String]) {
    match path {
        [name, key] if object[name].is_array() => {
            if let (Some(index), Value::Array(list)) = (position(&object[name], name, key), &mut object[name]) {
                list.remove(index);
            }
        }
        [name, rest @ ..] => {
            remove_field(&mut object[name], rest);
            if rest.is_empty() || object[name] == json!({}) {
                remove(object, name);
            }
        }
        [] => {}
    }
}
