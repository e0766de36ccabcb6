//! A simulated node, with its daemon and its kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::{
    CONTROLLERS, NAMESPACES, Safeguard, World, Write, namespace, namespace_of, node_of, policy_objects, pool_index,
};
use crate::api::Id;
use crate::api::attachment::{PodEnd, Slot, SlotState};
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool, PoolPort};
use crate::api::pod::Pod;
use crate::features::policy::plan::membership::Scope;
use crate::features::pools::plan::node::{
    NodeState, Task, accepts_claim, choose_port, held_ports, lost_slots, next_report, next_task,
};
use crate::features::pools::plan::offer::is_offered;

#[derive(Default)]
pub struct Node {
    /// Whether the daemon is of a release that chooses no port.
    pub is_old: bool,
    pub slots: BTreeMap<Id, Slot>,
    pub parked: BTreeSet<Id>,
    /// The pod UID of each sandbox, by its port.
    pub sandboxes: BTreeMap<Id, String>,
    /// The position in the history of policies at which each pod's ADD has listed them, by UID.
    pub listed_at: BTreeMap<String, usize>,
}

struct Ports<'a>(&'a Node, &'a BTreeMap<Id, usize>);

impl NodeState for Ports<'_> {
    fn slot(&self, port: &Id) -> Option<Slot> {
        self.0.slots.get(port).cloned()
    }

    fn is_in_sandbox(&self, port: &Id) -> bool {
        self.0.sandboxes.contains_key(port)
    }

    fn carries(&self, port: &Id) -> bool {
        self.0.parked.contains(port) && self.1.contains_key(port)
    }
}

fn of_node(pools: &[Rc<KuryrPortPool>], node: usize) -> impl Iterator<Item = &KuryrPortPool> + Clone {
    pools[pool_index(node, 0)..][..NAMESPACES].iter().map(|pool| &**pool)
}

fn entry<'a>(pools: &'a [Rc<KuryrPortPool>], port: &Id) -> Option<&'a PoolPort> {
    pools.iter().find_map(|pool| pool.spec.ports.get(port))
}

