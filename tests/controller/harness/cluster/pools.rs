//! What `kuryr-daemon` does with the ports that its pools list: it plugs, acknowledges, refuses and retires them.

use std::collections::BTreeSet;

use serde_json::Map;

use super::View;
use super::kubelet::vifs;
use super::node::Machine;
use crate::harness::{Json, Value, json};

/// One generation of a pooled port, which serves one pod at most.
pub struct Slot {
    generation: u64,
    state: State,
    /// The namespace and name of the pod that holds the port.
    pod: Value,
}

impl Slot {
    fn new(generation: u64, state: State) -> Self {
        Self { generation, state, pod: Value::Null }
    }
}

#[derive(PartialEq)]
enum State {
    /// It is plugged, and waits for a pod.
    Parked,
    /// The pod with this UID has it, or has had it.
    Held(String),
    /// No pod will get it.
    Spent,
}

/// The pooled port that a KuryrPort names.
pub struct Claim<'a> {
    pub port: &'a str,
    pub generation: u64,
    pub pod_uid: &'a str,
}

impl<'a> Claim<'a> {
    pub fn of(kuryr_port: &'a Value) -> Option<Self> {
        let generation = kuryr_port["status"]["pool"]["generation"].as_u64()?;
        Some(Self { port: vifs(kuryr_port).first()?.id(), generation, pod_uid: kuryr_port["spec"]["podUid"].text() })
    }
}

impl Machine {
    pub(super) fn reconcile_pools(&mut self, view: &View<'_>) {
        let pools = self.pools(view);
        let listed = pools.iter().flat_map(|pool| pool["spec"]["ports"].entries().map(|(port, _)| port));
        for port in BTreeSet::from_iter(listed.chain(self.slots.keys()).cloned()) {
            if !self.sandboxes.values().any(|sandbox| sandbox.ports.contains(&port)) {
                self.reconcile_port(view, &port);
            }
        }
        pools.into_iter().for_each(|pool| self.report_pool(view, pool));
    }

    fn reconcile_port(&mut self, view: &View<'_>, port: &str) {
        let Some(entry) = self.entry(view, port) else {
            self.unplug(view, port);
            self.slots.remove(port);
            return;
        };
        let generation = entry["generation"].as_u64().unwrap();
        let state = self.slots.get(port).filter(|slot| slot.generation == generation).map(|slot| &slot.state);
        if state == Some(&State::Spent) || entry["keptFor"].is_string() {
            return;
        }
        if entry["retire"] == true {
            self.unplug(view, port);
            self.slots.insert(port.into(), Slot::new(generation, State::Spent));
        } else if state.is_none() {
            self.plug(view, port);
            self.slots.insert(port.into(), Slot::new(generation, State::Parked));
        }
    }

    fn report_pool(&self, view: &View<'_>, pool: &Value) {
        let listed = &pool["spec"]["ports"];
        let mut acknowledged = Map::new();
        let mut refused = Map::new();
        let of_pool = view.kuryr_ports.iter().filter(|kuryr_port| kuryr_port["status"]["pool"]["name"] == pool.name());
        for claim in of_pool.filter_map(Claim::of) {
            if !self.admits(view, &claim) {
                refused.insert(claim.pod_uid.into(), json!({"port": claim.port, "generation": claim.generation}));
            } else if let Some(Slot { state: State::Held(_), generation, .. }) = self.slots.get(claim.port)
                && listed[claim.port].is_object()
            {
                acknowledged.insert(claim.port.into(), json!(generation));
            }
        }
        let mut claims = Map::new();
        let mut recorded = Vec::new();
        for (port, slot) in self.slots.iter().filter(|(port, _)| self.chooses_ports && listed[port].is_object()) {
            let State::Held(uid) = &slot.state else { continue };
            let names_it =
                |claim: Claim<'_>| (claim.pod_uid, claim.port, claim.generation) == (uid, port, slot.generation);
            if view.kuryr_ports.iter().filter_map(Claim::of).any(names_it) {
                recorded.push(uid);
            } else if self.held_by(view, uid).as_ref() == Some(port) {
                let mut claim = slot.pod.clone();
                (claim["port"], claim["generation"]) = (json!(port), json!(slot.generation));
                claims.insert(uid.clone(), claim);
                acknowledged.insert(port.clone(), json!(slot.generation));
            }
        }
        let active = self.runs_ovn(view).then(|| view.active_among(listed.entries().map(|(port, _)| port)));
        for (port, entry) in listed.entries() {
            let Some(slot) = self.slots.get(port) else { continue };
            let is_done = match slot.state {
                State::Parked => active.as_ref().is_none_or(|active| active.contains(port)),
                State::Spent => entry["retire"] == true,
                State::Held(_) => false,
            };
            if is_done {
                acknowledged.insert(port.clone(), json!(slot.generation));
            }
        }
        let ports = merge_patch(&pool["status"]["ports"], acknowledged);
        let refused = merge_patch(&pool["status"]["refused"], refused);
        let claims = merge_patch(&pool["status"]["claims"], claims);
        if !ports.is_empty() || !refused.is_empty() || claims.keys().any(|uid| !recorded.contains(&uid)) {
            let changes = json!({"ports": ports, "refused": refused, "claims": claims});
            view.kube.patch_status("kuryrportpools", pool.name(), changes);
        }
    }

