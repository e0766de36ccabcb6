//! A virtual interface (VIF), which holds everything that a node needs in order to give a Neutron port to a pod.

use std::net::IpAddr;

use internment::ArcIntern;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::plug::Plug;
use super::{Addresses, Id, Mac};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vif {
    pub port: Id,
    pub mac: Mac,
    /// Whether the port has been seen to be ready for traffic.
    pub active: bool,
    /// Whether security groups are enforced on the port.
    pub filtered: bool,
    pub plug: Plug,
    /// The VIFs on one network share this, because the controller keeps a VIF for every pod.
    pub network: ArcIntern<VifNetwork>,
    /// Each lies in one of the network's subnets, and they are in the order of those.
    pub fixed_ips: Addresses,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VifNetwork {
    pub id: Id,
    pub name: String,
    pub mtu: Option<u32>,
    pub subnets: Vec<VifSubnet>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct VifSubnet {
    pub cidr: IpNet,
    pub gateway: Option<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Route {
    pub destination: IpNet,
    /// The next hop. It is `None` if the destination is on the link.
    pub gateway: Option<IpAddr>,
}

impl Vif {
    /// Returns the VIF in the os-vif format that the Python Kuryr's CNI plugin expects.
    pub fn to_os_vif(&self) -> serde_json::Value {
        serde_json::json!(super::os_vif::encode(self))
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpNet> {
        self.network.subnets.iter().flat_map(|subnet| self.addresses_in(subnet))
    }

    /// Returns the port's addresses in `subnet`, each with its prefix length.
    pub fn addresses_in(&self, subnet: &VifSubnet) -> impl Iterator<Item = IpNet> {
        let inside = self.fixed_ips.iter().filter(|address| subnet.cidr.contains(*address));
        inside.filter_map(|address| IpNet::new(*address, subnet.cidr.prefix_len()).ok())
    }
}
