//! The client for the Kubernetes API, with watch caches, Events and Kuryr's own manifests.
//!
//! [`Cluster`] is the client. `connection` rebuilds it whenever one of its `credential_files` changes, and `transport`
//! and `proxy` carry its requests. `token`, `token_store` and `renewal` renew a configured ServiceAccount token, and
//! `joining` fetches one with kubelet's credentials. A [`Cache`] holds all objects of one kind, and a `watch_stream`
//! keeps it current.

pub mod accounts;
mod admin;
mod cache;
mod cluster;
mod connection;
mod credential_files;
mod credentials;
mod error;
mod events;
pub mod expiry;
mod joining;
pub mod manifests;
mod proxy;
mod renewal;
#[cfg(test)]
mod tests;
mod token;
mod token_store;
mod transport;
mod watch_stream;
mod watched;

pub use self::admin::Presence;
pub use self::cache::{Cache, version_of};
pub use self::cluster::Cluster;
pub use self::connection::ConnectionInfo;
pub use self::error::Error;
pub use self::events::Events;
pub use crate::api::Object;
