//! Simulates controllers and daemons that run the real planners against an unreliable API server and Neutron.
//!
//! Two controllers run at once, without leader election. Each process sees each kind of object through its own cache,
//! which lags at random. Requests are delayed and reordered, replies are lost, and nodes reboot. A process can crash
//! between any two writes, with its last request still in flight. Meanwhile policies are created, edited and deleted.

mod controller;
mod node;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::json;

use self::node::Node;
use super::sizing::Size;
use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{KuryrPortPool, NodeReport, Offer, PoolPortChange};
use crate::api::namespace::Namespace;
use crate::api::network_policy::NetworkPolicy;
use crate::api::pod::Pod;
use crate::testing::{from, network, pool_of};

const NODES: usize = 2;
const CONTROLLERS: usize = 2;
const POD_NAMES: usize = 8;
/// The first namespace never has a policy. Each other one may have one, which gives its pods a class of their own.
/// So each node has as many pools as there are namespaces, and the first is its default pool.
const NAMESPACES: usize = 3;

/// Every state that a kind of object has been in. A cache is a position in it.
struct History<T>(Vec<Rc<T>>);

impl<T: Clone> History<T> {
    fn now(&self) -> Rc<T> {
        self.0[self.newest()].clone()
    }

    fn newest(&self) -> usize {
        self.0.len() - 1
    }

    fn change(&mut self, change: impl FnOnce(&mut T)) {
        let mut next = T::clone(&self.now());
        change(&mut next);
        self.0.push(Rc::new(next));
    }
}

#[derive(Clone, Copy, Default)]
struct Caches {
    pods: usize,
    kuryr_ports: usize,
    pools: usize,
    policies: usize,
}

type KuryrPorts = BTreeMap<usize, Rc<KuryrPort>>;
/// The generation of each namespace's policy.
type Policies = BTreeMap<usize, i64>;

enum Write {
    /// This write succeeds only if the stored KuryrPort is still the one that was read, or is still absent.
    KuryrPort {
        name: usize,
        read: Option<Rc<KuryrPort>>,
        to: Option<Rc<KuryrPort>>,
    },
    Pool(usize, Vec<PoolPortChange>),
    Offer(usize, Offer),
    Report(usize, NodeReport),
    CreatePort(usize, Id),
    DeletePort(Id),
}

/// A pass makes its writes in order, and ends at the first that fails.
struct Pass {
    process: usize,
    writes: Vec<Write>,
}

/// A safeguard that a test turns off, to show that the checks can fail.
#[derive(Clone, Copy, PartialEq)]
enum Safeguard {
    CheckOfClaims,
    ListOfPolicies,
    GenerationsInOffers,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    refusals: usize,
    reuses: usize,
    choices: usize,
    choices_under_policies: usize,
    /// How often a pod's KuryrPort named another port than its node had given it.
    disagreements: usize,
    /// How often a pod ended before it had a KuryrPort.
    unrecorded_ends: usize,
}

struct World {
    rng: TestRng,
    faulty: bool,
    without: Option<Safeguard>,
    size: Size,
    serial: usize,
    pods: History<BTreeMap<usize, Rc<Pod>>>,
    kuryr_ports: History<KuryrPorts>,
    pools: History<Vec<Rc<KuryrPortPool>>>,
    policies: History<Policies>,
    /// The position in `policies` at which each pod was created, by UID.
    created_at: BTreeMap<String, usize>,
    /// The pool that each port is marked with.
    neutron: BTreeMap<Id, usize>,
    /// The generation of each namespace's policy whose rules its security group has in Neutron.
    rules: Policies,
    /// The controllers' caches come first, followed by the daemons'.
    caches: [Caches; CONTROLLERS + NODES],
    nodes: [Node; NODES],
    in_flight: Vec<Pass>,
    /// The UID of the pod that has had each generation of each port since its node booted.
    served: BTreeMap<(Id, u64), String>,
    counts: Counts,
}

