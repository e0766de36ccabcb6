//! Creating and updating. Every kind of patch ends in one of these two.

use std::sync::Arc;

use serde_json::Value;

use super::catalog::{DEFINITIONS, NAMESPACES, Resource};
use super::delete::is_released;
use super::json::{members, omit_empty, remove, set, text};
use super::server::{Server, Target, WriteOptions, timestamp};
use super::status::Status;
use super::store::Object;
use super::{apply, defaults, schema, validation};

/// The metadata that only the server writes. The UID is not among them, because a wrong one is an error.
const SERVER_FIELDS: [&str; 5] =
    ["creationTimestamp", "deletionGracePeriodSeconds", "deletionTimestamp", "generation", "resourceVersion"];
const CLIENT_FIELDS: [&str; 8] =
    ["annotations", "finalizers", "generateName", "labels", "name", "namespace", "ownerReferences", "uid"];

impl Server {
    pub fn create(&mut self, target: &Target, mut new: Value, options: &WriteOptions) -> Result<Arc<Object>, Status> {
        let resource = &target.resource;
        decode(target, &mut new, options)?;
        let metadata = &mut new["metadata"];
        if text(&metadata["name"]).is_empty() && metadata["generateName"].is_string() {
            metadata["name"] = format!("{:.58}{:05x}", text(&metadata["generateName"]), self.next_serial()).into();
        }
        let name = text(&metadata["name"]).to_owned();
        self.check_namespace(target, &name)?;
        if !text(&metadata["resourceVersion"]).is_empty() {
            return Err(Status::new(500, "", "resourceVersion should not be set on objects to be created"));
        }
        for field in SERVER_FIELDS {
            remove(metadata, field);
        }
        metadata["uid"] = self.next_uid().into();
        metadata["creationTimestamp"] = timestamp(self.now());
        set(metadata, "generation", resource.has_generation.then_some(1).into());
        // kubelet registers its Node with a status.
        if resource.has_status && resource.name != "nodes" {
            remove(&mut new, "status");
        }
        self.admit(target, &mut new, None)?;
        if let Some(existing) = self.store.get(resource, &target.namespace, &name) {
            return Err(Status::already_exists(resource, &name, existing.is_being_deleted()));
        }
        let ownership = apply::ownership_after(resource, None, &new, options.applied.as_ref());
        if options.is_dry_run {
            return Ok(Object::new(new, ownership));
        }
        let created = self.store.put(resource, new, ownership);
        self.run_controller_manager();
        Ok(created)
    }

    /// Serves a PUT.
    pub fn replace(&mut self, target: &Target, new: Value, options: &WriteOptions) -> Result<Arc<Object>, Status> {
        let Target { resource, name, .. } = target;
        let old = self.get(target)?;
        if let Some(uid) = new["metadata"]["uid"].as_str().filter(|uid| *uid != old.uid()) {
            let cause = format!("Precondition failed: UID in precondition: {uid}, UID in object meta: {}", old.uid());
            return Err(Status::conflict(resource, name, &cause));
        }
        let needs_version = resource.is_custom() || resource.name == DEFINITIONS;
        if needs_version && text(&new["metadata"]["resourceVersion"]).is_empty() {
            let error = "metadata.resourceVersion: Invalid value: 0: must be specified for an update";
            return Err(Status::invalid(resource, name, &[error.into()]));
        }
        self.update(target, &old, new, options)
    }

    pub fn update(
        &mut self,
        target: &Target,
        old: &Arc<Object>,
        mut new: Value,
        options: &WriteOptions,
    ) -> Result<Arc<Object>, Status> {
        let resource = &target.resource;
        decode(target, &mut new, options)?;
        if new["metadata"]["name"] != target.name {
            return Err(Status::bad_request("the name of the object does not match the name on the URL"));
        }
        let version = text(&new["metadata"]["resourceVersion"]);
        if !version.is_empty() && old.metadata()["resourceVersion"] != version {
            let cause = "the object has been modified; please apply your changes to the latest version and try again";
            return Err(Status::conflict(resource, &target.name, cause));
        }
        keep_unwritable_fields(target, old, &mut new);
        self.admit(target, &mut new, Some(old))?;
        if resource.has_generation && needs_new_generation(resource, &old.value, &new) {
            new["metadata"]["generation"] = old.metadata()["generation"].as_i64().map(|it| it + 1).into();
        }
        let ownership = apply::ownership_after(resource, Some(old), &new, options.applied.as_ref());
        if new == old.value && ownership == old.ownership {
            return Ok(old.clone());
        }
        if options.is_dry_run {
            return Ok(Object::new(new, ownership));
        }
        let written = if is_released(resource, &new) {
            // The update that removes the last finalizer is never stored, so watches see only the deletion.
            self.store.remove(resource, old);
            Object::new(new, None)
        } else {
            self.store.put(resource, new, ownership)
        };
        self.run_controller_manager();
        Ok(written)
    }

