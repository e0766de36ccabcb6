//! A virtual interface: all that a node needs in order to give a Neutron port to a pod.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::plug::Plug;
use super::{Id, Mac};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vif {
    pub port: Id,
    pub mac: Mac,
    /// The port has been seen to carry traffic.
    pub active: bool,
    /// Security groups apply to it.
    pub filtered: bool,
    pub plug: Plug,
    pub network: VifNetwork,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VifNetwork {
    pub id: Id,
    pub name: String,
    pub mtu: Option<u32>,
    pub subnets: Vec<VifSubnet>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VifSubnet {
    pub cidr: IpNet,
    pub gateway: Option<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub addresses: Vec<IpAddr>,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub destination: IpNet,
    /// `None`: the destination is on the link.
    pub gateway: Option<IpAddr>,
}

impl VifSubnet {
    /// The port's addresses, each with the subnet's prefix length.
    pub fn prefixed_addresses(&self) -> impl Iterator<Item = IpNet> {
        self.addresses.iter().filter_map(|address| IpNet::new(*address, self.cidr.prefix_len()).ok())
    }
}

impl Vif {
    /// As the Python Kuryr's plugin expects it.
    pub fn to_os_vif(&self) -> serde_json::Value {
        serde_json::json!(super::os_vif::encode(self))
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpNet> {
        self.network.subnets.iter().flat_map(VifSubnet::prefixed_addresses)
    }
}
