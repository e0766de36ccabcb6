//! How one feature has another do its work, without importing it.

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
    /// Networks, policies and pools hold pods up, and queue them here when they can go on.
    pub pods: Queue<ObjectKey>,
    pub services: Queue<ObjectKey>,
    /// A network or a security group has changed or is going, so pools may have become useful or useless.
    pub classes_changed: Notify,
    /// The policies admit other clients to a Service than before.
    pub guards_changed: Notify,
    /// Asks the collector for a pass.
    pub orphan_suspected: Notify,
    /// The subnets and security groups that pods name in annotations must be looked up in Neutron again.
    pub pod_options_outdated: AtomicBool,
    /// The pods that lack an address, quota or the like, which the next port that is released may give them.
    pub pods_awaiting_release: Mutex<BTreeSet<ObjectKey>>,
}

impl Wakeups {
    pub fn wake_pods_in(&self, caches: &Caches, namespace: &str) {
        caches.pods.in_group(namespace).iter().for_each(|pod| self.pods.push(pod.key()));
    }

    /// One port has been released, so one pod is woken.
    pub fn wake_a_pod_awaiting_release(&self) {
        if let Some(pod) = lock(&self.pods_awaiting_release).pop_first() {
            self.pods.push(pod);
        }
    }
}
