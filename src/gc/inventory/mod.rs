//! Lists and deletes this cluster's resources in OpenStack, for the collector and for `kuryrctl`.

mod counter;
mod listing;

use std::sync::Arc;

use super::plan::{Item, Kind, KubernetesObjects, OpenStackResources};
use super::plan::{OwnershipSettings, classify};
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::ClusterId;
use crate::api::namespace::Namespace;
use crate::api::neutron::{FloatingIp, Port, SecurityGroup, Trunk};
use crate::api::plug::Plug;
use crate::api::pod_network::NeutronDefaults;
use crate::api::qos::QosPolicy;
use crate::api::{Id, ObjectKey};
use crate::clients::kubernetes::{Cluster, Object};
use crate::clients::openstack::{Barbican, Neutron, Octavia};
use crate::clients::{kubernetes, openstack};
use crate::config::ControllerSettings;
use crate::features::namespaces::controller::tear_down::{ForeignPort, tear_down};
use crate::features::pods::controller::options::restore_port::restore_port;
use crate::features::pods::plan::options::floating_ip::borrowed_floating_ip;
use crate::shared::floating_ip::controller::detach_floating_ip;
use crate::shared::load_balancer::plan::requests::delete_request;
use crate::shared::ports::controller::parent_ports::{delete_ports, is_refused_for_mac, share_mac};
use crate::shared::ports::plan::ownership::outlives_pod;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    OpenStack(#[from] openstack::Error),
    #[error(transparent)]
    Kubernetes(#[from] kubernetes::Error),
    #[error(transparent)]
    InUse(#[from] ForeignPort),
}

/// A namespace is gone, but custom resources of ours remain in it. Either somebody forced its deletion, or Kubernetes
/// overlooked them while its API server was starting.
#[derive(Debug, thiserror::Error)]
#[error(
    "Namespace {0} is gone, but Kuryr's records in it are not, and Kubernetes takes no write to them. To remove them, \
     run `kubectl create namespace {0}; kubectl delete namespace {0} --wait=false`."
)]
pub struct NamespaceGone(String);

pub fn namespace_gone_errors(objects: &KubernetesObjects) -> impl Iterator<Item = NamespaceGone> + use<> {
    objects.missing_namespaces().into_iter().map(NamespaceGone)
}

pub struct Inventory<'a> {
    pub settings: &'a ControllerSettings,
    pub cluster_id: &'a ClusterId,
    pub cluster: &'a Cluster,
    pub neutron: &'a Neutron,
    pub octavia: &'a Octavia,
    pub barbican: &'a Barbican,
    pub defaults: Arc<NeutronDefaults>,
}

