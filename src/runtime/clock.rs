//! The time of day, from a clock that tests can pause.

use jiff::Timestamp;

/// Returns the system's time. When a test pauses or advances tokio's clock, the result follows that clock.
#[expect(clippy::disallowed_methods, reason = "this is the one place that reads the system's clocks")]
pub fn now() -> Timestamp {
    // The clocks are read in this order so that the result stays right if the process is stopped between two readings.
    let system = Timestamp::now();
    let real = std::time::Instant::now();
    let simulated = tokio::time::Instant::now().into_std();
    let moved = match simulated.checked_duration_since(real) {
        Some(ahead) => system.checked_add(ahead),
        None => system.checked_sub(real.duration_since(simulated)),
    };
    moved.unwrap_or(system)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_time_of_day_follows_a_paused_clock() {
        let start = now();
        tokio::time::sleep(Duration::from_secs(3600 + 30)).await;
        assert_eq!(now().duration_since(start).as_mins(), 60);
    }
}
