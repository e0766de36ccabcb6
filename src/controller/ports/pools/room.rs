//! Shares out the addresses and the quota that are left, so that idle ports never keep a pod or a VM from one.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::debug;

use super::PoolKey;
use crate::controller::ports::Ports;
use crate::openstack::Error;
use crate::plan::pools::sizing::{capacity, share};
use crate::runtime::lock;

const MEASURE: Duration = Duration::from_secs(60);
const SOONEST_MEASURE: Duration = Duration::from_secs(3);
/// A share above this is more than a pool ordinarily holds, so the pools need not all be told when it changes.
const AMPLE: usize = 64;

#[derive(Default)]
pub struct Rations {
    is_measured: bool,
    capacity: Option<usize>,
    /// Each pool's pods: those with a port, and those that wait. The sums are kept, as every pass needs them.
    loads: HashMap<PoolKey, (usize, usize)>,
    pods: usize,
    waiting: usize,
    share: Option<usize>,
}

impl Ports<'_> {
    /// Notes a pool's pods. Returns its share of idle ports, if known, and whether any pod waits for any pool.
    pub(super) fn account(&self, key: &PoolKey, load: Option<(usize, usize)>) -> (Option<usize>, bool) {
        self.ration(|rations| {
            let old = match load {
                Some(load) => rations.loads.insert(key.clone(), load),
                None => rations.loads.remove(key),
            };
            let (old, new) = (old.unwrap_or_default(), load.unwrap_or_default());
            rations.pods = rations.pods + new.0 + new.1 - old.0 - old.1;
            rations.waiting = rations.waiting + new.1 - old.1;
        })
    }

    fn ration(&self, change: impl FnOnce(&mut Rations)) -> (Option<usize>, bool) {
        let mut rations = lock(&self.pools.rations);
        change(&mut rations);
        let new = rations
            .is_measured
            .then(|| share(rations.capacity, rations.pods, self.context.nodes.count(), rations.share));
        let old = std::mem::replace(&mut rations.share, new);
        if old != new && old.min(new) < Some(AMPLE) {
            rations.loads.keys().for_each(|key| self.pools.queue.push(key.clone()));
        }
        (new, rations.waiting > 0)
    }

    fn pooled_ports(&self) -> usize {
        self.context.pools.all().iter().map(|pool| pool.spec.ports.len()).sum()
    }

    /// Neutron had no room for `count` more. That is worth knowing even where we may not ask how much is left.
    pub(super) fn ran_short(&self, count: usize) {
        let at_most = (self.pooled_ports() + count).saturating_sub(1);
        self.ration(|rations| rations.capacity = Some(rations.capacity.unwrap_or(usize::MAX).min(at_most)));
        self.pools.remeasure.notify_one();
    }

    /// Lets the pods and pools that lack an address or quota try again at once.
    pub(in crate::controller::ports) fn room_was_made(&self) {
        if let Some(pod) = lock(&self.short_of_room).pop_first() {
            self.queue.push(pod);
        }
        for (key, memory) in lock(&self.pools.memory).iter_mut() {
            if memory.small_batch.is_some() && !memory.waiting.is_empty() && memory.resting.take().is_some() {
                self.pools.queue.push(key.clone());
            }
        }
    }

    pub(super) async fn keep_measuring_room(&self) -> Infallible {
        if !self.context.settings.pools.enabled {
            return std::future::pending().await;
        }
        loop {
            match self.measure_room().await {
                Ok(()) => drop(timeout(MEASURE, self.pools.remeasure.notified()).await),
                Err(error) => {
                    debug!("The room for idle ports is not known. {error}");
                    self.context.topology.doubt();
                    self.context.topology.confirmed().await;
                }
            }
            sleep(SOONEST_MEASURE).await;
        }
    }

    async fn measure_room(&self) -> Result<(), Error> {
        let (neutron, network) = (&self.context.neutron, self.context.topology.pod_network());
        let (addresses, quota) =
            tokio::join!(neutron.address_room(&network), neutron.port_quota(network.project.as_ref()));
        let mut rooms = Vec::new();
        for answer in [addresses, quota] {
            match answer {
                Ok(found) => rooms.extend(found),
                // A cloud's policy may keep either from us. We then learn the limit by meeting it.
                Err(Error::Refused(refusal)) if refusal.status.is_client_error() => debug!("{refusal}"),
                Err(error) => return Err(error),
            }
        }
        let measured = capacity(&rooms, self.pooled_ports(), self.context.settings.pools.reserve);
        self.ration(|rations| {
            let learnt = rations.capacity.filter(|_| rations.waiting > 0);
            (rations.is_measured, rations.capacity) = (true, [measured, learnt].into_iter().flatten().min());
        });
        Ok(())
    }
}
