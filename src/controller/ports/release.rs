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
            let ports = self.ports_of(record).await?;
            self.discard(record, ports.clone()).await?;
            for port in ports.into_iter().map(|port| port.id) {
                info!(%object, %port, "Pod {object} has ended; deleted its port {port}");
                self.room_was_made();
            }
        }
        cluster.let_go(record, FINALIZER).await?;
        self.context.records.catch_up_with_deletion(record).await;
        Ok(Outcome::Done)
    }
}
