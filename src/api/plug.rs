//! The ways to attach a pod: the [`Driver`] that an operator chooses, and the [`Plug`] that results for one port.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Id, Mac, SharedStr};

/// With `multi_pool`, this label on a Node names its driver.
pub const DRIVER_LABEL: &str = "pod_vif";
/// The macvlan through which a nested node reaches its macvlan pods.
pub const MACVLAN_LINK: &str = "kuryr-macvlan";
/// It takes the place of [`MACVLAN_LINK`] if the pods have ipvlans.
pub const IPVLAN_LINK: &str = "kuryr-ipvlan";
pub const VLAN_IDS: RangeInclusive<u16> = 1..=4094;

/// The values of the option `pod_vif_driver`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Driver {
    #[default]
    NeutronVif,
    NestedVlan,
    NestedMacvlan,
}

/// Why a name is not a supported [`Driver`], and what to use instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}. {remedy}")]
pub struct UnsupportedDriver {
    pub cause: &'static str,
    pub remedy: &'static str,
}

impl Driver {
    pub const ALL: [Self; 3] = [Self::NeutronVif, Self::NestedVlan, Self::NestedMacvlan];

    pub const fn name(self) -> &'static str {
        match self {
            Self::NeutronVif => "neutron-vif",
            Self::NestedVlan => "nested-vlan",
            Self::NestedMacvlan => "nested-macvlan",
        }
    }

    pub fn is_nested(self) -> bool {
        self != Self::NeutronVif
    }
}

impl FromStr for Driver {
    type Err = UnsupportedDriver;

    fn from_str(text: &str) -> Result<Self, UnsupportedDriver> {
        let name = text.trim().to_ascii_lowercase();
        let (cause, remedy) = match name.as_str() {
            "nested-dpdk" => (
                "nested-dpdk is not supported, and did not work in the Python Kuryr's last release either",
                "Use nested-vlan, or neutron-vif on a node with OVS-DPDK",
            ),
            "sriov" => (
                "sriov is not supported, and was removed from the Python Kuryr after Yoga",
                "Use neutron-vif, and Multus with the SR-IOV plugin for virtual functions",
            ),
            _ => ("the value is not one of the choices", "Use neutron-vif or nested-vlan or nested-macvlan"),
        };
        Self::ALL.into_iter().find(|driver| driver.name() == name).ok_or(UnsupportedDriver { cause, remedy })
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The Neutron port of a nested node's VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parent {
    pub port: Id,
    pub mac: Mac,
    pub network: Id,
}

/// How one port is connected to its pod. Each variant is stored under its own key, so that none can be mistaken for
/// another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Plug {
    /// A veth on this bridge of Open vSwitch.
    #[serde(rename = "bridge")]
    Veth(SharedStr),
    /// A veth on a Linux bridge, where iptables filters it, and a second veth from there to this bridge.
    Hybrid(SharedStr),
    VhostUser {
        bridge: SharedStr,
        mode: SocketMode,
    },
    /// A subport of the parent's trunk, with this VLAN id.
    Vlan(u16),
    /// A macvlan interface, whose addresses are allowed address pairs of the parent port. If it has the parent's MAC
    /// address, it is an ipvlan instead.
    Macvlan {},
}

/// The pod's role on a vhost-user socket. The server creates the socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SocketMode {
    Client,
    Server,
}

/// The bridge and the name of a port in Open vSwitch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SwitchPort {
    pub bridge: String,
    pub name: String,
}

/// The names of a port's devices, which are the same as Nova uses. Neutron's agent relies on the names of the hybrid
/// plug.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Devices {
    pub tap: String,
    pub linux_bridge: String,
    pub linux_bridge_end: String,
    pub switch_end: String,
    pub socket: String,
}

impl Devices {
    pub fn of(port: &Id) -> Self {
        Self::from_device_name(&port.tap_name())
    }

    /// Derives all the names from the name of any one of the devices.
    pub fn from_device_name(device: &str) -> Self {
        let named = |prefix: &str| prefix.chars().chain(device.chars().skip(3)).collect();
        let [tap, linux_bridge, linux_bridge_end, switch_end, socket] = ["tap", "qbr", "qvb", "qvo", "vhu"].map(named);
        Self { tap, linux_bridge, linux_bridge_end, switch_end, socket }
    }

    /// Returns the links between the pod and this port of Open vSwitch.
    pub fn links_behind(&self, switch_port: &str) -> Vec<&str> {
        match switch_port {
            name if name == self.socket => Vec::new(),
            name if name == self.switch_end => {
                vec![&self.tap, &self.linux_bridge, &self.linux_bridge_end, &self.switch_end]
            }
            _ => vec![&self.tap],
        }
    }

    /// Returns the devices that can be a port of Open vSwitch.
    pub fn on_switch(&self) -> [&str; 3] {
        [&self.tap, &self.switch_end, &self.socket]
    }
}

impl Plug {
    pub fn driver(&self) -> Driver {
        match self {
            Self::Veth(_) | Self::Hybrid(_) | Self::VhostUser { .. } => Driver::NeutronVif,
            Self::Vlan(_) => Driver::NestedVlan,
            Self::Macvlan {} => Driver::NestedMacvlan,
        }
    }

    pub fn is_nested(&self) -> bool {
        self.driver().is_nested()
    }

    pub fn has_veth(&self) -> bool {
        matches!(self, Self::Veth(_) | Self::Hybrid(_))
    }

    /// Returns the port's place in Open vSwitch, or `None` for a nested port.
    pub fn switch_port(&self, port: &Id) -> Option<SwitchPort> {
        let devices = Devices::of(port);
        let (bridge, name) = match self {
            Self::Veth(bridge) => (bridge, devices.tap),
            Self::Hybrid(bridge) => (bridge, devices.switch_end),
            Self::VhostUser { bridge, .. } => (bridge, devices.socket),
            Self::Vlan(_) | Self::Macvlan {} => return None,
        };
        Some(SwitchPort { bridge: bridge.to_string(), name })
    }

    /// Returns a phrase that completes "the pod is" in a message.
    pub fn describe(&self, port: &Id) -> String {
        match (self.switch_port(port), self) {
            (Some(SwitchPort { bridge, name }), _) => format!("on {bridge} as {name}"),
            (None, Self::Vlan(id)) => format!("on VLAN {id} of the node's trunk"),
            (None, _) => "on a macvlan or ipvlan of the node's interface".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::id;

    #[test]
    fn a_driver_is_read_by_its_name_and_the_dropped_ones_say_what_to_use() {
        for driver in Driver::ALL {
            assert_eq!(driver.name().to_uppercase().parse(), Ok(driver));
            assert_eq!(json!(driver), driver.name());
        }
        assert!("sriov".parse::<Driver>().unwrap_err().remedy.contains("Multus"));
        assert!("nested-dpdk".parse::<Driver>().unwrap_err().remedy.contains("OVS-DPDK"));
    }

    #[test]
    fn devices_have_novas_names_and_each_leads_to_the_others() {
        let devices = Devices::of(&id("0123456789abcdef"));
        assert_eq!(devices.on_switch(), ["tap0123456789a", "qvo0123456789a", "vhu0123456789a"]);
        assert_eq!((&*devices.linux_bridge, &*devices.linux_bridge_end), ("qbr0123456789a", "qvb0123456789a"));
        assert_eq!(Devices::from_device_name(&devices.socket), devices);
    }
}
