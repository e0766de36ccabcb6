//! Writes one nftables table of ours, and repairs it if something else changes it.

use tokio::sync::Mutex;
use tracing::warn;

use super::{content, delete_table, run};
use crate::api::nftables::Table;
use crate::datapath::{Error, netfilter};

/// Our tables take turns, so that neither takes the other's write for interference.
static WRITING: Mutex<()> = Mutex::const_new(());

pub struct ManagedTable {
    name: &'static str,
    /// This is `None` while the node should have no such table.
    wanted: Option<Table>,
    /// This is set while we know what the table in the kernel holds.
    written: Option<Written>,
}

struct Written {
    table: Table,
    /// The table as nft listed it after the write. nft rewords the rules that it is given, so a listing can be compared
    /// only with another listing.
    listing: String,
    /// The kernel's nftables generation. While it stays the same, no table has changed.
    generation: u32,
}

impl ManagedTable {
    pub fn new(name: &'static str) -> Self {
        Self { name, wanted: None, written: None }
    }

    pub fn is_set(&self) -> bool {
        self.wanted.is_some()
    }

    pub fn set(&mut self, table: Table) {
        self.wanted = Some(table);
    }

    /// Writes what differs from the table that was last set. Returns whether something else had changed the table.
    pub async fn apply(&mut self) -> Result<bool, Error> {
        let Some(wanted) = &self.wanted else { return Ok(false) };
        let _turn = WRITING.lock().await;
        let before = netfilter::generation().await?;
        let mut is_damaged = false;
        if let Some(written) = self.written.as_mut().filter(|written| written.generation != before) {
            is_damaged = content(self.name).await?.as_ref() != Some(&written.listing);
            written.generation = before;
        }
        if is_damaged {
            warn!("Something has changed the nftables table inet {}. It is written again", self.name);
            self.written = None;
        }
        let script = match self.written.take_if(|written| written.table != *wanted) {
            Some(written) => wanted.script_from(&written.table, self.name),
            None if self.written.is_some() => return Ok(false),
            None => wanted.script_from(&Table::named_in(&content(self.name).await?.unwrap_or_default()), self.name),
        };
        run(&script).await?;
        let listing = content(self.name).await?;
        let generation = netfilter::generation().await?;
        // If another transaction ran besides ours, the listing may already be damaged. `written` then stays unset, so
        // that the next pass writes the whole table again.
        if generation == before.wrapping_add(1) {
            self.written = listing.map(|listing| Written { table: wanted.clone(), listing, generation });
        }
        Ok(is_damaged)
    }

    /// Deletes the table. It also succeeds if there is none.
    pub async fn remove(&mut self) -> Result<(), Error> {
        delete_table(self.name).await?;
        *self = Self::new(self.name);
        Ok(())
    }
}
