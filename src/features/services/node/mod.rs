//! The part of Services that runs in the daemon on each node.

pub mod udp_flows;
