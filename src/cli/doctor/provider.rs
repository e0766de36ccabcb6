//! Checks what Octavia's OVN provider serves. That differs between its releases, which no call tells apart.

use serde::Deserialize;

use crate::api::Id;
use crate::api::findings::Finding;
use crate::api::findings::Verdict::{Ok as Passed, Warning};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::neutron::{Collection, Subnet};
use crate::api::pod_network::NeutronDefaults;
use crate::clients::openstack::{Error, Neutron, Octavia};
use crate::config::Balancers;
use crate::shared::load_balancer::controller::unserved_address;
use crate::shared::load_balancer::plan::provider::{NO_AFFINITY, NO_DUAL_STACK, Provider};

const DUAL_STACK: &str = "Dual stack";

/// Neutron shows a network's physical network only to an administrator.
#[derive(Deserialize)]
struct NetworkKind {
    id: Id,
    #[serde(rename = "provider:physical_network")]
    physical_network: Option<String>,
}

impl Collection for NetworkKind {
    const PATH: &str = "networks";
    const FIELDS: &[&str] = &["id", "provider:physical_network"];
}

pub struct OvnChecker<'a> {
    pub neutron: &'a Neutron,
    pub octavia: &'a Octavia,
    pub settings: &'a Balancers,
    pub defaults: &'a NeutronDefaults,
}

impl OvnChecker<'_> {
    pub async fn check(
        &self,
        provider: &Provider,
        service_subnets: &[Subnet],
        kuryr_lbs: &[KuryrLoadBalancer],
    ) -> Result<Vec<Finding>, Error> {
        let affinity = (!provider.has_affinity())
            .then(|| Passed.on("Session affinity", format!("only on the nodes: {NO_AFFINITY}")));
        let dual_stack = self.dual_stack(kuryr_lbs).await?;
        Ok(affinity.into_iter().chain(dual_stack).chain(self.physical_network(service_subnets).await?).collect())
    }

    /// Only a load balancer with two addresses shows whether the provider serves both. The newest speaks for the cloud
    /// as it is now.
    async fn dual_stack(&self, kuryr_lbs: &[KuryrLoadBalancer]) -> Result<Option<Finding>, Error> {
        let dual = kuryr_lbs.iter().filter(|it| it.spec.cluster_ips.len() > 1 && it.load_balancer_id().is_some());
        let newest = dual.max_by_key(|it| &it.metadata.creation_timestamp);
        let Some(id) = newest.and_then(KuryrLoadBalancer::load_balancer_id) else { return Ok(None) };
        let Some(balancer) = self.octavia.load_balancer(id).await? else { return Ok(None) };
        Ok(Some(match unserved_address(self.neutron, &balancer).await? {
            None => Passed.on(DUAL_STACK, "the provider serves both addresses of a load balancer"),
            Some(address) => {
                let lost = format!("The load balancer of {} does not serve {address}", balancer.name);
                Warning.on(DUAL_STACK, format!("{lost}: {NO_DUAL_STACK}."))
            }
        }))
    }

    /// When the newer releases remove a member, they take the load balancer off the network of that member's subnet, if
    /// that is a flat or VLAN network.
    async fn physical_network(&self, service_subnets: &[Subnet]) -> Result<Option<Finding>, Error> {
        let (networks, remedy) = match self.settings.members_on_own_subnet {
            true => {
                let pods = self.defaults.shared.iter().map(|network| &network.id);
                (Vec::from_iter(pods), "Set [octavia_defaults] member_mode = L3")
            }
            false => {
                let services = service_subnets.iter().map(|subnet| &subnet.network_id);
                (Vec::from_iter(services), "Put service_subnet on a Geneve network of its own")
            }
        };
        let kinds: Vec<NetworkKind> = self.neutron.list_any("id", &networks).await?;
        Ok(kinds.iter().find_map(|it| Some((&it.id, it.physical_network.as_ref()?))).map(|(id, physical_network)| {
            let text = format!(
                "The members of load balancers are on network {id}, which is on the physical network \
                 {physical_network}. With the OVN provider 7.0.1, 8.1, or 10 and later, a load balancer stops serving \
                 that network from the removal of one member until the next is added. {remedy}."
            );
            Warning.on("Members' network", text)
        }))
    }
}
