//! Caches the resources that `kuryr.conf` names, and refreshes them through `finder.rs`. The refresh also serves as the
//! health check of OpenStack.

pub mod finder;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ipnet::IpNet;
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::info;

use self::finder::{Finder, find_defaults};
use super::plan::projects::{ProjectResource, project_of};
use super::plan::resources::settings_digest;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::namespace::ProjectRefused;
use crate::api::neutron::{Named, Subnet};
use crate::api::pod_network::NeutronDefaults;
use crate::api::{Id, ObjectKey};
use crate::clients::kubernetes::Cluster;
use crate::clients::openstack::{Error, Neutron, Session};
use crate::config::{ControllerSettings, Located, Place, Pods, Problem};
use crate::framework::caches::Caches;
use crate::framework::resync::{MIN_RESYNC_INTERVAL, Resync};
use crate::framework::wakeups::Wakeups;
use crate::runtime::{Backoff, Health, lock};
use crate::shared::floating_ip::plan::ExternalNetwork;

const SUBJECT: &str = "OpenStack";
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);

pub struct Topology {
    /// A digest of the settings from which the resources are looked up.
    pub digest: String,
    settings: Arc<ControllerSettings>,
    neutron: Neutron,
    defaults: Mutex<Arc<NeutronDefaults>>,
    /// The result of the last look-up. Each refresh forgets it.
    service_subnets: Mutex<Option<Vec<Subnet>>>,
    invalidated: Notify,
    confirmed: Notify,
}

async fn find_defaults_with_retries(
    session: &Arc<Session>,
    pods: &Pods,
    health: &Health,
) -> Result<NeutronDefaults, Problem> {
    let mut backoff = Backoff::default();
    loop {
        match find_defaults(session, pods).await {
            Ok(found) => {
                health.working(SUBJECT);
                return Ok(found);
            }
            Err(Error::Config(problem)) => return Err(problem),
            Err(error) => health.failing(SUBJECT, error),
        }
        backoff.sleep().await;
    }
}

impl Topology {
    /// Looks the resources up for the first time. Fails if OpenStack is up and the configuration does not fit it.
    ///
    /// While OpenStack is down, this waits, unless a pool has stored the network that was found with the same settings.
    /// In that case it uses that network, so that warm ports can serve pods in the meantime.
    pub async fn discover(
        session: &Arc<Session>,
        cluster: &Cluster,
        settings: &Arc<ControllerSettings>,
        health: &Health,
    ) -> Result<Self, Problem> {
        let digest = settings_digest(&settings.cloud, &settings.pods);
        let invalidated = Notify::new();
        let remembered = async {
            loop {
                sleep(MIN_RESYNC_INTERVAL).await;
                let pools = cluster.list::<KuryrPortPool>().await.unwrap_or_default().into_iter();
                let alike = pools
                    .filter(|pool| pool.spec.settings == digest)
                    .max_by_key(|pool| pool.metadata.creation_timestamp.clone());
                if let Some(network) = alike.and_then(|pool| pool.spec.network) {
                    return network;
                }
            }
        };
        let found = tokio::select! {
            found = find_defaults_with_retries(session, &settings.pods, health) => found?,
            network = remembered, if settings.pools.enabled && !settings.pods.per_namespace => {
                info!("OpenStack has not answered yet; going on with the network that the pools have");
                invalidated.notify_one();
                network.into()
            }
        };
        let list = |ranges: Vec<IpNet>| Vec::from_iter(ranges.iter().map(IpNet::to_string)).join(" and ");
        match found.default_network() {
            Some(network) => info!("Pods get addresses in {} on network {}", list(found.pod_ranges()), network.id),
            None => info!("Each namespace gets a network, with addresses from {}", list(found.namespace_ranges())),
        }
        Ok(Self {
            digest,
            settings: settings.clone(),
            neutron: Neutron::new(session.clone()),
            defaults: Mutex::new(Arc::new(found)),
            service_subnets: Mutex::default(),
            invalidated,
            confirmed: Notify::new(),
        })
    }

