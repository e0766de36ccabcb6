//! Honours `Retry-After`: pauses all calls to a service when it, or a gateway in front of it, asks us to wait.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use reqwest::StatusCode;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};
use tokio::time::{Instant, sleep_until};

use crate::runtime::lock;

/// One mistaken header must not stop all work for hours. A service that needs a longer pause can ask again.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The pause after a 429 that has no usable `Retry-After`.
const DEFAULT_PAUSE: Duration = Duration::from_secs(1);

/// The time at which each service may be called again, keyed by its name.
#[derive(Default)]
pub struct Pauses(Mutex<HashMap<&'static str, Instant>>);

impl Pauses {
    pub fn record(&self, service: &'static str, status: StatusCode, headers: &HeaderMap) {
        if let Some(pause) = requested_pause(status, headers) {
            let end = Instant::now() + pause;
            lock(&self.0).entry(service).and_modify(|known| *known = end.max(*known)).or_insert(end);
        }
    }

    pub async fn wait_for(&self, service: &str) {
        // The answer to a call that was in flight may have prolonged the pause.
        while let Some(end) = self.end_of_pause(service) {
            sleep_until(end).await;
        }
    }

    fn end_of_pause(&self, service: &str) -> Option<Instant> {
        lock(&self.0).get(service).copied().filter(|end| *end > Instant::now())
    }
}

fn requested_pause(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let pause = match status {
        StatusCode::TOO_MANY_REQUESTS => retry_after(headers).unwrap_or(DEFAULT_PAUSE),
        StatusCode::SERVICE_UNAVAILABLE => retry_after(headers)?,
        _ => return None,
    };
    Some(pause.min(LONGEST_PAUSE))
}

/// The header holds seconds or a date. A date is compared with the server's own `Date` header, because our clock may be
/// wrong.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let until_date = || date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).ok();
    text(RETRY_AFTER)?.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(retry_after: &str) -> HeaderMap {
        let pairs = [(RETRY_AFTER, retry_after), (DATE, "Mon, 01 Jan 2001 10:00:00 GMT")];
        pairs.into_iter().map(|(name, value)| (name, value.parse().unwrap())).collect()
    }

    #[test]
    fn the_pause_is_what_the_answer_asks_for_up_to_a_minute() {
        for (status, retry_after, seconds) in [
            (429, "7", Some(7)),
            (429, "Mon, 01 Jan 2001 10:00:30 GMT", Some(30)),
            (429, "Mon, 01 Jan 2001 09:00:00 GMT", Some(1)),
            (429, "18446744073709551615", Some(60)),
            (429, "soon", Some(1)),
            (503, "7", Some(7)),
            (503, "", None),
            (409, "7", None),
        ] {
            let pause = requested_pause(StatusCode::from_u16(status).unwrap(), &headers(retry_after));
            assert_eq!(pause, seconds.map(Duration::from_secs), "{status} {retry_after}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_that_service_waits_and_for_the_longest_time_asked() {
        let pauses = Pauses::default();
        let began = Instant::now();
        pauses.record("Neutron", StatusCode::TOO_MANY_REQUESTS, &headers("20"));
        pauses.record("Neutron", StatusCode::TOO_MANY_REQUESTS, &headers("5"));
        pauses.wait_for("Octavia").await;
        assert_eq!(began.elapsed().as_secs(), 0);
        pauses.wait_for("Neutron").await;
        assert_eq!(began.elapsed().as_secs(), 20);
    }
}
