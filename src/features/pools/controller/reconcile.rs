//! Reconciles one pool: creates the KuryrPortPool, keeps its spec up to date, starts its jobs, and deletes it when it
//! is no longer needed. A pass never calls Neutron.

use std::time::Duration;

use crate::api::Object;
use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info};

use super::assessment::Assessment;
use super::capacity::Load;
use super::{PoolKey, PoolManager, PoolState};
use crate::api::ObjectKey;
use crate::api::kuryr_port_pool::{FINALIZER, KuryrPortPool};
use crate::api::membership::Shard;
use crate::api::pod_network::PodNetwork;
use crate::features::pools::plan::changes::PoolChanges;
use crate::features::pools::plan::class::empty_pool;
use crate::features::pools::plan::port_state::PortState;
use crate::features::pools::plan::sizing::Role;
use crate::framework::queue::Outcome;
use crate::runtime::{Backoff, lock};
use crate::shared::ports::controller::error::{PortCause, PortError, suggests_outdated_topology};
use crate::shared::ports::plan::activation::activation_timeout;

/// The delays before the next pass over a pool that is waiting for something that no watch reports.
const OFFER_INTERVAL: Duration = Duration::from_millis(25);
const SHORT_REQUEUE_INTERVAL: Duration = Duration::from_secs(1);
const LONG_REQUEUE_INTERVAL: Duration = Duration::from_secs(10);
/// A job that has lost a race with another write is repeated after this time.
const CONFLICT_DELAY: Duration = Duration::from_millis(200);

