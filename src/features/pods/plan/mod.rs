//! The decisions about a pod's ports, as pure functions.
//!
//! [`steps`] chooses what the controller does next for a pod. [`options`] and [`further_networks`] interpret the pod's
//! annotations, and [`port_spec`] turns the result into requests to Neutron. The daemon uses [`sandbox`] during a CNI
//! ADD, and `kuryrctl` uses [`explain`].

pub mod explain;
pub mod further_networks;
pub mod options;
pub mod port_spec;
pub mod sandbox;
pub mod steps;
