//! Deletes the port of a pod that has ended, once no load balancer has its address as a member.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Mutex;

use futures::StreamExt;
use futures::future::join_all;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::PodReconciler;
use super::error::PodError;
use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::Port;
use crate::runtime::{Backoff, lock};
use crate::shared::ports::controller::parent_ports::detach_from_parents;

#[derive(Default)]
pub struct FormerMembers {
    /// Ports of no pool whose pods have ended, each with the KuryrPort that it had. After a restart the collector finds them.
    undeleted: Mutex<HashMap<Id, (Port, KuryrPort)>>,
    added: Notify,
}

impl PodReconciler<'_> {
    /// The record does not wait for that, or a balancer that is stuck would keep the pod's namesake from starting and
    /// its namespace from going.
    pub(super) async fn delete_once_no_member(&self, record: &KuryrPort, mut port: Port) -> Result<(), PodError> {
        self.ports.ensure_mark(record, &mut port).await?;
        // The parent's VLAN ids and address pairs are few, and other pods need them.
        detach_from_parents(&self.clients.neutron, &[&port]).await?;
        lock(&self.former_members.undeleted).insert(port.id.clone(), (port, record.clone()));
        self.former_members.added.notify_one();
        Ok(())
    }

    pub(super) async fn run_former_member_deletion(&self) -> Infallible {
        tokio::join!(self.caches.kuryr_load_balancers.filled(), self.caches.kuryr_ingresses.filled());
        let mut releases = self.held_addresses.releases().boxed();
        let mut backoff = Backoff::default();
        loop {
            let is_due = |(port, _): &&(Port, KuryrPort)| !self.held_addresses.has_member_address(port);
            let due = Vec::from_iter(lock(&self.former_members.undeleted).values().filter(is_due).cloned());
            let attempts = due.iter().map(async |(port, record)| match self.delete_former_member(port, record).await {
                Ok(()) => lock(&self.former_members.undeleted).remove(&port.id).is_some(),
                Err(error) => {
                    warn!(port = %port.id, "Port {} of pod {} is not deleted yet. {error}", port.id, record.key());
                    false
                }
            });
            if join_all(attempts).await.contains(&false) {
                backoff.sleep().await;
            } else {
                backoff = Backoff::default();
                tokio::select! {
                () = self.former_members.added.notified() => {}
                _ = releases.next() => {}
                }
            }
        }
    }

    async fn delete_former_member(
        &self,
        Port { id, description, .. }: &Port,
        record: &KuryrPort,
    ) -> Result<(), PodError> {
        let neutron = &self.clients.neutron;
        let object = record.key();
        // Somebody may have taken it while it waited.
        if neutron.port(id).await?.is_some_and(|port| port.is_for_pods() && port.description == *description) {
            neutron.delete_port(id).await?;
            info!(%object, port = %id, "Pod {object} has ended; deleted its port {id}");
            self.pools.room_was_made();
        }
        self.options.drop_unused_limit(record).await
    }
}
