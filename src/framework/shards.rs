//! What this controller owns just now. Every pass runs within a share. One that leads alone owns all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::election::Worker;
use super::queue::Outcome;
use crate::api::membership::{Assignment, Shard};
use crate::clients::openstack::Session;
use crate::runtime::{lock, metrics};

/// How long work in hand may keep a share from its next owner. That one takes up whatever is left.
const HANDOVER_GRACE_PERIOD: Duration = Duration::from_secs(5);

pub struct Shards {
    session: Arc<Session>,
    held: Mutex<BTreeMap<Shard, Hold>>,
    /// Gained or given up, and the crew has yet to hear of it.
    moved: Mutex<BTreeSet<Shard>>,
    has_moved: Notify,
    is_lead: watch::Sender<bool>,
    resyncs_requested: AtomicU64,
    resync_requested: watch::Sender<()>,
}

#[derive(Default)]
struct Hold {
    /// Each piece of work in hand has a clone.
    cut_off: Arc<CancellationToken>,
    closed: Option<Instant>,
}

/// The lead's side of [`Shares::request_resync`].
pub struct ResyncRequests(watch::Receiver<()>);

impl ResyncRequests {
    pub async fn next(&mut self) {
        // It fails only when the sender is gone, which outlasts us.
        let _ = self.0.changed().await;
    }
}

impl Shards {
    pub fn new(session: Arc<Session>) -> Self {
        let (held, moved, has_moved, is_lead, resyncs_requested, resync_requested) = Default::default();
        Self { session, held, moved, has_moved, is_lead, resyncs_requested, resync_requested }
    }

    pub fn has(&self, shard: Shard) -> bool {
        self.enter(shard).is_some()
    }

    fn enter(&self, shard: Shard) -> Option<Arc<CancellationToken>> {
        lock(&self.held).get(&shard).filter(|hold| hold.closed.is_none()).map(|hold| hold.cut_off.clone())
    }

    /// `None` if the share is not ours, or had to go before the work had ended.
    pub async fn within<T>(&self, shard: Shard, work: impl Future<Output = T>) -> Option<T> {
        self.enter(shard)?.run_until_cancelled(work).await
    }

    /// Whoever gains a share looks at all of it, so nothing need be remembered of a pass that does not run.
    pub async fn pass(&self, shard: Shard, pass: impl Future<Output = Outcome>) -> Outcome {
        self.within(shard, pass).await.unwrap_or(Outcome::Done)
    }

    /// Does the work once we have the lead, which lasts to the end of the term.
    pub async fn as_lead<T>(&self, work: impl Future<Output = T>) -> T {
        // It fails only when the sender is gone, and we hold that.
        let _ = self.is_lead.subscribe().wait_for(|is_lead| *is_lead).await;
        work.await
    }

    /// The next that are gained or given up.
    pub async fn moved(&self) -> BTreeSet<Shard> {
        self.has_moved.notified().await;
        std::mem::take(&mut *lock(&self.moved))
    }

    /// Asks the lead, which is another, to compare OpenStack with Kubernetes.
    pub fn request_resync(&self) {
        self.resyncs_requested.fetch_add(1, Relaxed);
    }

    pub fn resync_requests(&self) -> ResyncRequests {
        ResyncRequests(self.resync_requested.subscribe())
    }
}

impl Worker for Shards {
    fn busy(&self) -> Assignment {
        Assignment::of(lock(&self.held).keys().copied(), self.session.possible_calls())
    }

    fn keep(&self, assignment: &Assignment) {
        let kept = assignment.shards();
        let mut held = lock(&self.held);
        let mut moved = BTreeSet::new();
        held.retain(|shard, hold| {
            if kept.contains(shard) && hold.closed.is_none() {
                return true;
            }
            if hold.closed.get_or_insert_with(Instant::now).elapsed() >= HANDOVER_GRACE_PERIOD {
                hold.cut_off.cancel();
            }
            let is_in_use = Arc::strong_count(&hold.cut_off) > 1;
            moved.extend((!is_in_use).then_some(*shard));
            is_in_use
        });
        for shard in kept {
            held.entry(shard).or_insert_with(|| {
                moved.insert(shard);
                Hold::default()
            });
        }
        self.session.limit_calls(assignment.calls);
        self.is_lead.send_replace(assignment.lead);
        metrics::SHARDS.of(["nodes"]).set(metrics::count(assignment.nodes.len()));
        metrics::SHARDS.of(["services"]).set(metrics::count(assignment.services.len()));
        if !moved.is_empty() {
            lock(&self.moved).extend(moved);
            self.has_moved.notify_one();
        }
    }

    fn resync_requests(&self) -> u64 {
        self.resyncs_requested.load(Relaxed)
    }

    fn on_resync_request(&self) {
        if self.has(Shard::Lead) {
            self.resync_requested.send_replace(());
        }
    }
}