    pub fn defaults(&self) -> Arc<NeutronDefaults> {
        lock(&self.defaults).clone()
    }

    /// Waits until the next refresh has succeeded.
    pub async fn confirmed(&self) {
        self.confirmed.notified().await;
    }

    /// Asks for an early refresh. Call it after a failure that suggests an outage, or that one of the resources is
    /// gone.
    pub fn invalidate(&self) {
        self.invalidated.notify_one();
    }

    /// Refreshes the resources periodically and on request. While that fails, pods keep using the last result.
    pub async fn run_refresh(&self, wakeups: &Wakeups, health: &Health) -> Infallible {
        let mut resync = Resync::every(REFRESH_INTERVAL);
        loop {
            resync.wait_or(self.invalidated.notified()).await;
            let known = self.defaults();
            let finder = Finder { neutron: &self.neutron, project: known.project.as_ref() };
            let mut backoff = Backoff::default();
            let fresh = loop {
                match finder.defaults(&self.settings.pods).await {
                    Ok(fresh) => break fresh,
                    Err(error) => health.failing(SUBJECT, error),
                }
                backoff.sleep().await;
            };
            *lock(&self.service_subnets) = None;
            if fresh != *known {
                *lock(&self.defaults) = Arc::new(fresh);
                wakeups.classes_changed.notify_one();
            }
            self.confirmed.notify_waiters();
            health.working(SUBJECT);
        }
    }

    /// Finds the resource that `reference` names in the option at `place`.
    pub async fn find<T: Named>(&self, reference: &str, place: &Place) -> Result<T, Error> {
        Finder { neutron: &self.neutron, project: self.defaults().project.as_ref() }.find(reference, place).await
    }

    pub async fn subnets(&self, option: &Located<Vec<String>>) -> Result<Vec<Subnet>, Error> {
        Finder { neutron: &self.neutron, project: self.defaults().project.as_ref() }.find_all(option).await
    }

    /// Finds the external network and subnet from which floating IPs are allocated.
    pub async fn find_external(&self) -> Result<ExternalNetwork, Error> {
        Finder { neutron: &self.neutron, project: self.defaults().project.as_ref() }
            .find_external(&self.settings.services)
            .await
    }

    pub async fn service_subnets(&self) -> Result<Vec<Subnet>, Error> {
        let found = self.subnets(&self.settings.services.subnets).await;
        *lock(&self.service_subnets) = found.as_ref().ok().cloned();
        found
    }

    /// Returns the Service subnets without a call, if they have been looked up since the last refresh.
    pub async fn cached_service_subnets(&self) -> Result<Vec<Subnet>, Error> {
        let cached = lock(&self.service_subnets).clone();
        match cached {
            Some(subnets) => Ok(subnets),
            None => self.service_subnets().await,
        }
    }

    /// Returns the project of a namespace's resources of this kind. Returns `Ok(None)` if the namespace is needed but
    /// not in the cache yet. Its arrival wakes all objects in it.
    pub fn project_of(
        &self,
        caches: &Caches,
        kind: ProjectResource,
        namespace: &str,
    ) -> Result<Option<Option<Id>>, ProjectRefused> {
        let settings = &self.settings.projects;
        let defaults = self.defaults();
        if !kind.follows_annotation(settings) {
            return Ok(Some(defaults.project.clone()));
        }
        let namespace = caches.namespaces.get(&ObjectKey::cluster_wide(namespace));
        namespace.map(|namespace| project_of(kind, &namespace, settings, defaults.project.as_ref())).transpose()
    }

    pub fn project_filter(&self, kind: ProjectResource) -> Option<String> {
        kind.sole_project(&self.settings.projects, self.defaults().project.as_ref()).map(Id::to_string)
    }
}