fn node_of(name: usize) -> usize {
    name % NODES
}

fn namespace_of(name: usize) -> usize {
    name % NAMESPACES
}

fn name_of(pod: &crate::api::ObjectKey) -> usize {
    pod.name.parse().unwrap()
}

fn pool_index(node: usize, class: usize) -> usize {
    node * NAMESPACES + class
}

fn namespace(number: usize) -> Namespace {
    from(json!({"metadata": {"name": format!("ns{number}")}}))
}

fn pod_named(name: usize, node: usize, uid: &str) -> Pod {
    let metadata = json!({"namespace": format!("ns{}", namespace_of(name)), "name": name.to_string(), "uid": uid});
    from(json!({"metadata": metadata, "spec": {"nodeName": format!("node{node}")}}))
}

fn policy_objects(policies: &Policies) -> Vec<Arc<NetworkPolicy>> {
    let object = |(number, generation): (&usize, &i64)| {
        let metadata =
            json!({"namespace": format!("ns{number}"), "uid": format!("p{number}"), "generation": generation});
        Arc::new(from(
            json!({"metadata": metadata, "spec": {"podSelector": {}, "ingress": [{"ports": [{"port": 80}]}]}}),
        ))
    };
    policies.iter().map(object).collect()
}

impl World {
    fn new(seed: u64, without: Option<Safeguard>) -> Self {
        let pool = |index: usize| {
            let mut pool = pool_of(&[]);
            crate::testing::rename(&mut pool.metadata, &index.to_string());
            pool.spec.network = Some(network());
            Rc::new(pool)
        };
        let mut nodes = <[Node; NODES]>::default();
        // In a part of the runs, one node still has a daemon that leaves every choice to the controllers.
        nodes[0].is_old = seed.is_multiple_of(3);
        Self {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
            faulty: true,
            without,
            size: Size { urgent: 1, wanted: 1, full: 3, max: 3 },
            serial: 0,
            pods: History(vec![Rc::default()]),
            kuryr_ports: History(vec![Rc::default()]),
            pools: History(vec![Rc::new((0..NODES * NAMESPACES).map(pool).collect())]),
            policies: History(vec![Rc::default()]),
            created_at: BTreeMap::new(),
            neutron: BTreeMap::new(),
            rules: Policies::new(),
            caches: Default::default(),
            nodes,
            in_flight: Vec::new(),
            served: BTreeMap::new(),
            counts: Counts::default(),
        }
    }

    fn random_below(&mut self, limit: usize) -> usize {
        self.rng.next_u32() as usize % limit
    }

    fn fault(&mut self, one_in: usize) -> bool {
        self.faulty && self.random_below(one_in) == 0
    }

    fn step(&mut self) -> Result<(), String> {
        let name = self.random_below(POD_NAMES);
        let node = self.random_below(NODES);
        let class = self.random_below(NAMESPACES);
        let controller = self.random_below(CONTROLLERS);
        match self.random_below(110) {
            0..2 if self.faulty => self.replace_pod(name),
            2 if self.fault(2) => self.change_policy(),
            3 if self.fault(4) => self.restart(controller),
            4 if self.fault(4) => self.restart(CONTROLLERS + node),
            5 if self.fault(20) => self.reboot(node),
            6 if self.faulty => {
                let (wanted, max) = (self.random_below(3), 1 + self.random_below(3));
                self.size = Size { urgent: wanted, wanted, full: max, max };
            }
            7..27 => self.catch_up(),
            27..38 => self.reconcile_pod(controller, name),
            38..48 => self.reconcile_pool(controller, pool_index(node, class)),
            48..56 => self.reconcile_node(node),
            56..66 => return self.sync_kubelet(name),
            66 => self.apply_rules(controller),
            67.. => return self.deliver(),
            _ => {}
        }
        Ok(())
    }

