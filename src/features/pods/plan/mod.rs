//! Decisions about a pod's ports, as pure functions.

pub mod explain;
pub mod further_networks;
pub mod options;
pub mod port_spec;
pub mod sandbox;
pub mod steps;
