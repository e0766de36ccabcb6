//! Runs a reconciler's scenario with a fault at each of its writes.
//!
//! A run without faults shows which writes the scenario makes on the way up and on the way down. Each further run gives
//! the fault to one write of each direction. A new world costs more than a run, so the runs of a test follow each other
//! in one world. A write that the controller does not make again there gets a new world, where the fault must fire.

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::sync::OnceLock;

use super::inventory::BEFORE_THE_COLLECTOR;
use super::json::without_ids;
use super::{Fault, Inventory, Json, Mark, Request, Value, World};

/// After a crash, only the collector may know of a resource. This leaves time for its interval and its grace period.
const WITH_THE_COLLECTOR: u64 = 800;
/// A pool counts a pod towards its demand for a minute, and its status changes when that ends.
const LONGEST_AFTERMATH: u64 = 65;
/// It is a little longer than the default `drift_check_interval`.
const SECOND_PASS: u64 = 125;

/// The life of one object under one reconciler. The steps must not depend on how long anything takes.
pub trait Scenario {
    /// Patterns for writes that only some runs make, and that therefore cannot be given a fault in every run.
    const OCCASIONAL_WRITES: &[&str] = &[];

    /// Returns a world that has settled, with all that the scenario needs but is not about.
    fn arrange() -> World;

    /// Creates or changes the objects. It is called again after [`Self::tear_down`].
    fn act(world: &World);

    /// Waits for the end state and checks it. It is called again once the controller has settled.
    fn expect(world: &World);

    /// Undoes [`Self::act`]. The matrix then waits until the inventory is what it was before that.
    fn tear_down(world: &World);
}

/// Declares a module with the six tests of a [`Scenario`].
macro_rules! fault_matrix {
    ($module:ident, $scenario:ident) => {
        mod $module {
            use $crate::harness::{Fault, Matrix};

            static MATRIX: Matrix<super::$scenario> = Matrix::new();

            #[test]
            fn survives_a_lost_reply_to_each_write() {
                MATRIX.run_with(&Fault::LoseReply);
            }

            #[test]
            fn survives_a_crash_after_each_write() {
                MATRIX.run_with(&Fault::CrashAfter);
            }

            #[test]
            fn survives_a_409_for_each_write() {
                MATRIX.run_with(&Fault::Status(409));
            }

            #[test]
            fn survives_a_429_for_each_write() {
                MATRIX.run_with(&Fault::TooManyRequests(2));
            }

            #[test]
            fn survives_a_500_for_each_write() {
                MATRIX.run_with(&Fault::Status(500));
            }

            #[test]
            fn a_second_pass_and_a_restart_write_nothing() {
                MATRIX.run_a_second_pass();
            }
        }
    };
}
pub(crate) use fault_matrix;

pub struct Matrix<S> {
    /// The tests of one scenario share it.
    clean_run: OnceLock<CleanRun>,
    scenario: PhantomData<S>,
}

type Writes<'a> = [Option<&'a String>; 2];

struct CleanRun {
    writes_up: Vec<String>,
    /// When the end state has been reached.
    inventory: Inventory,
    writes_down: Vec<String>,
}

impl<S: Scenario> Matrix<S> {
    pub(crate) const fn new() -> Self {
        Self { clean_run: OnceLock::new(), scenario: PhantomData }
    }

    pub fn run_with(&self, fault: &Fault) {
        let CleanRun { writes_up, inventory, writes_down } = self.clean_run.get_or_init(Self::run_cleanly);
        let mut used_world: Option<World> = None;
        for index in 0..writes_up.len().max(writes_down.len()) {
            let mut writes = [writes_up.get(index), writes_down.get(index)];
            if let Some(world) = &used_world {
                writes = Self::run_once(world, fault, writes, inventory);
            }
            if writes != [None, None] {
                drop(used_world.take());
                eprintln!("Starting a new world");
                let world = used_world.insert(S::arrange());
                let missed = Self::run_once(world, fault, writes, inventory);
                assert!(missed == [None, None], "the controller never made {missed:?}, so the fault did not fire");
            }
        }
    }

