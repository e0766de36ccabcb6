//! What kubelet does with a node's pods, together with the CNI calls that it makes to `kuryr-daemon`.

use std::time::Duration;

use tokio::time::Instant;

use super::daemon::is_recalled;
use super::node::Machine;
use super::pools::Claim;
use super::{View, has_finished};
use crate::harness::{Json, Value, json};

/// The default of the daemon's `vif_annotation_timeout`.
const PORT_TIMEOUT: Duration = Duration::from_secs(60);
/// The key under which an os-vif object has its fields.
const DATA: &str = "versioned_object.data";

pub struct Sandbox {
    /// The ports that are plugged into it.
    pub ports: Vec<String>,
    /// When the CNI call gives up. `None` once the ports have carried traffic.
    deadline: Option<Instant>,
}

impl Machine {
    pub(super) fn run_pods(&mut self, view: &View<'_>) {
        let pods = Vec::from_iter(view.pods.iter().filter(|pod| pod["spec"]["nodeName"] == self.name));
        if self.daemon_runs {
            for uid in Vec::from_iter(self.sandboxes.keys().cloned()) {
                if !pods.iter().any(|pod| pod.uid() == uid && !pod.is_terminating() && !has_finished(pod)) {
                    self.remove_sandbox(view, &uid);
                }
            }
        }
        for pod in pods {
            if pod.is_terminating() {
                self.finish_deletion(view, pod);
            } else if pod["status"]["phase"] == "Pending" && !lacks_a_config_map(view, pod) {
                self.start_pod(view, pod);
            }
        }
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        let deadlines = self.sandboxes.values().filter_map(|sandbox| sandbox.deadline);
        deadlines.min().filter(|_| self.kubelet_runs && self.daemon_runs)
    }

    /// A pod with a finalizer outlasts this.
    fn finish_deletion(&self, view: &View<'_>, pod: &Value) {
        if self.sandboxes.contains_key(pod.uid()) {
            return;
        }
        if !has_finished(pod) {
            let status = json!({"phase": "Failed", "conditions": [{"type": "Ready", "status": "False"}]});
            view.kube.patch_status("pods", &pod.key(), status);
        }
        if pod["metadata"]["deletionGracePeriodSeconds"] != 0 {
            view.kube.force_delete("pods", &pod.key());
        }
    }

    fn start_pod(&mut self, view: &View<'_>, pod: &Value) {
        let addresses = match pod["spec"]["hostNetwork"] == true {
            true => Some(self.addresses.clone()),
            false if self.daemon_runs => self.add_network(view, pod),
            false => None,
        };
        let Some(addresses) = addresses else { return };
        let status = json!({
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}],
            "hostIP": self.addresses[0],
            "podIP": addresses[0],
            "podIPs": Vec::from_iter(addresses.iter().map(|address| json!({"ip": address}))),
        });
        view.kube.patch_status("pods", &pod.key(), status);
    }

    /// Takes CNI ADD as far as it can go. Returns the pod's addresses once all its ports carry traffic.
    fn add_network(&mut self, view: &View<'_>, pod: &Value) -> Option<Vec<String>> {
        let kuryr_port = view.kuryr_ports.iter().find(|kuryr_port| kuryr_port["spec"]["podUid"] == pod.uid());
        let vifs = kuryr_port.map(vifs).unwrap_or_default();
        let ports = Vec::from_iter(vifs.iter().map(|vif| vif.id().to_owned()));
        let is_refused = kuryr_port.and_then(Claim::of).is_some_and(|claim| !self.admits(view, &claim));
        let holds_another = self.held_by(view, pod.uid()).is_some_and(|held| !ports.contains(&held));
        if (ports.is_empty() || is_refused || holds_another)
            && let Some(port) = self.choose_port(view, pod)
        {
            self.sandboxes.insert(pod.uid().into(), Sandbox { ports: vec![port.clone()], deadline: None });
            let addresses = self.entry(view, &port)?["addresses"].items().iter().map(|it| it.text().to_owned());
            return Some(ipv4_first(addresses.collect()));
        }
        if self.sandboxes.get(pod.uid()).is_some_and(|sandbox| sandbox.ports != ports) {
            self.remove_sandbox(view, pod.uid());
        }
        let kuryr_port = kuryr_port.filter(|kuryr_port| !ports.is_empty() && !is_recalled(kuryr_port))?;
        if !self.sandboxes.contains_key(pod.uid()) {
            if let Some(claim) = Claim::of(kuryr_port) {
                if !self.admits(view, &claim) {
                    return None;
                }
                self.hold(&claim, pod);
            }
            ports.iter().for_each(|port| self.plug(view, port));
            let sandbox = Sandbox { ports: ports.clone(), deadline: Some(Instant::now() + PORT_TIMEOUT) };
            self.sandboxes.insert(pod.uid().into(), sandbox);
        }
        let carries_traffic = match self.runs_ovn(view) {
            true => view.active_among(&ports).len() == ports.len(),
            false => vifs.iter().all(|vif| vif["active"] == true),
        };
        let sandbox = self.sandboxes.get_mut(pod.uid())?;
        if carries_traffic {
            sandbox.deadline = None;
            return Some(addresses(vifs[0]));
        }
        if sandbox.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            self.give_up_on(&ports[0]);
            self.remove_sandbox(view, pod.uid());
            // kubelet tries again with a new sandbox.
            return self.add_network(view, pod);
        }
        None
    }

    /// CNI DEL.
    pub(super) fn remove_sandbox(&mut self, view: &View<'_>, pod_uid: &str) {
        let Some(sandbox) = self.sandboxes.remove(pod_uid) else { return };
        sandbox.ports.iter().for_each(|port| self.unplug(view, port));
    }
}

/// kubelet makes no sandbox until it can mount every volume.
fn lacks_a_config_map(view: &View<'_>, pod: &Value) -> bool {
    let namespace = pod["metadata"]["namespace"].text();
    let mut names = pod["spec"]["volumes"].items().iter().filter_map(|volume| volume["configMap"]["name"].as_str());
    names.any(|name| view.kube.get("configmaps", &format!("{namespace}/{name}")).is_none())
}

/// The fields of each VIF in a KuryrPort, beginning with that of `eth0`.
pub fn vifs(kuryr_port: &Value) -> Vec<&Value> {
    let mut interfaces = Vec::from_iter(kuryr_port["status"]["vifs"].entries());
    interfaces.sort_by_key(|(name, _)| *name != "eth0");
    interfaces.into_iter().map(|(_, interface)| &interface["vif"][DATA]).collect()
}

fn addresses(vif: &Value) -> Vec<String> {
    let subnets = vif["network"][DATA]["subnets"][DATA]["objects"].items();
    let fixed_ips = subnets.iter().flat_map(|subnet| subnet[DATA]["ips"][DATA]["objects"].items());
    ipv4_first(fixed_ips.map(|fixed_ip| fixed_ip[DATA]["address"].text().to_owned()).collect())
}

/// This is the order in a cluster whose primary family is IPv4.
fn ipv4_first(mut addresses: Vec<String>) -> Vec<String> {
    addresses.sort_by_key(|address| address.contains(':'));
    addresses
}
