//! Starts, stops and inspects a controller, as systemd and an operator would.

use std::cell::{Ref, RefMut};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use kuryr::config::ControllerSettings;
use kuryr::runtime::{Health, Process, Reloader, Transport};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::api::Client;
use super::log::Log;
use super::{World, conf};

const FIRST_HEALTH_PORT: usize = 8082;

/// One installation of `kuryr-controller`, which outlasts its restarts.
#[derive(Clone, Copy)]
pub struct Controller<'a> {
    world: &'a World,
    /// The first controller has 0. Each [`super::Request`] names its sender by this number.
    pub number: usize,
}

#[derive(Default)]
pub(super) struct Installation {
    options: String,
    restarts_after_a_crash: bool,
    /// Oldest first.
    runs: Vec<Run>,
}

struct Run {
    /// Yields `None` after a crash.
    task: JoinHandle<Option<Result<(), String>>>,
    exit: Option<Result<(), String>>,
    killed: CancellationToken,
    stopping: CancellationToken,
    health: Health,
    reloader: Rc<Reloader<ControllerSettings>>,
    log: Log,
}

impl World {
    /// The first controller.
    pub fn controller(&self) -> Controller<'_> {
        Controller { world: self, number: 0 }
    }

    /// Starts a further controller, with the world's options and then these, and waits until it stands by or serves.
    #[track_caller]
    pub fn add_controller(&self, options: &str) -> Controller<'_> {
        let number = self.installations.borrow().len();
        self.installations.borrow_mut().push(Installation::default());
        let controller = Controller { world: self, number };
        controller.set_options(options);
        controller.start();
        controller
    }

    /// Restarts the first controller with the world's options and then these, which replace those of an earlier call.
    #[track_caller]
    pub fn configure(&self, options: &str) {
        self.controller().set_options(options);
        self.controller().restart();
    }

    pub(super) fn controllers(&self) -> impl Iterator<Item = Controller<'_>> {
        (0..self.installations.borrow().len()).map(|number| Controller { world: self, number })
    }
}

