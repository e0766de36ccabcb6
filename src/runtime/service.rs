//! The life cycle of a service: it loads the configuration, starts logging, notifies systemd, handles signals and
//! chooses the exit code.

use std::convert::Infallible;
use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::reload::{Listener, Reply};
use super::web::Inspector;
use super::{Health, Scrapes, logging, metrics, web};
use crate::config::{
    EXIT_BAD_CONFIG, Effective, ListenPorts, LoadError, Loaded, Logging, Problem, StoredSecrets, needing_restart,
};

/// How long `systemctl start` waits to learn whether the configuration works. After that the service tells systemd that
/// it is ready anyway, so that an API that is down does not delay the boot.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a reload may take to try new credentials.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The configuration is wrong, so a restart would fail in the same way.
    #[error(transparent)]
    Config(#[from] Problem),
    #[error("{0}")]
    Other(String),
}

pub struct Process<S> {
    pub health: Health,
    /// Is cancelled on SIGTERM or SIGINT. The service must then take no new work, finish its current work, and return.
    pub stopping: CancellationToken,
    pub scrapes: Scrapes,
    pub inspector: Inspector,
    pub reloads: Reloads<S>,
}

impl<S> Process<S> {
    /// Returns the process, and the [`Reloader`] that passes new settings to it.
    pub fn new() -> (Self, Reloader<S>) {
        let (sender, receiver) = mpsc::channel(1);
        let process = Self {
            health: Health::default(),
            stopping: CancellationToken::new(),
            scrapes: Scrapes::default(),
            inspector: Inspector::default(),
            reloads: Reloads(receiver),
        };
        (process, Reloader(sender))
    }
}

type ReloadRequest<S> = (S, oneshot::Sender<Result<(), String>>);

/// The sending end of [`Reloads`].
pub struct Reloader<S>(mpsc::Sender<ReloadRequest<S>>);

impl<S> Reloader<S> {
    /// Passes new settings to the service. An error says why the service keeps its old settings.
    pub async fn apply(&self, settings: S) -> Result<(), String> {
        let (reply, outcome) = oneshot::channel();
        // If the service no longer receives, `reply` is dropped here, and the next line reports that.
        let _ = self.0.send((settings, reply)).await;
        outcome.await.map_err(|_| "The service is stopping.")?
    }
}

/// Receives the valid settings that are read while the service runs.
pub struct Reloads<S>(mpsc::Receiver<ReloadRequest<S>>);

impl<S> Reloads<S> {
    /// Calls `apply` for each reload. A timeout can cancel `apply`, so it must change nothing before its last `await`.
    /// It must also change nothing if it fails.
    pub async fn run(mut self, apply: impl AsyncFn(S) -> Result<(), String>) -> Infallible {
        while let Some((settings, reply)) = self.0.recv().await {
            let too_slow = format!("The new credentials got no answer in {} s.", RELOAD_TIMEOUT.as_secs());
            let _ = reply.send(timeout(RELOAD_TIMEOUT, apply(settings)).await.unwrap_or(Err(too_slow)));
        }
        std::future::pending().await
    }
}

/// A long-running program. The type of its settings implements this.
pub trait Service: Sized {
    const NAME: &str;

    fn load(args: &[OsString], secrets: &StoredSecrets) -> Result<Loaded<Self>, LoadError>;
    fn logging(&self) -> &Logging;
    fn ports(&self) -> &ListenPorts;
    fn run(self, process: Process<Self>) -> impl Future<Output = Result<(), Failure>>;
}

fn load<S: Service>(secrets: &StoredSecrets) -> Result<Loaded<S>, LoadError> {
    S::load(&Vec::from_iter(std::env::args_os()), secrets)
}

pub fn main<S: Service>() -> ExitCode {
    let Loaded { settings, warnings, effective } = match load::<S>(&StoredSecrets::default()) {
        Ok(loaded) => loaded,
        Err(error) => {
            show_in_status(&error);
            return error.exit();
        }
    };
    let logged = logging::start(S::NAME, settings.logging());
    info!("{} {} is starting", S::NAME, env!("CARGO_PKG_VERSION"));
    warnings.iter().for_each(|warning| warn!("{warning}"));
    let outcome = logged.map_err(Failure::from).and_then(|()| {
        // The services mostly wait for I/O, so one thread is enough, and it uses the least memory.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
        let outcome = runtime.block_on(supervise(settings, &effective));
        // A DNS lookup that hangs must not delay the exit.
        runtime.shutdown_background();
        outcome
    });
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    logging::fatal(&failure);
    show_in_status(&failure);
    match failure {
        Failure::Config(_) => ExitCode::from(EXIT_BAD_CONFIG),
        Failure::Other(_) => ExitCode::FAILURE,
    }
}

