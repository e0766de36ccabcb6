//! The log of the requests that the controllers have sent.
//!
//! Requests are chosen by a pattern for their line, which is like `neutron GET /v2.0/ports?device_id=a`. The services
//! are `kubernetes`, `keystone`, `neutron`, `octavia` and `barbican`. A pattern matches the beginning of the line, `*`
//! stands for any text, and a final `$` stands for the end of the path, with or without a query.

use std::fmt;
use std::time::Duration;

use crate::harness::{Value, World};

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The [`crate::harness::Controller::number`] of the sender.
    pub controller: usize,
    pub service: &'static str,
    pub method: String,
    /// It is relative to the service's endpoint, and has no query.
    pub path: String,
    /// The service, the method, the path and the decoded query.
    pub line: String,
    /// Null if there is none.
    pub body: Value,
    /// On the clock of [`World::now`].
    pub sent: Duration,
    /// When the answer began, or the connection broke. `None` while the request is in flight.
    pub ended: Option<Duration>,
    /// The service's answer or an injected one, even if the controller never got it.
    pub status: Option<u16>,
    /// The name of the fault that was applied to it.
    pub fault: Option<String>,
}

/// A place in the request log.
#[derive(Clone, Copy)]
pub struct Mark(usize);

impl Request {
    pub fn matches(&self, pattern: &str) -> bool {
        match pattern.strip_suffix('$') {
            Some(pattern) => {
                matches(&format!("{} {} {}$", self.service, self.method, self.path), &format!("{pattern}$"))
            }
            None => matches(&self.line, pattern),
        }
    }

    /// Whether it asks for a change. Logins and writes to the controllers' own Lease do not count.
    pub fn is_write(&self) -> bool {
        self.method != "GET" && self.service != "keystone" && !self.is_for_the_lease()
    }

    pub fn is_watch(&self) -> bool {
        self.line.contains("watch=true")
    }

    pub fn has_succeeded(&self) -> bool {
        self.status.is_some_and(|status| status < 300)
    }

    /// Whether it is a watch or concerns the Lease, and nothing has gone wrong with it.
    pub fn is_routine(&self) -> bool {
        self.fault.is_none() && (self.is_watch() || self.is_for_the_lease())
    }

    fn is_for_the_lease(&self) -> bool {
        self.path.ends_with("/leases/kuryr-controller")
            || (self.path.ends_with("/leases") && self.body["metadata"]["name"] == "kuryr-controller")
    }
}

fn matches(line: &str, pattern: &str) -> bool {
    let mut parts = pattern.split('*');
    let rest = line.strip_prefix(parts.next().unwrap_or_default());
    rest.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.status.map_or("---".into(), |status| status.to_string());
        write!(f, "{:8.3} #{} {status} {:.160}", self.sent.as_secs_f64(), self.controller, self.line)?;
        if let Some(fault) = &self.fault {
            write!(f, " [{fault}]")?;
        }
        if self.is_write() && !self.body.is_null() {
            write!(f, " {:.200}", self.body.to_string())?;
        }
        Ok(())
    }
}

impl World {
    /// The requests that match the pattern, oldest first. The empty pattern matches all.
    pub fn requests(&self, pattern: &str) -> Vec<Request> {
        self.requests_since(Mark(0), pattern)
    }

    /// Marks the present end of the request log.
    pub fn mark(&self) -> Mark {
        Mark(self.gateway.requests().len())
    }

    pub fn requests_since(&self, mark: Mark, pattern: &str) -> Vec<Request> {
        self.gateway.requests()[mark.0..].iter().filter(|request| request.matches(pattern)).cloned().collect()
    }

    /// The lines of the writes since the mark, whether or not they succeeded.
    pub fn writes_since(&self, mark: Mark) -> Vec<String> {
        let requests = self.gateway.requests();
        let writes = requests[mark.0..].iter().filter(|request| request.is_write());
        writes.map(|request| format!("{} {} {}", request.service, request.method, request.path)).collect()
    }

    #[track_caller]
    pub fn assert_no_writes_since(&self, mark: Mark) {
        let writes = self.writes_since(mark);
        assert!(writes.is_empty(), "nothing should have been written, but there was {writes:#?}");
    }

    /// Waits until a request that matches has been sent since the mark, and returns the first.
    #[track_caller]
    pub fn await_request(&self, mark: Mark, pattern: &str) -> Request {
        self.until(pattern, || self.requests_since(mark, pattern).into_iter().next())
    }

    /// The most requests that match the pattern and were in flight at one time.
    pub fn most_at_once(&self, pattern: &str) -> usize {
        let requests = self.requests(pattern);
        let in_flight_at =
            |time| requests.iter().filter(|it| it.sent <= time && it.ended.is_none_or(|ended| time < ended)).count();
        requests.iter().map(|request| in_flight_at(request.sent)).max().unwrap_or(0)
    }
}
