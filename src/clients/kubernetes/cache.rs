//! A cache of all objects of one kind. One watch keeps it current, and all readers share it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashTable;
use kube::runtime::watcher;
use kube::runtime::watcher::Event;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::watch_stream::WatchStream;
use super::{Cluster, Object};
use crate::api::ObjectKey;
use crate::runtime::Health;

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Cache<K> {
    /// The name of this watch in health reports.
    subject: &'static str,
    state: watch::Sender<State<K>>,
    is_optional: bool,
    /// The watch is kept here so that it survives from one call of [`Self::run_watch`] to the next.
    stream: Mutex<Option<WatchStream<K>>>,
}

struct State<K> {
    /// A map would hold a second copy of each name.
    objects: HashTable<Entry<K>>,
    hasher: RandomState,
    index_key: Option<fn(&K) -> &str>,
    index: HashMap<String, Vec<Arc<K>>>,
    reports_moves: bool,
    synced: bool,
    newest_version: u64,
}

struct Entry<K> {
    object: Arc<K>,
    /// Whether a list is under way and has not returned the object yet.
    is_unlisted: bool,
}

/// The namespace and the name.
type Names<'a> = (&'a str, &'a str);

/// Returns the resource version as a number, to tell which of two copies is newer. It is 0 if the server's versions are
/// not numbers.
pub fn version_of(object: &impl Object) -> u64 {
    object.resource_version().parse().unwrap_or_default()
}

impl<K: Object> State<K> {
    /// Returns the objects that the event has added, changed or deleted.
    fn apply(&mut self, event: Event<K>) -> Vec<Arc<K>> {
        if let Event::Apply(object) | Event::InitApply(object) | Event::Delete(object) = &event {
            self.newest_version = self.newest_version.max(version_of(object));
        }
        match event {
            Event::Apply(object) | Event::InitApply(object) => self.insert(object),
            Event::Delete(object) => self.remove(object.names()).into_iter().collect(),
            Event::Init => {
                self.objects.iter_mut().for_each(|entry| entry.is_unlisted = true);
                Vec::new()
            }
            // An object that the list did not return was deleted while we were not watching.
            Event::InitDone => {
                self.synced = true;
                let gone = Vec::from_iter(self.objects.extract_if(|entry| entry.is_unlisted).map(|entry| entry.object));
                gone.iter().for_each(|object| self.remove_from_index(object));
                gone
            }
        }
    }

    fn get(&self, names: Names<'_>) -> Option<&Arc<K>> {
        let entry = self.objects.find(self.hasher.hash_one(names), |entry| entry.object.names() == names)?;
        Some(&entry.object)
    }

    fn insert(&mut self, mut object: K) -> Vec<Arc<K>> {
        let names = object.names();
        let hash = self.hasher.hash_one(names);
        if let Some(cached) = self.objects.find_mut(hash, |entry| entry.object.names() == names)
            && cached.object.resource_version() == object.resource_version()
        {
            cached.is_unlisted = false;
            return Vec::new();
        }
        let old = self.remove(names);
        let has_moved = |old: &Arc<K>| self.index_key.is_some_and(|key_of| key_of(old) != key_of(&object));
        let moved = old.filter(|old| self.reports_moves && has_moved(old));
        object.trim();
        // The parser leaves room for at least four items in each list, and a clone has no spare room.
        let object = Arc::new(object.clone());
        if let Some(name) = self.index_key.map(|key_of| key_of(&object)).filter(|name| !name.is_empty()) {
            self.index.entry(name.into()).or_default().push(object.clone());
        }
        let entry = Entry { object: object.clone(), is_unlisted: false };
        self.objects.insert_unique(hash, entry, |entry| self.hasher.hash_one(entry.object.names()));
        moved.into_iter().chain([object]).collect()
    }

    fn remove(&mut self, names: Names<'_>) -> Option<Arc<K>> {
        let found = self.objects.find_entry(self.hasher.hash_one(names), |entry| entry.object.names() == names);
        let (Entry { object, .. }, _) = found.ok()?.remove();
        self.remove_from_index(&object);
        Some(object)
    }

    fn remove_from_index(&mut self, object: &Arc<K>) {
        if let Some(name) = self.index_key.map(|key_of| key_of(object))
            && let Some(group) = self.index.get_mut(name)
        {
            group.retain(|member| !Arc::ptr_eq(member, object));
            if group.is_empty() {
                self.index.remove(name);
            }
        }
    }
}

impl<K: Object> Cache<K> {
    pub fn new(subject: &'static str) -> Self {
        let state = State {
            objects: HashTable::new(),
            hasher: RandomState::new(),
            index_key: None,
            index: HashMap::new(),
            reports_moves: false,
            synced: false,
            newest_version: 0,
        };
        Self { subject, is_optional: false, state: watch::Sender::new(state), stream: Mutex::new(None) }
    }

