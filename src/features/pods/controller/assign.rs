//! A pod's class, which is its project, network and security groups, and so where its port comes from.

use kube::Resource;

use super::PodReconciler;
use super::error::PodError;
use super::waiting::Awaited;
use crate::api::kuryr_port::KuryrPort;
use crate::api::notices::Complaint;
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::features::pools::controller::PoolKey;
use crate::framework::queue::Outcome;

impl PodReconciler<'_> {
    /// Gets a port for a pod that has none.
    pub(super) async fn place(&self, pod: &Pod, record: Option<&KuryrPort>) -> Result<Outcome, PodError> {
        // A record that has no port may have lost this very one, because the node refused it.
        if record.is_none()
            && let Some((pool, class)) = self.pools.pool_under(pod)
            && self.options.may_have(pod, &class).await?
        {
            self.pools.withdraw(&pod.key(), Some(&pool));
            return self.assign_from_pool(&pool, &class, pod, record).await;
        }
        if !self.policies.are_current_in(pod.namespace()).await? {
            // The policy that we lack wakes the pod sooner, unless it has gone again.
            return Ok(Outcome::Failed);
        }
        let order = self.options.order_for(pod, record, &self.arrivals).await;
        // A pod with further networks waits for Neutron anyway, and gets all of its ports from one call.
        let has_one_port = self.options.selections_of(pod).is_ok_and(|further| further.is_empty());
        // An earlier attempt, with other annotations, may have left what only `provide` clears away.
        let has_begun = record.is_some_and(|record| record.status.choices.is_some());
        let suited =
            order.as_ref().ok().and_then(Option::as_ref).filter(|it| it.suits_a_pool() && has_one_port && !has_begun);
        let pool = suited.and_then(|order| self.pools.pool_for(pod, &order.class));
        self.pools.withdraw(&pod.key(), pool.as_ref());
        let Some(order) = order? else { return Ok(Outcome::Done) };
        self.arrivals.waits_for(&pod.key(), if pool.is_some() { Awaited::Pool } else { Awaited::Port });
        let placed = match (pool, record) {
            (Some(pool), _) => self.assign_from_pool(&pool, &order.class, pod, record).await,
            (None, None) => self.record_and_provide(pod, &order).await,
            (None, Some(record)) => self.resume_providing(pod, &order, record).await,
        };
        placed.inspect_err(|error| self.pools.invalidate_class(&order.class, error))
    }

    async fn assign_from_pool(
        &self,
        pool: &PoolKey,
        class: &PodNetwork,
        pod: &Pod,
        record: Option<&KuryrPort>,
    ) -> Result<Outcome, PodError> {
        if let Some(Complaint { reason, message }) = self.pools.claim(pool, class, pod, record).await? {
            self.arrivals.has_failed(&pod.key());
            self.clients.events.warn(pod.object_ref(&()), reason, message, None);
        }
        Ok(Outcome::Done)
    }
}
