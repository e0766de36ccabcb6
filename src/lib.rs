//! OpenStack Neutron as the network of a Kubernetes cluster.
//!
//! This library is internal to the four programs in `src/bin/`. `docs/architecture.md` explains its layers.

pub mod api;
pub mod cli;
mod clients;
pub mod cni;
pub mod config;
pub mod controller;
pub mod daemon;
mod datapath;
mod features;
mod framework;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod gc;
pub mod runtime;
mod shared;

#[cfg(test)]
mod testing;

// The simulated nodes of `tests/controller/` choose ports with the daemon's own functions.
pub use self::features::policy::plan::membership::Scope;
pub use self::features::pools::plan::offer::{is_offered, node_can_decide};