    pub(super) fn held_by(&self, view: &View<'_>, pod_uid: &str) -> Option<String> {
        let holds = |(port, slot): &(&String, &Slot)| {
            let is_in_sandbox = self.sandboxes.get(pod_uid).is_some_and(|sandbox| sandbox.ports.contains(port));
            let is_current = |entry: &Value| entry["generation"] == slot.generation || entry["keptFor"] == pod_uid;
            slot.state == State::Held(pod_uid.into())
                && self.entry(view, port).is_some_and(|entry| is_in_sandbox || is_current(entry))
        };
        self.slots.iter().find(holds).map(|(port, _)| port.clone())
    }

    pub(super) fn is_parked(&self, port: &str, entry: &Value) -> bool {
        self.slots.get(port).is_some_and(|slot| slot.state == State::Parked && entry["generation"] == slot.generation)
    }

    /// Whether the pod may have the port that its KuryrPort claims.
    pub(super) fn admits(&self, view: &View<'_>, claim: &Claim<'_>) -> bool {
        let entry = self.entry(view, claim.port);
        let is_kept = entry.is_some_and(|entry| entry["keptFor"] == claim.pod_uid);
        let is_retired = entry.is_some_and(|entry| entry["retire"] == true);
        match self.slots.get(claim.port) {
            Some(Slot { state: State::Held(holder), generation, .. }) => {
                holder == claim.pod_uid && *generation <= claim.generation
            }
            Some(Slot { state: State::Parked, generation, .. }) => {
                *generation == claim.generation && (is_kept || !is_retired)
            }
            Some(Slot { state: State::Spent, .. }) => false,
            None => is_kept || (!is_retired && entry.is_none_or(|entry| entry["generation"] == claim.generation)),
        }
    }

    pub(super) fn hold(&mut self, claim: &Claim<'_>, pod: &Value) {
        let pod = json!({"namespace": pod["metadata"]["namespace"], "name": pod.name()});
        let slot = Slot { generation: claim.generation, state: State::Held(claim.pod_uid.into()), pod };
        self.slots.insert(claim.port.into(), slot);
    }

    /// It has no effect on a port that is not from a pool.
    pub(super) fn give_up_on(&mut self, port: &str) {
        if let Some(slot) = self.slots.get_mut(port) {
            slot.state = State::Spent;
        }
    }

    pub(super) fn pools<'a>(&self, view: &'a View<'_>) -> Vec<&'a Value> {
        view.pools.iter().filter(|pool| pool["spec"]["nodeName"] == self.name).collect()
    }

    pub(super) fn entry<'a>(&self, view: &'a View<'_>, port: &str) -> Option<&'a Value> {
        self.pools(view).into_iter().find_map(|pool| pool["spec"]["ports"].get(port))
    }
}

/// The merge patch that turns one map into another.
fn merge_patch(present: &Value, mut wanted: Map<String, Value>) -> Map<String, Value> {
    for (key, _) in present.entries() {
        wanted.entry(key).or_insert(Value::Null);
    }
    wanted.retain(|key, value| present[key] != *value);
    wanted
}
