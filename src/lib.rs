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
