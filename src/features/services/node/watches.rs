//! The watches from which a node serves Services, and the check that the daemon is allowed to run them.

use std::convert::Infallible;
use std::time::Duration;

use kube::runtime::watcher;
use tokio::time::{Instant, timeout};

use super::{EndpointChange, ServiceAgent};
use crate::api::ObjectKey;
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_node::KuryrNode;
use crate::api::service::{EndpointSlice, Service};
use crate::clients::kubernetes::{Cache, Error};
use crate::features::services::plan::external_ips::API_SERVICE;
use crate::features::services::plan::proxy::table::Owner;
use crate::runtime::{Health, clock};

/// If the lists take longer than this, the daemon checks whether it lacks the rights for them.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Caches {
    pub services: Cache<Service>,
    /// They are grouped by the `namespace/name` of their Service.
    pub slices: Cache<EndpointSlice>,
    pub nodes: Cache<KuryrNode>,
    pub cluster: Cache<KuryrCluster>,
}

impl Caches {
    pub fn new() -> Self {
        Self {
            services: Cache::new("The watch of Services"),
            slices: Cache::<EndpointSlice>::new("The watch of EndpointSlices")
                .indexed_by(|it| &it.service)
                .reporting_moves(),
            nodes: Cache::new("The watch of all KuryrNodes"),
            cluster: Cache::new("The watch of the KuryrCluster"),
        }
    }
}

/// Why the node cannot serve Services from their EndpointSlices.
pub enum Obstacle {
    /// The controller has not written the KuryrCluster yet.
    NoCluster,
    Refused(Error),
}

impl Obstacle {
    pub fn error(&self) -> Option<String> {
        let Self::Refused(error) = self else { return None };
        Some(format!("The node leaves Services to Octavia or kube-proxy. {error}"))
    }
}

impl ServiceAgent {
    pub(super) async fn run_watches(&self, health: &Health) -> Infallible {
        let Caches { services, slices, nodes, cluster } = &self.caches;
        let client = &self.context.cluster;
        let all = watcher::Config::default;
        let started = clock::now();
        let slice_changed = |slice: &EndpointSlice| {
            // A slice that has been deleted or listed again still has the time of its last change.
            let is_present = slices.get(&ObjectKey::of(&slice.metadata)).is_some();
            let triggered = slice.trigger_time.filter(|time| is_present && *time >= started);
            let change = slices.has_synced().then(|| EndpointChange { received: Instant::now(), triggered });
            slice.service_key().into_iter().for_each(|key| self.enqueue(Owner::Service(key), change));
            if slice.service == API_SERVICE {
                self.view_changed();
            }
        };
        // The slices of a headless Service are of no use here, and may be large.
        let with_cluster_ip = all().labels("!service.kubernetes.io/headless");
        tokio::select! {
            never = services.run_watch(client, all(), health, |it| self.enqueue(Owner::Service(it.key()), None)) => never,
            never = slices.run_watch(client, with_cluster_ip, health, slice_changed) => never,
            never = nodes.run_watch(client, all(), health, |_| self.view_changed()) => never,
            never = cluster.run_watch(client, all(), health, |_| self.view_changed()) => never,
        }
    }

    /// Waits until the caches are filled, or until it is clear that they will not be. While the API server is merely
    /// unreachable, it goes on waiting, and what an earlier daemon has set up stays in place.
    pub(super) async fn obstacle(&self) -> Option<Obstacle> {
        let Caches { services, slices, nodes, cluster } = &self.caches;
        let client = &self.context.cluster;
        let filled = async || {
            tokio::join!(
                services.wait_until_synced(),
                slices.wait_until_synced(),
                nodes.wait_until_synced(),
                cluster.wait_until_synced()
            );
            // A table without these would drop the calls of load balancers. Only a node watches them.
            if self.stand_in.is_none() {
                self.context.load_balancers.wait_until_synced().await;
            }
        };
        let key = ObjectKey { namespace: "default".into(), name: "kubernetes".into() };
        while timeout(LIST_TIMEOUT, filled()).await.is_err() {
            let probe = async {
                client.get_by_list::<Service>(&key).await?;
                client.get_by_list::<EndpointSlice>(&key).await?;
                client.get_by_list::<KuryrCluster>(&KuryrCluster::key()).await
            };
            match probe.await {
                Err(error @ Error::Forbidden(_)) => return Some(Obstacle::Refused(error)),
                Ok(None) => return Some(Obstacle::NoCluster),
                _ => {}
            }
        }
        cluster.get(&KuryrCluster::key()).is_none().then_some(Obstacle::NoCluster)
    }
}
