//! What the cloud offers to Services: the Octavia provider, the subnets of the cluster IPs, and floating IPs.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::api::Id;
use crate::api::neutron::PortRange;
use crate::config::Balancers;
use crate::shared::floating_ip::plan::ExternalNetwork;
use crate::shared::load_balancer::plan::provider::{Provider, algorithm_for};

pub const WITHOUT_OCTAVIA: &str = "Without Octavia, the nodes must serve Services. Leave [kubernetes] connect_nodes and \
                                   socket_hooks on, and run `kuryrctl doctor` on a node";

#[derive(Clone, Debug, PartialEq)]
pub struct Capabilities {
    pub provider: Provider,
    /// The subnets of the cluster IPs.
    pub subnets: Vec<(Id, IpNet)>,
    /// The ports on which `pod_security_groups` admit every address.
    pub open_pod_ports: Vec<PortRange>,
    /// The network for floating IPs, or the reason why none can be allocated.
    pub external: Result<ExternalNetwork, String>,
}

impl Capabilities {
    pub fn subnet_containing(&self, address: IpAddr) -> Option<&Id> {
        self.subnets.iter().find(|(_, cidr)| cidr.contains(&address)).map(|(id, _)| id)
    }

    /// Returns the capabilities for a Service whose load balancer already uses the provider `name`. The load balancer
    /// stays with that provider unless the settings name another.
    pub fn with_existing_provider(&self, name: &str, settings: &Balancers) -> Self {
        let mut capabilities = self.clone();
        if settings.provider.value.is_none() && !self.provider.is_equivalent_to(name) {
            capabilities.provider.name = name.into();
            capabilities.provider.algorithm = algorithm_for(name, settings);
        }
        capabilities
    }
}

/// Describes how Services are affected by the `error` that keeps us from using Octavia. Returns `None` if the cloud has
/// never had Octavia, and the nodes serve Services without it.
pub fn describe_outage(error: &str, has_worked: bool, do_nodes_serve: bool) -> Option<String> {
    match has_worked {
        true => Some(format!("Load balancers go on working, but changes to them wait. {error}")),
        false if do_nodes_serve => None,
        false => Some(format!("Pods work, but Services do not. {error} {WITHOUT_OCTAVIA}.")),
    }
}
