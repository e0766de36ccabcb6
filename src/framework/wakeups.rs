//! The queues and notifications through which one feature wakes another without importing it.

use std::sync::atomic::AtomicBool;

use tokio::sync::Notify;

use super::caches::Caches;
use super::queue::Queue;
use crate::api::ObjectKey;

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
}

impl Wakeups {
    pub fn wake_pods_in(&self, caches: &Caches, namespace: &str) {
        caches.pods.by_index(namespace).iter().for_each(|pod| self.pods.push(pod.key()));
    }
}
