//! Deleting: at once, or by marking the object until its grace period and its finalizers let it go.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::catalog::{DEFINITIONS, NAMESPACES, PODS, Resource};
use super::controller_manager::DEFINITION_FINALIZER;
use super::json::{items, text};
use super::server::{Server, Target, timestamp};
use super::status::Status;
use super::store::Object;

impl Server {
    /// `options` is a DeleteOptions object, or null. Returns the body of the answer.
    pub fn delete(&mut self, target: &Target, options: &Value) -> Result<String, Status> {
        let Target { resource, name, .. } = target;
        if !["", "Background"].contains(&text(&options["propagationPolicy"])) || !items(&options["dryRun"]).is_empty() {
            return Err(Status::not_imitated(&format!("a deletion with the options {options}")));
        }
        if resource.name == NAMESPACES && ["default", "kube-public", "kube-system"].contains(&name.as_str()) {
            return Err(Status::forbidden(resource, name, "this namespace may not be deleted"));
        }
        let object = self.get(target)?;
        for (field, label) in [("uid", "UID"), ("resourceVersion", "ResourceVersion")] {
            let actual = text(&object.metadata()[field]);
            if let Some(wanted) = options["preconditions"][field].as_str().filter(|wanted| *wanted != actual) {
                let cause = format!(
                    "the {label} in the precondition ({wanted}) does not match the {label} in record ({actual})"
                );
                return Err(Status::conflict(resource, name, &cause));
            }
        }
        let last = self.begin_deletion(resource, &object, options["gracePeriodSeconds"].as_i64());
        let answers_with_object =
            self.get(target).is_ok() || [PODS, "serviceaccounts", "services"].contains(&resource.name.as_str());
        self.run_controller_manager();
        if answers_with_object {
            return Ok(last.json().to_owned());
        }
        let details = json!({"name": name, "kind": resource.plural, "uid": object.uid()});
        Ok(json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success", "details": details})
            .to_string())
    }

    /// Returns the object's latest state, whether it is gone or only marked.
    pub fn begin_deletion(
        &mut self,
        resource: &Arc<Resource>,
        object: &Arc<Object>,
        grace: Option<i64>,
    ) -> Arc<Object> {
        let is_always_marked = [PODS, NAMESPACES, DEFINITIONS].contains(&resource.name.as_str());
        if !is_always_marked && object.finalizers().is_empty() {
            return self.store.remove(resource, object);
        }
        let mut marked = object.value.clone();
        match resource.name.as_str() {
            PODS => mark(&mut marked, self.now(), grace_period_of_pod(object, grace)),
            NAMESPACES | DEFINITIONS if object.is_being_deleted() => {}
            NAMESPACES => {
                marked["metadata"]["deletionTimestamp"] = timestamp(self.now());
                marked["status"]["phase"] = "Terminating".into();
            }
            DEFINITIONS => {
                marked["metadata"]["deletionTimestamp"] = timestamp(self.now());
                marked["metadata"]["finalizers"] =
                    [object.finalizers(), &[DEFINITION_FINALIZER.into()]].concat().into();
            }
            _ => mark(&mut marked, self.now(), 0),
        }
        if marked == object.value {
            return object.clone();
        }
        let marked = self.store.put(resource, marked, object.ownership.clone());
        if is_released(resource, &marked.value) { self.store.remove(resource, &marked) } else { marked }
    }
}

/// Whether the object has been marked for deletion, and nothing holds it any longer.
pub fn is_released(resource: &Resource, object: &Value) -> bool {
    let metadata = &object["metadata"];
    metadata.get("deletionTimestamp").is_some()
        && metadata["deletionGracePeriodSeconds"].as_i64().unwrap_or(0) == 0
        && items(&metadata["finalizers"]).is_empty()
        && (resource.name != NAMESPACES || items(&object["spec"]["finalizers"]).is_empty())
}

fn grace_period_of_pod(pod: &Object, requested: Option<i64>) -> i64 {
    let (spec, phase) = (&pod.value["spec"], text(&pod.value["status"]["phase"]));
    if let Some(running) = pod.metadata()["deletionGracePeriodSeconds"].as_i64() {
        requested.unwrap_or(running)
    } else if text(&spec["nodeName"]).is_empty() || ["Succeeded", "Failed"].contains(&phase) {
        0
    } else {
        requested.or(spec["terminationGracePeriodSeconds"].as_i64()).unwrap_or_default()
    }
}

/// The deletion timestamp is the end of the grace period. A second deletion can only bring that forward.
fn mark(object: &mut Value, now: i64, grace: i64) {
    let metadata = &mut object["metadata"];
    let began = match (
        text(&metadata["deletionTimestamp"]).parse::<Timestamp>(),
        metadata["deletionGracePeriodSeconds"].as_i64(),
    ) {
        (Ok(_), Some(earlier_grace)) if earlier_grace <= grace => return,
        (Ok(end), Some(earlier_grace)) => end.as_second() - earlier_grace,
        _ => {
            if let Some(generation) = metadata["generation"].as_i64() {
                metadata["generation"] = (generation + 1).into();
            }
            now
        }
    };
    metadata["deletionTimestamp"] = timestamp(began + grace);
    metadata["deletionGracePeriodSeconds"] = grace.into();
}
