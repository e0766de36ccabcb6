//! Ingresses and Routes as L7 policies on the load balancer of their class.
//!
//! `hosts` and `claims` settle who gets which requests, and `wanted` makes policies of that. `present` is what Octavia
//! and Barbican have, `steps` leads from the one to the other, and `turns` says whose step is next.

pub mod certificates;
mod claims;
pub mod existing;
pub mod explain;
pub mod hosts;
pub mod keys;
mod matching;
pub mod present;
pub mod requests;
pub mod scheduler;
pub mod status;
pub mod steps;
#[cfg(test)]
mod tests;
pub mod upgrade;
pub mod wanted;

use std::collections::BTreeMap;

use crate::api::notices::Notices;

/// The reasons of Events.
pub const NO_LAYER_7: &str = "NoLayer7";
pub const TAKEN: &str = "HostAndPathTaken";
pub const NO_BACKEND: &str = "BackendNotFound";
pub const BACKEND_CLOSED: &str = "BackendClosed";
pub const NO_CERTIFICATE: &str = "CertificateNotUsed";
pub const ROUTES_NOT_LISTED: &str = "RoutesNotListed";
pub const UNUSABLE: &str = "LoadBalancerNotUsable";

pub const UNTENDED: &str =
    "Ingresses are not served or kept up to date, since [kubernetes] enabled_handlers lacks ingress. Add it.";

/// By the UID of the Ingress or Route.
pub type NoticesByObject = BTreeMap<String, Notices>;

/// One of a balancer's two listeners.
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

    /// As Octavia names it.
    pub fn protocol(self) -> &'static str {
        if self == Self::Http { "HTTP" } else { "TERMINATED_HTTPS" }
    }
}
