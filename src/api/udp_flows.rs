//! UDP flows, as Open vSwitch and the kernel track them.

use std::collections::HashSet;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// The flows to `service` that `member` answers. If the two addresses are equal, it means the flows that were not sent
/// to any member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flows {
    pub service: SocketAddr,
    pub member: SocketAddr,
}

/// One tracked connection. The two addresses are equal if the destination was not translated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Connection {
    pub sent_to: SocketAddr,
    pub answered_by: SocketAddr,
}

/// The peers whose connected sockets must choose a backend again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StalePeers {
    /// The frontends that are new. A socket that was connected to one before has no backend yet.
    pub frontends: HashSet<SocketAddr>,
    /// The backends that have left a frontend.
    pub backends: HashSet<SocketAddr>,
    /// Whether any backend may have left, because the daemon was not running.
    pub any_backend: bool,
}

impl StalePeers {
    pub fn may_include(&self, peer: SocketAddr) -> bool {
        self.any_backend || self.backends.contains(&peer) || self.frontends.contains(&peer)
    }
}
