//! Looks up the resources that `kuryr.conf` names, and keeps doing so: it is also how we know that OpenStack is up.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::try_join_all;
use ipnet::IpNet;
use kube::api::ObjectMeta;
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::Context;
use crate::config::{ControllerSettings, Place, Pods, Problem};
use crate::kubernetes::{self, Cluster};
use crate::model::neutron::{Named, Network, Router, SecurityGroup, Subnet};
use crate::model::pod_network::PodNetwork;
use crate::model::pool::KuryrPortPool;
use crate::model::{Id, api_resource};
use crate::openstack::{Error, Neutron, Session};
use crate::plan::pod_network::pod_network;
use crate::plan::pools::class::settings_digest;
use crate::plan::topology as plan;
use crate::runtime::{Backoff, Health, lock};

const SUBJECT: &str = "OpenStack";
const REFRESH: Duration = Duration::from_secs(300);
const SOONEST_REFRESH: Duration = Duration::from_secs(3);

pub struct Topology {
    /// The digest of the settings that it follows from.
    pub settings: String,
    pod_network: Mutex<Arc<PodNetwork>>,
    doubted: Notify,
    changed: Notify,
    confirmed: Notify,
}

#[derive(Clone, Debug, Deserialize)]
struct ServiceCidr {
    metadata: ObjectMeta,
    spec: ServiceCidrSpec,
}
api_resource!(ServiceCidr, "networking.k8s.io", "ServiceCIDR", "servicecidrs", ClusterResourceScope);

#[derive(Clone, Debug, Deserialize)]
struct ServiceCidrSpec {
    cidrs: Vec<IpNet>,
}

struct Finder<'a> {
    neutron: &'a Neutron,
    project: Option<&'a Id>,
}

impl Finder<'_> {
    async fn find<T: Named>(&self, reference: &str, place: &Place) -> Result<T, Error> {
        Ok(plan::choose(self.neutron.find(reference).await?, reference, self.project, place)?)
    }

    async fn pod_network(&self, settings: &Pods) -> Result<PodNetwork, Error> {
        let (mut subnets, mut security_groups) = (Vec::<Subnet>::new(), Vec::new());
        for reference in &settings.subnets.value {
            subnets.push(self.find(reference, &settings.subnets.place).await?);
        }
        let network = plan::common_network(&subnets, &settings.subnets.place)?;
        let network = self.find(network.as_str(), &settings.subnets.place).await?;
        for reference in &settings.security_groups.value {
            let group: SecurityGroup = self.find(reference, &settings.security_groups.place).await?;
            security_groups.push(group.identity.id);
        }
        Ok(pod_network(settings, self.project.cloned(), network, subnets, security_groups))
    }
}

async fn look_up(session: &Session, neutron: &Neutron, pods: &Pods, health: &Health) -> Result<PodNetwork, Problem> {
    let attempt = async || {
        let project = session.find_project(&pods.project).await?;
        Finder { neutron, project: project.as_ref() }.pod_network(pods).await
    };
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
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
    /// Fails if OpenStack is up and the configuration does not fit it. While it is down, this waits, unless a pool
    /// remembers what the same settings led to: its warm ports can serve pods meanwhile.
    pub async fn discover(
        session: &Session,
        neutron: &Neutron,
        cluster: &Cluster,
        settings: &ControllerSettings,
        health: &Health,
    ) -> Result<Self, Problem> {
        let (digest, doubted) = (settings_digest(&settings.cloud, &settings.pods), Notify::new());
        let remembered = async {
            loop {
                sleep(SOONEST_REFRESH).await;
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
            found = look_up(session, neutron, &settings.pods, health) => found?,
            network = remembered, if settings.pools.enabled => {
                info!("OpenStack has not answered yet; going on with the network that the pools have");
                doubted.notify_one();
                network
            }
        };
        let cidrs: Vec<_> = found.subnets.iter().map(|subnet| subnet.cidr.to_string()).collect();
        info!("Pods get addresses in {} on network {}", cidrs.join(" and "), found.id);
        let (changed, confirmed) = Default::default();
        Ok(Self { settings: digest, pod_network: Mutex::new(Arc::new(found)), doubted, changed, confirmed })
    }

    pub fn pod_network(&self) -> Arc<PodNetwork> {
        lock(&self.pod_network).clone()
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Returns when a look-up has next succeeded.
    pub async fn confirmed(&self) {
        self.confirmed.notified().await;
    }

    /// A call has failed in a way that suggests an outage, or that what we looked up is gone.
    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    /// When a look-up fails, pods go on with the last one that worked.
    pub async fn follow(&self, context: &Context, health: &Health) -> Infallible {
        loop {
            sleep(SOONEST_REFRESH).await;
            let _ = timeout(REFRESH, self.doubted.notified()).await;
            let known = self.pod_network();
            let finder = Finder { neutron: &context.neutron, project: known.project.as_ref() };
            let mut backoff = Backoff::default();
            let fresh = loop {
                match finder.pod_network(&context.settings.pods).await {
                    Ok(fresh) => break fresh,
                    Err(error) => health.failing(SUBJECT, error),
                }
                backoff.sleep().await;
            };
            if fresh != *known {
                *lock(&self.pod_network) = Arc::new(fresh);
                self.changed.notify_one();
            }
            self.confirmed.notify_waiters();
            health.working(SUBJECT);
        }
    }

    /// Warns, once, about settings that are wrong but that pods can do without.
    pub async fn advise(&self, context: &Context) {
        let (pods, services) = (&context.settings.pods, &context.settings.services);
        let tell = |finding: Result<Option<Problem>, Error>| match finding {
            Ok(None) => {}
            Ok(Some(problem)) | Err(Error::Config(problem)) => warn!("{problem}"),
            Err(error) => warn!("A setting could not be checked. {error}"),
        };
        tell(Ok(plan::check_mtu(&pods.mtu_limit, &self.pod_network())));
        if let Some(reference) = &pods.router.value {
            tell(context.find::<Router>(reference, &pods.router.place).await.map(|_| None));
        }
        if let Some(reference) = &services.external_network.value {
            let place = &services.external_network.place;
            tell(context.find::<Network>(reference, place).await.map(|network| plan::check_external(&network, place)));
        }
        let ranges = context.published_service_ranges().await;
        let ranges = ranges.inspect_err(|error| debug!("The Service range is unknown. {error}")).unwrap_or_default();
        for reference in &services.subnets.value {
            let place = &services.subnets.place;
            tell(context.find(reference, place).await.map(|subnet| plan::check_service_range(&subnet, &ranges, place)));
        }
    }
}

impl Context {
    /// The resource that the option at `place` names.
    pub(super) async fn find<T: Named>(&self, reference: &str, place: &Place) -> Result<T, Error> {
        let network = self.topology.pod_network();
        Finder { neutron: &self.neutron, project: network.project.as_ref() }.find(reference, place).await
    }

    pub(super) async fn service_subnets(&self) -> Result<Vec<Subnet>, Error> {
        let option = &self.settings.services.subnets;
        try_join_all(option.value.iter().map(|reference| self.find(reference, &option.place))).await
    }

    /// Kubernetes before 1.33 publishes none.
    pub(super) async fn published_service_ranges(&self) -> Result<Vec<IpNet>, kubernetes::Error> {
        match self.cluster.list::<ServiceCidr>().await {
            Err(kubernetes::Error::NotFound(_)) => Ok(Vec::new()),
            listed => Ok(IpNet::aggregate(&listed?.into_iter().flat_map(|range| range.spec.cidrs).collect())),
        }
    }
}
