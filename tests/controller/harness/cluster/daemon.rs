//! What `kuryr-daemon` says in its KuryrNode, and how it plugs ports.

use stand_ins::openstack::Backend;

use super::node::Machine;
use super::{View, owner_reference};
use crate::harness::{Json, Value, json};

impl Machine {
    pub(super) fn report_node(&mut self, view: &View<'_>) {
        let Some(kuryr_node) = view.kube.get("kuryrnodes", &self.name).or_else(|| self.create_kuryr_node(view)) else {
            return;
        };
        let mut status = self.host_report(view, &kuryr_node["spec"]);
        if let Some(report) = self.connect(view, &kuryr_node["spec"]) {
            status["uplink"] = report;
        }
        let let_go = self.let_go(view);
        if let_go != kuryr_node["status"]["letGo"].items() {
            status["letGo"] = let_go.into();
        }
        if !is_part_of(&status, &kuryr_node["status"]) {
            view.kube.patch_status("kuryrnodes", &self.name, status);
        }
    }

    fn create_kuryr_node(&self, view: &View<'_>) -> Option<Value> {
        let node = view.kube.get("nodes", &self.name)?;
        let metadata = json!({"name": self.name, "ownerReferences": [owner_reference(&node)]});
        Some(view.kube.create(json!({"kind": "KuryrNode", "metadata": metadata, "spec": {"disconnected": false}})))
    }

    /// A node without Open vSwitch has nothing to report until the controller has told it that it is nested.
    fn host_report(&self, view: &View<'_>, spec: &Value) -> Value {
        let (host, backend) = match (spec["nesting"]["driver"].as_str(), &self.host) {
            (Some(driver), _) => (&self.name, driver),
            (None, Some(host)) => {
                let backend = if view.backend == Backend::Ovn { "ovn" } else { "ovs" };
                (self.configured_host.as_ref().unwrap_or(host), backend)
            }
            (None, None) => return json!({}),
        };
        let chooses = self.chooses_ports.then_some(true);
        let ipvlan = (self.has_ipvlan && self.host.is_none()).then_some(true);
        json!({
            "neutronHost": host, "backend": backend, "version": "simulated", "healthPort": 8090,
            "choosesPorts": chooses, "ipvlan": ipvlan,
        })
    }

    /// Plugs or unplugs the node's own port. While the controller asks for neither, there is nothing to report.
    fn connect(&mut self, view: &View<'_>, spec: &Value) -> Option<Value> {
        let wanted = spec["uplink"]["port"].as_str();
        if wanted.is_none() && spec["disconnected"] != true {
            return None;
        }
        if self.own_port.as_deref() != wanted {
            self.own_port.iter().for_each(|port| self.unplug(view, port));
            wanted.iter().for_each(|port| self.plug(view, port));
            self.own_port = wanted.map(Into::into);
        }
        let waits_for_ovn = self.runs_ovn(view) && view.active_among(&self.own_port).is_empty();
        Some(json!({"port": wanted.filter(|_| !waits_for_ovn), "kubeProxy": self.kube_proxy_runs && wanted.is_some()}))
    }

    /// Unplugs the ports that the controller has recalled, and returns the UIDs of their pods.
    fn let_go(&mut self, view: &View<'_>) -> Vec<Value> {
        let mut uids = Vec::new();
        for kuryr_port in &view.kuryr_ports {
            if kuryr_port["spec"]["podNodeName"] == self.name && is_recalled(kuryr_port) {
                let uid = kuryr_port["spec"]["podUid"].text();
                self.remove_sandbox(view, uid);
                uids.push(uid);
            }
        }
        uids.sort_unstable();
        uids.into_iter().map(Value::from).collect()
    }

    pub(super) fn runs_ovn(&self, view: &View<'_>) -> bool {
        self.host.is_some() && view.backend == Backend::Ovn
    }

    pub(super) fn plug(&self, view: &View<'_>, port: &str) {
        self.host.iter().for_each(|host| view.cloud.plug(port, host));
    }

    pub(super) fn unplug(&self, view: &View<'_>, port: &str) {
        self.host.iter().for_each(|host| view.cloud.unplug(port, host));
    }
}

pub fn is_recalled(kuryr_port: &Value) -> bool {
    !kuryr_port["status"]["choices"]["recalled"].is_null()
}

/// Whether merging `changes` into `present` would change nothing.
fn is_part_of(changes: &Value, present: &Value) -> bool {
    match changes {
        Value::Object(fields) => fields.iter().all(|(name, value)| is_part_of(value, &present[name])),
        _ => changes == present,
    }
}
