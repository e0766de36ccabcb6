//! Simulates controllers and daemons that run the real planners against an unreliable API server and Neutron.
//!
//! Two controllers run at once, without leader election. Each process sees each kind of object through its own cache,
//! which lags at random. Requests are delayed and reordered, replies are lost, and nodes reboot. A process can crash
//! between any two writes, with its last request still in flight.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::changes::{PoolInputs, plan_changes};
use super::node::{Task, accepts_claim, next_task, node_report};
use super::port_state::{PoolView, PortState, is_claim_invalid, release_claim, retire_after_pod};
use super::sizing::Size;
use crate::api::Id;
use crate::api::attachment::{PodEnd, Slot, SlotState};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{KuryrPortPool, NodeReport, PoolPort, PoolPortChange, UNKNOWN_NAMESPACE};
use crate::api::pod::Pod;
use crate::features::pods::plan::steps::{Step, next_step};
use crate::testing::{id, network, pod, pool_of};

const NODES: usize = 2;
const CONTROLLERS: usize = 2;
const POD_NAMES: usize = 8;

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
}

enum Write {
    /// This write succeeds only if the stored KuryrPort is still the one that was read, or is still absent.
    KuryrPort {
        name: usize,
        read: Option<Rc<KuryrPort>>,
        to: Option<Rc<KuryrPort>>,
    },
    Pool(usize, Vec<PoolPortChange>),
    Report(usize, NodeReport),
    CreatePort(usize, Id),
    DeletePort(Id),
}

/// A pass makes its writes in order, and ends at the first that fails.
struct Pass {
    process: usize,
    writes: Vec<Write>,
}

#[derive(Default)]
struct Node {
    slots: BTreeMap<Id, Slot>,
    parked: BTreeSet<Id>,
    /// The pod UID and namespace of each sandbox, by its port.
    sandboxes: BTreeMap<Id, (String, String)>,
}

struct World {
    rng: TestRng,
    faulty: bool,
    /// Whether the daemons check claims. Turned off only to show that the checks below can fail.
    fenced: bool,
    size: Size,
    serial: usize,
    pods: History<BTreeMap<usize, Rc<Pod>>>,
    kuryr_ports: History<BTreeMap<usize, Rc<KuryrPort>>>,
    pools: History<Vec<Rc<KuryrPortPool>>>,
    /// The pool that each port is marked with.
    neutron: BTreeMap<Id, usize>,
    /// The controllers' caches come first, followed by the daemons'.
    caches: [Caches; CONTROLLERS + NODES],
    nodes: [Node; NODES],
    in_flight: Vec<Pass>,
    /// The UID of the pod that has had each generation of each port since its node booted.
    served: BTreeMap<(Id, u64), String>,
    refusals: usize,
    reuses: usize,
}

fn node_of(name: usize) -> usize {
    name % NODES
}

