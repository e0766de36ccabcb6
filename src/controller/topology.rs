//! Looks up the resources that `kuryr.conf` names, and keeps doing so: it is also how we know that OpenStack is up.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ipnet::IpNet;
use kube::api::ObjectMeta;
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use super::Context;
use crate::config::{Place, Pods, Problem};
use crate::model::neutron::{Named, Network, Router, SecurityGroup, Subnet};
use crate::model::{Id, api_resource};
use crate::openstack::{Error, Neutron, Session};
use crate::plan::pod_network::PodNetwork;
use crate::plan::topology as plan;
use crate::runtime::{Backoff, Health, lock};

const SUBJECT: &str = "OpenStack";
const REFRESH: Duration = Duration::from_secs(60);
const SOONEST_REFRESH: Duration = Duration::from_secs(3);

pub struct Topology {
    pod_network: Mutex<Arc<PodNetwork>>,
    doubted: Notify,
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
        // Neutron refuses a list that holds a group twice, as it would if named once by id and once by name.
        security_groups.sort();
        security_groups.dedup();
        Ok(PodNetwork { project: self.project.cloned(), network, subnets, security_groups })
    }
}

impl Topology {
    /// Waits while OpenStack is down. Fails if it is up and the configuration does not fit it.
    pub async fn discover(session: &Session, neutron: &Neutron, pods: &Pods, health: &Health) -> Result<Self, Problem> {
        let attempt = async || {
            let project = session.find_project(&pods.project).await?;
            Finder { neutron, project: project.as_ref() }.pod_network(pods).await
        };
        let mut backoff = Backoff::default();
        loop {
            match attempt().await {
                Ok(found) => {
                    health.working(SUBJECT);
                    let cidrs: Vec<_> = found.subnets.iter().map(|subnet| subnet.cidr.to_string()).collect();
                    info!("Pods get addresses in {} on network {}", cidrs.join(" and "), found.network.identity.id);
                    return Ok(Self { pod_network: Mutex::new(Arc::new(found)), doubted: Notify::new() });
                }
                Err(Error::Config(problem)) => return Err(problem),
                Err(error) => health.failing(SUBJECT, error),
            }
            backoff.sleep().await;
        }
    }

    pub fn pod_network(&self) -> Arc<PodNetwork> {
        lock(&self.pod_network).clone()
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
            *lock(&self.pod_network) = Arc::new(fresh);
            health.working(SUBJECT);
        }
    }

    /// Warns, once, about settings that are wrong but that pods can do without.
    pub async fn advise(&self, context: &Context) {
        let (pods, services) = (&context.settings.pods, &context.settings.services);
        let known = self.pod_network();
        let finder = Finder { neutron: &context.neutron, project: known.project.as_ref() };
        let tell = |finding: Result<Option<Problem>, Error>| match finding {
            Ok(None) => {}
            Ok(Some(problem)) | Err(Error::Config(problem)) => warn!("{problem}"),
            Err(error) => warn!("A setting could not be checked. {error}"),
        };
        tell(Ok(plan::check_mtu(&pods.mtu_limit, &known.network)));
        if let Some(reference) = &pods.router.value {
            tell(finder.find::<Router>(reference, &pods.router.place).await.map(|_| None));
        }
        if let Some(reference) = &services.external_network.value {
            let place = &services.external_network.place;
            tell(finder.find::<Network>(reference, place).await.map(|network| plan::check_external(&network, place)));
        }
        let ranges = context.cluster.list::<ServiceCidr>().await;
        // Kubernetes before 1.33 does not publish its range.
        let ranges = ranges.inspect_err(|error| debug!("The Service range is unknown. {error}")).unwrap_or_default();
        let ranges: Vec<_> = ranges.into_iter().flat_map(|range| range.spec.cidrs).collect();
        for reference in &services.subnets.value {
            let place = &services.subnets.place;
            tell(finder.find(reference, place).await.map(|subnet| plan::check_service_range(&subnet, &ranges, place)));
        }
    }
}
