//! A Service's floating IP, in Neutron and in its status.

use kube::Resource;
use serde_json::json;
use tracing::info;

use super::{Balancers, Trouble};
use crate::model::kuryr_balancer::PublicIp;
use crate::model::neutron::FloatingIp;
use crate::model::octavia::Tree;
use crate::model::service::Service;
use crate::model::{Id, ObjectKey};
use crate::plan::balancers::floating::{Plan, Situation, Wish, entry, plan};
use crate::plan::balancers::wanted::{NO_FLOATING_IP, Wanted};

impl Balancers<'_> {
    /// Returns what the Service has now, and whether that is what it wants. Its trouble holds no member up.
    pub(super) async fn float(
        &self,
        service: &Service,
        wanted: &Wanted,
        tree: &Tree,
        recorded: Option<PublicIp>,
    ) -> Result<(Option<PublicIp>, bool), Trouble> {
        let (key, wish, port) = (service.key(), &wanted.floating_ip, tree.balancer.vip_port_id.as_ref());
        let aim = json!([wish, port, service.ingress]).to_string();
        let has_no_business = *wish == Wish::None && recorded.is_none();
        if has_no_business || self.remember(&key, |memory| memory.floated.as_ref() == Some(&aim)) {
            return Ok((recorded, true));
        }
        let mark = self.mark(service.uid());
        let attempt = async {
            let found = self.floating_ips(service.uid(), port, recorded.as_ref(), wish).await?;
            let (recorded, project, ingress) = (recorded.as_ref(), wanted.project.as_ref(), &service.ingress);
            let plan = plan(&Situation { wish, found: &found, recorded, port, mark: &mark, project, ingress });
            // An address in the status that we no longer have would pass for another controller's.
            let next = plan.result.as_ref().filter(|_| wish.is_published()).map(|it| it.ip_addr.to_string());
            if !plan.status_is_foreign && ingress.iter().any(|entry| Some(entry) != next.as_ref()) {
                self.set_ingress(service, None).await?;
            }
            self.give_up_floating_ips(&key, &plan).await?;
            let result = self.take_floating_ip(service, wanted, port, &plan).await?;
            Ok::<_, Trouble>((result, plan.complaint))
        };
        let about = service.object_ref(&());
        match attempt.await {
            Ok((result, None)) => {
                self.remember(&key, |memory| memory.floated = Some(aim));
                Ok((result, true))
            }
            Ok((result, Some(complaint))) => {
                self.context.events.warn(about, NO_FLOATING_IP, complaint, None);
                Ok((result, false))
            }
            Err(trouble @ Trouble::OpenStack(_)) => {
                self.context.events.warn(about, trouble.reason(), trouble.to_string(), trouble.request_id());
                Ok((recorded, false))
            }
            Err(trouble) => Err(trouble),
        }
    }

    pub(super) async fn floating_ips(
        &self,
        uid: &str,
        port: Option<&Id>,
        recorded: Option<&PublicIp>,
        wish: &Wish,
    ) -> Result<Vec<FloatingIp>, Trouble> {
        let neutron = &self.context.neutron;
        let mut found: Vec<FloatingIp> = neutron.list(&[("description", &self.mark(uid).to_string())]).await?;
        found.extend(neutron.list_any("port_id", port.as_slice()).await?);
        let named = wish.addresses().iter().chain(recorded.map(|it| &it.ip_addr));
        let unseen = named.filter(|address| found.iter().all(|ip| ip.floating_ip_address != **address));
        found.extend(neutron.list_any("floating_ip_address", &Vec::from_iter(unseen.map(ToString::to_string))).await?);
        found.sort_by(|a, b| a.id.cmp(&b.id));
        found.dedup_by(|a, b| a.id == b.id);
        Ok(found)
    }

    pub(super) async fn give_up_floating_ips(&self, object: &ObjectKey, plan: &Plan<'_>) -> Result<(), Trouble> {
        for id in &plan.delete {
            self.context.neutron.delete::<FloatingIp>(id).await?;
            info!(%object, "Deleted floating IP {id} of Service {object}");
        }
        for id in &plan.detach {
            self.context.neutron.attach_floating_ip(id, None).await?;
            info!(%object, "Detached floating IP {id} from Service {object}");
        }
        Ok(())
    }

    async fn take_floating_ip(
        &self,
        service: &Service,
        wanted: &Wanted,
        port: Option<&Id>,
        plan: &Plan<'_>,
    ) -> Result<Option<PublicIp>, Trouble> {
        let (neutron, object, mut result) = (&self.context.neutron, service.key(), plan.result.clone());
        if let Some(external) = plan.allocate {
            let description = self.mark(service.uid()).to_string();
            let mut fields =
                json!({"floating_network_id": external.network, "port_id": port, "description": description});
            for (name, id) in [("subnet_id", &external.subnet), ("project_id", &wanted.project)] {
                id.iter().for_each(|id| fields[name] = json!(id));
            }
            let made: FloatingIp = neutron.create(fields).await?;
            neutron.tag::<FloatingIp>(&made.id, &[], &wanted.tags).await?;
            result = Some(entry(&made, true));
        } else if let Some(id) = plan.attach {
            neutron.attach_floating_ip(id, port).await?;
        } else {
            return Ok(result);
        }
        result.iter().for_each(|ip| info!(%object, "Service {object} has the floating IP {}", ip.ip_addr));
        Ok(result)
    }

    /// Only ever into an empty status.
    pub(super) async fn publish(
        &self,
        service: &Service,
        wanted: &Wanted,
        ip: Option<&PublicIp>,
    ) -> Result<(), Trouble> {
        if ip.is_some() && wanted.floating_ip.is_published() && service.ingress.is_empty() {
            self.set_ingress(service, ip).await?;
        }
        Ok(())
    }

    pub(super) async fn set_ingress(&self, service: &Service, ip: Option<&PublicIp>) -> Result<(), Trouble> {
        let status = json!({"loadBalancer": {"ingress": ip.map(|it| [json!({"ip": it.ip_addr})])}});
        let written = self.context.cluster.update_status(service, status).await?;
        if self.is_enabled() {
            self.services.catch_up_with(&written).await;
        }
        Ok(())
    }
}
