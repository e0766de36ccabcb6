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
pub const LOST_CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// No group is deleted this soon after the start, because calls of a killed controller may still be in progress.
const START_TIMEOUT: Duration = Duration::from_secs(10);

/// The groups that a port had before an update. They are not deleted while this value exists.
pub type Departure = Arc<[Id]>;

pub struct Departures {
    began: Instant,
    all: Mutex<Vec<Weak<[Id]>>>,
    lost: Mutex<Vec<(Instant, Departure)>>,
}

impl Departures {
    pub fn new() -> Self {
        Self { began: Instant::now(), all: Mutex::default(), lost: Mutex::default() }
    }

    pub fn begin(&self, groups: &[Id]) -> Departure {
        let update = Departure::from(groups);
        let mut all = lock(&self.all);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&update));
        update
    }

    pub fn lose_track_of(&self, update: Departure) {
        lock(&self.lost).push((Instant::now(), update));
    }

    /// Whether a port may still be leaving this group.
    pub fn may_concern(&self, group: &Id) -> bool {
        lock(&self.lost).retain(|(since, _)| since.elapsed() < LOST_CALL_TIMEOUT);
        self.began.elapsed() < START_TIMEOUT
            || lock(&self.all).iter().filter_map(Weak::upgrade).any(|it| it.contains(group))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::testing::id;

    #[tokio::test(start_paused = true)]
    async fn a_group_is_kept_after_startup_during_an_update_and_after_an_unknown_outcome() {
        let updates = Departures::new();
        let kept = || ["left", "other"].map(|group| updates.may_concern(&id(group)));
        assert_eq!(kept(), [true, true]);
        advance(START_TIMEOUT).await;
        let call = updates.begin(&[id("left")]);
        assert_eq!(kept(), [true, false]);
        drop(call);
        assert_eq!(kept(), [false, false]);
        updates.lose_track_of(updates.begin(&[id("left")]));
        assert_eq!(kept(), [true, false]);
        advance(LOST_CALL_TIMEOUT).await;
        assert_eq!(kept(), [false, false]);
    }
}
