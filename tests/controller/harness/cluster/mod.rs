//! Everything in a cluster but the API server and the controller: each node's kubelet and `kuryr-daemon`, and the
//! controllers of EndpointSlices and StatefulSets. They do in the two APIs what the real ones do, and nothing else.

mod choice;
mod daemon;
mod endpoint_slices;
mod kubelet;
mod node;
mod pools;
mod stateful_sets;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use stand_ins::kubernetes::Kubernetes;
use stand_ins::openstack::{Backend, OpenStack};
use tokio::time::{Instant, sleep, sleep_until};

use self::node::Machine;
use super::api::Gateway;
use super::{Json, Value};

/// As in the real daemon, changes that come together are handled together.
const REACTION_TIME: Duration = Duration::from_millis(100);

const BUILT_IN: [&str; 6] =
    ["pods", "nodes", "services", "networkpolicies", "statefulsets", "customresourcedefinitions"];
const CUSTOM: [&str; 3] = ["kuryrports", "kuryrportpools", "kuryrnodes"];

#[derive(Clone)]
pub struct Cluster {
    gateway: Arc<Gateway>,
    backend: Backend,
    machines: Rc<RefCell<BTreeMap<String, Machine>>>,
}

/// What the nodes work from in one pass.
struct View<'a> {
    kube: &'a Kubernetes,
    cloud: &'a OpenStack,
    backend: Backend,
    pods: Vec<Value>,
    kuryr_ports: Vec<Value>,
    pools: Vec<Value>,
}

impl View<'_> {
    /// Those of these ports that Neutron reports as ACTIVE. This stands for what OVN tells a real node.
    fn active_among<'p>(&self, ports: impl IntoIterator<Item = &'p String>) -> BTreeSet<String> {
        let filters = String::from_iter(ports.into_iter().map(|port| format!("&id={port}")));
        if filters.is_empty() {
            return BTreeSet::new();
        }
        super::ids(&self.cloud.list(&format!("ports?status=ACTIVE&fields=id{filters}")))
    }
}

impl Cluster {
    pub fn new(gateway: Arc<Gateway>, backend: Backend) -> Self {
        Self { gateway, backend, machines: Rc::default() }
    }

    pub async fn run(self) {
        let Gateway { kube, activity, ports_changed, .. } = &*self.gateway;
        loop {
            let has_definitions = CUSTOM.iter().all(|resource| kube.serves(resource));
            let custom: &[&str] = if has_definitions { &CUSTOM } else { &[] };
            let changed = kube.changed_in(&[&BUILT_IN[..], custom].concat());
            let timeout = if has_definitions { self.reconcile_nodes() } else { None };
            stateful_sets::reconcile(kube);
            endpoint_slices::reconcile(kube);
            activity.notify_one();
            tokio::select! {
                () = changed => {}
                () = ports_changed.notified() => {}
                () = sleep_until(timeout.unwrap_or_else(Instant::now)), if timeout.is_some() => {}
            }
            sleep(REACTION_TIME).await;
        }
    }

    /// Returns when the next sandbox gives up waiting for its port.
    fn reconcile_nodes(&self) -> Option<Instant> {
        let Gateway { kube, cloud, .. } = &*self.gateway;
        let view = View {
            kube,
            cloud,
            backend: self.backend,
            pods: kube.list("pods"),
            kuryr_ports: kube.list("kuryrports"),
            pools: kube.list("kuryrportpools"),
        };
        let mut machines = self.machines.borrow_mut();
        for machine in machines.values_mut() {
            if machine.kubelet_runs {
                machine.run_pods(&view);
            }
            if machine.daemon_runs {
                machine.report_node(&view);
                machine.reconcile_pools(&view);
            }
        }
        machines.values().filter_map(Machine::next_timeout).min()
    }
}

fn owner_reference(owner: &Value) -> Value {
    let mut reference = super::json!({"name": owner.name(), "uid": owner.uid(), "controller": true});
    reference["apiVersion"] = owner["apiVersion"].clone();
    reference["kind"] = owner["kind"].clone();
    reference
}

fn is_owned_by(object: &Value, owner: &Value) -> bool {
    object["metadata"]["ownerReferences"][0]["uid"] == owner.uid()
}

fn has_finished(pod: &Value) -> bool {
    matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}
