//! The Lease that lets one controller at a time write, or says what each of a group may.

mod group;
pub mod plan;

use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::sync::Mutex;
use std::task::Poll;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use kube::runtime::watcher;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tracing::debug;

pub use self::group::{Group, Worker};
use self::plan::lease::{Candidate, LEASE_TIME, RENEWAL, Sighting, TENURE};
use crate::api::membership::{GROUP, Membership, annotations_for, host_of, membership_in};
use crate::api::{ObjectKey, digest};
use crate::clients::kubernetes::{Cache, Cluster, Error};
use crate::runtime::{Health, clock, lock};

const NAMESPACE: &str = "kube-system";
const NAME: &str = "kuryr-controller";
const SUBJECT: &str = "The controllers' Lease";
/// A connection that has died must leave time for another attempt.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(250);

/// We were cut off from the API server, or paused. Watches may have died meanwhile.
pub struct Interrupted;

pub struct Election {
    cluster: Cluster,
    health: Health,
    candidate: Candidate,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The Lease as we last wrote it, and when we sent that.
    held: Option<(Lease, Instant)>,
    /// When we sent the last call that was answered.
    contact: Option<Instant>,
    seen: Option<Seen>,
}

struct Seen {
    /// `None`: there is no Lease.
    version: Option<String>,
    spec: LeaseSpec,
    since: Instant,
    is_first: bool,
}

fn key() -> ObjectKey {
    ObjectKey { namespace: NAMESPACE.into(), name: NAME.into() }
}

/// As the Lease has it. Credentials that may not read it, such as the Python Kuryr's, see none.
pub async fn current_leader(cluster: &Cluster) -> Result<Option<String>, Error> {
    match cluster.get::<Lease>(&key()).await {
        Err(Error::Forbidden(_)) => Ok(None),
        lease => Ok(lease?.and_then(|it| it.spec?.holder_identity).filter(|holder| !holder.is_empty())),
    }
}

/// The controllers that keep renewing the Lease.
#[derive(Default)]
pub struct Living {
    /// Its host.
    pub leader: Option<String>,
    /// Empty unless they are all active.
    pub members: Membership,
}

pub async fn living(cluster: &Cluster) -> Result<Living, Error> {
    let read = async || {
        let lease = cluster.get::<Lease>(&key()).await?.unwrap_or_default();
        let LeaseSpec { holder_identity, renew_time, .. } = lease.spec.clone().unwrap_or_default();
        let holder = holder_identity.filter(|holder| !holder.is_empty());
        let members =
            membership_in(lease.annotations()).filter(|_| holder.as_deref() == Some(GROUP)).unwrap_or_default();
        let alone = holder.filter(|holder| holder != GROUP).zip(renew_time.map(|time| time.0));
        Ok::<_, Error>((alone, members))
    };
    let (mut alone, mut members) = read().await?;
    let mut renewals = alone.iter().map(|(_, renewed)| renewed).chain(members.values().map(|it| &it.renewed));
    // Their clocks may differ from ours, so only an entry that stands still proves one dead.
    if renewals.any(|renewed| renewed.duration_until(clock::now()).unsigned_abs() > RENEWAL * 2) {
        sleep(RENEWAL * 2).await;
        let (later, mut later_members) = read().await?;
        later_members.retain(|identity, it| members.get(identity).is_none_or(|was| was.renewed != it.renewed));
        (alone, members) = (later.filter(|later| Some(later) != alone.as_ref()), later_members);
    }
    let lead = members.iter().find(|(_, member)| member.assignment.lead).map(|(identity, _)| identity);
    let leader = alone.as_ref().map(|(identity, _)| identity).or(lead).map(|identity| host_of(identity).into());
    Ok(Living { leader, members })
}

/// A TCP port of this network namespace of this machine.
fn seat(port: u16) -> Option<String> {
    let machine = libsystemd::id128::get_machine().map(|id| id.lower_hex()).unwrap_or_default();
    Some(digest(&json!([machine, std::fs::metadata("/proc/self/ns/net").ok()?.ino(), port])))
}

impl Election {
    /// `own_port`: one on which this process listens for as long as it lives. An earlier holder that had it is dead.
    pub fn new(cluster: &Cluster, health: &Health, own_port: Option<u16>) -> Self {
        let candidate = Candidate {
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            seat: own_port.and_then(seat),
            run: digest(&json!([std::process::id(), clock::now()])),
        };
        Self { cluster: cluster.for_the_lease(), health: health.clone(), candidate, state: Mutex::default() }
    }

