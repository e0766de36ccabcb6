//! The calls that the pod reconciler makes to get a port from a pool and to release it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, timeout};
use tracing::{debug, info};

use super::{PoolKey, PoolManager, PortRequest};
use crate::api::findings::listed;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool, PoolPort};
use crate::api::mark::Owner;
use crate::api::notices::WarningEvent;
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::api::{Id, ObjectKey};
use crate::features::pools::plan::class::is_same_class;
use crate::features::pools::plan::port_state::{
    is_claim_invalid, is_held_by_other, port_of_running_pod, release_claim, retire, retire_after_pod,
};
use crate::framework::queue::Outcome;
use crate::runtime::{lock, metrics};
use crate::shared::ports::controller::error::PortError;
use crate::shared::ports::plan::pod_network::{device_id, port_name};
use crate::shared::topology::plan::projects::ProjectResource;

/// A pod's port cannot be released while it is being renamed, so the renaming must not wait long for a Neutron that
/// hangs.
const NAMING_TIMEOUT: Duration = Duration::from_secs(5);

impl PoolManager<'_> {
    /// Returns the pool that serves this pod, or `None` if its port must be created on demand.
    pub fn pool_for(&self, pod: &Pod, class: &PodNetwork) -> Option<PoolKey> {
        let key = self.pool_of(&pod.spec.node_name, class).filter(|_| !pod.has_network())?;
        // A pool's name holds only a short digest of its class, and a tenant's labels influence the class. The classes
        // are compared so that a collision cannot give a pod the wrong port.
        let is_fit = |pool: Arc<KuryrPortPool>| {
            !pool.is_terminating() && pool.spec.network.as_ref().is_none_or(|own| is_same_class(own, class))
        };
        self.caches.pools.get(&key.object()).is_none_or(is_fit).then_some(key)
    }

    /// Returns the pool and the class of a running pod's port. This is needed when the pod's KuryrPort has been removed
    /// by force.
    pub fn pool_of_running_pod(&self, pod: &Pod) -> Option<(PoolKey, PodNetwork)> {
        let pools = if pod.has_network() { self.caches.pools.by_index(&pod.spec.node_name) } else { Vec::new() };
        let (pool, (port, _)) = pools.iter().find_map(|pool| Some((pool, port_of_running_pod(pool, pod)?)))?;
        let class = pool.spec.network.clone()?;
        // Anyone who may write a pod's status can put any address there, so check that the port can be this pod's.
        let mut neighbours = self.kuryr_ports_on(&pod.spec.node_name).into_iter();
        let is_taken = neighbours.any(|other| other.key() != pod.key() && other.ports().any(|id| id == *port));
        let is_foreign =
            self.caches.kuryr_networks.by_index(class.id.as_str()).iter().any(|it| it.namespace() != pod.namespace())
                || self.topology.project_of(self.caches, ProjectResource::Port, pod.namespace()).ok()?.as_ref()
                    != Some(&class.project);
        (!is_taken && !is_foreign).then(|| (PoolKey::of(pool), class))
    }

    /// Cancels the pod's wait or reservation, unless that is in the pool `staying_in`.
    pub fn cancel_request(&self, pod: &ObjectKey, staying_in: Option<&PoolKey>) {
        let mut requests = lock(&self.requests);
        if requests.get(pod).map(|request| &request.pool) != staying_in
            && let Some(PortRequest { pool, .. }) = requests.remove(pod)
        {
            self.with_state(&pool, |state| (state.waiting.remove(pod), state.reserved.remove(pod)));
            self.queue.push(pool);
        }
    }

    fn note_request(&self, key: &PoolKey, pod: &Pod) {
        lock(&self.requests)
            .entry(pod.key())
            .or_insert_with(|| PortRequest { pool: key.clone(), since: Instant::now() });
    }

    /// Picks a port from the pool for the pod, and writes it into the pod's KuryrPort. If no port is free, this does
    /// what [`Self::wait_for_port`] does.
    pub async fn claim(
        &self,
        key: &PoolKey,
        class: &PodNetwork,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
    ) -> Result<Option<WarningEvent>, PortError> {
        self.note_request(key, pod);
        match self.usable_pool(key).and_then(|pool| self.reserve(key, &pool, pod).map(|claim| (pool, claim))) {
            Some((pool, claim)) => self.write_claim(&pool, class, &claim, pod, kuryr_port).await.map(|()| None),
            None => Ok(self.wait_for_port(key, class, pod)),
        }
    }

    fn usable_pool(&self, key: &PoolKey) -> Option<Arc<KuryrPortPool>> {
        self.caches.pools.get(&key.object()).filter(|pool| pool.belongs_to_cluster(&self.clients.cluster_id))
    }

    /// Writes the claimed port into the pod's KuryrPort, and creates that if the pod has none.
    pub async fn write_claim(
        &self,
        pool: &KuryrPortPool,
        class: &PodNetwork,
        claim: &Claim,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
    ) -> Result<(), PortError> {
        let present = kuryr_port.cloned().unwrap_or_else(|| KuryrPort::for_pod(pod));
        let Some(wanted) = present.with_pooled_port(pool, class, claim) else { return Ok(()) };
        match kuryr_port {
            Some(kuryr_port) => drop(self.binder.write_status(kuryr_port, &wanted).await?),
            None => self.caches.kuryr_ports.catch_up_with(&self.clients.kubernetes.create(&wanted).await?).await,
        }
        let (object, port) = (pod.key(), &claim.port);
        let addresses = listed(pool.spec.ports.get(port).into_iter().flat_map(|it| &it.binding.addresses));
        info!(%object, %port, "Pod {object} has port {port} with {addresses} from pool {}", pool.name());
        Ok(())
    }

    fn reserve(&self, key: &PoolKey, pool: &KuryrPortPool, pod: &Pod) -> Option<Claim> {
        let object = pod.key();
        // If an earlier write had an unknown outcome, the same port is tried again.
        let earlier = self.with_state(key, |state| state.reserved.remove(&object)).filter(|it| pool.is_current(it));
        let is_new = earlier.is_none();
        let claim = earlier.or_else(|| {
            let (port, listed) = port_of_running_pod(pool, pod).or_else(|| self.view(pool).pick(&object.namespace))?;
            Some(Claim { port: port.clone(), generation: listed.generation })
        })?;
        let has_waited = self.with_state(key, |state| {
            state.reserved.insert(object.clone(), claim.clone());
            state.waiting.remove(&object)
        });
        if is_new && !has_waited {
            metrics::POOL_CLAIMS.of(["hit"]).inc();
        }
        Some(claim)
    }

    /// Has the pool provide a port for the pod, which is requeued when the pool changes. Returns the pool's error, if
    /// the pod has to wait because of it.
    pub fn wait_for_port(&self, key: &PoolKey, class: &PodNetwork, pod: &Pod) -> Option<WarningEvent> {
        let object = pod.key();
        self.note_request(key, pod);
        let (is_new, error) = self.with_state(key, |state| {
            state.class = Some(class.clone().into());
            (state.waiting.insert(object.clone()), state.error.clone())
        });
        if !is_new && error.is_none() {
            return None;
        }
        let has_enough = self.usable_pool(key).is_some_and(|pool| {
            let expected = self.pods_without_a_port(key, &pool);
            self.view(&pool).set_aside(expected.iter().map(|pod| &*pod.namespace)) == 0
        });
        if is_new {
            debug!("Pod {object} gets its port from pool {key}");
            metrics::POOL_CLAIMS.of([if has_enough { "hit" } else { "miss" }]).inc();
            self.queue.push(key.clone());
        }
        error.filter(|_| !has_enough)
    }

    /// Retires the idle ports that have one of these addresses, which a pod has asked for. Deleting such a port
    /// requeues a waiting pod.
    pub async fn free_addresses(&self, network: &Id, addresses: &[IpAddr]) -> Result<(), PortError> {
        let pools = if addresses.is_empty() { Vec::new() } else { self.caches.pools.all() };
        for pool in pools.iter().filter(|pool| pool.spec.network.as_ref().is_some_and(|it| it.id == *network)) {
            let holders = pool
                .spec
                .ports
                .iter()
                .filter(|(_, port)| port.binding.addresses.iter().any(|it| addresses.contains(it)));
            let idle = holders.filter(|(id, port)| !port.retire && !self.view(pool).is_claimed(id));
            self.apply_changes(pool, &Vec::from_iter(idle.map(|(id, port)| retire(id, port)))).await?;
        }
        Ok(())
    }

    /// Reconciles a pod that has a pooled port. It drops a claim that is invalid, keeps a retiring port for the pod
    /// that runs on it, and names the port if that is configured.
    pub async fn reconcile_claim(&self, pod: &Pod, kuryr_port: &KuryrPort) -> Result<Outcome, PortError> {
        let Some((pool, claim)) = kuryr_port.claim() else { return Ok(Outcome::Done) };
        let object = pod.key();
        let port = &claim.port;
        let settings = &self.settings.pods;
        let pool = ObjectKey::cluster_wide(pool);
        // Confirm with the API server, because the cached pool may be older than a valid claim that another controller
        // has made.
        if is_claim_invalid(pod, kuryr_port, self.caches.pools.get(&pool).as_deref())
            && is_claim_invalid(pod, kuryr_port, self.clients.kubernetes.get(&pool).await?.as_ref())
        {
            info!(%object, %port, "Pod {object} cannot have port {port} on its node, and gets another");
            self.release_port(kuryr_port, true).await?;
            return self.binder.clear_vifs(kuryr_port).await.map(|()| Outcome::Done);
        }
        let Some(pool) = self.pool_of_claim(kuryr_port).filter(|_| pod.has_network()) else { return Ok(Outcome::Done) };
        // The node may have started the pod before it learnt that the port is retiring.
        if pool.spec.ports.get(port).is_some_and(|listed| listed.retire) {
            self.retire_port_of(pod, kuryr_port).await?;
            self.prepare_for_successors(&pool, kuryr_port);
        }
        let lacks_name = settings.name_ports && kuryr_port.status.pool.as_ref().is_some_and(|it| !it.named);
        if lacks_name && pool.belongs_to_cluster(&self.clients.cluster_id) {
            let name = port_name(settings, &object.to_string());
            let device = device_id(&kuryr_port.primary_owner());
            let naming = self.clients.neutron.name_port(port, &name, &device);
            let Ok(named) = timeout(NAMING_TIMEOUT, naming).await else { return Ok(Outcome::Failed) };
            named?;
            let written =
                self.clients.kubernetes.update(kuryr_port, json!({"status": {"pool": {"named": true}}})).await?;
            self.caches.kuryr_ports.catch_up_with(&written).await;
        }
        Ok(Outcome::Done)
    }

    /// Returns the pool that the KuryrPort claims from, if that pool is on the same node and lists the port.
    pub fn pool_of_claim(&self, kuryr_port: &KuryrPort) -> Option<Arc<KuryrPortPool>> {
        let (name, claim) = kuryr_port.claim()?;
        let pool = self.caches.pools.get(&ObjectKey::cluster_wide(name))?;
        (pool.spec.node_name == kuryr_port.spec.pod_node_name && pool.spec.ports.contains_key(&claim.port))
            .then_some(pool)
    }

    /// Retires the pod's port, so that no other pod gets it. A running pod keeps the port until it ends. A pod that has
    /// not started yet is refused the port by its node.
    pub async fn retire_port_of(&self, pod: &Pod, kuryr_port: &KuryrPort) -> Result<(), PortError> {
        let (Some(pool), Some((_, claim))) = (self.pool_of_claim(kuryr_port), kuryr_port.claim()) else {
            return Ok(());
        };
        let kept_for = pod.has_network().then_some(&*kuryr_port.spec.pod_uid);
        let is_due = |listed: &&PoolPort| !listed.retire || (kept_for.is_some() && listed.kept_for.is_none());
        let listed = pool.spec.ports.get(&claim.port).filter(is_due);
        self.apply_changes(&pool, listed.map(|listed| retire_after_pod(&claim.port, listed, kept_for)).as_slice()).await
    }

    /// Releases the KuryrPort's claim. There is no need to wait for the sandbox to go, because the node plugs the port
    /// again only after that.
    pub async fn release_port(&self, kuryr_port: &KuryrPort, is_invalid: bool) -> Result<(), PortError> {
        let Some((name, claim)) = kuryr_port.claim() else { return Ok(()) };
        let pool = self.caches.pools.get(&ObjectKey::cluster_wide(name));
        let Some(pool) = pool.filter(|pool| pool.spec.ports.contains_key(&claim.port)) else {
            self.binder.unknown_outcomes.add(Owner::Pool(name.into()));
            return Ok(());
        };
        if is_held_by_other(&pool, &claim, &kuryr_port.spec.pod_uid) {
            return Ok(());
        }
        let object = kuryr_port.key();
        let neighbours = self.kuryr_ports_on(&pool.spec.node_name);
        let is_shared = is_invalid
            || neighbours.iter().any(|other| other.key() != object && other.ports().any(|id| id == claim.port));
        self.end_generation(&pool, &claim, &object, is_shared).await
    }

    /// Puts the pod's port back into its pool, unless that has happened already.
    pub(super) async fn end_generation(
        &self,
        pool: &KuryrPortPool,
        claim: &Claim,
        object: &ObjectKey,
        is_shared: bool,
    ) -> Result<(), PortError> {
        let held = self.held_addresses;
        let is_member = |address: &IpAddr| held.may_be_recorded_member(address) || held.is_orphan_member(address);
        if let Some(change) = release_claim(pool, claim, &object.namespace, is_shared, is_member) {
            self.apply_changes(pool, &[change]).await?;
            let port = &claim.port;
            info!(%object, %port, "Pod {object} has given port {port} back to pool {}", pool.name());
        }
        Ok(())
    }
}
