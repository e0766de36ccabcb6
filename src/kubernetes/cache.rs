//! All objects of a kind, kept current by one watch and shared by every reader.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::Api;
use kube::runtime::watcher::{self, Event};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tracing::debug;

use super::{Cluster, Error, Object};
use crate::model::ObjectKey;
use crate::runtime::{Backoff, Health};

/// A watch that lasted this long was sound, so its end is no reason to slow down.
const STEADY: Duration = Duration::from_secs(60);
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(2);

pub struct Cache<K> {
    /// What health reports call this watch.
    subject: &'static str,
    state: watch::Sender<State<K>>,
}

struct State<K> {
    objects: HashMap<ObjectKey, Arc<K>>,
    /// A list in progress. Readers keep the old view until it is whole.
    listed: HashMap<ObjectKey, Arc<K>>,
    filled: bool,
    newest_version: u64,
}

/// Orders two copies of an object. 0 if the server's versions are not numbers.
pub fn version_of(object: &impl Object) -> u64 {
    object.meta().resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or_default()
}

impl<K: Object> State<K> {
    /// Returns the keys whose objects have changed.
    fn apply(&mut self, event: Event<K>) -> Vec<ObjectKey> {
        let mut admit = |mut object: K| {
            object.meta_mut().managed_fields = None;
            self.newest_version = self.newest_version.max(version_of(&object));
            (ObjectKey::of(object.meta()), Arc::new(object))
        };
        match event {
            Event::Apply(object) => {
                let (key, object) = admit(object);
                self.objects.insert(key.clone(), object);
                vec![key]
            }
            Event::Delete(object) => {
                let (key, _) = admit(object);
                self.objects.remove(&key);
                vec![key]
            }
            Event::Init => {
                self.listed.clear();
                Vec::new()
            }
            Event::InitApply(object) => {
                self.listed.extend([admit(object)]);
                Vec::new()
            }
            // A list says nothing of what was deleted while we were not watching.
            Event::InitDone => {
                let mut old = std::mem::replace(&mut self.objects, std::mem::take(&mut self.listed));
                self.filled = true;
                let mut changed = Vec::new();
                for (key, new) in &self.objects {
                    if old.remove(key).is_none_or(|old| old.meta().resource_version != new.meta().resource_version) {
                        changed.push(key.clone());
                    }
                }
                changed.extend(old.into_keys());
                changed
            }
        }
    }
}

impl<K: Object> Cache<K> {
    pub fn new(subject: &'static str) -> Self {
        let state = State { objects: HashMap::new(), listed: HashMap::new(), filled: false, newest_version: 0 };
        Self { subject, state: watch::Sender::new(state) }
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<K>> {
        self.state.borrow().objects.get(key).cloned()
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        self.state.borrow().objects.values().cloned().collect()
    }

    pub fn count(&self) -> usize {
        self.state.borrow().objects.len()
    }

    pub fn is_filled(&self) -> bool {
        self.state.borrow().filled
    }

    pub async fn filled(&self) {
        self.until(|state| state.filled).await;
    }

    /// Waits a moment for our own write to come back, so that the next pass does not repeat it.
    pub async fn catch_up_with(&self, written: &K) {
        let _ = timeout(CATCH_UP_PATIENCE, self.until(|state| state.newest_version >= version_of(written))).await;
    }

    pub async fn catch_up_with_deletion(&self, deleted: &K) {
        let key = ObjectKey::of(deleted.meta());
        let gone = |state: &State<K>| state.objects.get(&key).is_none_or(|held| held.meta().uid != deleted.meta().uid);
        let _ = timeout(CATCH_UP_PATIENCE, self.until(gone)).await;
    }

    /// Yields at once, and then after each change. Changes that nobody has asked for yet are merged.
    pub fn changes(&self) -> impl futures::Stream<Item = ()> + Send + use<K> {
        let mut receiver = self.state.subscribe();
        receiver.mark_changed();
        futures::stream::unfold(receiver, async |mut receiver| receiver.changed().await.ok().map(|()| ((), receiver)))
    }

    async fn until(&self, condition: impl FnMut(&State<K>) -> bool) {
        // It fails only when the sender is gone, and we hold that.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Keeps the cache current, and calls `changed` for every object that comes, changes or goes.
    pub async fn follow(
        &self,
        cluster: &Cluster,
        selection: watcher::Config,
        health: &Health,
        changed: impl Fn(ObjectKey),
    ) -> Infallible {
        // A watch that is silent for longer than it was asked to last is taken for dead. The server allows 295 s.
        let selection = selection.timeout(cluster.timeout.as_secs().clamp(5, 290) as u32);
        let start = || watcher::watcher(Api::<K>::all(cluster.client.clone()), selection.clone()).boxed();
        let (mut events, mut backoff, mut last_error) = (start(), Backoff::default(), Instant::now());
        loop {
            match events.next().await {
                Some(Ok(event)) => {
                    if matches!(event, Event::InitDone) {
                        health.working(self.subject);
                    }
                    let mut keys = Vec::new();
                    self.state.send_modify(|state| keys = state.apply(event));
                    keys.into_iter().for_each(&changed);
                    continue;
                }
                Some(Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error))) => {
                    health.failing(self.subject, explain::<K>(cluster.connection.explain(&error)));
                    // A resumed watch may stay silent. A new list shows that it works again.
                    events = start();
                }
                Some(Err(error)) => debug!("{} was interrupted and will resume: {error}", self.subject),
                None => events = start(),
            }
            if last_error.elapsed() > STEADY {
                backoff = Backoff::default();
            }
            backoff.sleep().await;
            last_error = Instant::now();
        }
    }
}

fn explain<K: Object>(error: Error) -> String {
    match error {
        Error::NotFound(_) => format!(
            "The cluster does not know {} yet. Start kuryr-controller, or apply `kuryrctl manifests`.",
            K::plural(&())
        ),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::pod::Pod;

    fn pod(name: &str, version: &str) -> Pod {
        crate::testing::from(json!({"metadata": {"name": name, "resourceVersion": version}}))
    }

    #[test]
    fn a_new_list_reports_what_came_changed_and_went_meanwhile() {
        let cache = Cache::<Pod>::new("pods");
        let feed = |event| {
            let mut keys = Vec::new();
            cache.state.send_modify(|state| keys = state.apply(event));
            keys.sort();
            keys.into_iter().map(|key| key.name).collect::<Vec<_>>()
        };
        for name in ["changed", "same", "went"] {
            assert_eq!(feed(Event::Apply(pod(name, "1"))), [name]);
        }
        feed(Event::Init);
        for listed in [pod("came", "3"), pod("changed", "2"), pod("same", "1")] {
            assert!(feed(Event::InitApply(listed)).is_empty());
        }
        assert!(cache.get(&ObjectKey::cluster_wide("went")).is_some() && !cache.is_filled());
        assert_eq!(feed(Event::InitDone), ["came", "changed", "went"]);
        assert!(cache.get(&ObjectKey::cluster_wide("went")).is_none() && cache.is_filled());
    }
}
