//! CNI DEL, CHECK and GC, and the tidying that no call asks for. All of it works from the node's own state.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use super::Daemon;
use crate::cni::{Call, Code, Error, Request, Sandbox, result};
use crate::datapath::netns::Netns;
use crate::datapath::ovsdb::Row;
use crate::datapath::{self, veth};
use crate::model::attachment::{Attachment, AttachmentKey, Wiring};

const TIDY_EVERY: Duration = Duration::from_secs(60);
/// Whoever has taken a port off the bridge may be about to put it back.
const BEFORE_REPLUGGING: Duration = Duration::from_secs(10);

impl Daemon {
    /// Taking the turn ends an ADD that is still waiting for this sandbox.
    pub(super) async fn del(&self, key: &AttachmentKey) -> Result<(), Error> {
        let _turn = self.sandbox_turns.take(key).await;
        self.detach(key).await
    }

    /// The caller has the sandbox's turn.
    pub(super) async fn detach(&self, key: &AttachmentKey) -> Result<(), Error> {
        let Some(Attachment { wiring: Wiring { port, .. }, pod: object, .. }) = self.attachments.of_sandbox(key) else {
            return Ok(());
        };
        let tap = port.tap_name();
        let _turn = self.link_turns.take(&tap).await;
        // A newer sandbox may have taken the port over while we waited.
        if self.attachments.of_link(&tap).is_some_and(|holder| holder.key == *key) {
            self.unplug(&tap).await?;
            info!(%object, %port, "Pod {object} is unplugged ({key})");
        }
        Ok(())
    }

    /// The caller has the link's turn. The record goes last, so that a failure leaves a way to try again.
    pub(super) async fn unplug(&self, tap: &str) -> Result<(), Error> {
        if self.ovsdb.unplug(tap).await? != Row::Foreign && veth::exists(tap) {
            veth::delete(tap.into()).await?;
        }
        self.attachments.remove(tap)
    }

    pub(super) async fn check(&self, call: &Call, sandbox: &Sandbox, request: &Request) -> Result<(), Error> {
        let key = &sandbox.key;
        let wiring = match self.attachments.of_sandbox(key) {
            Some(attachment) => attachment.complete.then_some(attachment.wiring),
            None => self.inherited_wiring(request).await,
        };
        let wiring = wiring.ok_or_else(|| Code::UnknownContainer.because(format!("{key} is not attached")))?;
        let expected = result::expected(call.previous_result.as_ref(), wiring)?;
        self.verify(self.open_netns(&sandbox.netns)?, key, expected).await.map_err(|error| Code::Broken.because(error))
    }

    pub(super) async fn verify(
        &self,
        netns: Netns,
        key: &AttachmentKey,
        wiring: Wiring,
    ) -> Result<(), datapath::Error> {
        self.ovsdb.verify(&wiring.port, &wiring.bridge).await?;
        veth::verify(netns, key.interface.clone(), wiring).await
    }

    /// Carries on past a failure, and reports the first.
    pub(super) async fn collect_garbage(&self, network: &str, valid: Option<&[AttachmentKey]>) -> Result<(), Error> {
        let mut outcome = Ok(());
        for Attachment { key, cni_network, .. } in self.attachments.all() {
            // The runtime's list may be older than an ADD that is under way.
            let unlisted = valid.is_some_and(|valid| !valid.contains(&key)) && !self.sandbox_turns.is_taken(&key);
            if unlisted && cni_network == network {
                outcome = outcome.and(self.del(&key).await);
            }
        }
        outcome.and(self.tidy().await)
    }

    pub(super) async fn keep_tidy(&self) -> Infallible {
        loop {
            self.ovsdb.until(|_| Some(())).await;
            if let Err(error) = self.tidy().await {
                warn!("Dead bridge ports are left for now: {error}");
            }
            let fallen_off = Vec::from_iter(self.attachments.all().into_iter().filter(|it| self.has_fallen_off(it)));
            sleep(BEFORE_REPLUGGING).await;
            for attachment in fallen_off {
                if let Err(error) = self.replug(&attachment).await {
                    warn!("Pod {} is off the bridge, and is left so for now: {error}", attachment.pod);
                }
            }
            sleep(TIDY_EVERY - BEFORE_REPLUGGING).await;
        }
    }

    fn has_fallen_off(&self, attachment: &Attachment) -> bool {
        let tap = attachment.wiring.port.tap_name();
        attachment.complete
            && self.ovsdb.read(|switch| switch.interface_named(&tap).is_none()) == Some(true)
            && veth::exists(&tap)
    }

    async fn replug(&self, attachment: &Attachment) -> Result<(), Error> {
        let Attachment { wiring: Wiring { port, mac, bridge, .. }, pod: object, .. } = attachment;
        let tap = port.tap_name();
        let _turn = self.link_turns.take(&tap).await;
        if self.attachments.of_link(&tap).as_ref() == Some(attachment) && self.has_fallen_off(attachment) {
            self.ovsdb.plug(port, *mac, bridge, ("kuryr-pod", &object.to_string())).await?;
            warn!(%object, %port, "Something took {tap} of pod {object} off {bridge}. It is plugged in again");
        }
        Ok(())
    }

    /// Removes the bridge ports and records of ours whose veth is gone. Open vSwitch's rows outlive a reboot.
    async fn tidy(&self) -> Result<(), Error> {
        let plugged = self.ovsdb.read(|switch| {
            switch
                .interfaces()
                .filter(|row| row.is_ours && row.name.starts_with("tap"))
                .map(|row| row.name.clone())
                .collect()
        });
        let mut taps: BTreeSet<String> = plugged.unwrap_or_default();
        taps.extend(self.attachments.all().iter().map(|attachment| attachment.wiring.port.tap_name()));
        for tap in taps {
            if !self.link_turns.is_taken(&tap) && !veth::exists(&tap) {
                let _turn = self.link_turns.take(&tap).await;
                self.unplug(&tap).await?;
                info!("Removed the bridge port {tap}, whose veth is gone");
            }
        }
        Ok(())
    }
}
