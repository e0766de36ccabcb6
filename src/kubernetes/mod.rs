//! The Kubernetes API: a client whose credentials follow their files, shared caches, the Lease, Events and
//! our manifests.

pub mod accounts;
mod admin;
mod cache;
mod cluster;
mod connection;
mod credentials;
mod election;
mod error;
mod events;
pub mod expiry;
mod feed;
pub mod manifests;
mod proxy;
mod renewal;
mod sources;
#[cfg(test)]
mod tests;
mod token;
mod token_store;
mod transport;

pub use admin::Presence;
pub use cache::{Cache, version_of};
pub use cluster::{Cluster, Object};
pub use connection::Origin;
pub use election::{Election, Group, Interrupted, Living, Worker, current_leader, living};
pub use error::Error;
pub use events::Events;
