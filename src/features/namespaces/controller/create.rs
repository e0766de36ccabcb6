//! Creates whatever is missing of a namespace's network, its subnets and their router interfaces.

use serde_json::json;
use tracing::info;

use super::NetworkReconciler;
use super::error::NetworkError;
use crate::api::kuryr_network::KuryrNetwork;
use crate::api::namespace::Namespace;
use crate::api::neutron::{Network, Port, Subnet};
use crate::api::pod_network::NamespaceDefaults;
use crate::features::namespaces::plan::{choose_subnets, new_network, new_subnets, status};
use crate::shared::ports::plan::pod_network::pod_network;
use crate::shared::topology::plan::projects::ProjectResource;

impl NetworkReconciler<'_> {
    /// Each resource is looked up before it is created, so a retry after a lost reply creates no duplicate.
    pub(super) async fn ensure_network(
        &self,
        namespace: &Namespace,
        kuryr_network: &KuryrNetwork,
        defaults: &NamespaceDefaults,
    ) -> Result<(), NetworkError> {
        let neutron = &self.clients.neutron;
        let settings = &self.settings.pods;
        let network = match self.networks_of(namespace, kuryr_network).await?.into_iter().next() {
            Some(network) => network,
            None => {
                // The project in the KuryrNetwork is not used, because a tenant might be able to write it.
                let Some(project) =
                    self.topology.project_of(self.caches, ProjectResource::Network, namespace.name())?
                else {
                    return Ok(());
                };
                neutron.create(new_network(namespace, project.as_ref(), &self.clients.cluster_id)).await?
            }
        };
        neutron.tag::<Network>(&network.identity.id, &network.tags, &settings.resource_tags).await?;
        let subnets = self.ensure_subnets(&network, kuryr_network, defaults).await?;
        let project = network.identity.project_id.parse().ok();
        let wanted = status(pod_network(settings, project, network, subnets, Vec::new()), &defaults.router);
        if wanted != kuryr_network.status {
            let written = self.clients.kubernetes.update(kuryr_network, json!({"status": wanted})).await?;
            self.caches.kuryr_networks.catch_up_with(&written).await;
            let id = wanted.net_id.map(|id| id.to_string()).unwrap_or_default();
            let cidr = wanted.subnet_cidr.unwrap_or_default();
            info!("Namespace {} has network {id} with {cidr}", namespace.name());
        }
        Ok(())
    }

    async fn ensure_subnets(
        &self,
        network: &Network,
        kuryr_network: &KuryrNetwork,
        defaults: &NamespaceDefaults,
    ) -> Result<Vec<Subnet>, NetworkError> {
        let neutron = &self.clients.neutron;
        let on_network = [("network_id", network.identity.id.as_str())];
        let (mut present, ports) =
            tokio::try_join!(neutron.list::<Subnet>(&on_network), neutron.list::<Port>(&on_network))?;
        for request in new_subnets(network, &present, &defaults.pools) {
            present.push(neutron.create_subnet(request).await?);
        }
        let subnets = choose_subnets(present, kuryr_network);
        for Subnet { identity, tags, .. } in &subnets {
            neutron.tag::<Subnet>(&identity.id, tags, &self.settings.pods.resource_tags).await?;
            let interfaces = ports.iter().filter(|port| port.is_router_interface());
            if !interfaces.flat_map(|port| &port.fixed_ips).any(|ip| ip.subnet_id == identity.id) {
                neutron.add_router_interface(&defaults.router, &identity.id).await?;
            }
        }
        Ok(subnets)
    }
}
