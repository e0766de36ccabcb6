//! A service's life: configuration, logs, systemd's notifications, signals and the exit code.

use std::process::ExitCode;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, error, info, warn};

use super::{Health, logging};
use crate::config::{EXIT_BAD_CONFIG, LoadError, Loaded, Located, Logging, Problem};

/// How long `systemctl start` waits to learn whether the configuration works. Peers that are down take longer,
/// and must not hold up the boot.
const START_PATIENCE: Duration = Duration::from_secs(10);
const STOP_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// A restart would fail the same way.
    #[error(transparent)]
    Config(#[from] Problem),
    #[error("{0}")]
    Other(String),
}

#[derive(Clone, Default)]
pub struct Process {
    pub health: Health,
    /// Cancelled on SIGTERM: take no new work, finish what is in hand, and return.
    pub stopping: CancellationToken,
}

/// Implemented by a program's settings.
pub trait Service: Sized {
    const NAME: &str;

    fn logging(&self) -> &Logging;
    fn health_port(&self) -> &Located<u16>;
    fn run(self, process: Process) -> impl Future<Output = Result<(), Failure>>;
}

pub fn main<S: Service>(loaded: Result<Loaded<S>, LoadError>) -> ExitCode {
    let Loaded { settings, warnings } = match loaded {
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
        // The work is waiting, not computing. One thread does it in the least memory.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(cannot_start)?;
        let outcome = runtime.block_on(supervise(settings));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    error!(target: logging::FATAL, "{failure}");
    show_in_status(&failure);
    match failure {
        Failure::Config(_) => ExitCode::from(EXIT_BAD_CONFIG),
        Failure::Other(_) => ExitCode::FAILURE,
    }
}

async fn supervise<S: Service>(settings: S) -> Result<(), Failure> {
    let process = Process::default();
    let mut terminate = signal(SignalKind::terminate()).map_err(cannot_start)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot_start)?;
    // Log rotation sends it, and unhandled it would end the process.
    let _hangup = signal(SignalKind::hangup()).map_err(cannot_start)?;
    // It keeps its port to the end, which tells the next controller on this machine that we have gone.
    let mut health_server = Box::pin(process.health.listen(settings.health_port()).await?);
    let mut work = Box::pin(settings.run(process.clone()));
    tokio::select! {
        outcome = &mut work => return outcome,
        _ = &mut health_server => return Err(Failure::Other("The health server has ended".into())),
        () = keep_systemd_informed(&process.health) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("Stopping; running pods keep their network");
    notify(&[NotifyState::Stopping, NotifyState::Status("Stopping")]);
    process.stopping.cancel();
    timeout(STOP_PATIENCE, work).await.unwrap_or_else(|_| {
        warn!("Stopped with work in hand; the next start takes it up");
        Ok(())
    })
}

/// The watchdog is fed from the thread that does the work, so it starves when that thread is stuck.
async fn keep_systemd_informed(health: &Health) {
    let mut state = health.subscribe();
    let watchdog = sd_notify::watchdog_enabled();
    let mut feeding =
        interval(watchdog.map_or(Duration::from_secs(1), |limit| limit / 3).max(Duration::from_millis(1)));
    let mut patience = std::pin::pin!(sleep(START_PATIENCE));
    let mut announced = false;
    loop {
        let due = tokio::select! {
            _ = feeding.tick(), if watchdog.is_some() => {
                notify(&[NotifyState::Watchdog]);
                continue;
            }
            () = &mut patience, if !announced => true,
            Ok(()) = state.changed() => state.borrow().has_started(),
            else => return,
        };
        notify(&[NotifyState::Status(&state.borrow().status_line())]);
        if due && !announced {
            notify(&[NotifyState::Ready]);
            announced = true;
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
