//! A watch of one kind. It resumes when a request ends, and starts over with a new list when it fails or stalls.

use std::collections::HashSet;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::client::Body;
use kube::runtime::watcher;
use kube::runtime::watcher::Event;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::debug;

use super::{Cluster, Error, Object};
use crate::api::ObjectKey;
use crate::runtime::{Backoff, Health};

/// A watch that has run this long without an error was healthy, so the next error starts a fresh backoff.
const STEADY: Duration = Duration::from_secs(60);
/// How long a request may stay silent after it should have ended. One second later, kube would silently repeat it.
const OVERDUE: Duration = Duration::from_secs(4);

/// How often to check whether the cluster has started to serve an optional kind.
const UNDEFINED_PAUSE: Duration = Duration::from_secs(20);

type Events<K> = BoxStream<'static, watcher::Result<Event<K>>>;

pub struct Feed<K> {
    cluster: Cluster,
    selection: watcher::Config,
    /// The server is asked to end each watch request after this time.
    lasting: Duration,
    subject: &'static str,
    health: Health,
    events: Option<Events<K>>,
    /// When the latest request was sent. A watch without events shows that it is alive only by ending on time.
    asked: watch::Sender<Instant>,
    heard: Instant,
    /// How often the watch has stalled since it last delivered a change or ended on time. A successful list does not
    /// reset this.
    deaths: u32,
    is_listed: bool,
    backoff: Backoff,
    resting_until: Option<Instant>,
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
    shown: HashSet<ObjectKey>,
    in_new_list: HashSet<ObjectKey>,
}

impl Existing {
    fn note<K: Object>(&mut self, event: &Event<K>) {
        match event {
            Event::Apply(object) => drop(self.shown.insert(ObjectKey::of(object.meta()))),
            Event::Delete(object) => drop(self.shown.remove(&ObjectKey::of(object.meta()))),
            Event::Init => self.in_new_list.clear(),
            Event::InitApply(object) => drop(self.in_new_list.insert(ObjectKey::of(object.meta()))),
            Event::InitDone => self.shown = std::mem::take(&mut self.in_new_list),
        }
    }
}

impl<K: Object> Feed<K> {
    pub fn new(cluster: &Cluster, selection: watcher::Config, subject: &'static str, health: &Health) -> Self {
        // The timeout of a watch must stay below 295 s.
        let seconds = cluster.timeout.as_secs().clamp(5, 290);
        let now = Instant::now();
        Self {
            cluster: cluster.clone(),
            selection: selection.timeout(seconds as u32),
            lasting: Duration::from_secs(seconds),
            subject,
            health: health.clone(),
            events: None,
            asked: watch::Sender::new(now),
            heard: now,
            deaths: 0,
            is_listed: false,
            backoff: Backoff::default(),
            resting_until: None,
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
        let last_request = self.asked.clone();
        let send = move |request: http::Request<Body>| {
            last_request.send_replace(Instant::now());
            let client = client.clone();
            async move { client.send(request).await }
        };
        self.asked.send_replace(Instant::now());
        self.is_listed = false;
        watcher::watcher(Api::<K>::all(Client::new(tower::service_fn(send), "default")), self.selection.clone()).boxed()
    }

    /// Returns the next event. This is cancel-safe: dropping the future loses no event.
    pub async fn next(&mut self) -> Event<K> {
        if let Some(event) = self.pending.take() {
            return event;
        }
        loop {
            if let Some(until) = self.resting_until {
                sleep_until(until).await;
                self.resting_until = None;
                self.heard = Instant::now();
            }
            if self.events.is_none() {
                self.events = Some(self.start());
            }
            let mut requests = self.asked.subscribe();
            let Some(events) = &mut self.events else { continue };
            let requested_at = *requests.borrow();
            let next = tokio::select! {
                biased;
                next = events.next() => next,
                _ = requests.changed() => {
                    if self.is_listed && requested_at.elapsed() >= self.lasting {
                        self.show_life();
                    }
                    continue;
                }
                () = sleep_until((requested_at + self.lasting).max(self.heard) + OVERDUE) => {
                    self.deaths = self.deaths.saturating_add(1);
                    let cause = "A watch of the Kubernetes API has gone silent, and all that it covers is listed \
                                 again. Check the network and any proxy on the way to the API server.";
                    self.fail(cause.into());
                    continue;
                }
            };
            match next {
                Some(Ok(event)) => {
                    self.note(&event);
                    return event;
                }
                Some(Err(watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error))) => {
                    match self.cluster.connection.explain(&error) {
                        Error::NotFound(_) if self.existing.as_ref().is_some_and(|it| it.shown.is_empty()) => {
                            self.health.working(self.subject);
                            self.events = None;
                            self.pending = Some(Event::InitDone);
                            self.resting_until = Some(Instant::now() + UNDEFINED_PAUSE);
                            return Event::Init;
                        }
                        Error::NotFound(_) if self.existing.is_some() => self.fail(format!(
                            "The API server answers 404 for {}, and those that it last listed stay in force. If the \
                             cluster no longer has that kind, restart kuryr-controller.",
                            K::plural(&())
                        )),
                        error => self.fail(explain::<K>(error)),
                    }
                }
                Some(Err(error)) => {
                    debug!("{} was interrupted and will resume: {error}", self.subject);
                    self.rest();
                }
                None => self.events = None,
            }
        }
    }

    fn note(&mut self, event: &Event<K>) {
        self.heard = Instant::now();
        self.existing.iter_mut().for_each(|existing| existing.note(event));
        match event {
            Event::Apply(_) | Event::Delete(_) => self.show_life(),
            Event::InitDone => {
                self.is_listed = true;
                // If watches stall repeatedly, a successful list is not enough to count as healthy.
                if self.deaths < 2 {
                    self.health.working(self.subject);
                }
            }
            Event::Init | Event::InitApply(_) => {}
        }
    }

    fn show_life(&mut self) {
        if std::mem::take(&mut self.deaths) > 0 {
            self.health.working(self.subject);
        }
    }

    /// Reports the failure and starts over with a new list. A resumed watch might stay silent, and so would not show
    /// that it works again.
    fn fail(&mut self, cause: String) {
        self.health.failing(self.subject, cause);
        self.events = None;
        self.rest();
    }

    fn rest(&mut self) {
        if self.last_error.elapsed() > STEADY {
            self.backoff = Backoff::default();
        }
        self.last_error = Instant::now() + self.backoff.pause();
        self.resting_until = Some(self.last_error);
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