    fn check_namespace(&self, target: &Target, name: &str) -> Result<(), Status> {
        let Target { resource, namespace, .. } = target;
        if resource.is_namespaced
            && self.get(&Target::new(&self.catalog.known(NAMESPACES), "", namespace))?.is_being_deleted()
        {
            let cause = format!("unable to create new content in namespace {namespace} because it is being terminated");
            return Err(Status::forbidden(resource, name, &cause));
        }
        Ok(())
    }

    /// Fills in the defaults, and validates the result.
    fn admit(&mut self, target: &Target, new: &mut Value, old: Option<&Object>) -> Result<(), Status> {
        let resource = &target.resource;
        let old_value = old.map(|old| &old.value);
        let mut errors = validation::of_metadata(resource, &new["metadata"], old);
        if let Some(schema) = &resource.schema {
            errors.extend(schema::validate(schema, new, old_value));
        } else {
            defaults::fill_in(resource, new, old_value);
            errors.extend(validation::of_built_in(resource, new));
            if resource.name == "services" {
                errors.extend(self.complete_service(new, old_value).err());
            }
        }
        if errors.is_empty() { Ok(()) } else { Err(Status::invalid(resource, text(&new["metadata"]["name"]), &errors)) }
    }
}

/// Reduces the object of a request to what the real server has after parsing it.
fn decode(target: &Target, object: &mut Value, options: &WriteOptions) -> Result<(), Status> {
    let Target { resource, namespace, .. } = target;
    for (field, expected) in [("apiVersion", &resource.api_version), ("kind", &resource.kind)] {
        if object.get(field).is_some_and(|given| given != expected) {
            return Err(Status::bad_request(format!("the {field} in the data ({}) is not {expected}", object[field])));
        }
        object[field] = expected.as_str().into();
    }
    let mut metadata = match remove(object, "metadata") {
        Some(Value::Object(metadata)) => metadata,
        _ => return Err(Status::bad_request("the object has no metadata")),
    };
    metadata.retain(|name, _| CLIENT_FIELDS.contains(&name.as_str()) || SERVER_FIELDS.contains(&name.as_str()));
    let mut metadata = Value::Object(metadata);
    let given = text(&metadata["namespace"]);
    if resource.is_namespaced && !given.is_empty() && given != namespace {
        return Err(Status::bad_request(
            "the namespace of the provided object does not match the namespace sent on the request",
        ));
    }
    set(&mut metadata, "namespace", resource.is_namespaced.then_some(namespace.as_str()).into());
    omit_empty(&mut metadata);
    match &resource.schema {
        Some(schema) => schema::prune_and_default(schema, object, options.applied.is_some()),
        // An empty list in a schema, as in `default: []`, has a meaning.
        None if resource.name == DEFINITIONS => {}
        None => omit_empty(object),
    }
    object["metadata"] = metadata;
    Ok(())
}

fn keep_unwritable_fields(target: &Target, old: &Object, new: &mut Value) {
    let resource = &target.resource;
    if new["metadata"].get("uid").is_none() {
        new["metadata"]["uid"] = old.uid().into();
    }
    for field in SERVER_FIELDS {
        set(&mut new["metadata"], field, old.metadata()[field].clone());
    }
    if target.is_status && resource.is_custom() {
        let status = new["status"].take();
        *new = old.value.clone();
        set(new, "status", status);
    } else if target.is_status {
        set(new, "spec", old.value["spec"].clone());
    } else if resource.has_status {
        set(new, "status", old.value["status"].clone());
    }
}

/// Without the status subresource, a change of the status counts like one of the spec.
fn needs_new_generation(resource: &Resource, old: &Value, new: &Value) -> bool {
    let counts = |(name, _): &(&String, &Value)| *name != "metadata" && (*name != "status" || !resource.has_status);
    members(old).filter(counts).ne(members(new).filter(counts))
}