    /// Deletes the pod by force, and may immediately create a new pod with the same name.
    fn replace_pod(&mut self, name: usize) {
        self.serial += 1;
        let fresh = pod_named(name, node_of(name), &format!("uid{}", self.serial));
        self.created_at.insert(fresh.uid().into(), self.policies.newest());
        let comes_back = self.random_below(3) > 0;
        self.pods.change(|pods| drop(if comes_back { pods.insert(name, Rc::new(fresh)) } else { pods.remove(&name) }));
    }

    /// Each generation stands for stricter rules than all before it.
    fn change_policy(&mut self) {
        let number = 1 + self.random_below(NAMESPACES - 1);
        let generation = self.policies.0.len() as i64;
        let is_deleted = self.random_below(3) == 0;
        self.policies.change(|all| _ = if is_deleted { all.remove(&number) } else { all.insert(number, generation) });
    }

    fn restart(&mut self, process: usize) {
        self.in_flight.iter_mut().filter(|pass| pass.process == process).for_each(|pass| pass.writes.truncate(1));
        self.caches[process] = Caches {
            pods: self.pods.newest(),
            kuryr_ports: self.kuryr_ports.newest(),
            pools: self.pools.newest(),
            policies: self.policies.newest(),
        };
    }

    fn reboot(&mut self, node: usize) {
        self.served.retain(|(port, _), _| self.neutron.get(port).is_none_or(|pool| pool / NAMESPACES != node));
        self.nodes[node] = Node { is_old: self.nodes[node].is_old, ..Node::default() };
        self.restart(CONTROLLERS + node);
    }

    fn catch_up(&mut self) {
        let process = self.random_below(CONTROLLERS + NODES);
        match self.random_below(7) {
            0 | 1 => self.caches[process].pods = self.pods.newest(),
            2 | 3 => self.caches[process].kuryr_ports = self.kuryr_ports.newest(),
            4 | 5 => self.caches[process].pools = self.pools.newest(),
            _ => self.caches[process].policies = self.policies.newest(),
        }
    }

    fn cached(&self, process: usize) -> (Rc<Vec<Rc<KuryrPortPool>>>, Rc<KuryrPorts>) {
        let caches = self.caches[process];
        (self.pools.0[caches.pools].clone(), self.kuryr_ports.0[caches.kuryr_ports].clone())
    }

    fn begin(&mut self, process: usize, writes: Vec<Write>) {
        if !writes.is_empty() {
            self.in_flight.push(Pass { process, writes });
        }
    }

    /// Fails if the port allows more than a policy does that has existed since before the pod was created.
    fn check_isolation(&self, name: usize, uid: &str, port: &Id) -> Result<(), String> {
        let namespace = namespace_of(name);
        let class = self.neutron[port] % NAMESPACES;
        let since = &self.policies.0[self.created_at[uid]..];
        let is_fit = match since.iter().all(|policies| policies.contains_key(&namespace)) {
            true => class == namespace && self.rules.get(&class) >= since[0].get(&class),
            false => class == namespace || class == 0,
        };
        if is_fit { Ok(()) } else { Err(format!("{uid} is more open on {port} than its policies")) }
    }

    fn deliver(&mut self) -> Result<(), String> {
        if self.in_flight.is_empty() {
            return Ok(());
        }
        let chosen = self.random_below(self.in_flight.len());
        let Pass { process, mut writes } = self.in_flight.swap_remove(chosen);
        let request_lost = self.fault(25);
        let reply_lost = self.fault(25);
        if !request_lost && self.apply(writes.remove(0))? && !reply_lost {
            self.begin(process, writes);
        }
        Ok(())
    }

