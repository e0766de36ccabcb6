//! The ways to let simulated time pass. All durations are in seconds.

use std::time::Duration;

use tokio::time::timeout;

use super::World;

/// It is longer than a few of the controller's longest back-offs, which last 20 s.
const USUAL_LIMIT: u64 = 120;
/// It is longer than the pauses between the steps of any work that does not fail.
const QUIET_PERIOD: u64 = 4;
/// A condition is checked after each request, and at least this often. Nothing announces a log line, or that Octavia
/// has finished its work.
const LONGEST_STEP: Duration = Duration::from_secs(1);

/// What a condition returns: `true`, or `Some` with what it has found.
pub trait Outcome {
    type Found;

    fn found(self) -> Option<Self::Found>;
}

impl Outcome for bool {
    type Found = ();

    fn found(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Outcome for Option<T> {
    type Found = T;

    fn found(self) -> Self {
        self
    }
}

pub(super) struct Invariant {
    description: String,
    holds: Box<dyn Fn(&World) -> bool>,
}

impl World {
    /// The simulated time since the world was made.
    pub fn now(&self) -> Duration {
        self.gateway.epoch.elapsed()
    }

    /// Waits for a condition, and fails the test after two simulated minutes.
    #[track_caller]
    pub fn until<T: Outcome>(&self, description: &str, condition: impl FnMut() -> T) -> T::Found {
        self.within(USUAL_LIMIT, description, condition)
    }

    /// Like [`Self::until`], with a limit of its own.
    #[track_caller]
    pub fn within<T: Outcome>(&self, seconds: u64, description: &str, mut condition: impl FnMut() -> T) -> T::Found {
        let deadline = self.now() + Duration::from_secs(seconds);
        // The test may have changed a port in Neutron, which nothing else tells the nodes.
        self.gateway.ports_changed.notify_one();
        loop {
            if let Some(found) = condition().found() {
                return found;
            }
            assert!(self.now() < deadline, "gave up after {seconds} s of waiting for {description}");
            self.step(deadline);
        }
    }

    pub fn sleep(&self, seconds: u64) {
        let end = self.now() + Duration::from_secs(seconds);
        self.within(seconds, "time to pass", || self.now() >= end);
    }

    /// Waits until no controller has written for a few seconds. One that backs off after a failure looks settled too.
    #[track_caller]
    pub fn settle(&self) {
        self.settle_for(QUIET_PERIOD);
    }

    /// Waits until no controller has written for this long.
    #[track_caller]
    pub fn settle_for(&self, seconds: u64) {
        let start = self.now();
        let is_quiet = || self.now() >= self.gateway.last_write().max(start) + Duration::from_secs(seconds);
        self.within(seconds + USUAL_LIMIT, "the writes to end", is_quiet);
    }

    /// Waits until the controllers have settled and `check` finds no problem. It suits a check that is expensive,
    /// because that is repeated only after further writes.
    #[track_caller]
    pub fn settle_until(&self, seconds: u64, check: impl Fn() -> Result<(), String>) {
        let deadline = self.now() + Duration::from_secs(seconds);
        loop {
            self.settle();
            let Err(problem) = check() else { return };
            assert!(self.now() < deadline, "gave up after {seconds} s: {problem}");
            let checked = self.gateway.last_write();
            self.within(seconds, "a write", || self.gateway.last_write() > checked || self.now() >= deadline);
        }
    }

    /// Checks a condition after every request for the rest of the test. The condition must not wait.
    #[track_caller]
    pub fn always(&self, description: &str, holds: impl Fn(&Self) -> bool + 'static) {
        assert!(holds(self), "it is not true that {description}");
        self.invariants.borrow_mut().push(Invariant { description: description.into(), holds: Box::new(holds) });
    }

    fn step(&self, deadline: Duration) {
        let longest = LONGEST_STEP.min(deadline - self.now());
        let _ = self.tasks.block_on(&self.runtime, timeout(longest, self.gateway.activity.notified()));
        assert!(!self.cluster_task.is_finished(), "the simulated nodes have panicked");
        self.controllers().for_each(|controller| controller.supervise());
        for Invariant { description, holds } in self.invariants.borrow().iter() {
            assert!(holds(self), "it is no longer true that {description}");
        }
    }
}
