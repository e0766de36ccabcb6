//! Delays deleting an ended pod's port until no load balancer has its address as a member. Otherwise a new port could
//! get the address, and with it the load balancer's traffic.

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
    /// The unpooled ports that are waiting for deletion, each with its pod's last KuryrPort. A restart loses this list,
    /// and the collector then finds the ports.
    undeleted: Mutex<HashMap<Id, (Port, KuryrPort)>>,
    added: Notify,
}

impl PodReconciler<'_> {
    /// Queues the port for deletion in the background. The KuryrPort does not wait for that, or a stuck load balancer
    /// would block both a new pod with the same name and the deletion of the namespace.
    pub(super) async fn defer_deletion(&self, kuryr_port: &KuryrPort, mut port: Port) -> Result<(), PodError> {
        self.ports.ensure_mark(kuryr_port, &mut port).await?;
        // Detach the port now, because the parent has few VLAN ids and address pairs, and other pods need them.
        detach_from_parents(&self.clients.neutron, &[&port]).await?;
        lock(&self.former_members.undeleted).insert(port.id.clone(), (port, kuryr_port.clone()));
        self.former_members.added.notify_one();
        Ok(())
    }

    pub(super) async fn run_former_member_deletion(&self) -> Infallible {
        tokio::join!(
            self.caches.kuryr_load_balancers.wait_until_synced(),
            self.caches.kuryr_ingresses.wait_until_synced()
        );
        let mut releases = self.held_addresses.releases().boxed();
        let mut backoff = Backoff::default();
        loop {
            let is_due = |(port, _): &&(Port, KuryrPort)| !self.held_addresses.has_member_address(port);
            let due = Vec::from_iter(lock(&self.former_members.undeleted).values().filter(is_due).cloned());
            let attempts =
                due.iter().map(async |(port, kuryr_port)| match self.delete_former_member(port, kuryr_port).await {
                    Ok(()) => lock(&self.former_members.undeleted).remove(&port.id).is_some(),
                    Err(error) => {
                        let pod = kuryr_port.key();
                        warn!(port = %port.id, "Port {} of pod {} is not deleted yet. {error}", port.id, pod);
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
        kuryr_port: &KuryrPort,
    ) -> Result<(), PodError> {
        let neutron = &self.clients.neutron;
        let object = kuryr_port.key();
        // Somebody may have taken the port over while it was waiting.
        if neutron.port(id).await?.is_some_and(|port| port.is_for_pods() && port.description == *description) {
            neutron.delete_port(id).await?;
            info!(%object, port = %id, "Pod {object} has ended; deleted its port {id}");
            self.pools.capacity_freed();
        }
        self.options.delete_unused_qos_policy(kuryr_port).await
    }
}
