//! Decides which load balancer an IngressClass uses. If the newly configured load balancer is unusable, the
//! IngressClass keeps its current one.

use tokio::time::Instant;

use super::{ClassState, IngressReconciler};
use crate::api::ingress::{IngressClass, LOAD_BALANCER_ANNOTATION};
use crate::api::kuryr_ingress::{IngressSpec, KuryrIngress};
use crate::api::notices::WarningEvent;
use crate::features::ingress::plan::UNUSABLE;
use crate::features::ingress::plan::existing::why_unusable;
use crate::features::ingress::plan::scheduler::RETRY_INTERVAL;
use crate::shared::load_balancer::controller::error::LoadBalancerError;

/// Why a class keeps its current load balancer although it is configured to use another.
pub struct RejectedSpec {
    pub warning: WarningEvent,
    requested: Result<IngressSpec, WarningEvent>,
    /// When to check the configured load balancer in Octavia again.
    until: Instant,
}

impl IngressReconciler<'_> {
    fn requested_spec(&self, class: &IngressClass) -> Result<IngressSpec, WarningEvent> {
        let settings = &self.settings.ingress;
        let configured = settings.balancer.clone().filter(|_| settings.is_main(class.name()));
        let annotated = class.annotation(LOAD_BALANCER_ANNOTATION).map(str::parse).transpose().map_err(|_| {
            let remedy = "Take one from `openstack loadbalancer list`";
            let message = format!("{LOAD_BALANCER_ANNOTATION} on IngressClass {} is no id. {remedy}.", class.name());
            WarningEvent { reason: UNUSABLE, message }
        })?;
        Ok(IngressSpec { class_uid: class.uid().into(), existing_balancer: annotated.or(configured) })
    }

    pub(super) async fn effective_spec(
        &self,
        class: &IngressClass,
        kuryr_ingress: Option<&KuryrIngress>,
        state: &mut ClassState,
    ) -> Result<IngressSpec, LoadBalancerError> {
        let requested = self.requested_spec(class);
        let earlier = state.rejected_spec.take();
        let is_serving = |it: &&KuryrIngress| {
            let has_address = it.status.balancer.is_some() || it.status.address.is_some();
            it.spec.class_uid == class.uid() && !it.is_terminating() && has_address
        };
        let Some(kuryr_ingress) = kuryr_ingress.filter(is_serving).filter(|it| requested.as_ref() != Ok(&it.spec))
        else {
            return requested.map_err(LoadBalancerError::refused);
        };
        state.rejected_spec = earlier.filter(|it| it.requested == requested && Instant::now() < it.until);
        if state.rejected_spec.is_none() {
            let mut warning = match &requested {
                Err(warning) => warning.clone(),
                Ok(spec) => {
                    let Some(id) = &spec.existing_balancer else { return Ok(spec.clone()) };
                    match why_unusable(id, self.clients.octavia.load_balancer(id).await?.as_ref()) {
                        Some(warning) => warning,
                        None => return Ok(spec.clone()),
                    }
                }
            };
            warning.message += " Meanwhile the class keeps the load balancer that it has.";
            state.rejected_spec = Some(RejectedSpec { warning, requested, until: Instant::now() + RETRY_INTERVAL });
        }
        Ok(kuryr_ingress.spec.clone())
    }
}
