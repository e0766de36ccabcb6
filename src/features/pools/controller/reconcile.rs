//! Reconciles one pool: creates the KuryrPortPool, grows or shrinks it, and deletes it when it is no longer needed.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use kube::Resource;
use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info};

use super::{PoolKey, PoolManager, PoolState};
use crate::api::kuryr_port_pool::{FINALIZER, KuryrPortPool};
use crate::api::membership::Shard;
use crate::api::pod_network::PodNetwork;
use crate::api::{Id, ObjectKey};
use crate::features::pools::plan::changes::{PoolChanges, PoolInputs, plan_changes};
use crate::features::pools::plan::class::empty_pool;
use crate::features::pools::plan::port_state::{PoolView, PortState};
use crate::features::pools::plan::sizing::{Demand, Role, Size, size};
use crate::framework::queue::Outcome;
use crate::runtime::{clock, lock};
use crate::shared::ports::controller::error::{PortCause, PortError, suggests_outdated_topology};
use crate::shared::ports::plan::activation::activation_timeout;

/// The longest that a refill is postponed in favour of pods. A limit is needed because some pod may always be waiting,
/// or may never start.
const MAX_REFILL_DELAY: Duration = Duration::from_secs(20);
/// The delays before the next pass over a pool that is waiting for something that no watch reports.
const SHORT_REQUEUE_INTERVAL: Duration = Duration::from_secs(1);
const LONG_REQUEUE_INTERVAL: Duration = Duration::from_secs(10);

