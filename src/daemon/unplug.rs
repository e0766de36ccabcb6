//! CNI DEL, CHECK and GC, and the tidying that no call asks for. All of it works from the node's own state.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use tracing::{info, warn};

use super::Daemon;
use crate::cni::{Call, Code, Error, Sandbox, result};
use crate::datapath::netns::Netns;
use crate::datapath::{self, veth};
use crate::model::attachment::{Attachment, AttachmentKey, Wiring};

const TIDY_EVERY: Duration = Duration::from_secs(60);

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
        self.ovsdb.unplug(tap).await?;
        if veth::exists(tap) {
            veth::delete(tap.into()).await?;
        }
        self.attachments.remove(tap)
    }

    pub(super) async fn check(&self, call: &Call, sandbox: &Sandbox) -> Result<(), Error> {
        let key = &sandbox.key;
        let attachment = self.attachments.of_sandbox(key).filter(|attachment| attachment.complete);
        let attachment = attachment.ok_or_else(|| Code::UnknownContainer.because(format!("{key} is not attached")))?;
        let expected = result::expected(call.previous_result.as_ref(), attachment.wiring)?;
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
            tokio::time::sleep(TIDY_EVERY).await;
        }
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
