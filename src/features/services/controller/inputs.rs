//! Collects the planner's inputs for a Service from the caches.

use std::net::IpAddr;
use std::sync::Arc;

use crate::api::Object;

use super::ServiceReconciler;
use super::proxy::floating_ips;
use crate::api::ObjectKey;
use crate::api::hosts::Hosts;
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_network::KuryrNetwork;
use crate::api::notices::Notices;
use crate::api::pod::Pod;
use crate::api::service::{EndpointSlice, Service};
use crate::features::policy::plan::Restrictions;
use crate::features::services::plan::desired::{BackendPods, DesiredLoadBalancer, Inputs, desired_load_balancer};
use crate::features::services::plan::external_ips::{API_SERVICE, UsedAddresses, api_servers, served_addresses};
use crate::features::services::plan::notices::report_for_nodes;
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
        restrictions: &Restrictions,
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
        let backends = endpoints().filter_map(|endpoint| endpoint.pod.as_deref().map(String::from));
        let backends = Vec::from_iter(
            backends.filter_map(|name| self.caches.kuryr_ports.get(&ObjectKey { name, ..service.key() })),
        );
        let pod_options = || backends.iter().map(|port| port.pod_options());
        let chosen_subnets = pod_options().flat_map(|it| it.subnets.clone());
        let unrouted = pod_options().filter(|it| !it.class.routed).flat_map(|it| &it.subnets).map(|subnet| subnet.cidr);
        let pods = self.pods_if_needed(service, &slices, &hosts);
        Ok(Some(desired_load_balancer(&Inputs {
            service,
            slices: &slices.iter().map(|slice| &**slice).collect::<Vec<_>>(),
            kuryr_lb,
            settings: &settings.services,
            grants: &settings.grants,
            capabilities: own_capabilities.as_ref().unwrap_or(&capabilities),
            project: project.as_ref(),
            pod_ranges: &defaults.pod_ranges(),
            pod_subnets: &Vec::from_iter(
                defaults.shared_subnets().iter().chain(own_subnets).cloned().chain(chosen_subnets),
            ),
            backends: &BackendPods {
                unrouted: unrouted.collect(),
                have_own_groups: pod_options().any(|it| it.class.groups.is_some()),
                have_own_stack: backends.iter().any(|port| port.spec.hook_bypass.is_some_and(|bypass| bypass.udp)),
            },
            restrictions,
            hosts: &hosts,
            api_servers: &self.api_servers(),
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
        floating_ips(self.caches)
            .filter(|(_, namespace)| namespace != service.namespace())
            .map(|(address, _)| address)
            .collect()
    }

    /// Returns the pods of the Service's namespace, if they decide whether it may have its endpoints on nodes.
    fn pods_if_needed(&self, service: &Service, slices: &[Arc<EndpointSlice>], hosts: &Hosts) -> Vec<Arc<Pod>> {
        let names_a_node = slices.iter().flat_map(|it| &it.endpoints).any(|it| hosts.owner_of(it.address).is_some());
        if names_a_node { self.caches.pods.by_index(service.namespace()) } else { Vec::new() }
    }

    fn api_servers(&self) -> Vec<IpAddr> {
        api_servers(self.slices.by_index(API_SERVICE).iter().map(|slice| &**slice))
    }

    /// Emits the Events that a load balancer's plan would, for a Service that only the nodes serve.
    pub(super) fn warn_about_node_paths(&self, service: &Service) {
        let slices = self.slices.by_index(&service.key().to_string());
        let hosts = &lock(&self.hosts).clone();
        let pods = self.pods_if_needed(service, &slices, hosts);
        let own_nodes = pods.iter().filter_map(|pod| host_network_node(pod)).collect();
        let slices = Vec::from_iter(slices.iter().map(|slice| &**slice));
        let mut notices = Notices::default();
        report_for_nodes(service, &slices, &self.settings.services, hosts, &own_nodes, &mut notices);
        let cluster = self.caches.kuryr_clusters.get(&KuryrCluster::key()).unwrap_or_default();
        let (api_servers, floating_ips) = (&self.api_servers(), &self.floating_ips_outside(service));
        let used = UsedAddresses { hosts, api_servers, ranges: &cluster.spec.ranges, floating_ips };
        served_addresses(service, &self.settings.grants, &used, &mut notices);
        for (reason, message) in notices.iter() {
            self.clients.events.warn_once(service.reference(), reason, message);
        }
    }
}
