//! Remembers the calls whose outcome is unknown. A call that timed out can still create or change a port after it has
//! been retried.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::api::mark::Owner;
use crate::runtime::lock;

/// How long an owner is scanned for late ports. After this time, the collector's regular passes take over.
const ORPHAN_SCAN_TIMEOUT: Duration = Duration::from_secs(600);

/// The pods and pools for which a port may still appear, each with the time of its last such call.
#[derive(Default)]
pub struct UnknownOutcomes(Mutex<HashMap<Owner, Instant>>);

impl UnknownOutcomes {
    pub fn add(&self, owner: Owner) {
        lock(&self.0).insert(owner, Instant::now());
    }

    pub fn recent_owners(&self) -> Vec<Owner> {
        let mut owners = lock(&self.0);
        owners.retain(|_, since| since.elapsed() < ORPHAN_SCAN_TIMEOUT);
        owners.keys().cloned().collect()
    }
}
