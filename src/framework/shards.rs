//! Tracks the shards that this controller owns at the moment, and runs each pass only while it owns the pass's shard. A
//! controller that leads alone owns all of them.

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

/// How long running work may delay the handover of a shard. After that it is cancelled, and the next owner finishes
/// whatever is left.
const HANDOVER_GRACE_PERIOD: Duration = Duration::from_secs(5);

pub struct Shards {
    session: Arc<Session>,
    held: Mutex<BTreeMap<Shard, OwnedShard>>,
    /// The shards that were gained or given up, and that the reconcilers have not been told about yet.
    moved: Mutex<BTreeSet<Shard>>,
    has_moved: Notify,
    is_lead: watch::Sender<bool>,
    resyncs_requested: AtomicU64,
    resync_requested: watch::Sender<()>,
}

#[derive(Default)]
struct OwnedShard {
    /// Each piece of running work holds a clone, so the reference count shows whether the shard is in use.
    cancellation: Arc<CancellationToken>,
    /// When the handover of the shard began. No new work starts after that.
    closed: Option<Instant>,
}

/// The leader's end of [`Shards::request_resync`].
pub struct ResyncRequests(watch::Receiver<()>);

impl ResyncRequests {
    pub async fn next(&mut self) {
        // This fails only if the sender is dropped, and the sender outlives us.
        let _ = self.0.changed().await;
    }
}

impl Shards {
    pub fn new(session: Arc<Session>) -> Self {
        let (held, moved, has_moved, is_lead, resyncs_requested, resync_requested) = Default::default();
        Self { session, held, moved, has_moved, is_lead, resyncs_requested, resync_requested }
    }

    pub fn owns(&self, shard: Shard) -> bool {
        self.enter(shard).is_some()
    }

    fn enter(&self, shard: Shard) -> Option<Arc<CancellationToken>> {
        lock(&self.held).get(&shard).filter(|owned| owned.closed.is_none()).map(|owned| owned.cancellation.clone())
    }

    /// Runs `work` while we own the shard. Returns `None` if we do not own it, or had to give it up before the work
    /// ended.
    pub async fn while_owning<T>(&self, shard: Shard, work: impl Future<Output = T>) -> Option<T> {
        self.enter(shard)?.run_until_cancelled(work).await
    }

    /// Runs `pass` if we own the shard. A pass that does not run counts as done, because whoever gains a shard
    /// reconciles everything in it.
    pub async fn reconcile_if_owned(&self, shard: Shard, pass: impl Future<Output = Outcome>) -> Outcome {
        self.while_owning(shard, pass).await.unwrap_or(Outcome::Done)
    }

    /// Waits until we are the leader, and then runs `work`. A member stays the leader for as long as it stays a member.
    pub async fn as_leader<T>(&self, work: impl Future<Output = T>) -> T {
        // This fails only if the sender is dropped, and `self` holds the sender.
        let _ = self.is_lead.subscribe().wait_for(|is_lead| *is_lead).await;
        work.await
    }

    /// Waits until shards are gained or given up, and returns them.
    pub async fn moved(&self) -> BTreeSet<Shard> {
        self.has_moved.notified().await;
        std::mem::take(&mut *lock(&self.moved))
    }

    /// Asks the leader to compare OpenStack with Kubernetes, if the leader is another controller.
    pub fn request_resync(&self) {
        self.resyncs_requested.fetch_add(1, Relaxed);
    }

    pub fn resync_requests(&self) -> ResyncRequests {
        ResyncRequests(self.resync_requested.subscribe())
    }
}

impl Worker for Shards {
    fn work_in_progress(&self) -> Assignment {
        Assignment::of(lock(&self.held).keys().copied(), self.session.max_calls_in_flight())
    }

    fn set_assignment(&self, assignment: &Assignment) {
        let kept = assignment.shards();
        let mut held = lock(&self.held);
        let mut moved = BTreeSet::new();
        held.retain(|shard, owned| {
            if kept.contains(shard) && owned.closed.is_none() {
                return true;
            }
            if owned.closed.get_or_insert_with(Instant::now).elapsed() >= HANDOVER_GRACE_PERIOD {
                owned.cancellation.cancel();
            }
            let is_in_use = Arc::strong_count(&owned.cancellation) > 1;
            moved.extend((!is_in_use).then_some(*shard));
            is_in_use
        });
        for shard in kept {
            held.entry(shard).or_insert_with(|| {
                moved.insert(shard);
                OwnedShard::default()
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
        if self.owns(Shard::Leader) {
            self.resync_requested.send_replace(());
        }
    }
}