impl Inventory<'_> {
    /// Lists the objects from the API server, because the caches may lag. A kind that it does not know has no objects.
    pub async fn objects(&self) -> Result<KubernetesObjects, kubernetes::Error> {
        async fn all<K: Object>(cluster: &Cluster) -> Result<Vec<Arc<K>>, kubernetes::Error> {
            Ok(cluster.list_if_defined().await?.into_iter().map(Arc::new).collect())
        }
        let cluster = self.cluster;
        // A port is accounted for first by a waiting pod and later by its KuryrPort, so they are listed in that order.
        let mut objects = KubernetesObjects {
            namespaces: all(cluster).await?,
            kube_nodes: all(cluster).await?,
            kuryr_nodes: all(cluster).await?,
            pods: all(cluster).await?,
            kuryr_ports: all(cluster).await?,
            pools: all(cluster).await?,
            services: all(cluster).await?,
            kuryr_load_balancers: all(cluster).await?,
            kuryr_ingresses: all(cluster).await?,
            kuryr_networks: all(cluster).await?,
            kuryr_network_policies: all(cluster).await?,
            stateful_sets: all(cluster).await?,
        };
        self.add_newer_namespaces(&mut objects).await?;
        Ok(objects)
    }

    /// Fetches the namespaces that were created after the list of namespaces. The custom resources in them would
    /// otherwise seem to have outlived their namespace.
    pub async fn add_newer_namespaces(&self, objects: &mut KubernetesObjects) -> Result<(), kubernetes::Error> {
        for name in objects.missing_namespaces() {
            objects
                .namespaces
                .extend(self.cluster.get::<Namespace>(&ObjectKey::cluster_wide(&name)).await?.map(Arc::new));
        }
        Ok(())
    }

    pub fn classify(&self, resources: &OpenStackResources, objects: &KubernetesObjects) -> Vec<Item> {
        let ownership = OwnershipSettings {
            cluster: self.cluster_id,
            tags: &self.settings.pods.resource_tags,
            network: self.defaults.shared.as_ref().map(|network| &network.id),
            project: self.defaults.project.as_ref(),
            projects: &self.settings.projects,
            load_balancer_use: self.settings.services.load_balancer_use(),
        };
        classify(resources, objects, &ownership)
    }

    /// Deletes the resource, or hands it back if it is a borrowed port. Octavia is still deleting a load balancer after
    /// this has returned.
    pub async fn delete(&self, item @ Item { kind, id, .. }: &Item) -> Result<(), Error> {
        match kind {
            Kind::FloatingIp => self.neutron.delete::<FloatingIp>(id).await?,
            Kind::LoadBalancer => drop(self.octavia.send(delete_request(id)).await?),
            Kind::Certificate => self.barbican.delete(id).await?,
            Kind::Port => self.delete_port(item).await?,
            Kind::Trunk => self.neutron.delete::<Trunk>(id).await?,
            Kind::BorrowedPort => self.return_borrowed_port(id).await?,
            Kind::QosPolicy => self.neutron.delete::<QosPolicy>(id).await?,
            Kind::Network => tear_down(self.neutron, id, self.cluster_id).await??,
            Kind::SecurityGroup => self.neutron.delete::<SecurityGroup>(id).await?,
        }
        Ok(())
    }

    async fn delete_port(&self, item: &Item) -> Result<(), Error> {
        let Some(port) = self.neutron.port(&item.id).await? else { return Ok(()) };
        let outcome = delete_ports(self.neutron, &[&port]).await;
        // The pairs of other macvlans are in the way, and during an uninstall no controller changes them.
        if let Some(parent) = port.parent().filter(|_| outcome.as_ref().is_err_and(is_refused_for_mac)) {
            let kuryr_ports: Vec<KuryrPort> = self.cluster.list_if_defined().await?;
            let mut vifs = kuryr_ports.iter().flat_map(KuryrPort::readable_vifs);
            // Changing them cuts running pods off, and so does deleting a port that is no orphan.
            if !item.is_orphan() || vifs.all(|(_, vif)| vif.plug != (Plug::Macvlan {})) {
                share_mac(self.neutron, &parent, &[]).await?;
                return Ok(delete_ports(self.neutron, &[&port]).await?);
            }
        }
        Ok(outcome?)
    }

    async fn return_borrowed_port(&self, id: &Id) -> Result<(), Error> {
        let is_ours = |port: &Port| port.borrower().is_some_and(|mark| mark.cluster == **self.cluster_id);
        let Some(port) = self.neutron.port(id).await?.filter(is_ours) else { return Ok(()) };
        let kuryr_ports: Vec<KuryrPort> = self.cluster.list_if_defined().await?;
        let pod_options =
            kuryr_ports.iter().find(|it| outlives_pod(&port, it, self.cluster_id)).map(KuryrPort::pod_options);
        if let Some(floating_ip) = pod_options.and_then(borrowed_floating_ip) {
            detach_floating_ip(self.neutron, floating_ip, &[id]).await?;
        }
        Ok(restore_port(self.neutron, &port, pod_options.and_then(|it| it.borrowed_port.as_ref())).await?)
    }
}
