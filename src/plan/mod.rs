//! Decisions, as pure functions of what was gathered. Nothing here waits or has an effect.

pub mod activation;
pub mod balancers;
pub mod ownership;
pub mod pod;
pub mod pod_network;
pub mod pools;
pub mod sandbox;
pub mod topology;
pub mod udp_flows;
pub mod uplink;
pub mod wiring;
