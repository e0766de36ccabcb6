//! Limits how many calls are in flight, and lets urgent calls go first. The limit can change while calls are running.

use std::sync::Mutex;

use tokio::sync::{Semaphore, SemaphorePermit};

use super::urgency::Priority;
use crate::runtime::lock;

/// While calls of both priorities are waiting, this many urgent calls go for each ordinary one.
const URGENT_RATIO: usize = 3;

pub struct ConcurrencyLimit {
    free: Semaphore,
    size: Mutex<Size>,
    /// Each priority has its own queue. Only the calls at its head wait for `free`, which serves them in order.
    head_of_ordinary: Semaphore,
    head_of_urgent: Semaphore,
}

struct Size {
    limit: usize,
    /// The number of permits that exist. After `limit` is lowered, this stays above it until enough calls have ended.
    issued: usize,
}

pub struct Permit<'a> {
    limit: &'a ConcurrencyLimit,
    held: Option<SemaphorePermit<'a>>,
}

impl ConcurrencyLimit {
    pub fn new(limit: usize) -> Self {
        Self {
            free: Semaphore::new(limit),
            size: Mutex::new(Size { limit, issued: limit }),
            head_of_ordinary: Semaphore::new(1),
            head_of_urgent: Semaphore::new(URGENT_RATIO),
        }
    }

    pub async fn acquire(&self, priority: Priority) -> Permit<'_> {
        let head = match priority {
            Priority::Ordinary => &self.head_of_ordinary,
            Priority::Urgent => &self.head_of_urgent,
        };
        // Acquiring cannot fail, because nothing closes the semaphores.
        let _at_head = head.acquire().await;
        Permit { limit: self, held: self.free.acquire().await.ok() }
    }

    pub fn set_limit(&self, limit: usize) {
        let mut size = lock(&self.size);
        self.free.add_permits(limit.saturating_sub(size.issued));
        let issued = size.issued.max(limit);
        *size = Size { limit, issued: issued - self.free.forget_permits(issued - limit) };
    }

    /// Returns the largest number of calls that can be in flight at the moment.
    pub fn issued(&self) -> usize {
        lock(&self.size).issued
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let mut size = lock(&self.limit.size);
        if let Some(surplus) = self.held.take_if(|_| size.issued > size.limit) {
            surplus.forget();
            size.issued -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::Priority::{Ordinary, Urgent};
    use super::*;

    #[tokio::test]
    async fn urgent_calls_overtake_the_waiting_ones_without_starving_them() {
        let limit = ConcurrencyLimit::new(1);
        let order = Mutex::new(String::new());
        let call = async |name: char| {
            let _permit = limit.acquire(if name.is_uppercase() { Urgent } else { Ordinary }).await;
            lock(&order).push(name);
            tokio::task::yield_now().await;
        };
        futures::future::join_all("abcdeABCDEFG".chars().map(call)).await;
        assert_eq!(*lock(&order), "abABCcDEFdGe");
    }

    #[tokio::test]
    async fn a_lower_limit_holds_as_calls_end_and_a_higher_one_at_once() {
        let limit = ConcurrencyLimit::new(3);
        let first = limit.acquire(Ordinary).await;
        let second = limit.acquire(Ordinary).await;
        limit.set_limit(1);
        assert_eq!(limit.issued(), 2);
        drop(first);
        assert_eq!(limit.issued(), 1);
        assert!(limit.acquire(Ordinary).now_or_never().is_none());
        limit.set_limit(2);
        assert!(limit.acquire(Ordinary).now_or_never().is_some());
        drop(second);
        assert_eq!(limit.issued(), 2);
    }
}
