//! Compares the idle ports of all pools with Neutron, and retires the ports that somebody has modified.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use kube::api::Patch;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use super::{PoolKey, PoolManager};
use crate::api::Id;
use crate::api::kuryr_port_pool::{CLUSTER_ANNOTATION, KuryrPortPool};
use crate::api::membership::Shard;
use crate::api::neutron::{FloatingIp, POOL_PORT_NAME, Port};
use crate::features::pools::plan::inspection::{belongs_to, defect, mark_of};
use crate::features::pools::plan::port_state::{PoolView, PortState, retire};
use crate::shared::ports::controller::error::PortError;
use crate::shared::ports::plan::pod_network::device_id;

/// Somebody can also modify a port that no pod has used, so ready ports are checked this often.
const AUDIT_INTERVAL: Duration = Duration::from_secs(600);
/// A port that is reused constantly is never idle long enough to become due. It is checked once in this many rounds
/// anyway.
const ROUNDS_FOR_BUSY_PORTS: u32 = 6;

impl PoolManager<'_> {
    pub(super) async fn run_port_checks(&self) -> Infallible {
        let mut round = 0u32;
        let mut audited = Instant::now();
        loop {
            sleep(self.pool_settings().check_after).await;
            round = round.wrapping_add(1);
            let is_audit = audited.elapsed() >= AUDIT_INTERVAL;
            let mut pools = self.caches.pools.all();
            pools.retain(|pool| self.shards.owns(Shard::of_node(&pool.spec.node_name)));
            pools.retain(|pool| is_audit || pool.spec.ports.values().any(|port| port.last_namespace.is_some()));
            let views: Vec<_> = pools.iter().map(|pool| self.view(pool)).collect();
            let is_due = |pool: &KuryrPortPool, id: &Id, state| match state {
                PortState::Ready => is_audit,
                PortState::Unchecked => round.is_multiple_of(ROUNDS_FOR_BUSY_PORTS) || self.has_stayed_idle(pool, id),
                _ => false,
            };
            match self.check_ports(&Vec::from_iter(&views), is_due).await {
                Ok(()) if is_audit => audited = Instant::now(),
                Ok(()) => {}
                Err(error) => debug!("Idle ports will be checked in the next round. {error}"),
            }
        }
    }

    /// Adopts a pool that is not annotated with this cluster's id, because release 11.0.0 created it or this cluster is
    /// a copy. Ports without this cluster's mark are removed from the pool, but stay in Neutron.
    pub(super) async fn check_marks(&self, pool: &KuryrPortPool) -> Result<(), PortError> {
        let cluster = &self.clients.cluster_id;
        let found: Vec<Port> = self.clients.neutron.list_any("id", &Vec::from_iter(pool.spec.ports.keys())).await?;
        let own: HashSet<_> =
            found.iter().filter(|port| belongs_to(port, pool, cluster)).map(|port| &port.id).collect();
        let others = pool.spec.ports.iter().filter(|(id, _)| !own.contains(id));
        let removals = Vec::from_iter(others.map(|(id, listed)| listed.removal(id)));
        self.apply_changes(pool, &removals).await?;
        for port in removals.iter().map(|change| &change.port) {
            warn!(%port, "Port {port} has left pool {}, since it is gone or not this cluster's", pool.name());
        }
        let changes = json!({"metadata": {"uid": pool.metadata.uid(), "annotations": {CLUSTER_ANNOTATION: **cluster}}});
        self.caches
            .pools
            .catch_up_with(&self.clients.kubernetes.patch(&pool.key(), Patch::Merge(changes)).await?)
            .await;
        Ok(())
    }

    fn has_stayed_idle(&self, pool: &KuryrPortPool, port: &Id) -> bool {
        let since = self.with_state(&PoolKey::of(pool), |state| state.state_since.get(port).map(|(.., since)| *since));
        since.is_some_and(|since| since.elapsed() >= self.pool_settings().check_after)
    }

    /// Checks the ports that `is_due` selects. This takes two calls to Neutron for each hundred ports, and no call if
    /// none is due.
    pub(super) async fn check_ports(
        &self,
        views: &[&PoolView<'_>],
        is_due: impl Fn(&KuryrPortPool, &Id, PortState) -> bool,
    ) -> Result<(), PortError> {
        let due_in = |view: &PoolView<'_>| -> Vec<Id> {
            view.ports().filter(|(id, _, state)| is_due(view.pool, id, *state)).map(|(id, ..)| id.clone()).collect()
        };
        let due: Vec<_> = views.iter().map(|view| due_in(view)).collect();
        let neutron = &self.clients.neutron;
        let all_due = due.concat();
        let listed: Vec<Port> = neutron.list_any("id", &all_due).await?;
        let found: HashMap<_, _> = listed.iter().map(|port| (&port.id, port)).collect();
        let floating: HashSet<_> = match neutron.list_any::<FloatingIp>("port_id", &all_due).await {
            // A cloud without the router extension has no floating IPs.
            Err(error) if error.is_not_found() => HashSet::new(),
            listed => listed?.into_iter().filter_map(|ip| ip.port_id).collect(),
        };
        let mut outcome = Ok(());
        for (view, due) in views.iter().zip(&due) {
            let shard = Shard::of_node(&view.pool.spec.node_name);
            let checking = self.apply_check(view.pool, due, &found, &floating);
            outcome = outcome.and(self.shards.while_owning(shard, checking).await.unwrap_or(Ok(())));
        }
        outcome
    }

    /// Retires the due ports that differ from Neutron, and makes the others available to every namespace.
    async fn apply_check(
        &self,
        pool: &KuryrPortPool,
        due: &[Id],
        found: &HashMap<&Id, &Port>,
        floating: &HashSet<Id>,
    ) -> Result<(), PortError> {
        let cluster = &self.clients.cluster_id;
        let has_waiting_pods = self.with_state(&PoolKey::of(pool), |state| !state.waiting.is_empty());
        let mut changes = Vec::new();
        for (id, listed) in due.iter().filter_map(|id| Some((id, pool.spec.ports.get(id)?))) {
            if let Some(defect) = defect(pool, cluster, listed, found.get(id).copied(), floating.contains(id)) {
                info!(port = %id, "Retiring port {id} of pool {}: {defect}", pool.name());
                changes.push(retire(id, listed));
                continue;
            }
            if listed.last_namespace.is_some() {
                changes.push(listed.amended(id, |port| port.last_namespace = None));
            }
            // A checked port is not fetched again until the audit, so its name is reset now, unless a pod is about to
            // give it another, or has claimed it since it was fetched.
            let has_pod_name = found.get(id).is_some_and(|port| port.name.contains('/'));
            if has_pod_name && self.settings.pods.name_ports && !has_waiting_pods && !self.view(pool).is_claimed(id) {
                self.clients.neutron.name_port(id, POOL_PORT_NAME, &device_id(&mark_of(pool, cluster).owner)).await?;
            }
        }
        self.apply_changes(pool, &changes).await
    }
}
