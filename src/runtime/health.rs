//! Tracks the service's health. The log, `systemctl status` and `/ready` all show the errors that are reported here.

use std::collections::BTreeMap;
use std::fmt::Display;

use tokio::sync::watch;
use tracing::{info, warn};

#[derive(Clone, Default)]
pub struct Health(watch::Sender<State>);

#[derive(Default)]
pub(super) struct State {
    /// A line on what the service is doing. It is `None` until the service has started.
    summary: Option<String>,
    errors: BTreeMap<&'static str, String>,
    is_silent: bool,
}

impl State {
    fn error(&self) -> Option<String> {
        if self.errors.is_empty() {
            return self.summary.is_none().then(|| "Starting".into());
        }
        // When the API server is unreachable, every watch reports the same cause.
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
    /// Returns a `Health` that logs nothing, for work whose errors are reported elsewhere.
    pub fn unlogged() -> Self {
        Self(watch::Sender::new(State { is_silent: true, ..State::default() }))
    }

    /// Reports that `subject` does not work. The cause is logged only when it is new, so that retries do not flood the
    /// log.
    pub fn failing(&self, subject: &'static str, cause: impl Display) {
        let cause = cause.to_string();
        self.0.send_if_modified(|state| {
            if !state.is_silent && !state.errors.values().any(|known| *known == cause) {
                warn!("{cause}");
            }
            state.errors.insert(subject, cause.clone()) != Some(cause)
        });
    }

    pub fn working(&self, subject: &'static str) {
        if self.0.send_if_modified(|state| state.errors.remove(subject).is_some() && !state.is_silent) {
            info!("{subject} works again");
        }
    }

    /// Clears the error of a subject that no longer matters, without logging that it works again.
    pub fn forget(&self, subject: &'static str) {
        self.0.send_if_modified(|state| state.errors.remove(subject).is_some());
    }

    pub fn forget_all(&self) {
        self.0.send_modify(|state| state.errors.clear());
    }

    pub fn note(&self, subject: &'static str, error: Option<impl Display>) {
        match error {
            Some(cause) => self.failing(subject, cause),
            None => self.working(subject),
        }
    }

    /// Sets the line that says what the service is doing. The first call also marks the service as started.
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
