//! A virtual interface (VIF), which holds everything that a node needs in order to give a Neutron port to a pod.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::plug::Plug;
use super::{Id, Mac};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vif {
    pub port: Id,
    pub mac: Mac,
    /// Whether the port has been seen to be ready for traffic.
    pub active: bool,
    /// Whether security groups are enforced on the port.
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
    /// The next hop. It is `None` if the destination is on the link.
    pub gateway: Option<IpAddr>,
}

impl VifSubnet {
    /// Returns the port's addresses, each with the subnet's prefix length.
    pub fn prefixed_addresses(&self) -> impl Iterator<Item = IpNet> {
        self.addresses.iter().filter_map(|address| IpNet::new(*address, self.cidr.prefix_len()).ok())
    }
}

impl Vif {
    /// Returns the VIF in the os-vif format that the Python Kuryr's CNI plugin expects.
    pub fn to_os_vif(&self) -> serde_json::Value {
        serde_json::json!(super::os_vif::encode(self))
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpNet> {
        self.network.subnets.iter().flat_map(VifSubnet::prefixed_addresses)
    }
}
