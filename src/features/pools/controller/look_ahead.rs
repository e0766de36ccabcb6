//! Has ports made for pods that are about to come: those that a Deployment has yet to create, those that are not
//! scheduled yet, and the successors of pods that a policy has moved into a new class.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::api::ObjectMeta;
use tokio::time::{Instant, sleep, timeout};

use super::{PoolKey, PoolManager};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::api::{Object, ObjectKey};
use crate::features::pools::plan::look_ahead::{expected_nodes, merge_alike};
use crate::features::pools::plan::offer::node_can_decide;
use crate::features::pools::plan::sizing::cluster_budget;
use crate::framework::caches::LACKING_PODS;
use crate::runtime::lock;
use crate::shared::topology::plan::projects::ProjectResource;

/// A pod that has not come after this time is held up by a quota or finds no node, and may never come.
const UPCOMING_TIMEOUT: Duration = Duration::from_secs(60);
/// While pods are expected, their classes are worked out again this often, because their groups may become ready.
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A round is followed by a pause this many times as long as it took.
const PAUSE_FACTOR: u32 = 20;
/// Policies are often applied one after another, so a running pod's new class gets a pool only if it lasts this long.
const NEW_CLASS_DELAY: Duration = Duration::from_secs(10);

#[derive(PartialEq)]
pub struct Upcoming {
    pub class: PodNetwork,
    pub pods: usize,
}

/// When each Deployment or pod, identified by its UID and generation, was first seen to lack a pod or a node.
type FirstSeen = HashMap<(Option<String>, Option<i64>), Instant>;

impl PoolManager<'_> {
    pub(super) async fn run_look_ahead(&self) -> Infallible {
        let mut changes =
            stream::select(self.caches.deployments.changes(), self.caches.unscheduled_pods.changes()).boxed();
        let mut first_seen = FirstSeen::new();
        loop {
            let began = Instant::now();
            let pods = self.upcoming_pods(&mut first_seen);
            self.policies.expect_pods(pods.iter().map(|(pod, _)| pod.clone()).collect());
            let new = self.upcoming_by_pool(&pods);
            let old = std::mem::take(&mut *lock(&self.upcoming));
            let changed = old.keys().chain(new.keys()).filter(|key| old.get(key) != new.get(key));
            changed.for_each(|key| self.queue.push(key.clone()));
            *lock(&self.upcoming) = new;
            sleep(began.elapsed() * PAUSE_FACTOR).await;
            match pods.is_empty() {
                true => drop(changes.next().await),
                false => drop(timeout(RECHECK_INTERVAL, changes.next()).await),
            }
        }
    }

    /// Returns one pod of each kind that is expected, with their number. It also updates `first_seen`.
    fn upcoming_pods(&self, first_seen: &mut FirstSeen) -> Vec<(Arc<Pod>, usize)> {
        let before = std::mem::take(first_seen);
        let mut is_recent = |metadata: &ObjectMeta| {
            let version = (metadata.uid.clone(), metadata.generation);
            let since = before.get(&version).copied().unwrap_or_else(Instant::now);
            first_seen.insert(version, since);
            since.elapsed() < UPCOMING_TIMEOUT
        };
        let deployments = self.caches.deployments.by_index(LACKING_PODS);
        let mut pods =
            Vec::from_iter(deployments.iter().filter(|it| is_recent(&it.metadata)).flat_map(|it| it.missing.clone()));
        let unscheduled = self.caches.unscheduled_pods.all().into_iter();
        pods.extend(
            unscheduled.filter(|pod| !pod.is_terminating() && is_recent(&pod.object_meta())).map(|pod| (pod, 1)),
        );
        merge_alike(pods.into_iter())
    }

    fn upcoming_by_pool(&self, pods: &[(Arc<Pod>, usize)]) -> HashMap<PoolKey, Upcoming> {
        let mut by_pool = HashMap::new();
        if pods.is_empty() {
            return by_pool;
        }
        let nodes = self.caches.nodes.all();
        let schedulable =
            Vec::from_iter(nodes.iter().filter(|it| it.is_ready && !it.is_leaving()).map(|it| it.key().name));
        // Creating a Deployment costs a tenant no quota, so all guesses together get only half of the budget.
        let mut room = cluster_budget(nodes.len(), None) / 2;
        for (pod, count) in pods {
            let (nodes, each) = expected_nodes(pod, *count, &schedulable);
            let each = each.min(room / nodes.len().max(1));
            let Some(class) = self.network_of(pod).filter(|_| each > 0) else { continue };
            room -= each * nodes.len();
            let mut placed = Pod::clone(pod);
            for node in nodes {
                placed.spec.node_name = node.as_str().into();
                let Some(security_groups) = self.policies.ready_groups_for(&placed) else { continue };
                let class = PodNetwork { security_groups: security_groups.into(), ..class.clone() };
                if let Some(key) = self.pool_of(node, &class) {
                    by_pool.entry(key).or_insert(Upcoming { class, pods: 0 }).pods += each;
                }
            }
        }
        by_pool
    }

    /// Returns the project and network of a pod that has no options, if they are known.
    fn network_of(&self, pod: &Pod) -> Option<PodNetwork> {
        self.caches.namespaces.get(&ObjectKey::cluster_wide(pod.namespace())).filter(|it| node_can_decide(pod, it))?;
        let project = self.topology.project_of(self.caches, ProjectResource::Port, pod.namespace()).ok()??;
        let shared = self.topology.defaults().default_network().cloned();
        Some(PodNetwork { project, ..shared.or_else(|| self.networks.network_of(pod.namespace()))? })
    }

    /// Has a pool made for the class into which a policy has moved this running pod, if the budget has room for it.
    pub(super) fn prepare_for_successors(&self, pool: &KuryrPortPool, kuryr_port: &KuryrPort) {
        let Some((former, groups)) = pool.spec.network.as_ref().zip(kuryr_port.status.security_groups.as_ref()) else {
            return;
        };
        if *groups == former.security_groups || !self.has_budget_to_spare() {
            return;
        }
        let class = PodNetwork { security_groups: groups.clone(), ..former.clone() };
        let key = self.pool_of(&pool.spec.node_name, &class);
        if let Some(key) = key.filter(|key| self.caches.pools.get(&key.object()).is_none()) {
            self.with_state(&key, |state| {
                state.class = Some(class.into());
                state.prepare_at.get_or_insert_with(|| Instant::now() + NEW_CLASS_DELAY);
            });
            self.queue.push(key);
        }
    }
}
