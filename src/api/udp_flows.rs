//! UDP flows, as Open vSwitch and the kernel track them.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// The flows to `service` that are answered from `member`. Where the two are equal, those that were sent nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flows {
    pub service: SocketAddr,
    pub member: SocketAddr,
}

/// The two are equal if it was not translated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Connection {
    pub sent_to: SocketAddr,
    pub answered_by: SocketAddr,
}
