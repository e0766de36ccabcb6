//! Gets a port for a pod that has none, either from a pool or by creating one. That depends on the pod's options and on
//! its class, which is its project, network and security groups.

use kube::Resource;

use super::PodReconciler;
use super::error::PodError;
use super::waiting::WaitReason;
use crate::api::kuryr_port::KuryrPort;
use crate::api::notices::WarningEvent;
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::features::pools::controller::PoolKey;
use crate::framework::queue::Outcome;

impl PodReconciler<'_> {
    /// Gives the pod its ports, or leaves it waiting for whatever is still missing.
    pub(super) async fn assign_ports(&self, pod: &Pod, kuryr_port: Option<&KuryrPort>) -> Result<Outcome, PodError> {
        // A running pod whose KuryrPort was removed by force gets its pooled port back. This does not apply to an empty
        // KuryrPort, whose claim on that very port the node may have refused.
        if kuryr_port.is_none()
            && let Some((pool, class)) = self.pools.pool_of_running_pod(pod)
            && self.options.is_class_granted(pod, &class).await?
        {
            self.pools.cancel_request(&pod.key(), Some(&pool));
            return self.assign_from_pool(&pool, &class, pod, kuryr_port).await;
        }
        if !self.policies.are_current_in(pod.namespace()).await? {
            // The cache lacks one of the namespace's policies. Its arrival requeues the pod, and the retry covers a
            // policy that has been deleted again.
            return Ok(Outcome::Failed);
        }
        let resolved = self.options.resolve(pod, kuryr_port, &self.pending_pods).await;
        // A pod with further networks has to wait for Neutron anyway, so all of its ports are created in one call.
        let has_one_port = self.options.selections_of(pod).is_ok_and(|further| further.is_empty());
        // An earlier attempt with other annotations may have left resources that only `resume_creating_ports` cleans
        // up.
        let has_begun = kuryr_port.is_some_and(|kuryr_port| kuryr_port.status.pod_options.is_some());
        let poolable = resolved
            .as_ref()
            .ok()
            .and_then(Option::as_ref)
            .filter(|it| it.can_use_pool() && has_one_port && !has_begun);
        let pool = poolable.and_then(|resolved| self.pools.pool_for(pod, &resolved.class));
        self.pools.cancel_request(&pod.key(), pool.as_ref());
        let Some(resolved) = resolved? else { return Ok(Outcome::Done) };
        self.pending_pods.set_wait_reason(&pod.key(), if pool.is_some() { WaitReason::Pool } else { WaitReason::Port });
        let outcome = match (pool, kuryr_port) {
            (Some(pool), _) => self.assign_from_pool(&pool, &resolved.class, pod, kuryr_port).await,
            (None, None) => self.create_kuryr_port_and_ports(pod, &resolved).await,
            (None, Some(kuryr_port)) => self.resume_creating_ports(pod, &resolved, kuryr_port).await,
        };
        outcome.inspect_err(|error| self.pools.invalidate_class(&resolved.class, error))
    }

    async fn assign_from_pool(
        &self,
        pool: &PoolKey,
        class: &PodNetwork,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
    ) -> Result<Outcome, PodError> {
        if let Some(WarningEvent { reason, message }) = self.pools.claim(pool, class, pod, kuryr_port).await? {
            self.pending_pods.mark_failed(&pod.key());
            self.clients.events.warn(pod.object_ref(&()), reason, message, None);
        }
        Ok(Outcome::Done)
    }
}
