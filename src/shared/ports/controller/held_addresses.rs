//! Keeps a pod's address from other ports for as long as a load balancer has it as a member.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Mutex;

use futures::Stream;
use tokio::sync::watch;
use tracing::info;

use crate::api::ObjectKey;
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::neutron::Port;
use crate::framework::caches::Caches;
use crate::runtime::{changes, lock};
use crate::shared::ports::plan::held_addresses::Holds;

pub struct HeldAddresses<'a> {
    caches: &'a Caches,
    holds: Mutex<Holds>,
    /// The members of load balancers that have no custom resource, as after a restore of etcd.
    of_orphans: Mutex<BTreeSet<IpAddr>>,
    released: watch::Sender<()>,
}

impl<'a> HeldAddresses<'a> {
    pub fn new(caches: &'a Caches) -> Self {
        Self { caches, holds: Mutex::default(), of_orphans: Mutex::default(), released: watch::Sender::default() }
    }

    /// Yields at once, and then whenever an address has ceased to be held.
    pub fn releases(&self) -> impl Stream<Item = ()> + use<> {
        changes(self.released.subscribe())
    }

    /// A KuryrLoadBalancer can outlast its namespace, and then holds nothing any more.
    pub fn namespace_deleted(&self, name: &str) {
        let balancers = self.caches.kuryr_load_balancers.all();
        let left = balancers.iter().filter(|record| record.metadata.namespace.as_deref() == Some(name));
        left.for_each(|record| self.balancer_changed(record));
    }

    /// Any address may be one until the records of all balancers have been listed.
    pub fn may_be_recorded_member(&self, address: &IpAddr) -> bool {
        let are_listed = self.caches.kuryr_load_balancers.is_filled() && self.caches.kuryr_ingresses.is_filled();
        !are_listed || lock(&self.holds).contains(address)
    }

    pub fn is_orphans_member(&self, address: &IpAddr) -> bool {
        lock(&self.of_orphans).contains(address)
    }

    pub fn set_orphans_members(&self, members: &BTreeSet<IpAddr>) {
        let before = std::mem::replace(&mut *lock(&self.of_orphans), members.clone());
        if !members.is_subset(&before) {
            info!("Ports stay reserved while orphaned load balancers send to {} addresses", members.len());
        }
        if !before.is_subset(members) {
            self.released.send_replace(());
        }
    }

    pub fn has_member_address(&self, port: &Port) -> bool {
        port.addresses().any(|address| self.may_be_recorded_member(&address) || self.is_orphans_member(&address))
    }

    pub fn balancer_changed(&self, record: &KuryrLoadBalancer) {
        let key = record.key();
        // Kubernetes takes no write to a record whose namespace is gone, so that would list its members for ever.
        let is_live = self.caches.has_namespace(&key.namespace) || self.caches.services.get(&key).is_some();
        let current = self.caches.kuryr_load_balancers.get(&key).filter(|_| is_live);
        self.set_members(key, current.iter().flat_map(|it| it.member_addresses()).collect());
    }

    pub fn ingress_changed(&self, record: &KuryrIngress) {
        let current = self.caches.kuryr_ingresses.get(&record.key());
        self.set_members(record.key(), current.iter().flat_map(|it| it.status.members.iter().copied()).collect());
    }

    fn set_members(&self, record: ObjectKey, members: BTreeSet<IpAddr>) {
        if lock(&self.holds).set(record, members) {
            self.released.send_replace(());
        }
    }
}
