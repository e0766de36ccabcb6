//! Sandboxes that the Python Kuryr plugged. We have no record of them, so their links are found from the inside.

use tracing::info;

use super::Daemon;
use crate::cni::{Error, Request};
use crate::datapath::ovsdb::Switch;
use crate::datapath::veth;
use crate::model::attachment::Wiring;
use crate::model::{Id, ObjectKey};
use crate::plan::wiring::wiring;

impl Daemon {
    /// The port that the call's sandbox is on, if it is Kuryr's and neither we nor another pod have it.
    async fn inherited_port(&self, request: &Request) -> Option<(Id, ObjectKey)> {
        let (sandbox, pod) = request.whereabouts().filter(|_| self.ports.is_filled())?;
        let tap = veth::host_end(self.open_netns(&sandbox.netns).ok()?, sandbox.key.interface).await.ok()??;
        let on_it = |switch: &Switch| switch.interface_named(&tap).filter(|(_, row)| row.is_ours)?.1.port.clone();
        let port = self.ovsdb.read(on_it)??.parse::<Id>().ok().filter(|port| port.tap_name() == tap)?;
        // A pod that may change its links can make its own look like the far end of any other.
        let is_anothers = self.ports.all().iter().any(|it| it.key() != pod.key && it.ports().any(|id| id == port));
        (!is_anothers && self.slots.of_link(&tap).is_none()).then_some((port, pod.key))
    }

    /// Where this finds nothing, the link goes with its namespace, and the bridge port at the next tidying.
    pub(super) async fn del_inherited(&self, request: &Request) -> Result<(), Error> {
        let Some((port, object)) = self.inherited_port(request).await else { return Ok(()) };
        let tap = port.tap_name();
        let _turn = self.link_turns.take(&tap).await;
        if self.attachments.of_link(&tap).is_none() {
            self.unplug(&tap).await?;
            info!(%object, %port, "Pod {object}, which the Python Kuryr plugged, is unplugged");
        }
        Ok(())
    }

    /// What the pod's KuryrPort says that its sandbox has.
    pub(super) async fn inherited_wiring(&self, request: &Request) -> Option<Wiring> {
        let (port, pod) = self.inherited_port(request).await?;
        let record = self.ports.get(&pod).filter(|_| self.attachments.of_link(&port.tap_name()).is_none())?;
        Some(wiring(record.primary_vif().ok()?.filter(|vif| vif.port == port)?, self.settings.mtu_limit))
    }
}
