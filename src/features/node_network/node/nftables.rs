//! Keeps the node's nftables table as it was planned, whoever else changes it.

use tracing::warn;

use crate::datapath::{Error, netfilter, nft, own_addresses};
use crate::features::node_network::plan::firewall::{TABLE, removal};
use crate::features::node_network::plan::udp::UdpTargets;

#[derive(Default)]
pub struct Firewall {
    /// Empty while the node is to have no table.
    ruleset: String,
    udp: UdpTargets,
    /// Present while the table is known to have come from `ruleset`.
    written: Option<Written>,
    /// What the tracked connections agree with.
    tracked_udp: UdpTargets,
    has_warned_of_udp: bool,
}

struct Written {
    /// nft lists rules in other words than it was given, so a listing can be compared only with another.
    content: String,
    /// While this stays the same, nobody has changed any table.
    generation: u32,
}

impl Firewall {
    pub fn is_set(&self) -> bool {
        !self.ruleset.is_empty()
    }

    pub async fn set(&mut self, ruleset: String, udp: UdpTargets) -> Result<(), Error> {
        if ruleset != self.ruleset {
            (self.ruleset, self.udp, self.written) = (ruleset, udp, None);
        }
        self.mend().await
    }

    /// Writes the table again if it differs from what was last set.
    pub async fn mend(&mut self) -> Result<(), Error> {
        if !self.is_set() {
            return Ok(());
        }
        self.notice_damage().await?;
        if self.written.is_none() {
            self.write().await?;
        }
        self.forget_stale_udp().await;
        Ok(())
    }

    pub async fn remove(&mut self) -> Result<(), Error> {
        nft::run(&removal()).await?;
        (self.ruleset, self.udp, self.written) = Default::default();
        self.forget_stale_udp().await;
        Ok(())
    }

    async fn notice_damage(&mut self) -> Result<(), Error> {
        let Some(written) = &mut self.written else { return Ok(()) };
        let generation = netfilter::generation().await?;
        if generation == written.generation || nft::content(TABLE).await?.as_ref() == Some(&written.content) {
            written.generation = generation;
        } else {
            warn!("Something has changed the nftables table {TABLE}. It is written again");
            // Connections that began meanwhile were not translated.
            (self.written, self.tracked_udp) = Default::default();
        }
        Ok(())
    }

    async fn write(&mut self) -> Result<(), Error> {
        let before = netfilter::generation().await?;
        nft::run(&self.ruleset).await?;
        let content = nft::content(TABLE).await?;
        let generation = netfilter::generation().await?;
        // If ours was not the only transaction, the listing may show damage already. The next round then writes again.
        if generation == before.wrapping_add(1) {
            self.written = content.map(|content| Written { content, generation });
        }
        Ok(())
    }

    /// A failure concerns few clients, so it does not keep the node off the pod network. The next round tries again.
    async fn forget_stale_udp(&mut self) {
        if self.udp == self.tracked_udp {
            return;
        }
        let before = self.tracked_udp.clone();
        let now = self.udp.clone();
        let own = own_addresses();
        match netfilter::forget_udp(move |connection| now.outdates(&before, connection, &own)).await {
            Ok(()) => (self.tracked_udp, self.has_warned_of_udp) = (self.udp.clone(), false),
            Err(error) if !std::mem::replace(&mut self.has_warned_of_udp, true) => {
                warn!("UDP clients that keep their source port may get no reply from a NodePort. {error}.");
            }
            Err(_) => {}
        }
    }
}
