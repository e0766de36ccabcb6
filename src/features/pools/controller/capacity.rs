//! Shares out the addresses and the quota that are left, so that idle ports never keep a pod or a VM from one.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::debug;

use super::{PoolKey, PoolManager};
use crate::api::Id;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::pod_network::PodNetwork;
use crate::clients::openstack::Error;
use crate::features::pools::plan::sizing::{Role, capacity, room_in, share};
use crate::runtime::lock;

const MEASURE: Duration = Duration::from_secs(60);
const SOONEST_MEASURE: Duration = Duration::from_secs(3);
/// A share above this is more than a pool ordinarily holds, so the pools need not all be told when it changes.
const AMPLE: usize = 64;

/// A project and a network that are not both the usual ones. They have limits of their own, which we do not measure.
type Place = (Option<Id>, Id);

#[derive(Default)]
pub struct Rations {
    is_measured: bool,
    /// Of the usual project and network. It counts every pool, and is shared by the nodes.
    cluster: Ration,
    /// Each is shared by its pools.
    places: HashMap<Place, Ration>,
}

#[derive(Default)]
struct Ration {
    capacity: Option<usize>,
    /// Each pool's pods: those with a port, and those that wait. The sums are kept, as every pass needs them.
    loads: HashMap<PoolKey, (usize, usize)>,
    pods: usize,
    waiting: usize,
    share: Option<usize>,
}

impl Ration {
    fn note(&mut self, key: &PoolKey, load: Option<(usize, usize)>) {
        let old = match load {
            Some(load) => self.loads.insert(key.clone(), load),
            None => self.loads.remove(key),
        };
        let old = old.unwrap_or_default();
        let new = load.unwrap_or_default();
        self.pods = self.pods + new.0 + new.1 - old.0 - old.1;
        self.waiting = self.waiting + new.1 - old.1;
    }

    fn lower_to(&mut self, at_most: usize) {
        self.capacity = Some(self.capacity.unwrap_or(usize::MAX).min(at_most));
    }
}

