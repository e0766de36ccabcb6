//! What a node does for Services.

pub mod udp_flows;
