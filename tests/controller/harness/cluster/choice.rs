//! How `kuryr-daemon` chooses a pod's port by itself. The pod's class is worked out by the daemon's own functions.

use std::sync::Arc;

use kuryr::api::kuryr_port_pool::Offer;
use kuryr::api::{namespace, pod};
use kuryr::{Scope, is_offered, node_can_decide};
use serde::Deserialize;

use super::View;
use super::node::Machine;
use super::pools::Claim;
use crate::harness::{Json, Value};

impl Machine {
    /// Returns the pooled port that the pod holds. If it holds none and the node can decide, it is given one.
    pub(super) fn choose_port(&mut self, view: &View<'_>, pod: &Value) -> Option<String> {
        if let Some(port) = self.held_by(view, pod.uid()).filter(|_| self.chooses_ports) {
            return Some(port);
        }
        let name = pod["metadata"]["namespace"].text();
        let namespace = namespace::Namespace::deserialize(view.kube.get("namespaces", name)?).unwrap();
        let parsed = pod::Pod::deserialize(pod).unwrap();
        if !self.chooses_ports || !node_can_decide(&parsed, &namespace) {
            return None;
        }
        let policies =
            view.kube.list("networkpolicies").into_iter().map(|it| Arc::new(serde_json::from_value(it).unwrap()));
        let groups = Scope::of(&namespace, &Vec::from_iter(policies)).group_generations(&parsed);
        let is_for_pod = |pool: &&Value| {
            let offer = Option::<Offer>::deserialize(&pool["spec"]["offer"]).unwrap();
            !pool.is_terminating() && offer.is_some_and(|offer| is_offered(&offer, &namespace, Some(&groups)))
        };
        let pool = self.pools(view).into_iter().find(is_for_pod)?;
        let named = Vec::from_iter(view.kuryr_ports.iter().filter_map(Claim::of).map(|claim| claim.port));
        let active = view.active_among(pool["spec"]["ports"].entries().map(|(port, _)| port));
        let is_free = |(port, entry): &(&String, &Value)| {
            self.is_parked(port, entry)
                && entry["retire"] != true
                && entry["member"] != true
                && if self.runs_ovn(view) { active.contains(*port) } else { entry["active"] == true }
                && entry["lastNamespace"].as_str().is_none_or(|last| last == name)
                && !named.contains(&port.as_str())
        };
        let free = pool["spec"]["ports"].entries().filter(is_free);
        let (port, entry) = free.min_by_key(|(_, it)| (it["lastNamespace"].is_null(), it["generation"].as_u64()))?;
        self.hold(&Claim { port, generation: entry["generation"].as_u64().unwrap(), pod_uid: pod.uid() }, pod);
        Some(port.clone())
    }
}
