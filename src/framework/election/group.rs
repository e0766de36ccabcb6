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

use super::plan::lease::{LeaseObservation, RENEW_DEADLINE, RENEW_INTERVAL};
use super::plan::membership::{PlannedAssignment, is_still_assigned, plan_assignment};
use super::{Election, Interrupted, SUBJECT, key};
use crate::api::membership::{
    Assignment, GROUP_IDENTITY, Member, Membership, annotations_for, host_of, membership_in, renewal_annotation,
};
use crate::clients::kubernetes::Error;
use crate::runtime::{clock, lock};

/// The time between two reads of the Lease. Moving a shard to another member takes about three reads.
const POLL_INTERVAL: Duration = Duration::from_millis(400);
/// The time before a retry when another member has written the Lease first.
const CONFLICT_RETRY_INTERVAL: Duration = Duration::from_millis(50);
const ATTEMPTS_TO_LEAVE: usize = 5;

/// The work that the membership divides among the controllers.
pub trait Worker {
    /// Returns all shards that this controller may still be working on, and the calls that it may have in flight.
    fn work_in_progress(&self) -> Assignment;
    /// Restricts new work to `assignment` from now on.
    fn set_assignment(&self, assignment: &Assignment);
    /// Returns how many times this controller has asked the leader for a resync.
    fn resync_requests(&self) -> u64;
    /// Is called when another member has asked for a resync.
    fn on_resync_request(&self);
}

pub struct ActiveGroup<'a> {
    election: &'a Election,
    worker: &'a dyn Worker,
    settings: String,
    seen: Mutex<Option<ObservedMembership>>,
}

#[derive(Default)]
struct ObservedMembership {
    membership: Membership,
    /// For each other member, when we first saw its current renewal time, and whether that was on our first read of the
    /// Lease.
    unchanged: HashMap<String, (Instant, bool)>,
}

