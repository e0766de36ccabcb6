//! Reconciles one pool: creates the KuryrPortPool, grows or shrinks it, and deletes it when it is no longer needed.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use kube::Resource;
use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info};

use super::{Memory, PoolKey, PoolManager};
use crate::api::kuryr_port_pool::{FINALIZER, KuryrPortPool};
use crate::api::membership::Shard;
use crate::api::pod_network::PodNetwork;
use crate::api::{Id, ObjectKey};
use crate::features::pools::plan::class::empty_pool;
use crate::features::pools::plan::ledger::{Ledger, Standing};
use crate::features::pools::plan::sizing::{Demand, Role, Size, size};
use crate::features::pools::plan::upkeep::{Situation, Upkeep, upkeep};
use crate::framework::queue::Outcome;
use crate::runtime::{clock, lock};
use crate::shared::ports::controller::error::{PortCause, PortError, suggests_outdated_topology};
use crate::shared::ports::plan::activation::patience;

/// The longest that a refill is postponed in favour of pods. A limit is needed because some pod may always be waiting,
/// or may never start.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(20);
/// The delays before the next pass over a pool that is waiting for something that no watch reports.
const SOON: Duration = Duration::from_secs(1);
const LATER: Duration = Duration::from_secs(10);

impl PoolManager<'_> {
    pub async fn reconcile_pool(&self, key: PoolKey) -> Outcome {
        let outcome =
            self.shards.within(Shard::of_node(&key.node), Box::pin(self.reconcile_own_pool(key.clone()))).await;
        outcome.unwrap_or_else(|| {
            self.count_in(&key);
            Outcome::Done
        })
    }

    /// Counts the pods of a pool that another controller owns, because they use the same addresses and quota.
    fn count_in(&self, key: &PoolKey) {
        let Some(pool) = self.caches.pools.get(&key.object()) else {
            lock(&self.memory).remove(key);
            return self.close_account(key);
        };
        self.account(&pool, Role::Default, (self.ledger(&pool).count(Standing::InUse), 0));
    }

    async fn reconcile_own_pool(&self, key: PoolKey) -> Outcome {
        let error = match self.pool_pass(&key).await {
            Ok(outcome) => return outcome,
            Err(error) if error.is_outdated_view() => {
                debug!("Pool {key} will be looked at again. {error}");
                return Outcome::Failed;
            }
            Err(error) => error,
        };
        if suggests_outdated_topology(&error) {
            self.topology.invalidate();
        }
        self.tell(&key, &error);
        self.remember(&key, |state| {
            let mut backoff = state.resting.take().map(|(_, backoff)| backoff).unwrap_or_default();
            let pause = backoff.pause();
            state.resting = Some((Instant::now() + pause, backoff));
            Outcome::AgainIn(pause)
        })
    }

    fn tell(&self, key: &PoolKey, error: &PortError) {
        self.remember(key, |state| state.error = Some(error.complaint()));
        if let Some(pool) = self.caches.pools.get(&key.object()) {
            self.clients.events.warn(pool.object_ref(&()), error.reason(), error.to_string(), error.request_id());
        }
        self.wake_waiting_pods(key);
        self.summarize_soon(key);
    }

    async fn pool_pass(&self, key: &PoolKey) -> Result<Outcome, PortError> {
        let Some(pool) = self.caches.pools.get(&key.object()) else {
            return self.found_or_forget(key).await.map(|()| Outcome::Done);
        };
        let class = self.class_served(&pool);
        let is_default = self.default_pool(&key.node).as_ref() == Some(key);
        let is_serving = class.is_some();
        match &class {
            Some(class) => self.store_network(&pool, class, is_default).await?,
            None => self.wake_waiting_pods(key),
        }
        let node_is_gone = self.caches.is_node_lost(&self.clients.kubernetes, &key.node).await?;

        let view = self.ledger(&pool);
        let has_pods = view.with(Standing::InUse).any(|(_, port)| !port.retire);
        let role = if is_default { Role::Default } else { Role::Special { has_pods } };
        let inputs = Situation { node_is_gone, ..self.assess(key, &view, role, is_serving) };
        let plan = upkeep(&view, &inputs);
        self.remember(key, |state| {
            state.deferred_since = plan.deferred.then(|| state.deferred_since.unwrap_or_else(Instant::now));
        });
        self.summarize_soon(key);
        self.swap(&pool, &plan.retire).await?;
        if let Some(port) = inputs.overdue.iter().min() {
            let rounds = self.remember(key, |state| {
                state.dead_rounds = state.dead_rounds.saturating_add(1);
                state.dead_rounds
            });
            let host = pool.spec.neutron_host.clone();
            let waited = patience(rounds - 1).as_secs();
            let error = match pool.spec.parent {
                Some(_) => PortError::Other(PortCause::SubportDown { port: port.clone(), waited }),
                None => PortError::Other(PortCause::NeverWarm { port: port.clone(), host, waited }),
            };
            self.tell(key, &error);
        }
        if let Some(remaining) =
            self.remember(key, |state| state.resting.as_ref()?.0.checked_duration_since(Instant::now()))
        {
            return Ok(Outcome::AgainIn(remaining));
        }
        if !pool.is_of(&self.clients.cluster_id) {
            return self.check_marks(&pool).await.map(|()| Outcome::AgainIn(Duration::ZERO));
        }
        let awaits_neutron = self.supply(key, &view, &plan).await;
        let awaits_neutron =
            awaits_neutron.inspect_err(|error| class.iter().for_each(|it| self.invalidate_class(it, error)))?;
        let is_unwanted = !is_default && inputs.size.most == 0 && self.remember(key, |state| state.waiting.is_empty());
        if (!is_serving || is_unwanted) && pool.spec.ports.is_empty() && plan.create == 0 {
            self.clients.kubernetes.let_go(&*pool, FINALIZER).await?;
            self.caches.pools.catch_up_with_deletion(&pool).await;
            info!("Pool {key} is gone");
            return Ok(Outcome::Done);
        }
        let has_warming_ports = view.count(Standing::Warming) > 0;
        self.remember(key, |state| {
            state.resting = None;
            // Keep showing that ports failed to warm up while their replacements are still being tried.
            if state.dead_rounds == 0 || !(has_warming_ports || plan != Upkeep::default()) {
                state.error = None;
            }
        });
        let settings = &self.pool_settings();
        let Size { wanted, .. } = inputs.size;
        let min_idle = role.least(settings);
        let idle = view.count(Standing::Ready) + view.count(Standing::Unchecked);
        let may_shrink =
            wanted > min_idle || idle > wanted + role.slack(settings) || (min_idle == 0 && (idle > 0 || !is_default));
        Ok(match () {
            () if awaits_neutron || plan.deferred => Outcome::AgainIn(SOON),
            () if has_warming_ports
                || !plan.delete.is_empty()
                || may_shrink
                || !is_serving
                || pool.spec.request.is_some() =>
            {
                Outcome::AgainIn(LATER)
            }
            () => Outcome::Done,
        })
    }

    /// Handles a pool that does not exist. It is created if it is a default pool or pods are waiting for it, and
    /// forgotten otherwise.
    async fn found_or_forget(&self, key: &PoolKey) -> Result<(), PortError> {
        let site = self.topology.site();
        let requested = self.remember(key, |state| state.class.clone().filter(|_| !state.waiting.is_empty()));
        let default = site.default_class().and_then(|class| self.served_by(key, class));
        let settings = self.settings_digest(default.is_some());
        let class = default.or_else(|| self.served_by(key, &requested?));
        match class.zip(self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(&key.node))) {
            Some((class, node)) => {
                let pool = empty_pool(&key.name, &node, &class, settings, &self.clients.cluster_id);
                self.caches.pools.catch_up_with(&self.clients.kubernetes.create(&pool).await?).await;
                info!("Node {} has the pool {key}", key.node);
            }
            None => {
                self.wake_waiting_pods(key);
                self.close_account(key);
                // The waiting pods will ask again, and must then count as newly waiting.
                lock(&self.memory).remove(key);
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

    fn assess(&self, key: &PoolKey, view: &Ledger<'_>, role: Role, is_serving: bool) -> Situation {
        let settings = &self.pool_settings();
        let now = Instant::now();
        let waiting = self.remember(key, |state| if is_serving { state.waiting.len() } else { 0 });
        let (share, others_wait) = self.account(view.pool, role, (view.count(Standing::InUse), waiting));
        let request = view.pool.spec.request.as_ref().filter(|request| request.until > clock::now());
        let keeps_spares = is_serving && !self.caches.node(&key.node).is_some_and(|node| node.is_leaving());
        let is_starting =
            |kuryr_port: &ObjectKey| self.caches.pods.get(kuryr_port).is_some_and(|pod| !pod.has_network());
        self.remember(key, |state| {
            let pods = view.count(Standing::InUse) + waiting;
            let demand = state.demand.get_or_insert_with(|| Demand::new(pods, now));
            demand.observe(pods, now);
            let size = match share {
                _ if !keeps_spares => Size::default(),
                Some(share) => size(settings, role, demand, request, share, now),
                // Until the capacity has been measured, the pool keeps its spare ports but creates no more.
                None => Size { wanted: 0, ..size(settings, role, demand, request, usize::MAX, now) },
            };
            state.wanted = (share.is_some() || !keeps_spares).then_some(size.wanted);
            let may_defer = state.deferred_since.is_none_or(|since| now - since < LONGEST_DEFERRAL);
            let kuryr_ports = if may_defer { self.caches.kuryr_ports.in_group(&key.node) } else { Vec::new() };
            let starting = kuryr_ports.iter().filter(|it| is_starting(&it.key())).count();
            let others_wait = others_wait && may_defer;
            let batch_limit = if role == Role::Default { usize::MAX } else { size.wanted.max(waiting).max(1) };
            let batch = state.small_batch.unwrap_or(settings.batch).min(batch_limit);
            Situation {
                size,
                batch,
                waiting,
                starting,
                others_wait,
                overdue: state.overdue(view, now),
                node_is_gone: false,
            }
        })
    }
}

impl Memory {
    /// Updates how long each port has been in its state, and returns the ports that have been warming for too long.
    fn overdue(&mut self, view: &Ledger<'_>, now: Instant) -> HashSet<Id> {
        let mut since = HashMap::new();
        for (id, port, state) in view.ports().filter(|(.., state)| *state != Standing::InUse) {
            let earlier = self.since.get(id).filter(|(generation, ..)| *generation == port.generation);
            if state < Standing::Warming && earlier.is_some_and(|(_, previous, _)| *previous == Standing::Warming) {
                self.dead_rounds = 0;
            }
            let began = earlier.filter(|(_, previous, _)| *previous == state).map_or(now, |(.., began)| *began);
            since.insert(id.clone(), (port.generation, state, began));
        }
        self.since = since;
        let is_late =
            |state: Standing, began: Instant| state == Standing::Warming && now - began >= patience(self.dead_rounds);
        self.since.iter().filter(|(_, (_, state, began))| is_late(*state, *began)).map(|(id, _)| id.clone()).collect()
    }
}