    /// Allows the cluster not to serve this kind. The cache is then empty.
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// Indexes the objects by the key that `key_of` returns, for [`Self::by_index`].
    pub fn indexed_by(self, key_of: fn(&K) -> &str) -> Self {
        self.state.send_modify(|state| state.index_key = Some(key_of));
        self
    }

    /// When an object's index key changes, its old version counts as changed too, so that the old key is not missed.
    pub fn reporting_moves(self) -> Self {
        self.state.send_modify(|state| state.reports_moves = true);
        self
    }

    pub fn by_index(&self, name: &str) -> Vec<Arc<K>> {
        self.state.borrow().index.get(name).cloned().unwrap_or_default()
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<K>> {
        self.by_names((&key.namespace, &key.name))
    }

    /// Does the same as [`Self::get`] without an allocation, for lookups in a loop.
    pub fn by_names(&self, names: Names<'_>) -> Option<Arc<K>> {
        self.state.borrow().get(names).cloned()
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        self.state.borrow().objects.iter().map(|entry| entry.object.clone()).collect()
    }

    pub fn count(&self) -> usize {
        self.state.borrow().objects.len()
    }

    pub fn has_synced(&self) -> bool {
        self.state.borrow().synced
    }

    pub async fn wait_until_synced(&self) {
        self.until(|state| state.synced).await;
    }

    /// Waits briefly for our own write to reach the cache, so that the next reconcile does not repeat it.
    pub async fn catch_up_with(&self, written: &K) {
        let _ = timeout(CATCH_UP_TIMEOUT, self.until(|state| state.newest_version >= version_of(written))).await;
    }

    pub async fn catch_up_with_deletion(&self, deleted: &K) {
        let gone = |state: &State<K>| {
            state.get(deleted.names()).is_none_or(|cached| cached.object_meta().uid != deleted.object_meta().uid)
        };
        let _ = timeout(CATCH_UP_TIMEOUT, self.until(gone)).await;
    }

    pub fn changes(&self) -> impl futures::Stream<Item = ()> + Send + use<K> {
        crate::runtime::changes(self.state.subscribe())
    }

    async fn until(&self, condition: impl FnMut(&State<K>) -> bool) {
        // This fails only if the sender is dropped, and `self` holds the sender.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Marks the cache as not synced until everything has been listed again. [`Self::run_watch`] must not be running.
    pub async fn invalidate(&self) {
        *self.stream.lock().await = None;
        self.state.send_modify(|state| state.synced = false);
    }

    /// Calls `changed` for every cached object, and then for each object that is added, changed or deleted. If the
    /// future is dropped, the next call continues the same watch.
    pub async fn run_watch(
        &self,
        cluster: &Cluster,
        selection: watcher::Config,
        health: &Health,
        changed: impl Fn(&K),
    ) -> Infallible {
        self.all().iter().for_each(|object| changed(object));
        let mut stream = self.stream.lock().await;
        let stream = stream.get_or_insert_with(|| {
            WatchStream::new(cluster, selection, self.subject, health).optional(self.is_optional)
        });
        loop {
            let event = stream.next().await;
            let mut objects = Vec::new();
            self.state.send_modify(|state| objects = state.apply(event));
            objects.iter().for_each(|object| changed(object));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::pod::Pod;

    fn pod(name: &str, version: &str) -> Pod {
        crate::testing::from(json!({"metadata": {"name": name, "resourceVersion": version}}))
    }

    #[test]
    fn a_new_list_reports_what_was_added_changed_and_deleted_meanwhile() {
        let cache = Cache::<Pod>::new("pods").indexed_by(|pod| pod.metadata.resource_version());
        let names = |pods: Vec<Arc<Pod>>| pods.iter().map(|pod| pod.key().name).collect::<Vec<_>>();
        let feed = |event| {
            let mut changed = Vec::new();
            cache.state.send_modify(|state| changed = state.apply(event));
            names(changed)
        };
        for name in ["changed", "same", "went"] {
            assert_eq!(feed(Event::Apply(pod(name, "1"))), [name]);
        }
        feed(Event::Init);
        let listed = [pod("came", "3"), pod("changed", "2"), pod("same", "1")];
        assert_eq!(listed.map(|pod| feed(Event::InitApply(pod))).concat(), ["came", "changed"]);
        assert!(cache.get(&ObjectKey::cluster_wide("went")).is_some() && !cache.has_synced());
        assert_eq!(feed(Event::InitDone), ["went"]);
        assert!(cache.get(&ObjectKey::cluster_wide("went")).is_none() && cache.has_synced());
        assert_eq!(["1", "2"].map(|group| names(cache.by_index(group))), [["same"], ["changed"]]);
    }
}
