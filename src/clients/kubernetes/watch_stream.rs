//! A watch of one kind. It resumes when a request ends, and starts over with a new list when it fails or stalls.

use std::collections::HashSet;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::client::Body;
use kube::runtime::watcher;
use kube::runtime::watcher::Event;
use kube::{Api, Client, Resource};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::debug;

use super::watched::Watched;
use super::{Cluster, Error, Object};
use crate::api::ObjectKey;
use crate::runtime::{Backoff, Health};

/// A watch that has run this long without an error was healthy, so the next error starts a fresh backoff.
const BACKOFF_RESET_INTERVAL: Duration = Duration::from_secs(60);
/// How long a request may stay silent after it should have ended. One second later, kube would silently repeat it.
const STALL_GRACE_PERIOD: Duration = Duration::from_secs(4);

/// How often to check whether the cluster has started to serve an optional kind.
const MISSING_KIND_INTERVAL: Duration = Duration::from_secs(20);

type Events<K> = BoxStream<'static, watcher::Result<Event<K>>>;

pub struct WatchStream<K> {
    cluster: Cluster,
    selection: watcher::Config,
    /// The server is asked to end each watch request after this time.
    request_timeout: Duration,
    subject: &'static str,
    health: Health,
    events: Option<Events<K>>,
    /// When the latest request was sent. A watch without events shows that it is alive only by ending on time.
    last_request: watch::Sender<Instant>,
    last_activity: Instant,
    /// How often the watch has stalled since it last delivered a change or ended on time. A successful list does not
    /// reset this.
    stalls: u32,
    is_listed: bool,
    backoff: Backoff,
    retry_at: Option<Instant>,
    last_error: Instant,
    /// This is tracked only for an optional kind.
    existing: Option<Existing>,
    /// A missing kind is reported as an empty list. This holds that list's `InitDone` for the next call.
    pending: Option<Event<K>>,
}

/// The objects that the watch has reported and has not seen deleted. While there are any, a 404 is treated as an error
/// and not as a missing kind.
#[derive(Default)]
struct Existing {
    keys: HashSet<ObjectKey>,
    in_new_list: HashSet<ObjectKey>,
}

impl Existing {
    fn update<K: Object>(&mut self, event: &Event<K>) {
        match event {
            Event::Apply(object) => drop(self.keys.insert(ObjectKey::of(&object.object_meta()))),
            Event::Delete(object) => drop(self.keys.remove(&ObjectKey::of(&object.object_meta()))),
            Event::Init => self.in_new_list.clear(),
            Event::InitApply(object) => drop(self.in_new_list.insert(ObjectKey::of(&object.object_meta()))),
            Event::InitDone => self.keys = std::mem::take(&mut self.in_new_list),
        }
    }
}

impl<K: Object> WatchStream<K> {
    pub fn new(cluster: &Cluster, selection: watcher::Config, subject: &'static str, health: &Health) -> Self {
        // The timeout of a watch must stay below 295 s.
        let seconds = cluster.timeout.as_secs().clamp(5, 290);
        let now = Instant::now();
        Self {
            cluster: cluster.clone(),
            selection: selection.timeout(seconds as u32),
            request_timeout: Duration::from_secs(seconds),
            subject,
            health: health.clone(),
            events: None,
            last_request: watch::Sender::new(now),
            last_activity: now,
            stalls: 0,
            is_listed: false,
            backoff: Backoff::default(),
            retry_at: None,
            last_error: now,
            existing: None,
            pending: None,
        }
    }

    pub fn optional(self, is_optional: bool) -> Self {
        Self { existing: is_optional.then(Existing::default), ..self }
    }

    fn start(&mut self) -> Events<K> {
        let client = self.cluster.client.clone();
        let last_request = self.last_request.clone();
        let send = move |request: http::Request<Body>| {
            last_request.send_replace(Instant::now());
            let client = client.clone();
            async move { client.send(request).await }
        };
        self.last_request.send_replace(Instant::now());
        self.is_listed = false;
        let api = Api::<Watched<K>>::all(Client::new(tower::service_fn(send), "default"));
        watcher::watcher(api, self.selection.clone()).map_ok(Watched::unwrap_event).boxed()
    }

