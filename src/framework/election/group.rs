//! Membership in a group of controllers that are all active.
//!
//! Each change of the membership is one write of the Lease, which succeeds only on the resource version that was read.
//! A member that has renewed in the meantime is therefore never removed as dead.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{debug, warn};

use super::plan::lease::{RENEWAL, Sighting, TENURE};
use super::plan::membership::{Allotment, allot, vouches_for};
use super::{Election, Interrupted, SUBJECT, key};
use crate::api::membership::{
    Assignment, GROUP, Member, Membership, annotations_for, host_of, membership_in, renewal_annotation,
};
use crate::clients::kubernetes::Error;
use crate::runtime::{clock, lock};

/// The time between two reads of the Lease. Moving a shard to another member takes about three reads.
const ROUND: Duration = Duration::from_millis(400);
/// The time before a retry when another member has written the Lease first.
const AFTER_CONFLICT: Duration = Duration::from_millis(50);
const ATTEMPTS_TO_LEAVE: usize = 5;

/// The work that the membership divides among the controllers.
pub trait Worker {
    /// Returns all shards that this controller may still be working on, and the calls that it may have in flight.
    fn busy(&self) -> Assignment;
    /// Restricts new work to `assignment` from now on.
    fn keep(&self, assignment: &Assignment);
    /// Returns how many times this controller has asked the leader for a resync.
    fn resync_requests(&self) -> u64;
    /// Is called when another member has asked for a resync.
    fn on_resync_request(&self);
}

pub struct Group<'a> {
    election: &'a Election,
    worker: &'a dyn Worker,
    settings: String,
    seen: Mutex<Option<Seen>>,
}

#[derive(Default)]
struct Seen {
    membership: Membership,
    /// For each other member, when we first saw its current renewal time, and whether that was on our first read of the
    /// Lease.
    unchanged: HashMap<String, (Instant, bool)>,
}

impl<'a> Group<'a> {
    pub fn new(election: &'a Election, worker: &'a dyn Worker, settings: String) -> Self {
        Self { election, worker, settings, seen: Mutex::default() }
    }

    /// Returns once we are a member. Until then, it calls `standing_by` with the holder of the Lease.
    pub async fn join(&self, standing_by: impl Fn(&str)) -> Result<(), Interrupted> {
        let election = self.election;
        lock(&election.state).held = None;
        loop {
            let requested_at = Instant::now();
            let outcome = match self.read().await {
                Ok(lease) => election.note_contact(requested_at).map(|()| self.round(lease, requested_at))?.await,
                Err(error) => Err(error),
            };
            let pause = match outcome {
                Ok(other_holder) => {
                    election.health.working(SUBJECT);
                    let Some(holder) = other_holder else { return Ok(()) };
                    standing_by(&holder);
                    ROUND
                }
                Err(error) if error.is_outdated() => AFTER_CONFLICT,
                Err(error) => {
                    election.health.failing(SUBJECT, error);
                    RENEWAL / 2
                }
            };
            sleep(pause).await;
        }
    }

