//! Octavia has no watch. One list tells which balancers somebody has changed, and whether
//! the collector has work.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;

use tracing::debug;

use super::ServiceReconciler;
use crate::api::ObjectKey;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::neutron::FloatingIp;
use crate::api::octavia::LoadBalancer;
use crate::features::services::plan::ownership::{is_orphan, service_of};
use crate::framework::resync::Resync;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::topology::plan::projects::Asset;

/// A change that leaves no trace on the balancer itself is found by looking at a few in full, in turn.
const FULL_LOOKS_PER_ROUND: usize = 10;

impl ServiceReconciler<'_> {
    pub(super) async fn run_drift_checks(&self) -> Infallible {
        let mut turn = 0;
        let mut resync = Resync::every(self.settings.drift_interval);
        loop {
            resync.wait().await;
            if self.capabilities().is_none() {
                continue;
            }
            // From before the lists, so that whatever a record names is older than they are.
            let mut records = self.caches.kuryr_load_balancers.all();
            records.sort_by_key(|record| record.key());
            records.retain(|record| record.status.settled.is_some() && self.shards.has(record.shard()));
            if let Err(error) = self.check_balancers(&records).await.and(self.check_floating_ips(&records).await) {
                debug!("The search for drift will be repeated. {error}");
                self.resurvey.notify_one();
                continue;
            }
            turn = if turn < records.len() { turn } else { 0 };
            records.iter().skip(turn).take(FULL_LOOKS_PER_ROUND).for_each(|record| self.invalidate(record.key()));
            turn += FULL_LOOKS_PER_ROUND;
        }
    }

    async fn check_balancers(&self, settled: &[Arc<KuryrLoadBalancer>]) -> Result<(), LoadBalancerError> {
        let project = self.topology.project_filter(Asset::Balancer);
        let filter = project.as_deref().map(|id| ("project_id", id));
        let found = self.clients.octavia.list::<LoadBalancer>(filter.as_slice()).await?;
        let versions: HashMap<_, _> = found.iter().map(|balancer| (&balancer.id, balancer.version())).collect();
        for record in settled {
            if record.balancer_id().and_then(|id| versions.get(id))
                != record.status.settled.as_ref().map(|it| &it.octavia)
            {
                self.invalidate(record.key());
            }
        }
        let records = self.caches.kuryr_load_balancers.all();
        let named: HashSet<_> = records.iter().filter_map(|record| record.balancer_id()).collect();
        if found.iter().any(|it| !named.contains(&it.id) && self.suspected_orphan(it).is_some()) {
            self.wakeups.orphan_suspected.notify_one();
        }
        Ok(())
    }

    /// The UID and name of the Service for which we made it, if the caches say that this has no use for it.
    fn suspected_orphan(&self, balancer: &LoadBalancer) -> Option<(String, ObjectKey)> {
        let uid = service_of(balancer.mark(), &self.clients.cluster_id).filter(|_| !balancer.state.is_pending())?;
        let key = ObjectKey::parse(&balancer.name)?;
        let service = self.services.get(&key);
        let record = self.record(&key);
        is_orphan(&balancer.id, &uid, service.as_deref(), record.as_deref()).then_some((uid, key))
    }

    /// For one that holds an address which a new Service needs, and so cannot wait for the collector.
    pub(super) async fn delete_if_orphan(&self, balancer: &LoadBalancer) -> Result<(), LoadBalancerError> {
        // Somebody may have renamed it.
        let is_named =
            self.caches.kuryr_load_balancers.all().iter().any(|record| record.balancer_id() == Some(&balancer.id));
        let Some((uid, key)) = self.suspected_orphan(balancer).filter(|_| !is_named) else { return Ok(()) };
        let (service, record) = tokio::try_join!(self.clients.kubernetes.get(&key), self.clients.kubernetes.get(&key))?;
        if is_orphan(&balancer.id, &uid, service.as_ref(), record.as_ref()) {
            self.delete_balancer(balancer, "no Service uses it").await?;
        }
        Ok(())
    }

    async fn check_floating_ips(&self, settled: &[Arc<KuryrLoadBalancer>]) -> Result<(), LoadBalancerError> {
        let with_one = || settled.iter().filter_map(|record| Some((record, record.status.public_ip.as_ref()?)));
        if self.settings.services.external_network.value.is_none() && with_one().next().is_none() {
            return Ok(());
        }
        let project = self.topology.project_filter(Asset::Balancer);
        let filter = project.as_deref().map(|id| ("project_id", id));
        let found = self.clients.neutron.list::<FloatingIp>(filter.as_slice()).await?;
        for (record, recorded) in with_one() {
            let port = found.iter().find(|ip| ip.id == recorded.ip_id).and_then(|ip| ip.port_id.as_ref());
            let is_attached = port.map(|id| id.as_str()) == record.status.loadbalancer.as_ref().map(|it| &*it.port_id);
            if is_attached == record.status.is_detached {
                self.invalidate(record.key());
            }
        }
        let services = self.services.all();
        let uids: HashSet<_> = services.iter().map(|service| service.uid()).collect();
        let idle = found.iter().filter(|ip| ip.port_id.is_none());
        if idle.filter_map(|ip| service_of(ip.mark(), &self.clients.cluster_id)).any(|uid| !uids.contains(&*uid)) {
            self.wakeups.orphan_suspected.notify_one();
        }
        Ok(())
    }
}
