//! Decides when a controller may take the Lease. Only durations on our own clock are used, because clocks may differ.

use std::time::Duration;

/// How long the other controllers wait for a Lease that is not renewed.
pub const LEASE_DURATION: Duration = Duration::from_secs(10);
/// How long the holder may act after it sent its last renewal. The rest of the Lease's duration lets its calls in
/// flight finish.
pub const RENEW_DEADLINE: Duration = Duration::from_secs(7);
pub const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const MAX_LEASE_DURATION: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub struct Candidate {
    pub host: String,
    /// Identifies the socket on which this process listens, if it has one. No two live processes can have the same.
    pub socket_id: Option<String>,
    /// It is different for each process.
    pub instance_id: String,
}

/// The Lease as a candidate has seen it.
#[derive(Clone, Copy, Debug)]
pub struct LeaseObservation<'a> {
    /// The holder's identity. It is empty if nobody holds the Lease.
    pub holder: &'a str,
    /// The `leaseDurationSeconds` of the Lease.
    pub seconds: Option<i32>,
    pub unchanged_for: Duration,
    /// Whether the Lease is unchanged since this process first read it.
    pub is_first: bool,
}

impl Candidate {
    pub fn identity(&self) -> String {
        format!("{}_{}_{}", self.host, self.socket_id.as_deref().unwrap_or_default(), self.instance_id)
    }

    /// Returns how long the candidate must wait before it may take the Lease, provided that the Lease does not change.
    pub fn time_to_wait(
        &self,
        LeaseObservation { holder, seconds, unchanged_for, is_first }: LeaseObservation<'_>,
    ) -> Duration {
        // A holder that listened on our socket must be dead. We assume this only on the first read, so that two clones
        // of one machine do not take the Lease from each other for ever.
        let has_died = is_first
            && self.socket_id.as_ref().is_some_and(|socket| holder.starts_with(&format!("{}_{socket}_", self.host)));
        if holder.is_empty() || holder == self.identity() || has_died {
            return Duration::ZERO;
        }
        let stated = seconds.and_then(|seconds| u64::try_from(seconds).ok()).map(Duration::from_secs);
        stated.unwrap_or_default().clamp(LEASE_DURATION, MAX_LEASE_DURATION).saturating_sub(unchanged_for)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(socket: Option<&str>, holder: &str, seconds: i32, unchanged_for: u64, is_first: bool) -> u64 {
        let candidate = Candidate { host: "here".into(), socket_id: socket.map(Into::into), instance_id: "now".into() };
        let unchanged_for = Duration::from_secs(unchanged_for);
        candidate.time_to_wait(LeaseObservation { holder, seconds: Some(seconds), unchanged_for, is_first }).as_secs()
    }

    #[test]
    fn a_lease_is_taken_when_it_is_free_our_own_or_run_out() {
        assert_eq!(wait(None, "", 10, 0, false), 0);
        assert_eq!(wait(None, "here__now", 10, 0, false), 0);
        assert_eq!([0, 9, 10].map(|seconds| wait(None, "other", 10, seconds, true)), [10, 1, 0]);
    }

    #[test]
    fn the_holders_own_duration_counts_within_limits() {
        assert_eq!([-5, 1, 30, i32::MAX].map(|seconds| wait(None, "other", seconds, 0, false)), [10, 10, 30, 300]);
        assert!(RENEW_INTERVAL * 3 < RENEW_DEADLINE && RENEW_DEADLINE < LEASE_DURATION);
    }

    #[test]
    fn only_a_process_that_had_our_socket_before_us_is_known_to_be_dead() {
        assert_eq!(wait(Some("a"), "here_a_before", 10, 0, true), 0);
        assert_eq!(wait(Some("a"), "here_a_clone", 10, 0, false), 10);
        assert_eq!(wait(Some("a"), "here_b_beside", 10, 0, true), 10);
        assert_eq!(wait(None, "here__beside", 10, 0, true), 10);
    }
}