    /// Takes a write for the way up and one for the way down, and returns those that the controller did not make.
    fn run_once<'a>(world: &World, fault: &Fault, [up, down]: Writes<'a>, inventory: &Inventory) -> Writes<'a> {
        world.controller().restart_after_each_crash();
        let before = world.inventory();
        let missed_up = with_fault(world, fault, up, || {
            S::act(world);
            S::expect(world);
            world.await_inventory_within(WITH_THE_COLLECTOR, inventory);
            S::expect(world);
        });
        let missed_down = with_fault(world, fault, down, || {
            S::tear_down(world);
            world.await_inventory_within(WITH_THE_COLLECTOR, &before);
        });
        [missed_up, missed_down]
    }

    pub fn run_a_second_pass(&self) {
        let world = S::arrange();
        S::act(&world);
        S::expect(&world);
        world.assert_a_second_pass_and_a_restart_write_nothing();
        S::expect(&world);
    }

    fn run_cleanly() -> CleanRun {
        eprintln!("Running without faults");
        let world = S::arrange();
        let before = world.inventory();
        let mark = world.mark();
        S::act(&world);
        S::expect(&world);
        world.await_no_orphans();
        let writes_up = Self::distinct_writes(&world, mark);
        let inventory = world.inventory();

        let mark = world.mark();
        S::tear_down(&world);
        world.await_inventory_within(BEFORE_THE_COLLECTOR, &before);
        CleanRun { writes_up, inventory, writes_down: Self::distinct_writes(&world, mark) }
    }

    fn distinct_writes(world: &World, mark: Mark) -> Vec<String> {
        let mut requests = world.requests_since(mark, "");
        requests.retain(|request| request.is_write() && request.has_succeeded());
        requests.retain(|request| !S::OCCASIONAL_WRITES.iter().any(|pattern| request.matches(pattern)));
        let mut seen = BTreeSet::new();
        let writes = Vec::from_iter(requests.iter().map(signature).filter(|write| seen.insert(write.clone())));
        assert!(!writes.is_empty(), "a scenario must make the controller write, on the way up and on the way down");
        writes
    }
}

impl World {
    /// Lets the controller finish, and then checks that it writes nothing in a search for drift or after a restart.
    #[track_caller]
    pub fn assert_a_second_pass_and_a_restart_write_nothing(&self) {
        self.sleep(LONGEST_AFTERMATH);
        self.settle();

        let mark = self.mark();
        self.sleep(SECOND_PASS);
        self.assert_no_writes_since(mark);

        self.controller().restart();
        self.sleep(LONGEST_AFTERMATH);
        assert!(self.controller().is_serving());
        assert!(!self.requests_since(mark, "neutron GET").is_empty(), "the controller should have read Neutron");
        self.assert_no_writes_since(mark);
    }
}

/// Does the work with the fault on the first write that has this signature. Returns the signature if there was none.
fn with_fault<'a>(world: &World, fault: &Fault, write: Option<&'a String>, work: impl FnOnce()) -> Option<&'a String> {
    let wanted = write.cloned();
    if let Some(write) = write {
        eprintln!("Running with {fault:?} for {write}");
    }
    let is_wanted = move |request: &Request| request.is_write() && Some(signature(request)) == wanted;
    let rule = world.inject("", fault.clone()).when(is_wanted).once().may_not_fire();
    work();
    rule.clear();
    write.filter(|_| rule.fired() == 0)
}

/// What tells one kind of write from another: its method, its path without ids, and the fields that it sets.
fn signature(request: &Request) -> String {
    let fields = match &request.body {
        _ if request.method == "POST" => Vec::new(),
        Value::Array(operations) => {
            let changes = operations.iter().filter(|operation| operation["op"] != "test");
            changes.map(|change| format!("{} {}", change["op"].text(), change["path"].text())).collect()
        }
        body => {
            body.entries().flat_map(|(outer, it)| it.entries().map(move |(key, _)| format!("{outer}.{key}"))).collect()
        }
    };
    let fields = Vec::from_iter(BTreeSet::from_iter(fields.iter().map(|field| without_ids(field))));
    format!("{} {} {} {}", request.service, request.method, without_ids(&request.path), fields.join(", "))
}
