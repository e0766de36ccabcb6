//! Reconciles a Service's floating IP in Neutron, and publishes the Service's address in its status.

use std::net::IpAddr;

use kube::Resource;
use serde_json::json;

use super::ServiceReconciler;
use crate::api::kuryr_load_balancer::{KuryrLoadBalancerStatus, PublicIp};
use crate::api::notices::WarningEvent;
use crate::api::octavia::LoadBalancer;
use crate::api::service::Service;
use crate::features::services::plan::desired::DesiredLoadBalancer;
use crate::shared::floating_ip::controller::{apply_floating_ip_plan, list_floating_ips};
use crate::shared::floating_ip::plan::{FloatingIpInputs, FloatingIpSpec, plan_with_grants};
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::plan::grants::NamespaceGrants;

impl ServiceReconciler<'_> {
    /// Records the resulting floating IP in `status`, and returns whether it is the desired one. An error from
    /// OpenStack only causes an Event, so that it does not delay changes to the members.
    pub(super) async fn reconcile_floating_ip(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        balancer: &LoadBalancer,
        status: &mut KuryrLoadBalancerStatus,
    ) -> Result<bool, LoadBalancerError> {
        let key = service.key();
        let spec = &desired.floating_ip;
        let port = balancer.vip_port_id.as_ref();
        let inputs_key = json!([spec, port, service.published]).to_string();
        let recorded = status.public_ip.as_ref();
        let has_nothing_to_do = *spec == FloatingIpSpec::None && recorded.is_none();
        if has_nothing_to_do || self.with_state(&key, |state| state.floating_ip_inputs.as_ref() == Some(&inputs_key)) {
            return Ok(true);
        }
        let mark = self.mark(service.uid());
        let attempt = async {
            let neutron = &self.clients.neutron;
            let found = list_floating_ips(neutron, &mark, port, recorded, spec).await?;
            // Cluster IPs in the status are ours: we put them there while the Service was internal.
            let mut published = service.published.clone();
            published.retain(|entry| service.spec.cluster_ips.iter().all(|ip| ip.to_string() != *entry));
            let project = desired.project.as_ref();
            let published = &published;
            let inputs =
                FloatingIpInputs { desired: spec, found: &found, recorded, port, mark: &mark, project, published };
            let granted = NamespaceGrants { list: &self.settings.grants.floating_ips, namespace: service.namespace() };
            let plan = plan_with_grants(&inputs, granted);
            // Clear the status before we give an address up. Afterwards it would look as if another controller had
            // written it.
            let next = Vec::from_iter(
                spec.status_addresses(plan.result.as_ref(), &desired.vips).iter().map(IpAddr::to_string),
            );
            if !plan.status_is_foreign && !service.published.is_empty() && service.published != next {
                self.write_status_addresses(service, &[]).await?;
            }
            let result =
                apply_floating_ip_plan(neutron, &plan, &inputs, &desired.tags, ("Service", &desired.name)).await?;
            Ok::<_, LoadBalancerError>((result, plan.warning))
        };
        let about = service.object_ref(&());
        match attempt.await {
            Ok((result, warning)) => {
                status.is_detached = *spec == FloatingIpSpec::Detached && result.is_some();
                status.public_ip = result;
                let Some(WarningEvent { reason, message }) = warning else {
                    self.with_state(&key, |state| state.floating_ip_inputs = Some(inputs_key));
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

    /// Writes the Service's addresses to its status, but only if the status is empty.
    pub(super) async fn publish_addresses(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        ip: Option<&PublicIp>,
    ) -> Result<(), LoadBalancerError> {
        let addresses = desired.floating_ip.status_addresses(ip, &desired.vips);
        if !addresses.is_empty() && service.published.is_empty() {
            self.write_status_addresses(service, &addresses).await?;
        }
        Ok(())
    }

    /// Overwrites `status.loadBalancer.ingress` of the Service.
    pub(super) async fn write_status_addresses(
        &self,
        service: &Service,
        addresses: &[IpAddr],
    ) -> Result<(), LoadBalancerError> {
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
