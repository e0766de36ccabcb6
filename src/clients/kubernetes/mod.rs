//! The Kubernetes API: a client whose credentials follow their files, shared caches, the Lease, Events and
//! our manifests.

pub mod accounts;
mod admin;
mod cache;
mod cluster;
mod connection;
mod credentials;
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

pub use self::admin::Presence;
pub use self::cache::{Cache, version_of};
pub use self::cluster::{Cluster, Object};
pub use self::connection::Origin;
pub use self::error::Error;
pub use self::events::Events;
