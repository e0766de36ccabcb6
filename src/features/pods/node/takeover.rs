//! Sandboxes that the Python Kuryr plugged. We have no record of them, so their links are found from the inside.

use tracing::info;

use super::PodAgent;
use crate::api::attachment::{Attachment, Sandbox};
use crate::api::kuryr_port::KuryrPort;
use crate::api::plug::{Devices, Plug};
use crate::api::wiring::attachments;
use crate::api::{Id, ObjectKey};
use crate::cni::{Error, Request};
use crate::datapath::ovsdb::Switch;
use crate::datapath::{veth, vhostuser};

impl PodAgent<'_> {
    /// The port that this veth of the sandbox is on, if it is Kuryr's and neither we nor another pod have it.
    async fn inherited_port(&self, sandbox: &Sandbox, name: &str, pod: &ObjectKey) -> Option<Id> {
        let tap = veth::host_end(self.context.open_netns(&sandbox.netns).ok()?, name.into()).await.ok()??;
        let on_it = |switch: &Switch| {
            switch.interface_of(&Devices::beside(&tap)).filter(|(_, row)| row.is_ours)?.1.port.clone()
        };
        let port = self.context.ovsdb.read(on_it)??.parse::<Id>().ok().filter(|port| port.tap_name() == tap)?;
        // A pod that may change its links can make its own look like the far end of any other.
        let is_anothers = self.context.ports.all().iter().any(|it| it.key() != *pod && it.ports().any(|id| id == port));
        (!is_anothers && self.context.slots.of_link(&tap).is_none()).then_some(port)
    }

    /// Where this finds nothing, a link goes with its namespace, and the bridge port at the next tidying.
    /// Carries on past a failure, and reports the first.
    pub async fn del_inherited(&self, request: &Request) -> Result<(), Error> {
        let Some((sandbox, pod)) = request.whereabouts().filter(|_| self.context.ports.is_filled()) else {
            return Ok(());
        };
        // It works even when the pod's KuryrPort has gone first.
        let mut ports = Vec::from_iter(self.inherited_port(&sandbox, &sandbox.key.interface, &pod.key).await);
        let mut outcome = Ok(());
        for attachment in self.inherited_attachments(request).await {
            match attachment.wiring.plug {
                Plug::Vlan(_) | Plug::Macvlan {} => {
                    outcome = outcome.and(self.context.unplug_nested(&attachment).await)
                }
                Plug::VhostUser { .. } => {
                    outcome = outcome
                        .and(vhostuser::withdraw(&attachment, &self.context.settings.sockets).map_err(Into::into));
                    ports.push(attachment.wiring.port);
                }
                Plug::Veth(_) | Plug::Hybrid(_) => ports.extend(attachment.further.map(|_| attachment.wiring.port)),
            }
        }
        for port in ports {
            outcome = outcome.and(self.unplug_inherited(&pod.key, &port).await);
        }
        outcome
    }

    async fn unplug_inherited(&self, object: &ObjectKey, port: &Id) -> Result<(), Error> {
        let tap = port.tap_name();
        let _guard = self.context.link_locks.take(&tap).await;
        if self.context.attachments.of_link(&tap).is_none() {
            self.context.unplug(&tap).await?;
            info!(%object, %port, "Pod {object}, which the Python Kuryr plugged, is unplugged");
        }
        Ok(())
    }

    /// What the pod's KuryrPort says that the call's sandbox has, as far as the node bears that out.
    pub(super) async fn inherited_attachments(&self, request: &Request) -> Vec<Attachment> {
        let Some((sandbox, pod)) = request.whereabouts().filter(|_| self.context.ports.is_filled()) else {
            return Vec::new();
        };
        let Some(record) = self.context.ports.get(&pod.key).filter(|record| is_inherited(record)) else {
            return Vec::new();
        };
        let mut found = Vec::new();
        for attachment in attachments(&record, &sandbox, "", self.context.settings.mtu_limit) {
            let port = &attachment.wiring.port;
            let is_there = match attachment.wiring.plug {
                _ if self.context.attachments.of_link(&port.tap_name()).is_some() => false,
                Plug::Veth(_) | Plug::Hybrid(_) => {
                    self.inherited_port(&sandbox, attachment.interface(), &pod.key).await.as_ref() == Some(port)
                }
                Plug::VhostUser { .. } => vhostuser::verify(&attachment, &self.context.settings.sockets).is_ok(),
                Plug::Vlan(_) | Plug::Macvlan {} => true,
            };
            found.extend(is_there.then_some(Attachment { complete: true, ..attachment }));
        }
        found
    }

    /// Whether a pod may have this nested port though we have no record of it.
    pub fn is_inherited_nested(&self, port: &Id) -> bool {
        let has_it =
            |record: &KuryrPort| record.readable_vifs().any(|(_, vif)| vif.port == *port && vif.plug.is_nested());
        self.context.ports.all().iter().any(|record| is_inherited(record) && has_it(record))
    }
}

/// It may be. The Python Kuryr's ports are in no pool of ours.
fn is_inherited(record: &KuryrPort) -> bool {
    record.status.pool.is_none()
}
