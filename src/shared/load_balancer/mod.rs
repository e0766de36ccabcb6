//! What the Octavia load balancers of Services and of IngressClasses have in common.

pub mod controller;
pub mod plan;