    pub fn identity(&self) -> String {
        self.candidate.identity()
    }

    /// Returns when we hold the Lease. Until then `standing_by` is told who does.
    pub async fn win(&self, standing_by: impl Fn(&str)) -> Result<(), Interrupted> {
        // The watch only makes a handover prompt. Each decision rests on a read of its own.
        let cache = Cache::<Lease>::new(SUBJECT);
        let untold = Health::unlogged();
        let only_ours =
            watcher::Config::default().fields(&format!("metadata.namespace={NAMESPACE},metadata.name={NAME}"));
        let campaign = async {
            let mut changes = cache.changes().boxed();
            loop {
                let pause = match self.canvass(&standing_by).await {
                    Ok(Ok(Duration::ZERO)) => return Ok(()),
                    Ok(Ok(wait)) => wait.min(RENEWAL),
                    Ok(Err(Interrupted)) => return Err(Interrupted),
                    Err(error) if error.is_outdated() => RETRY,
                    Err(error) => {
                        self.health.failing(SUBJECT, error);
                        RENEWAL / 2
                    }
                };
                let _ = timeout(pause, changes.next()).await;
            }
        };
        tokio::select! {
            outcome = campaign => outcome,
            never = cache.follow(&self.cluster, only_ours, &untold, |_| ()) => match never {},
        }
    }

    /// How long we have yet to wait. With zero, the Lease is ours.
    async fn canvass(&self, standing_by: impl Fn(&str)) -> Result<Result<Duration, Interrupted>, Error> {
        let asked = Instant::now();
        let lease = self.briefly(self.cluster.get::<Lease>(&key())).await?;
        let (holder, wait) = self.note(lease.as_ref());
        if let Err(Interrupted) = self.note_contact(asked) {
            return Ok(Err(Interrupted));
        }
        if wait.is_zero() {
            self.take(lease.as_ref(), None).await?;
        } else {
            standing_by(&holder);
        }
        self.health.working(SUBJECT);
        Ok(Ok(wait))
    }

    fn note_contact(&self, asked: Instant) -> Result<(), Interrupted> {
        let mut state = lock(&self.state);
        if state.contact.take().is_some_and(|last| last.elapsed() >= TENURE) {
            return Err(Interrupted);
        }
        state.contact = Some(asked);
        Ok(())
    }

    /// Returns the holder, and how long to wait for it.
    fn note(&self, lease: Option<&Lease>) -> (String, Duration) {
        let mut state = lock(&self.state);
        let version = lease.and_then(|it| it.metadata.resource_version.clone());
        let seen = match state.seen.take() {
            Some(seen) if seen.version == version => seen,
            before => {
                let is_first = before.is_none();
                // The holder of a Lease that somebody has deleted goes on until it notices.
                let spec = lease.map_or(before.map(|it| it.spec), |it| it.spec.clone()).unwrap_or_default();
                Seen { version, spec, since: Instant::now(), is_first }
            }
        };
        let Seen { spec, since, is_first, .. } = state.seen.insert(seen);
        let holder = spec.holder_identity.clone().unwrap_or_default();
        let seconds = spec.lease_duration_seconds;
        let sighting = Sighting { holder: &holder, seconds, unchanged_for: since.elapsed(), is_first: *is_first };
        let wait = self.candidate.wait(sighting);
        (holder, wait)
    }

