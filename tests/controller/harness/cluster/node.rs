//! A simulated node, and what a test can do to it.

use std::collections::BTreeMap;

use stand_ins::openstack::Plugging;

use super::kubelet::Sandbox;
use super::pools::Slot;
use crate::harness::{Json, Value, World, json};

/// What a node has outside the two APIs.
pub struct Machine {
    pub name: String,
    pub addresses: Vec<String>,
    /// The name under which Neutron knows the machine. A nested node has none, and plugs nothing.
    pub host: Option<String>,
    /// The daemon's option `neutron_host`.
    pub configured_host: Option<String>,
    pub kubelet_runs: bool,
    pub daemon_runs: bool,
    /// Whether the daemon chooses ports itself, which that of release 11.0.0 does not.
    pub chooses_ports: bool,
    /// Whether the daemon can give pods an ipvlan, which that of release 11.0.0 cannot.
    pub has_ipvlan: bool,
    pub kube_proxy_runs: bool,
    /// The node's own port, while it is plugged.
    pub own_port: Option<String>,
    /// By the UID of the pod.
    pub sandboxes: BTreeMap<String, Sandbox>,
    /// By the id of the pooled port.
    pub slots: BTreeMap<String, Slot>,
}

#[derive(Clone)]
pub struct Node<'a> {
    world: &'a World,
    pub name: String,
}

impl World {
    pub fn node(&self, name: &str) -> Node<'_> {
        assert!(self.cluster.machines.borrow().contains_key(name), "there is no node {name}");
        Node { world: self, name: name.into() }
    }

    /// Adds a node with Open vSwitch, which Neutron knows by the same name.
    pub fn add_node(&self, name: &str) -> Node<'_> {
        self.cloud.add_host(name, Plugging::Native);
        let address = format!("192.0.2.{}", 11 + self.cluster.machines.borrow().len());
        self.register_node(name, name, &[&address])
    }

    /// Adds a node that is a VM on the host `node1`, with `driver` in its label `pod_vif`. The VM's port is on the pod
    /// network and has the node's name. So has its trunk, which exists if the driver is `nested-vlan`.
    pub fn add_nested_node(&self, name: &str, driver: &str) -> Node<'_> {
        let node = self.add_vm_without_a_trunk(name, driver);
        if driver == "nested-vlan" {
            self.cloud.create("trunks", json!({"name": name, "port_id": self.cloud.find("ports", name).id()}));
        }
        node
    }

    pub fn add_vm_without_a_trunk(&self, name: &str, driver: &str) -> Node<'_> {
        let ids = self.cloud.ids();
        let fields = json!({
            "name": name, "network_id": ids.pod_network, "security_groups": [ids.pod_security_group],
            "device_owner": "compute:nova", "device_id": format!("vm-{name}"), "binding:host_id": "node1",
        });
        let parent = self.cloud.create("ports", fields);
        self.cloud.plug(parent.id(), "node1");
        let addresses = Vec::from_iter(parent["fixed_ips"].items().iter().map(|entry| entry["ip_address"].text()));
        let node = self.register_node(name, name, &addresses);
        node.change(|machine| machine.host = None);
        self.kube.patch("nodes", name, json!({"metadata": {"labels": {"pod_vif": driver}}}));
        node
    }

    /// Replaces the two nodes of a new world with one VM, which is called `nested`.
    pub fn with_only_a_vm(self, driver: &str) -> Self {
        for name in ["node1", "node2"] {
            self.node(name).stop();
            self.kube.delete("nodes", name);
        }
        self.add_nested_node("nested", driver);
        self
    }

    pub(in crate::harness) fn register_node(&self, name: &str, host: &str, addresses: &[&str]) -> Node<'_> {
        let machine = Machine {
            name: name.into(),
            addresses: addresses.iter().map(ToString::to_string).collect(),
            host: Some(host.into()),
            configured_host: None,
            kubelet_runs: true,
            daemon_runs: true,
            chooses_ports: true,
            has_ipvlan: true,
            kube_proxy_runs: false,
            own_port: None,
            sandboxes: BTreeMap::new(),
            slots: BTreeMap::new(),
        };
        self.cluster.machines.borrow_mut().insert(name.into(), machine);
        let node = self.node(name);
        node.start_kubelet();
        node
    }
}

impl Node<'_> {
    /// Pods then neither start nor stop. The Node stays Ready until the test says otherwise.
    pub fn stop_kubelet(&self) {
        self.change(|machine| machine.kubelet_runs = false);
    }

    /// Like a real kubelet, it registers the Node if that does not exist.
    pub fn start_kubelet(&self) {
        let addresses = self.change(|machine| {
            machine.kubelet_runs = true;
            Vec::from_iter(machine.addresses.iter().map(|address| json!({"type": "InternalIP", "address": address})))
        });
        if self.world.kube.get("nodes", &self.name).is_none() {
            let metadata = json!({"name": self.name, "labels": {"kubernetes.io/hostname": self.name}});
            self.world.kube.create(json!({"kind": "Node", "metadata": metadata, "status": {"addresses": addresses}}));
        }
        self.set_ready(true);
    }

    /// The node then reports nothing, and no sandbox is made or removed. What is plugged stays so.
    pub fn stop_daemon(&self) {
        self.change(|machine| machine.daemon_runs = false);
    }

    pub fn start_daemon(&self) {
        self.change(|machine| machine.daemon_runs = true);
    }

    /// Stops kubelet and the daemon, and marks the Node as not ready.
    pub fn stop(&self) {
        self.stop_kubelet();
        self.stop_daemon();
        self.set_ready(false);
    }

    pub fn start(&self) {
        self.start_kubelet();
        self.start_daemon();
    }

    /// Sets or clears the daemon's option `neutron_host`.
    pub fn set_neutron_host(&self, host: Option<&str>) {
        self.change(|machine| machine.configured_host = host.map(Into::into));
    }

    /// Call this before the controller starts, because a daemon never takes its report back.
    pub fn use_released_daemon(&self) {
        self.change(|machine| machine.chooses_ports = false);
    }

    /// Call this with `false` before the controller starts.
    pub fn set_ipvlan(&self, has_ipvlan: bool) {
        self.change(|machine| machine.has_ipvlan = has_ipvlan);
    }

    pub fn set_kube_proxy(&self, runs: bool) {
        self.change(|machine| machine.kube_proxy_runs = runs);
    }

    /// The daemon gives up on a pooled port, as it does when that carries no traffic. It refuses a pod that claims it.
    pub fn refuse(&self, port: &str) {
        self.change(|machine| machine.give_up_on(port));
    }

    /// The node's KuryrNode, or null.
    pub fn kuryr_node(&self) -> Value {
        self.world.kube.get("kuryrnodes", &self.name).unwrap_or_default()
    }

    fn set_ready(&self, is_ready: bool) {
        let condition = json!({"type": "Ready", "status": if is_ready { "True" } else { "Unknown" }});
        self.world.kube.patch_status("nodes", &self.name, json!({"conditions": [condition]}));
    }

    /// The node acts on the change when the test next waits.
    fn change<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        change(self.world.cluster.machines.borrow_mut().get_mut(&self.name).unwrap())
    }
}