impl Controller<'_> {
    /// Sets what follows the world's options in this controller's `kuryr.conf`. The next start or reload reads it.
    pub fn set_options(&self, options: &str) {
        self.installation().options = options.into();
    }

    /// Starts the controller and waits until it is ready.
    #[track_caller]
    pub fn start(&self) {
        self.start_without_waiting();
        self.await_ready();
    }

    #[track_caller]
    pub fn start_without_waiting(&self) {
        assert!(!self.is_running(), "controller {} runs already", self.number);
        let settings = self.settings().expect("kuryr.conf is invalid");
        let (process, reloader) = Process::new();
        let health = process.health.clone();
        let stopping = process.stopping.clone();
        let killed = CancellationToken::new();
        let handler = self.world.gateway.handler(Client { controller: self.number, killed: killed.clone() });
        let log = Log::new(self.world.gateway.epoch);
        let work = log.capture(kuryr::controller::run(settings, process, Transport::InProcess(handler)));
        let kill = killed.clone();
        let task = self.world.tasks.spawn_local(async move {
            // A process that has ended sends nothing more, although its clients' own tasks are still there.
            let _at_exit = kill.clone().drop_guard();
            tokio::select! {
                biased;
                () = kill.cancelled() => None,
                exit = taking_time(work) => Some(exit.map_err(|failure| failure.to_string())),
            }
        });
        let run = Run { task, exit: None, killed, stopping, health, reloader: reloader.into(), log };
        self.installation().runs.push(run);
    }

    #[track_caller]
    pub fn await_ready(&self) {
        self.world.until("the controller to be ready", || {
            assert!(self.run().exit.is_none(), "the controller has exited with {:?}", self.run().exit);
            self.is_ready()
        });
    }

    /// Sends SIGTERM, and waits for a clean exit.
    #[track_caller]
    pub fn stop(&self) {
        self.run().stopping.cancel();
        assert_eq!(self.await_exit(), Ok(()));
    }

    /// Sends SIGKILL. Requests that are under way still take effect.
    pub fn crash(&self) {
        self.run().killed.cancel();
    }

    /// Stops the controller if it runs, starts it, and waits until it is ready.
    #[track_caller]
    pub fn restart(&self) {
        if self.is_running() {
            self.stop();
        }
        self.start();
    }

    /// From here on the controller is started again as soon as it crashes.
    pub fn restart_after_each_crash(&self) {
        self.installation().restarts_after_a_crash = true;
    }

    /// Like `kuryrctl reload` after [`Self::set_options`]. Fails with the reason why the old settings stay.
    #[track_caller]
    pub fn reload(&self, options: &str) -> Result<(), String> {
        self.set_options(options);
        let settings = self.settings()?;
        let reloader = self.run().reloader.clone();
        let reload = self.world.tasks.spawn_local(async move { reloader.apply(settings).await });
        self.world.until("the reload", || reload.is_finished());
        reload.now_or_never().unwrap().unwrap()
    }

    /// Returns the message that the process would die with, if it fails.
    #[track_caller]
    pub fn await_exit(&self) -> Result<(), String> {
        self.world.until("the controller to exit", || self.run().exit.clone())
    }

    pub fn is_running(&self) -> bool {
        self.installation().runs.last().is_some_and(|run| !run.killed.is_cancelled())
    }

    /// Whether `/ready` answers "ok". A standby is ready too.
    pub fn is_ready(&self) -> bool {
        self.is_running() && self.run().health.error().is_none()
    }

    /// Whether it leads, or is an active member of a group.
    pub fn is_serving(&self) -> bool {
        self.is_running() && self.status_line().starts_with("Serving")
    }

    pub fn is_standing_by(&self) -> bool {
        self.is_running() && self.status_line().starts_with("Standing by")
    }

    /// What `systemctl status` shows. While the controller is not ready, `/ready` gives the same text.
    pub fn status_line(&self) -> String {
        self.run().health.status_line()
    }

    /// The log since the last start, with debug messages.
    pub fn log(&self) -> String {
        self.run().log.lines().join("\n")
    }

    pub(super) fn log_of_all_runs(&self) -> Vec<String> {
        let installation = self.installation();
        installation.runs.iter().flat_map(|run| [vec!["(start)".into()], run.log.lines()].concat()).collect()
    }

    /// Notes an exit, fails the test if the controller has panicked, and restarts it if that is wanted.
    pub(super) fn supervise(&self) {
        let mut installation = self.installation();
        let Some(run) = installation.runs.last_mut() else { return };
        assert_eq!(run.log.first_error(), None, "the controller has logged an error");
        if run.exit.is_some() || !run.task.is_finished() {
            return;
        }
        let exit = (&mut run.task).now_or_never().unwrap().expect("the controller has panicked");
        let has_crashed = exit.is_none();
        run.exit = Some(exit.unwrap_or(Err("killed".into())));
        if has_crashed && installation.restarts_after_a_crash {
            drop(installation);
            self.start_without_waiting();
        }
    }

    /// The controller takes an earlier holder of the Lease for its own last run if that had the same health port.
    fn settings(&self) -> Result<ControllerSettings, String> {
        let port = FIRST_HEALTH_PORT + self.number;
        conf::load(&format!("[health_server]\nport = {port}\n{}\n{}", self.world.options, self.installation().options))
    }

    fn installation(&self) -> RefMut<'_, Installation> {
        RefMut::map(self.world.installations.borrow_mut(), |all| &mut all[self.number])
    }

    fn run(&self) -> Ref<'_, Run> {
        let installations = self.world.installations.borrow();
        Ref::map(installations, |all| all[self.number].runs.last().expect("the controller has never been started"))
    }
}

/// Moves the paused clock by a nanosecond whenever the work is polled. A real clock never stands still, and a
/// controller that waits until a deadline has passed would otherwise spin at that very deadline.
async fn taking_time<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| {
        // The clock moves at the first poll, and the rest of this future only yields.
        let _ = tokio::time::advance(Duration::from_nanos(1)).now_or_never();
        work.as_mut().poll(context)
    })
    .await
}