    fn apply(&mut self, write: Write) -> Result<bool, String> {
        match write {
            Write::KuryrPort { name, read, to } => {
                if self.kuryr_ports.now().get(&name).map(Rc::as_ptr) != read.as_ref().map(Rc::as_ptr) {
                    return Ok(false);
                }
                self.kuryr_ports.change(|all| {
                    drop(match to {
                        Some(kuryr_port) => all.insert(name, kuryr_port),
                        None => all.remove(&name),
                    })
                });
            }
            Write::Pool(index, changes) => {
                let listed = &self.pools.now()[index].spec.ports;
                if changes
                    .iter()
                    .any(|change| listed.get(&change.port).map(|port| port.generation) != change.from_generation)
                {
                    return Ok(false);
                }
                self.pools.change(|pools| {
                    let ports = &mut Rc::make_mut(&mut pools[index]).spec.ports;
                    for PoolPortChange { port, to, .. } in changes {
                        ports.remove(&port);
                        ports.extend(to.map(|entry| (port, entry)));
                    }
                });
            }
            Write::Offer(index, offer) => {
                self.pools.change(|pools| Rc::make_mut(&mut pools[index]).spec.offer = Some(offer))
            }
            Write::Report(index, report) => {
                self.pools.change(|pools| Rc::make_mut(&mut pools[index]).status.report = report)
            }
            Write::CreatePort(index, id) => drop(self.neutron.insert(id, index)),
            Write::DeletePort(id) => {
                if let Some(uid) = self.nodes.iter().find_map(|node| node.sandboxes.get(&id)) {
                    return Err(format!("{id} was deleted under {uid}"));
                }
                self.neutron.remove(&id);
            }
        }
        Ok(true)
    }

    fn run_until(&mut self, goal: &str, reached: impl Fn(&Self) -> bool) -> Result<(), String> {
        for _ in 0..100_000 {
            if reached(self) {
                return Ok(());
            }
            self.step()?;
        }
        Err(format!("it never came to pass that {goal}"))
    }

    fn run(&mut self) -> Result<(), String> {
        (0..6_000).try_for_each(|_| self.step())?;
        self.faulty = false;
        self.run_until("every pod runs on the port in its record", |world| {
            world.pods.now().iter().all(|(name, pod)| {
                let port = world.kuryr_ports.now().get(name).and_then(|kuryr_port| kuryr_port.ports().next());
                port.and_then(|port| world.nodes[node_of(*name)].sandboxes.get(&port))
                    .is_some_and(|uid| uid == pod.uid())
            })
        })?;
        self.pods.change(BTreeMap::clear);
        self.size = Size::default();
        self.run_until("nothing is left", |world| {
            world.neutron.is_empty()
                && world.in_flight.is_empty()
                && world.kuryr_ports.now().is_empty()
                && world.pools.now().iter().all(|it| it.spec.ports.is_empty() && it.status.report.claims.is_empty())
                && world.nodes.iter().all(|node| node.slots.is_empty() && node.parked.is_empty())
        })
    }
}

#[test]
fn no_port_goes_to_two_pods_no_pod_is_too_open_and_no_port_leaks() {
    let mut totals = [0; 6];
    for seed in 0..200 {
        let mut world = World::new(seed, None);
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        let Counts { refusals, reuses, choices, choices_under_policies, disagreements, unrecorded_ends } = world.counts;
        let counts = [refusals, reuses, choices, choices_under_policies, disagreements, unrecorded_ends];
        totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    }
    assert!(totals.iter().all(|total| *total > 100), "too tame: {totals:?}");
}

fn fails_without(safeguard: Safeguard, harm: &str) -> bool {
    (0..100).any(|seed| World::new(seed, Some(safeguard)).run().is_err_and(|error| error.contains(harm)))
}

#[test]
fn without_the_daemons_check_a_port_goes_to_two_pods() {
    assert!(fails_without(Safeguard::CheckOfClaims, "went to both"));
}

#[test]
fn a_daemon_that_trusted_its_watch_of_the_policies_would_start_a_pod_too_open() {
    assert!(fails_without(Safeguard::ListOfPolicies, "more open"));
}

#[test]
fn an_offer_without_generations_would_start_a_pod_under_outdated_rules() {
    assert!(fails_without(Safeguard::GenerationsInOffers, "more open"));
}
