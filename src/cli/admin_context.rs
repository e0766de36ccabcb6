//! The settings and clients of the commands that act in the controller's place, such as `gc` and `uninstall`.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::timeout;

use super::Failure;
use super::access::kubeconfig_settings;
use super::output::with_spinner;
use crate::api::findings::counted;
use crate::api::mark::ClusterId;
use crate::api::pod_network::NeutronDefaults;
use crate::clients::kubernetes::Cluster;
use crate::clients::openstack::{Barbican, Neutron, Octavia, Session};
use crate::config::{ControllerSettings, Sources, load_as_controller};
use crate::framework::election::Election;
use crate::framework::election::plan::lease::LEASE_DURATION;
use crate::gc::inventory::Inventory;
use crate::gc::plan::{Item, Kind, KubernetesObjects, OpenStackResources};
use crate::runtime::{Health, lock};
use crate::shared::topology::controller::finder::find_defaults;

#[derive(clap::Args)]
pub struct AdminArgs {
    #[command(flatten)]
    sources: Sources,
    /// Reach Kubernetes with this in place of the credentials in kuryr.conf
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

pub struct AdminContext {
    pub settings: ControllerSettings,
    pub cluster_id: ClusterId,
    pub cluster: Cluster,
    pub neutron: Neutron,
    pub octavia: Octavia,
    pub barbican: Barbican,
    pub defaults: Arc<NeutronDefaults>,
}

/// What exists in OpenStack and in Kubernetes, and which of the OpenStack resources are still needed.
pub struct InventorySnapshot {
    pub resources: OpenStackResources,
    pub objects: KubernetesObjects,
    pub items: Vec<Item>,
}

impl AdminArgs {
    pub async fn open(&self) -> Result<AdminContext, Failure> {
        let (settings, cluster) = self.load().await?;
        AdminContext::new(settings, cluster).await
    }

    pub async fn load(&self) -> Result<(ControllerSettings, Cluster), Failure> {
        let settings = load_as_controller(&self.sources)
            .map_err(|error| format!("This needs the controller's kuryr.conf; see --config-file. {error}"))?;
        // $KUBECONFIG is ignored. It may be for another cluster, and then all of this cluster's resources would look
        // like orphans.
        let access = self.kubeconfig.as_deref().map_or_else(|| settings.kubernetes.clone(), kubeconfig_settings);
        Ok((settings, Cluster::new(&access).await?))
    }
}

impl AdminContext {
    async fn new(settings: ControllerSettings, cluster: Cluster) -> Result<Self, Failure> {
        let session = Session::new(settings.cloud.clone())?;
        let cluster_id = cluster.id(settings.cluster_id.as_deref()).await?;
        let neutron = Neutron::new(session.clone());
        let defaults = find_defaults(&session, &settings.pods).await?.into();
        let octavia = Octavia::new(session.clone());
        let barbican = Barbican::new(session);
        Ok(Self { settings, cluster_id, cluster, neutron, octavia, barbican, defaults })
    }

    pub fn inventory(&self) -> Inventory<'_> {
        let Self { settings, cluster_id, cluster, neutron, octavia, barbican, defaults } = self;
        Inventory { settings, cluster_id, cluster, neutron, octavia, barbican, defaults: defaults.clone() }
    }

    /// Lists and evaluates the cluster's resources. It fails if any list fails or looks incomplete.
    pub async fn fetch_inventory(&self) -> Result<InventorySnapshot, Failure> {
        let inventory = self.inventory();
        let (resources, octavia_error) =
            with_spinner("Listing what is in OpenStack", Box::pin(inventory.resources())).await?;
        octavia_error.map_or(Ok(()), Err)?;
        let objects = inventory.objects().await?;
        if let Some(kind) = objects.missing_kind() {
            return Err(format!(
                "Kubernetes lists no {kind}, although every cluster has some. Check [kubernetes] api_root"
            )
            .into());
        }
        Ok(InventorySnapshot { items: inventory.classify(&resources, &objects), resources, objects })
    }

    /// Runs `work` while holding the controllers' Lease, so that no controller undoes it, and then deletes the Lease.
    pub async fn with_lease(&self, work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
        let health = Health::unlogged();
        let leader = Mutex::new(None);
        let election = Election::new(&self.cluster, &health, None);
        let campaign = election.acquire(|holder| *lock(&leader) = Some(format!("{holder:.200}")));
        if !matches!(timeout(LEASE_DURATION + Duration::from_secs(2), campaign).await, Ok(Ok(()))) {
            return Err(match lock(&leader).take() {
                Some(leader) => {
                    format!("A controller runs: {leader} holds the Lease. Stop every kuryr-controller first").into()
                }
                None => {
                    format!("The controllers' Lease cannot be taken. {}", health.error().unwrap_or_default()).into()
                }
            });
        }
        let outcome = election.while_leading(work).await;
        let deleted = election.delete_lease().await;
        outcome.ok_or("The controllers' Lease was lost half way. Check the API server, and run this again")??;
        Ok(deleted?)
    }
}

/// Counts the items by kind, as in "3 ports, 1 network".
pub fn count_by_kind<'a>(items: impl Iterator<Item = &'a Item> + Clone) -> String {
    let counts = Kind::ALL.map(|kind| (kind, items.clone().filter(|item| item.kind == kind).count()));
    let words = counts.iter().filter(|(_, count)| *count > 0).map(|(kind, count)| counted(*count, kind));
    Some(Vec::from_iter(words).join(", ")).filter(|text| !text.is_empty()).unwrap_or_else(|| "nothing".into())
}
