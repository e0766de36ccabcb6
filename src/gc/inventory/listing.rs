//! Lists the resources in OpenStack. Where only one project can hold ours, the list is limited to that project, because
//! an admin's list would cover the whole cloud.

use std::collections::HashSet;

use reqwest::StatusCode;
use tracing::warn;

use super::Inventory;
use crate::api::kuryr_ingress::VIP_PORT_NAME;
use crate::api::mark::{Mark, Owner};
use crate::api::neutron::{
    BORROWED_DEVICE_OWNER, Collection, NODE_DEVICE_OWNERS, POD_DEVICE_OWNERS, Port, PortOwnership, SUBPORT_OWNER,
    Subnet, Trunk,
};
use crate::api::prefixes::cluster_ip_ranges;
use crate::clients::openstack::{Error, none_if_misconfigured};
use crate::features::ingress::plan::Scheme;
use crate::features::services::plan::ownership::load_balancer_of_vip_port;
use crate::gc::plan::OpenStackResources;
use crate::shared::topology::controller::finder::Finder;
use crate::shared::topology::plan::projects::ProjectResource;

type Filter<'a> = (&'static str, &'a str);

impl Inventory<'_> {
    pub(super) fn default_project(&self) -> Option<Filter<'_>> {
        self.defaults.project.as_ref().map(|id| ("project_id", id.as_str()))
    }

    fn filter(&self, asset: ProjectResource) -> Option<Filter<'_>> {
        asset
            .sole_project(&self.settings.projects, self.defaults.project.as_ref())
            .map(|id| ("project_id", id.as_str()))
    }

    async fn in_project<T: Collection>(&self, asset: ProjectResource) -> Result<Vec<T>, Error> {
        self.neutron.list(self.filter(asset).as_slice()).await
    }

    /// An error while listing what load balancers and Ingresses have is returned beside the other resources, which do
    /// not depend on it.
    pub async fn resources(&self) -> Result<(OpenStackResources, Option<Error>), Error> {
        let of_both = self.filter(ProjectResource::LoadBalancer).and(self.filter(ProjectResource::Port));
        let mut resources = OpenStackResources {
            ports: self.ports().await?,
            trunks: self.trunks().await?,
            floating_ips: self.neutron.list_if_supported(of_both.as_slice()).await?,
            qos_policies: self.neutron.list_if_supported(self.default_project().as_slice()).await?,
            networks: self.in_project(ProjectResource::Network).await?,
            security_groups: self.in_project(ProjectResource::SecurityGroup).await?,
            ..OpenStackResources::default()
        };
        let error = Box::pin(self.add_load_balancer_resources(&mut resources)).await.err();
        Ok((resources, error))
    }

    async fn ports(&self) -> Result<Vec<PortOwnership>, Error> {
        // A subport that has been removed from its trunk has no device owner.
        let nested: &[&str] = if self.settings.drivers.may_nest() { &[SUBPORT_OWNER, ""] } else { &[] };
        let owners = POD_DEVICE_OWNERS.iter().chain(&NODE_DEVICE_OWNERS).chain(nested).map(|it| ("device_owner", *it));
        let mut ports = self.neutron.list(&Vec::from_iter(owners.chain(self.filter(ProjectResource::Port)))).await?;
        // With a grant, a pod can borrow a port of any project.
        ports.extend(self.neutron.list(&[("device_owner", BORROWED_DEVICE_OWNER)]).await?);
        Ok(ports)
    }

    async fn trunks(&self) -> Result<Vec<Trunk>, Error> {
        if !self.settings.drivers.may_nest() {
            return Ok(Vec::new());
        }
        // A trunk is in the project of its VM. With worker_nodes_subnets, that can be any project.
        let project = self.default_project().filter(|_| self.settings.pods.node_subnets.value.is_empty());
        self.neutron.list_if_supported(project.as_slice()).await
    }

    async fn add_load_balancer_resources(&self, resources: &mut OpenStackResources) -> Result<(), Error> {
        resources.load_balancers = match self.octavia.list(self.filter(ProjectResource::LoadBalancer).as_slice()).await
        {
            // Keystone's catalog has no Octavia.
            Err(Error::Config(_)) => return Ok(()),
            listed => listed?,
        };
        if self.settings.services.enabled {
            resources.vip_ports = self.vip_ports_without_load_balancer(resources).await?;
        }
        self.add_ingress_resources(resources).await
    }

    async fn vip_ports_without_load_balancer(&self, resources: &OpenStackResources) -> Result<Vec<Port>, Error> {
        let finder = Finder { neutron: self.neutron, project: self.defaults.project.as_ref() };
        let subnets: Vec<Subnet> = none_if_misconfigured(finder.find_all(&self.settings.services.subnets).await)?;
        let ranges = cluster_ip_ranges(&[], &subnets);
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let on_subnets = Vec::from_iter(subnets.iter().map(|subnet| format!("subnet_id={}", subnet.identity.id)));
        let filters =
            on_subnets.iter().map(|it| ("fixed_ips", &**it)).chain(self.filter(ProjectResource::LoadBalancer));
        let listed: HashSet<_> = resources.load_balancers.iter().map(|balancer| &balancer.id).collect();
        let mut left = Vec::new();
        for port in self.neutron.list::<Port>(&Vec::from_iter(filters)).await? {
            let is_on_cluster_ip = port.addresses().any(|address| ranges.iter().any(|range| range.contains(&address)));
            let Some(id) = load_balancer_of_vip_port(&port).filter(|id| is_on_cluster_ip && !listed.contains(id))
            else {
                continue;
            };
            // The load balancer may be newer than the list, or in another project.
            match self.octavia.load_balancer(&id).await {
                Ok(None) => left.push(port),
                Err(error) if !error.has_status(StatusCode::FORBIDDEN) => return Err(error),
                _ => {}
            }
        }
        Ok(left)
    }

    /// Adds nothing unless every list succeeds, because a certificate must not be deleted while a listener uses it.
    async fn add_ingress_resources(&self, resources: &mut OpenStackResources) -> Result<(), Error> {
        let is_of_a_class = |mark: Option<Mark>| {
            mark.is_some_and(|it| it.cluster == **self.cluster_id && matches!(it.owner, Owner::Ingress(_)))
        };
        if !self.settings.ingress.enabled
            && !resources.load_balancers.iter().any(|balancer| is_of_a_class(balancer.mark()))
        {
            return Ok(());
        }
        let filters = Vec::from_iter([("name", VIP_PORT_NAME)].into_iter().chain(self.default_project()));
        let mut ports: Vec<PortOwnership> = self.neutron.list(&filters).await?;
        ports.retain(|port| is_of_a_class(port.mark()));
        let certificates = match self.barbican.certificates_of_cluster(self.cluster_id).await {
            // Keystone's catalog has no Barbican, or our user has no role there.
            Err(Error::Config(_)) => Vec::new(),
            Err(error) if error.has_status(StatusCode::FORBIDDEN) => Vec::new(),
            // A cluster that shows no sign of Ingresses must not depend on Barbican.
            Err(error) if ports.is_empty() => {
                warn!("Certificates that this cluster may have left in Barbican cannot be listed. {error}");
                Vec::new()
            }
            listed => listed?,
        };
        // A certificate is kept anyway while its class has a load balancer, so the listeners are seldom needed.
        if !certificates.iter().all(|certificate| resources.has_load_balancer(&certificate.mark)) {
            resources.listeners = self.octavia.list(&[("protocol", Scheme::Https.protocol())]).await?;
        }
        resources.certificates = certificates;
        ports.retain(|port| resources.ports.iter().all(|listed| listed.id != port.id));
        resources.ports.extend(ports);
        Ok(())
    }
}
