//! Watches. Each is a position in its resource's changes, and sleeps until there is a later one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::Kubernetes;
use super::catalog::Resource;
use super::read::Form;
use super::selector::Selector;
use super::status::Status;
use super::store::{Change, Object};

pub struct WatchOptions {
    pub resource: Arc<Resource>,
    pub selector: Selector,
    pub form: Form,
    /// Without one, the watch begins with an `ADDED` event for each object that exists.
    pub from_version: Option<u64>,
    pub timeout: Duration,
    pub allows_bookmarks: bool,
}

struct Watch {
    cluster: Kubernetes,
    options: WatchOptions,
    /// Every change up to this version has been sent, or was not selected.
    position: u64,
    epoch: u64,
    deadline: Instant,
    has_timed_out: bool,
}

pub fn start(cluster: &Kubernetes, options: WatchOptions) -> Body {
    let store = &mut cluster.server().store;
    let position = options.from_version.unwrap_or(store.version);
    if position < store.oldest_version {
        // The real server, too, answers 200 and reports this in the stream.
        let status = Status::expired(format!("too old resource version: {position} ({})", store.oldest_version));
        return event("ERROR", &status.to_json().to_string()).into();
    }
    let existing = options.from_version.is_none().then(|| {
        let selected = store.objects(&options.resource).filter(|object| options.selector.matches(object));
        selected.map(|object| event("ADDED", &options.form.render(object))).collect::<String>()
    });
    let watch = Watch {
        cluster: cluster.clone(),
        position,
        epoch: store.feed(&options.resource).epoch,
        deadline: Instant::now() + options.timeout,
        has_timed_out: false,
        options,
    };
    let changes = stream::unfold(watch, async |mut watch| Some((watch.next_events().await?, watch)));
    Body::from_stream(stream::iter(existing.filter(|it| !it.is_empty())).chain(changes).map(Ok::<_, Infallible>))
}

fn event(kind: &str, object: &str) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}

impl Watch {
    /// Returns one or more lines, or `None` when the watch has ended.
    async fn next_events(&mut self) -> Option<String> {
        while !self.has_timed_out {
            let next_change = {
                let store = &mut self.cluster.server().store;
                let latest = store.version;
                let feed = store.feed(&self.options.resource);
                let visible = feed.held_at.unwrap_or(latest);
                let has_ended = feed.epoch != self.epoch;
                let unsent = feed.after(self.position).iter().take_while(|change| change.version <= visible);
                let unsent = unsent.take_while(|change| !has_ended || change.epoch == self.epoch);
                let mut events: String = unsent.filter_map(|change| self.options.event_for(change)).collect();
                self.position = self.position.max(visible);
                if has_ended {
                    return Some(events).filter(|events| !events.is_empty());
                }
                if Instant::now() >= self.deadline {
                    self.has_timed_out = true;
                    events.extend(self.options.bookmark(self.position));
                }
                if !events.is_empty() {
                    return Some(events);
                }
                feed.next_change()
            };
            // Either way, the next round finds out what there is to do.
            let _ = timeout_at(self.deadline, next_change).await;
        }
        None
    }
}

impl WatchOptions {
    /// An object that enters the selection is added, and one that leaves it is deleted.
    fn event_for(&self, change: &Change) -> Option<String> {
        let selected_before = change.before.as_ref().filter(|before| self.selector.matches(before));
        let is_selected = !change.is_removal && self.selector.matches(&change.after);
        let (kind, object) = match (selected_before, is_selected) {
            (None, false) => return None,
            (None, true) => ("ADDED", change.after.clone()),
            (Some(_), true) => ("MODIFIED", change.after.clone()),
            (Some(_), false) if change.is_removal => ("DELETED", change.after.clone()),
            (Some(before), false) => {
                let mut last_seen = before.value.clone();
                last_seen["metadata"]["resourceVersion"] = change.version.to_string().into();
                ("DELETED", Object::new(last_seen, None))
            }
        };
        Some(event(kind, &self.form.render(&object)))
    }

    /// The real server also sends one every minute. Only the one at the end changes what a client does next.
    fn bookmark(&self, version: u64) -> Option<String> {
        let Resource { api_version, kind, .. } = &*self.resource;
        let object =
            json!({"apiVersion": api_version, "kind": kind, "metadata": {"resourceVersion": version.to_string()}});
        self.allows_bookmarks.then(|| event("BOOKMARK", &self.form.render(&Object::new(object, None))))
    }
}
