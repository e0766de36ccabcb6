//! Octavia has no watch. One list tells which balancers somebody has changed, and which nothing accounts for.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use tokio::time::sleep;
use tracing::{debug, info};

use super::{Balancers, Trouble};
use crate::model::ObjectKey;
use crate::model::kuryr_balancer::KuryrLoadBalancer;
use crate::model::neutron::FloatingIp;
use crate::model::octavia::LoadBalancer;
use crate::model::service::Service;
use crate::plan::balancers::ownership::service_of;
use crate::plan::projects::Asset;

/// A change that leaves no trace on the balancer itself is found by looking at a few in full, in turn.
const FULL_LOOKS_PER_ROUND: usize = 10;
const DELETIONS_PER_ROUND: usize = 20;

impl Balancers<'_> {
    pub(super) async fn keep_checking_drift(&self) -> Infallible {
        let mut turn = 0;
        loop {
            sleep(self.context.settings.services.balancers.drift_interval).await;
            if self.ground().is_none() {
                continue;
            }
            // From before the lists, so that whatever a record names is older than they are.
            let mut records = self.context.balancers.all();
            records.sort_by_key(|record| record.key());
            records.retain(|record| record.status.settled.is_some());
            if let Err(trouble) = self.check_balancers(&records).await.and(self.check_floating_ips(&records).await) {
                debug!("The search for drift will be repeated. {trouble}");
                self.resurvey.notify_one();
                continue;
            }
            turn = if turn < records.len() { turn } else { 0 };
            records.iter().skip(turn).take(FULL_LOOKS_PER_ROUND).for_each(|record| self.doubt(record.key()));
            turn += FULL_LOOKS_PER_ROUND;
        }
    }

    async fn check_balancers(&self, settled: &[Arc<KuryrLoadBalancer>]) -> Result<(), Trouble> {
        let project = self.context.project_filter(Asset::Balancer);
        let filter = project.as_deref().map(|id| ("project_id", id));
        let found = self.context.octavia.list::<LoadBalancer>(filter.as_slice()).await?;
        let versions: HashMap<_, _> = found.iter().map(|balancer| (&balancer.id, balancer.version())).collect();
        for record in settled {
            if record.balancer_id().and_then(|id| versions.get(id))
                != record.status.settled.as_ref().map(|it| &it.octavia)
            {
                self.doubt(record.key());
            }
        }
        let mut deleted = 0;
        for balancer in &found {
            if deleted < DELETIONS_PER_ROUND && self.delete_if_stray(balancer).await? {
                deleted += 1;
            }
        }
        Ok(())
    }

    /// One of ours whose Service is gone, or has another: from a create call that was answered too late, or a record
    /// that was removed by force.
    pub(super) async fn delete_if_stray(&self, balancer: &LoadBalancer) -> Result<bool, Trouble> {
        let uid = service_of(balancer.mark(), &self.context.cluster_id).filter(|_| !balancer.state.is_pending());
        let Some((uid, key)) = uid.zip(ObjectKey::parse(&balancer.name)) else { return Ok(false) };
        let is_stray = |service: Option<&Service>, record: Option<&KuryrLoadBalancer>| match record
            .filter(|record| record.spec.service_uid == uid)
        {
            Some(record) => record.status.settled.is_some() && record.balancer_id() != Some(&balancer.id),
            None => !service.is_some_and(|service| service.uid() == uid && service.needs_balancer()),
        };
        // Somebody may have renamed it.
        let is_named = || self.context.balancers.all().iter().any(|record| record.balancer_id() == Some(&balancer.id));
        if !is_stray(self.services.get(&key).as_deref(), self.record(&key).as_deref()) || is_named() {
            return Ok(false);
        }
        let (service, record) = tokio::try_join!(self.context.cluster.get(&key), self.context.cluster.get(&key))?;
        let is_stray = is_stray(service.as_ref(), record.as_ref());
        if is_stray {
            self.delete_balancer(balancer, "no Service uses it").await?;
        }
        Ok(is_stray)
    }

    async fn check_floating_ips(&self, settled: &[Arc<KuryrLoadBalancer>]) -> Result<(), Trouble> {
        let with_one = || settled.iter().filter_map(|record| Some((record, record.status.public_ip.as_ref()?)));
        if self.context.settings.services.external_network.value.is_none() && with_one().next().is_none() {
            return Ok(());
        }
        let project = self.context.project_filter(Asset::Balancer);
        let filter = project.as_deref().map(|id| ("project_id", id));
        let found = self.context.neutron.list::<FloatingIp>(filter.as_slice()).await?;
        for (record, recorded) in with_one() {
            let port = found.iter().find(|ip| ip.id == recorded.ip_id).and_then(|ip| ip.port_id.as_ref());
            if port.map(|id| id.as_str()) != record.status.loadbalancer.as_ref().map(|it| &*it.port_id) {
                self.doubt(record.key());
            }
        }
        let owner = |ip: &FloatingIp| service_of(ip.mark(), &self.context.cluster_id);
        let mut idle: Vec<_> = found.iter().filter(|ip| ip.port_id.is_none() && owner(ip).is_some()).collect();
        if !idle.is_empty() {
            // Not from the cache, which may lag.
            let services = self.context.cluster.list::<Service>().await?;
            idle.retain(|ip| services.iter().all(|service| Some(service.uid()) != owner(ip).as_deref()));
        }
        for ip in idle.into_iter().take(DELETIONS_PER_ROUND) {
            self.context.neutron.delete::<FloatingIp>(&ip.id).await?;
            info!("Deleted floating IP {}, which no Service uses ({})", ip.floating_ip_address, ip.description);
        }
        Ok(())
    }
}
