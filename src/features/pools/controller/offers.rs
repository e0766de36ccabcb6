//! Lets the nodes choose ports. It says in each pool to which pods its ports may go, and records what the nodes chose.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::PoolManager;
use crate::api::ObjectKey;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool, NodeClaim, Offer};
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::features::policy::plan::assignment::ClassGroups;
use crate::features::pools::plan::offer::{annotations_for, is_offered, node_can_decide};
use crate::features::pools::plan::port_state::unrecorded_claim;
use crate::runtime::lock;
use crate::shared::ports::controller::error::PortError;

/// If a node has chosen no port for a pod after this time, the controller picks one. The pod may be waiting for a
/// volume, or the daemon may be unable to read something.
const NODE_CHOICE_TIMEOUT: Duration = Duration::from_secs(10);

impl PoolManager<'_> {
    /// Returns the offer of a pool of this class. While the class's groups are being changed, the `present` offer
    /// stays. That is safe because it names the generations of their policies, so it fits no pod under a newer policy.
    pub(super) fn offer_for(&self, class: &PodNetwork, present: Option<&Offer>) -> Option<Offer> {
        if !class.chosen.is_nothing() {
            return None;
        }
        let groups = match self.policies.class_groups(&class.security_groups) {
            ClassGroups::Complete(groups) => groups,
            ClassGroups::Changing => present?.groups.clone(),
            ClassGroups::Unfit => return None,
        };
        let defaults = self.topology.defaults();
        let namespace_uid = match defaults.default_network() {
            Some(_) => None,
            None => {
                let kuryr_network = self.caches.kuryr_networks.by_index(class.id.as_str()).pop()?;
                Some(self.caches.namespaces.get(&ObjectKey::cluster_wide(kuryr_network.namespace()))?.uid().into())
            }
        };
        let projects = self
            .settings
            .projects
            .of_pods
            .then(|| annotations_for(class.project.as_ref(), defaults.project.as_ref()).into());
        Some(Offer { namespace_uid, projects, groups, ignores_policies: !self.policies.are_enforced() })
    }

    /// Whether a pool of this class should have no offer yet, so that the first calls of its pods find their peers
    /// ready.
    pub(super) fn is_too_early_for_offer(&self, class: &PodNetwork) -> bool {
        self.policies.are_running_pods_behind(&class.security_groups)
    }

    /// `class` is the pool's current class, or `None` if it takes no new pods. Returns whether its first offer is being
    /// held back for a moment.
    pub(super) async fn store_offer(
        &self,
        pool: &KuryrPortPool,
        class: Option<&PodNetwork>,
    ) -> Result<bool, PortError> {
        let class = class.filter(|_| pool.belongs_to_cluster(&self.clients.cluster_id));
        let offer = class.and_then(|class| self.offer_for(class, pool.spec.offer.as_ref()));
        if pool.spec.offer.is_none() && offer.is_some() && class.is_some_and(|it| self.is_too_early_for_offer(it)) {
            return Ok(true);
        }
        if offer != pool.spec.offer {
            // A merge patch would keep the groups that the new offer lacks.
            let change = match offer {
                Some(offer) => json!({"op": "add", "path": "/spec/offer", "value": offer}),
                None => json!({"op": "remove", "path": "/spec/offer"}),
            };
            let patch = json!([{"op": "test", "path": "/metadata/uid", "value": pool.metadata.uid()}, change]);
            self.caches.pools.catch_up_with(&self.clients.kubernetes.json_patch(&pool.key(), patch).await?).await;
        }
        Ok(false)
    }

    /// Returns for how much longer the pod's node may choose its port, or `None` if the controller must.
    pub fn time_for_node(&self, pod: &Pod) -> Option<Duration> {
        let node = self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(&pod.spec.node_name))?;
        let namespace = self.caches.namespaces.get(&ObjectKey::cluster_wide(pod.namespace()))?;
        let waited = lock(&self.requests).get(&pod.key()).map(|request| request.since.elapsed());
        let remaining = NODE_CHOICE_TIMEOUT.checked_sub(waited.unwrap_or_default()).filter(|it| !it.is_zero());
        remaining.filter(|_| node.chooses_ports() && !pod.has_network() && node_can_decide(pod, &namespace))
    }

    /// Whether the node will find that a pool of this class is for the pod. It will not if the pod has to go without
    /// one of its security groups.
    pub fn will_be_offered(&self, pod: &Pod, class: &PodNetwork) -> bool {
        let namespace = self.caches.namespaces.get(&ObjectKey::cluster_wide(pod.namespace()));
        let groups = self.policies.group_generations(pod);
        self.offer_for(class, None).zip(namespace).is_some_and(|(offer, it)| is_offered(&offer, &it, groups.as_ref()))
    }

    /// Returns the port that the pod's node has given it and its pool, if the pod's KuryrPort does not name it yet.
    pub async fn unrecorded_claim(
        &self,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
    ) -> Result<Option<(Arc<KuryrPortPool>, Claim)>, PortError> {
        let with_claim = |pool: Arc<KuryrPortPool>| {
            let claim = unrecorded_claim(&pool, pod, kuryr_port)?.clone();
            Some((pool, claim))
        };
        match self.caches.pools.by_index(&pod.spec.node_name).into_iter().find_map(with_claim) {
            // A cached claim may be older than the KuryrPort, so the API server must confirm it before a port is
            // undone.
            Some((pool, _)) if kuryr_port.is_some_and(|it| it.ports().next().is_some()) => {
                Ok(self.clients.kubernetes.get(&pool.key()).await?.map(Arc::new).and_then(with_claim))
            }
            found => Ok(found),
        }
    }

    /// Queues the pods whose claims the pool's node has reported or refused.
    pub(super) fn wake_reported_pods(&self, pool: &KuryrPortPool) {
        let report = &pool.status.report;
        let unrecorded = report.claims.iter().filter(|(uid, it)| !self.is_recorded(uid, it));
        unrecorded.for_each(|(_, it)| self.wakeups.pods.push(it.pod.clone()));
        if !report.refused.is_empty() {
            let kuryr_ports = self.caches.kuryr_ports.by_index(&pool.spec.node_name).into_iter();
            let refused = kuryr_ports.filter(|kuryr_port| report.refused.contains_key(&*kuryr_port.spec.pod_uid));
            refused.for_each(|kuryr_port| self.wakeups.pods.push(kuryr_port.key()));
        }
    }

    fn is_recorded(&self, pod_uid: &str, NodeClaim { pod, claim }: &NodeClaim) -> bool {
        self.caches.kuryr_ports.get(pod).is_some_and(|kuryr_port| kuryr_port.records(pod_uid, claim))
    }

    /// Releases the ports of pods that have ended before they got a KuryrPort. Returns whether any other pod with a
    /// port of this pool has none yet.
    pub(super) async fn release_claims_of_ended_pods(&self, pool: &KuryrPortPool) -> Result<bool, PortError> {
        let mut has_others = false;
        for (uid, it) in &pool.status.report.claims {
            if self.is_recorded(uid, it) || !pool.is_current(&it.claim) {
                continue;
            }
            let lives = |pod: &Pod| pod.uid() == uid && pod.needs_port() && pod.spec.node_name == pool.spec.node_name;
            // The watches are not ordered, so only the API server can tell that the pod has ended.
            if self.caches.pods.get(&it.pod).is_some_and(|pod| lives(&pod))
                || self.clients.kubernetes.get(&it.pod).await?.is_some_and(|pod| lives(&pod))
            {
                has_others = true;
            } else {
                self.end_generation(pool, &it.claim, &it.pod, false).await?;
            }
        }
        Ok(has_others)
    }
}
