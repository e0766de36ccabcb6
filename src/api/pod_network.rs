//! Where pods go, as looked up in Neutron. Pools store it, so that pods start while Neutron is down.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::neutron::{Family, SubnetPool};
use super::plug::Plug;
use super::pod_options::{Choices, Chosen};
use super::vif::{Route, Vif, VifNetwork, VifSubnet};
use super::{Id, Mac};

/// What `kuryr.conf` names.
#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    pub project: Option<Id>,
    /// In order.
    pub security_groups: Vec<Id>,
    /// That of `pod_subnet`. Where namespaces have their own, only the nodes are on it, and there may be none.
    pub shared: Option<PodNetwork>,
    pub namespaces: Option<NamespaceSite>,
}

/// What a namespace's own network is made from.
#[derive(Clone, Debug, PartialEq)]
pub struct NamespaceSite {
    pub router: Id,
    /// One for each family.
    pub pools: Vec<SubnetPool>,
}

impl Site {
    /// The class of a pod that nothing singles out.
    pub fn default_class(&self) -> Option<&PodNetwork> {
        self.shared.as_ref().filter(|_| self.namespaces.is_none())
    }

    pub fn shared_subnets(&self) -> &[PodSubnet] {
        self.shared.as_ref().map_or(&[], |network| &network.subnets)
    }

    pub fn namespace_ranges(&self) -> Vec<IpNet> {
        self.namespaces.iter().flat_map(|it| &it.pools).flat_map(|pool| pool.prefixes.iter().copied()).collect()
    }

    /// Every pod's addresses are in these.
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        self.shared_subnets().iter().map(|subnet| subnet.cidr).chain(self.namespace_ranges()).collect()
    }

    pub fn families(&self) -> Vec<Family> {
        let ranges = self.pod_ranges();
        Family::BOTH.into_iter().filter(|family| ranges.iter().any(|it| Family::of(it.addr()) == *family)).collect()
    }
}

impl From<PodNetwork> for Site {
    fn from(network: PodNetwork) -> Self {
        let project = network.project.clone();
        let security_groups = network.security_groups.clone();
        Self { project, security_groups, shared: Some(network), namespaces: None }
    }
}

/// With its project and groups, this is a pod's class: pods of one class can have each other's ports.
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
    #[serde(default, skip_serializing_if = "Chosen::is_nothing")]
    pub chosen: Chosen,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodSubnet {
    pub id: Id,
    pub cidr: IpNet,
    pub gateway: Option<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub routes: Vec<Route>,
}

/// What is particular to one port that can be plugged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub mac: Mac,
    pub addresses: Vec<IpAddr>,
    #[serde(flatten)]
    pub plug: Plug,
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
            plug: binding.plug.clone(),
            network: VifNetwork {
                id: self.id.clone(),
                name: self.name.clone(),
                mtu: self.mtu,
                subnets: self.subnets.iter().map(subnet).collect(),
            },
        }
    }

    /// What the KuryrPort of a pod records about the subnets and security groups that the pod has chosen.
    pub fn choices(&self) -> Choices {
        let subnets = if self.chosen.subnets { self.subnets.clone() } else { Vec::new() };
        Choices { class: self.chosen.clone(), subnets, ..Choices::default() }
    }
}