    /// Returns the next event. This is cancel-safe: dropping the future loses no event.
    pub async fn next(&mut self) -> Event<K> {
        if let Some(event) = self.pending.take() {
            return event;
        }
        loop {
            if let Some(until) = self.retry_at {
                sleep_until(until).await;
                self.retry_at = None;
                self.last_activity = Instant::now();
            }
            if self.events.is_none() {
                self.events = Some(self.start());
            }
            let mut requests = self.last_request.subscribe();
            let Some(events) = &mut self.events else { continue };
            let requested_at = *requests.borrow();
            let next = tokio::select! {
                biased;
                next = events.next() => next,
                _ = requests.changed() => {
                    if self.is_listed && requested_at.elapsed() >= self.request_timeout {
                        self.mark_alive();
                    }
                    continue;
                }
                () = sleep_until((requested_at + self.request_timeout).max(self.last_activity) + STALL_GRACE_PERIOD) => {
                    self.stalls = self.stalls.saturating_add(1);
                    let cause = "A watch of the Kubernetes API has gone silent, and all that it covers is listed \
                                 again. Check the network and any proxy on the way to the API server.";
                    self.fail(cause.into());
                    continue;
                }
            };
            match next {
                Some(Ok(event)) => {
                    self.record_event(&event);
                    return event;
                }
                Some(Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error))) => {
                    match self.cluster.connection.explain(&error) {
                        Error::NotFound(_) if self.existing.as_ref().is_some_and(|it| it.keys.is_empty()) => {
                            self.health.working(self.subject);
                            self.events = None;
                            self.pending = Some(Event::InitDone);
                            self.retry_at = Some(Instant::now() + MISSING_KIND_INTERVAL);
                            return Event::Init;
                        }
                        Error::NotFound(_) if self.existing.is_some() => self.fail(format!(
                            "The API server answers 404 for {}, and those that it last listed stay in force. If the \
                             cluster no longer has that kind, restart kuryr-controller.",
                            K::Kind::plural(&())
                        )),
                        error => self.fail(explain::<K>(error)),
                    }
                }
                Some(Err(error)) => {
                    debug!("{} was interrupted and will resume: {error}", self.subject);
                    self.back_off();
                }
                None => self.events = None,
            }
        }
    }

    fn record_event(&mut self, event: &Event<K>) {
        self.last_activity = Instant::now();
        self.existing.iter_mut().for_each(|existing| existing.update(event));
        match event {
            Event::Apply(_) | Event::Delete(_) => self.mark_alive(),
            Event::InitDone => {
                self.is_listed = true;
                // If watches stall repeatedly, a successful list is not enough to count as healthy.
                if self.stalls < 2 {
                    self.health.working(self.subject);
                }
            }
            Event::Init | Event::InitApply(_) => {}
        }
    }

    fn mark_alive(&mut self) {
        if std::mem::take(&mut self.stalls) > 0 {
            self.health.working(self.subject);
        }
    }

    /// Reports the failure and starts over with a new list. A resumed watch might stay silent, and so would not show
    /// that it works again.
    fn fail(&mut self, cause: String) {
        self.health.failing(self.subject, cause);
        self.events = None;
        self.back_off();
    }

    fn back_off(&mut self) {
        if self.last_error.elapsed() > BACKOFF_RESET_INTERVAL {
            self.backoff = Backoff::default();
        }
        self.last_error = Instant::now() + self.backoff.next_delay();
        self.retry_at = Some(self.last_error);
    }
}

fn explain<K: Object>(error: Error) -> String {
    match error {
        Error::NotFound(_) => format!(
            "The cluster does not know {} yet. Start kuryr-controller, or apply `kuryrctl manifests`.",
            K::Kind::plural(&())
        ),
        other => other.to_string(),
    }
}
