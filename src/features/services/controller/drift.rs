//! Detects changes that others have made in OpenStack. Octavia has no watch, so we periodically list the load balancers
//! and floating IPs. The lists also show whether the collector has orphans to delete.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;

use tracing::debug;

use super::{LastFetch, ServiceReconciler, ServiceState};
use crate::api::ObjectKey;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::neutron::FloatingIp;
use crate::api::octavia::LoadBalancer;
use crate::features::services::plan::draining::is_for_draining;
use crate::features::services::plan::ownership::{is_orphan, service_of};
use crate::framework::resync::Resync;
use crate::runtime::lock;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::topology::plan::projects::ProjectResource;

/// Some changes do not show in the list of load balancers, so each round also fetches this many in full, in rotation.
const FULL_FETCHES_PER_ROUND: usize = 10;
/// How many complete load balancers stay in memory. A change to one of the others begins with a fetch.
const REMEMBERED_LOAD_BALANCERS: usize = 500;

/// Forgets the fetched copies of complete load balancers, except for the `kept` that were complete most recently.
fn forget_oldest<'a>(states: impl Iterator<Item = &'a mut ServiceState>, kept: usize) {
    let mut complete = Vec::from_iter(states.filter(|state| matches!(state.last_fetch, Some(LastFetch::Current(_)))));
    complete.sort_by_key(|state| state.completed_at);
    complete.into_iter().rev().skip(kept).for_each(|state| state.last_fetch = None);
}

