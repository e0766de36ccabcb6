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

pub use self::group::{ActiveGroup, Worker};
use self::plan::lease::{Candidate, LEASE_DURATION, LeaseObservation, RENEW_DEADLINE, RENEW_INTERVAL};
use crate::api::membership::{GROUP_IDENTITY, Membership, annotations_for, host_of, membership_in};
use crate::api::{ObjectKey, digest};
use crate::clients::kubernetes::{Cache, Cluster, Error};
use crate::runtime::{Health, clock, lock};

const NAMESPACE: &str = "kube-system";
const NAME: &str = "kuryr-controller";
const SUBJECT: &str = "The controllers' Lease";
/// The timeout is short, so that a dead connection leaves time for another attempt before the renew deadline.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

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
    seen: Option<ObservedLease>,
}

struct ObservedLease {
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
pub struct LiveControllers {
    /// The host name of the leader.
    pub leader: Option<String>,
    /// The membership is empty unless all controllers are active.
    pub members: Membership,
}

pub async fn live_controllers(cluster: &Cluster) -> Result<LiveControllers, Error> {
    let read = async || {
        let lease = cluster.get::<Lease>(&key()).await?.unwrap_or_default();
        let LeaseSpec { holder_identity, renew_time, .. } = lease.spec.clone().unwrap_or_default();
        let holder = holder_identity.filter(|holder| !holder.is_empty());
        let members = membership_in(lease.annotations())
            .filter(|_| holder.as_deref() == Some(GROUP_IDENTITY))
            .unwrap_or_default();
        let sole_leader = holder.filter(|holder| holder != GROUP_IDENTITY).zip(renew_time.map(|time| time.0));
        Ok::<_, Error>((sole_leader, members))
    };
    let (mut sole_leader, mut members) = read().await?;
    let mut renewals = sole_leader.iter().map(|(_, renewed)| renewed).chain(members.values().map(|it| &it.renewed));
    // Their clocks may differ from ours, so an old renewal time proves nothing. A controller counts as dead only if its
    // time does not change between two reads.
    if renewals.any(|renewed| renewed.duration_until(clock::now()).unsigned_abs() > RENEW_INTERVAL * 2) {
        sleep(RENEW_INTERVAL * 2).await;
        let (later, mut later_members) = read().await?;
        later_members.retain(|identity, it| members.get(identity).is_none_or(|was| was.renewed != it.renewed));
        sole_leader = later.filter(|later| Some(later) != sole_leader.as_ref());
        members = later_members;
    }
    let lead = members.iter().find(|(_, member)| member.assignment.lead).map(|(identity, _)| identity);
    let leader = sole_leader.as_ref().map(|(identity, _)| identity).or(lead).map(|identity| host_of(identity).into());
    Ok(LiveControllers { leader, members })
}

/// Returns a digest of this machine, this network namespace and a TCP port. Only one live process can listen there.
fn socket_id_of(port: u16) -> Option<String> {
    let machine = libsystemd::id128::get_machine().map(|id| id.lower_hex()).unwrap_or_default();
    Some(digest(&json!([machine, std::fs::metadata("/proc/self/ns/net").ok()?.ino(), port])))
}

impl Election {
    /// `own_port` is a port on which this process listens for as long as it lives. An earlier holder of the Lease that
    /// listened on the same port must be dead.
    pub fn new(cluster: &Cluster, health: &Health, own_port: Option<u16>) -> Self {
        let candidate = Candidate {
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            socket_id: own_port.and_then(socket_id_of),
            instance_id: digest(&json!([std::process::id(), clock::now()])),
        };
        Self { cluster: cluster.for_the_lease(), health: health.clone(), candidate, state: Mutex::default() }
    }

    pub fn identity(&self) -> String {
        self.candidate.identity()
    }

