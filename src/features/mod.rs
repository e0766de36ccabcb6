//! One folder for each feature.
//!
//! A feature has up to three parts. `plan` makes the decisions, in pure functions. `controller` runs in
//! `kuryr-controller`, and `node` runs in `kuryr-daemon`. The controller and the daemon communicate only through custom
//! resources. `tests/layers.rs` enforces which module may import which.

pub mod ingress;
pub mod namespaces;
pub mod node_network;
pub mod pods;
pub mod policy;
pub mod pools;
pub mod services;
