//! JSON merge patches, JSON patches and strategic merge patches. Server-side apply has its own file.

use std::sync::Arc;

use json_patch::{AddOperation, PatchOperation, ReplaceOperation, TestOperation};
use serde_json::{Value, json};

use super::json::{items, members, remove};
use super::server::{Server, Target, WriteOptions};
use super::status::Status;
use super::store::Object;

pub enum Patch {
    Merge(Value),
    Json(Vec<PatchOperation>),
    Strategic(Value),
    Apply { configuration: Value, manager: String, is_forced: bool },
}

impl Server {
    pub fn patch(&mut self, target: &Target, patch: Patch, options: &WriteOptions) -> Result<Arc<Object>, Status> {
        match patch {
            Patch::Merge(changes) => self.patch_with(target, options, |object| {
                json_patch::merge(object, &changes);
                Ok(())
            }),
            Patch::Json(operations) => self.patch_with(target, options, |object| {
                operations.into_iter().try_for_each(|operation| perform(object, operation))
            }),
            Patch::Strategic(_) if target.resource.is_custom() => {
                Err(Status::new(415, "UnsupportedMediaType", "the body of the request was in an unknown format"))
            }
            Patch::Strategic(changes) => {
                self.patch_with(target, options, |object| merge_strategically(object, &changes))
            }
            Patch::Apply { configuration, manager, is_forced } => {
                self.apply(target, &configuration, manager, is_forced, options.is_dry_run)
            }
        }
    }

    fn patch_with(
        &mut self,
        target: &Target,
        options: &WriteOptions,
        change: impl FnOnce(&mut Value) -> Result<(), Status>,
    ) -> Result<Arc<Object>, Status> {
        let old = self.get(target)?;
        let mut new = old.value.clone();
        change(&mut new)?;
        self.update(target, &old, new, options)
    }
}

/// Kubernetes departs from RFC 6902: a field that an existing object lacks equals null, and can be replaced.
fn perform(object: &mut Value, operation: PatchOperation) -> Result<(), Status> {
    let path = operation.path();
    let has_parent = path.parent().and_then(|parent| object.pointer(parent.as_str())).is_some_and(Value::is_object);
    let is_absent = has_parent && object.pointer(path.as_str()).is_none();
    let operation = match operation {
        PatchOperation::Test(TestOperation { value: Value::Null, .. }) if is_absent => return Ok(()),
        PatchOperation::Replace(ReplaceOperation { path, value }) if is_absent => {
            PatchOperation::Add(AddOperation { path, value })
        }
        other => other,
    };
    // The real server does not say which operation failed.
    json_patch::patch(object, &[operation])
        .map_err(|_| Status::new(422, "Invalid", "the server rejected our request due to an error in our request"))
}

/// What identifies an item of a list that is merged item by item. Other lists are replaced whole.
pub fn merge_key<'a>(list: &str, item: &'a Value) -> Option<&'a Value> {
    match list {
        "conditions" => Some(&item["type"]),
        "finalizers" => Some(item),
        "ownerReferences" => Some(&item["uid"]),
        _ => None,
    }
}

fn merge_strategically(object: &mut Value, changes: &Value) -> Result<(), Status> {
    if !object.is_object() {
        *object = json!({});
    }
    for (name, change) in members(changes) {
        if let Some(list) = name.strip_prefix("$deleteFromPrimitiveList/") {
            if let Some(Value::Array(present)) = object.get_mut(list) {
                present.retain(|item| !items(change).contains(item));
            }
            continue;
        }
        match change {
            _ if name.starts_with('$') => return Err(Status::not_imitated(&format!("the directive {name}"))),
            Value::Null => drop(remove(object, name)),
            Value::Object(_) => merge_strategically(&mut object[name], change)?,
            Value::Array(given) if merge_key(name, &Value::Null).is_some() => {
                object[name] = merge_lists(name, items(&object[name]), given)?.into();
            }
            // Many of these have a merge key in the real server, and replacing one would be a wrong answer.
            Value::Array(given) if given.iter().any(Value::is_object) => {
                return Err(Status::not_imitated(&format!("a strategic merge of {name}")));
            }
            _ => object[name] = change.clone(),
        }
    }
    Ok(())
}

/// New items come first.
fn merge_lists(name: &str, present: &[Value], given: &[Value]) -> Result<Vec<Value>, Status> {
    let mut added = Vec::new();
    let mut present = present.to_vec();
    for item in given {
        match present.iter_mut().find(|it| merge_key(name, it) == merge_key(name, item)) {
            Some(same) if item.is_object() => merge_strategically(same, item)?,
            Some(_) => {}
            None => added.push(item.clone()),
        }
    }
    added.append(&mut present);
    Ok(added)
}