impl World {
    fn new(seed: u64, fenced: bool) -> Self {
        let pool = |node: usize| {
            let mut pool = pool_of(&[]);
            pool.metadata.name = Some(format!("pool{node}"));
            Rc::new(pool)
        };
        Self {
            rng: TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
            faulty: true,
            fenced,
            size: Size { wanted: 1, max: 3 },
            serial: 0,
            pods: History(vec![Rc::default()]),
            kuryr_ports: History(vec![Rc::default()]),
            pools: History(vec![Rc::new((0..NODES).map(pool).collect())]),
            neutron: BTreeMap::new(),
            caches: Default::default(),
            nodes: Default::default(),
            in_flight: Vec::new(),
            served: BTreeMap::new(),
            refusals: 0,
            reuses: 0,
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
        let controller = self.random_below(CONTROLLERS);
        match self.random_below(100) {
            0..3 if self.faulty => self.replace_pod(name),
            3 if self.fault(4) => self.restart(controller),
            4 if self.fault(4) => self.restart(CONTROLLERS + node),
            5 if self.fault(20) => self.reboot(node),
            6 if self.faulty => self.size = Size { wanted: self.random_below(2), max: 1 + self.random_below(3) },
            7..25 => self.catch_up(),
            25..37 => self.reconcile_pod(controller, name),
            37..43 => self.reconcile_pool(controller, node),
            43..53 => self.reconcile_node(node),
            53..63 => return self.sync_kubelet(name),
            63.. => return self.deliver(),
            _ => {}
        }
        Ok(())
    }

    /// Deletes the pod by force, and may immediately create a new pod with the same name.
    fn replace_pod(&mut self, name: usize) {
        self.serial += 1;
        let mut fresh = pod(&format!("uid{}", self.serial));
        fresh.metadata.namespace = Some(format!("ns{}", name % 3));
        let comes_back = self.random_below(3) > 0;
        self.pods.change(|pods| drop(if comes_back { pods.insert(name, Rc::new(fresh)) } else { pods.remove(&name) }));
    }

    fn restart(&mut self, process: usize) {
        self.in_flight.iter_mut().filter(|pass| pass.process == process).for_each(|pass| pass.writes.truncate(1));
        self.caches[process] =
            Caches { pods: self.pods.newest(), kuryr_ports: self.kuryr_ports.newest(), pools: self.pools.newest() };
    }

    fn reboot(&mut self, node: usize) {
        self.served.retain(|(port, _), _| self.neutron.get(port) != Some(&node));
        self.nodes[node] = Node::default();
        self.restart(CONTROLLERS + node);
    }

    fn catch_up(&mut self) {
        let process = self.random_below(CONTROLLERS + NODES);
        match self.random_below(3) {
            0 => self.caches[process].pods = self.pods.newest(),
            1 => self.caches[process].kuryr_ports = self.kuryr_ports.newest(),
            _ => self.caches[process].pools = self.pools.newest(),
        }
    }

    fn cached(&self, process: usize, node: usize) -> (Rc<KuryrPortPool>, Rc<BTreeMap<usize, Rc<KuryrPort>>>) {
        let caches = self.caches[process];
        (self.pools.0[caches.pools][node].clone(), self.kuryr_ports.0[caches.kuryr_ports].clone())
    }

    fn begin(&mut self, process: usize, writes: Vec<Write>) {
        if !writes.is_empty() {
            self.in_flight.push(Pass { process, writes });
        }
    }

    fn reconcile_pod(&mut self, controller: usize, name: usize) {
        let node = node_of(name);
        let (pool, kuryr_ports) = self.cached(controller, node);
        let pod = self.pods.0[self.caches[controller].pods].get(&name).cloned();
        let read = kuryr_ports.get(&name).cloned();
        let release_write = |kuryr_port: &KuryrPort, is_invalid: bool| {
            let (_, claim) = kuryr_port.claim()?;
            let is_shared =
                is_invalid || kuryr_ports.values().filter(|other| other.ports().any(|id| id == claim.port)).count() > 1;
            Some(Write::Pool(node, vec![release_claim(&pool, &claim, &kuryr_port.key().namespace, is_shared)?]))
        };
        let mut writes = Vec::new();
        let mut wanted = read.as_deref().cloned();
        match next_step(pod.as_deref(), read.as_deref()) {
            Step::CreateKuryrPort(pod) | Step::AssignPorts(pod, _) => {
                let view = PoolView::new(&pool, kuryr_ports.values().flat_map(|kuryr_port| kuryr_port.ports()));
                let Some((id, port)) = view.pick(&pod.key().namespace) else { return };
                let vif = network().vif(id, &port.binding, true);
                wanted.get_or_insert_with(|| KuryrPort::for_pod(pod)).set_pooled_vif(vif, pool.name(), port.generation);
            }
            // As in the controller, the API server has the last word on whether the pod has ended.
            Step::Release(kuryr_port) if self.pods.now().get(&name).is_none_or(|pod| !kuryr_port.is_for(pod)) => {
                writes.extend(release_write(kuryr_port, false));
                wanted = None;
            }
            Step::Pooled(pod, kuryr_port)
                if [&pool, &self.pools.now()[node]].iter().all(|it| is_claim_invalid(pod, kuryr_port, Some(it))) =>
            {
                writes.extend(release_write(kuryr_port, true));
                wanted.iter_mut().for_each(|kuryr_port| kuryr_port.set_primary_vif(None));
            }
            // This simulates a NetworkPolicy that changes the security groups of a running pod's port.
            Step::Pooled(pod, kuryr_port) if self.fault(10) => {
                let runs_on = |port: &Id| self.nodes[node].sandboxes.get(port).is_some_and(|(uid, _)| uid == pod.uid());
                let listed = kuryr_port.ports().filter(runs_on).find_map(|port| pool.spec.ports.get_key_value(&port));
                let change =
                    listed.map(|(id, port)| Write::Pool(node, vec![retire_after_pod(id, port, Some(pod.uid()))]));
                return self.begin(controller, Vec::from_iter(change));
            }
            _ => return,
        }
        writes.push(Write::KuryrPort { name, read, to: wanted.map(Rc::new) });
        self.begin(controller, writes);
    }

    fn reconcile_pool(&mut self, controller: usize, node: usize) {
        let (pool, kuryr_ports) = self.cached(controller, node);
        let view = PoolView::new(&pool, kuryr_ports.values().flat_map(|kuryr_port| kuryr_port.ports()));
        let pods = self.pods.0[self.caches[controller].pods].clone();
        let lacks_port =
            |name: &&usize| node_of(**name) == node && kuryr_ports.get(name).is_none_or(|it| it.claim().is_none());
        let inputs = PoolInputs {
            size: self.size,
            batch: 2,
            waiting: pods.keys().filter(lacks_port).count(),
            overdue: view
                .in_state(PortState::Warming)
                .map(|(id, _)| id.clone())
                .filter(|_| self.random_below(30) == 0)
                .collect(),
            ..PoolInputs::default()
        };
        let plan = plan_changes(&view, &inputs);
        let template = pool_of(&[("a", PortState::Ready)]).spec.ports[&id("a")].clone();
        let add = |id: &Id, last_namespace| PoolPortChange {
            port: id.clone(),
            from_generation: None,
            to: Some(PoolPort { last_namespace, ..template.clone() }),
        };
        let mut writes = vec![Write::Pool(node, plan.retire)];
        writes.extend(plan.delete.iter().map(|change| Write::DeletePort(change.port.clone())));
        writes.push(Write::Pool(node, plan.delete));
        let checked = view
            .in_state(PortState::Unchecked)
            .filter(|_| plan.check)
            .map(|(id, port)| port.amended(id, |port| port.last_namespace = None));
        writes.push(Write::Pool(node, checked.collect()));
        let is_unlisted =
            |id: &&Id| self.neutron[*id] == node && !pool.spec.ports.contains_key(*id) && !view.is_claimed(id);
        let adopted: Vec<_> =
            self.neutron.keys().filter(is_unlisted).map(|id| add(id, Some(UNKNOWN_NAMESPACE.into()))).collect();
        for _ in 0..if adopted.is_empty() { plan.create } else { 0 } {
            self.serial += 1;
            let id = id(&format!("port{}", self.serial));
            writes.extend([Write::CreatePort(node, id.clone()), Write::Pool(node, vec![add(&id, None)])]);
        }
        writes.push(Write::Pool(node, adopted));
        writes.retain(|write| !matches!(write, Write::Pool(_, changes) if changes.is_empty()));
        self.begin(controller, writes);
    }

    fn reconcile_node(&mut self, node: usize) {
        let (pool, kuryr_ports) = self.cached(CONTROLLERS + node, node);
        for id in pool.spec.ports.keys().chain(self.nodes[node].slots.keys()).cloned().collect::<BTreeSet<_>>() {
            let crashes = self.fault(30);
            let here = &mut self.nodes[node];
            let listed = pool.spec.ports.get(&id);
            let veth = match (here.sandboxes.contains_key(&id), here.parked.contains(&id)) {
                (true, _) => PodEnd::InSandbox,
                (_, true) => PodEnd::Parked,
                _ => PodEnd::Absent,
            };
            let Some(task) = next_task(listed, here.slots.get(&id), veth) else { continue };
            here.parked.remove(&id);
            if crashes {
                return self.restart(CONTROLLERS + node);
            }
            here.parked.extend((task == Task::Park).then(|| id.clone()));
            let state = if task == Task::Park { SlotState::Parked } else { SlotState::Spent };
            match listed {
                Some(listed) => here.slots.insert(id.clone(), Slot { port: id, generation: listed.generation, state }),
                None => here.slots.remove(&id),
            };
        }
        let here = &self.nodes[node];
        let carries = |id: &Id| here.parked.contains(id) && self.neutron.contains_key(id);
        let observed = node_report(
            &pool,
            kuryr_ports.values().map(|kuryr_port| &**kuryr_port),
            |id| here.slots.get(id).cloned(),
            carries,
        );
        if observed != pool.status.report {
            self.begin(CONTROLLERS + node, vec![Write::Report(node, observed)]);
        }
    }

    fn sync_kubelet(&mut self, name: usize) -> Result<(), String> {
        let node = node_of(name);
        let pods = self.pods.now();
        // Sandboxes outlive their pods for a while, and kubelet sometimes remakes one of a pod that lives.
        let lingers = self.fault(2);
        let remade = self.fault(20);
        let lives = |uid: &str| pods.values().any(|pod| pod.uid() == uid);
        self.nodes[node].sandboxes.retain(|_, (uid, _)| if lives(uid) { !remade } else { lingers });
        let (pool, kuryr_ports) = self.cached(CONTROLLERS + node, node);
        let here = &mut self.nodes[node];
        let Some(pod) = pods.get(&name).filter(|pod| here.sandboxes.values().all(|(uid, _)| uid != pod.uid())) else {
            return Ok(());
        };
        let Some((_, claim)) =
            kuryr_ports.get(&name).filter(|kuryr_port| kuryr_port.is_for(pod)).and_then(|it| it.claim())
        else {
            return Ok(());
        };
        if self.fenced
            && !accepts_claim(pool.spec.ports.get(&claim.port), here.slots.get(&claim.port), &claim, pod.uid())
        {
            self.refusals += 1;
            return Ok(());
        }
        let port = claim.port;
        let generation = claim.generation;
        let uid = pod.uid().to_owned();
        if !self.neutron.contains_key(&port) {
            // A deleted port would carry no traffic, so the CNI ADD would fail.
            here.slots.insert(port.clone(), Slot { port, generation, state: SlotState::Spent });
            return Ok(());
        }
        here.parked.remove(&port);
        here.slots.insert(port.clone(), Slot { port: port.clone(), generation, state: SlotState::Held(uid.clone()) });
        self.reuses += usize::from(generation > 1);
        let other = here.sandboxes.insert(port.clone(), (uid.clone(), pod.key().namespace)).map(|(other, _)| other);
        match other.or(self.served.insert((port.clone(), generation), uid.clone())).filter(|other| *other != uid) {
            Some(other) => Err(format!("{port} went to both {other} and {uid}")),
            None => Ok(()),
        }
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
            Write::Pool(node, changes) => {
                let listed = &self.pools.now()[node].spec.ports;
                if changes
                    .iter()
                    .any(|change| listed.get(&change.port).map(|port| port.generation) != change.from_generation)
                {
                    return Ok(false);
                }
                self.pools.change(|pools| {
                    let ports = &mut Rc::make_mut(&mut pools[node]).spec.ports;
                    for PoolPortChange { port, to, .. } in changes {
                        ports.remove(&port);
                        ports.extend(to.map(|entry| (port, entry)));
                    }
                });
            }
            Write::Report(node, observed) => {
                self.pools.change(|pools| Rc::make_mut(&mut pools[node]).status.report = observed)
            }
            Write::CreatePort(node, id) => drop(self.neutron.insert(id, node)),
            Write::DeletePort(id) => {
                if let Some((uid, _)) = self.nodes.iter().find_map(|node| node.sandboxes.get(&id)) {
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
                    .is_some_and(|(uid, _)| uid == pod.uid())
            })
        })?;
        self.pods.change(BTreeMap::clear);
        self.size = Size::default();
        self.run_until("nothing is left", |world| {
            world.neutron.is_empty()
                && world.in_flight.is_empty()
                && world.kuryr_ports.now().is_empty()
                && world.pools.now().iter().all(|pool| pool.spec.ports.is_empty())
                && world.nodes.iter().all(|node| node.slots.is_empty() && node.parked.is_empty())
        })
    }
}

#[test]
fn no_port_goes_to_two_pods_and_none_leaks() {
    let mut refusals = 0;
    let mut reuses = 0;
    for seed in 0..200 {
        let mut world = World::new(seed, true);
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        (refusals, reuses) = (refusals + world.refusals, reuses + world.reuses);
    }
    assert!(refusals > 200 && reuses > 200, "too tame: {refusals} refusals, {reuses} reuses");
}

#[test]
fn without_the_daemons_check_a_port_goes_to_two_pods() {
    assert!((0..20).any(|seed| World::new(seed, false).run().is_err_and(|harm| harm.contains("went to both"))));
}
