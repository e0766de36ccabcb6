//! Implements Services as Octavia load balancers.

pub mod controller;
pub mod node;
pub mod plan;