impl World {
    fn ports(&self, node: usize) -> Ports<'_> {
        Ports(&self.nodes[node], &self.neutron)
    }

    pub(super) fn reconcile_node(&mut self, node: usize) {
        let (pools, kuryr_ports) = self.cached(CONTROLLERS + node);
        let lost = Vec::from_iter(of_node(&pools, node).flat_map(|pool| lost_slots(pool, &self.ports(node))));
        self.nodes[node].slots.extend(lost.into_iter().map(|slot| (slot.port.clone(), slot)));
        let listed = of_node(&pools, node).flat_map(|pool| pool.spec.ports.keys());
        for id in BTreeSet::from_iter(listed.chain(self.nodes[node].slots.keys()).cloned()) {
            let crashes = self.fault(30);
            let here = &mut self.nodes[node];
            let listed = entry(&pools, &id);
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
                Some(listed) => here.slots.insert(id.clone(), Slot::new(&id, listed.generation, state)),
                None => here.slots.remove(&id),
            };
        }
        let ports = self.ports(node);
        let held = held_ports(of_node(&pools, node), &ports);
        let kuryr_ports = Vec::from_iter(kuryr_ports.values().map(|kuryr_port| &**kuryr_port));
        let reports = of_node(&pools, node).enumerate().filter_map(|(class, pool)| {
            Some(Write::Report(pool_index(node, class), next_report(pool, &kuryr_ports, &held, &ports)?))
        });
        self.begin(CONTROLLERS + node, reports.collect());
    }

    /// Takes an ADD one step further. The list of policies and the choice are separate steps, so anything can happen
    /// between them.
    fn choose(&mut self, name: usize, pod: &Pod) -> Option<Claim> {
        let node = node_of(name);
        let (pools, kuryr_ports) = self.cached(CONTROLLERS + node);
        let Some(listed_at) = self.nodes[node].listed_at.remove(pod.uid()) else {
            self.nodes[node].listed_at.insert(pod.uid().into(), self.policies.newest());
            return None;
        };
        let namespace = namespace(namespace_of(name));
        let listed = policy_objects(&self.policies.0[listed_at]);
        let listed = listed.iter().filter(|policy| policy.namespace() == namespace.name()).map(|it| &it.metadata);
        let scope = Scope::of(&namespace, &policy_objects(&self.policies.0[self.caches[CONTROLLERS + node].policies]));
        let is_current = scope.has_policies(listed) || self.without == Some(Safeguard::ListOfPolicies);
        let groups = is_current.then(|| scope.group_generations(pod));
        let is_for_pod = |pool: &&KuryrPortPool| {
            pool.spec.offer.as_ref().is_some_and(|offer| match self.without {
                Some(Safeguard::GenerationsInOffers) => {
                    groups.as_ref().is_some_and(|it| it.keys().eq(offer.groups.keys()))
                }
                _ => is_offered(offer, &namespace, groups.as_ref()),
            })
        };
        let is_named = |port: &Id| kuryr_ports.values().any(|kuryr_port| kuryr_port.ports().any(|id| id == *port));
        let pool = of_node(&pools, node).find(is_for_pod)?;
        let claim = choose_port(pool, namespace.name(), &self.ports(node), is_named)?;
        self.counts.choices += 1;
        self.counts.choices_under_policies += usize::from(groups.is_some_and(|groups| !groups.is_empty()));
        Some(claim)
    }

    /// Returns the port that the pod's KuryrPort names, that it holds already, or that the node chooses for it.
    fn port_for(&mut self, name: usize, pod: &Pod) -> Option<Claim> {
        let node = node_of(name);
        let (pools, kuryr_ports) = self.cached(CONTROLLERS + node);
        let held = held_ports(of_node(&pools, node), &self.ports(node)).remove(pod.uid()).map(|(_, it)| it.claim);
        let named = kuryr_ports.get(&name).filter(|it| it.is_for(pod)).and_then(|it| it.claim());
        if let Some((_, claim)) = named.filter(|(_, claim)| held.as_ref().is_none_or(|it| it.port == claim.port)) {
            let slot = self.nodes[node].slots.get(&claim.port);
            if accepts_claim(entry(&pools, &claim.port), slot, &claim, pod.uid())
                || self.without == Some(Safeguard::CheckOfClaims)
            {
                return Some(claim);
            }
            self.counts.refusals += 1;
        }
        if self.nodes[node].is_old { None } else { held.or_else(|| self.choose(name, pod)) }
    }

    pub(super) fn sync_kubelet(&mut self, name: usize) -> Result<(), String> {
        let node = node_of(name);
        let pods = self.pods.now();
        // Sandboxes outlive their pods for a while, and kubelet sometimes remakes one of a pod that lives.
        let lingers = self.fault(2);
        let remade = self.fault(20);
        let lives = |uid: &str| pods.values().any(|pod| pod.uid() == uid);
        self.nodes[node].sandboxes.retain(|_, uid| if lives(uid) { !remade } else { lingers });
        let has_no_sandbox = |pod: &&Rc<Pod>| self.nodes[node].sandboxes.values().all(|uid| uid != pod.uid());
        let Some(pod) = pods.get(&name).filter(has_no_sandbox) else { return Ok(()) };
        let Some(claim) = self.port_for(name, pod) else { return Ok(()) };
        let Claim { port, generation } = claim.clone();
        let uid = pod.uid().to_owned();
        let crashes = self.fault(20);
        let here = &mut self.nodes[node];
        if !self.neutron.contains_key(&port) {
            // A deleted port would carry no traffic, so the CNI ADD would fail.
            here.slots.insert(port.clone(), Slot::new(&port, generation, SlotState::Spent));
            return Ok(());
        }
        let slot = Slot::held(&claim, &uid, pod.key());
        here.slots.insert(port.clone(), Slot { pod: slot.pod.clone().filter(|_| !here.is_old), ..slot });
        if crashes {
            self.restart(CONTROLLERS + node);
            return Ok(());
        }
        here.parked.remove(&port);
        self.counts.reuses += usize::from(generation > 1);
        let other = here.sandboxes.insert(port.clone(), uid.clone());
        match other.or(self.served.insert((port.clone(), generation), uid.clone())).filter(|other| *other != uid) {
            Some(other) => Err(format!("{port} went to both {other} and {uid}")),
            None => self.check_isolation(name, &uid, &port),
        }
    }
}
