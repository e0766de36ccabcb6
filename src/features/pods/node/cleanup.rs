//! The periodic cleanup on the node. It removes the ports of dead sandboxes, and replugs ports that somebody has taken
//! off the bridge.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use super::PodAgent;
use crate::api::attachment::{Attachment, Wiring};
use crate::api::plug::{Devices, Plug, SocketMode};
use crate::cni::Error;
use crate::datapath::ovsdb::{Interface, Switch};
use crate::datapath::{exists, vhostuser};

const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
/// Whoever has taken a port off the bridge may be about to put it back, so Kuryr waits this long first.
const REPLUG_GRACE_PERIOD: Duration = Duration::from_secs(10);

impl PodAgent<'_> {
    pub async fn run_cleanup(&self) -> Infallible {
        loop {
            self.context.wait_for_ovsdb().await;
            if let Err(error) = self.remove_dead_ports().await {
                warn!("Dead bridge ports are left for now: {error}");
            }
            let to_replug = Vec::from_iter(
                self.context
                    .attachments
                    .all()
                    .into_iter()
                    .filter(|it| self.is_missing_from_bridge(it) || is_vhost_user_client(it)),
            );
            sleep(REPLUG_GRACE_PERIOD).await;
            for attachment in to_replug {
                if let Err(error) = self.replug(&attachment).await {
                    warn!("Pod {} is off the bridge, and is left so for now: {error}", attachment.pod);
                }
            }
            sleep(CLEANUP_INTERVAL - REPLUG_GRACE_PERIOD).await;
        }
    }

    fn is_missing_from_bridge(&self, attachment: &Attachment) -> bool {
        let Some(switch_port) = attachment.wiring.plug.switch_port(&attachment.wiring.port) else { return false };
        attachment.complete
            && self.context.ovsdb.read(|switch| switch.interface_named(&switch_port.name).is_none()) == Some(true)
            && self.context.is_alive(attachment)
    }

    async fn replug(&self, attachment: &Attachment) -> Result<(), Error> {
        let Attachment { wiring: Wiring { port, mac, plug, mtu, .. }, pod: object, .. } = attachment;
        let tap = port.tap_name();
        let _guard = self.context.link_locks.lock(&tap).await;
        if self.context.attachments.of_link(&tap).as_ref() != Some(attachment) {
            return Ok(());
        }
        if self.is_missing_from_bridge(attachment) {
            self.context.add_to_switch(port, *mac, plug, *mtu, ("kuryr-pod", &object.to_string())).await?;
            warn!(%object, %port, "Something took pod {object} off the bridge. It is plugged in again, {}", plug.describe(port));
        } else if is_vhost_user_client(attachment) {
            vhostuser::expose_socket(&Devices::of(port).socket, &self.context.settings.sockets)?;
        }
        Ok(())
    }

    /// Removes Kuryr's bridge ports and attachment files whose sandbox is gone. Open vSwitch keeps its ports even
    /// across a reboot. Continues after an error, and returns the first one.
    pub(super) async fn remove_dead_ports(&self) -> Result<(), Error> {
        let tap_of = |row: &Interface| {
            let devices = Devices::from_device_name(&row.name);
            devices.on_switch().contains(&&*row.name).then(|| devices.tap.clone())
        };
        let plugged = self
            .context
            .ovsdb
            .read(|switch| switch.interfaces().filter(|row| row.is_ours).filter_map(tap_of).collect());
        let mut taps: BTreeSet<String> = plugged.unwrap_or_default();
        taps.extend(self.context.attachments.all().iter().map(|attachment| attachment.wiring.port.tap_name()));
        let mut outcome = Ok(());
        for tap in taps {
            if !self.context.link_locks.is_locked(&tap) && self.is_dead(&tap) {
                let _guard = self.context.link_locks.lock(&tap).await;
                let removed = self.context.unplug(&tap).await;
                outcome =
                    outcome.and(removed.inspect(|()| info!("Removed what was left of {tap}, whose sandbox is gone")));
            }
        }
        outcome
    }

    fn is_dead(&self, tap: &str) -> bool {
        if let Some(attachment) = self.context.attachments.of_link(tap) {
            return !self.context.is_alive(&attachment);
        }
        // A vhost-user port does not disappear with its sandbox. Without an attachment it may still belong to a pool,
        // or to a pod that the Python Kuryr plugged.
        let is_socket = |switch: &Switch| switch.interface_named(&Devices::from_device_name(tap).socket).is_some();
        let is_wanted = || {
            let is_named =
                self.context.ports.all().iter().any(|kuryr_port| kuryr_port.ports().any(|port| port.tap_name() == tap));
            self.context.slots.of_link(tap).is_some() || !self.context.ports.has_synced() || is_named
        };
        !exists(tap) && (self.context.ovsdb.read(is_socket) != Some(true) || !is_wanted())
    }
}

fn is_vhost_user_client(attachment: &Attachment) -> bool {
    attachment.complete && matches!(attachment.wiring.plug, Plug::VhostUser { mode: SocketMode::Client, .. })
}