    /// Returns once we hold the Lease. Until then, it calls `standing_by` with the current holder.
    pub async fn acquire(&self, standing_by: impl Fn(&str)) -> Result<(), Interrupted> {
        // The watch only speeds up a handover. Each decision is based on a fresh read of the Lease.
        let cache = Cache::<Lease>::new(SUBJECT);
        let unlogged = Health::unlogged();
        let only_ours =
            watcher::Config::default().fields(&format!("metadata.namespace={NAMESPACE},metadata.name={NAME}"));
        let attempts = async {
            let mut changes = cache.changes().boxed();
            loop {
                let pause = match self.try_acquire(&standing_by).await {
                    Ok(Ok(Duration::ZERO)) => return Ok(()),
                    Ok(Ok(wait)) => wait.min(RENEW_INTERVAL),
                    Ok(Err(Interrupted)) => return Err(Interrupted),
                    Err(error) if error.is_outdated() => RETRY_INTERVAL,
                    Err(error) => {
                        self.health.failing(SUBJECT, error);
                        RENEW_INTERVAL / 2
                    }
                };
                let _ = timeout(pause, changes.next()).await;
            }
        };
        tokio::select! {
            outcome = attempts => outcome,
            never = cache.run_watch(&self.cluster, only_ours, &unlogged, |_| ()) => match never {},
        }
    }

    /// Makes one attempt to acquire the Lease, and returns how long we still have to wait. Zero means that we hold it.
    async fn try_acquire(&self, standing_by: impl Fn(&str)) -> Result<Result<Duration, Interrupted>, Error> {
        let requested_at = Instant::now();
        let lease = self.with_timeout(self.cluster.get::<Lease>(&key())).await?;
        let (holder, wait) = self.observe(lease.as_ref());
        if let Err(Interrupted) = self.record_contact(requested_at) {
            return Ok(Err(Interrupted));
        }
        if wait.is_zero() {
            self.write_lease(lease.as_ref(), None).await?;
        } else {
            standing_by(&holder);
        }
        self.health.working(SUBJECT);
        Ok(Ok(wait))
    }

    /// Records that the API server has answered. Fails if the previous contact is older than the renew deadline.
    fn record_contact(&self, requested_at: Instant) -> Result<(), Interrupted> {
        let mut state = lock(&self.state);
        if state.contact.take().is_some_and(|last| last.elapsed() >= RENEW_DEADLINE) {
            return Err(Interrupted);
        }
        state.contact = Some(requested_at);
        Ok(())
    }

    /// Remembers the Lease that was read. Returns its holder, and how long we must wait before we may take it.
    fn observe(&self, lease: Option<&Lease>) -> (String, Duration) {
        let mut state = lock(&self.state);
        let version = lease.and_then(|it| it.metadata.resource_version.clone());
        let seen = match state.seen.take() {
            Some(seen) if seen.version == version => seen,
            before => {
                let is_first = before.is_none();
                // If somebody has deleted the Lease, its holder keeps working until it notices. So the last spec that
                // we saw still applies.
                let spec = lease.map_or(before.map(|it| it.spec), |it| it.spec.clone()).unwrap_or_default();
                ObservedLease { version, spec, since: Instant::now(), is_first }
            }
        };
        let ObservedLease { spec, since, is_first, .. } = state.seen.insert(seen);
        let holder = spec.holder_identity.clone().unwrap_or_default();
        let seconds = spec.lease_duration_seconds;
        let observation =
            LeaseObservation { holder: &holder, seconds, unchanged_for: since.elapsed(), is_first: *is_first };
        let wait = self.candidate.time_to_wait(observation);
        (holder, wait)
    }