async fn supervise<S: Service>(settings: S, effective: &[Effective]) -> Result<(), Failure> {
    let (process, reloader) = Process::new();
    let health = process.health.clone();
    let stopping = process.stopping.clone();
    let mut terminate = signal(SignalKind::terminate()).map_err(cannot_start)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot_start)?;
    let hangup = signal(SignalKind::hangup()).map_err(cannot_start)?;
    let inspector = process.inspector.clone();
    // The health port stays open until the very end, because the next controller on this machine takes a free port as
    // proof that this one has exited.
    let mut health_server = Box::pin(web::health_server(&settings.ports().health, &health, inspector).await?);
    let metrics_server = web::serve_metrics(settings.ports().metrics.clone(), health.clone(), process.scrapes.clone());
    metrics::BUILD.of([S::NAME, env!("CARGO_PKG_VERSION")]).set(1);
    metrics::RELOAD_FAILED.of([]).set(0);
    let mut work = Box::pin(settings.run(process));
    tokio::select! {
        outcome = &mut work => return outcome,
        _ = &mut health_server => return Err(Failure::Other("The health server has ended".into())),
        never = metrics_server => match never {},
        never = run_reloads(hangup, Listener::open(), effective, reloader) => match never {},
        () = run_systemd_notifications(&health) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("Stopping; running pods keep their network");
    notify(&[NotifyState::Stopping, NotifyState::Status("Stopping")]);
    stopping.cancel();
    timeout(STOP_TIMEOUT, work).await.unwrap_or_else(|_| {
        warn!("Stopped with unfinished work, which the next start resumes");
        Ok(())
    })
}

async fn run_reloads<S: Service>(
    mut hangup: Signal,
    listener: Listener,
    running: &[Effective],
    reloader: Reloader<S>,
) -> Infallible {
    // The last accepted secrets are kept, or else a SIGHUP would bring back those that the service started with.
    let mut accepted = StoredSecrets::default();
    loop {
        let (client, secrets) = tokio::select! {
            _ = hangup.recv() => (None, accepted.clone()),
            (client, secrets) = listener.next() => (Some(client), secrets),
        };
        let reply = reload(&secrets, running, &reloader).await;
        let reply = reply.map_err(|cause| format!("Not reloaded; the old settings stay. {cause}"));
        metrics::RELOAD_FAILED.of([]).set(reply.is_err().into());
        match &reply {
            Ok(outcome) => {
                info!("{outcome}");
                accepted = secrets;
            }
            Err(refusal) => warn!("{refusal}"),
        }
        if let Some(client) = client {
            client.answer(&reply).await;
        }
    }
}

async fn reload<S: Service>(secrets: &StoredSecrets, running: &[Effective], reloader: &Reloader<S>) -> Reply {
    let Loaded { settings, warnings, effective } = load::<S>(secrets).map_err(|error| error.to_string())?;
    let debug = settings.logging().debug;
    reloader.apply(settings).await?;
    logging::set_debug(debug);
    warnings.iter().for_each(|warning| warn!("{warning}"));
    Ok(match Vec::from_iter(needing_restart(running, &effective)).join(", ") {
        none if none.is_empty() => "Reloaded.".into(),
        some => format!("Reloaded. Only a restart applies {some}."),
    })
}

/// Sends systemd the status line, the readiness and the watchdog's pings. This runs on the thread that does the work,
/// so the watchdog fires if that thread is stuck.
async fn run_systemd_notifications(health: &Health) {
    let mut state = health.subscribe();
    let watchdog = sd_notify::watchdog_enabled();
    let mut watchdog_ticks =
        interval(watchdog.map_or(Duration::from_secs(1), |limit| limit / 3).max(Duration::from_millis(1)));
    let mut start_deadline = std::pin::pin!(sleep(START_TIMEOUT));
    let mut has_sent_ready = false;
    loop {
        let is_ready = tokio::select! {
            _ = watchdog_ticks.tick(), if watchdog.is_some() => {
                notify(&[NotifyState::Watchdog]);
                continue;
            }
            () = &mut start_deadline, if !has_sent_ready => true,
            Ok(()) = state.changed() => state.borrow().has_started(),
            else => return,
        };
        notify(&[NotifyState::Status(&state.borrow().status_line())]);
        if is_ready && !has_sent_ready {
            notify(&[NotifyState::Ready]);
            has_sent_ready = true;
        }
    }
}

fn show_in_status(failure: &impl ToString) {
    notify(&[NotifyState::Status(&failure.to_string().replace('\n', " "))]);
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        debug!("Cannot notify systemd: {error}");
    }
}

fn cannot_start(error: std::io::Error) -> Failure {
    Failure::Other(format!("Cannot start: {error}"))
}
