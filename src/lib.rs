//! OpenStack Neutron as the network of a Kubernetes cluster.
//!
//! This library is internal to the four programs in `src/bin/`. `docs/architecture.md` explains its layers.

pub mod cli;
pub mod cni;
pub mod config;
pub mod controller;
pub mod daemon;
pub mod datapath;
pub mod estate;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod kubernetes;
pub mod model;
pub mod openstack;
pub mod plan;
pub mod runtime;

#[cfg(test)]
mod testing;
