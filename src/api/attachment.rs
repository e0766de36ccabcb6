//! The node's record: which port is plugged into which sandbox, and where each pooled port stands.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::plug::Plug;
use super::vif::Route;
use super::{Id, Mac, ObjectKey};

#[derive(Debug, PartialEq)]
pub struct Sandbox {
    pub key: AttachmentKey,
    pub netns: PathBuf,
}

/// How CNI names an attachment.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttachmentKey {
    pub container_id: String,
    pub interface: String,
}

impl fmt::Display for AttachmentKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of sandbox {:.12}", self.interface, self.container_id)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    #[serde(flatten)]
    pub key: AttachmentKey,
    /// The name of a further interface. One ADD makes all of a pod's, so they share the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub further: Option<String>,
    /// The `name` of the CNI configuration. GC speaks for one network at a time.
    pub cni_network: String,
    pub pod: ObjectKey,
    pub netns: PathBuf,
    pub wiring: Wiring,
    /// The record is written before anything is plugged. This is set once ADD has succeeded.
    pub complete: bool,
}

impl Attachment {
    /// Those lead to the node's own port, which is beside the first interface.
    pub fn takes_service_routes(&self) -> bool {
        self.further.is_none() && self.wiring.plug.has_veth()
    }

    /// For the log.
    pub fn place(&self) -> AttachmentKey {
        AttachmentKey { interface: self.interface().into(), ..self.key.clone() }
    }

    /// In the sandbox.
    pub fn interface(&self) -> &str {
        self.further.as_deref().unwrap_or(&self.key.interface)
    }
}

/// Everything that is set up for one port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wiring {
    pub port: Id,
    pub mac: Mac,
    #[serde(flatten)]
    pub plug: Plug,
    pub mtu: u32,
    pub addresses: Vec<Address>,
    pub routes: Vec<Route>,
    pub nameservers: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

/// The generation of a pooled port that the node has reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub port: Id,
    pub generation: u64,
    pub state: SlotState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SlotState {
    Parked,
    /// By the pod with that UID, for all its sandboxes.
    Held(String),
    /// Retired, or found not to work. It is unplugged.
    Spent,
}

/// Where the pod's end of a port is: that of its veth, or its socket. A subport has nothing to park, and always is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodEnd {
    /// Or half made.
    Absent,
    Parked,
    InSandbox,
}
