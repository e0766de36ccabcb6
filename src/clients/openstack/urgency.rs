//! Gives priority to urgent work, such as restricting a pod's traffic for a NetworkPolicy. Its calls go first, and
//! writes that can wait are held back.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::Neutron;
use crate::runtime::lock;

/// If urgent work never stops, other writes are held back for this long, then allowed for as long, and so on.
const LONGEST_HOLD: Duration = Duration::from_secs(10);

tokio::task_local! {
    static PRIORITY: Priority;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Ordinary,
    Urgent,
}

impl Priority {
    pub fn of_caller() -> Self {
        PRIORITY.try_with(|priority| *priority).unwrap_or(Self::Ordinary)
    }
}

impl Neutron {
    /// Runs `work` with its calls ahead of all others. Meanwhile, other writes to security groups are held back. So are
    /// writes to Octavia, because Octavia calls Neutron for each of them.
    pub async fn urgently<T>(&self, work: impl Future<Output = T>) -> T {
        self.session.urgent_work.run(work).await
    }
}

#[derive(Default)]
pub struct UrgentWork(Mutex<Option<Period>>);

/// A period in which at least one piece of urgent work has been running at all times.
#[derive(Clone)]
struct Period {
    began: Instant,
    running: usize,
    ended: CancellationToken,
}

/// This guard marks the work as ended even if its future is dropped.
struct Running<'a>(&'a UrgentWork);

impl UrgentWork {
    async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let begin = || Period { began: Instant::now(), running: 0, ended: CancellationToken::new() };
        lock(&self.0).get_or_insert_with(begin).running += 1;
        let _running = Running(self);
        PRIORITY.scope(Priority::Urgent, work).await
    }

    /// Waits until the urgent work has ended, but for no longer than `max_delay` or the rest of the current hold.
    pub async fn wait_until_idle(&self, max_delay: Duration) {
        let Some(Period { began, ended, .. }) = lock(&self.0).clone() else { return };
        let holds_passed = began.elapsed().div_duration_f64(LONGEST_HOLD) as u32;
        if holds_passed.is_multiple_of(2) && !max_delay.is_zero() {
            let rest_of_hold = (LONGEST_HOLD * (holds_passed + 1)).saturating_sub(began.elapsed());
            let _ = timeout(rest_of_hold.min(max_delay), ended.cancelled()).await;
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let last = lock(&self.0.0).take_if(|period| {
            period.running -= 1;
            period.running == 0
        });
        if let Some(period) = last {
            period.ended.cancel();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures::FutureExt;
    use tokio::time::sleep;

    use super::*;

    async fn seconds_held(work: &UrgentWork, from_second: u64) -> u64 {
        sleep(Duration::from_secs(from_second)).await;
        let began = Instant::now();
        work.wait_until_idle(Duration::MAX).await;
        began.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn others_wait_until_the_last_urgent_work_has_ended() {
        let work = UrgentWork::default();
        let lasting = |seconds| work.run(sleep(Duration::from_secs(seconds)));
        let ((), (), during, after) =
            tokio::join!(lasting(2), lasting(4), seconds_held(&work, 1), seconds_held(&work, 5));
        assert_eq!((during, after), (3, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn endless_urgent_work_leaves_others_half_of_the_time() {
        let work = UrgentWork::default();
        let mut endless = Box::pin(work.run(pending::<()>()));
        assert!((&mut endless).now_or_never().is_none());
        let held = futures::future::join_all([1, 9, 11, 19, 24].map(|second| seconds_held(&work, second))).await;
        assert_eq!(held, [9, 1, 0, 0, 6]);
        sleep(Duration::from_secs(10)).await;
        let began = Instant::now();
        work.wait_until_idle(Duration::from_secs(1)).await;
        assert_eq!(began.elapsed(), Duration::from_secs(1));
        drop(endless);
        assert_eq!(seconds_held(&work, 15).await, 0);
    }
}
