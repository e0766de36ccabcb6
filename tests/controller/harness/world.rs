//! A cluster, its cloud and its controllers, which belong to one test.

use std::cell::RefCell;
use std::sync::Arc;

use stand_ins::kubernetes::Kubernetes;
use stand_ins::openstack::OpenStack;
use tokio::runtime::{Builder, EnterGuard, Runtime};
use tokio::task::{JoinHandle, LocalSet};

use super::api::{Gateway, OPENSTACK_URL};
use super::cluster::Cluster;
use super::controller::Installation;
use super::waiting::Invariant;
use super::{CloudOptions, Json, Release};

/// How many of the last log lines and requests a failed test prints.
const TAIL: usize = 40;

/// A thread can have only one world at a time, because the world's clock is the thread's.
pub struct World {
    /// What a test does through these two is not in the request log, and no fault applies to it.
    pub kube: Kubernetes,
    pub cloud: OpenStack,
    pub(super) options: String,
    pub(super) gateway: Arc<Gateway>,
    pub(super) cluster: Cluster,
    pub(super) cluster_task: JoinHandle<()>,
    pub(super) installations: RefCell<Vec<Installation>>,
    pub(super) invariants: RefCell<Vec<Invariant>>,
    // Fields are dropped in this order, and the tasks need the runtime until then.
    pub(super) tasks: LocalSet,
    _clock: EnterGuard<'static>,
    pub(super) runtime: Runtime,
}

impl World {
    /// A world with a running controller that has settled. `options` are lines of `kuryr.conf` with their sections.
    /// With none, the controller has the configuration that we ship.
    #[track_caller]
    pub fn start(options: &[&str]) -> Self {
        Self::new(options).started()
    }

    /// A world with the nodes `node1` and `node2`, whose controller has not been started. The custom resources do not
    /// exist until it has.
    pub fn new(options: &[&str]) -> Self {
        Self::with_cloud(CloudOptions::default(), options)
    }

    /// Like [`Self::new`], in another kind of cloud.
    pub fn with_cloud(cloud: CloudOptions, options: &[&str]) -> Self {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        // Between two waits the stand-ins must read the paused clock too. The guard borrows its handle for good.
        let _clock = Box::leak(Box::new(runtime.handle().clone())).enter();
        let backend = cloud.backend;
        let kube = Kubernetes::new();
        let cloud = OpenStack::new(OPENSTACK_URL, cloud);
        let gateway = Gateway::new(kube.clone(), cloud.clone());
        let cluster = Cluster::new(gateway.clone(), backend);
        let tasks = LocalSet::new();
        let world = Self {
            kube,
            cloud,
            options: options.join("\n"),
            gateway,
            cluster_task: tasks.spawn_local(cluster.clone().run()),
            cluster,
            installations: vec![Installation::default()].into(),
            invariants: RefCell::default(),
            tasks,
            _clock,
            runtime,
        };
        // The manifests that an operator applies create it. Their roles and policies mean nothing to the stand-in.
        world.namespace("kuryr-nodes");
        world.register_node("node1", "node1", &["192.0.2.11", "2001:db8::11"]);
        world.register_node("node2", "node2.lab.test", &["192.0.2.12", "2001:db8::12"]);
        world
    }

    /// Like [`Self::new`], on this release of Neutron and for a user who has only the role `member`.
    pub fn of_member(neutron: Release, options: &[&str]) -> Self {
        let options = [&["[neutron]\nusername = tenant"], options].concat();
        let world = Self::with_cloud(CloudOptions { neutron, ..CloudOptions::default() }, &options);
        world.cloud.add_user("tenant", "kuryr", &["member"]);
        world
    }

    /// Starts the controller and lets it settle.
    #[track_caller]
    pub fn started(self) -> Self {
        self.controller().start();
        self.settle();
        self
    }

    fn print_account(&self) {
        let tail = |lines: Vec<String>| lines[lines.len().saturating_sub(TAIL)..].join("\n");
        eprintln!("\nThe test failed at {:.3} s of simulated time.", self.now().as_secs_f64());
        for controller in self.controllers() {
            let log = controller.log_of_all_runs();
            if !log.is_empty() {
                let state = if controller.is_running() { controller.status_line() } else { "Not running".into() };
                eprintln!("\nController {}: {state}\n{}", controller.number, tail(log));
            }
        }
        eprintln!("\nEvents:");
        for event in self.kube.list("events") {
            let object = event["involvedObject"]["name"].text();
            eprintln!("{object}: {}: {}", event["reason"].text(), event["message"].text());
        }
        let requests = self.requests("").into_iter().filter(|request| !request.is_routine());
        eprintln!("\nLast requests:\n{}", tail(requests.map(|request| request.to_string()).collect()));
        eprintln!("\nFaults that never fired: {:?}", self.gateway.rules_that_never_fired());
        eprintln!("Calls that the cloud does not imitate: {:?}", self.cloud.not_imitated());
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return self.print_account();
        }
        let idle_rules = self.gateway.rules_that_never_fired();
        let not_imitated = self.cloud.not_imitated();
        if !idle_rules.is_empty() || !not_imitated.is_empty() {
            self.print_account();
            panic!("these faults never fired: {idle_rules:?}; these calls are not imitated: {not_imitated:?}");
        }
    }
}
