//! The state that the daemon stores on its node: which port is plugged into which sandbox, and the state of each pooled
//! port.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::kuryr_port::HookBypass;
use super::kuryr_port_pool::Claim;
use super::plug::Plug;
use super::vif::Route;
use super::{Id, Mac, ObjectKey};

#[derive(Debug, PartialEq)]
pub struct Sandbox {
    pub key: AttachmentKey,
    pub netns: PathBuf,
}

/// The container id and interface name by which CNI identifies an attachment.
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

/// One port that is plugged into a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    #[serde(flatten)]
    pub key: AttachmentKey,
    /// The interface's name if it is on a further network. One ADD creates all interfaces of a pod, so they have the
    /// same key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub further: Option<String>,
    /// The `name` of the CNI configuration. It is needed because a CNI GC call covers only one network.
    pub cni_network: String,
    pub pod: ObjectKey,
    pub netns: PathBuf,
    pub wiring: Wiring,
    /// Whether ADD has succeeded. The attachment is stored before anything is plugged, so this starts as false.
    pub complete: bool,
    /// Whether the daemon has chosen the port. Such a pod has no options, and may run before it has a KuryrPort.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub chosen_by_node: bool,
    /// What the pod asked of the socket hooks when it was plugged. It holds until the pod has a KuryrPort.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hook_bypass: Option<HookBypass>,
}

impl Attachment {
    /// Whether the interface needs the routes to Services. They lead to the node's own port, so only a primary
    /// interface that is a veth gets them.
    pub fn takes_service_routes(&self) -> bool {
        self.further.is_none() && self.wiring.plug.has_veth()
    }

    /// Returns the key with the name of this particular interface, for use in log messages.
    pub fn interface_key(&self) -> AttachmentKey {
        AttachmentKey { interface: self.interface().into(), ..self.key.clone() }
    }

    /// Returns the name of the interface inside the sandbox.
    pub fn interface(&self) -> &str {
        self.further.as_deref().unwrap_or(&self.key.interface)
    }
}

/// The network configuration that the node applies for one port.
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

/// The state of one pooled port on its node, and the generation of the port to which that state refers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub port: Id,
    pub generation: u64,
    pub state: SlotState,
    /// The pod that holds the port. Release 11.0.0 stored only its UID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<ObjectKey>,
}

impl Slot {
    pub fn new(port: &Id, generation: u64, state: SlotState) -> Self {
        Self { port: port.clone(), generation, state, pod: None }
    }

    pub fn held(Claim { port, generation }: &Claim, pod_uid: &str, pod: ObjectKey) -> Self {
        Self { pod: Some(pod), ..Self::new(port, *generation, SlotState::Held(pod_uid.into())) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SlotState {
    /// The port is plugged and waits for a pod.
    Parked,
    /// The pod with this UID has the port, and keeps it if its sandbox is recreated.
    Held(String),
    /// The port is unplugged, because it was retired or did not work.
    Spent,
}

/// Where the pod's end of a port is, which is one end of a veth or a vhost-user socket. An idle subport has no device
/// on the node, so it always counts as parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodEnd {
    /// It does not exist, or is only partly set up.
    Absent,
    /// It is on the node and waits for a pod.
    Parked,
    InSandbox,
}
