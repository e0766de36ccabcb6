//! Decides which load balancer an IngressClass uses. If the newly configured load balancer is unusable, the
//! IngressClass keeps its current one.

use tokio::time::Instant;

use super::{IngressReconciler, Memory};
use crate::api::ingress::{BALANCER_ANNOTATION, IngressClass};
use crate::api::kuryr_ingress::{IngressSpec, KuryrIngress};
use crate::api::notices::Complaint;
use crate::features::ingress::plan::UNUSABLE;
use crate::features::ingress::plan::existing::objection;
use crate::features::ingress::plan::scheduler::RETRY;
use crate::shared::load_balancer::controller::error::LoadBalancerError;

/// Why a class keeps its current load balancer although it is configured to use another.
pub struct Misnamed {
    pub complaint: Complaint,
    asked: Result<IngressSpec, Complaint>,
    /// When to check the configured load balancer in Octavia again.
    until: Instant,
}

impl IngressReconciler<'_> {
    fn asked_by(&self, class: &IngressClass) -> Result<IngressSpec, Complaint> {
        let settings = &self.settings.ingress;
        let configured = settings.balancer.clone().filter(|_| settings.is_main(class.name()));
        let annotated = class.annotation(BALANCER_ANNOTATION).map(str::parse).transpose().map_err(|_| {
            let remedy = "Take one from `openstack loadbalancer list`";
            let message = format!("{BALANCER_ANNOTATION} on IngressClass {} is no id. {remedy}.", class.name());
            Complaint { reason: UNUSABLE, message }
        })?;
        Ok(IngressSpec { class_uid: class.uid().into(), existing_balancer: annotated.or(configured) })
    }

    pub(super) async fn spec_of(
        &self,
        class: &IngressClass,
        kuryr_ingress: Option<&KuryrIngress>,
        state: &mut Memory,
    ) -> Result<IngressSpec, LoadBalancerError> {
        let requested = self.asked_by(class);
        let earlier = state.misnamed.take();
        let is_serving = |it: &&KuryrIngress| {
            let has_address = it.status.balancer.is_some() || it.status.address.is_some();
            it.spec.class_uid == class.uid() && !it.is_terminating() && has_address
        };
        let Some(kuryr_ingress) = kuryr_ingress.filter(is_serving).filter(|it| requested.as_ref() != Ok(&it.spec))
        else {
            return requested.map_err(LoadBalancerError::refused);
        };
        state.misnamed = earlier.filter(|it| it.asked == requested && Instant::now() < it.until);
        if state.misnamed.is_none() {
            let mut warning = match &requested {
                Err(warning) => warning.clone(),
                Ok(spec) => {
                    let Some(id) = &spec.existing_balancer else { return Ok(spec.clone()) };
                    match objection(id, self.clients.octavia.balancer(id).await?.as_ref()) {
                        Some(warning) => warning,
                        None => return Ok(spec.clone()),
                    }
                }
            };
            warning.message += " Meanwhile the class keeps the balancer that it has.";
            state.misnamed = Some(Misnamed { complaint: warning, asked: requested, until: Instant::now() + RETRY });
        }
        Ok(kuryr_ingress.spec.clone())
    }
}
