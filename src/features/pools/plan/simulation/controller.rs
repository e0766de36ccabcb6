//! The passes of a simulated controller.

use std::rc::Rc;

use super::{
    KuryrPorts, NAMESPACES, Policies, World, Write, name_of, namespace, namespace_of, node_of, pod_named,
    policy_objects, pool_index,
};
use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool, Offer, PoolPort, PoolPortChange, UNKNOWN_NAMESPACE};
use crate::api::pod::Pod;
use crate::features::pods::plan::steps::{Step, can_record_choice, next_step};
use crate::features::policy::plan::membership::Scope;
use crate::features::pools::plan::changes::{PoolInputs, plan_changes};
use crate::features::pools::plan::port_state::{
    PoolView, PortState, is_claim_invalid, is_held_by_other, release_claim, retire_after_pod, unrecorded_claim,
};
use crate::testing::{id, network, pool_of};

fn index_of(kuryr_port: &KuryrPort) -> Option<usize> {
    kuryr_port.claim()?.0.parse().ok()
}

fn view_of<'a>(pool: &'a KuryrPortPool, kuryr_ports: &KuryrPorts) -> PoolView<'a> {
    PoolView::new(pool, kuryr_ports.values().flat_map(|kuryr_port| kuryr_port.ports()))
}

fn release(pools: &[Rc<KuryrPortPool>], kuryr_port: &KuryrPort) -> Option<Write> {
    let (index, (_, claim)) = index_of(kuryr_port).zip(kuryr_port.claim())?;
    let change = release_claim(&pools[index], &claim, &kuryr_port.key().namespace, false, |_| false)?;
    (!is_held_by_other(&pools[index], &claim, &kuryr_port.spec.pod_uid)).then(|| Write::Pool(index, vec![change]))
}

fn unrecorded(pools: &[Rc<KuryrPortPool>], pod: &Pod, kuryr_port: Option<&KuryrPort>) -> Option<(usize, Claim)> {
    pools.iter().enumerate().find_map(|(index, pool)| Some((index, unrecorded_claim(pool, pod, kuryr_port)?.clone())))
}

impl World {
    fn cached_policies(&self, controller: usize) -> Rc<Policies> {
        self.policies.0[self.caches[controller].policies].clone()
    }

    /// Only the leader writes rules, so they never go back to those of an older generation.
    pub(super) fn apply_rules(&mut self, controller: usize) {
        for (class, generation) in self.cached_policies(controller).iter() {
            let applied = self.rules.entry(*class).or_default();
            *applied = *generation.max(applied);
        }
    }

    /// Returns the pool for the pod, or `None` while its security group lacks the policy's rules.
    fn pool_for(&self, controller: usize, name: usize) -> Option<usize> {
        let namespace = namespace_of(name);
        match self.cached_policies(controller).get(&namespace) {
            None => Some(pool_index(node_of(name), 0)),
            generation => (self.rules.get(&namespace) == generation).then(|| pool_index(node_of(name), namespace)),
        }
    }

    pub(super) fn reconcile_pod(&mut self, controller: usize, name: usize) {
        let (pools, kuryr_ports) = self.cached(controller);
        let pod = self.pods.0[self.caches[controller].pods].get(&name).cloned();
        let read = kuryr_ports.get(&name).cloned();
        let with_port = |pod: &Pod, pool: &KuryrPortPool, claim: &Claim| {
            let present = read.as_deref().cloned().unwrap_or_else(|| KuryrPort::for_pod(pod));
            present.with_pooled_port(pool, &network(), claim)
        };
        let step = next_step(pod.as_deref(), read.as_deref());
        let mut writes = Vec::new();
        let kuryr_port = read.as_deref();
        let chosen = pod.as_deref().filter(|pod| can_record_choice(pod, kuryr_port)).and_then(|pod| {
            // As in the controller, the API server confirms a claim before another port is given up for it.
            let has_port = kuryr_port.is_some_and(|it| it.claim().is_some());
            let source = if has_port { self.pools.now() } else { pools.clone() };
            let (index, claim) = unrecorded(&pools, pod, kuryr_port).and(unrecorded(&source, pod, kuryr_port))?;
            let other = kuryr_port.filter(|it| it.claim().is_some_and(|(_, own)| own.port != claim.port));
            self.counts.disagreements += usize::from(other.is_some());
            writes.extend(other.and_then(|it| release(&pools, it)));
            with_port(pod, &source[index], &claim)
        });
        let wanted = match step {
            _ if chosen.is_some() => chosen,
            Step::CreateKuryrPort(pod) | Step::AssignPorts(pod, _) => {
                // The controller picks if the daemon is old, and otherwise only when it has waited too long.
                let picks = self.nodes[node_of(name)].is_old || self.random_below(4) == 0;
                let policy_in = |policies: &Policies| policies.get(&namespace_of(name)).copied();
                let is_current = policy_in(&self.cached_policies(controller)) == policy_in(&self.policies.now());
                let Some(index) = self.pool_for(controller, name).filter(|_| picks && is_current) else { return };
                let Some((port, listed)) = view_of(&pools[index], &kuryr_ports).pick(pod.namespace()) else { return };
                with_port(pod, &pools[index], &Claim { port: port.clone(), generation: listed.generation })
            }
            // As in the controller, the API server has the last word on whether the pod has ended.
            Step::Release(kuryr_port) if self.pods.now().get(&name).is_none_or(|pod| !kuryr_port.is_for(pod)) => {
                writes.extend(release(&pools, kuryr_port));
                None
            }
            Step::Pooled(pod, kuryr_port) => {
                let index = index_of(kuryr_port).unwrap();
                let pool = &pools[index];
                if ![pool, &self.pools.now()[index]].iter().all(|it| is_claim_invalid(pod, kuryr_port, Some(it))) {
                    return self.regroup_now_and_then(controller, index, pool, kuryr_port);
                }
                writes.extend(release(&pools, kuryr_port));
                let mut cleared = kuryr_port.clone();
                cleared.set_primary_vif(None);
                Some(cleared)
            }
            _ => return,
        };
        writes.push(Write::KuryrPort { name, read, to: wanted.map(Rc::new) });
        self.begin(controller, writes);
    }

