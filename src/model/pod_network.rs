//! The network that pods join, as looked up in Neutron. Pools store it, so that pods start while Neutron is down.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::vif::{Route, Vif, VifNetwork, VifSubnet};
use super::{Id, Mac};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodNetwork {
    pub project: Option<Id>,
    pub id: Id,
    pub name: String,
    /// Lowered to `network_device_mtu`, since a node's own kuryr.conf may hold nothing but `api_root`.
    pub mtu: Option<u32>,
    pub subnets: Vec<PodSubnet>,
    pub security_groups: Vec<Id>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodSubnet {
    pub id: Id,
    pub cidr: IpNet,
    pub gateway: Option<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub routes: Vec<Route>,
}

/// What is particular to one bound port.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub mac: Mac,
    pub addresses: Vec<IpAddr>,
    pub bridge: String,
    /// Security groups apply to it.
    #[serde(default)]
    pub filtered: bool,
}

impl PodNetwork {
    pub fn vif(&self, port: &Id, binding: &Binding, active: bool) -> Vif {
        let subnet = |subnet: &PodSubnet| VifSubnet {
            cidr: subnet.cidr,
            gateway: subnet.gateway,
            dns: subnet.dns.clone(),
            addresses: binding.addresses.iter().copied().filter(|address| subnet.cidr.contains(address)).collect(),
            routes: subnet.routes.clone(),
        };
        Vif {
            port: port.clone(),
            mac: binding.mac,
            active,
            filtered: binding.filtered,
            bridge: binding.bridge.clone(),
            network: VifNetwork {
                id: self.id.clone(),
                name: self.name.clone(),
                mtu: self.mtu,
                subnets: self.subnets.iter().map(subnet).collect(),
            },
        }
    }
}
