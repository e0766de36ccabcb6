//! Lets go of the ports that outlast their pods, and says so. Only then may another sandbox have them.

use std::collections::BTreeSet;
use std::convert::Infallible;

use futures::{StreamExt, stream};
use serde_json::json;
use tracing::info;

use super::PodAgent;
use crate::api::kuryr_port::KuryrPort;
use crate::cni::Error;
use crate::runtime::{Backoff, Health};

impl PodAgent<'_> {
    /// Such a port is plugged and let go by the watch's word alone, and with its link's turn. So no ADD that began
    /// before the recall plugs it afterwards, and no late recall unplugs the next pod.
    pub(super) fn may_plug(&self, record: &KuryrPort) -> bool {
        !record.choices().passes_port_on()
            || self.is_watched(record, |it| !it.is_recalled() && it.ports().eq(record.ports()))
    }

    fn is_watched(&self, record: &KuryrPort, condition: impl Fn(&KuryrPort) -> bool) -> bool {
        self.context.ports.get(&record.key()).is_some_and(|it| it.spec.pod_uid == record.spec.pod_uid && condition(&it))
    }

    pub async fn run_recalls(&self, health: &Health) -> Infallible {
        tokio::join!(self.context.ports.filled(), self.context.nodes.filled());
        let mut changes = stream::select(self.context.ports.changes(), self.context.nodes.changes()).boxed();
        let mut backoff = Backoff::default();
        loop {
            let outcome = self.answer_recalls().await;
            health.note("Letting ports go", outcome.as_ref().err());
            if outcome.is_ok() {
                backoff = Backoff::default();
                changes.next().await;
            } else {
                backoff.sleep().await;
            }
        }
    }

    /// Carries on past a failure, and reports the last.
    async fn answer_recalls(&self) -> Result<(), String> {
        let Some(node) = self.context.own_node() else { return Ok(()) };
        let mut done = BTreeSet::new();
        let mut outcome = Ok(());
        for record in
            self.context.ports.all().iter().filter(|it| it.is_recalled() && it.spec.pod_node_name == node.name())
        {
            match self.let_go(record).await {
                Ok(()) => drop(done.insert(record.spec.pod_uid.clone())),
                Err(error) => outcome = Err(format!("The port of pod {} is not unplugged. {error}.", record.key())),
            }
        }
        if done != node.status.let_go {
            let written = self.context.cluster.set_status(&self.context.node_key(), json!({"letGo": done})).await;
            self.context.nodes.catch_up_with(&written.map_err(|error| error.to_string())?).await;
        }
        outcome
    }

    /// It does not wait for DEL, which a kubelet that hangs would never send.
    async fn let_go(&self, record: &KuryrPort) -> Result<(), Error> {
        let Ok(Some(vif)) = record.primary_vif() else { return Ok(()) };
        let object = record.key();
        let port = &vif.port;
        let tap = vif.port.tap_name();
        let _guard = self.context.link_locks.take(&tap).await;
        if self.is_watched(record, KuryrPort::is_recalled) {
            let was_plugged = self.context.attachments.of_link(&tap).is_some();
            self.context.unplug(&tap).await?;
            if was_plugged {
                info!(%object, %port, "Pod {object} has ended, and its port {port} is taken out of its sandbox");
            }
        }
        Ok(())
    }
}
