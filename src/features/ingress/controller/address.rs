//! Reconciles the address at which clients reach an IngressClass: its floating IP, or else its VIP.

use std::net::IpAddr;

use tokio::time::Instant;

use super::Pass;
use crate::api::event::NO_FLOATING_IP;
use crate::api::ingress::IngressClass;
use crate::api::neutron::FloatingIp;
use crate::api::octavia::LoadBalancer;
use crate::api::pod_options::FLOATING_IP;
use crate::clients::openstack::Error;
use crate::features::ingress::plan::scheduler::RETRY_INTERVAL;
use crate::shared::floating_ip::controller::{apply_floating_ip_plan, list_floating_ips};
use crate::shared::floating_ip::plan::{FloatingIpInputs, FloatingIpSpec, Handover, plan_floating_ip};
use crate::shared::load_balancer::controller::error::LoadBalancerError;

/// The result of the last attempt to reconcile the floating IP with the class's annotation.
pub struct FloatingIpAttempt {
    requested: Option<String>,
    warning: Option<String>,
    valid_until: Instant,
}

impl Pass<'_> {
    /// Returns the address, and why the requested floating IP is missing, if it is. Routing rules are applied
    /// regardless.
    pub(super) async fn reconcile_address(
        &mut self,
        class: &IngressClass,
        balancer: &LoadBalancer,
        vip: IpAddr,
    ) -> Result<(IpAddr, Option<String>), LoadBalancerError> {
        let requested =
            if class.is_internal() { Some("none") } else { class.annotation(FLOATING_IP) }.map(String::from);
        let now = Instant::now();
        let interval = self.settings.drift_interval;
        let still_valid =
            self.state.cache.floating_ip.as_ref().filter(|it| it.requested == requested && now < it.valid_until);
        if let Some((attempt, address)) = still_valid.zip(self.status.address) {
            return Ok((address, attempt.warning.clone()));
        }
        if self.kuryr_ingress.spec.existing_balancer.is_some() {
            let attached: Vec<FloatingIp> =
                self.clients.neutron.list_any("port_id", balancer.vip_port_id.as_slice()).await?;
            self.state.cache.floating_ip =
                Some(FloatingIpAttempt { requested, warning: None, valid_until: now + interval });
            return Ok((attached.first().map_or(vip, |ip| ip.floating_ip_address), None));
        }
        let warning = self
            .reconcile_floating_ip(requested.as_deref(), balancer, vip)
            .await
            .unwrap_or_else(|error| Some(error.to_string()));
        let warning = warning.map(|why| format!("IngressClass {} gets no new floating IP: {why}", self.name));
        if let Some(message) = &warning {
            self.warn(&[], NO_FLOATING_IP, message, None);
        }
        let valid_until = now + if warning.is_none() { interval } else { interval.min(RETRY_INTERVAL) };
        self.state.cache.floating_ip = Some(FloatingIpAttempt { requested, warning: warning.clone(), valid_until });
        Ok((self.status.public_ip.as_ref().map_or(vip, |ip| ip.ip_addr), warning))
    }

    /// Returns why the class did not get the floating IP that it asks for, if it did not.
    async fn reconcile_floating_ip(
        &mut self,
        requested: Option<&str>,
        balancer: &LoadBalancer,
        vip: IpAddr,
    ) -> Result<Option<String>, LoadBalancerError> {
        let defaults = self.topology.defaults();
        let port = balancer.vip_port_id.as_ref();
        let desired = &match requested {
            Some("none") => FloatingIpSpec::None,
            None if vip.is_ipv6() => FloatingIpSpec::None,
            Some(text) => match text.parse() {
                Ok(address) => FloatingIpSpec::Exactly(address),
                Err(_) => return Ok(Some(format!("{FLOATING_IP} on it is neither an address nor none. Correct it."))),
            },
            None => match self.topology.find_external().await {
                Err(Error::Config(problem)) => {
                    return Ok(Some(format!("{problem} Or annotate it with {FLOATING_IP}=none.")));
                }
                external => FloatingIpSpec::Any(external?),
            },
        };
        let mark = &self.mark;
        let recorded = self.status.public_ip.as_ref();
        let found = &list_floating_ips(&self.clients.neutron, mark, port, recorded, desired).await?;
        let inputs = FloatingIpInputs {
            desired,
            found,
            recorded,
            port,
            mark,
            project: defaults.project.as_ref(),
            published: &[],
            handover: &Handover::default(),
        };
        let plan = plan_floating_ip(&inputs);
        let tags = &self.settings.pods.resource_tags;
        let warning = plan.warning.as_ref().map(|_| {
            format!("{FLOATING_IP} on it is not a free floating IP of the cluster's project. Create or detach that.")
        });
        self.status.public_ip =
            apply_floating_ip_plan(&self.clients.neutron, &plan, &inputs, tags, ("IngressClass", self.name)).await?;
        Ok(warning)
    }
}
