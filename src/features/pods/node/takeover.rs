//! Handles sandboxes that the Python Kuryr plugged. The daemon has no attachment files for them, so it finds their
//! links by looking inside the sandbox.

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
    /// Returns the Kuryr port that this veth of the sandbox is connected to, unless a pool or another pod has that
    /// port.
    async fn inherited_port(&self, sandbox: &Sandbox, name: &str, pod: &ObjectKey) -> Option<Id> {
        let tap = veth::host_end(self.context.open_netns(&sandbox.netns).ok()?, name.into()).await.ok()??;
        let port_on_tap = |switch: &Switch| {
            switch.interface_of(&Devices::from_device_name(&tap)).filter(|(_, row)| row.is_ours)?.1.port.clone()
        };
        let port = self.context.ovsdb.read(port_on_tap)??.parse::<Id>().ok().filter(|port| port.tap_name() == tap)?;
        // A pod that may change its own links can make one look like the peer of any other pod's link.
        let is_of_other_pod =
            self.context.ports.all().iter().any(|it| it.key() != *pod && it.ports().any(|id| id == port));
        (!is_of_other_pod && self.context.slots.of_link(&tap).is_none()).then_some(port)
    }

    /// Handles a CNI DEL for such a sandbox. If this finds nothing, the link disappears with the network namespace, and
    /// the next cleanup removes the bridge port. Continues after an error, and returns the first one.
    pub async fn del_inherited(&self, request: &Request) -> Result<(), Error> {
        let Some((sandbox, pod)) = request.sandbox_and_pod().filter(|_| self.context.ports.has_synced()) else {
            return Ok(());
        };
        // Looking inside the sandbox works even if the pod's KuryrPort is already gone.
        let mut ports = Vec::from_iter(self.inherited_port(&sandbox, &sandbox.key.interface, &pod.key).await);
        let mut outcome = Ok(());
        for attachment in self.inherited_attachments(request).await {
            match attachment.wiring.plug {
                Plug::Vlan(_) | Plug::Macvlan {} => {
                    outcome = outcome.and(self.context.unplug_nested(&attachment).await)
                }
                Plug::VhostUser { .. } => {
                    outcome = outcome
                        .and(vhostuser::unpublish(&attachment, &self.context.settings.sockets).map_err(Into::into));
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
        let _guard = self.context.link_locks.lock(&tap).await;
        if self.context.attachments.of_link(&tap).is_none() {
            self.context.unplug(&tap).await?;
            info!(%object, %port, "Pod {object}, which the Python Kuryr plugged, is unplugged");
        }
        Ok(())
    }

    /// Returns the attachments that the pod's KuryrPort describes for the request's sandbox, as far as the node's state
    /// confirms them.
    pub(super) async fn inherited_attachments(&self, request: &Request) -> Vec<Attachment> {
        let Some((sandbox, pod)) = request.sandbox_and_pod().filter(|_| self.context.ports.has_synced()) else {
            return Vec::new();
        };
        let Some(kuryr_port) = self.context.ports.get(&pod.key).filter(|kuryr_port| is_inherited(kuryr_port)) else {
            return Vec::new();
        };
        let mut found = Vec::new();
        for attachment in attachments(&kuryr_port, &sandbox, "", self.context.settings.mtu_limit) {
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

    /// Returns whether a pod may be using this nested port even though the daemon has no attachment file for it.
    pub fn is_inherited_nested(&self, port: &Id) -> bool {
        let has_it = |kuryr_port: &KuryrPort| {
            kuryr_port.readable_vifs().any(|(_, vif)| vif.port == *port && vif.plug.is_nested())
        };
        self.context.ports.all().iter().any(|kuryr_port| is_inherited(kuryr_port) && has_it(kuryr_port))
    }
}

/// Returns whether the Python Kuryr may have written this KuryrPort. Only a claim on a pool rules that out.
fn is_inherited(kuryr_port: &KuryrPort) -> bool {
    kuryr_port.status.pool.is_none()
}
