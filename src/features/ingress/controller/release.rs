//! Deletes what an IngressClass has in OpenStack. The load balancer is deleted when the last Ingress or Route is gone,
//! and the address and the KuryrIngress are deleted with the class.

use std::time::Duration;

use tracing::info;

use super::load_balancer::Found;
use super::{Pass, Progress};
use crate::api::kuryr_ingress::{FINALIZER, IngressStatus, NO_LOAD_BALANCER};
use crate::api::neutron::Port;
use crate::features::ingress::plan::desired::DesiredState;
use crate::features::ingress::plan::steps::tasks;
use crate::shared::floating_ip::controller::release_floating_ip;
use crate::shared::floating_ip::plan::Handover;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::load_balancer::plan::requests::delete_request;

impl Pass<'_> {
    /// Deletes the load balancer but keeps its address. DNS points at that address, so it must not go to another
    /// project while the class may still get new objects.
    pub(super) async fn keep_only_address(&mut self) -> Result<Progress, LoadBalancerError> {
        if self.status.settled.as_deref() == Some(NO_LOAD_BALANCER) {
            return Ok(Progress::Ended);
        }
        let ports = self.vip_ports().await?;
        if let Some(progress) = self.release_load_balancer(&ports).await? {
            return Ok(progress);
        }
        if ports.is_empty() && self.status.public_ip.is_none() {
            return self.release_address(&ports).await;
        }
        let IngressStatus { address, public_ip, .. } = std::mem::take(&mut self.status);
        self.status =
            IngressStatus { address, public_ip, settled: Some(NO_LOAD_BALANCER.into()), ..IngressStatus::default() };
        self.write_status().await?;
        info!(object = self.name, "IngressClass {} has no load balancer any more, and keeps its address", self.name);
        Ok(Progress::Ended)
    }

    pub(super) async fn release(&mut self) -> Result<Progress, LoadBalancerError> {
        let ports = self.vip_ports().await?;
        match self.release_load_balancer(&ports).await? {
            Some(progress) => Ok(progress),
            None => self.release_address(&ports).await,
        }
    }

    /// Deletes the load balancer and its certificates, or only our parts if the operator provided the load balancer.
    /// Returns `None` once that is done.
    async fn release_load_balancer(&mut self, ports: &[Port]) -> Result<Option<Progress>, LoadBalancerError> {
        let name = self.name;
        let is_own = self.kuryr_ingress.spec.existing_balancer.is_none();
        self.publish_statuses(None, self.status.address).await;
        // The VIP port is created before the load balancer. If we know of neither, do not ask Octavia, because the
        // cloud may not have it.
        let may_have_one = self.status.balancer.is_some() || !ports.is_empty();
        match if may_have_one { self.fetch_load_balancer().await? } else { Found::Absent } {
            Found::Pending(pause) => return Ok(Some(Progress::Wait(pause))),
            Found::Unlocked(balancer) if is_own => {
                self.state.cache.invalidate();
                self.clients.octavia.send(delete_request(&balancer.id)).await?;
                info!(object = name, "Deleting load balancer {} of IngressClass {name}", balancer.id);
                return Ok(Some(Progress::Wait(self.state.cache.record_call())));
            }
            Found::Unlocked(balancer) => {
                let observed = self.observed_state(&balancer).await?;
                let nothing = DesiredState::default();
                let task = self.next_task(tasks(&nothing, &observed), &nothing, &observed);
                if task.is_some() || observed.is_unconfirmed || self.status.error.is_some() {
                    self.status.settled = None;
                    self.write_status().await?;
                    return self.execute_task(task, &balancer, observed).await.map(Some);
                }
                // Any certificates that are left in Barbican are on a listener that others now use. The collector
                // deletes them once that listener is gone.
                self.status.uses_barbican = false;
            }
            Found::Absent => {}
        }
        if self.status.uses_barbican {
            for stored in self.clients.barbican.certificates(&self.mark).await? {
                self.clients.barbican.delete(&stored.id).await?;
            }
        }
        Ok(None)
    }

    async fn release_address(&mut self, ports: &[Port]) -> Result<Progress, LoadBalancerError> {
        let name = self.name;
        if !ports.is_empty() || self.status.public_ip.is_some() {
            let port = ports.first().map(|port| &port.id);
            let recorded = self.status.public_ip.as_ref();
            release_floating_ip(
                &self.clients.neutron,
                &self.mark,
                port,
                recorded,
                &Handover::default(),
                ("IngressClass", name),
            )
            .await?;
        }
        for port in ports {
            self.clients.neutron.delete_port(&port.id).await?;
        }
        self.clients.kubernetes.finalize_and_delete(&self.kuryr_ingress, FINALIZER).await?;
        self.caches.kuryr_ingresses.catch_up_with_deletion(&self.kuryr_ingress).await;
        info!(object = name, "IngressClass {name} has nothing in OpenStack any more");
        // Start afresh, because the class may need a new KuryrIngress at once.
        *self.state = Default::default();
        Ok(Progress::Wait(Duration::ZERO))
    }
}
