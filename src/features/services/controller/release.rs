//! Deletes a Service's floating IP and load balancer, and only then its KuryrLoadBalancer.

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
    pub(super) async fn release(&self, kuryr_lb: &KuryrLoadBalancer) -> Result<Outcome, LoadBalancerError> {
        let cluster = &self.clients.kubernetes;
        let object = kuryr_lb.key();
        let spec = &kuryr_lb.spec;
        // Ask the API server, because the watch of Services may lag behind that of KuryrLoadBalancers, and a mistake
        // here would take a Service down.
        let existing = cluster.get::<Service>(&object).await?.filter(|it| kuryr_lb.is_for(it));
        let service = existing.as_ref().filter(|it| it.needs_balancer() && self.is_enabled());
        if service.is_some() && !kuryr_lb.is_terminating() {
            return Ok(Outcome::Failed);
        }
        let query = Clue { uid: &spec.service_uid, record: Some(kuryr_lb), address: spec.ip, subnet: &spec.subnet_id };
        match self.look(&query, None).await? {
            // Stop waiting. The collector finds the load balancer by its mark, and deletes it once Octavia allows that.
            Sight::Locked(balancer)
                if service.is_none() && balancer.mark().is_some() && self.is_out_of_patience(&object) =>
            {
                self.release_floating_ip_of(kuryr_lb, balancer.vip_port_id.as_ref()).await?;
                let id = &balancer.id;
                let status = &balancer.state.provisioning_status;
                warn!(%object, "Load balancer {id} of Service {object} stays {status}, and is left to the collector");
                return self.remove_record(kuryr_lb, existing.as_ref()).await;
            }
            Sight::Locked(balancer) => return Ok(self.await_unlocking(&object, kuryr_lb.object_ref(&()), &balancer)),
            // Wait, or the provider's queued work would recreate parts of what it has just deleted.
            Sight::Open(tree) if self.is_worth_waiting_for(&object, &tree) => {
                return Ok(self.poll(&object));
            }
            Sight::Open(tree) => {
                // If the Service still needs a load balancer, someone has deleted the KuryrLoadBalancer to force a
                // rebuild. The Service then keeps its floating IP.
                if service.is_none() {
                    self.release_floating_ip_of(kuryr_lb, tree.balancer.vip_port_id.as_ref()).await?;
                }
                self.delete_balancer(&tree.balancer, "its Service needs none, or its record has been deleted").await?;
                self.remember(&object, |state| state.wait.restart());
                return Ok(self.poll(&object));
            }
            Sight::Absent | Sight::Taken(_) => {}
        }
        if service.is_none() {
            self.release_floating_ip_of(kuryr_lb, None).await?;
        }
        // Check for a leftover VIP port even if the KuryrLoadBalancer names a load balancer, because the create call of
        // a rebuild may have failed.
        if let Some(address) = spec.ip.filter(|_| !spec.subnet_id.is_empty()) {
            match self.clear_address(&object, address, &spec.subnet_id).await {
                Ok(false) => return Ok(self.poll(&object)),
                Ok(true) | Err(LoadBalancerError::Other(LoadBalancerCause::AddressTaken { .. })) => {}
                Err(error) => return Err(error),
            }
        }
        info!(%object, "Service {object} has no load balancer any more");
        self.remove_record(kuryr_lb, existing.as_ref()).await
    }

    async fn remove_record(
        &self,
        kuryr_lb: &KuryrLoadBalancer,
        service: Option<&Service>,
    ) -> Result<Outcome, LoadBalancerError> {
        let ours = kuryr_lb.status.public_ip.iter().map(|ip| &ip.ip_addr).chain(&kuryr_lb.spec.cluster_ips);
        let ours = Vec::from_iter(ours.map(ToString::to_string));
        let shows_ours = |it: &&Service| !it.published.is_empty() && it.published.iter().all(|it| ours.contains(it));
        if let Some(service) = service.filter(shows_ours) {
            self.set_ingress(service, &[]).await?;
        }
        self.clients.kubernetes.let_go(kuryr_lb, FINALIZER).await?;
        self.caches.kuryr_load_balancers.catch_up_with_deletion(kuryr_lb).await;
        lock(&self.memory).remove(&kuryr_lb.key());
        Ok(Outcome::Done)
    }

    async fn release_floating_ip_of(
        &self,
        kuryr_lb: &KuryrLoadBalancer,
        port: Option<&Id>,
    ) -> Result<(), LoadBalancerError> {
        let mark = self.mark(&kuryr_lb.spec.service_uid);
        let recorded = kuryr_lb.status.public_ip.as_ref();
        if recorded.is_some() || kuryr_lb.spec.r#type == "LoadBalancer" {
            // In a copy of a cluster, the recorded floating IP may belong to the original cluster. A copy therefore
            // finds its own only by mark and by port.
            let recorded = recorded.filter(|_| !self.clients.cluster_id.is_copy);
            release_floating_ip(&self.clients.neutron, &mark, port, recorded, ("Service", &kuryr_lb.key().to_string()))
                .await?;
        }
        Ok(())
    }
}