impl PoolManager<'_> {
    pub async fn reconcile_pool(&self, key: PoolKey) -> Outcome {
        let outcome =
            self.shards.while_owning(Shard::of_node(&key.node), Box::pin(self.reconcile_own_pool(key.clone()))).await;
        outcome.unwrap_or_else(|| {
            self.count_foreign_pool(&key);
            Outcome::Done
        })
    }

    /// Counts the pods of a pool that another controller owns, because they use the same addresses and quota.
    fn count_foreign_pool(&self, key: &PoolKey) {
        let Some(pool) = self.caches.pools.get(&key.object()) else {
            lock(&self.states).remove(key);
            return self.remove_load(key);
        };
        self.update_load(&pool, Role::Default, (self.view(&pool).count(PortState::InUse), 0));
    }

    async fn reconcile_own_pool(&self, key: PoolKey) -> Outcome {
        let error = match self.try_reconcile_pool(&key).await {
            Ok(outcome) => return outcome,
            Err(error) if error.is_stale_read() => {
                debug!("Pool {key} will be reconciled again. {error}");
                return Outcome::Failed;
            }
            Err(error) => error,
        };
        if suggests_outdated_topology(&error) {
            self.topology.invalidate();
        }
        self.report_error(&key, &error);
        self.with_state(&key, |state| {
            let mut backoff = state.backoff.take().map(|(_, backoff)| backoff).unwrap_or_default();
            let pause = backoff.next_delay();
            state.backoff = Some((Instant::now() + pause, backoff));
            Outcome::RequeueAfter(pause)
        })
    }

    fn report_error(&self, key: &PoolKey, error: &PortError) {
        self.with_state(key, |state| state.error = Some(error.warning_event()));
        if let Some(pool) = self.caches.pools.get(&key.object()) {
            self.clients.events.warn(pool.object_ref(&()), error.reason(), error.to_string(), error.request_id());
        }
        self.wake_waiting_pods(key);
        self.schedule_status_update(key);
    }

    async fn try_reconcile_pool(&self, key: &PoolKey) -> Result<Outcome, PortError> {
        let Some(pool) = self.caches.pools.get(&key.object()) else {
            return self.create_or_forget(key).await.map(|()| Outcome::Done);
        };
        let class = self.served_class(&pool);
        let is_default = self.default_pool(&key.node).as_ref() == Some(key);
        let is_serving = class.is_some();
        match &class {
            Some(class) => self.store_network(&pool, class, is_default).await?,
            None => self.wake_waiting_pods(key),
        }
        let node_is_gone = self.caches.is_node_lost(&self.clients.kubernetes, &key.node).await?;

        let view = self.view(&pool);
        let has_pods = view.in_state(PortState::InUse).any(|(_, port)| !port.retire);
        let role = if is_default { Role::Default } else { Role::Special { has_pods } };
        let inputs = PoolInputs { node_is_gone, ..self.gather_inputs(key, &view, role, is_serving) };
        let plan = plan_changes(&view, &inputs);
        self.with_state(key, |state| {
            state.deferred_since = plan.deferred.then(|| state.deferred_since.unwrap_or_else(Instant::now));
        });
        self.schedule_status_update(key);
        self.apply_changes(&pool, &plan.retire).await?;
        if let Some(port) = inputs.overdue.iter().min() {
            let rounds = self.with_state(key, |state| {
                state.failed_rounds = state.failed_rounds.saturating_add(1);
                state.failed_rounds
            });
            let host = pool.spec.neutron_host.clone();
            let waited = activation_timeout(rounds - 1).as_secs();
            let error = match pool.spec.parent {
                Some(_) => PortError::Other(PortCause::SubportDown { port: port.clone(), waited }),
                None => PortError::Other(PortCause::PooledPortDown { port: port.clone(), host, waited }),
            };
            self.report_error(key, &error);
        }
        if let Some(remaining) =
            self.with_state(key, |state| state.backoff.as_ref()?.0.checked_duration_since(Instant::now()))
        {
            return Ok(Outcome::RequeueAfter(remaining));
        }
        if !pool.belongs_to_cluster(&self.clients.cluster_id) {
            return self.check_marks(&pool).await.map(|()| Outcome::RequeueAfter(Duration::ZERO));
        }
        let awaits_neutron = self.reconcile_ports(key, &view, &plan).await;
        let awaits_neutron =
            awaits_neutron.inspect_err(|error| class.iter().for_each(|it| self.invalidate_class(it, error)))?;
        let is_unwanted = !is_default && inputs.size.max == 0 && self.with_state(key, |state| state.waiting.is_empty());
        if (!is_serving || is_unwanted) && pool.spec.ports.is_empty() && plan.create == 0 {
            self.clients.kubernetes.finalize_and_delete(&*pool, FINALIZER).await?;
            self.caches.pools.catch_up_with_deletion(&pool).await;
            info!("Pool {key} is gone");
            return Ok(Outcome::Done);
        }
        let has_warming_ports = view.count(PortState::Warming) > 0;
        self.with_state(key, |state| {
            state.backoff = None;
            // Keep showing that ports failed to warm up while their replacements are still being tried.
            if state.failed_rounds == 0 || !(has_warming_ports || plan != PoolChanges::default()) {
                state.error = None;
            }
        });
        let settings = &self.pool_settings();
        let Size { wanted, .. } = inputs.size;
        let min_idle = role.min_idle(settings);
        let idle = view.count(PortState::Ready) + view.count(PortState::Unchecked);
        let may_shrink = wanted > min_idle
            || idle > wanted + role.max_surplus(settings)
            || (min_idle == 0 && (idle > 0 || !is_default));
        Ok(match () {
            () if awaits_neutron || plan.deferred => Outcome::RequeueAfter(SHORT_REQUEUE_INTERVAL),
            () if has_warming_ports
                || !plan.delete.is_empty()
                || may_shrink
                || !is_serving
                || pool.spec.request.is_some() =>
            {
                Outcome::RequeueAfter(LONG_REQUEUE_INTERVAL)
            }
            () => Outcome::Done,
        })
    }

    /// Handles a pool that does not exist. It is created if it is a default pool or pods are waiting for it, and
    /// forgotten otherwise.
    async fn create_or_forget(&self, key: &PoolKey) -> Result<(), PortError> {
        let defaults = self.topology.defaults();
        let requested = self.with_state(key, |state| state.class.clone().filter(|_| !state.waiting.is_empty()));
        let default = defaults.default_network().and_then(|class| self.class_if_served(key, class));
        let settings = self.settings_digest(default.is_some());
        let class = default.or_else(|| self.class_if_served(key, &requested?));
        match class.zip(self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(&key.node))) {
            Some((class, node)) => {
                let pool = empty_pool(&key.name, &node, &class, settings, &self.clients.cluster_id);
                self.caches.pools.catch_up_with(&self.clients.kubernetes.create(&pool).await?).await;
                info!("Node {} has the pool {key}", key.node);
            }
            None => {
                self.wake_waiting_pods(key);
                self.remove_load(key);
                // The waiting pods will ask again, and must then count as newly waiting.
                lock(&self.states).remove(key);
            }
        }
        Ok(())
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

    fn gather_inputs(&self, key: &PoolKey, view: &PoolView<'_>, role: Role, is_serving: bool) -> PoolInputs {
        let settings = &self.pool_settings();
        let now = Instant::now();
        let waiting = self.with_state(key, |state| if is_serving { state.waiting.len() } else { 0 });
        let (share, others_wait) = self.update_load(view.pool, role, (view.count(PortState::InUse), waiting));
        let request = view.pool.spec.request.as_ref().filter(|request| request.until > clock::now());
        let keeps_spares = is_serving && !self.caches.node(&key.node).is_some_and(|node| node.is_unschedulable());
        let is_starting =
            |kuryr_port: &ObjectKey| self.caches.pods.get(kuryr_port).is_some_and(|pod| !pod.has_network());
        self.with_state(key, |state| {
            let pods = view.count(PortState::InUse) + waiting;
            let demand = state.demand.get_or_insert_with(|| Demand::new(pods, now));
            demand.observe(pods, now);
            let size = match share {
                _ if !keeps_spares => Size::default(),
                Some(share) => size(settings, role, demand, request, share, now),
                // Until the capacity has been measured, the pool keeps its spare ports but creates no more.
                None => Size { wanted: 0, ..size(settings, role, demand, request, usize::MAX, now) },
            };
            state.wanted = (share.is_some() || !keeps_spares).then_some(size.wanted);
            let may_defer = state.deferred_since.is_none_or(|since| now - since < MAX_REFILL_DELAY);
            let kuryr_ports = if may_defer { self.caches.kuryr_ports.by_index(&key.node) } else { Vec::new() };
            let starting = kuryr_ports.iter().filter(|it| is_starting(&it.key())).count();
            let others_wait = others_wait && may_defer;
            let batch_limit = if role == Role::Default { usize::MAX } else { size.wanted.max(waiting).max(1) };
            let batch = state.reduced_batch.unwrap_or(settings.batch).min(batch_limit);
            PoolInputs {
                size,
                batch,
                waiting,
                starting,
                others_wait,
                overdue: state.overdue_ports(view, now),
                node_is_gone: false,
            }
        })
    }
}

impl PoolState {
    /// Updates how long each port has been in its state, and returns the ports that have been warming for too long.
    fn overdue_ports(&mut self, view: &PoolView<'_>, now: Instant) -> HashSet<Id> {
        let mut since = HashMap::new();
        for (id, port, state) in view.ports().filter(|(.., state)| *state != PortState::InUse) {
            let earlier = self.state_since.get(id).filter(|(generation, ..)| *generation == port.generation);
            if state < PortState::Warming && earlier.is_some_and(|(_, previous, _)| *previous == PortState::Warming) {
                self.failed_rounds = 0;
            }
            let began = earlier.filter(|(_, previous, _)| *previous == state).map_or(now, |(.., began)| *began);
            since.insert(id.clone(), (port.generation, state, began));
        }
        self.state_since = since;
        let is_late = |state: PortState, began: Instant| {
            state == PortState::Warming && now - began >= activation_timeout(self.failed_rounds)
        };
        self.state_since
            .iter()
            .filter(|(_, (_, state, began))| is_late(*state, *began))
            .map(|(id, _)| id.clone())
            .collect()
    }
}
