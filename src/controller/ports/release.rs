//! Deletes a pod's ports, and only then its record.

use serde_json::json;
use tracing::info;

use super::{Outcome, Ports, Trouble};
use crate::model::kuryr_port::{FINALIZER, KuryrPort};
use crate::model::pod::Pod;
use crate::plan::pod::{Step, next_step};
use crate::runtime::lock;

impl Ports<'_> {
    pub(super) async fn release(&self, record: &KuryrPort) -> Result<Outcome, Trouble> {
        let (cluster, object) = (&self.context.cluster, record.key());
        // The two watches are not ordered, and a mistake here would cut off a running pod.
        let pod = cluster.get::<Pod>(&object).await?;
        if !matches!(next_step(pod.as_ref(), Some(record)), Step::Release(_) | Step::AwaitMirror(_)) {
            return Ok(Outcome::Failed);
        }
        for port in self.ports_of(record).await?.into_iter().map(|port| port.id) {
            self.context.neutron.delete_port(&port).await?;
            info!(%object, %port, "Pod {object} has ended; deleted its port {port}");
            if let Some(waiting) = lock(&self.short_of_room).pop_first() {
                self.queue.push(waiting);
            }
        }
        // The garbage collector changes the record meanwhile, so its version cannot guard this write as it does
        // others. The test does: it keeps us off a namesake's record, and off finalizers that are not ours.
        if let Some(index) = record.metadata.finalizers.iter().flatten().position(|name| name == FINALIZER) {
            let path = format!("/metadata/finalizers/{index}");
            let operations = json!([
                {"op": "test", "path": "/metadata/uid", "value": record.metadata.uid},
                {"op": "test", "path": path, "value": FINALIZER},
                {"op": "remove", "path": path},
            ]);
            cluster.edit::<KuryrPort>(&object, operations).await?;
        }
        cluster.delete(record).await?;
        self.context.records.catch_up_with_deletion(record).await;
        Ok(Outcome::Done)
    }
}
