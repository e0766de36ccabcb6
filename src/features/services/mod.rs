//! Implements Services: on each node for its pods and processes, and as Octavia load balancers for everybody else.

pub mod controller;
pub mod node;
pub mod plan;
