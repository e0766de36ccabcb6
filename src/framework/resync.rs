//! The timer for periodic comparisons with OpenStack, which has no watch that would tell us of a change.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

/// The shortest time between two resyncs. Failures come in bursts, and each of them may ask for one.
pub const MIN_RESYNC_INTERVAL: Duration = Duration::from_secs(3);

pub struct Resync {
    interval: Duration,
    started: Instant,
}

impl Resync {
    pub fn every(interval: Duration) -> Self {
        Self { interval, started: Instant::now() }
    }

    pub fn restart(&mut self) {
        self.started = Instant::now();
    }

    pub fn is_due(&self) -> bool {
        self.started.elapsed() >= self.interval
    }

    /// Waits for what is left of the interval.
    pub async fn due(&self) {
        sleep_until(self.started + self.interval).await;
    }

    /// Waits for a whole interval.
    pub async fn wait(&mut self) {
        self.restart();
        self.due().await;
    }

    /// Waits for a whole interval, unless `request` asks for a resync sooner.
    pub async fn wait_or(&mut self, request: impl Future) {
        self.restart();
        sleep(MIN_RESYNC_INTERVAL.min(self.interval)).await;
        tokio::select! {
            () = self.due() => {}
            _ = request => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_request_cuts_the_interval_short_but_never_below_the_minimum() {
        let mut resync = Resync::every(Duration::from_secs(300));
        let began = Instant::now();
        resync.wait_or(ready(())).await;
        assert_eq!(began.elapsed(), MIN_RESYNC_INTERVAL);
        assert!(!resync.is_due());
        resync.wait_or(pending::<()>()).await;
        assert_eq!(began.elapsed(), MIN_RESYNC_INTERVAL + Duration::from_secs(300));
        assert!(resync.is_due());
    }
}
