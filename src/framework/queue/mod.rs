//! A work queue. It runs passes for many keys at once, but only one at a time for each key, and each key has its own
//! back-off.
//!
//! Keys that are pushed start as soon as `order.rs` allows. Keys that are deferred go into a backlog, which is worked
//! off slowly.

mod order;

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt::Display;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::sync::Mutex;
use std::time::Duration;

use futures::future::OptionFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::time::{DelayQueue, delay_queue};
use tracing::error;

use self::order::{FairOrder, Order};
pub use self::order::{FairnessKey, Priority};
use crate::runtime::{Backoff, lock, metrics};

/// The limit is high because passes mostly wait. OpenStack is protected by the session's own limit on calls.
const MAX_CONCURRENT_PASSES: usize = 256;
/// The backlog has few slots, so that it leaves most of the allowed calls to Kubernetes and OpenStack for keys that are
/// pushed.
const BACKLOG_SLOTS: usize = 2;
/// A backlog slot stays occupied for this many times as long as its pass took. The backlog therefore uses a small part
/// of the API server's capacity, whatever that is, while keys that need no work go through quickly.
const BACKLOG_SLOWDOWN: u32 = 8;
/// The longest time for which a backlog slot stays occupied. A pass that takes longer is waiting for something, and
/// must not hold up the rest.
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    RequeueAfter(Duration),
    Failed,
}

pub struct Queue<K> {
    pushed: Mutex<Inbox<K>>,
    deferred: Mutex<Inbox<K>>,
    wake: Notify,
}

/// The keys that the worker has not picked up yet. Each key is stored only once, so that memory stays bounded even if
/// no worker ever starts.
struct Inbox<K> {
    in_order: Vec<K>,
    held: HashSet<K>,
}

impl<K> Default for Inbox<K> {
    fn default() -> Self {
        Self { in_order: Vec::new(), held: HashSet::new() }
    }
}

impl<K: Clone + Eq + Hash> Inbox<K> {
    fn add(&mut self, key: K) {
        if self.held.insert(key.clone()) {
            self.in_order.push(key);
        }
    }

    fn take(&mut self) -> Vec<K> {
        std::mem::take(self).in_order
    }
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self { pushed: Mutex::default(), deferred: Mutex::default(), wake: Notify::new() }
    }
}

enum Stage {
    Deferred,
    Ready,
    Running { pushed_again: bool },
    Delayed(delay_queue::Key),
}

/// The time during which a key from the backlog counts against [`BACKLOG_SLOTS`].
struct BacklogSlot<K> {
    key: K,
    began: Instant,
    ends: Instant,
}

struct Schedule<K, O> {
    stages: HashMap<K, Stage>,
    backoffs: HashMap<K, Backoff>,
    ready: O,
    /// The deferred keys. It may still list keys that have been pushed since.
    backlog: VecDeque<K>,
    backlog_slots: Vec<BacklogSlot<K>>,
    delayed: DelayQueue<K>,
}

impl<K: Clone + Eq + Hash, O: Order<K>> Schedule<K, O> {
    fn push(&mut self, key: K) {
        match self.stages.get_mut(&key) {
            Some(Stage::Ready) => return self.ready.reconsider(key),
            Some(Stage::Running { pushed_again }) => return *pushed_again = true,
            Some(Stage::Delayed(timer)) => drop(self.delayed.try_remove(timer)),
            Some(Stage::Deferred) | None => {}
        }
        self.make_ready(key);
    }

    fn defer(&mut self, key: K) {
        match self.stages.get_mut(&key) {
            Some(Stage::Deferred | Stage::Ready) => return,
            Some(Stage::Running { pushed_again }) => return *pushed_again = true,
            Some(Stage::Delayed(timer)) => drop(self.delayed.try_remove(timer)),
            None => {}
        }
        self.stages.insert(key.clone(), Stage::Deferred);
        self.backlog.push_back(key);
    }

    fn make_ready(&mut self, key: K) {
        self.stages.insert(key.clone(), Stage::Ready);
        self.ready.add(key);
    }

    fn start_next(&mut self) -> Option<K> {
        let key = self.ready.start_next().or_else(|| self.next_of_backlog())?;
        self.stages.insert(key.clone(), Stage::Running { pushed_again: false });
        Some(key)
    }

    fn next_of_backlog(&mut self) -> Option<K> {
        let now = Instant::now();
        self.backlog_slots.retain(|slot| slot.ends > now);
        while self.backlog_slots.len() < BACKLOG_SLOTS {
            let key = self.backlog.pop_front()?;
            if matches!(self.stages.get(&key), Some(Stage::Deferred)) {
                self.backlog_slots.push(BacklogSlot { key: key.clone(), began: now, ends: now + BACKLOG_TIMEOUT });
                return Some(key);
            }
        }
        None
    }

