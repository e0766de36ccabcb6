//! Leader election on a Lease, so that only one controller at a time writes.
//!
//! If all controllers are active, `group.rs` uses the same Lease to divide the shards among them. The decisions of both
//! are in `plan/`.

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
/// The timeout is short, so that a dead connection leaves time for another attempt before the renew deadline.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(250);

/// The process was paused or lost contact with the API server, so its watches may have died.
pub struct Interrupted;

pub struct Election {
    cluster: Cluster,
    health: Health,
    candidate: Candidate,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The Lease as we last wrote it, and when we sent that request.
    held: Option<(Lease, Instant)>,
    /// When we sent the last call that was answered.
    contact: Option<Instant>,
    seen: Option<Seen>,
}

struct Seen {
    /// The resource version of the Lease. It is `None` if there is no Lease.
    version: Option<String>,
    spec: LeaseSpec,
    since: Instant,
    is_first: bool,
}

fn key() -> ObjectKey {
    ObjectKey { namespace: NAMESPACE.into(), name: NAME.into() }
}

/// Returns the holder of the Lease. Returns `None` also if the credentials may not read the Lease, as those of the
/// Python Kuryr may not.
pub async fn current_leader(cluster: &Cluster) -> Result<Option<String>, Error> {
    match cluster.get::<Lease>(&key()).await {
        Err(Error::Forbidden(_)) => Ok(None),
        lease => Ok(lease?.and_then(|it| it.spec?.holder_identity).filter(|holder| !holder.is_empty())),
    }
}

/// The controllers that are still renewing the Lease.
#[derive(Default)]
pub struct Living {
    /// The host name of the leader.
    pub leader: Option<String>,
    /// The membership is empty unless all controllers are active.
    pub members: Membership,
}

pub async fn living(cluster: &Cluster) -> Result<Living, Error> {
    let read = async || {
        let lease = cluster.get::<Lease>(&key()).await?.unwrap_or_default();
        let LeaseSpec { holder_identity, renew_time, .. } = lease.spec.clone().unwrap_or_default();
        let holder = holder_identity.filter(|holder| !holder.is_empty());
        let members =
            membership_in(lease.annotations()).filter(|_| holder.as_deref() == Some(GROUP)).unwrap_or_default();
        let sole_leader = holder.filter(|holder| holder != GROUP).zip(renew_time.map(|time| time.0));
        Ok::<_, Error>((sole_leader, members))
    };
    let (mut sole_leader, mut members) = read().await?;
    let mut renewals = sole_leader.iter().map(|(_, renewed)| renewed).chain(members.values().map(|it| &it.renewed));
    // Their clocks may differ from ours, so an old renewal time proves nothing. A controller counts as dead only if its
    // time does not change between two reads.
    if renewals.any(|renewed| renewed.duration_until(clock::now()).unsigned_abs() > RENEWAL * 2) {
        sleep(RENEWAL * 2).await;
        let (later, mut later_members) = read().await?;
        later_members.retain(|identity, it| members.get(identity).is_none_or(|was| was.renewed != it.renewed));
        sole_leader = later.filter(|later| Some(later) != sole_leader.as_ref());
        members = later_members;
    }
    let lead = members.iter().find(|(_, member)| member.assignment.lead).map(|(identity, _)| identity);
    let leader = sole_leader.as_ref().map(|(identity, _)| identity).or(lead).map(|identity| host_of(identity).into());
    Ok(Living { leader, members })
}

/// Returns a digest of this machine, this network namespace and a TCP port. Only one live process can listen there.
fn seat(port: u16) -> Option<String> {
    let machine = libsystemd::id128::get_machine().map(|id| id.lower_hex()).unwrap_or_default();
    Some(digest(&json!([machine, std::fs::metadata("/proc/self/ns/net").ok()?.ino(), port])))
}

impl Election {
    /// `own_port` is a port on which this process listens for as long as it lives. An earlier holder of the Lease that
    /// listened on the same port must be dead.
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

    /// Returns once we hold the Lease. Until then, it calls `standing_by` with the current holder.
    pub async fn win(&self, standing_by: impl Fn(&str)) -> Result<(), Interrupted> {
        // The watch only speeds up a handover. Each decision is based on a fresh read of the Lease.
        let cache = Cache::<Lease>::new(SUBJECT);
        let unlogged = Health::unlogged();
        let only_ours =
            watcher::Config::default().fields(&format!("metadata.namespace={NAMESPACE},metadata.name={NAME}"));
        let attempts = async {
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
            outcome = attempts => outcome,
            never = cache.follow(&self.cluster, only_ours, &unlogged, |_| ()) => match never {},
        }
    }

