//! Gives each node its own port on the pod network, which probes, NodePorts and `hostPort` need.

pub mod controller;
pub mod node;
pub mod plan;
