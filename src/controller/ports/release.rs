//! Deletes a pod's ports or gives them back to their pool, and only then deletes its record.

use tracing::info;

use super::{Outcome, Ports, Trouble};
use crate::model::kuryr_port::{FINALIZER, KuryrPort};
use crate::model::pod::Pod;
use crate::plan::pod::{Step, next_step};

impl Ports<'_> {
    pub(super) async fn release(&self, record: &KuryrPort) -> Result<Outcome, Trouble> {
        let (cluster, object) = (&self.context.cluster, record.key());
        // The two watches are not ordered, and a mistake here would cut off a running pod.
        let pod = cluster.get::<Pod>(&object).await?;
        if !matches!(next_step(pod.as_ref(), Some(record)), Step::Release(_) | Step::AwaitMirror(_)) {
            return Ok(Outcome::Failed);
        }
        if record.claim().is_some() {
            self.return_port(record, false).await?;
        } else {
            let is_awaited = self.is_port_awaited(record).await?;
            if is_awaited && let Some(wait) = self.recall(record).await? {
                return Ok(wait);
            }
            let ports = self.ports_of(record).await?;
            self.give_back(record, &ports, is_awaited).await?;
            let (members, ports): (Vec<_>, Vec<_>) = ports.into_iter().partition(|port| self.has_member_address(port));
            for port in members {
                self.delete_once_no_member(record, port).await?;
            }
            self.discard(record, ports.clone()).await?;
            for port in ports.into_iter().map(|port| port.id) {
                info!(%object, %port, "Pod {object} has ended; deleted its port {port}");
                self.room_was_made();
            }
            self.drop_unused_limit(record).await?;
        }
        cluster.let_go(record, FINALIZER).await?;
        self.context.port_records.catch_up_with_deletion(record).await;
        Ok(Outcome::Done)
    }

    pub(super) async fn drop_unused_limit(&self, record: &KuryrPort) -> Result<(), Trouble> {
        let Some(policy) = &record.choices().qos_policy else { return Ok(()) };
        let shares_it =
            |other: &KuryrPort| other.choices().qos_policy.as_ref() == Some(policy) && other.key() != record.key();
        // Of pods that end together, each would otherwise leave it to the others.
        let goes_on = |other: &KuryrPort| {
            next_step(self.context.pods.get(&other.key()).as_deref(), Some(other)).holder().is_some()
        };
        if self.context.port_records.all().iter().any(|other| shares_it(other) && goes_on(other)) {
            return Ok(());
        }
        Ok(self.context.neutron.drop_policy(policy, &self.context.cluster_id).await?)
    }
}