    /// Makes one attempt to acquire the Lease, and returns how long we still have to wait. Zero means that we hold it.
    async fn canvass(&self, standing_by: impl Fn(&str)) -> Result<Result<Duration, Interrupted>, Error> {
        let requested_at = Instant::now();
        let lease = self.briefly(self.cluster.get::<Lease>(&key())).await?;
        let (holder, wait) = self.note(lease.as_ref());
        if let Err(Interrupted) = self.note_contact(requested_at) {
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

    /// Records that the API server has answered. Fails if the previous contact is older than the renew deadline.
    fn note_contact(&self, requested_at: Instant) -> Result<(), Interrupted> {
        let mut state = lock(&self.state);
        if state.contact.take().is_some_and(|last| last.elapsed() >= TENURE) {
            return Err(Interrupted);
        }
        state.contact = Some(requested_at);
        Ok(())
    }

    /// Remembers the Lease that was read. Returns its holder, and how long we must wait before we may take it.
    fn note(&self, lease: Option<&Lease>) -> (String, Duration) {
        let mut state = lock(&self.state);
        let version = lease.and_then(|it| it.metadata.resource_version.clone());
        let seen = match state.seen.take() {
            Some(seen) if seen.version == version => seen,
            before => {
                let is_first = before.is_none();
                // If somebody has deleted the Lease, its holder keeps working until it notices. So the last spec that
                // we saw still applies.
                let spec = lease.map_or(before.map(|it| it.spec), |it| it.spec.clone()).unwrap_or_default();
                Seen { version, spec, since: Instant::now(), is_first }
            }
        };
        let Seen { spec, since, is_first, .. } = state.seen.insert(seen);
        let holder = spec.holder_identity.clone().unwrap_or_default();
        let seconds = spec.lease_duration_seconds;
        let observation = Sighting { holder: &holder, seconds, unchanged_for: since.elapsed(), is_first: *is_first };
        let wait = self.candidate.wait(observation);
        (holder, wait)
    }

    /// Writes the Lease with us as its holder or, given a `membership`, with the group as its holder. Fails if the
    /// Lease has changed since it was read.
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
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LEASE_TIME.as_secs() as i32);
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
        state.held = Some((written, sent));
        state.contact = Some(sent);
    }

    async fn briefly<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let timed_out = |_| Err(self.cluster.unreachable(format!("no answer in {} s", CALL_TIMEOUT.as_secs())));
        timeout(CALL_TIMEOUT, call).await.unwrap_or_else(timed_out)
    }

    fn held(&self) -> Option<(Lease, Instant)> {
        lock(&self.state).held.clone()
    }

    fn is_in_tenure(&self) -> bool {
        lock(&self.state).held.as_ref().is_some_and(|(_, renewed)| renewed.elapsed() < TENURE)
    }

    /// Runs `work` for as long as we hold the Lease. Returns `None` if the Lease was lost and `work` was dropped
    /// unfinished.
    pub async fn while_leading<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.fence(self.keep(), work).await
    }

    /// Runs `work`, but never polls it after the renew deadline. `renewals` must return when the Lease is lost.
    async fn fence<T>(&self, renewals: impl Future<Output = ()>, work: impl Future<Output = T>) -> Option<T> {
        let mut leadership = pin!(async {
            tokio::select! {
                biased;
                () = renewals => None,
                done = work => Some(done),
            }
        });
        // The deadline is checked before each poll, because a timer would fire only after the work had been woken too.
        // It is checked again afterwards, because the process can be paused during a poll. The requests made in that
        // poll are cancelled if they are dropped before the tasks of their connections run.
        let fenced = std::future::poll_fn(|context| {
            let polled = if self.is_in_tenure() { leadership.as_mut().poll(context) } else { Poll::Pending };
            if polled.is_pending() && !self.is_in_tenure() { Poll::Ready(None) } else { polled }
        });
        let outcome = fenced.await;
        // The caller already knows about this interruption, so the next contact must not report it again.
        lock(&self.state).contact = None;
        outcome
    }

    /// Keeps renewing the Lease, and returns when it is lost.
    async fn keep(&self) {
        while let Some((lease, renewed)) = self.held() {
            sleep_until(renewed + RENEWAL).await;
            if timeout_at(renewed + TENURE, self.renew(lease)).await != Ok(true) {
                lock(&self.state).held = None;
            }
        }
    }

    /// Retries until the Lease is renewed. Returns false if another controller holds it.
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

    /// Releases the Lease, so that another controller can take over without waiting. All work must have ended before
    /// this is called.
    pub async fn resign(&self) {
        let clear_holder =
            async |lease: Lease| self.cluster.update(&lease, json!({"spec": {"holderIdentity": null}})).await;
        if let Err(error) = self.end(async |lease| clear_holder(lease).await.map(drop)).await {
            debug!("The Lease is left to run out. {error}");
        }
    }

    /// Deletes the Lease if we hold it.
    pub async fn abolish(&self) -> Result<(), Error> {
        self.end(async |lease| self.cluster.delete(&lease).await).await
    }

    async fn end(&self, act: impl AsyncFnOnce(Lease) -> Result<(), Error>) -> Result<(), Error> {
        if !self.is_in_tenure() {
            return Ok(());
        }
        lock(&self.state).held = None;
        // Our copy may be outdated, because a renewal may have been in flight.
        let own = self.briefly(self.cluster.get::<Lease>(&key())).await?.filter(|lease| self.is_ours(lease));
        let Some(lease) = own else { return Ok(()) };
        self.briefly(act(lease)).await
    }
}
