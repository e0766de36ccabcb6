//! Finds out what Octavia offers, and keeps doing so. Pods never wait for this.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Balancers;
use crate::config::Problem;

use crate::openstack::Error;
use crate::plan::balancers::ground::{Ground, verdict};

use crate::runtime::{Backoff, lock};

const REFRESH: Duration = Duration::from_secs(300);
const SOONEST_REFRESH: Duration = Duration::from_secs(3);
/// Learning that the catalog still has no Octavia costs a login.
const AFTER_BAD_SETTING: Duration = Duration::from_secs(60);
const UNTENDED: &str = "Load balancers no longer follow their Services, since [kubernetes] enabled_handlers lacks \
                        service. Add it, or run `kubectl delete kuryrloadbalancers -A --all`.";

#[derive(Default)]
pub struct Survey {
    /// The last that was found.
    ground: Option<Arc<Ground>>,
    /// Why the last attempt failed.
    trouble: Option<String>,
}

impl Balancers<'_> {
    pub(super) fn ground(&self) -> Option<Arc<Ground>> {
        lock(&self.survey).ground.clone()
    }

    /// What ails Services, if anything.
    pub fn verdict(&self) -> Option<String> {
        if !self.is_enabled() {
            return (self.context.balancer_records.count() > 0).then(|| UNTENDED.into());
        }
        let survey = lock(&self.survey);
        let trouble = survey.trouble.as_deref()?;
        verdict(trouble, survey.ground.is_some(), self.context.nodes.all().iter().any(|node| node.uses_kube_proxy()))
    }

    pub(super) async fn keep_surveying(&self) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let pause = match self.find_ground().await {
                Ok((ground, warning)) => {
                    let ground = Arc::new(ground);
                    let known = std::mem::replace(
                        &mut *lock(&self.survey),
                        Survey { ground: Some(ground.clone()), trouble: None },
                    );
                    if known.ground.as_ref() != Some(&ground) {
                        info!("Services get load balancers from the provider {}", ground.provider.name);
                        warning.inspect(|problem| warn!("{problem}"));
                        self.review(|_| true);
                    }
                    backoff = Backoff::default();
                    sleep(SOONEST_REFRESH).await;
                    let _ = timeout(REFRESH, self.resurvey.notified()).await;
                    continue;
                }
                Err(error) => {
                    lock(&self.survey).trouble = Some(error.to_string());
                    if matches!(error, Error::Config(_)) {
                        AFTER_BAD_SETTING
                    } else {
                        backoff.pause().max(SOONEST_REFRESH)
                    }
                }
            };
            sleep(pause).await;
        }
    }

    async fn find_ground(&self) -> Result<(Ground, Option<Problem>), Error> {
        let (context, settings) = (self.context, &self.context.settings.services);
        if settings.subnets.value.is_empty() {
            let cure = "Name the subnet that holds the cluster IPs";
            return Err(settings.subnets.place.problem("it is not set, so there are no load balancers", cure).into());
        }
        let records = context.balancer_records.all();
        let in_use = records.iter().map(|it| it.provider());
        let (provider, warning) = context.octavia.provider(&settings.balancers, in_use).await?;
        let subnets = context.service_subnets().await?.into_iter().map(|it| (it.identity.id, it.cidr)).collect();
        let external = match context.find_external().await {
            Err(Error::Config(problem)) => Err(problem.to_string()),
            found => Ok(found?),
        };
        Ok((Ground { provider, subnets, external }, warning))
    }
}
