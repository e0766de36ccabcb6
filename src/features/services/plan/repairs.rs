//! Decides how often a broken part of a load balancer is replaced, and when the whole load balancer is rebuilt instead.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::steps::{RebuildCause, Step};
use crate::api::Id;

const INITIAL_BACKOFF: Duration = Duration::from_secs(5);
const MAX_BACKOFF: Duration = Duration::from_secs(300);
const ATTEMPTS_BEFORE_REBUILD: u32 = 4;

/// The repair attempts for each part since the load balancer last matched its desired state. They back off, so that a
/// part that always fails is not recreated every few seconds.
#[derive(Default)]
pub struct Repairs(HashMap<String, Attempts>);

struct Attempts {
    count: u32,
    next: Instant,
}

fn subject(step: &Step<'_>) -> Option<String> {
    match step {
        Step::Rebuild(..) => Some("balancer".into()),
        Step::Replace(part) => Some(part.to_string()),
        _ => None,
    }
}

impl Repairs {
    /// Returns how long this step must still wait, or `None` if it may be taken now.
    pub fn remaining_backoff(&self, step: &Step<'_>, now: Instant) -> Option<Duration> {
        self.0.get(&subject(step)?)?.next.checked_duration_since(now).filter(|rest| !rest.is_zero())
    }

    /// Counts the attempt and returns the step to take. If a part stays in ERROR, the load balancer is rebuilt once and
    /// never again, because each rebuild also interrupts the parts that work.
    pub fn attempt<'a>(&mut self, step: Step<'a>, balancer: &'a Id, now: Instant) -> Step<'a> {
        let Some(subject) = subject(&step) else { return step };
        let attempts = self.0.entry(subject).or_insert(Attempts { count: 0, next: now });
        let earlier = attempts.count;
        let pause = INITIAL_BACKOFF.saturating_mul(2u32.saturating_pow(earlier)).min(MAX_BACKOFF);
        *attempts = Attempts { count: earlier.saturating_add(1), next: now + pause };
        match step {
            Step::Replace(part) if part.has_failed() && earlier == ATTEMPTS_BEFORE_REBUILD => {
                Step::Rebuild(balancer, RebuildCause::RepairFailed)
            }
            step => step,
        }
    }
}
