//! The address at which clients reach a class.

use std::net::IpAddr;

use tokio::time::Instant;

use super::Pass;
use crate::api::event::NO_FLOATING_IP;
use crate::api::ingress::IngressClass;
use crate::api::neutron::FloatingIp;
use crate::api::octavia::LoadBalancer;
use crate::api::pod_options::FLOATING_IP;
use crate::clients::openstack::Error;
use crate::features::ingress::plan::scheduler::RETRY;
use crate::shared::floating_ip::controller::{apply_floating_ip_plan, list_floating_ips};
use crate::shared::floating_ip::plan::{FloatingIpSpec, Situation, plan};
use crate::shared::load_balancer::controller::error::LoadBalancerError;

/// The last attempt to bring the floating IP in line with the class's annotation.
pub struct Floated {
    asked: Option<String>,
    complaint: Option<String>,
    holds_until: Instant,
}

impl Pass<'_> {
    /// And why it is not the one that the class asks for. That holds no rule up.
    pub(super) async fn address(
        &mut self,
        class: &IngressClass,
        balancer: &LoadBalancer,
        vip: IpAddr,
    ) -> Result<(IpAddr, Option<String>), LoadBalancerError> {
        let asked = class.annotation(FLOATING_IP).map(String::from);
        let now = Instant::now();
        let interval = self.settings.drift_interval;
        let holding = self.memory.view.floated.as_ref().filter(|it| it.asked == asked && now < it.holds_until);
        if let Some((floated, address)) = holding.zip(self.status.address) {
            return Ok((address, floated.complaint.clone()));
        }
        if self.record.spec.existing_balancer.is_some() {
            let attached: Vec<FloatingIp> =
                self.clients.neutron.list_any("port_id", balancer.vip_port_id.as_slice()).await?;
            self.memory.view.floated = Some(Floated { asked, complaint: None, holds_until: now + interval });
            return Ok((attached.first().map_or(vip, |ip| ip.floating_ip_address), None));
        }
        let complaint =
            self.float(asked.as_deref(), balancer, vip).await.unwrap_or_else(|error| Some(error.to_string()));
        let complaint = complaint.map(|why| format!("IngressClass {} gets no new floating IP: {why}", self.name));
        if let Some(message) = &complaint {
            self.warn(&[], NO_FLOATING_IP, message, None);
        }
        let holds_until = now + if complaint.is_none() { interval } else { interval.min(RETRY) };
        self.memory.view.floated = Some(Floated { asked, complaint: complaint.clone(), holds_until });
        Ok((self.status.public_ip.as_ref().map_or(vip, |ip| ip.ip_addr), complaint))
    }

    /// Returns why the class does not have what it asks for.
    async fn float(
        &mut self,
        asked: Option<&str>,
        balancer: &LoadBalancer,
        vip: IpAddr,
    ) -> Result<Option<String>, LoadBalancerError> {
        let site = self.topology.site();
        let port = balancer.vip_port_id.as_ref();
        let desired = &match asked {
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
        let situation =
            Situation { desired, found, recorded, port, mark, project: site.project.as_ref(), published: &[] };
        let plan = plan(&situation);
        let tags = &self.settings.pods.resource_tags;
        let complaint = plan.complaint.as_ref().map(|_| {
            format!("{FLOATING_IP} on it is not a free floating IP of the cluster's project. Create or detach that.")
        });
        self.status.public_ip =
            apply_floating_ip_plan(&self.clients.neutron, &plan, &situation, tags, ("IngressClass", self.name)).await?;
        Ok(complaint)
    }
}