impl ServiceReconciler<'_> {
    pub(super) async fn run_drift_checks(&self) -> Infallible {
        let mut offset = 0;
        let mut resync = Resync::every(self.settings.drift_interval);
        loop {
            resync.wait().await;
            forget_oldest(lock(&self.states).values_mut(), REMEMBERED_LOAD_BALANCERS);
            if self.capabilities().is_none() {
                continue;
            }
            // Read the cache before listing, so that everything these objects refer to already existed when the lists
            // were made.
            let mut kuryr_lbs = self.caches.kuryr_load_balancers.all();
            kuryr_lbs.sort_by_key(|kuryr_lb| kuryr_lb.key());
            kuryr_lbs.retain(|kuryr_lb| kuryr_lb.status.settled.is_some() && self.shards.owns(kuryr_lb.shard()));
            if let Err(error) =
                self.check_load_balancers(&kuryr_lbs).await.and(self.check_floating_ips(&kuryr_lbs).await)
            {
                debug!("The search for drift will be repeated. {error}");
                self.rediscover.notify_one();
                continue;
            }
            offset = if offset < kuryr_lbs.len() { offset } else { 0 };
            kuryr_lbs
                .iter()
                .skip(offset)
                .take(FULL_FETCHES_PER_ROUND)
                .for_each(|kuryr_lb| self.invalidate(kuryr_lb.key()));
            offset += FULL_FETCHES_PER_ROUND;
        }
    }

    async fn check_load_balancers(&self, settled: &[Arc<KuryrLoadBalancer>]) -> Result<(), LoadBalancerError> {
        let project = self.topology.project_filter(ProjectResource::LoadBalancer);
        let filter = project.as_deref().map(|id| ("project_id", id));
        let found = self.clients.octavia.list::<LoadBalancer>(filter.as_slice()).await?;
        let versions: HashMap<_, _> = found.iter().map(|balancer| (&balancer.id, balancer.version())).collect();
        for kuryr_lb in settled {
            if kuryr_lb.load_balancer_id().and_then(|id| versions.get(id))
                != kuryr_lb.status.settled.as_ref().map(|it| &it.octavia)
            {
                self.invalidate(kuryr_lb.key());
            }
        }
        let kuryr_lbs = self.caches.kuryr_load_balancers.all();
        let named: HashSet<_> = kuryr_lbs.iter().filter_map(|kuryr_lb| kuryr_lb.load_balancer_id()).collect();
        if found.iter().any(|it| !named.contains(&it.id) && self.suspected_orphan(it).is_some()) {
            self.wakeups.orphan_suspected.notify_one();
        }
        if found.iter().any(|it| is_for_draining(it, &self.clients.cluster_id)) {
            self.draining.needs_cleanup.notify_one();
        }
        Ok(())
    }

    /// Returns the UID and name of the Service that the load balancer was created for, if the caches suggest that the
    /// Service no longer uses it.
    fn suspected_orphan(&self, balancer: &LoadBalancer) -> Option<(String, ObjectKey)> {
        let uid = service_of(balancer.mark(), &self.clients.cluster_id).filter(|_| !balancer.state.is_pending())?;
        let key = ObjectKey::parse(&balancer.name)?;
        let service = self.services.get(&key);
        let kuryr_lb = self.cached_kuryr_lb(&key);
        is_orphan(
            &balancer.id,
            &uid,
            service.as_deref(),
            kuryr_lb.as_deref(),
            self.settings.services.load_balancer_use(),
        )
        .then_some((uid, key))
    }

    /// Deletes the load balancer if the API server confirms that it is an orphan. This is for one that holds the
    /// cluster IP of a new Service, which cannot wait for the collector.
    pub(super) async fn delete_if_orphan(&self, balancer: &LoadBalancer) -> Result<(), LoadBalancerError> {
        // Search all KuryrLoadBalancers by id, because someone may have renamed the load balancer.
        let is_named = self
            .caches
            .kuryr_load_balancers
            .all()
            .iter()
            .any(|kuryr_lb| kuryr_lb.load_balancer_id() == Some(&balancer.id));
        let Some((uid, key)) = self.suspected_orphan(balancer).filter(|_| !is_named) else { return Ok(()) };
        let (service, kuryr_lb) =
            tokio::try_join!(self.clients.kubernetes.get(&key), self.clients.kubernetes.get(&key))?;
        if is_orphan(
            &balancer.id,
            &uid,
            service.as_ref(),
            kuryr_lb.as_ref(),
            self.settings.services.load_balancer_use(),
        ) {
            self.delete_load_balancer(balancer, "no Service uses it").await?;
        }
        Ok(())
    }

    async fn check_floating_ips(&self, settled: &[Arc<KuryrLoadBalancer>]) -> Result<(), LoadBalancerError> {
        let with_floating_ip = || settled.iter().filter_map(|kuryr_lb| Some((kuryr_lb, kuryr_lb.own_floating_ip()?)));
        // The collector's own passes find orphans too, so those alone are not worth a call.
        if with_floating_ip().next().is_none() {
            return Ok(());
        }
        let project = self.topology.project_filter(ProjectResource::LoadBalancer);
        let filter = project.as_deref().map(|id| ("project_id", id));
        let found = self.clients.neutron.list::<FloatingIp>(filter.as_slice()).await?;
        for (kuryr_lb, recorded) in with_floating_ip() {
            let port = found.iter().find(|ip| ip.id == recorded.ip_id).and_then(|ip| ip.port_id.as_ref());
            let is_attached =
                port.map(|id| id.as_str()) == kuryr_lb.status.loadbalancer.as_ref().map(|it| &*it.port_id);
            if is_attached == kuryr_lb.status.is_detached {
                self.invalidate(kuryr_lb.key());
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;
    use tokio::time::Instant;

    use super::*;
    use crate::api::octavia::{EarlierTree, LoadBalancerTree};

    #[test]
    fn only_the_oldest_complete_load_balancers_are_forgotten() {
        let fields = json!({
            "id": "lb", "provisioning_status": "ACTIVE", "admin_state_up": true, "project_id": "p", "provider": "ovn",
        });
        let tree = LoadBalancerTree { load_balancer: crate::testing::from(fields), listeners: vec![], pools: vec![] };
        let state = |second, last_fetch| ServiceState {
            last_fetch: Some(last_fetch),
            completed_at: Some(Instant::now() + Duration::from_secs(second)),
            ..ServiceState::default()
        };
        let complete = |second| state(second, LastFetch::Current(tree.clone()));
        let changing = state(0, LastFetch::BeforeCall(EarlierTree { tree: tree.clone(), changed_pool: None }));
        let mut states = [complete(30), complete(10), changing, complete(20)];
        forget_oldest(states.iter_mut(), 2);
        assert_eq!(states.map(|state| state.last_fetch.is_some()), [true, false, true, true]);
    }
}
