//! Reconciles a Service's floating IP in Neutron, and publishes the Service's address in its status.

use std::net::IpAddr;

use crate::api::Object;
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::ServiceReconciler;
use super::offers::fetch_offer;
use crate::api::Id;
use crate::api::kuryr_load_balancer::KuryrLoadBalancerStatus;
use crate::api::neutron::FloatingIp;
use crate::api::notices::WarningEvent;
use crate::api::octavia::LoadBalancer;
use crate::api::service::{CLOUD_PROVIDER_FINALIZER, Service};
use crate::features::services::plan::annotations::ADDRESS_ANNOTATION;
use crate::features::services::plan::cloud_provider::{was_allocated, was_given};
use crate::features::services::plan::desired::DesiredLoadBalancer;
use crate::features::services::plan::status::{changed_entries, foreign_entries};
use crate::shared::floating_ip::controller::{apply_floating_ip_plan, list_floating_ips};
use crate::shared::floating_ip::plan::{
    FloatingIpInputs, FloatingIpSpec, Handover, Inherited, kept_description, plan_with_grants,
};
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
        let port = balancer.vip_port_id.as_ref();
        let DesiredLoadBalancer { floating_ip: spec, floating_source, keeps_floating_ip, .. } = desired;
        let inputs_key = json!([spec, floating_source, keeps_floating_ip, port, service.published]).to_string();
        let has_nothing_to_do =
            *spec == FloatingIpSpec::Unchanged || (*spec == FloatingIpSpec::None && status.public_ip.is_none());
        if has_nothing_to_do || self.with_state(&key, |state| state.floating_ip_inputs.as_ref() == Some(&inputs_key)) {
            return Ok(true);
        }
        self.with_state(&key, |state| state.floating_ip_inputs = None);
        let about = service.reference();
        match self.apply_floating_ip(service, desired, port, status).await {
            Ok(None) => {
                self.with_state(&key, |state| state.floating_ip_inputs = Some(inputs_key));
                return Ok(true);
            }
            Ok(Some(_)) if self.may_be_about_to_share(&key, spec) => {}
            Ok(Some(WarningEvent { reason, message })) => self.clients.events.warn(about, reason, message, None),
            // Another Service has attached the address first. Its KuryrLoadBalancer wakes this one.
            Err(LoadBalancerError::OpenStack(error)) if error.has_status(StatusCode::PRECONDITION_FAILED) => {}
            Err(error @ LoadBalancerError::OpenStack(_)) => {
                let source = floating_source.as_ref().map(|it| format!(" The Service has {}.", it.annotations()));
                let message = error.to_string() + &source.unwrap_or_default();
                self.clients.events.warn(about, error.reason(), message, error.request_id());
            }
            Err(error) => return Err(error),
        }
        Ok(false)
    }

    /// Returns why the Service has not got the floating IP that it asks for, if it has not.
    async fn apply_floating_ip(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        port: Option<&Id>,
        status: &mut KuryrLoadBalancerStatus,
    ) -> Result<Option<WarningEvent>, LoadBalancerError> {
        let neutron = &self.clients.neutron;
        let (mark, spec) = (&self.mark(service.uid()), &desired.floating_ip);
        let found = &list_floating_ips(neutron, mark, port, status.public_ip.as_ref(), spec).await?;
        // A Service that has shared an address may take it over only if it still asks for it.
        let recorded = status.public_ip.as_ref().filter(|it| !status.is_shared || spec.addresses() == [it.ip_addr]);
        let handover = &Handover {
            kept_description: Some(kept_description(&self.clients.cluster_id, service.namespace())),
            keeps: desired.keeps_floating_ip,
            successor: self.successor(service.uid(), status),
            inherited: self.inherited_floating_ip(service, desired, found, port).await?,
        };
        let published = &match desired.is_moving_over {
            true => Vec::new(),
            false => foreign_entries(service, &[status], desired.hostname.as_ref()),
        };
        let project = desired.project.as_ref();
        let mut inputs = FloatingIpInputs { desired: spec, found, recorded, port, mark, project, published, handover };
        let (spec, refusal) = self.with_source(service, desired, inputs.current()).await?;
        inputs.desired = &spec;
        let granted = NamespaceGrants { list: &self.settings.grants.floating_ips, namespace: service.namespace() };
        let plan = plan_with_grants(&inputs, granted);
        // Clear the status before we give an address up. Afterwards it would look as if another controller had written
        // it.
        let staying = spec.status_addresses(plan.result.as_ref(), &desired.vips);
        let leaving = status.public_ip.as_ref().map(|ip| ip.ip_addr).filter(|address| !staying.contains(address));
        if !plan.status_is_foreign && leaving.is_some_and(|it| service.published.contains(&it.to_string())) {
            self.write_status_entries(service, Vec::new()).await?;
        }
        let result = apply_floating_ip_plan(neutron, &plan, &inputs, &desired.tags, ("Service", &desired.name)).await?;
        let warning = refusal.or(plan.warning);
        status.is_detached = spec == FloatingIpSpec::Detached && result.is_some();
        status.is_shared = matches!(spec, FloatingIpSpec::Shared(_));
        status.public_ip = result;
        Ok(warning)
    }

    /// Returns the floating IP to plan for, after applying the annotations that name a network or subnet. If they
    /// cannot be applied, it also returns why.
    async fn with_source(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        current: Option<&FloatingIp>,
    ) -> Result<(FloatingIpSpec, Option<WarningEvent>), LoadBalancerError> {
        let Some(source) = &desired.floating_source else { return Ok((desired.floating_ip.clone(), None)) };
        let default = if let FloatingIpSpec::Any(external) = &desired.floating_ip { Some(external) } else { None };
        let granted = NamespaceGrants { list: &self.settings.grants.external_networks, namespace: service.namespace() };
        let offer = fetch_offer(&self.clients.neutron, source, default, granted).await?;
        Ok(match source.choose(&offer, current, default, granted, desired.project.as_ref()) {
            Ok(spec) => (spec, None),
            Err(refusal) => (FloatingIpSpec::Detached, Some(refusal)),
        })
    }

    /// Returns the floating IP among `found` that cloud-provider-openstack has given to the Service.
    async fn inherited_floating_ip(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        found: &[FloatingIp],
        own_port: Option<&Id>,
    ) -> Result<Option<Inherited>, LoadBalancerError> {
        let cluster =
            self.settings.services.balancers.cloud_provider_cluster.as_ref().filter(|_| desired.is_moving_over);
        let named = found.iter().find(|ip| desired.floating_ip.addresses() == [ip.floating_ip_address]);
        let Some((cluster, ip)) = cluster.zip(named) else { return Ok(None) };
        let is_moved = own_port.is_some() && ip.port_id.as_ref() == own_port;
        let balancers = match ip.port_id.as_ref().filter(|_| !is_moved) {
            Some(port) => self.clients.octavia.list(&[("vip_port_id", port.as_str())]).await?,
            None => Vec::new(),
        };
        let inherited = Inherited { id: ip.id.clone(), is_allocated: was_allocated(ip) };
        Ok((is_moved || was_given(ip, &balancers, service, cluster)).then_some(inherited))
    }

    /// Brings the Service's status up to date with `status`, unless another controller has written it. `earlier` is the
    /// KuryrLoadBalancer's status before this pass.
    pub(super) async fn publish(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        earlier: &KuryrLoadBalancerStatus,
        status: &mut KuryrLoadBalancerStatus,
    ) -> Result<(), LoadBalancerError> {
        let is_unconcerned = matches!(desired.floating_ip, FloatingIpSpec::None | FloatingIpSpec::OneOf(_))
            && earlier.public_ip.is_none()
            && earlier.hostname.is_none();
        let is_ours = desired.is_moving_over
            || foreign_entries(service, &[earlier, status], desired.hostname.as_ref()).is_empty();
        if is_unconcerned || !is_ours || desired.floating_ip == FloatingIpSpec::Unchanged {
            return Ok(());
        }
        // The floating IP's change may have cleared the status already.
        let current =
            self.services.get(&service.key()).filter(|it| it.uid() == service.uid() && it.published.is_empty());
        let mut service = current.as_deref().unwrap_or(service).clone();
        if let Some(entries) = changed_entries(&service, desired, status) {
            service = self.write_status_entries(&service, entries).await?;
        }
        status.hostname = desired.hostname.clone().filter(|_| !service.published.is_empty());
        let floating = status.public_ip.as_ref().filter(|_| !status.is_detached);
        let address = desired.floating_ip.status_addresses(floating, &desired.vips).first().copied();
        self.write_address_annotation(&service, address.filter(|_| service.is_load_balancer()), desired).await?;
        if desired.is_moving_over {
            self.clients.kubernetes.remove_finalizer(&service, CLOUD_PROVIDER_FINALIZER).await?;
        }
        Ok(())
    }

    /// A host name in the status hides the address, so this annotation shows it. One that cloud-provider-openstack has
    /// written is kept right too, because scripts read it.
    async fn write_address_annotation(
        &self,
        service: &Service,
        address: Option<IpAddr>,
        desired: &DesiredLoadBalancer,
    ) -> Result<(), LoadBalancerError> {
        let present = service.annotation(ADDRESS_ANNOTATION);
        let address = address.map(|it| it.to_string()).filter(|_| desired.hostname.is_some() || present.is_some());
        if present != address.as_deref() {
            let changes = json!({"metadata": {"annotations": {ADDRESS_ANNOTATION: address}}});
            self.clients.kubernetes.update(service, changes).await?;
        }
        Ok(())
    }

    /// Overwrites `status.loadBalancer.ingress` of the Service, and returns the Service as it is then.
    pub(super) async fn write_status_entries(
        &self,
        service: &Service,
        entries: Vec<Value>,
    ) -> Result<Service, LoadBalancerError> {
        let status = json!({"loadBalancer": {"ingress": Some(entries).filter(|entries| !entries.is_empty())}});
        let written = self.clients.kubernetes.update_status(service, status).await?;
        if self.is_enabled() {
            self.services.catch_up_with(&written).await;
        }
        Ok(written)
    }
}
