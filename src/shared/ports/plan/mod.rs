//! Decisions about ports, as pure functions.

pub mod activation;
pub mod held_addresses;
pub mod nesting;
pub mod ownership;
pub mod pod_network;
