//! A pod's side of a pool: taking a port, and giving it back.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use kube::Resource;
use serde_json::json;
use tokio::time::timeout;
use tracing::{debug, info};

use super::PoolKey;
use crate::controller::ports::{Outcome, Ports, Trouble};
use crate::model::kuryr_port::KuryrPort;
use crate::model::mark::Owner;
use crate::model::pod::Pod;
use crate::model::pod_network::PodNetwork;
use crate::model::pool::{Claim, KuryrPortPool, PoolPort};
use crate::model::{Id, ObjectKey};
use crate::plan::choices::Order;

use crate::plan::pod_network::{device_id, port_name};
use crate::plan::pools::class::is_same_class;
use crate::plan::pools::ledger::{give_back, is_void, port_under, retire, retire_after};
use crate::plan::projects::Asset;
use crate::runtime::{lock, metrics};

/// A pod's release waits behind the naming of its port, and must not wait for a Neutron that hangs.
const NAMING_PATIENCE: Duration = Duration::from_secs(5);

impl Ports<'_> {
    /// `None` if the pod's port must be made on demand.
    pub(in crate::controller::ports) fn pool_for(&self, pod: &Pod, class: &PodNetwork) -> Option<PoolKey> {
        let key = self.pool_of(&pod.spec.node_name, class).filter(|_| !pod.has_network())?;
        // A name is only a short digest of its class, and a tenant's labels choose the class.
        let is_fit = |pool: Arc<KuryrPortPool>| {
            !pool.is_terminating() && pool.spec.network.as_ref().is_none_or(|own| is_same_class(own, class))
        };
        self.context.pools.get(&key.object()).is_none_or(is_fit).then_some(key)
    }

    /// The pool and class of the port that a running pod is on, for when its record has been removed by force.
    pub(in crate::controller::ports) fn pool_under(&self, pod: &Pod) -> Option<(PoolKey, PodNetwork)> {
        let pools = if pod.has_network() { self.context.pools.in_group(&pod.spec.node_name) } else { Vec::new() };
        let (pool, (port, _)) = pools.iter().find_map(|pool| Some((pool, port_under(pool, pod)?)))?;
        let class = pool.spec.network.clone()?;
        // Whoever may write a pod's status can put any address there.
        let mut neighbours = self.records_on(&pod.spec.node_name).into_iter();
        let is_taken = neighbours.any(|other| other.key() != pod.key() && other.ports().any(|id| id == *port));
        let is_foreign =
            self.context.network_records.in_group(class.id.as_str()).iter().any(|it| it.namespace() != pod.namespace())
                || self.context.project_of(Asset::Port, pod.namespace()).ok()?.as_ref() != Some(&class.project);
        (!is_taken && !is_foreign).then(|| (PoolKey::of(pool), class))
    }

    /// Ends the pod's wait or reservation in any pool but `staying_in`.
    pub(in crate::controller::ports) fn withdraw(&self, pod: &ObjectKey, staying_in: Option<&PoolKey>) {
        let mut applicants = lock(&self.pools.applicants);
        if applicants.get(pod) != staying_in
            && let Some(key) = applicants.remove(pod)
        {
            self.pools.remember(&key, |memory| (memory.waiting.remove(pod), memory.reserved.remove(pod)));
            self.pools.queue.push(key);
        }
    }

    /// One write gives the pod a port. If there is none, the pool is told, and wakes the pod when it has changed.
    pub(in crate::controller::ports) async fn claim(
        &self,
        key: &PoolKey,
        class: &PodNetwork,
        pod: &Pod,
        record: Option<&KuryrPort>,
    ) -> Result<(), Trouble> {
        let object = pod.key();
        lock(&self.pools.applicants).insert(object.clone(), key.clone());
        let pool = self.context.pools.get(&key.object()).filter(|pool| pool.is_of(&self.context.cluster_id));
        let Some((pool, Claim { port, generation })) =
            pool.and_then(|pool| self.reserve(key, &pool, pod).map(|claim| (pool, claim)))
        else {
            self.wait_in_line(key, class, pod);
            return Ok(());
        };
        let Some(listed) = pool.spec.ports.get(&port) else { return Ok(()) };
        let vif = class.vif(&port, &listed.binding, true);
        let mut wanted = record.cloned().unwrap_or_else(|| KuryrPort::for_pod(pod));
        wanted.set_pooled_vif(vif, &key.name, generation);
        wanted.set_choices(Order::plain(class.clone()).choices());
        // A port that is retiring under a running pod has been given other groups.
        wanted.status.security_groups = (!listed.retire).then(|| class.security_groups.clone());
        match record {
            Some(record) => drop(self.write_status(record, &wanted).await?),
            None => self.context.port_records.catch_up_with(&self.context.cluster.create(&wanted).await?).await,
        }
        let addresses: Vec<_> = listed.binding.addresses.iter().map(ToString::to_string).collect();
        info!(%object, %port, "Pod {object} has port {port} with {} from pool {key}", addresses.join(" and "));
        Ok(())
    }

    fn reserve(&self, key: &PoolKey, pool: &KuryrPortPool, pod: &Pod) -> Option<Claim> {
        let object = pod.key();
        // After a write that may or may not have happened, the same port is tried again.
        let is_current =
            |claim: &Claim| pool.spec.ports.get(&claim.port).is_some_and(|it| it.generation == claim.generation);
        let earlier = self.pools.remember(key, |memory| memory.reserved.remove(&object)).filter(is_current);
        let is_new = earlier.is_none();
        let claim = earlier.or_else(|| {
            let (port, listed) = port_under(pool, pod).or_else(|| self.ledger(pool).pick(&object.namespace))?;
            Some(Claim { port: port.clone(), generation: listed.generation })
        })?;
        let has_waited = self.pools.remember(key, |memory| {
            memory.reserved.insert(object.clone(), claim.clone());
            memory.waiting.remove(&object)
        });
        if is_new && !has_waited {
            metrics::POOL_CLAIMS.of(["hit"]).inc();
        }
        Some(claim)
    }

    fn wait_in_line(&self, key: &PoolKey, class: &PodNetwork, pod: &Pod) {
        let (is_new, trouble) = self.pools.remember(key, |memory| {
            memory.class = Some(class.clone());
            (memory.waiting.insert(pod.key()), memory.trouble.clone())
        });
        if is_new {
            debug!("Pod {} waits for pool {key}", pod.key());
            metrics::POOL_CLAIMS.of(["miss"]).inc();
            self.pools.queue.push(key.clone());
        }
        if let Some((reason, message)) = trouble {
            self.arrivals.has_failed(&pod.key());
            self.context.events.warn(pod.object_ref(&()), reason, message, None);
        }
    }

    /// Retires the idle ports that have one of these addresses, which a pod has asked for. Their going wakes it.
    pub(in crate::controller::ports) async fn free_addresses(
        &self,
        network: &Id,
        addresses: &[IpAddr],
    ) -> Result<(), Trouble> {
        let pools = if addresses.is_empty() { Vec::new() } else { self.context.pools.all() };
        for pool in pools.iter().filter(|pool| pool.spec.network.as_ref().is_some_and(|it| it.id == *network)) {
            let holders = pool
                .spec
                .ports
                .iter()
                .filter(|(_, port)| port.binding.addresses.iter().any(|it| addresses.contains(it)));
            let idle = holders.filter(|(id, port)| !port.retire && !self.ledger(pool).is_claimed(id));
            self.swap(pool, &Vec::from_iter(idle.map(|(id, port)| retire(id, port)))).await?;
        }
        Ok(())
    }

    /// Looks after a pod that has a pooled port.
    pub(in crate::controller::ports) async fn follow_claim(
        &self,
        pod: &Pod,
        record: &KuryrPort,
    ) -> Result<Outcome, Trouble> {
        let Some((pool, claim)) = record.claim() else { return Ok(Outcome::Done) };
        let (object, port, settings) = (pod.key(), &claim.port, &self.context.settings.pods);
        let pool = ObjectKey::cluster_wide(pool);
        // The watch of pools may be behind another controller's claim, on which the pod has just started.
        if is_void(pod, record, self.context.pools.get(&pool).as_deref())
            && is_void(pod, record, self.context.cluster.get(&pool).await?.as_ref())
        {
            info!(%object, %port, "Pod {object} cannot have port {port} on its node, and gets another");
            self.return_port(record, true).await?;
            return self.forget_vifs(record).await.map(|()| Outcome::Done);
        }
        let Some(pool) = self.pool_listing(record).filter(|_| pod.has_network()) else { return Ok(Outcome::Done) };
        // The node may have started the pod before it heard that the port is to retire.
        if pool.spec.ports.get(port).is_some_and(|listed| listed.retire) {
            self.retire_port_of(pod, record).await?;
        }
        let lacks_name = settings.name_ports && record.status.pool.as_ref().is_some_and(|it| !it.named);
        if lacks_name && pool.is_of(&self.context.cluster_id) {
            let (name, device) = (port_name(settings, &object.to_string()), device_id(&record.first_owner()));
            let naming = self.context.neutron.name_port(port, &name, &device);
            let Ok(named) = timeout(NAMING_PATIENCE, naming).await else { return Ok(Outcome::Failed) };
            named?;
            let written = self.context.cluster.update(record, json!({"status": {"pool": {"named": true}}})).await?;
            self.context.port_records.catch_up_with(&written).await;
        }
        Ok(Outcome::Done)
    }

    /// The pool on the record's node that lists the port which the record claims.
    pub(in crate::controller::ports) fn pool_listing(&self, record: &KuryrPort) -> Option<Arc<KuryrPortPool>> {
        let (name, claim) = record.claim()?;
        let pool = self.context.pools.get(&ObjectKey::cluster_wide(name))?;
        (pool.spec.node_name == record.spec.pod_node_name && pool.spec.ports.contains_key(&claim.port)).then_some(pool)
    }

    /// No other pod is to get the port. A pod that runs on it keeps it until it ends, and any other is refused it.
    pub(in crate::controller::ports) async fn retire_port_of(
        &self,
        pod: &Pod,
        record: &KuryrPort,
    ) -> Result<(), Trouble> {
        let (Some(pool), Some((_, claim))) = (self.pool_listing(record), record.claim()) else { return Ok(()) };
        let keeper = pod.has_network().then_some(record.spec.pod_uid.as_str());
        let is_due = |listed: &&PoolPort| !listed.retire || (keeper.is_some() && listed.kept_for.is_none());
        let listed = pool.spec.ports.get(&claim.port).filter(is_due);
        self.swap(&pool, listed.map(|listed| retire_after(&claim.port, listed, keeper)).as_slice()).await
    }

    /// It does not wait for the sandbox to go: the node plugs the port afresh only after that.
    pub(in crate::controller::ports) async fn return_port(
        &self,
        record: &KuryrPort,
        is_void: bool,
    ) -> Result<(), Trouble> {
        let Some((name, claim)) = record.claim() else { return Ok(()) };
        let pool = self.context.pools.get(&ObjectKey::cluster_wide(name));
        let Some(pool) = pool.filter(|pool| pool.spec.ports.contains_key(&claim.port)) else {
            self.strays.expect(Owner::Pool(name.into()));
            return Ok(());
        };
        let (object, port) = (record.key(), &claim.port);
        let neighbours = self.records_on(&pool.spec.node_name);
        let is_shared =
            is_void || neighbours.iter().any(|other| other.key() != object && other.ports().any(|id| id == *port));
        if let Some(swap) = give_back(&pool, &claim, &object.namespace, is_shared) {
            self.swap(&pool, &[swap]).await?;
            info!(%object, %port, "Pod {object} has given port {port} back to pool {name}");
        }
        Ok(())
    }
}
