//! The entries of a node's Service table, which the socket hooks read. A frontend is an address and port that clients
//! call, and its backends are where the calls go.

use std::fmt;
use std::net::SocketAddr;

use super::service::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrontendKey {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub scope: Scope,
}

/// The calls to which a frontend applies. The numbers are those of `hooks.c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    All = 0,
    Pods = 1,
    /// The calls from the node's own network namespace.
    Host = 2,
    /// The calls of pods to this port on any node's address. The frontend's own address only gives the IP family.
    NodePort = 3,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frontend {
    /// Without a backend, a call is refused.
    pub backends: Vec<SocketAddr>,
    pub affinity_seconds: Option<u32>,
    /// Whether a pod's [`HookBypass`](super::kuryr_port::HookBypass) applies.
    pub is_cluster_ip: bool,
    /// Whether a load balancer or kube-proxy also serves the address. They take over if the daemon stays down.
    pub has_fallback: bool,
}

impl fmt::Display for FrontendKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, protocol, scope } = self;
        match scope {
            Scope::All => write!(f, "{address}/{protocol}"),
            Scope::Pods => write!(f, "{address}/{protocol} for pods"),
            Scope::Host => write!(f, "{address}/{protocol} for the node"),
            Scope::NodePort if address.is_ipv4() => write!(f, "NodePort {}/{protocol}", address.port()),
            Scope::NodePort => write!(f, "IPv6 NodePort {}/{protocol}", address.port()),
        }
    }
}

/// One frontend that is added, changed or removed. A backend that stays keeps its position if it can.
#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub key: FrontendKey,
    pub old: Option<Frontend>,
    pub new: Option<Frontend>,
}