    fn finish(&mut self, key: K, outcome: Outcome) {
        self.ready.finish(&key);
        if let Some(slot) = self.backlog_slots.iter_mut().find(|slot| slot.key == key) {
            // A timer cannot wait for less than a millisecond.
            let took = Some(slot.began.elapsed()).filter(|took| took.as_millis() > 0).unwrap_or_default();
            slot.ends = slot.ends.min(slot.began + took * BACKLOG_SLOWDOWN);
        }
        let delay = match outcome {
            Outcome::Failed => Some(self.backoffs.entry(key.clone()).or_default().next_delay()),
            Outcome::RequeueAfter(delay) => Some(delay),
            Outcome::Done => None,
        };
        if outcome != Outcome::Failed {
            self.backoffs.remove(&key);
        }
        match (self.stages.remove(&key), delay) {
            (Some(Stage::Running { pushed_again: true }), _) => self.make_ready(key),
            (_, Some(delay)) => drop(self.stages.insert(key.clone(), Stage::Delayed(self.delayed.insert(key, delay)))),
            (_, None) => {}
        }
        // A start queues every object once, and the room for that would otherwise stay taken.
        if self.stages.capacity() > 4 * self.stages.len().max(MAX_CONCURRENT_PASSES) {
            self.stages.shrink_to_fit();
            self.backlog.shrink_to_fit();
            self.ready.shrink_to_fit();
        }
    }
}

impl<K: Clone + Eq + Hash + Display> Queue<K> {
    /// Asks for a pass over `key` that starts after now.
    pub fn push(&self, key: K) {
        lock(&self.pushed).add(key);
        self.wake.notify_one();
    }

    /// Asks for a pass at low priority, for one of many keys that have not changed. Keys that are pushed go first.
    pub fn defer(&self, key: K) {
        lock(&self.deferred).add(key);
        self.wake.notify_one();
    }

    /// Runs passes until `stopping` is cancelled, and then lets the running ones finish. `name` labels the queue's
    /// metrics.
    pub async fn run<F: Future<Output = Outcome>>(
        &self,
        name: &str,
        stopping: &CancellationToken,
        pass: impl Fn(K) -> F,
    ) {
        self.run_in_order(VecDeque::new(), name, stopping, pass).await;
    }

    /// Works like [`Self::run`], for passes that are expensive for OpenStack. Only a few run at once, in order of
    /// priority, and namespaces take turns.
    pub async fn run_fairly<F: Future<Output = Outcome>>(
        &self,
        name: &str,
        stopping: &CancellationToken,
        fairness_key: impl Fn(&K) -> FairnessKey,
        pass: impl Fn(K) -> F,
    ) {
        self.run_in_order(FairOrder::new(fairness_key), name, stopping, pass).await;
    }

