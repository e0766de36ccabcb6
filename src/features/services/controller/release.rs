//! Deletes a Service's floating IP and load balancer, and only then its KuryrLoadBalancer.

use crate::api::Object;
use tracing::{info, warn};

use super::ServiceReconciler;
use super::fetch::{Fetched, LoadBalancerQuery};
use crate::api::Id;
use crate::api::kuryr_load_balancer::{FINALIZER, KuryrLoadBalancer};
use crate::api::service::Service;
use crate::features::services::plan::status::foreign_entries;
use crate::framework::queue::Outcome;
use crate::runtime::lock;
use crate::shared::floating_ip::controller::release_floating_ip;
use crate::shared::floating_ip::plan::Handover;
use crate::shared::load_balancer::controller::error::{LoadBalancerCause, LoadBalancerError};

impl ServiceReconciler<'_> {
    pub(super) async fn release(&self, kuryr_lb: &KuryrLoadBalancer) -> Result<Outcome, LoadBalancerError> {
        let cluster = &self.clients.kubernetes;
        let object = kuryr_lb.key();
        let spec = &kuryr_lb.spec;
        // Ask the API server, because the watch of Services may lag behind that of KuryrLoadBalancers, and a mistake
        // here would take a Service down.
        let existing = cluster.get::<Service>(&object).await?.filter(|it| kuryr_lb.is_for(it));
        let service = existing
            .as_ref()
            .filter(|it| it.needs_load_balancer(self.settings.services.load_balancer_use()) && self.is_enabled());
        if service.is_some() && !kuryr_lb.is_terminating() {
            return Ok(Outcome::Failed);
        }
        let query = LoadBalancerQuery {
            uid: &spec.service_uid,
            kuryr_lb: Some(kuryr_lb),
            addresses: Vec::from_iter(spec.ip.map(|address| (address, &*spec.subnet_id))),
        };
        match self.fetch(&query, None).await? {
            // Stop waiting. The collector finds the load balancer by its mark, and deletes it once Octavia allows that.
            Fetched::Pending(balancer)
                if service.is_none() && balancer.mark().is_some() && self.has_timed_out(&object) =>
            {
                self.release_floating_ip_of(kuryr_lb, balancer.vip_port_id.as_ref()).await?;
                let id = &balancer.id;
                let status = &balancer.state.provisioning_status;
                warn!(%object, "Load balancer {id} of Service {object} stays {status}, and is left to the collector");
                return self.remove_kuryr_lb(kuryr_lb, existing.as_ref()).await;
            }
            Fetched::Pending(balancer) => {
                return Ok(self.poll_while_pending(&object, kuryr_lb.reference(), &balancer));
            }
            // Wait, or the provider's queued work would recreate parts of what it has just deleted.
            Fetched::Unlocked(tree) if self.should_wait_for(&object, &tree) => {
                return Ok(self.poll_later(&object));
            }
            Fetched::Unlocked(tree) => {
                // If the Service still needs a load balancer, someone has deleted the KuryrLoadBalancer to force a
                // rebuild. The Service then keeps its floating IP.
                if service.is_none() {
                    self.release_floating_ip_of(kuryr_lb, tree.load_balancer.vip_port_id.as_ref()).await?;
                }
                self.delete_load_balancer(
                    &tree.load_balancer,
                    "its Service needs none, or its KuryrLoadBalancer has been deleted",
                )
                .await?;
                self.with_state(&object, |state| state.wait.restart());
                return Ok(self.poll_later(&object));
            }
            Fetched::Absent | Fetched::Foreign(_) => {}
        }
        if service.is_none() {
            self.release_floating_ip_of(kuryr_lb, None).await?;
        }
        // Check for a leftover VIP port even if the KuryrLoadBalancer names a load balancer, because the create call of
        // a rebuild may have failed.
        if let Some(address) = spec.ip.filter(|_| !spec.subnet_id.is_empty()) {
            match self.delete_leftover_vip_port(&object, address, &spec.subnet_id).await {
                Ok(false) => return Ok(self.poll_later(&object)),
                Ok(true) | Err(LoadBalancerError::Other(LoadBalancerCause::AddressTaken { .. })) => {}
                Err(error) => return Err(error),
            }
        }
        info!(%object, "Service {object} has no load balancer any more");
        self.draining.service_released();
        self.remove_kuryr_lb(kuryr_lb, existing.as_ref()).await
    }

    async fn remove_kuryr_lb(
        &self,
        kuryr_lb: &KuryrLoadBalancer,
        service: Option<&Service>,
    ) -> Result<Outcome, LoadBalancerError> {
        let shows_ours =
            |it: &&Service| !it.published.is_empty() && foreign_entries(it, &[&kuryr_lb.status], None).is_empty();
        if let Some(service) = service.filter(shows_ours) {
            self.write_status_entries(service, Vec::new()).await?;
        }
        self.clients.kubernetes.finalize_and_delete(kuryr_lb, FINALIZER).await?;
        self.caches.kuryr_load_balancers.catch_up_with_deletion(kuryr_lb).await;
        lock(&self.states).remove(&kuryr_lb.key());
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
            let successor = self.successor(&kuryr_lb.spec.service_uid, &kuryr_lb.status);
            let handover = &Handover { successor, ..Handover::default() };
            let owner = ("Service", &*kuryr_lb.key().to_string());
            release_floating_ip(&self.clients.neutron, &mark, port, recorded, handover, owner).await?;
        }
        Ok(())
    }
}
