//! The network that pods join, as it was looked up in Neutron. Each pool stores a copy, so that pods can start while
//! Neutron is down.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::neutron::{Family, SubnetPool};
use super::plug::Plug;
use super::pod_options::{Chosen, PodOptionsStatus};
use super::vif::{Route, Vif, VifNetwork, VifSubnet};
use super::{Addresses, Id, Mac, SharedList, SharedStr};

/// The project, security groups, network and subnet pools that `kuryr.conf` names for pods, as they were found in
/// OpenStack.
#[derive(Clone, Debug, PartialEq)]
pub struct NeutronDefaults {
    pub project: Option<Id>,
    /// The ids are sorted.
    pub security_groups: Vec<Id>,
    /// The network of `pod_subnet`. If namespaces have their own networks, only the nodes use it, and it is optional.
    pub shared: Option<PodNetwork>,
    pub namespaces: Option<NamespaceDefaults>,
}

/// The router and subnet pools from which each namespace's own network is made.
#[derive(Clone, Debug, PartialEq)]
pub struct NamespaceDefaults {
    pub router: Id,
    /// There is one subnet pool for each IP family.
    pub pools: Vec<SubnetPool>,
}

impl NeutronDefaults {
    /// Returns the network of pods that have no options. There is none if each namespace has its own network.
    pub fn default_network(&self) -> Option<&PodNetwork> {
        self.shared.as_ref().filter(|_| self.namespaces.is_none())
    }

    pub fn shared_subnets(&self) -> &[PodSubnet] {
        self.shared.as_ref().map_or(&[], |network| &network.subnets)
    }

    pub fn namespace_ranges(&self) -> Vec<IpNet> {
        self.namespaces.iter().flat_map(|it| &it.pools).flat_map(|pool| pool.prefixes.iter().copied()).collect()
    }

    /// Returns the ranges of the shared subnets and of the namespaces' subnet pools.
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        self.shared_subnets().iter().map(|subnet| subnet.cidr).chain(self.namespace_ranges()).collect()
    }

    pub fn families(&self) -> Vec<Family> {
        let ranges = self.pod_ranges();
        Family::BOTH.into_iter().filter(|family| ranges.iter().any(|it| Family::of(it.addr()) == *family)).collect()
    }
}

impl From<PodNetwork> for NeutronDefaults {
    fn from(network: PodNetwork) -> Self {
        let project = network.project.clone();
        let security_groups = network.security_groups.to_vec();
        Self { project, security_groups, shared: Some(network), namespaces: None }
    }
}

/// The project, network, subnets and security groups of a pod's port. Together they are called the pod's class. Pods of
/// the same class can use each other's ports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodNetwork {
    pub project: Option<Id>,
    pub id: Id,
    pub name: SharedStr,
    /// The network's MTU, lowered to `network_device_mtu`. The controller applies that limit because a node's own
    /// kuryr.conf may contain nothing but `api_root`.
    pub mtu: Option<u32>,
    pub subnets: SharedList<PodSubnet>,
    pub security_groups: SharedList<Id>,
    #[serde(default, skip_serializing_if = "Chosen::is_nothing")]
    pub chosen: Chosen,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodSubnet {
    pub id: Id,
    pub cidr: IpNet,
    pub gateway: Option<IpAddr>,
    pub dns: Vec<IpAddr>,
    pub routes: Vec<Route>,
}

/// What a node needs to know about one port, apart from its network, in order to plug it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub mac: Mac,
    pub addresses: Addresses,
    #[serde(flatten)]
    pub plug: Plug,
    /// Whether security groups are enforced on the port.
    #[serde(default)]
    pub filtered: bool,
}

impl PodNetwork {
    pub fn vif(&self, port: &Id, binding: &Binding, active: bool) -> Vif {
        let subnet = |subnet: &PodSubnet| VifSubnet {
            cidr: subnet.cidr,
            gateway: subnet.gateway,
            dns: subnet.dns.clone(),
            routes: subnet.routes.clone(),
        };
        let inside = |cidr: IpNet| binding.addresses.iter().copied().filter(move |address| cidr.contains(address));
        Vif {
            port: port.clone(),
            mac: binding.mac,
            active,
            filtered: binding.filtered,
            plug: binding.plug.clone(),
            network: VifNetwork {
                id: self.id.clone(),
                name: self.name.to_string(),
                mtu: self.mtu,
                subnets: self.subnets.iter().map(subnet).collect(),
            }
            .into(),
            fixed_ips: self.subnets.iter().flat_map(|subnet| inside(subnet.cidr)).collect(),
        }
    }

    /// Returns what a KuryrPort stores about the subnets and security groups that its pod has chosen.
    pub fn pod_options(&self) -> PodOptionsStatus {
        let subnets = if self.chosen.subnets { self.subnets.to_vec() } else { Vec::new() };
        PodOptionsStatus { class: self.chosen.clone(), subnets, ..PodOptionsStatus::default() }
    }
}
