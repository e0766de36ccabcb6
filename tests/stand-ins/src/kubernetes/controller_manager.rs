//! What a cluster does by itself after a write: collecting garbage, emptying namespaces and serving definitions.
//!
//! In a real cluster this takes a moment. Here it is done before the write is answered, but each step is still a change
//! of its own, which watches see in the real order.

use std::sync::Arc;

use serde_json::{Value, json};

use super::catalog::{DEFINITIONS, NAMESPACES, PODS, Resource, storage_version};
use super::delete::is_released;
use super::json::{omit_empty, remove, text};
use super::server::{Server, Target, timestamp};
use super::store::{Change, Object};

/// Holds a CustomResourceDefinition until all objects of its kind are gone.
pub const DEFINITION_FINALIZER: &str = "customresourcecleanup.apiextensions.k8s.io";

type Found = Vec<(Arc<Resource>, Arc<Object>)>;

impl Server {
    pub fn run_controller_manager(&mut self) {
        while let Some((resource, change)) = self.store.unhandled.pop_front() {
            if change.is_removal {
                self.after_removal(&resource, &change.after);
            } else {
                self.after_write(&resource, &change);
            }
        }
    }

    fn after_write(&mut self, resource: &Arc<Resource>, change: &Change) {
        let object = &change.after;
        match resource.name.as_str() {
            NAMESPACES => self.empty_namespace(object.name()),
            DEFINITIONS if object.is_being_deleted() => self.empty_definition(object.name()),
            DEFINITIONS if change.before.as_ref().is_none_or(|before| before.value["spec"] != object.value["spec"]) => {
                self.establish(resource, object);
            }
            _ => {}
        }
        if !object.owners().is_empty() {
            self.collect_if_unowned(&Target::of(resource, object));
        }
    }

    fn after_removal(&mut self, resource: &Resource, object: &Object) {
        let uid = object.uid();
        for (resource, dependent) in self.find(|_, it| it.owners().iter().any(|owner| owner["uid"] == uid)) {
            self.collect_if_unowned(&Target::of(&resource, &dependent));
        }
        if resource.is_namespaced {
            self.empty_namespace(object.namespace());
        }
        if resource.is_custom() {
            self.empty_definition(&resource.name);
        }
        if resource.name == DEFINITIONS
            && let Some(defined) = self.catalog.undefine(object.name())
        {
            self.store.feed(&defined).end_watches();
        }
    }

    /// Deletes an object whose owners are all gone. If only some are, it loses its references to those.
    fn collect_if_unowned(&mut self, target: &Target) {
        let Some(object) = self.get(target).ok().filter(|it| !it.is_being_deleted()) else { return };
        let remaining = Vec::from_iter(object.owners().iter().filter(|owner| !self.is_gone(owner, target)).cloned());
        if remaining.len() == object.owners().len() {
            return;
        }
        if remaining.is_empty() {
            self.begin_deletion(&target.resource, &object, None);
        } else {
            self.edit(&target.resource, &object, |value| value["metadata"]["ownerReferences"] = remaining.into());
        }
    }

    /// An owner that cannot be looked up is taken to exist.
    fn is_gone(&self, owner: &Value, dependent: &Target) -> bool {
        let resource = self.catalog.of_kind(text(&owner["apiVersion"]), text(&owner["kind"]));
        resource.filter(|it| !it.is_namespaced || dependent.resource.is_namespaced).is_some_and(|resource| {
            let found = self.get(&Target::new(&resource, &dependent.namespace, text(&owner["name"])));
            !found.is_ok_and(|found| owner["uid"] == found.uid())
        })
    }

    /// The pods go first, so that none runs on without its NetworkPolicies.
    fn empty_namespace(&mut self, name: &str) {
        let namespaces = self.catalog.known(NAMESPACES);
        let Some(namespace) = self.terminating(&namespaces, name) else { return };
        let mut content = self.find(|_, object| object.namespace() == name);
        if content.is_empty() {
            self.edit(&namespaces, &namespace, |value| drop(remove(&mut value["spec"], "finalizers")));
        } else if content.iter().any(|(resource, _)| resource.name == PODS) {
            content.retain(|(resource, _)| resource.name == PODS);
        }
        self.delete_all(content);
    }

    fn empty_definition(&mut self, name: &str) {
        let definitions = self.catalog.known(DEFINITIONS);
        let Some(definition) = self.terminating(&definitions, name) else { return };
        let content = self.find(|resource, _| resource.name == name);
        if content.is_empty() {
            self.edit(&definitions, &definition, |value| {
                let others = definition.finalizers().iter().filter(|it| *it != DEFINITION_FINALIZER);
                value["metadata"]["finalizers"] = others.cloned().collect();
                omit_empty(&mut value["metadata"]);
            });
        }
        self.delete_all(content);
    }

    fn establish(&mut self, definitions: &Arc<Resource>, definition: &Object) {
        self.catalog.define(&definition.value);
        if definition.value.get("status").is_some() {
            return;
        }
        let now = timestamp(self.now());
        let condition =
            |name, reason| json!({"type": name, "status": "True", "reason": reason, "lastTransitionTime": now});
        let status = json!({
            "acceptedNames": definition.value["spec"]["names"],
            "conditions": [condition("NamesAccepted", "NoConflicts"), condition("Established", "InitialNamesAccepted")],
            "storedVersions": [storage_version(&definition.value).map(|version| &version["name"])],
        });
        self.edit(definitions, definition, |value| value["status"] = status);
    }

    fn terminating(&self, resource: &Resource, name: &str) -> Option<Arc<Object>> {
        self.store.get(resource, "", name).filter(|object| object.is_being_deleted()).cloned()
    }

    fn find(&self, is_wanted: impl Fn(&Resource, &Object) -> bool) -> Found {
        let mut found = Vec::new();
        for resource in self.catalog.all() {
            let wanted = self.store.objects(resource).filter(|object| is_wanted(resource, object));
            found.extend(wanted.map(|object| (resource.clone(), object.clone())));
        }
        found
    }

    fn delete_all(&mut self, objects: Found) {
        for (resource, object) in objects.iter().filter(|(_, object)| !object.is_being_deleted()) {
            self.begin_deletion(resource, object, None);
        }
    }

    /// `object` must be the stored version.
    fn edit(&mut self, resource: &Arc<Resource>, object: &Object, change: impl FnOnce(&mut Value)) {
        let mut value = object.value.clone();
        change(&mut value);
        if is_released(resource, &value) {
            self.store.remove(resource, object);
        } else if value != object.value {
            self.store.put(resource, value, object.ownership.clone());
        }
    }
}
