//! The node's own port on the pod network: what Neutron must allow it, and what the node must do with it.

pub mod firewall;
pub mod kube_proxy;
pub mod port;
pub mod routes;
#[cfg(test)]
mod tests;
pub mod udp;

use crate::api::kuryr_node::{NodeInterface, NodeInterfaceKind};
use crate::api::plug::{Devices, SwitchPort};

/// The node's end of the veth, and the end that is on the bridge.
pub const LINK: &str = "kuryr0";
pub const BRIDGE_LINK: &str = "kuryr0-br";
/// A bit of the packet mark that neither kube-proxy nor portmap uses. It sends a reply back the way its request came.
pub const REPLY_MARK: u32 = 0x0800_0000;
/// The routing table of those replies.
pub const REPLY_TABLE: u32 = 107;

/// The other end of [`LINK`]. The hybrid plug's firewall knows a port only by Nova's name for its link.
pub fn far_end(node_interface: &NodeInterface) -> String {
    if node_interface.kind == NodeInterfaceKind::Hybrid { node_interface.port.tap_name() } else { BRIDGE_LINK.into() }
}

pub fn switch_port(node_interface: &NodeInterface) -> SwitchPort {
    let name = if node_interface.kind == NodeInterfaceKind::Hybrid {
        Devices::of(&node_interface.port).switch_end
    } else {
        BRIDGE_LINK.into()
    };
    SwitchPort { bridge: node_interface.bridge.clone(), name }
}
