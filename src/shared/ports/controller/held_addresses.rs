//! Keeps a pod's address from being reused for as long as a load balancer has it as a member.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Mutex;

use futures::Stream;
use tokio::sync::{Notify, watch};
use tracing::info;

use crate::api::ObjectKey;
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::neutron::Port;
use crate::framework::caches::Caches;
use crate::runtime::{changes, lock};
use crate::shared::ports::plan::held_addresses::MemberAddresses;

pub struct HeldAddresses<'a> {
    caches: &'a Caches,
    holds: Mutex<MemberAddresses>,
    /// The members of load balancers that have no custom resource, as after a restore of etcd.
    orphan_members: Mutex<BTreeSet<IpAddr>>,
    released: watch::Sender<()>,
    /// Is notified when `orphan_members` has gained an address, which may be that of an idle port in any pool.
    pub orphan_member_found: Notify,
}

impl<'a> HeldAddresses<'a> {
    pub fn new(caches: &'a Caches) -> Self {
        Self {
            caches,
            holds: Mutex::default(),
            orphan_members: Mutex::default(),
            released: watch::Sender::default(),
            orphan_member_found: Notify::new(),
        }
    }

    /// Yields once at the start, and then whenever an address is no longer held.
    pub fn releases(&self) -> impl Stream<Item = ()> + use<> {
        changes(self.released.subscribe())
    }

    /// Releases the addresses of the namespace's KuryrLoadBalancers, which can outlive the namespace.
    pub fn namespace_deleted(&self, name: &str) {
        let load_balancers = self.caches.kuryr_load_balancers.all();
        let left =
            load_balancers.iter().filter(|load_balancer| load_balancer.metadata.namespace.as_deref() == Some(name));
        left.for_each(|load_balancer| self.load_balancer_changed(load_balancer));
    }

    /// Whether a KuryrLoadBalancer or KuryrIngress may list the address as a member. This is true of every address
    /// until both kinds have been listed.
    pub fn may_be_recorded_member(&self, address: &IpAddr) -> bool {
        let are_listed = self.caches.kuryr_load_balancers.has_synced() && self.caches.kuryr_ingresses.has_synced();
        !are_listed || lock(&self.holds).contains(address)
    }

    pub fn is_orphan_member(&self, address: &IpAddr) -> bool {
        lock(&self.orphan_members).contains(address)
    }

    pub fn set_orphan_members(&self, members: &BTreeSet<IpAddr>) {
        let before = std::mem::replace(&mut *lock(&self.orphan_members), members.clone());
        if !members.is_subset(&before) {
            info!("Ports stay reserved while orphaned load balancers send to {} addresses", members.len());
            self.orphan_member_found.notify_one();
        }
        if !before.is_subset(members) {
            self.released.send_replace(());
        }
    }

    pub fn has_member_address(&self, port: &Port) -> bool {
        port.addresses().any(|address| self.may_be_recorded_member(&address) || self.is_orphan_member(&address))
    }

    pub fn load_balancer_changed(&self, load_balancer: &KuryrLoadBalancer) {
        let key = load_balancer.key();
        // Kubernetes accepts no write to an object whose namespace is gone, so such a KuryrLoadBalancer would list its
        // members for ever.
        let is_live = self.caches.has_namespace(&key.namespace) || self.caches.services.get(&key).is_some();
        let current = self.caches.kuryr_load_balancers.get(&key).filter(|_| is_live);
        self.set_members(key, current.iter().flat_map(|it| it.member_addresses()).collect());
    }

    pub fn ingress_changed(&self, ingress: &KuryrIngress) {
        let current = self.caches.kuryr_ingresses.get(&ingress.key());
        self.set_members(ingress.key(), current.iter().flat_map(|it| it.status.members.iter().copied()).collect());
    }

    fn set_members(&self, key: ObjectKey, members: BTreeSet<IpAddr>) {
        if lock(&self.holds).set(key, members) {
            self.released.send_replace(());
        }
    }
}
