//! One folder for each feature.
//!
//! A feature has up to three parts. `plan` decides, in pure functions. `controller` runs in `kuryr-controller`, and `node`
//! runs in `kuryr-daemon`. The two halves talk only through custom resources. `tests/layers.rs` says who may import whom.

pub mod ingress;
pub mod namespaces;
pub mod node_network;
pub mod pods;
pub mod policy;
pub mod pools;
pub mod services;
