//! Reports a problem with an object in the log, and as a Warning Event on that object.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::Cluster;
use crate::api::ObjectKey;
use crate::api::event::{LOAD_BALANCER_STUCK, PORT_NOT_ACTIVE};
use crate::runtime::{clock, lock, metrics};

/// If this many Events are waiting to be sent, further ones are only logged.
const BACKLOG: usize = 1024;
/// This is well within the hour after which Kubernetes deletes an Event.
const SAME_MESSAGE_INTERVAL: Duration = Duration::from_secs(600);
const CHANGED_MESSAGE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Events {
    source: EventSource,
    outbox: Option<mpsc::Sender<Event>>,
    unsent: tokio::sync::Mutex<mpsc::Receiver<Event>>,
    recent: Mutex<RecentEvents>,
}

/// The last message for each object UID and reason, so that a retry loop does not emit an Event at every attempt.
#[derive(Default)]
struct RecentEvents(HashMap<(String, &'static str), (Instant, String)>);

impl RecentEvents {
    /// `pause` is how long a changed message must wait.
    fn should_emit(&mut self, uid: &str, reason: &'static str, message: &str, pause: Duration) -> bool {
        let key = (uid.to_owned(), reason);
        if let Some((emitted_at, last_message)) = self.0.get(&key)
            && emitted_at.elapsed() < if last_message == message { SAME_MESSAGE_INTERVAL } else { pause }
        {
            return false;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, (emitted_at, _)| emitted_at.elapsed() < SAME_MESSAGE_INTERVAL);
        }
        self.0.insert(key, (Instant::now(), message.to_owned()));
        true
    }
}

fn count(reason: &str) {
    metrics::WARNINGS.of([reason]).inc();
    match reason {
        LOAD_BALANCER_STUCK => drop(metrics::BALANCER_TIMEOUTS.of([]).inc()),
        PORT_NOT_ACTIVE => drop(metrics::PORT_TIMEOUTS.of([]).inc()),
        _ => {}
    }
}

impl Events {
    pub fn new(enabled: bool, component: &str, host: Option<&str>) -> Self {
        let (outbox, unsent) = mpsc::channel(BACKLOG);
        let source = EventSource { component: Some(component.into()), host: host.map(Into::into) };
        Self { source, outbox: enabled.then_some(outbox), unsent: unsent.into(), recent: Mutex::default() }
    }

    /// Sends the queued Events. This runs separately from the reconcilers, so that no pod waits for an Event to be
    /// written.
    pub async fn run_sender(&self, cluster: &Cluster) -> Infallible {
        let mut unsent = self.unsent.lock().await;
        while let Some(event) = unsent.recv().await {
            if let Err(error) = cluster.create(&event).await {
                debug!("An Event was not recorded. {error}");
            }
        }
        std::future::pending().await
    }

    pub fn warn(&self, about: ObjectReference, reason: &'static str, message: String, request_id: Option<&str>) {
        self.emit(about, reason, message, request_id, CHANGED_MESSAGE_INTERVAL);
    }

    /// Like [`Self::warn`], for a caller that does not try again. A changed message is never held back.
    pub fn warn_once(&self, about: ObjectReference, reason: &'static str, message: String) {
        self.emit(about, reason, message, None, Duration::ZERO);
    }

    fn emit(
        &self,
        about: ObjectReference,
        reason: &'static str,
        message: String,
        request_id: Option<&str>,
        pause: Duration,
    ) {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        let kind = text(&about.kind);
        let object = ObjectKey { namespace: text(&about.namespace), name: text(&about.name) }.to_string();
        // The request id stays out of the Event's message, which would otherwise differ at every attempt.
        let id_suffix = request_id.map(|id| format!(" ({id})")).unwrap_or_default();
        if !lock(&self.recent).should_emit(&text(&about.uid), reason, &message, pause) {
            return debug!(kind, object, reason, request_id, "{kind} {object}: {message}{id_suffix}");
        }
        warn!(kind, object, reason, request_id, "{kind} {object}: {message}{id_suffix}");
        count(reason);
        let Some(outbox) = &self.outbox else { return };
        let now = Some(Time(clock::now()));
        let prefix: String = text(&about.name).chars().take(50).collect();
        let generate_name = Some(format!("{}-", prefix.trim_end_matches('.')));
        // The Events of cluster-scoped objects belong in the `default` namespace.
        let namespace = Some(about.namespace.clone().unwrap_or_else(|| "default".into()));
        let _ = outbox.try_send(Event {
            metadata: ObjectMeta { generate_name, namespace, ..ObjectMeta::default() },
            involved_object: about,
            type_: Some("Warning".into()),
            reason: Some(reason.into()),
            message: Some(message),
            source: Some(self.source.clone()),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_same_problem_is_reported_once_in_ten_minutes() {
        let mut recent = RecentEvents::default();
        assert!(recent.should_emit("a", "Full", "no room", CHANGED_MESSAGE_INTERVAL));
        assert!(recent.should_emit("b", "Full", "no room", CHANGED_MESSAGE_INTERVAL));
        assert!(!recent.should_emit("a", "Full", "still no room", CHANGED_MESSAGE_INTERVAL));
        tokio::time::advance(CHANGED_MESSAGE_INTERVAL).await;
        assert!(!recent.should_emit("a", "Full", "no room", CHANGED_MESSAGE_INTERVAL));
        assert!(recent.should_emit("b", "Full", "still no room", CHANGED_MESSAGE_INTERVAL));
        assert!(recent.should_emit("b", "Full", "no room at all", Duration::ZERO));
        tokio::time::advance(SAME_MESSAGE_INTERVAL).await;
        assert!(recent.should_emit("a", "Full", "no room", CHANGED_MESSAGE_INTERVAL));
    }
}
