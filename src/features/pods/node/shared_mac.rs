//! Replaces the macvlans of running pods with ipvlans, once the controller has found that Neutron allows them no MAC
//! address but the VM's. The pods keep their addresses, and so their connections.

use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use tracing::info;

use super::PodAgent;
use crate::api::attachment::{Attachment, AttachmentKey, Sandbox, Wiring};
use crate::api::plug::Plug;
use crate::api::wiring::attachments;
use crate::cni::Error;
use crate::datapath::netns::Netns;
use crate::datapath::{nested, sandbox};
use crate::runtime::{Backoff, Health};

/// Where containerd and CRI-O keep the network namespaces of sandboxes.
const NETNS_DIRECTORY: &str = "/var/run/netns";
/// This leaves the controller time to repeat a call that has failed. A subnet without a router never answers.
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(30);

impl PodAgent<'_> {
    pub async fn run_switch_to_ipvlan(&self, health: &Health) -> Infallible {
        tokio::join!(self.context.ports.wait_until_synced(), self.context.nodes.wait_until_synced());
        let mut changes = self.context.nodes.changes().boxed();
        let mut backoff = Backoff::default();
        // This outlasts a failed attempt, because only its macvlan shows which sandbox the Python Kuryr has plugged.
        let mut inherited = Vec::new();
        loop {
            let outcome = self.switch_to_ipvlan(&mut inherited).await;
            health.note("Giving pods the VM's MAC address", outcome.as_ref().err());
            if outcome.is_ok() {
                backoff = Backoff::default();
                changes.next().await;
            } else {
                backoff.sleep().await;
            }
        }
    }

    /// Continues after an error, and returns the first one.
    async fn switch_to_ipvlan(&self, inherited: &mut Vec<Attachment>) -> Result<(), Error> {
        for found in self.inherited_macvlans().await {
            inherited.retain(|known| known.wiring.port != found.wiring.port);
            inherited.push(found);
        }
        let mut outdated = self.context.attachments.all();
        outdated.retain(|attachment| self.is_outdated(&attachment.wiring));
        outdated.append(inherited);

        // The kernel allows no ipvlan until the last macvlan is gone.
        let mut outcome = Ok(());
        for old in &outdated {
            let _guard = self.context.link_locks.lock(&old.wiring.port.tap_name()).await;
            if let Some((old, netns)) = self.if_still_plugged(old) {
                outcome = outcome.and(delete_link(&netns, &old).await);
            }
        }
        for (old, replaced) in outdated.iter().zip(join_all(outdated.iter().map(|old| self.give_ipvlan(old))).await) {
            if replaced.is_err() && !is_stored(old) {
                inherited.push(old.clone());
            }
            outcome = outcome.and(replaced);
        }
        outcome
    }

    fn is_outdated(&self, wiring: &Wiring) -> bool {
        wiring.plug == (Plug::Macvlan {}) && self.context.mac_for(wiring) != wiring.mac
    }

    /// Returns the attachment as it is now, with its sandbox. The caller must hold the lock of its link.
    fn if_still_plugged(&self, old: &Attachment) -> Option<(Attachment, Netns)> {
        let current = match self.context.attachments.of_link(&old.wiring.port.tap_name()) {
            Some(stored) => Some(stored).filter(|it| it.key == old.key && self.is_outdated(&it.wiring)),
            None => (!is_stored(old) && self.context.kuryr_port_of(old).is_some()).then(|| old.clone()),
        };
        current.zip(self.context.open_netns(&old.netns).ok())
    }

    async fn give_ipvlan(&self, old: &Attachment) -> Result<(), Error> {
        let context = self.context;
        let _guard = context.link_locks.lock(&old.wiring.port.tap_name()).await;
        let Some((mut new, netns)) = self.if_still_plugged(old) else { return Ok(()) };
        new.wiring.mac = context.mac_for(&new.wiring);
        context.attach_to_sandbox(&netns, &new, false).await?;
        // The neighbours still have the old MAC address, and the hypervisor drops the announcement of the new one until
        // it has the new pairs. Only a new link announces itself again.
        if let Some((own, gateway)) = new.wiring.addresses.iter().find_map(|it| Some((it.address.addr(), it.gateway?)))
        {
            sandbox::probe_gateway(netns.clone(), new.interface().into(), own, gateway, GATEWAY_TIMEOUT).await?;
            delete_link(&netns, &new).await?;
            context.attach_to_sandbox(&netns, &new, false).await?;
        }
        if is_stored(&new) {
            context.attachments.write(&new)?;
        }
        let (object, port) = (&new.pod, &new.wiring.port);
        info!(%object, %port, "Pod {object} has an ipvlan in place of its macvlan {}", new.interface());
        Ok(())
    }

    /// Finds the macvlans that the Python Kuryr has plugged, by looking for their MAC addresses in all sandboxes.
    async fn inherited_macvlans(&self) -> Vec<Attachment> {
        let context = self.context;
        let unknown =
            Sandbox { key: AttachmentKey { container_id: String::new(), interface: String::new() }, netns: "".into() };
        let kuryr_ports = context.ports.all();
        let named = kuryr_ports.iter().flat_map(|it| attachments(it, &unknown, "", context.settings.mtu_limit));
        let is_wanted =
            |it: &Attachment| self.is_outdated(&it.wiring) && !context.attachments.has_link(&it.wiring.port.tap_name());
        let wanted = Vec::from_iter(named.filter(is_wanted));
        let mut found = Vec::new();
        if wanted.is_empty() {
            return found;
        }
        for path in std::fs::read_dir(NETNS_DIRECTORY).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let Ok(netns) = context.open_netns(&path) else { continue };
            for link in nested::links_in(netns).await.unwrap_or_default() {
                if let Some(named) = wanted.iter().find(|it| link.mac == Some(it.wiring.mac)) {
                    let key = AttachmentKey { interface: link.name, ..named.key.clone() };
                    found.push(Attachment { key, netns: path.clone(), ..named.clone() });
                }
            }
        }
        found
    }
}

/// Whether the attachment has a file. Nothing tells the id of a sandbox that the Python Kuryr has plugged.
fn is_stored(attachment: &Attachment) -> bool {
    !attachment.key.container_id.is_empty()
}

async fn delete_link(netns: &Netns, attachment: &Attachment) -> Result<(), Error> {
    Ok(nested::delete(netns.clone(), attachment.interface().into(), attachment.wiring.clone()).await?)
}
