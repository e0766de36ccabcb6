//! The Kubernetes API: a client whose credentials follow their files, shared caches, the Lease, Events and
//! our manifests.

mod cache;
mod cluster;
mod connection;
mod election;
mod error;
mod events;
mod feed;
pub mod manifests;

pub use cache::{Cache, version_of};
pub use cluster::{Cluster, Object};
pub use election::{Election, Interrupted, current_leader};
pub use error::Error;
pub use events::Events;