    /// Retires a running pod's port, as the controller does when a policy changes its security groups.
    fn regroup_now_and_then(&mut self, controller: usize, index: usize, pool: &KuryrPortPool, kuryr_port: &KuryrPort) {
        let uid = &kuryr_port.spec.pod_uid;
        let runs_on = |port: &Id| self.nodes[index / NAMESPACES].sandboxes.get(port).is_some_and(|it| **it == **uid);
        let listed = kuryr_port.ports().filter(runs_on).find_map(|port| Some((pool.spec.ports.get(&port)?, port)));
        if let Some((port, id)) = listed.filter(|_| self.fault(10)) {
            self.begin(controller, vec![Write::Pool(index, vec![retire_after_pod(&id, port, Some(uid))])]);
        }
    }

    /// Returns the pool's offer, or `None` while the present one must stay.
    fn offer_for(&self, controller: usize, index: usize) -> Option<Offer> {
        let (node, class) = (index / NAMESPACES, index % NAMESPACES);
        let policies = self.cached_policies(controller);
        let is_complete = class == 0 || policies.get(&class).is_some_and(|it| self.rules.get(&class) == Some(it));
        let scope = Scope::of(&namespace(class), &policy_objects(&policies));
        is_complete.then(|| Offer { groups: scope.group_generations(&pod_named(class, node, "")), ..Offer::default() })
    }

    pub(super) fn reconcile_pool(&mut self, controller: usize, index: usize) {
        let (pools, kuryr_ports) = self.cached(controller);
        let pool = &pools[index];
        let mut view = view_of(pool, &kuryr_ports);
        let pods = self.pods.0[self.caches[controller].pods].clone();
        let lacks_port = |(name, pod): &(&usize, &Rc<Pod>)| {
            self.pool_for(controller, **name) == Some(index)
                && kuryr_ports.get(name).is_none_or(|it| it.claim().is_none())
                && !pool.status.report.claims.contains_key(pod.uid())
        };
        let waiting = view.set_aside(pods.iter().filter(lacks_port).map(|(_, pod)| pod.namespace()));
        let warming = view.in_state(PortState::Warming).map(|(id, _)| id.clone());
        let overdue = warming.filter(|_| self.random_below(30) == 0).collect();
        let plan =
            plan_changes(&view, &PoolInputs { size: self.size, batch: 2, waiting, overdue, ..Default::default() });

        let offer = self.offer_for(controller, index).filter(|offer| pool.spec.offer.as_ref() != Some(offer));
        let mut writes = Vec::from_iter(offer.map(|offer| Write::Offer(index, offer)));
        for (uid, it) in &pool.status.report.claims {
            let name = name_of(&it.pod);
            if self.pods.now().get(&name).is_none_or(|pod| pod.uid() != uid)
                && !kuryr_ports.get(&name).is_some_and(|kuryr_port| kuryr_port.records(uid, &it.claim))
                && let Some(change) = release_claim(pool, &it.claim, &it.pod.namespace, false, |_| false)
            {
                self.counts.unrecorded_ends += 1;
                writes.push(Write::Pool(index, vec![change]));
            }
        }
        writes.push(Write::Pool(index, plan.retire));
        writes.extend(plan.delete.iter().map(|change| Write::DeletePort(change.port.clone())));
        writes.push(Write::Pool(index, plan.delete));
        let unchecked = view.in_state(PortState::Unchecked).filter(|_| plan.check);
        let checked = unchecked.map(|(id, port)| port.amended(id, |port| port.last_namespace = None));
        writes.push(Write::Pool(index, checked.collect()));

        let binding = pool_of(&[("a", PortState::Ready)]).spec.ports[&id("a")].binding.clone();
        let add = |id: &Id, last_namespace| PoolPortChange {
            port: id.clone(),
            from_generation: None,
            to: Some(PoolPort::new(binding.clone(), last_namespace)),
        };
        let is_unlisted =
            |id: &&Id| self.neutron[*id] == index && !pool.spec.ports.contains_key(*id) && !view.is_claimed(id);
        let adopted: Vec<_> =
            self.neutron.keys().filter(is_unlisted).map(|id| add(id, Some(UNKNOWN_NAMESPACE.into()))).collect();
        for _ in 0..if adopted.is_empty() { plan.for_waiting_pods + plan.refill } else { 0 } {
            self.serial += 1;
            let id = id(&format!("port{}", self.serial));
            writes.extend([Write::CreatePort(index, id.clone()), Write::Pool(index, vec![add(&id, None)])]);
        }
        writes.push(Write::Pool(index, adopted));
        writes.retain(|write| !matches!(write, Write::Pool(_, changes) if changes.is_empty()));
        self.begin(controller, writes);
    }
}
