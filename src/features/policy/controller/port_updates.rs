//! Tracks the port updates that are in progress, so that a security group is not deleted while a port is leaving it.
//!
//! Neutron commits a port's new groups first, and updates OVN afterwards. If an old group is deleted in between, the
//! OVN update fails, and so does every later one for that port. The port then keeps its old groups in OVN for ever,
//! although each call still returns 200.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::Instant;

use crate::api::Id;
use crate::runtime::lock;

/// How long Neutron may go on working on a call after we have stopped waiting for it.
pub const UNKNOWN_OUTCOME_GRACE_PERIOD: Duration = Duration::from_secs(30);
/// No group is deleted this soon after the start, because calls of a killed controller may still be in progress.
const STARTUP_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// The groups that a port had before an update. They are not deleted while this value exists.
pub type PortUpdate = Arc<[Id]>;

pub struct PortUpdates {
    began: Instant,
    in_progress: Mutex<Vec<Weak<[Id]>>>,
    unknown_outcomes: Mutex<Vec<(Instant, PortUpdate)>>,
}

impl PortUpdates {
    pub fn new() -> Self {
        Self { began: Instant::now(), in_progress: Mutex::default(), unknown_outcomes: Mutex::default() }
    }

    pub fn begin(&self, groups: &[Id]) -> PortUpdate {
        let update = PortUpdate::from(groups);
        let mut all = lock(&self.in_progress);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&update));
        update
    }

    pub fn mark_outcome_unknown(&self, update: PortUpdate) {
        lock(&self.unknown_outcomes).push((Instant::now(), update));
    }

    /// Whether a port may still be leaving this group.
    pub fn may_be_leaving(&self, group: &Id) -> bool {
        lock(&self.unknown_outcomes).retain(|(since, _)| since.elapsed() < UNKNOWN_OUTCOME_GRACE_PERIOD);
        self.began.elapsed() < STARTUP_GRACE_PERIOD
            || lock(&self.in_progress).iter().filter_map(Weak::upgrade).any(|it| it.contains(group))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::testing::id;

    #[tokio::test(start_paused = true)]
    async fn a_group_is_kept_after_startup_during_an_update_and_after_an_unknown_outcome() {
        let updates = PortUpdates::new();
        let kept = || ["left", "other"].map(|group| updates.may_be_leaving(&id(group)));
        assert_eq!(kept(), [true, true]);
        advance(STARTUP_GRACE_PERIOD).await;
        let call = updates.begin(&[id("left")]);
        assert_eq!(kept(), [true, false]);
        drop(call);
        assert_eq!(kept(), [false, false]);
        updates.mark_outcome_unknown(updates.begin(&[id("left")]));
        assert_eq!(kept(), [true, false]);
        advance(UNKNOWN_OUTCOME_GRACE_PERIOD).await;
        assert_eq!(kept(), [false, false]);
    }
}
