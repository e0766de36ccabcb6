//! Deletes an ended pod's ports or releases them to their pool, and only then deletes its KuryrPort.

use std::time::Duration;

use serde_json::json;
use tracing::info;

use super::PodReconciler;
use super::error::{PodCause, PodError};
use crate::api::ObjectKey;
use crate::api::kuryr_port::{FINALIZER, KuryrPort};
use crate::api::pod::Pod;
use crate::features::pods::plan::steps::{Step, next_step};
use crate::framework::queue::Outcome;
use crate::runtime::clock;

impl PodReconciler<'_> {
    pub(super) async fn release(&self, kuryr_port: &KuryrPort) -> Result<Outcome, PodError> {
        // Confirm with the API server that the pod has ended. The watches of Pods and KuryrPorts are not ordered, and a
        // mistake here would disconnect a running pod.
        let pod = self.clients.kubernetes.get::<Pod>(&kuryr_port.key()).await?;
        if !matches!(next_step(pod.as_ref(), Some(kuryr_port)), Step::Release(_) | Step::AwaitMirror(_)) {
            return Ok(Outcome::Failed);
        }
        self.give_up_ports(kuryr_port).await
    }

    pub(super) async fn give_up_ports(&self, kuryr_port: &KuryrPort) -> Result<Outcome, PodError> {
        let object = kuryr_port.key();
        if kuryr_port.claim().is_some() {
            self.pools.release_port(kuryr_port, false).await?;
        } else {
            let will_be_reused = self.options.will_port_be_reused(kuryr_port).await?;
            if will_be_reused && let Some(wait) = self.recall(kuryr_port).await? {
                return Ok(wait);
            }
            let ports = self.ports.ports_of(kuryr_port).await?;
            self.options.release(kuryr_port, &ports, will_be_reused).await?;
            let (members, ports): (Vec<_>, Vec<_>) =
                ports.into_iter().partition(|port| self.held_addresses.has_member_address(port));
            for port in members {
                self.defer_deletion(kuryr_port, port).await?;
            }
            self.ports.delete(kuryr_port, ports.clone()).await?;
            for port in ports.into_iter().map(|port| port.id) {
                info!(%object, %port, "Pod {object} no longer needs its port {port}, which is deleted");
                self.pools.capacity_freed();
            }
            self.options.delete_unused_qos_policy(kuryr_port).await?;
        }
        self.clients.kubernetes.finalize_and_delete(kuryr_port, FINALIZER).await?;
        self.caches.kuryr_ports.catch_up_with_deletion(kuryr_port).await;
        Ok(Outcome::Done)
    }

    /// Asks the node to unplug a port that another pod will reuse. Returns when to check again, or `None` once no
    /// sandbox can have the port.
    pub async fn recall(&self, kuryr_port: &KuryrPort) -> Result<Option<Outcome>, PodError> {
        let node = &kuryr_port.spec.pod_node_name;
        let Ok(Some(vif)) = kuryr_port.primary_vif() else { return Ok(None) };
        let kuryr_node = self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(node));
        if kuryr_node.is_some_and(|it| it.status.let_go.contains(&*kuryr_port.spec.pod_uid))
            || self.caches.is_node_lost(&self.clients.kubernetes, node).await?
        {
            return Ok(None);
        }
        match kuryr_port.pod_options().recalled {
            None => {
                let changes = json!({"status": {"choices": {"recalled": clock::now()}}});
                self.caches
                    .kuryr_ports
                    .catch_up_with(&self.clients.kubernetes.update(kuryr_port, changes).await?)
                    .await;
            }
            Some(since) if clock::now().duration_since(since).unsigned_abs() >= RECALL_TIMEOUT => {
                let error = PodError::Other(PodCause::NotReleased { port: vif.port.clone(), node: node.to_string() });
                self.report_error(
                    kuryr_port.key(),
                    self.caches.pods.get(&kuryr_port.key()).as_deref(),
                    Some(kuryr_port),
                    &error,
                );
            }
            Some(_) => {}
        }
        Ok(Some(Outcome::RequeueAfter(RECALL_TIMEOUT)))
    }
}

/// A running daemon answers a recall within this time, so the pod gets an Event after it. It is also the polling
/// interval, which is how a Node's out-of-service taint is noticed. The daemon's answer requeues the pod immediately.
const RECALL_TIMEOUT: Duration = Duration::from_secs(3);
