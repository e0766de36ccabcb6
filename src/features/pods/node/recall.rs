//! Unplugs a borrowed or lasting port when the controller recalls it, and confirms that in the KuryrNode's status. Only
//! then may another sandbox get the port. `docs/protocols.md` describes the protocol.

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
    /// Returns false for a borrowed or lasting port that has been recalled or replaced. Plugging and unplugging such a
    /// port both check the cached KuryrPort while they hold the link's lock. An ADD that began before the recall
    /// therefore cannot plug the port afterwards, and a late recall cannot unplug the next pod.
    pub(super) fn may_plug(&self, kuryr_port: &KuryrPort) -> bool {
        !kuryr_port.pod_options().port_outlives_pod()
            || self.cached_matches(kuryr_port, |it| !it.is_recalled() && it.ports().eq(kuryr_port.ports()))
    }

    fn cached_matches(&self, kuryr_port: &KuryrPort, condition: impl Fn(&KuryrPort) -> bool) -> bool {
        self.context
            .ports
            .get(&kuryr_port.key())
            .is_some_and(|it| it.spec.pod_uid == kuryr_port.spec.pod_uid && condition(&it))
    }

    pub async fn run_recalls(&self, health: &Health) -> Infallible {
        tokio::join!(self.context.ports.wait_until_synced(), self.context.nodes.wait_until_synced());
        let mut changes = stream::select(self.context.ports.changes(), self.context.nodes.changes()).boxed();
        let mut backoff = Backoff::default();
        loop {
            let outcome = self.reconcile_recalls().await;
            health.note("Letting ports go", outcome.as_ref().err());
            if outcome.is_ok() {
                backoff = Backoff::default();
                changes.next().await;
            } else {
                backoff.sleep().await;
            }
        }
    }

    /// Unplugs all recalled ports and reports them. Continues after an error, and returns the last one.
    async fn reconcile_recalls(&self) -> Result<(), String> {
        let Some(node) = self.context.own_node() else { return Ok(()) };
        let mut done = BTreeSet::new();
        let mut outcome = Ok(());
        for kuryr_port in
            self.context.ports.all().iter().filter(|it| it.is_recalled() && it.spec.pod_node_name == node.name())
        {
            match self.unplug_recalled(kuryr_port).await {
                Ok(()) => drop(done.insert(kuryr_port.spec.pod_uid.to_string())),
                Err(error) => outcome = Err(format!("The port of pod {} is not unplugged. {error}.", kuryr_port.key())),
            }
        }
        if done != node.status.let_go {
            let written = self.context.cluster.set_status(&self.context.node_key(), json!({"letGo": done})).await;
            self.context.nodes.catch_up_with(&written.map_err(|error| error.to_string())?).await;
        }
        outcome
    }

    /// Unplugs the port without waiting for a CNI DEL, which a kubelet that hangs would never send.
    async fn unplug_recalled(&self, kuryr_port: &KuryrPort) -> Result<(), Error> {
        let Ok(Some(vif)) = kuryr_port.primary_vif() else { return Ok(()) };
        let object = kuryr_port.key();
        let port = &vif.port;
        let tap = vif.port.tap_name();
        let _guard = self.context.link_locks.lock(&tap).await;
        if self.cached_matches(kuryr_port, KuryrPort::is_recalled) {
            let was_plugged = self.context.attachments.of_link(&tap).is_some();
            self.context.unplug(&tap).await?;
            if was_plugged {
                info!(%object, %port, "Pod {object} has ended, and its port {port} is taken out of its sandbox");
            }
        }
        Ok(())
    }
}
