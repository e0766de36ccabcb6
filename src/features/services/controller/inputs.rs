//! Collects the planner's inputs for a Service from the caches.

use std::net::IpAddr;

use super::ServiceReconciler;
use crate::api::ObjectKey;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_network::KuryrNetwork;
use crate::api::service::Service;
use crate::features::policy::plan::AllowedClients;
use crate::features::services::plan::desired::{DesiredLoadBalancer, Inputs, desired_load_balancer};
use crate::features::services::plan::external_ips::{API_SERVICE, api_servers};
use crate::runtime::lock;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::load_balancer::plan::endpoints::host_network_node;
use crate::shared::topology::plan::projects::ProjectResource;

impl ServiceReconciler<'_> {
    /// Returns `None` until Octavia's capabilities and the namespace's project are known. The Service is queued again
    /// when they are.
    pub(super) fn plan(
        &self,
        service: &Service,
        kuryr_lb: Option<&KuryrLoadBalancer>,
        allowed_clients: &AllowedClients,
    ) -> Result<Option<DesiredLoadBalancer>, LoadBalancerError> {
        let settings = self.settings;
        let slices = self.slices.by_index(&service.key().to_string());
        let balancer = kuryr_lb.and_then(|kuryr_lb| kuryr_lb.status.loadbalancer.as_ref());
        // An existing load balancer stays in its project and keeps being updated, even if the namespace later names
        // another project.
        let project = match balancer {
            Some(balancer) if settings.projects.of_services => Some(balancer.project_id.parse().ok()),
            _ => self.topology.project_of(self.caches, ProjectResource::LoadBalancer, service.namespace())?,
        };
        let Some((project, capabilities)) = project.zip(self.capabilities()) else { return Ok(None) };
        let own_capabilities =
            balancer.map(|it| capabilities.with_existing_provider(&it.provider, &settings.services.balancers));
        let hosts = lock(&self.hosts).clone();
        let defaults = self.topology.defaults();
        let networks = match service.spec.selector.is_empty() {
            true => self.caches.kuryr_networks.all(),
            false => Vec::from_iter(self.caches.kuryr_networks.get(&KuryrNetwork::key_in(service.namespace()))),
        };
        let own_subnets = networks.iter().flat_map(|it| &it.status.network).flat_map(|it| &it.subnets);
        let endpoints = || slices.iter().flat_map(|slice| &slice.endpoints);
        let backends = endpoints().filter_map(|endpoint| endpoint.pod.clone());
        let backends = Vec::from_iter(
            backends.filter_map(|name| self.caches.kuryr_ports.get(&ObjectKey { name, ..service.key() })),
        );
        let pod_options = || backends.iter().map(|port| port.pod_options());
        let chosen_subnets = pod_options().flat_map(|it| it.subnets.clone());
        let unrouted = pod_options().filter(|it| !it.class.routed).flat_map(|it| &it.subnets).map(|subnet| subnet.cidr);
        let names_a_node = endpoints().any(|endpoint| hosts.owner_of(endpoint.address).is_some());
        let pods = if names_a_node { self.caches.pods.by_index(service.namespace()) } else { Vec::new() };
        Ok(Some(desired_load_balancer(&Inputs {
            service,
            slices: &slices.iter().map(|slice| &**slice).collect::<Vec<_>>(),
            settings: &settings.services,
            grants: &settings.grants,
            capabilities: own_capabilities.as_ref().unwrap_or(&capabilities),
            project: project.as_ref(),
            pod_ranges: &defaults.pod_ranges(),
            pod_subnets: &Vec::from_iter(
                defaults.shared_subnets().iter().chain(own_subnets).cloned().chain(chosen_subnets),
            ),
            unrouted: &Vec::from_iter(unrouted),
            allowed_clients,
            hosts: &hosts,
            api_servers: &api_servers(self.slices.by_index(API_SERVICE).iter().map(|slice| &**slice)),
            own_nodes: &pods.iter().filter_map(|pod| host_network_node(pod)).collect(),
            floating_ips_outside: &self.floating_ips_outside(service),
            tags: &settings.pods.resource_tags,
        })))
    }

    /// Returns the floating IPs of other namespaces and of IngressClasses. They are needed only to check `externalIPs`,
    /// so the list is empty for a Service without any.
    fn floating_ips_outside(&self, service: &Service) -> Vec<IpAddr> {
        if service.spec.external_ips.is_empty() {
            return Vec::new();
        }
        let balancers = self.caches.kuryr_load_balancers.all();
        let ports = self.caches.kuryr_ports.all();
        let of_services = balancers.iter().filter_map(|it| Some((it.status.public_ip.as_ref()?.ip_addr, it.key())));
        let of_pods = ports.iter().filter_map(|it| Some((it.pod_options().floating_ip.as_ref()?.address, it.key())));
        let of_others = of_services.chain(of_pods).filter(|(_, owner)| owner.namespace != service.namespace());
        let classes = self.caches.kuryr_ingresses.all();
        let of_classes = classes.iter().filter_map(|it| Some(it.status.public_ip.as_ref()?.ip_addr));
        of_others.map(|(address, _)| address).chain(of_classes).collect()
    }
}
