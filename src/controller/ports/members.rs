//! Keeps a pod's address from other ports for as long as a load balancer has it as a member.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Mutex;

use futures::future::join_all;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::{Ports, Trouble};
use crate::model::kuryr_balancer::KuryrLoadBalancer;
use crate::model::kuryr_ingress::KuryrIngress;
use crate::model::kuryr_port::KuryrPort;
use crate::model::neutron::Port;
use crate::model::{Id, ObjectKey};
use crate::plan::balancers::ownership::Holds;
use crate::runtime::{Backoff, lock};

#[derive(Default)]
pub struct Members {
    holds: Mutex<Holds>,
    /// Of balancers that have no record, as after a restore of etcd.
    of_orphans: Mutex<BTreeSet<IpAddr>>,
    /// Unpooled ports whose pods have ended, each with the record that it had. After a restart the collector finds them.
    undeleted: Mutex<HashMap<Id, (Port, KuryrPort)>>,
    changed: Notify,
}

impl Ports<'_> {
    /// Any address may be one until the records of all balancers have been listed.
    pub(super) fn may_be_recorded_member(&self, address: &IpAddr) -> bool {
        let are_listed = self.context.balancer_records.is_filled() && self.context.ingress_records.is_filled();
        !are_listed || lock(&self.members.holds).contains(address)
    }

    pub(super) fn is_orphans_member(&self, address: &IpAddr) -> bool {
        lock(&self.members.of_orphans).contains(address)
    }

    pub fn set_orphans_members(&self, members: &BTreeSet<IpAddr>) {
        let before = std::mem::replace(&mut *lock(&self.members.of_orphans), members.clone());
        if !members.is_subset(&before) {
            info!("Ports stay reserved while orphaned load balancers send to {} addresses", members.len());
        }
        if !before.is_subset(members) {
            self.review_held_pools();
            self.members.changed.notify_one();
        }
    }

    pub(super) fn has_member_address(&self, port: &Port) -> bool {
        port.addresses().any(|address| self.may_be_recorded_member(&address) || self.is_orphans_member(&address))
    }

    pub fn balancer_changed(&self, record: &KuryrLoadBalancer) {
        let key = record.key();
        // Kubernetes takes no write to a record whose namespace is gone, so that would list its members for ever.
        let is_live = self.has_namespace(&key.namespace) || self.context.services.get(&key).is_some();
        let current = self.context.balancer_records.get(&key).filter(|_| is_live);
        self.set_members(key, current.iter().flat_map(|it| it.member_addresses()).collect());
    }

    pub fn ingress_changed(&self, record: &KuryrIngress) {
        let current = self.context.ingress_records.get(&record.key());
        self.set_members(record.key(), current.iter().flat_map(|it| it.status.members.iter().copied()).collect());
    }

    fn set_members(&self, record: ObjectKey, members: BTreeSet<IpAddr>) {
        if lock(&self.members.holds).set(record, members) {
            self.review_held_pools();
            self.members.changed.notify_one();
        }
    }

    /// The record does not wait for that, or a balancer that is stuck would keep the pod's namesake from starting and
    /// its namespace from going.
    pub(super) async fn delete_once_no_member(&self, record: &KuryrPort, mut port: Port) -> Result<(), Trouble> {
        self.ensure_mark(record, &mut port).await?;
        // The parent's VLAN ids and address pairs are few, and other pods need them.
        self.context.neutron.unnest(&[&port]).await?;
        lock(&self.members.undeleted).insert(port.id.clone(), (port, record.clone()));
        self.members.changed.notify_one();
        Ok(())
    }

    pub(super) async fn keep_deleting_former_members(&self) -> Infallible {
        tokio::join!(self.context.balancer_records.filled(), self.context.ingress_records.filled());
        self.review_held_pools();
        let mut backoff = Backoff::default();
        loop {
            let is_due = |(port, _): &&(Port, KuryrPort)| !self.has_member_address(port);
            let due = Vec::from_iter(lock(&self.members.undeleted).values().filter(is_due).cloned());
            let attempts = due.iter().map(async |(port, record)| match self.delete_former_member(port, record).await {
                Ok(()) => lock(&self.members.undeleted).remove(&port.id).is_some(),
                Err(trouble) => {
                    warn!(port = %port.id, "Port {} of pod {} is not deleted yet. {trouble}", port.id, record.key());
                    false
                }
            });
            if join_all(attempts).await.contains(&false) {
                backoff.sleep().await;
            } else {
                backoff = Backoff::default();
                self.members.changed.notified().await;
            }
        }
    }

    async fn delete_former_member(
        &self,
        Port { id, description, .. }: &Port,
        record: &KuryrPort,
    ) -> Result<(), Trouble> {
        let (neutron, object) = (&self.context.neutron, record.key());
        // Somebody may have taken it while it waited.
        if neutron.port(id).await?.is_some_and(|port| port.is_for_pods() && port.description == *description) {
            neutron.delete_port(id).await?;
            info!(%object, port = %id, "Pod {object} has ended; deleted its port {id}");
            self.room_was_made();
        }
        self.drop_unused_limit(record).await
    }
}
