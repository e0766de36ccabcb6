//! Plans the load balancer of an IngressClass, in pure functions. Ingresses and Routes become L7 policies on it.
//!
//! [`hosts`] and `claims` decide which object gets which requests, and [`certificates`] and [`keys`] decide which
//! certificates are served. [`desired`] turns that into pools and policies, with L7 rules from `matching`, and
//! [`listeners`] adds the source ranges and timeouts. [`observed`] is what Octavia and Barbican have now. [`steps`]
//! lists the calls that lead from the observed to the desired state, [`scheduler`] picks the next one, and [`requests`]
//! builds its request.
//!
//! [`status`] computes the statuses of Ingresses and Routes, and [`existing`] checks a load balancer that the operator
//! has named. [`explain`] and [`upgrade`] serve `kuryrctl`.

pub mod certificates;
mod claims;
pub mod desired;
pub mod existing;
pub mod explain;
pub mod hosts;
pub mod keys;
pub mod listeners;
mod matching;
pub mod observed;
pub mod requests;
pub mod scheduler;
pub mod status;
pub mod steps;
#[cfg(test)]
mod tests;
pub mod upgrade;

use std::collections::BTreeMap;

use crate::api::notices::Notices;

// The reasons of the Events that this feature emits.
pub const NO_LAYER_7: &str = "NoLayer7";
pub const TAKEN: &str = "HostAndPathTaken";
pub const NO_BACKEND: &str = "BackendNotFound";
pub const BACKEND_CLOSED: &str = "BackendClosed";
pub const NO_CERTIFICATE: &str = "CertificateNotUsed";
pub const ROUTES_NOT_LISTED: &str = "RoutesNotListed";
pub const UNUSABLE: &str = "LoadBalancerNotUsable";

pub const HANDLER_DISABLED: &str =
    "Ingresses are not served or kept up to date, since [kubernetes] enabled_handlers lacks ingress. Add it.";

/// The notices for each Ingress or Route, by its UID.
pub type NoticesByObject = BTreeMap<String, Notices>;

/// Identifies one of the load balancer's two listeners.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scheme {
    Http,
    Https,
}

impl Scheme {
    pub const BOTH: [Self; 2] = [Self::Http, Self::Https];

    pub fn port(self) -> u16 {
        if self == Self::Http { 80 } else { 443 }
    }

    /// Returns Octavia's name for the listener's protocol.
    pub fn protocol(self) -> &'static str {
        if self == Self::Http { "HTTP" } else { "TERMINATED_HTTPS" }
    }
}