impl PoolManager<'_> {
    pub async fn reconcile_pool(&self, key: PoolKey) -> Outcome {
        let outcome =
            self.shards.while_owning(Shard::of_node(&key.node), Box::pin(self.try_reconcile_pool(&key))).await;
        match outcome {
            Some(Ok(outcome)) => outcome,
            Some(Err(error)) => Outcome::RequeueAfter(self.note_failure(&key, &error)),
            None => {
                self.count_foreign_pool(&key);
                Outcome::Done
            }
        }
    }

    /// Counts the pods of a pool that another controller owns, because they use the same addresses and quota.
    fn count_foreign_pool(&self, key: &PoolKey) {
        let Some(pool) = self.caches.pools.get(&key.object()) else {
            lock(&self.states).remove(key);
            return self.remove_load(key);
        };
        let in_use = self.view(&pool).count(PortState::InUse);
        let is_default = self.default_pool(&key.node).as_ref() == Some(key);
        let role = if is_default { Role::Default } else { Role::Special { pods: in_use } };
        self.update_load(&pool, role, Load { in_use, keeps_spares: true, ..Load::default() });
    }

    /// Reports the error, and returns for how long the pool starts no job.
    pub(super) fn note_failure(&self, key: &PoolKey, error: &PortError) -> Duration {
        if error.is_stale_read() {
            debug!("Pool {key} will be reconciled again. {error}");
            return self.with_state(key, |state| state.pause_for(|_| CONFLICT_DELAY));
        }
        if suggests_outdated_topology(error) {
            self.topology.invalidate();
        }
        self.report_error(key, error);
        self.with_state(key, |state| state.pause_for(|backoff| backoff.next_delay()))
    }

    fn report_error(&self, key: &PoolKey, error: &PortError) {
        self.with_state(key, |state| state.error = Some(error.warning_event()));
        if let Some(pool) = self.caches.pools.get(&key.object()) {
            self.clients.events.warn(pool.reference(), error.reason(), error.to_string(), error.request_id());
        }
        self.wake_waiting_pods(key);
        self.schedule_status_update(key);
    }

    async fn try_reconcile_pool(&self, key: &PoolKey) -> Result<Outcome, PortError> {
        let Some(pool) = self.caches.pools.get(&key.object()) else { return self.create_or_forget(key).await };
        let assessment = self.assess(key, &pool).await?;
        let Assessment { class, role, view, member_changes, inputs, plan, jobs, may_shrink } = &assessment;
        self.schedule_status_update(key);
        jobs.iter().for_each(|job| self.job_queues.push(key, *job));
        self.apply_changes(&pool, &[&member_changes[..], &plan.retire].concat()).await?;
        self.report_overdue_ports(key, &assessment);
        match class {
            Some(class) => self.store_network(&pool, class, *role == Role::Default).await?,
            None => self.wake_waiting_pods(key),
        }
        let awaits_offer = self.store_offer(&pool, class.as_ref()).await?;
        let has_unrecorded_claims = self.release_claims_of_ended_pods(&pool).await?;

        let is_unwanted = class.is_none() || (*role == Role::Special { pods: 0 } && inputs.size.max == 0);
        let is_at_rest = jobs.is_empty() && self.with_state(key, |state| state.jobs.running.is_empty());
        if let Some(remaining) = awaits_offer.then_some(OFFER_INTERVAL).or(self.with_state(key, |state| state.pause()))
        {
            return Ok(Outcome::RequeueAfter(remaining));
        }
        if is_unwanted && is_at_rest && pool.spec.ports.is_empty() {
            return self.delete_pool(key, &pool).await.map(|()| Outcome::Done);
        }
        let has_warming_ports = view.count(PortState::Warming) > 0;
        let has_undeletable_ports = self.with_state(key, |state| {
            state.shrink();
            if is_at_rest {
                state.note_success();
                // Keep showing that ports failed to warm up while their replacements are still being tried.
                state.error.take_if(|_| !has_warming_ports && *plan == PoolChanges::default());
            }
            !state.undeletable.is_empty()
        });
        let awaits_time = has_warming_ports || has_undeletable_ports || has_unrecorded_claims || *may_shrink;
        Ok(match () {
            () if plan.deferred => Outcome::RequeueAfter(SHORT_REQUEUE_INTERVAL),
            () if awaits_time || class.is_none() || pool.spec.request.is_some() => {
                Outcome::RequeueAfter(LONG_REQUEUE_INTERVAL)
            }
            () => Outcome::Done,
        })
    }

    fn report_overdue_ports(&self, key: &PoolKey, Assessment { view, inputs, .. }: &Assessment<'_>) {
        let Some(port) = inputs.overdue.iter().min().cloned() else { return };
        let waited = self.with_state(key, |state| {
            let rounds = state.failed_rounds;
            state.failed_rounds = rounds.saturating_add(1);
            activation_timeout(rounds).as_secs()
        });
        let cause = match view.pool.spec.parent {
            Some(_) => PortCause::SubportDown { port, waited },
            None => PortCause::PooledPortDown { port, host: view.pool.spec.neutron_host.to_string(), waited },
        };
        self.report_error(key, &PortError::Other(cause));
    }

    async fn delete_pool(&self, key: &PoolKey, pool: &KuryrPortPool) -> Result<(), PortError> {
        self.with_state(key, |state| state.is_being_deleted = true);
        let deleted = self.clients.kubernetes.finalize_and_delete(pool, FINALIZER).await;
        if deleted.is_ok() {
            self.caches.pools.catch_up_with_deletion(pool).await;
            info!("Pool {key} is gone");
        }
        self.with_state(key, |state| state.is_being_deleted = false);
        Ok(deleted?)
    }

    /// Handles a pool that does not exist. It is created if it is a default pool or if pods need it or are about to,
    /// and forgotten otherwise.
    async fn create_or_forget(&self, key: &PoolKey) -> Result<Outcome, PortError> {
        let defaults = self.topology.defaults();
        let (class, is_awaited, prepare_at) = self
            .with_state(key, |state| (state.class.as_deref().cloned(), !state.waiting.is_empty(), state.prepare_at));
        let upcoming = lock(&self.upcoming).get(key).map(|upcoming| upcoming.class.clone());
        let is_requested = is_awaited || upcoming.is_some();
        if let Some(remaining) = prepare_at.and_then(|at| at.checked_duration_since(Instant::now()))
            && !is_requested
        {
            return Ok(Outcome::RequeueAfter(remaining));
        }
        let is_needed =
            |class: &PodNetwork| is_awaited || (prepare_at.is_some() && self.pods_of_class(&key.node, class) > 0);
        let requested = class.filter(is_needed).or(upcoming);
        let default = defaults.default_network().and_then(|class| self.class_if_served(key, class));
        let settings = self.settings_digest(default.is_some());
        let class = default.or_else(|| self.class_if_served(key, &requested?));
        match class.zip(self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(&key.node))) {
            Some((class, node)) => {
                let mut pool = empty_pool(&key.name, &node, &class, settings, &self.clients.cluster_id);
                pool.spec.offer = self.offer_for(&class, None).filter(|_| !self.is_too_early_for_offer(&class));
                let created = self.clients.kubernetes.create(&pool).await?;
                self.with_state(key, |state| state.jobs.is_new = true);
                self.caches.pools.catch_up_with(&created).await;
                info!("Node {} has the pool {key}", key.node);
            }
            None => {
                self.wake_waiting_pods(key);
                self.remove_load(key);
                // The waiting pods will ask again, and must then count as newly waiting.
                lock(&self.states).remove(key);
            }
        }
        Ok(Outcome::Done)
    }

    /// Only the default pool stores the digest, because only its network follows from `kuryr.conf` alone.
    fn settings_digest(&self, is_default: bool) -> &str {
        if is_default { &self.topology.digest } else { "" }
    }

    /// Keeps the pool's copy of the network up to date. A controller that starts while Neutron is down relies on that
    /// copy.
    async fn store_network(&self, pool: &KuryrPortPool, class: &PodNetwork, is_default: bool) -> Result<(), PortError> {
        let settings = self.settings_digest(is_default);
        if pool.spec.network.as_ref() != Some(class) || pool.spec.settings != settings {
            let changes = json!({"spec": {"network": class, "settings": settings}});
            self.caches.pools.catch_up_with(&self.clients.kubernetes.update(pool, changes).await?).await;
        }
        Ok(())
    }
}

impl PoolState {
    /// Returns for how much longer the pool starts no job, after an error.
    pub(super) fn pause(&self) -> Option<Duration> {
        self.backoff.as_ref()?.0.checked_duration_since(Instant::now())
    }

    /// Jobs that fail at the same time count as one failure.
    fn pause_for(&mut self, delay: impl FnOnce(&mut Backoff) -> Duration) -> Duration {
        self.pause().unwrap_or_else(|| {
            let mut backoff = self.backoff.take().map(|last| last.1).unwrap_or_default();
            let pause = delay(&mut backoff);
            self.backoff = Some((Instant::now() + pause, backoff).into());
            pause
        })
    }

    pub(super) fn note_success(&mut self) {
        if self.pause().is_none() {
            self.backoff = None;
            self.error.take_if(|_| self.failed_rounds == 0);
        }
    }
}
