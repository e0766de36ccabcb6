//! Queues Services again when the nodes or the `hostNetwork` pods change.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::ServiceReconciler;
use crate::runtime::lock;
use crate::shared::load_balancer::plan::endpoints::host_network_node;

/// Nodes and pods change in bursts, and each update scans all of them, so changes are batched for this long.
const BATCH_INTERVAL: Duration = Duration::from_secs(1);
/// The scan of all pods is given at most a hundredth of the time.
const PAUSE_FACTOR: u32 = 100;

impl ServiceReconciler<'_> {
    pub(super) async fn run_node_watch(&self) -> Infallible {
        let mut changes = stream::select(self.caches.nodes.changes(), self.caches.kuryr_nodes.changes()).boxed();
        loop {
            changes.next().await;
            self.update_hosts();
            sleep(BATCH_INTERVAL).await;
        }
    }

    pub(super) fn update_hosts(&self) {
        let hosts = Arc::new(self.caches.hosts());
        if std::mem::replace(&mut *lock(&self.hosts), hosts.clone()) != hosts {
            self.enqueue_matching(|_| true);
        }
    }

    /// A `hostNetwork` pod allows its namespace to use its node as an endpoint. An EndpointSlice that was written by
    /// hand does not change when that pod starts or ends, so we watch the pods themselves.
    pub(super) async fn run_host_network_pod_watch(&self) -> Infallible {
        let mut changes = self.caches.pods.changes().boxed();
        let mut known = BTreeSet::new();
        loop {
            let began = Instant::now();
            let placements = self.caches.pods.all().into_iter().filter_map(|pod| {
                let node = host_network_node(&pod)?.to_owned();
                Some((pod.namespace().to_owned(), node))
            });
            let placements = BTreeSet::from_iter(placements);
            let changed =
                BTreeSet::from_iter(placements.symmetric_difference(&known).map(|(namespace, _)| namespace.clone()));
            if !changed.is_empty() {
                self.enqueue_matching(|service| changed.contains(service.namespace()));
            }
            known = placements;
            sleep(BATCH_INTERVAL.max(began.elapsed() * PAUSE_FACTOR)).await;
            changes.next().await;
        }
    }
}
