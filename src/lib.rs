//! OpenStack Neutron as the network of a Kubernetes cluster.
//!
//! This library is internal to the four programs in `src/bin/`. `docs/architecture.md` explains its layers.

pub mod config;
