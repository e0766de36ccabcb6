//! Remembers the calls whose outcome is unknown. One that timed out can still make or change a port after its retry.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::api::mark::Owner;
use crate::runtime::lock;

/// After this time the collector's ordinary passes take over.
const WATCH_FOR: Duration = Duration::from_secs(600);

/// The pods and pools for which a port may turn up, and since when.
#[derive(Default)]
pub struct UnknownOutcomes(Mutex<HashMap<Owner, Instant>>);

impl UnknownOutcomes {
    pub fn add(&self, owner: Owner) {
        lock(&self.0).insert(owner, Instant::now());
    }

    pub fn recent_owners(&self) -> Vec<Owner> {
        let mut owners = lock(&self.0);
        owners.retain(|_, since| since.elapsed() < WATCH_FOR);
        owners.keys().cloned().collect()
    }
}
