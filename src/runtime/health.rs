//! One account of what is wrong, shown alike in the log, in `systemctl status` and at `/ready`.

use std::collections::BTreeMap;
use std::fmt::Display;

use tokio::sync::watch;
use tracing::{info, warn};

#[derive(Clone, Default)]
pub struct Health(watch::Sender<State>);

#[derive(Default)]
pub(super) struct State {
    /// What the service does. `None` until it has started.
    summary: Option<String>,
    errors: BTreeMap<&'static str, String>,
    is_unlogged: bool,
}

impl State {
    fn error(&self) -> Option<String> {
        if self.errors.is_empty() {
            return self.summary.is_none().then(|| "Starting".into());
        }
        // Each watch of an unreachable API server reports the same.
        let mut causes: Vec<_> = self.errors.values().map(String::as_str).collect();
        causes.dedup();
        Some(causes.join(" "))
    }

    pub(super) fn has_started(&self) -> bool {
        self.summary.is_some()
    }

    pub(super) fn status_line(&self) -> String {
        self.error().or_else(|| self.summary.clone()).unwrap_or_default().replace('\n', " ")
    }
}

impl Health {
    /// For work whose trouble somebody else reports.
    pub fn unlogged() -> Self {
        Self(watch::Sender::new(State { is_unlogged: true, ..State::default() }))
    }

    /// Reports that `subject` does not work. It is logged when the cause changes, not at every attempt.
    pub fn failing(&self, subject: &'static str, cause: impl Display) {
        let cause = cause.to_string();
        self.0.send_if_modified(|state| {
            if !state.is_unlogged && !state.errors.values().any(|known| *known == cause) {
                warn!("{cause}");
            }
            state.errors.insert(subject, cause.clone()) != Some(cause)
        });
    }

    pub fn working(&self, subject: &'static str) {
        if self.0.send_if_modified(|state| state.errors.remove(subject).is_some() && !state.is_unlogged) {
            info!("{subject} works again");
        }
    }

    /// For a subject that has ceased to matter, whether or not it works.
    pub fn forget(&self, subject: &'static str) {
        self.0.send_if_modified(|state| state.errors.remove(subject).is_some());
    }

    pub fn note(&self, subject: &'static str, error: Option<impl Display>) {
        match error {
            Some(cause) => self.failing(subject, cause),
            None => self.working(subject),
        }
    }

    /// Says what the service is doing, and thereby that it has started.
    pub fn serving(&self, summary: String) {
        self.0.send_if_modified(|state| state.summary.replace(summary.clone()) != Some(summary));
    }

    pub fn error(&self) -> Option<String> {
        self.0.borrow().error()
    }

    pub fn status_line(&self) -> String {
        self.0.borrow().status_line()
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<State> {
        self.0.subscribe()
    }
}
