//! Deletes a pod's ports or gives them back to their pool, and only then deletes its record.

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
    pub(super) async fn release(&self, record: &KuryrPort) -> Result<Outcome, PodError> {
        let cluster = &self.clients.kubernetes;
        let object = record.key();
        // The two watches are not ordered, and a mistake here would cut off a running pod.
        let pod = cluster.get::<Pod>(&object).await?;
        if !matches!(next_step(pod.as_ref(), Some(record)), Step::Release(_) | Step::AwaitMirror(_)) {
            return Ok(Outcome::Failed);
        }
        if record.claim().is_some() {
            self.pools.return_port(record, false).await?;
        } else {
            let is_awaited = self.options.is_port_awaited(record).await?;
            if is_awaited && let Some(wait) = self.recall(record).await? {
                return Ok(wait);
            }
            let ports = self.ports.ports_of(record).await?;
            self.options.give_back(record, &ports, is_awaited).await?;
            let (members, ports): (Vec<_>, Vec<_>) =
                ports.into_iter().partition(|port| self.held_addresses.has_member_address(port));
            for port in members {
                self.delete_once_no_member(record, port).await?;
            }
            self.ports.discard(record, ports.clone()).await?;
            for port in ports.into_iter().map(|port| port.id) {
                info!(%object, %port, "Pod {object} has ended; deleted its port {port}");
                self.pools.room_was_made();
            }
            self.options.drop_unused_limit(record).await?;
        }
        cluster.let_go(record, FINALIZER).await?;
        self.caches.kuryr_ports.catch_up_with_deletion(record).await;
        Ok(Outcome::Done)
    }

    /// Asks the node for the port. `None` once no sandbox can have it.
    pub async fn recall(&self, record: &KuryrPort) -> Result<Option<Outcome>, PodError> {
        let node = &record.spec.pod_node_name;
        let Ok(Some(vif)) = record.primary_vif() else { return Ok(None) };
        let report = self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(node));
        if report.is_some_and(|it| it.status.let_go.contains(&record.spec.pod_uid))
            || self.caches.is_node_lost(&self.clients.kubernetes, node).await?
        {
            return Ok(None);
        }
        match record.choices().recalled {
            None => {
                let changes = json!({"status": {"choices": {"recalled": clock::now()}}});
                self.caches.kuryr_ports.catch_up_with(&self.clients.kubernetes.update(record, changes).await?).await;
            }
            Some(since) if clock::now().duration_since(since).unsigned_abs() >= RECALL_TIMEOUT => {
                let held = PodError::Other(PodCause::NotReleased { port: vif.port.clone(), node: node.clone() });
                self.report(record.key(), self.caches.pods.get(&record.key()).as_deref(), Some(record), &held);
            }
            Some(_) => {}
        }
        Ok(Some(Outcome::AgainIn(RECALL_TIMEOUT)))
    }
}

/// A daemon that runs has answered by then. Its answer does not wait for this, but a Node's taint does.
const RECALL_TIMEOUT: Duration = Duration::from_secs(3);