    async fn run_in_order<F: Future<Output = Outcome>>(
        &self,
        order: impl Order<K>,
        name: &str,
        stopping: &CancellationToken,
        pass: impl Fn(K) -> F,
    ) {
        let gauges = ["waiting", "running", "failing"].map(|state| metrics::QUEUE_DEPTH.of([name, state]));
        let mut schedule = Schedule {
            stages: HashMap::new(),
            backoffs: HashMap::new(),
            ready: order,
            backlog: VecDeque::new(),
            backlog_slots: Vec::new(),
            delayed: DelayQueue::new(),
        };
        let mut running = FuturesUnordered::new();
        loop {
            let pushed = lock(&self.pushed).take();
            let deferred = lock(&self.deferred).take();
            pushed.into_iter().for_each(|key| schedule.push(key));
            deferred.into_iter().for_each(|key| schedule.defer(key));
            while running.len() < MAX_CONCURRENT_PASSES
                && let Some(key) = schedule.start_next()
            {
                running.push(AssertUnwindSafe(pass(key.clone())).catch_unwind().map(|outcome| (key, outcome)));
            }
            let waiting = schedule.ready.waiting() + schedule.backlog.len();
            for (gauge, depth) in gauges.iter().zip([waiting, running.len(), schedule.backoffs.len()]) {
                gauge.set(metrics::count(depth));
            }
            let next_free_slot = schedule.backlog_slots.iter().map(|slot| slot.ends).min();
            tokio::select! {
                Some(()) = OptionFuture::from(next_free_slot.map(sleep_until)) => {
                    schedule.backlog_slots.retain(|slot| Some(slot.ends) > next_free_slot);
                }
                () = stopping.cancelled() => break,
                () = self.wake.notified() => {}
                Some(expired) = schedule.delayed.next() => schedule.make_ready(expired.into_inner()),
                Some((key, outcome)) = running.next() => {
                    let outcome = outcome.inspect_err(|_| error!("{key} has hit a bug in Kuryr. Please report it."));
                    schedule.finish(key, outcome.unwrap_or(Outcome::Failed));
                }
            }
        }
        while running.next().await.is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use tokio::time::sleep;

    use super::*;

    /// Runs passes of one second for a minute, and returns the key and the starting second of each.
    async fn passes(queue: &Queue<&'static str>, outcome: impl Fn(&str) -> Outcome) -> Vec<(&'static str, u64)> {
        let log = RefCell::new(Vec::new());
        let began = Instant::now();
        let stopping = CancellationToken::new();
        let pass = async |key| {
            log.borrow_mut().push((key, began.elapsed().as_secs()));
            sleep(Duration::from_secs(1)).await;
            outcome(key)
        };
        tokio::join!(queue.run("test", &stopping, pass), sleep(Duration::from_secs(60)).map(|()| stopping.cancel()));
        log.into_inner()
    }

    #[test]
    fn with_no_worker_each_key_is_held_once() {
        let queue = Queue::default();
        for key in ["b", "a"].repeat(1000) {
            queue.push(key);
            queue.defer(key);
        }
        assert_eq!([lock(&queue.pushed).take(), lock(&queue.deferred).take()], [["b", "a"]; 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn many_keys_in_one_namespace_do_not_delay_a_key_of_another() {
        let queue = Queue::default();
        let began = Instant::now();
        let stopping = CancellationToken::new();
        (1..=300).for_each(|key| queue.push(key));
        let fairness_key = |key: &u32| FairnessKey { priority: Priority::High, namespace: key.min(&1).to_string() };
        let pass = async |key| {
            if key == 0 {
                assert_eq!(began.elapsed(), Duration::from_millis(500));
                stopping.cancel();
            }
            sleep(Duration::from_secs(1)).await;
            Outcome::Done
        };
        let later = sleep(Duration::from_millis(500)).map(|()| queue.push(0));
        let work =
            tokio::time::timeout(Duration::from_secs(2), queue.run_fairly("test", &stopping, fairness_key, pass));
        assert_eq!(tokio::join!(work, later).0, Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn pushes_merge_and_one_during_a_pass_causes_another_after_it() {
        let queue = Queue::default();
        ["a", "a", "b"].into_iter().for_each(|key| queue.push(key));
        let later = sleep(Duration::from_millis(500)).map(|()| queue.push("a"));
        let (log, ()) = tokio::join!(passes(&queue, |_| Outcome::Done), later);
        assert_eq!(log, [("a", 0), ("b", 0), ("a", 1)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlog_is_worked_two_at_a_time_and_a_push_overtakes_it() {
        let queue = Queue::default();
        ["a", "b", "c", "d", "e", "f"].into_iter().for_each(|key| queue.defer(key));
        let later = sleep(Duration::from_millis(500)).map(|()| ["new", "d"].map(|key| queue.push(key)));
        let (log, _) = tokio::join!(passes(&queue, |_| Outcome::Done), later);
        assert_eq!(log, [("a", 0), ("b", 0), ("new", 0), ("d", 0), ("c", 1), ("e", 1), ("f", 2)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlog_pauses_in_proportion_to_what_its_passes_cost() {
        for (cost, expected) in [(0, [0; 5]), (10, [0, 0, 80, 80, 160]), (500, [0, 0, 1000, 1000, 2000])] {
            let queue = Queue::default();
            let began = Instant::now();
            let stopping = CancellationToken::new();
            let starts = RefCell::new(Vec::new());
            (0..5).for_each(|key| queue.defer(key));
            let pass = async |key| {
                starts.borrow_mut().push(began.elapsed().as_millis());
                sleep(Duration::from_millis(cost)).await;
                if key == 4 {
                    stopping.cancel();
                }
                Outcome::Done
            };
            queue.run("test", &stopping, pass).await;
            assert_eq!(starts.into_inner(), expected, "with passes of {cost} ms");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn passes_that_hang_do_not_hold_up_the_backlog() {
        let queue = Queue::default();
        let began = Instant::now();
        let stopping = CancellationToken::new();
        ["hangs", "hangs too", "last"].into_iter().for_each(|key| queue.defer(key));
        let pass = async |key| {
            if key == "last" {
                stopping.cancel();
            }
            tokio::time::timeout(Duration::from_secs(60), stopping.cancelled()).await.ok();
            Outcome::Done
        };
        queue.run("test", &stopping, pass).await;
        assert_eq!(began.elapsed(), BACKLOG_TIMEOUT);
    }

    #[tokio::test(start_paused = true)]
    async fn a_push_ends_a_requeue_delay() {
        let queue = Queue::default();
        queue.push("a");
        let later = sleep(Duration::from_secs(5)).map(|()| queue.push("a"));
        let (log, ()) = tokio::join!(passes(&queue, |_| Outcome::RequeueAfter(Duration::from_secs(40))), later);
        assert_eq!(log, [("a", 0), ("a", 5), ("a", 46)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_that_fails_or_panics_backs_off_alone() {
        let queue = Queue::default();
        ["fails", "panics", "works"].into_iter().for_each(|key| queue.push(key));
        let log = passes(&queue, |key| match key {
            "fails" => Outcome::Failed,
            "panics" => std::panic::resume_unwind(Box::new("bug")),
            _ => Outcome::Done,
        })
        .await;
        let count = |wanted| log.iter().filter(|(key, _)| *key == wanted).count();
        assert!((7..=11).contains(&count("fails")) && (7..=11).contains(&count("panics")), "{log:?}");
        assert_eq!(count("works"), 1);
    }
}