impl<'a> ActiveGroup<'a> {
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
                Ok(lease) => {
                    election
                        .record_contact(requested_at)
                        .map(|()| self.reconcile_membership(lease, requested_at))?
                        .await
                }
                Err(error) => Err(error),
            };
            let pause = match outcome {
                Ok(other_holder) => {
                    election.health.working(SUBJECT);
                    let Some(holder) = other_holder else { return Ok(()) };
                    standing_by(&holder);
                    POLL_INTERVAL
                }
                Err(error) if error.is_outdated() => CONFLICT_RETRY_INTERVAL,
                Err(error) => {
                    election.health.failing(SUBJECT, error);
                    RENEW_INTERVAL / 2
                }
            };
            sleep(pause).await;
        }
    }

    /// Runs `work` for as long as we are a member. Returns `None` if the membership was lost and `work` was dropped
    /// unfinished.
    pub async fn while_member<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.election.fence(self.maintain_membership(), work).await
    }

    /// Renews our entry and follows the other members' changes. Returns when we are no longer a member.
    async fn maintain_membership(&self) {
        let mut pause = POLL_INTERVAL;
        while let Some((written, renewed)) = self.election.held() {
            let round = async {
                sleep(pause).await;
                let requested_at = Instant::now();
                // The renewal is a separate write, because on a slow API server a change of the membership may conflict
                // again and again.
                let lease = match renewed.elapsed() >= RENEW_INTERVAL {
                    false => self.read().await?,
                    true => match self.renew(Some(written)).await {
                        Err(error) if error.is_outdated() => self.renew(self.read().await?).await?,
                        renewed => renewed?,
                    },
                };
                self.reconcile_membership(lease, requested_at).await
            };
            pause = match timeout_at(renewed + RENEW_DEADLINE, round).await {
                Ok(Ok(None)) => POLL_INTERVAL,
                Err(_) if self.election.is_within_renew_deadline() => Duration::ZERO,
                Ok(Ok(Some(_))) | Err(_) => return lock(&self.election.state).held = None,
                Ok(Err(error)) if error.is_outdated() => CONFLICT_RETRY_INTERVAL,
                Ok(Err(error)) => {
                    debug!("The Lease is not renewed yet. {error}");
                    POLL_INTERVAL
                }
            };
        }
    }

    async fn read(&self) -> Result<Option<Lease>, Error> {
        self.election.with_timeout(self.election.cluster.get(&key())).await
    }

    /// Removes dead members, updates our own entry, and passes our assignment to the worker. `lease` must have been
    /// read no earlier than `requested_at`. Returns the holder of the Lease if we are not a member.
    async fn reconcile_membership(&self, lease: Option<Lease>, requested_at: Instant) -> Result<Option<String>, Error> {
        let election = self.election;
        let me = self.election.identity();
        let busy = self.worker.work_in_progress();
        let (holder, wait) = election.observe(lease.as_ref());
        let renewed = election.held().map(|(_, renewed)| renewed);
        let stored =
            lease.as_ref().and_then(|lease| membership_in(lease.annotations())).filter(|_| holder == GROUP_IDENTITY);
        // If somebody has deleted or corrupted the Lease, the members carry on and write back the membership that they
        // last saw.
        let last =
            || lock(&self.seen).as_ref().map(|seen| seen.membership.clone()).filter(|_| holder == GROUP_IDENTITY);
        let Some(mut membership) = stored.clone().or_else(last).or_else(|| wait.is_zero().then(Membership::new)) else {
            return Ok(Some(holder));
        };
        let dead = self.observe(&membership, requested_at);
        membership.retain(|identity, _| !dead.contains(identity));
        let was_removed = renewed.is_some() && !is_still_assigned(&membership, &me, &busy);
        let Some(PlannedAssignment { kept, listed }) =
            plan_assignment(&membership, &me, &busy).filter(|_| !was_removed)
        else {
            return Ok(Some(holder));
        };
        let entry = membership.entry(me).or_default();
        *entry = Member {
            assignment: listed,
            resync_requests: self.worker.resync_requests(),
            settings: self.settings.clone(),
            ..*entry
        };
        let is_due = renewed.is_some_and(|renewed| renewed.elapsed() >= RENEW_INTERVAL);
        if Some(&membership) != stored.as_ref() || is_due || renewed.is_none() {
            membership.entry(election.identity()).or_default().renewed = clock::now();
            election.write_lease(lease.as_ref(), Some(&membership)).await?;
            self.observe(&membership, requested_at);
            for identity in dead {
                warn!("The controller on {:.200} has stopped renewing, and its work is shared out", host_of(&identity));
            }
        }
        self.worker.set_assignment(&kept);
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
            {"op": "test", "path": "/spec/holderIdentity", "value": GROUP_IDENTITY},
            {"op": "test", "path": path, "value": last},
            {"op": "replace", "path": path, "value": now},
            {"op": "add", "path": "/spec/renewTime", "value": MicroTime(now)},
        ]);
        let written: Lease = election.with_timeout(election.cluster.json_patch(&key(), operations)).await?;
        election.record_renewal(written.clone(), sent);
        Ok(Some(written))
    }

    /// Remembers the membership that was read, and passes on requests for a resync. Returns the members that have
    /// stopped renewing.
    fn observe(&self, membership: &Membership, requested_at: Instant) -> Vec<String> {
        let candidate = &self.election.candidate;
        let mut seen = lock(&self.seen);
        let mut dead = Vec::new();
        let is_first_read = seen.is_none();
        let before = seen.take().unwrap_or_default();
        let now = seen.insert(ObservedMembership { membership: membership.clone(), unchanged: HashMap::new() });
        for (identity, member) in membership.iter().filter(|(identity, _)| **identity != candidate.identity()) {
            let was = before.membership.get(identity);
            if was.map_or(0, |was| was.resync_requests) != member.resync_requests {
                self.worker.on_resync_request();
            }
            let earlier = was.filter(|was| was.renewed == member.renewed).and(before.unchanged.get(identity));
            let (since, is_first) = earlier.copied().unwrap_or((Instant::now(), is_first_read));
            now.unchanged.insert(identity.clone(), (since, is_first));
            let unchanged_for = requested_at.saturating_duration_since(since);
            if candidate
                .time_to_wait(LeaseObservation { holder: identity, seconds: None, unchanged_for, is_first })
                .is_zero()
            {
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
                .filter(|_| election.observe(Some(&lease)).0 == GROUP_IDENTITY)
                .unwrap_or_default();
            if membership.remove(&election.identity()).is_some() {
                let holder = (!membership.is_empty()).then_some(GROUP_IDENTITY);
                let annotations = annotations_for(&membership, lease.annotations());
                let changes = json!({"metadata": {"annotations": annotations}, "spec": {"holderIdentity": holder}});
                election.with_timeout(election.cluster.update(&lease, changes)).await?;
            }
            Ok::<_, Error>(())
        };
        for _ in 0..if election.is_within_renew_deadline() { ATTEMPTS_TO_LEAVE } else { 0 } {
            match attempt().await {
                Err(error) if error.is_outdated() => {}
                Err(error) => return debug!("Our entry in the Lease is left to expire. {error}"),
                Ok(()) => return,
            }
        }
    }
}
