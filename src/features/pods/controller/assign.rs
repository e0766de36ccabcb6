//! Gets a port for a pod that has none. Most pods get one of a pool from their node, and the controller only records
//! that. For any other pod it picks or creates a port. That depends on the pod's options and on its class, which is its
//! project, network and security groups.

use crate::api::Object;

use super::PodReconciler;
use super::error::PodError;
use super::waiting::WaitReason;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool};
use crate::api::notices::WarningEvent;
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::features::pools::controller::PoolKey;
use crate::framework::queue::Outcome;

impl PodReconciler<'_> {
    /// Writes the port that the node has given the pod into the pod's KuryrPort. If the controller has got the pod
    /// other ports at the same time, it gives those up first.
    pub(super) async fn record_choice(
        &self,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
        pool: &KuryrPortPool,
        claim: &Claim,
    ) -> Result<Outcome, PodError> {
        let Some(class) = &pool.spec.network else { return Ok(Outcome::Failed) };
        match kuryr_port {
            Some(it) if it.claim().is_some_and(|(_, own)| own.port != claim.port) => {
                self.pools.release_port(it, true).await?;
            }
            Some(it) if it.claim().is_none() && (it.ports().next().is_some() || it.status.pod_options.is_some()) => {
                return self.give_up_ports(it).await;
            }
            _ => {}
        }
        self.pools.write_claim(pool, class, claim, pod, kuryr_port).await?;
        Ok(Outcome::Done)
    }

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
        if let Some(outcome) = self.leave_to_node(pod, kuryr_port).await? {
            return Ok(outcome);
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

    /// Sees to it that the pod's node finds a port for it. Returns `None` if the node will not choose one.
    ///
    /// The cached policies are good enough for this, because the node asks the API server before it chooses.
    async fn leave_to_node(&self, pod: &Pod, kuryr_port: Option<&KuryrPort>) -> Result<Option<Outcome>, PodError> {
        let Some(remaining) = self.pools.time_for_node(pod) else { return Ok(None) };
        let resolved = self.options.resolve(pod, kuryr_port, &self.pending_pods).await;
        let class = resolved.as_ref().ok().and_then(|it| Some(&it.as_ref()?.class));
        let pool = class.and_then(|class| self.pools.pool_for(pod, class));
        self.pools.cancel_request(&pod.key(), pool.as_ref());
        let Some(resolved) = resolved? else { return Ok(Some(Outcome::Done)) };
        let is_for_node = resolved.can_use_pool() && self.pools.will_be_offered(pod, &resolved.class);
        let Some(pool) = pool.filter(|_| is_for_node) else { return Ok(None) };
        self.pending_pods.set_wait_reason(&pod.key(), WaitReason::Pool);
        self.report_pool_error(pod, self.pools.wait_for_port(&pool, &resolved.class, pod));
        Ok(Some(Outcome::RequeueAfter(remaining)))
    }

    async fn assign_from_pool(
        &self,
        pool: &PoolKey,
        class: &PodNetwork,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
    ) -> Result<Outcome, PodError> {
        self.report_pool_error(pod, self.pools.claim(pool, class, pod, kuryr_port).await?);
        Ok(Outcome::Done)
    }

    fn report_pool_error(&self, pod: &Pod, error: Option<WarningEvent>) {
        if let Some(WarningEvent { reason, message }) = error {
            self.pending_pods.mark_failed(&pod.key());
            self.clients.events.warn(pod.reference(), reason, message, None);
        }
    }
}
