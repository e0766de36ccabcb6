//! Discovers what Octavia and Neutron offer to Services, and refreshes that periodically. Pods never wait for it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use super::ServiceReconciler;
use crate::api::neutron::{PortRange, SecurityGroupRule};
use crate::clients::openstack::Error;
use crate::config::Problem;
use crate::features::services::plan::capabilities::{Capabilities, describe_outage};
use crate::framework::resync::{MIN_RESYNC_INTERVAL, Resync};
use crate::runtime::{Backoff, lock};
use crate::shared::load_balancer::controller::find_provider;

const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
/// A bad setting is retried slowly, because each check for Octavia in the catalog costs a login to Keystone.
const BAD_SETTING_RETRY_INTERVAL: Duration = Duration::from_secs(60);
const HANDLER_DISABLED: &str = "Load balancers no longer follow their Services, since [kubernetes] enabled_handlers lacks \
                        service. Add it, or run `kubectl delete kuryrloadbalancers -A --all`.";

#[derive(Default)]
pub struct Discovery {
    /// The result of the last successful attempt.
    capabilities: Option<Arc<Capabilities>>,
    /// Why the last attempt failed, if it did.
    error: Option<String>,
}

impl ServiceReconciler<'_> {
    pub(super) fn capabilities(&self) -> Option<Arc<Capabilities>> {
        lock(&self.discovery).capabilities.clone()
    }

    /// Whether Octavia has been looked for, and has never been found.
    pub(super) fn lacks_octavia(&self) -> bool {
        let discovery = lock(&self.discovery);
        discovery.error.is_some() && discovery.capabilities.is_none()
    }

    /// Describes the problem that affects all Services, if there is one.
    pub fn problem(&self) -> Option<String> {
        if !self.is_enabled() {
            return (self.caches.kuryr_load_balancers.count() > 0).then(|| HANDLER_DISABLED.into());
        }
        let discovery = lock(&self.discovery);
        let error = discovery.error.as_deref()?;
        let nodes = self.caches.kuryr_nodes.all();
        describe_outage(error, discovery.capabilities.is_some(), nodes.iter().any(|node| node.serves_services()))
    }

    pub(super) async fn run_discovery(&self) -> Infallible {
        let mut backoff = Backoff::default();
        let mut resync = Resync::every(REFRESH_INTERVAL);
        loop {
            let pause = match self.discover_capabilities().await {
                Ok((capabilities, warning)) => {
                    let capabilities = Arc::new(capabilities);
                    let known = std::mem::replace(
                        &mut *lock(&self.discovery),
                        Discovery { capabilities: Some(capabilities.clone()), error: None },
                    );
                    if known.capabilities.as_ref() != Some(&capabilities) {
                        info!("Services get load balancers from the provider {}", capabilities.provider.name);
                        warning.inspect(|problem| warn!("{problem}"));
                        self.enqueue_matching(|_| true);
                    }
                    backoff = Backoff::default();
                    resync.wait_or(self.rediscover.notified()).await;
                    continue;
                }
                Err(error) => {
                    lock(&self.discovery).error = Some(error.to_string());
                    if matches!(error, Error::Config(_)) {
                        BAD_SETTING_RETRY_INTERVAL
                    } else {
                        backoff.next_delay().max(MIN_RESYNC_INTERVAL)
                    }
                }
            };
            sleep(pause).await;
        }
    }

    async fn discover_capabilities(&self) -> Result<(Capabilities, Option<Problem>), Error> {
        let settings = &self.settings.services;
        if settings.subnets.value.is_empty() {
            let remedy = "Name the subnet that holds the cluster IPs";
            return Err(settings.subnets.place.problem("it is not set, so there are no load balancers", remedy).into());
        }
        let kuryr_lbs = self.caches.kuryr_load_balancers.all();
        let in_use = kuryr_lbs.iter().map(|it| it.provider());
        let (provider, warning) = find_provider(&self.clients.octavia, &settings.balancers, in_use).await?;
        let subnets = self.topology.service_subnets().await?.into_iter().map(|it| (it.identity.id, it.cidr)).collect();
        let external = match self.topology.find_external().await {
            Err(Error::Config(problem)) => Err(problem.to_string()),
            found => Ok(found?),
        };
        let groups = &self.topology.defaults().security_groups;
        let rules: Vec<SecurityGroupRule> = self.clients.neutron.list_any("security_group_id", groups).await?;
        let open_pod_ports = PortRange::open_to_all(rules.iter().map(|it| &it.rule));
        Ok((Capabilities { provider, subnets, open_pod_ports, external }, warning))
    }
}
