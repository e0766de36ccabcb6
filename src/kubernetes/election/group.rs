//! A place among controllers that are all active. Each change of their roster is one write of the Lease, on the version
//! that was read. So a member that has renewed meanwhile is never taken for dead.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{debug, warn};

use super::{Election, Interrupted, SUBJECT, key};
use crate::kubernetes::Error;
use crate::model::roster::{GROUP, Member, Portion, Roster, annotations_for, host_of, renewal_annotation, roster_in};
use crate::plan::election::{RENEWAL, Sighting, TENURE};
use crate::plan::roster::{Allotment, allot, vouches_for};
use crate::runtime::clock;
use crate::runtime::lock;

/// Between reads. A share that moves takes about three.
const ROUND: Duration = Duration::from_millis(400);
/// After another member has written first.
const AFTER_CONFLICT: Duration = Duration::from_millis(50);
const ATTEMPTS_TO_LEAVE: usize = 5;

/// The work that the roster governs.
pub trait Worker {
    /// All that it may still be working on.
    fn busy(&self) -> Portion;
    /// It begins work on just this from now on.
    fn keep(&self, portion: &Portion);
    /// How often it has wanted the lead to look.
    fn doubts(&self) -> u64;
    /// Another member wants that.
    fn hear_doubt(&self);
}

pub struct Group<'a> {
    election: &'a Election,
    worker: &'a dyn Worker,
    settings: String,
    seen: Mutex<Option<Seen>>,
}

#[derive(Default)]
struct Seen {
    roster: Roster,
    /// Since when each entry has stood still, and whether it has since our first look.
    unchanged: HashMap<String, (Instant, bool)>,
}

impl<'a> Group<'a> {
    pub fn new(election: &'a Election, worker: &'a dyn Worker, settings: String) -> Self {
        Self { election, worker, settings, seen: Mutex::default() }
    }

    /// Returns when we are a member. Until then `standing_by` is told who holds the Lease.
    pub async fn join(&self, standing_by: impl Fn(&str)) -> Result<(), Interrupted> {
        let election = self.election;
        lock(&election.state).held = None;
        loop {
            let asked = Instant::now();
            let outcome = match self.read().await {
                Ok(lease) => election.note_contact(asked).map(|()| self.round(lease, asked))?.await,
                Err(error) => Err(error),
            };
            let pause = match outcome {
                Ok(kept_out_by) => {
                    election.health.working(SUBJECT);
                    let Some(holder) = kept_out_by else { return Ok(()) };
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

    /// Does the work for as long as we are a member. `None` if it was dropped unfinished.
    pub async fn while_member<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.election.fence(self.stay(), work).await
    }

    async fn stay(&self) {
        let mut pause = ROUND;
        while let Some((written, renewed)) = self.election.held() {
            let round = async {
                sleep(pause).await;
                let asked = Instant::now();
                // By itself. On a slow API server a change of the roster may lose its race again and again.
                let lease = match renewed.elapsed() >= RENEWAL {
                    false => self.read().await?,
                    true => match self.renew(Some(written)).await {
                        Err(error) if error.is_outdated() => self.renew(self.read().await?).await?,
                        renewed => renewed?,
                    },
                };
                self.round(lease, asked).await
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

    /// `lease` is as of no earlier than `asked`. Returns its holder if we are no member.
    async fn round(&self, lease: Option<Lease>, asked: Instant) -> Result<Option<String>, Error> {
        let (election, me, busy) = (self.election, self.election.identity(), self.worker.busy());
        let ((holder, wait), renewed) = (election.note(lease.as_ref()), election.held().map(|(_, renewed)| renewed));
        let stored = lease.as_ref().and_then(|lease| roster_in(lease.annotations())).filter(|_| holder == GROUP);
        // The members of a Lease that somebody has deleted or spoilt go on, and put it back.
        let last = || lock(&self.seen).as_ref().map(|seen| seen.roster.clone()).filter(|_| holder == GROUP);
        let Some(mut roster) = stored.clone().or_else(last).or_else(|| wait.is_zero().then(Roster::new)) else {
            return Ok(Some(holder));
        };
        let dead = self.note(&roster, asked);
        roster.retain(|identity, _| !dead.contains(identity));
        let is_dismissed = renewed.is_some() && !vouches_for(&roster, &me, &busy);
        let Some(Allotment { kept, listed }) = allot(&roster, &me, &busy).filter(|_| !is_dismissed) else {
            return Ok(Some(holder));
        };
        let entry = roster.entry(me).or_default();
        *entry = Member { portion: listed, doubts: self.worker.doubts(), settings: self.settings.clone(), ..*entry };
        let is_due = renewed.is_some_and(|renewed| renewed.elapsed() >= RENEWAL);
        if Some(&roster) != stored.as_ref() || is_due || renewed.is_none() {
            roster.entry(election.identity()).or_default().renewed = clock::now();
            election.take(lease.as_ref(), Some(&roster)).await?;
            self.note(&roster, asked);
            for identity in dead {
                warn!("The controller on {:.200} has stopped renewing, and its work is shared out", host_of(&identity));
            }
        }
        self.worker.keep(&kept);
        Ok(None)
    }

    /// Returns the Lease as it is now. Fails if we have been removed since `lease` was read or written.
    async fn renew(&self, lease: Option<Lease>) -> Result<Option<Lease>, Error> {
        let (election, name) = (self.election, renewal_annotation(&self.election.identity()));
        let Some(last) = lease.as_ref().and_then(|lease| lease.annotations().get(&name)) else { return Ok(lease) };
        let (path, sent, now) =
            (format!("/metadata/annotations/{}", name.replace('/', "~1")), Instant::now(), clock::now());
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

    /// Returns the members that have stopped.
    fn note(&self, roster: &Roster, asked: Instant) -> Vec<String> {
        let (candidate, mut seen, mut dead) = (&self.election.candidate, lock(&self.seen), Vec::new());
        let (is_first_look, before) = (seen.is_none(), seen.take().unwrap_or_default());
        let now = seen.insert(Seen { roster: roster.clone(), unchanged: HashMap::new() });
        for (identity, member) in roster.iter().filter(|(identity, _)| **identity != candidate.identity()) {
            let was = before.roster.get(identity);
            if was.map_or(0, |was| was.doubts) != member.doubts {
                self.worker.hear_doubt();
            }
            let earlier = was.filter(|was| was.renewed == member.renewed).and(before.unchanged.get(identity));
            let (since, is_first) = earlier.copied().unwrap_or((Instant::now(), is_first_look));
            now.unchanged.insert(identity.clone(), (since, is_first));
            let unchanged_for = asked.saturating_duration_since(since);
            if candidate.wait(Sighting { holder: identity, seconds: None, unchanged_for, is_first }).is_zero() {
                dead.push(identity.clone());
            }
        }
        dead
    }

    /// Lets the others take over without a wait. All work must have ended.
    pub async fn leave(&self) {
        let election = self.election;
        let attempt = async || {
            let Some(lease) = self.read().await? else { return Ok(()) };
            let mut roster =
                roster_in(lease.annotations()).filter(|_| election.note(Some(&lease)).0 == GROUP).unwrap_or_default();
            if roster.remove(&election.identity()).is_some() {
                let (holder, annotations) =
                    ((!roster.is_empty()).then_some(GROUP), annotations_for(&roster, lease.annotations()));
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
