//! Decides whether a subnet is sure to have the addresses for a batch of ports.
//!
//! VMs and other controllers take addresses too. So a count of the free addresses allows batches for only a quarter of
//! them, and expires before the others are likely to have taken the rest.

use std::time::Duration;

use tokio::time::Instant;

use crate::api::neutron::{PortAddresses, Subnet};
use crate::api::prefixes::allocated;

const OWN_PART: usize = 4;
/// A count lasts this long for each free address, within the next two limits.
const LIFETIME_PER_ADDRESS: Duration = Duration::from_millis(500);
const SHORTEST_LIFETIME: Duration = Duration::from_secs(10);
const LONGEST_LIFETIME: Duration = Duration::from_secs(3600);

/// What one controller knows about the free addresses of one subnet.
#[derive(Default)]
pub struct Room {
    /// The addresses that we have asked for so far, and those of them whose calls have ended.
    asked: usize,
    answered: usize,
    count: Option<Count>,
    /// Whether the subnet ran out although the count had room. It has then lost addresses that still count as free.
    is_miscounted: bool,
}

struct Count {
    /// How many addresses it allows for batches, and the calls that had ended before it, which it has seen.
    allowed: usize,
    answered: usize,
    expires: Instant,
}

impl Room {
    pub fn fits(&self, addresses: usize, now: Instant) -> bool {
        let allows = |count: &Count| self.asked - count.answered + addresses <= count.allowed;
        !self.is_miscounted && self.valid_count(now).is_some_and(allows)
    }

    /// Whether a new count may find the room that the last one lacks.
    pub fn is_worth_counting(&self, addresses: usize, now: Instant) -> bool {
        let is_used_up = |count: &Count| addresses <= count.allowed && count.answered < self.answered;
        !self.is_miscounted && !self.fits(addresses, now) && self.valid_count(now).is_none_or(is_used_up)
    }

    pub fn answered(&self) -> usize {
        self.answered
    }

    /// `free` is `None` if the cloud does not show it. `answered` is from before the counting began.
    pub fn note_count(&mut self, free: Option<usize>, answered: usize, now: Instant) {
        let lifetime = free.and_then(|free| LIFETIME_PER_ADDRESS.checked_mul(free.try_into().ok()?));
        let expires = now + lifetime.unwrap_or(LONGEST_LIFETIME).clamp(SHORTEST_LIFETIME, LONGEST_LIFETIME);
        self.count = Some(Count { allowed: free.unwrap_or(0) / OWN_PART, answered, expires });
    }

    pub fn note_request(&mut self) {
        self.asked += 1;
    }

    pub fn note_answer(&mut self) {
        self.answered += 1;
    }

    /// Notes that Neutron had no address left.
    pub fn note_exhaustion(&mut self, now: Instant) {
        self.is_miscounted |= self.fits(0, now);
    }

    /// Whether nothing would be lost by forgetting this subnet, which may have been deleted.
    pub fn is_outdated(&self, now: Instant) -> bool {
        self.asked == self.answered && !self.is_miscounted && self.valid_count(now).is_none()
    }

    fn valid_count(&self, now: Instant) -> Option<&Count> {
        self.count.as_ref().filter(|count| now < count.expires)
    }
}

/// Counts the addresses in the subnet's allocation pools that none of the network's `ports` has.
pub fn free_addresses(subnet: &Subnet, ports: &[PortAddresses]) -> usize {
    let pools = allocated(subnet);
    let sizes = pools.iter().map(|it| 1usize.checked_shl((it.max_prefix_len() - it.prefix_len()).into()));
    let total = sizes.fold(0, |sum: usize, size| sum.saturating_add(size.unwrap_or(usize::MAX)));
    let addresses = ports.iter().flat_map(|port| &port.fixed_ips);
    total.saturating_sub(addresses.filter(|ip| pools.iter().any(|pool| pool.contains(&ip.ip_address))).count())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    fn counted(free: Option<usize>, now: Instant) -> Room {
        let mut room = Room::default();
        assert!(room.is_worth_counting(2, now) && !room.fits(2, now));
        room.note_count(free, 0, now);
        room
    }

    #[test]
    fn batches_get_a_quarter_of_a_count_and_a_new_count_includes_the_calls_in_flight() {
        let now = Instant::now();
        let mut room = counted(Some(40), now);
        assert!(room.fits(10, now) && !room.fits(11, now) && !room.is_worth_counting(11, now));
        (0..8).for_each(|_| room.note_request());
        assert!(!room.fits(3, now) && !room.is_worth_counting(3, now));
        (0..5).for_each(|_| room.note_answer());
        assert!(room.is_worth_counting(3, now));
        room.note_count(Some(35), room.answered(), now);
        assert!(room.fits(5, now) && !room.fits(6, now));
    }

    #[test]
    fn a_count_of_few_addresses_expires_sooner() {
        let now = Instant::now();
        let later = now + Duration::from_secs(60);
        assert!(counted(Some(usize::MAX), now).fits(10, later));
        assert!(!counted(Some(100), now).fits(10, later) && counted(Some(100), now).is_worth_counting(10, later));
        assert!(!counted(None, now).fits(1, now) && !counted(None, now).is_worth_counting(1, later));
    }

    #[test]
    fn a_subnet_that_ran_out_in_spite_of_its_count_gets_no_more_batches() {
        let now = Instant::now();
        for (free, is_trusted) in [(3, true), (200, false)] {
            let mut room = counted(Some(free), now);
            room.note_request();
            room.note_exhaustion(now);
            room.note_count(Some(200), 0, now);
            assert_eq!(room.fits(2, now), is_trusted);
        }
    }

    #[test]
    fn only_the_allocation_pools_count() {
        let pools = json!([{"start": "10.0.0.2", "end": "10.0.0.11"}]);
        let subnet = from(json!({"id": "s", "network_id": "n", "cidr": "10.0.0.0/24", "allocation_pools": pools}));
        let port = |address| from(json!({"fixed_ips": [{"subnet_id": "s", "ip_address": address}]}));
        assert_eq!(free_addresses(&subnet, &["10.0.0.1", "10.0.0.2", "fd00::2"].map(port)), 9);
    }
}
