//! A Service's floating IP, in Neutron and in its status.

use std::net::IpAddr;

use kube::Resource;
use serde_json::json;

use super::{Balancers, Trouble};
use crate::model::kuryr_balancer::{BalancerStatus, PublicIp};
use crate::model::octavia::LoadBalancer;
use crate::model::service::Service;
use crate::plan::balancers::floating::{Situation, Wish, plan_as_granted};
use crate::plan::balancers::wanted::Wanted;
use crate::plan::choices::grants::Granted;
use crate::plan::notices::Complaint;

impl Balancers<'_> {
    /// Notes in `status` what the Service has now, and returns whether that is what it wants. Its trouble holds no
    /// member up.
    pub(super) async fn float(
        &self,
        service: &Service,
        wanted: &Wanted,
        balancer: &LoadBalancer,
        status: &mut BalancerStatus,
    ) -> Result<bool, Trouble> {
        let (key, wish, port) = (service.key(), &wanted.floating_ip, balancer.vip_port_id.as_ref());
        let (aim, recorded) = (json!([wish, port, service.published]).to_string(), status.public_ip.as_ref());
        let has_no_business = *wish == Wish::None && recorded.is_none();
        if has_no_business || self.remember(&key, |memory| memory.floated.as_ref() == Some(&aim)) {
            return Ok(true);
        }
        let mark = self.mark(service.uid());
        let attempt = async {
            let neutron = &self.context.neutron;
            let found = neutron.floating_ips(&mark, port, recorded, wish).await?;
            // The cluster IPs in the status are from a time when the Service was internal.
            let mut published = service.published.clone();
            published.retain(|entry| service.spec.cluster_ips.iter().all(|ip| ip.to_string() != *entry));
            let (project, published) = (wanted.project.as_ref(), &published);
            let situation = Situation { wish, found: &found, recorded, port, mark: &mark, project, published };
            let granted = Granted { list: &self.context.settings.grants.floating_ips, namespace: service.namespace() };
            let plan = plan_as_granted(&situation, granted);
            // An address in the status that we no longer have would pass for another controller's.
            let next = Vec::from_iter(wish.published(plan.result.as_ref(), &wanted.vips).iter().map(IpAddr::to_string));
            if !plan.status_is_foreign && !service.published.is_empty() && service.published != next {
                self.set_ingress(service, &[]).await?;
            }
            let result = neutron.carry_out(&plan, &situation, &wanted.tags, ("Service", &wanted.name)).await?;
            Ok::<_, Trouble>((result, plan.complaint))
        };
        let about = service.object_ref(&());
        match attempt.await {
            Ok((result, complaint)) => {
                (status.is_detached, status.public_ip) = (*wish == Wish::Detached && result.is_some(), result);
                let Some(Complaint { reason, message }) = complaint else {
                    self.remember(&key, |memory| memory.floated = Some(aim));
                    return Ok(true);
                };
                self.context.events.warn(about, reason, message, None);
                Ok(false)
            }
            Err(trouble @ Trouble::OpenStack(_)) => {
                self.context.events.warn(about, trouble.reason(), trouble.to_string(), trouble.request_id());
                Ok(false)
            }
            Err(trouble) => Err(trouble),
        }
    }

    /// Only ever into an empty status.
    pub(super) async fn publish(
        &self,
        service: &Service,
        wanted: &Wanted,
        ip: Option<&PublicIp>,
    ) -> Result<(), Trouble> {
        let addresses = wanted.floating_ip.published(ip, &wanted.vips);
        if !addresses.is_empty() && service.published.is_empty() {
            self.set_ingress(service, &addresses).await?;
        }
        Ok(())
    }

    pub(super) async fn set_ingress(&self, service: &Service, addresses: &[IpAddr]) -> Result<(), Trouble> {
        let entry = |ip| match service.spec.cluster_ips.contains(ip) {
            // Otherwise kube-proxy would write a second set of rules for the cluster IP.
            true => json!({"ip": ip, "ipMode": "Proxy"}),
            false => json!({"ip": ip}),
        };
        let entries = Some(Vec::from_iter(addresses.iter().map(entry))).filter(|entries| !entries.is_empty());
        let status = json!({"loadBalancer": {"ingress": entries}});
        let written = self.context.cluster.update_status(service, status).await?;
        if self.is_enabled() {
            self.services.catch_up_with(&written).await;
        }
        Ok(())
    }
}
