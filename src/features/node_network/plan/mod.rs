//! Plans each node's own port on the pod network.
//!
//! The controller uses `port` for the Neutron port and its security group, `pairs` for the port's allowed address
//! pairs, and `kube_proxy` to decide how pods reach Services. The daemon uses `routes`, and `firewall` for the
//! nftables table.

pub mod firewall;
pub mod kube_proxy;
pub mod pairs;
pub mod port;
pub mod routes;
#[cfg(test)]
mod tests;

use crate::api::kuryr_node::{NodeInterface, NodeInterfaceKind};
use crate::api::plug::{Devices, SwitchPort};

/// The node's end of the veth.
pub const LINK: &str = "kuryr0";
/// The end of the veth that is on the Open vSwitch bridge.
pub const BRIDGE_LINK: &str = "kuryr0-br";
/// A bit of the packet mark that neither kube-proxy nor portmap uses. A packet that has it leaves through [`LINK`],
/// which is how a reply goes back the way that its request came.
pub const REPLY_MARK: u32 = 0x0800_0000;
/// A bit of the connection mark. The table of Services sets it on the connections that the node may forward.
pub const FORWARDED_MARK: u32 = 0x0400_0000;
/// The routing table for replies that have [`REPLY_MARK`].
pub const REPLY_TABLE: u32 = 107;

/// Returns the name of the veth peer of [`LINK`]. With the hybrid plug, Neutron's firewall finds a port only by the tap
/// name that Nova would give its link.
pub fn veth_peer(node_interface: &NodeInterface) -> String {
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
