//! UDP flows, as Open vSwitch and the kernel track them.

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
