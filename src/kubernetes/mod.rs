//! The Kubernetes API: a client whose credentials follow their files, shared caches, Events and our manifests.

mod cache;
mod cluster;
mod connection;
mod error;
mod events;
pub mod manifests;

pub use cache::{Cache, version_of};
pub use cluster::{Cluster, Object};
pub use error::Error;
pub use events::Events;