    /// With a `roster`, for the group. Fails if the Lease is no longer as it was read.
    async fn take(&self, lease: Option<&Lease>, membership: Option<&Membership>) -> Result<(), Error> {
        let sent = Instant::now();
        let now = Some(MicroTime(clock::now()));
        let mut spec = lease.and_then(|it| it.spec.clone()).unwrap_or_default();
        let holder = if membership.is_some() { GROUP.into() } else { self.identity() };
        let present = lease.map(|lease| lease.annotations().clone()).unwrap_or_default();
        let annotations = annotations_for(membership.unwrap_or(&Membership::new()), &present);
        if spec.holder_identity.replace(holder.clone()) != Some(holder) {
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        (spec.renew_time, spec.lease_duration_seconds) = (now, Some(LEASE_TIME.as_secs() as i32));
        let written = match lease {
            Some(lease) => {
                let changes = json!({"metadata": {"annotations": annotations}, "spec": spec});
                self.briefly(self.cluster.update(lease, changes)).await?
            }
            None => {
                let annotations =
                    Some(annotations.into_iter().filter_map(|(key, value)| Some((key, value?))).collect());
                let namespace = Some(NAMESPACE.into());
                let name = Some(NAME.into());
                let metadata = ObjectMeta { namespace, name, annotations, ..Default::default() };
                self.briefly(self.cluster.create(&Lease { metadata, spec: Some(spec) })).await?
            }
        };
        self.note_renewal(written, sent);
        Ok(())
    }

    fn note_renewal(&self, written: Lease, sent: Instant) {
        let mut state = lock(&self.state);
        (state.held, state.contact) = (Some((written, sent)), Some(sent));
    }

    async fn briefly<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let silence = |_| Err(self.cluster.unreachable(format!("no answer in {} s", CALL_TIMEOUT.as_secs())));
        timeout(CALL_TIMEOUT, call).await.unwrap_or_else(silence)
    }

    fn held(&self) -> Option<(Lease, Instant)> {
        lock(&self.state).held.clone()
    }

    fn is_in_tenure(&self) -> bool {
        lock(&self.state).held.as_ref().is_some_and(|(_, renewed)| renewed.elapsed() < TENURE)
    }

    /// Does the work for as long as the Lease is ours. `None` if it was dropped unfinished.
    pub async fn while_leading<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.fence(self.keep(), work).await
    }

    /// `keep` returns when the Lease is lost.
    async fn fence<T>(&self, keep: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
        let mut term = pin!(async {
            tokio::select! {
                biased;
                () = keep => None,
                done = work => Some(done),
            }
        });
        // A timer would fire only after the work had been woken too. And a process can be paused within a poll, whose
        // requests are withdrawn if they are dropped before the connections' tasks get their turn.
        let fenced = std::future::poll_fn(|context| {
            let polled = if self.is_in_tenure() { term.as_mut().poll(context) } else { Poll::Pending };
            if polled.is_pending() && !self.is_in_tenure() { Poll::Ready(None) } else { polled }
        });
        let outcome = fenced.await;
        // The caller knows of this interruption.
        lock(&self.state).contact = None;
        outcome
    }

    /// Returns when the Lease is lost.
    async fn keep(&self) {
        while let Some((lease, renewed)) = self.held() {
            sleep_until(renewed + RENEWAL).await;
            if timeout_at(renewed + TENURE, self.renew(lease)).await != Ok(true) {
                lock(&self.state).held = None;
            }
        }
    }

    /// False if another holds it.
    async fn renew(&self, lease: Lease) -> bool {
        let mut known = Ok(Some(lease));
        loop {
            let outcome = match known {
                Ok(Some(lease)) if !self.is_ours(&lease) => return false,
                Ok(lease) => self.take(lease.as_ref(), None).await,
                Err(error) => Err(error),
            };
            let Err(error) = outcome else { return true };
            debug!("The Lease is not renewed yet. {error}");
            sleep(RETRY).await;
            known = self.briefly(self.cluster.get(&key())).await;
        }
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        lease.spec.as_ref().and_then(|spec| spec.holder_identity.clone()) == Some(self.identity())
    }

    /// Lets the next one take over without a wait. All work must have ended.
    pub async fn resign(&self) {
        let vacate = async |lease: Lease| self.cluster.update(&lease, json!({"spec": {"holderIdentity": null}})).await;
        if let Err(error) = self.end(async |lease| vacate(lease).await.map(drop)).await {
            debug!("The Lease is left to run out. {error}");
        }
    }

    /// Deletes the Lease.
    pub async fn abolish(&self) -> Result<(), Error> {
        self.end(async |lease| self.cluster.delete(&lease).await).await
    }

    async fn end(&self, act: impl AsyncFnOnce(Lease) -> Result<(), Error>) -> Result<(), Error> {
        if !self.is_in_tenure() {
            return Ok(());
        }
        lock(&self.state).held = None;
        // A renewal may have been under way, so our copy will not do.
        let own = self.briefly(self.cluster.get::<Lease>(&key())).await?.filter(|lease| self.is_ours(lease));
        let Some(lease) = own else { return Ok(()) };
        self.briefly(act(lease)).await
    }
}
