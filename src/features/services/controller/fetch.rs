//! Fetches a Service's load balancer from Octavia, and waits while Octavia is busy with it. It also deletes load
//! balancers, and the VIP ports that failed create calls leave behind.

use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use tokio::time::Instant;
use tracing::info;

use super::ServiceReconciler;
use crate::api::ObjectKey;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::neutron::Port;
use crate::api::notices::Complaint;
use crate::api::octavia::{EarlierTree, LoadBalancer, Tree};
use crate::features::services::plan::ownership::{balancer_of_vip_port, goes_with};
use crate::framework::queue::Outcome;
use crate::shared::load_balancer::controller::error::{LoadBalancerCause, LoadBalancerError};
use crate::shared::load_balancer::controller::{Lookup, Search, find_load_balancer};
use crate::shared::load_balancer::plan::requests::deletion;

/// Octavia creates the VIP port before the load balancer becomes visible. For this long, a port without a load balancer
/// may therefore belong to a create call that is still running.
const VIP_PORT_GRACE_PERIOD: Duration = Duration::from_secs(10);

pub enum Sight {
    Absent,
    /// The cluster IP is used by a load balancer that does not belong to this Service.
    Taken(Box<LoadBalancer>),
    /// The load balancer is pending, so Octavia rejects every change to it.
    Locked(Box<LoadBalancer>),
    /// The load balancer itself is not pending, though its listeners, pools or members may be.
    Open(Box<Tree>),
}

/// Identifies the load balancer to fetch, by its Service and its address.
pub struct Clue<'a> {
    pub uid: &'a str,
    pub record: Option<&'a KuryrLoadBalancer>,
    pub address: Option<IpAddr>,
    pub subnet: &'a str,
}

impl ServiceReconciler<'_> {
    /// Reads the load balancer with all its parts. The parts of `earlier` that our last call left alone are reused.
    pub(super) async fn look(
        &self,
        query: &Clue<'_>,
        earlier: Option<&EarlierTree>,
    ) -> Result<Sight, LoadBalancerError> {
        let octavia = &self.clients.octavia;
        let is_ours = |it: &LoadBalancer| goes_with(it, query.uid, query.record, &self.clients.cluster_id);
        let recorded = query.record.and_then(KuryrLoadBalancer::balancer_id);
        let search = query.address.map(|address| Search::Address { address, subnet: query.subnet });
        Ok(match find_load_balancer(octavia, recorded, search, is_ours).await? {
            Lookup::Absent => Sight::Absent,
            Lookup::Foreign(other) => Sight::Taken(other),
            Lookup::Ours(balancer) if balancer.state.is_pending() => Sight::Locked(balancer),
            Lookup::Ours(balancer) => Sight::Open(octavia.tree(*balancer, earlier).await?.into()),
        })
    }

    /// Returns how long this Service has been waiting, and starts the timer if it is not running yet.
    pub(super) fn waited(&self, key: &ObjectKey) -> Duration {
        self.remember(key, |state| state.wait.elapsed())
    }

    pub(super) fn is_out_of_patience(&self, key: &ObjectKey) -> bool {
        self.waited(key) > self.settings.services.balancers.patience
    }

    /// Whether some parts are pending and the timeout has not passed. The timer restarts whenever a part finishes.
    pub(super) fn is_worth_waiting_for(&self, key: &ObjectKey, tree: &Tree) -> bool {
        let pending = tree.pending_parts();
        self.remember(key, |state| {
            if pending < std::mem::replace(&mut state.pending_parts, pending) {
                state.wait.restart();
            }
        });
        pending > 0 && !self.is_out_of_patience(key)
    }

    pub(super) fn poll(&self, key: &ObjectKey) -> Outcome {
        Outcome::AgainIn(self.remember(key, |state| state.wait.until_next_poll()))
    }

    /// Schedules the next poll of a pending load balancer, and emits an Event if it has been pending for too long.
    pub(super) fn await_unlocking(&self, key: &ObjectKey, about: ObjectReference, balancer: &LoadBalancer) -> Outcome {
        if let Some(Complaint { reason, message }) =
            self.remember(key, |state| state.wait.overdue(balancer, &self.settings.services.balancers))
        {
            self.clients.events.warn(about, reason, message, None);
        }
        self.poll(key)
    }

    pub(super) async fn delete_balancer(&self, balancer: &LoadBalancer, why: &str) -> Result<(), LoadBalancerError> {
        self.clients.octavia.send(deletion(&balancer.id)).await?;
        let id = &balancer.id;
        let object = &balancer.name;
        info!(object, balancer = %id, "Deleting load balancer {id} of Service {object}: {why}");
        Ok(())
    }

    /// Deletes the VIP port that a failed create call left on this address, since it would make every later call fail.
    /// Returns false if the port may still belong to a call that is running.
    pub(super) async fn clear_address(
        &self,
        key: &ObjectKey,
        address: IpAddr,
        subnet: &str,
    ) -> Result<bool, LoadBalancerError> {
        let filters = [format!("ip_address={address}"), format!("subnet_id={subnet}")];
        for port in self.clients.neutron.list::<Port>(&filters.each_ref().map(|it| ("fixed_ips", &**it))).await? {
            let Some(balancer) = balancer_of_vip_port(&port) else {
                return Err(LoadBalancerError::Other(LoadBalancerCause::AddressTaken {
                    address,
                    port: port.id,
                    owner: port.device_owner,
                }));
            };
            if self.clients.octavia.balancer(&balancer).await?.is_some() {
                continue;
            }
            let since = self.remember(key, |state| {
                state.suspect_port.take_if(|(suspect, _)| *suspect != balancer);
                state.suspect_port.get_or_insert((balancer, Instant::now())).1
            });
            if since.elapsed() < VIP_PORT_GRACE_PERIOD {
                return Ok(false);
            }
            self.clients.neutron.delete_port(&port.id).await?;
            info!(port = %port.id, "Deleted port {}, which Octavia left on {address} with no load balancer", port.id);
        }
        Ok(true)
    }
}