impl PoolManager<'_> {
    fn place_of(&self, class: &PodNetwork) -> Option<Place> {
        let site = self.topology.site();
        let is_usual = class.project == site.project && site.default_class().is_some() && !class.chosen.subnets;
        (!is_usual).then(|| (class.project.clone(), class.id.clone()))
    }

    /// Notes a pool's pods. Returns its share of idle ports, if known, and whether any pod waits for any pool.
    pub(super) fn account(&self, pool: &KuryrPortPool, role: Role, load: (usize, usize)) -> (Option<usize>, bool) {
        let key = PoolKey::of(pool);
        let has_default = !self.settings.pods.per_namespace;
        let special = self.caches.pools.in_group(&key.node).len().saturating_sub(has_default.into());
        let mut rations = lock(&self.rations);
        rations.cluster.note(&key, Some(load));
        let mut part = self.share_among_nodes(&mut rations).map(|share| role.part_of(share, special, has_default));
        if let Some((class, place)) = pool.spec.network.as_ref().and_then(|class| Some((class, self.place_of(class)?)))
        {
            let ration = rations.places.entry(place).or_default();
            ration.note(&key, Some(load));
            if (!has_default || class.chosen.subnets)
                && let Some(room) = capacity(&room_in(class), 0, self.pool_settings().reserve)
            {
                ration.lower_to(room);
            }
            let share = self.share_out(ration, ration.loads.len());
            part = part.map(|part| part.min(share));
        }
        (part, rations.cluster.waiting > 0)
    }

    pub(super) fn close_account(&self, key: &PoolKey) {
        let mut rations = lock(&self.rations);
        rations.cluster.note(key, None);
        rations.places.retain(|_, ration| {
            ration.note(key, None);
            !ration.loads.is_empty()
        });
        self.share_among_nodes(&mut rations);
    }

    fn share_among_nodes(&self, rations: &mut Rations) -> Option<usize> {
        rations.is_measured.then(|| self.share_out(&mut rations.cluster, self.caches.kuryr_nodes.count()))
    }

    fn share_out(&self, ration: &mut Ration, among: usize) -> usize {
        let new = share(ration.capacity, ration.pods, among, ration.share);
        let old = ration.share.replace(new);
        if old != Some(new) && old.min(Some(new)) < Some(AMPLE) {
            ration.loads.keys().for_each(|key| self.queue.push(key.clone()));
        }
        new
    }

    fn pooled_ports(&self, is_counted: impl Fn(&KuryrPortPool) -> bool) -> usize {
        self.caches.pools.all().iter().filter(|pool| is_counted(pool)).map(|pool| pool.spec.ports.len()).sum()
    }

    /// Neutron had no room for `count` more. That is worth knowing even where we may not ask how much is left.
    pub(super) fn ran_short(&self, class: &PodNetwork, count: usize, is_of_quota: bool) {
        let site = self.topology.site();
        let is_on_usual_subnets = site.default_class().is_some() && !class.chosen.subnets;
        let is_clusters = if is_of_quota { class.project == site.project } else { is_on_usual_subnets };
        let place = self.place_of(class).filter(|_| !is_clusters);
        let is_there = |pool: &KuryrPortPool| pool.spec.network.as_ref().and_then(|it| self.place_of(it)) == place;
        let at_most = (self.pooled_ports(|pool| place.is_none() || is_there(pool)) + count).saturating_sub(1);
        let mut rations = lock(&self.rations);
        match place.and_then(|place| rations.places.get_mut(&place)) {
            Some(ration) => {
                ration.lower_to(at_most);
                self.share_out(ration, ration.loads.len());
            }
            None => {
                rations.cluster.lower_to(at_most);
                self.share_among_nodes(&mut rations);
                self.remeasure.notify_one();
            }
        }
    }

    /// Lets the pods and pools that lack an address or quota try again at once.
    pub fn room_was_made(&self) {
        self.wakeups.wake_a_pod_awaiting_release();
        for (key, memory) in lock(&self.memory).iter_mut() {
            if memory.small_batch.is_some() && !memory.waiting.is_empty() && memory.resting.take().is_some() {
                self.queue.push(key.clone());
            }
        }
    }

    pub(super) async fn run_capacity_checks(&self) -> Infallible {
        if !self.settings.pools.enabled {
            return std::future::pending().await;
        }
        loop {
            match self.measure_room().await {
                Ok(()) => drop(timeout(MEASURE, self.remeasure.notified()).await),
                Err(error) => {
                    debug!("The room for idle ports is not known. {error}");
                    self.topology.invalidate();
                    self.topology.confirmed().await;
                }
            }
            sleep(SOONEST_MEASURE).await;
        }
    }

    async fn measure_room(&self) -> Result<(), Error> {
        let neutron = &self.clients.neutron;
        let site = self.topology.site();
        let addresses = async {
            match site.default_class() {
                Some(network) => neutron.address_room(network).await,
                None => Ok(Vec::new()),
            }
        };
        let (addresses, quota) = tokio::join!(addresses, neutron.quotas(site.project.as_ref()));
        let addresses = addresses.map(|subnets| Vec::from_iter(subnets.iter().map(|subnet| subnet.room)));
        let quota = quota.map(|mut all| Vec::from_iter(all.remove("port")));
        let mut rooms = Vec::new();
        for answer in [addresses, quota] {
            match answer {
                Ok(found) => rooms.extend(found),
                // A cloud's policy may keep either from us. We then learn the limit by meeting it.
                Err(error) if error.refusal().is_some() && !error.is_outage() => debug!("{error}"),
                Err(error) => return Err(error),
            }
        }
        let measured = capacity(&rooms, self.pooled_ports(|_| true), self.pool_settings().reserve);
        let mut rations = lock(&self.rations);
        // What a refusal has taught holds only for as long as pods wait.
        let learnt = |ration: &Ration| ration.capacity.filter(|_| ration.waiting > 0);
        rations.places.values_mut().for_each(|ration| ration.capacity = learnt(ration));
        rations.cluster.capacity = [measured, learnt(&rations.cluster)].into_iter().flatten().min();
        rations.is_measured = true;
        self.share_among_nodes(&mut rations);
        Ok(())
    }
}
