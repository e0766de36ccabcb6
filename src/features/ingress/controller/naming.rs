//! Which balancer a class is to have. A slip in naming another must not cost it the one that it has.

use tokio::time::Instant;

use super::{IngressReconciler, Memory};
use crate::api::ingress::{BALANCER_ANNOTATION, IngressClass};
use crate::api::kuryr_ingress::{IngressSpec, KuryrIngress};
use crate::api::notices::Complaint;
use crate::features::ingress::plan::UNUSABLE;
use crate::features::ingress::plan::existing::objection;
use crate::features::ingress::plan::scheduler::RETRY;
use crate::shared::load_balancer::controller::error::LoadBalancerError;

/// Why a class stays on its balancer although it names another.
pub struct Misnamed {
    pub complaint: Complaint,
    asked: Result<IngressSpec, Complaint>,
    /// When Octavia is asked again.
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
        record: Option<&KuryrIngress>,
        memory: &mut Memory,
    ) -> Result<IngressSpec, LoadBalancerError> {
        let asked = self.asked_by(class);
        let earlier = memory.misnamed.take();
        let is_serving = |it: &&KuryrIngress| {
            let has_address = it.status.balancer.is_some() || it.status.address.is_some();
            it.spec.class_uid == class.uid() && !it.is_terminating() && has_address
        };
        let Some(record) = record.filter(is_serving).filter(|it| asked.as_ref() != Ok(&it.spec)) else {
            return asked.map_err(LoadBalancerError::refused);
        };
        memory.misnamed = earlier.filter(|it| it.asked == asked && Instant::now() < it.until);
        if memory.misnamed.is_none() {
            let mut complaint = match &asked {
                Err(complaint) => complaint.clone(),
                Ok(spec) => {
                    let Some(id) = &spec.existing_balancer else { return Ok(spec.clone()) };
                    match objection(id, self.clients.octavia.balancer(id).await?.as_ref()) {
                        Some(complaint) => complaint,
                        None => return Ok(spec.clone()),
                    }
                }
            };
            complaint.message += " Meanwhile the class keeps the balancer that it has.";
            memory.misnamed = Some(Misnamed { complaint, asked, until: Instant::now() + RETRY });
        }
        Ok(record.spec.clone())
    }
}