    /// Runs `work` for as long as we are a member. Returns `None` if the membership was lost and `work` was dropped
    /// unfinished.
    pub async fn while_member<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.election.fence(self.stay(), work).await
    }

    /// Renews our entry and follows the other members' changes. Returns when we are no longer a member.
    async fn stay(&self) {
        let mut pause = ROUND;
        while let Some((written, renewed)) = self.election.held() {
            let round = async {
                sleep(pause).await;
                let requested_at = Instant::now();
                // The renewal is a separate write, because on a slow API server a change of the membership may conflict
                // again and again.
                let lease = match renewed.elapsed() >= RENEWAL {
                    false => self.read().await?,
                    true => match self.renew(Some(written)).await {
                        Err(error) if error.is_outdated() => self.renew(self.read().await?).await?,
                        renewed => renewed?,
                    },
                };
                self.round(lease, requested_at).await
            };
            pause = match timeout_at(renewed + TENURE, round).await {
                Ok(Ok(None)) => ROUND,
                Err(_) if self.election.is_in_tenure() => Duration::ZERO,
                Ok(Ok(Some(_))) | Err(_) => return lock(&self.election.state).held = None,
                Ok(Err(error)) if error.is_outdated() => AFTER_CONFLICT,
                Ok(Err(error)) => {
                    debug!("The Lease is not renewed yet. {error}");
                    ROUND
                }
            };
        }
    }

    async fn read(&self) -> Result<Option<Lease>, Error> {
        self.election.briefly(self.election.cluster.get(&key())).await
    }

    /// Removes dead members, updates our own entry, and passes our assignment to the worker. `lease` must have been
    /// read no earlier than `requested_at`. Returns the holder of the Lease if we are not a member.
    async fn round(&self, lease: Option<Lease>, requested_at: Instant) -> Result<Option<String>, Error> {
        let election = self.election;
        let me = self.election.identity();
        let busy = self.worker.busy();
        let (holder, wait) = election.note(lease.as_ref());
        let renewed = election.held().map(|(_, renewed)| renewed);
        let stored = lease.as_ref().and_then(|lease| membership_in(lease.annotations())).filter(|_| holder == GROUP);
        // If somebody has deleted or corrupted the Lease, the members carry on and write back the membership that they
        // last saw.
        let last = || lock(&self.seen).as_ref().map(|seen| seen.membership.clone()).filter(|_| holder == GROUP);
        let Some(mut membership) = stored.clone().or_else(last).or_else(|| wait.is_zero().then(Membership::new)) else {
            return Ok(Some(holder));
        };
        let dead = self.note(&membership, requested_at);
        membership.retain(|identity, _| !dead.contains(identity));
        let was_removed = renewed.is_some() && !vouches_for(&membership, &me, &busy);
        let Some(Allotment { kept, listed }) = allot(&membership, &me, &busy).filter(|_| !was_removed) else {
            return Ok(Some(holder));
        };
        let entry = membership.entry(me).or_default();
        *entry = Member {
            assignment: listed,
            resync_requests: self.worker.resync_requests(),
            settings: self.settings.clone(),
            ..*entry
        };
        let is_due = renewed.is_some_and(|renewed| renewed.elapsed() >= RENEWAL);
        if Some(&membership) != stored.as_ref() || is_due || renewed.is_none() {
            membership.entry(election.identity()).or_default().renewed = clock::now();
            election.take(lease.as_ref(), Some(&membership)).await?;
            self.note(&membership, requested_at);
            for identity in dead {
                warn!("The controller on {:.200} has stopped renewing, and its work is shared out", host_of(&identity));
            }
        }
        self.worker.keep(&kept);
        Ok(None)
    }

    /// Renews our entry, and returns the Lease as it is afterwards. Fails if we have been removed since `lease` was
    /// read or written.
    async fn renew(&self, lease: Option<Lease>) -> Result<Option<Lease>, Error> {
        let election = self.election;
        let name = renewal_annotation(&self.election.identity());
        let Some(last) = lease.as_ref().and_then(|lease| lease.annotations().get(&name)) else { return Ok(lease) };
        let path = format!("/metadata/annotations/{}", name.replace('/', "~1"));
        let sent = Instant::now();
        let now = clock::now();
        let operations = json!([
            {"op": "test", "path": "/spec/holderIdentity", "value": GROUP},
            {"op": "test", "path": path, "value": last},
            {"op": "replace", "path": path, "value": now},
            {"op": "add", "path": "/spec/renewTime", "value": MicroTime(now)},
        ]);
        let written: Lease = election.briefly(election.cluster.edit(&key(), operations)).await?;
        election.note_renewal(written.clone(), sent);
        Ok(Some(written))
    }

    /// Remembers the membership that was read, and passes on requests for a resync. Returns the members that have
    /// stopped renewing.
    fn note(&self, membership: &Membership, requested_at: Instant) -> Vec<String> {
        let candidate = &self.election.candidate;
        let mut seen = lock(&self.seen);
        let mut dead = Vec::new();
        let is_first_read = seen.is_none();
        let before = seen.take().unwrap_or_default();
        let now = seen.insert(Seen { membership: membership.clone(), unchanged: HashMap::new() });
        for (identity, member) in membership.iter().filter(|(identity, _)| **identity != candidate.identity()) {
            let was = before.membership.get(identity);
            if was.map_or(0, |was| was.resync_requests) != member.resync_requests {
                self.worker.on_resync_request();
            }
            let earlier = was.filter(|was| was.renewed == member.renewed).and(before.unchanged.get(identity));
            let (since, is_first) = earlier.copied().unwrap_or((Instant::now(), is_first_read));
            now.unchanged.insert(identity.clone(), (since, is_first));
            let unchanged_for = requested_at.saturating_duration_since(since);
            if candidate.wait(Sighting { holder: identity, seconds: None, unchanged_for, is_first }).is_zero() {
                dead.push(identity.clone());
            }
        }
        dead
    }

    /// Removes our entry, so that the others can take over without waiting. All work must have ended before this is
    /// called.
    pub async fn leave(&self) {
        let election = self.election;
        let attempt = async || {
            let Some(lease) = self.read().await? else { return Ok(()) };
            let mut membership = membership_in(lease.annotations())
                .filter(|_| election.note(Some(&lease)).0 == GROUP)
                .unwrap_or_default();
            if membership.remove(&election.identity()).is_some() {
                let holder = (!membership.is_empty()).then_some(GROUP);
                let annotations = annotations_for(&membership, lease.annotations());
                let changes = json!({"metadata": {"annotations": annotations}, "spec": {"holderIdentity": holder}});
                election.briefly(election.cluster.update(&lease, changes)).await?;
            }
            Ok::<_, Error>(())
        };
        for _ in 0..if election.is_in_tenure() { ATTEMPTS_TO_LEAVE } else { 0 } {
            match attempt().await {
                Err(error) if error.is_outdated() => {}
                Err(error) => return debug!("Our place in the Lease is left to run out. {error}"),
                Ok(()) => return,
            }
        }
    }
}
