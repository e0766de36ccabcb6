//! The node's own port on the pod network: what Neutron must allow it, and what the node must do with it.

pub mod firewall;
pub mod kube_proxy;
pub mod port;
pub mod routes;
#[cfg(test)]
mod tests;
pub mod udp;

use crate::model::kuryr_node::{Uplink, UplinkKind};
use crate::model::plug::{Devices, SwitchPort};

/// The node's end of the veth, and the end that is on the bridge.
pub const LINK: &str = "kuryr0";
pub const BRIDGE_LINK: &str = "kuryr0-br";
/// A bit of the packet mark that neither kube-proxy nor portmap uses. It sends a reply back the way its request came.
pub const REPLY_MARK: u32 = 0x0800_0000;
/// The routing table of those replies.
pub const REPLY_TABLE: u32 = 107;

/// The other end of [`LINK`]. The hybrid plug's firewall knows a port only by Nova's name for its link.
pub fn far_end(uplink: &Uplink) -> String {
    if uplink.kind == UplinkKind::Hybrid { uplink.port.tap_name() } else { BRIDGE_LINK.into() }
}

pub fn switch_port(uplink: &Uplink) -> SwitchPort {
    let name =
        if uplink.kind == UplinkKind::Hybrid { Devices::of(&uplink.port).switch_end } else { BRIDGE_LINK.into() };
    SwitchPort { bridge: uplink.bridge.clone(), name }
}