    /// Writes the Lease with us as its holder or, given a `membership`, with the group as its holder. Fails if the
    /// Lease has changed since it was read.
    async fn write_lease(&self, lease: Option<&Lease>, membership: Option<&Membership>) -> Result<(), Error> {
        let sent = Instant::now();
        let now = Some(MicroTime(clock::now()));
        let mut spec = lease.and_then(|it| it.spec.clone()).unwrap_or_default();
        let holder = if membership.is_some() { GROUP_IDENTITY.into() } else { self.identity() };
        let present = lease.map(|lease| lease.annotations().clone()).unwrap_or_default();
        let annotations = annotations_for(membership.unwrap_or(&Membership::new()), &present);
        if spec.holder_identity.replace(holder.clone()) != Some(holder) {
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LEASE_DURATION.as_secs() as i32);
        let written = match lease {
            Some(lease) => {
                let changes = json!({"metadata": {"annotations": annotations}, "spec": spec});
                self.with_timeout(self.cluster.update(lease, changes)).await?
            }
            None => {
                let annotations =
                    Some(annotations.into_iter().filter_map(|(key, value)| Some((key, value?))).collect());
                let namespace = Some(NAMESPACE.into());
                let name = Some(NAME.into());
                let metadata = ObjectMeta { namespace, name, annotations, ..Default::default() };
                self.with_timeout(self.cluster.create(&Lease { metadata, spec: Some(spec) })).await?
            }
        };
        self.record_renewal(written, sent);
        Ok(())
    }

    fn record_renewal(&self, written: Lease, sent: Instant) {
        let mut state = lock(&self.state);
        state.held = Some((written, sent));
        state.contact = Some(sent);
    }

    async fn with_timeout<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let timed_out = |_| Err(self.cluster.unreachable(format!("no answer in {} s", CALL_TIMEOUT.as_secs())));
        timeout(CALL_TIMEOUT, call).await.unwrap_or_else(timed_out)
    }

    fn held(&self) -> Option<(Lease, Instant)> {
        lock(&self.state).held.clone()
    }

    fn is_within_renew_deadline(&self) -> bool {
        lock(&self.state).held.as_ref().is_some_and(|(_, renewed)| renewed.elapsed() < RENEW_DEADLINE)
    }

    /// Runs `work` for as long as we hold the Lease. Returns `None` if the Lease was lost and `work` was dropped
    /// unfinished.
    pub async fn while_leading<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.fence(self.renew_until_lost(), work).await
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
            let polled =
                if self.is_within_renew_deadline() { leadership.as_mut().poll(context) } else { Poll::Pending };
            if polled.is_pending() && !self.is_within_renew_deadline() { Poll::Ready(None) } else { polled }
        });
        let outcome = fenced.await;
        // The caller already knows about this interruption, so the next contact must not report it again.
        lock(&self.state).contact = None;
        outcome
    }

    /// Keeps renewing the Lease, and returns when it is lost.
    async fn renew_until_lost(&self) {
        while let Some((lease, renewed)) = self.held() {
            sleep_until(renewed + RENEW_INTERVAL).await;
            if timeout_at(renewed + RENEW_DEADLINE, self.renew(lease)).await != Ok(true) {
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
                Ok(lease) => self.write_lease(lease.as_ref(), None).await,
                Err(error) => Err(error),
            };
            let Err(error) = outcome else { return true };
            debug!("The Lease is not renewed yet. {error}");
            sleep(RETRY_INTERVAL).await;
            known = self.with_timeout(self.cluster.get(&key())).await;
        }
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        lease.spec.as_ref().and_then(|spec| spec.holder_identity.clone()) == Some(self.identity())
    }

    /// Releases the Lease, so that another controller can take over without waiting. All work must have ended before
    /// this is called.
    pub async fn release(&self) {
        let clear_holder =
            async |lease: Lease| self.cluster.update(&lease, json!({"spec": {"holderIdentity": null}})).await;
        if let Err(error) = self.give_up(async |lease| clear_holder(lease).await.map(drop)).await {
            debug!("The Lease is left to expire. {error}");
        }
    }

    /// Deletes the Lease if we hold it.
    pub async fn delete_lease(&self) -> Result<(), Error> {
        self.give_up(async |lease| self.cluster.delete(&lease).await).await
    }

    async fn give_up(&self, act: impl AsyncFnOnce(Lease) -> Result<(), Error>) -> Result<(), Error> {
        if !self.is_within_renew_deadline() {
            return Ok(());
        }
        lock(&self.state).held = None;
        // Our copy may be outdated, because a renewal may have been in flight.
        let own = self.with_timeout(self.cluster.get::<Lease>(&key())).await?.filter(|lease| self.is_ours(lease));
        let Some(lease) = own else { return Ok(()) };
        self.with_timeout(act(lease)).await
    }
}
