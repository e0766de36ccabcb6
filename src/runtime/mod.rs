//! What both services need to run under systemd: start-up and shutdown, reloading, logging, health and metrics. It also
//! holds small helpers that every layer uses, such as the clock, backoff and TLS verification.

pub mod clock;
mod health;
pub mod keyed_mutex;
mod logging;
pub mod metrics;
pub mod reload;
mod service;
pub mod tls;
mod transport;
pub mod web;

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{Stream, StreamExt};
use tokio::time::{sleep, timeout};

pub use self::health::Health;
pub use self::keyed_mutex::KeyedMutex;
pub use self::service::{Failure, Process, Reloader, Reloads, Service, main};
pub use self::tls::{Verifier, crypto_provider};
pub use self::transport::{Handler, Transport};
pub use self::web::Scrapes;
use crate::config::{Place, Problem};

const MAX_CREDENTIAL_FILE_SIZE: u64 = 4 << 20;

/// The delays between retries of something that must succeed eventually. They grow to at most 20 s, so that work
/// resumes within that time after an outage.
pub struct Backoff(backon::ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        let growing = ExponentialBuilder::new().with_min_delay(Duration::from_millis(250));
        // Jitter can double each delay, which gives the limit of 20 s.
        Self(growing.with_max_delay(Duration::from_secs(10)).with_jitter().without_max_times().build())
    }
}

impl Backoff {
    pub fn next_delay(&mut self) -> Duration {
        self.0.next().unwrap_or(Duration::MAX)
    }

    pub async fn sleep(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }
}

/// Returns the innermost cause of a network error, because the outer errors say only that a request failed.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// Returns whether a [`root_cause`] says that no trusted authority signed the server's certificate.
pub fn is_untrusted_certificate(cause: &str) -> bool {
    ["UnknownIssuer", "BadSignature", "CaUsedAsEndEntity"].iter().any(|name| cause.contains(name))
}

/// Reads the certificate, key or token file that the option at `place` names.
pub fn read_credential_file(path: &Path, place: &Place) -> Result<Vec<u8>, Problem> {
    let mut content = Vec::new();
    let remedy = "Correct the name, or let this service's user read the file";
    match File::open(path).and_then(|file| file.take(MAX_CREDENTIAL_FILE_SIZE + 1).read_to_end(&mut content)) {
        Err(error) => Err(place.problem(format!("cannot read {}: {error}", path.display()), remedy)),
        Ok(size) if size as u64 > MAX_CREDENTIAL_FILE_SIZE => {
            Err(place.problem(format!("{} is over 4 MiB", path.display()), "Correct the name"))
        }
        Ok(_) => Ok(content),
    }
}

/// Writes a file atomically, so that a reader sees either the old content or the new.
pub fn replace_file(path: &Path, content: &[u8]) -> std::io::Result<()> {
    let unfinished = path.with_added_extension("tmp");
    std::fs::write(&unfinished, content)?;
    std::fs::rename(unfinished, path)
}

/// Yields once immediately, and then after each change. Changes that happen between two polls are merged into one.
pub fn changes<T>(mut receiver: tokio::sync::watch::Receiver<T>) -> impl Stream<Item = ()> {
    receiver.mark_changed();
    futures::stream::unfold(receiver, |mut receiver| async { receiver.changed().await.ok().map(|()| ((), receiver)) })
}

/// Waits until `differs` returns true, but no longer than `limit`. It checks again after each item of `changes`.
pub async fn await_change(changes: &mut (impl Stream + Unpin), limit: Duration, differs: impl Fn() -> bool) {
    let difference = async {
        while !differs() {
            changes.next().await;
            // A large cluster changes all the time, so this pause lets one comparison cover many changes.
            sleep(Duration::from_secs(1)).await;
        }
    };
    let _ = timeout(limit, difference).await;
}

/// Locks a mutex and ignores poisoning. No holder leaves the data half changed, so one panic need not cause another.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_and_stay_within_twenty_seconds() {
        let mut backoff = Backoff::default();
        let pauses: Vec<_> = (0..200).map(|_| backoff.next_delay()).collect();
        assert!(pauses[0] <= Duration::from_millis(500));
        assert!(pauses[10..].iter().all(|pause| (10..=20).contains(&pause.as_secs())));
    }
}
