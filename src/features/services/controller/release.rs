//! Deletes a Service's floating IP and balancer, and only then its record.

use kube::Resource;
use tracing::{info, warn};

use super::ServiceReconciler;
use super::fetch::{Clue, Sight};
use crate::api::Id;
use crate::api::kuryr_load_balancer::{FINALIZER, KuryrLoadBalancer};
use crate::api::service::Service;
use crate::framework::queue::Outcome;
use crate::runtime::lock;
use crate::shared::floating_ip::controller::release_floating_ip;
use crate::shared::load_balancer::controller::error::{LoadBalancerCause, LoadBalancerError};

impl ServiceReconciler<'_> {
    pub(super) async fn release(&self, record: &KuryrLoadBalancer) -> Result<Outcome, LoadBalancerError> {
        let cluster = &self.clients.kubernetes;
        let object = record.key();
        let spec = &record.spec;
        // The two watches are not ordered, and a mistake here would cut off a Service.
        let existing = cluster.get::<Service>(&object).await?.filter(|it| record.is_for(it));
        let service = existing.as_ref().filter(|it| it.needs_balancer() && self.is_enabled());
        if service.is_some() && !record.is_terminating() {
            return Ok(Outcome::Failed);
        }
        let clue = Clue { uid: &spec.service_uid, record: Some(record), address: spec.ip, subnet: &spec.subnet_id };
        match self.look(&clue, None).await? {
            // The collector finds a balancer by its mark, and deletes it once Octavia allows that.
            Sight::Locked(balancer)
                if service.is_none() && balancer.mark().is_some() && self.is_out_of_patience(&object) =>
            {
                self.release_floating_ip_of(record, balancer.vip_port_id.as_ref()).await?;
                let id = &balancer.id;
                let status = &balancer.state.provisioning_status;
                warn!(%object, "Load balancer {id} of Service {object} stays {status}, and is left to the collector");
                return self.remove_record(record, existing.as_ref()).await;
            }
            Sight::Locked(balancer) => return Ok(self.await_unlocking(&object, record.object_ref(&()), &balancer)),
            // The provider's queued work would put back parts of what it has just deleted.
            Sight::Open(tree) if self.is_worth_waiting_for(&object, &tree) => {
                return Ok(self.poll(&object));
            }
            Sight::Open(tree) => {
                // Somebody has deleted the record to have the balancer made anew. The Service keeps its address.
                if service.is_none() {
                    self.release_floating_ip_of(record, tree.balancer.vip_port_id.as_ref()).await?;
                }
                self.delete_balancer(&tree.balancer, "its Service needs none, or its record has been deleted").await?;
                self.remember(&object, |memory| memory.wait.restart());
                return Ok(self.poll(&object));
            }
            Sight::Absent | Sight::Taken(_) => {}
        }
        if service.is_none() {
            self.release_floating_ip_of(record, None).await?;
        }
        // Even where the record names a balancer: the call that was to replace that one may have failed.
        if let Some(address) = spec.ip.filter(|_| !spec.subnet_id.is_empty()) {
            match self.clear_address(&object, address, &spec.subnet_id).await {
                Ok(false) => return Ok(self.poll(&object)),
                Ok(true) | Err(LoadBalancerError::Other(LoadBalancerCause::AddressTaken { .. })) => {}
                Err(error) => return Err(error),
            }
        }
        info!(%object, "Service {object} has no load balancer any more");
        self.remove_record(record, existing.as_ref()).await
    }

    async fn remove_record(
        &self,
        record: &KuryrLoadBalancer,
        service: Option<&Service>,
    ) -> Result<Outcome, LoadBalancerError> {
        let ours = record.status.public_ip.iter().map(|ip| &ip.ip_addr).chain(&record.spec.cluster_ips);
        let ours = Vec::from_iter(ours.map(ToString::to_string));
        let shows_ours = |it: &&Service| !it.published.is_empty() && it.published.iter().all(|it| ours.contains(it));
        if let Some(service) = service.filter(shows_ours) {
            self.set_ingress(service, &[]).await?;
        }
        self.clients.kubernetes.let_go(record, FINALIZER).await?;
        self.caches.kuryr_load_balancers.catch_up_with_deletion(record).await;
        lock(&self.memory).remove(&record.key());
        Ok(Outcome::Done)
    }

    async fn release_floating_ip_of(
        &self,
        record: &KuryrLoadBalancer,
        port: Option<&Id>,
    ) -> Result<(), LoadBalancerError> {
        let mark = self.mark(&record.spec.service_uid);
        let recorded = record.status.public_ip.as_ref();
        if recorded.is_some() || record.spec.r#type == "LoadBalancer" {
            // What a copied record names may be the original's. A copy finds its own by mark and by port.
            let recorded = recorded.filter(|_| !self.clients.cluster_id.is_copy);
            release_floating_ip(&self.clients.neutron, &mark, port, recorded, ("Service", &record.key().to_string()))
                .await?;
        }
        Ok(())
    }
}
