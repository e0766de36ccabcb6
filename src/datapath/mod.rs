//! Manages the node's network devices through namespaces, netlink, nftables, BPF and Open vSwitch. Attaching a pod
//! never starts a child process.

pub mod bpf;
pub mod conntrack;
pub mod hybrid;
mod iptables;
pub mod ipvlan;
pub mod links;
pub mod macvlan;
pub mod nested;
pub mod netfilter;
pub mod netns;
pub mod nft;
pub mod offload;
pub mod ovsdb;
pub mod routes;
pub mod sandbox;
pub mod udp_sockets;
pub mod veth;
pub mod vhostuser;
pub mod vlan;

pub use self::links::{exists, is_up, link_with, own_addresses};

/// A failure in the kernel or in Open vSwitch. The message says what we were trying to do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// Turns any error into an [`Error`] that reads "Cannot {action}: {error}".
pub trait Doing<T> {
    fn doing(self, action: impl std::fmt::Display) -> Result<T, Error>;
}

impl<T, E: std::fmt::Display> Doing<T> for Result<T, E> {
    fn doing(self, action: impl std::fmt::Display) -> Result<T, Error> {
        self.map_err(|error| Error(format!("Cannot {action}: {error}")))
    }
}
