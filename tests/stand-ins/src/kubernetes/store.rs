//! What etcd holds: the current objects, and the changes that led to them, numbered by one rising resource version.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};

use serde_json::Value;
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;

use super::apply::Ownership;
use super::catalog::Resource;
use super::json::{items, text};

/// One version of an object. It is shared by the store, its history and all watches, and is serialised at most once.
pub struct Object {
    pub value: Value,
    /// Absent until the first server-side apply.
    pub ownership: Option<Ownership>,
    json: OnceLock<String>,
}

impl Object {
    pub fn new(value: Value, ownership: Option<Ownership>) -> Arc<Self> {
        Arc::new(Self { value, ownership, json: OnceLock::new() })
    }

    pub fn json(&self) -> &str {
        self.json.get_or_init(|| self.value.to_string())
    }

    pub fn metadata(&self) -> &Value {
        &self.value["metadata"]
    }

    pub fn name(&self) -> &str {
        text(&self.metadata()["name"])
    }

    pub fn namespace(&self) -> &str {
        text(&self.metadata()["namespace"])
    }

    pub fn key(&self) -> String {
        key(self.namespace(), self.name())
    }

    pub fn uid(&self) -> &str {
        text(&self.metadata()["uid"])
    }

    pub fn finalizers(&self) -> &[Value] {
        items(&self.metadata()["finalizers"])
    }

    pub fn owners(&self) -> &[Value] {
        items(&self.metadata()["ownerReferences"])
    }

    pub fn is_being_deleted(&self) -> bool {
        self.metadata().get("deletionTimestamp").is_some()
    }
}

pub fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}/{name}")
}

#[derive(Clone)]
pub struct Change {
    pub version: u64,
    pub before: Option<Arc<Object>>,
    /// For a removal, this is the object's last state with the version of the removal.
    pub after: Arc<Object>,
    pub is_removal: bool,
    /// That of its feed at the time. A watch that has been ended still sends the changes from before its end.
    pub epoch: u64,
}

/// The changes of one resource, as watches see them.
#[derive(Clone, Default)]
pub struct Feed {
    /// Compaction leaves these in place, because an open watch may not have sent them yet.
    changes: Vec<Change>,
    /// While this is set, watches see nothing after this version.
    pub held_at: Option<u64>,
    /// A watch ends when this is no longer what it was at the watch's start.
    pub epoch: u64,
    changed: Arc<Notify>,
}

impl Feed {
    pub fn after(&self, version: u64) -> &[Change] {
        &self.changes[self.changes.partition_point(|change| change.version <= version)..]
    }

    pub fn next_change(&self) -> OwnedNotified {
        self.changed.clone().notified_owned()
    }

    pub fn release(&mut self) {
        self.held_at = None;
        self.changed.notify_waiters();
    }

    pub fn end_watches(&mut self) {
        self.epoch += 1;
        self.changed.notify_waiters();
    }
}

#[derive(Clone, Default)]
pub struct Store {
    pub version: u64,
    /// No watch or list can go on from a version below this one.
    pub oldest_version: u64,
    /// The changes to which the controller manager has yet to react.
    pub unhandled: VecDeque<(Arc<Resource>, Change)>,
    /// By the name of the resource, and then by key.
    objects: BTreeMap<String, BTreeMap<String, Arc<Object>>>,
    feeds: BTreeMap<String, Feed>,
    changed: Arc<Notify>,
}

impl Store {
    pub fn get(&self, resource: &Resource, namespace: &str, name: &str) -> Option<&Arc<Object>> {
        self.objects.get(&resource.name)?.get(&key(namespace, name))
    }

    pub fn objects(&self, resource: &Resource) -> impl Iterator<Item = &Arc<Object>> + use<'_> {
        self.objects.get(&resource.name).into_iter().flat_map(BTreeMap::values)
    }

    /// The objects as they were at `version`, by key.
    pub fn objects_at(&self, resource: &Resource, version: u64) -> BTreeMap<String, Arc<Object>> {
        let mut objects = self.objects.get(&resource.name).cloned().unwrap_or_default();
        for change in self.feeds.get(&resource.name).into_iter().flat_map(|feed| feed.after(version)).rev() {
            match &change.before {
                Some(before) => objects.insert(before.key(), before.clone()),
                None => objects.remove(&change.after.key()),
            };
        }
        objects
    }

    pub fn put(&mut self, resource: &Arc<Resource>, value: Value, ownership: Option<Ownership>) -> Arc<Object> {
        let after = self.next_version_of(value, ownership);
        let before = self.objects.entry(resource.name.clone()).or_default().insert(after.key(), after.clone());
        self.announce(resource, before, after.clone(), false);
        after
    }

    pub fn remove(&mut self, resource: &Arc<Resource>, object: &Object) -> Arc<Object> {
        let before = self.objects.entry(resource.name.clone()).or_default().remove(&object.key());
        let after = self.next_version_of(object.value.clone(), None);
        self.announce(resource, before, after.clone(), true);
        after
    }

    fn next_version_of(&mut self, mut value: Value, ownership: Option<Ownership>) -> Arc<Object> {
        self.version += 1;
        value["metadata"]["resourceVersion"] = self.version.to_string().into();
        Object::new(value, ownership)
    }

    fn announce(
        &mut self,
        resource: &Arc<Resource>,
        before: Option<Arc<Object>>,
        after: Arc<Object>,
        is_removal: bool,
    ) {
        let change = Change { version: self.version, before, after, is_removal, epoch: self.feed(resource).epoch };
        self.unhandled.push_back((resource.clone(), change.clone()));
        let feed = self.feed(resource);
        feed.changes.push(change);
        feed.changed.notify_waiters();
        self.changed.notify_waiters();
    }

    pub fn feed(&mut self, resource: &Resource) -> &mut Feed {
        self.feeds.entry(resource.name.clone()).or_default()
    }

    pub fn next_change(&self) -> OwnedNotified {
        self.changed.clone().notified_owned()
    }

    pub fn hold(&mut self, resource: &Resource) {
        let version = self.version;
        self.feed(resource).held_at.get_or_insert(version);
    }

    pub fn end_watches(&mut self) {
        self.feeds.values_mut().for_each(Feed::end_watches);
    }

    /// It takes a version of its own, so that even a client that has seen every change is too far behind.
    pub fn compact(&mut self) {
        self.version += 1;
        self.oldest_version = self.version;
    }

    pub fn restore(&mut self, backup: &Self) {
        self.objects = backup.objects.clone();
        self.version = backup.version;
        self.oldest_version = backup.version;
        for feed in self.feeds.values_mut() {
            feed.changes.clear();
            feed.release();
            feed.end_watches();
        }
        self.changed.notify_waiters();
    }
}
