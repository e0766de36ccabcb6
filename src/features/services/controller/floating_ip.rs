//! A Service's floating IP, in Neutron and in its status.

use std::net::IpAddr;

use kube::Resource;
use serde_json::json;

use super::ServiceReconciler;
use crate::api::kuryr_load_balancer::{BalancerStatus, PublicIp};
use crate::api::notices::Complaint;
use crate::api::octavia::LoadBalancer;
use crate::api::service::Service;
use crate::features::services::plan::wanted::Wanted;
use crate::shared::floating_ip::controller::{apply_floating_ip_plan, list_floating_ips};
use crate::shared::floating_ip::plan::{FloatingIpSpec, Situation, plan_as_granted};
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::plan::grants::Granted;

impl ServiceReconciler<'_> {
    /// Notes in `status` what the Service has now, and returns whether that is what it wants. Its trouble holds no
    /// member up.
    pub(super) async fn float(
        &self,
        service: &Service,
        wanted: &Wanted,
        balancer: &LoadBalancer,
        status: &mut BalancerStatus,
    ) -> Result<bool, LoadBalancerError> {
        let key = service.key();
        let desired = &wanted.floating_ip;
        let port = balancer.vip_port_id.as_ref();
        let aim = json!([desired, port, service.published]).to_string();
        let recorded = status.public_ip.as_ref();
        let has_no_business = *desired == FloatingIpSpec::None && recorded.is_none();
        if has_no_business || self.remember(&key, |memory| memory.floated.as_ref() == Some(&aim)) {
            return Ok(true);
        }
        let mark = self.mark(service.uid());
        let attempt = async {
            let neutron = &self.clients.neutron;
            let found = list_floating_ips(neutron, &mark, port, recorded, desired).await?;
            // The cluster IPs in the status are from a time when the Service was internal.
            let mut published = service.published.clone();
            published.retain(|entry| service.spec.cluster_ips.iter().all(|ip| ip.to_string() != *entry));
            let project = wanted.project.as_ref();
            let published = &published;
            let situation = Situation { desired, found: &found, recorded, port, mark: &mark, project, published };
            let granted = Granted { list: &self.settings.grants.floating_ips, namespace: service.namespace() };
            let plan = plan_as_granted(&situation, granted);
            // An address in the status that we no longer have would pass for another controller's.
            let next =
                Vec::from_iter(desired.published(plan.result.as_ref(), &wanted.vips).iter().map(IpAddr::to_string));
            if !plan.status_is_foreign && !service.published.is_empty() && service.published != next {
                self.set_ingress(service, &[]).await?;
            }
            let result =
                apply_floating_ip_plan(neutron, &plan, &situation, &wanted.tags, ("Service", &wanted.name)).await?;
            Ok::<_, LoadBalancerError>((result, plan.complaint))
        };
        let about = service.object_ref(&());
        match attempt.await {
            Ok((result, complaint)) => {
                (status.is_detached, status.public_ip) =
                    (*desired == FloatingIpSpec::Detached && result.is_some(), result);
                let Some(Complaint { reason, message }) = complaint else {
                    self.remember(&key, |memory| memory.floated = Some(aim));
                    return Ok(true);
                };
                self.clients.events.warn(about, reason, message, None);
                Ok(false)
            }
            Err(error @ LoadBalancerError::OpenStack(_)) => {
                self.clients.events.warn(about, error.reason(), error.to_string(), error.request_id());
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Only ever into an empty status.
    pub(super) async fn publish(
        &self,
        service: &Service,
        wanted: &Wanted,
        ip: Option<&PublicIp>,
    ) -> Result<(), LoadBalancerError> {
        let addresses = wanted.floating_ip.published(ip, &wanted.vips);
        if !addresses.is_empty() && service.published.is_empty() {
            self.set_ingress(service, &addresses).await?;
        }
        Ok(())
    }

    pub(super) async fn set_ingress(&self, service: &Service, addresses: &[IpAddr]) -> Result<(), LoadBalancerError> {
        let entry = |ip| match service.spec.cluster_ips.contains(ip) {
            // Otherwise kube-proxy would write a second set of rules for the cluster IP.
            true => json!({"ip": ip, "ipMode": "Proxy"}),
            false => json!({"ip": ip}),
        };
        let entries = Some(Vec::from_iter(addresses.iter().map(entry))).filter(|entries| !entries.is_empty());
        let status = json!({"loadBalancer": {"ingress": entries}});
        let written = self.clients.kubernetes.update_status(service, status).await?;
        if self.is_enabled() {
            self.services.catch_up_with(&written).await;
        }
        Ok(())
    }
}
