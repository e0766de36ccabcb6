//! The groups that ports are leaving just now.
//!
//! Neutron commits a port's new groups, and only then tells OVN. A group that is deleted in between makes that step
//! fail, then and on every later change of the port, which keeps its old groups for good. Each call still answers 200.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::Instant;

use crate::api::Id;
use crate::runtime::lock;

/// For a call that Neutron may still be working on although we no longer wait for it.
pub const LOST_CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// For those of a controller that was killed.
const START_TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps its groups from being deleted while it exists.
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
        let departure = Departure::from(groups);
        let mut all = lock(&self.all);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&departure));
        departure
    }

    pub fn lose_track_of(&self, departure: Departure) {
        lock(&self.lost).push((Instant::now(), departure));
    }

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
    async fn a_group_is_kept_after_a_start_during_a_call_and_after_a_lost_one() {
        let departures = Departures::new();
        let kept = || ["left", "other"].map(|group| departures.may_concern(&id(group)));
        assert_eq!(kept(), [true, true]);
        advance(START_TIMEOUT).await;
        let call = departures.begin(&[id("left")]);
        assert_eq!(kept(), [true, false]);
        drop(call);
        assert_eq!(kept(), [false, false]);
        departures.lose_track_of(departures.begin(&[id("left")]));
        assert_eq!(kept(), [true, false]);
        advance(LOST_CALL_TIMEOUT).await;
        assert_eq!(kept(), [false, false]);
    }
}
