//! Writes the node's nftables table, and repairs it if something else changes it.

use tracing::warn;

use crate::datapath::{Error, netfilter, nft, own_addresses};
use crate::features::node_network::plan::firewall::{TABLE, removal};
use crate::features::node_network::plan::udp::UdpTargets;

#[derive(Default)]
pub struct Firewall {
    /// This is empty while the node should have no table.
    ruleset: String,
    udp: UdpTargets,
    /// This is set while the table in the kernel is known to match `ruleset`.
    written: Option<Written>,
    /// The UDP translations that the kernel's tracked connections agree with.
    tracked_udp: UdpTargets,
    has_warned_of_udp: bool,
}

struct Written {
    /// The table as nft listed it after the write. nft rewords the rules that it is given, so a listing can be compared
    /// only with another listing.
    content: String,
    /// The kernel's nftables generation. While it stays the same, no table has changed.
    generation: u32,
}

impl Firewall {
    pub fn is_set(&self) -> bool {
        !self.ruleset.is_empty()
    }

    pub async fn set(&mut self, ruleset: String, udp: UdpTargets) -> Result<(), Error> {
        if ruleset != self.ruleset {
            self.ruleset = ruleset;
            self.udp = udp;
            self.written = None;
        }
        self.repair().await
    }

    /// Writes the table again if it differs from what was last set.
    pub async fn repair(&mut self) -> Result<(), Error> {
        if !self.is_set() {
            return Ok(());
        }
        self.detect_drift().await?;
        if self.written.is_none() {
            self.write().await?;
        }
        self.delete_stale_udp().await;
        Ok(())
    }

    pub async fn remove(&mut self) -> Result<(), Error> {
        nft::run(&removal()).await?;
        self.ruleset = String::new();
        self.udp = UdpTargets::default();
        self.written = None;
        self.delete_stale_udp().await;
        Ok(())
    }

    async fn detect_drift(&mut self) -> Result<(), Error> {
        let Some(written) = &mut self.written else { return Ok(()) };
        let generation = netfilter::generation().await?;
        if generation == written.generation || nft::content(TABLE).await?.as_ref() == Some(&written.content) {
            written.generation = generation;
        } else {
            warn!("Something has changed the nftables table {TABLE}. It is written again");
            // Connections that began while the table was damaged may not have been translated.
            self.written = None;
            self.tracked_udp = UdpTargets::default();
        }
        Ok(())
    }

    async fn write(&mut self) -> Result<(), Error> {
        let before = netfilter::generation().await?;
        nft::run(&self.ruleset).await?;
        let content = nft::content(TABLE).await?;
        let generation = netfilter::generation().await?;
        // If another transaction ran besides ours, the listing may already be damaged. `written` then stays unset, so
        // that the next pass writes the table again.
        if generation == before.wrapping_add(1) {
            self.written = content.map(|content| Written { content, generation });
        }
        Ok(())
    }

    /// Deletes the tracked UDP connections that a changed translation has made stale. A failure affects few clients, so
    /// it does not keep the node off the pod network. The next pass tries again.
    async fn delete_stale_udp(&mut self) {
        if self.udp == self.tracked_udp {
            return;
        }
        let before = self.tracked_udp.clone();
        let now = self.udp.clone();
        let own = own_addresses();
        match netfilter::delete_stale_udp(move |connection| now.makes_stale(&before, connection, &own)).await {
            Ok(()) => {
                self.tracked_udp = self.udp.clone();
                self.has_warned_of_udp = false;
            }
            Err(error) if !std::mem::replace(&mut self.has_warned_of_udp, true) => {
                warn!("UDP clients that keep their source port may get no reply from a NodePort. {error}.");
            }
            Err(_) => {}
        }
    }
}
