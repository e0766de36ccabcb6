//! The queues and notifications through which one feature wakes another without importing it.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use tokio::sync::Notify;

use super::caches::Caches;
use super::queue::Queue;
use crate::api::ObjectKey;
use crate::runtime::lock;

#[derive(Default)]
pub struct Wakeups {
    /// The queue of pods. A pod can wait for a network, a policy or a pool, and that feature pushes it here when it can
    /// proceed.
    pub pods: Queue<ObjectKey>,
    pub services: Queue<ObjectKey>,
    /// A network or a security group has changed or is being deleted, so pools may have to be created or removed.
    pub classes_changed: Notify,
    /// The network policies allow different clients to reach a Service than before.
    pub allowed_clients_changed: Notify,
    /// Asks the collector for a pass.
    pub orphan_suspected: Notify,
    /// The subnets and security groups that pods name in annotations must be looked up in Neutron again.
    pub pod_options_outdated: AtomicBool,
    /// The pods that wait for an address, for quota or for something else that the next released port may free.
    pub pods_awaiting_release: Mutex<BTreeSet<ObjectKey>>,
}

impl Wakeups {
    pub fn wake_pods_in(&self, caches: &Caches, namespace: &str) {
        caches.pods.by_index(namespace).iter().for_each(|pod| self.pods.push(pod.key()));
    }

    /// Wakes a single pod, because one released port makes room for only one.
    pub fn wake_a_pod_awaiting_release(&self) {
        if let Some(pod) = lock(&self.pods_awaiting_release).pop_first() {
            self.pods.push(pod);
        }
    }
}
