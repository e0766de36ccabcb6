//! Fetches a Service's load balancer from Octavia, and waits while Octavia is busy with it. It also deletes load
//! balancers, and the VIP ports that failed create calls leave behind.

use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::ServiceReconciler;
use crate::api::ObjectKey;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::neutron::Port;
use crate::api::notices::WarningEvent;
use crate::api::octavia::{EarlierTree, LoadBalancer, LoadBalancerTree};
use crate::features::services::plan::ownership::{belongs_to_service, load_balancer_of_vip_port};
use crate::framework::queue::Outcome;
use crate::shared::load_balancer::controller::error::{LoadBalancerCause, LoadBalancerError};
use crate::shared::load_balancer::controller::{Lookup, Search, find_load_balancer};
use crate::shared::load_balancer::plan::requests::delete_request;

/// Octavia creates the VIP port before the load balancer becomes visible. For this long, a port without a load balancer
/// may therefore belong to a create call that is still running.
const VIP_PORT_GRACE_PERIOD: Duration = Duration::from_secs(10);
const USUAL_CREATION_TIME: Duration = Duration::from_secs(1);
const CREATION_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub enum Fetched {
    Absent,
    /// The cluster IP is used by a load balancer that does not belong to this Service.
    Foreign(Box<LoadBalancer>),
    /// The load balancer is pending, so Octavia rejects every change to it.
    Pending(Box<LoadBalancer>),
    /// The load balancer itself is not pending, though its listeners, pools or members may be.
    Unlocked(Box<LoadBalancerTree>),
}

/// Identifies the load balancer to fetch, by its Service and its addresses.
pub struct LoadBalancerQuery<'a> {
    pub uid: &'a str,
    pub kuryr_lb: Option<&'a KuryrLoadBalancer>,
    /// Each address with the id of its subnet. Octavia finds a load balancer only by its first address, which may be
    /// either of a dual-stack Service's.
    pub addresses: Vec<(IpAddr, &'a str)>,
}

impl ServiceReconciler<'_> {
    /// Reads the load balancer with all its parts. The parts of `earlier` that our last call left alone are reused.
    pub(super) async fn fetch(
        &self,
        query: &LoadBalancerQuery<'_>,
        earlier: Option<&EarlierTree>,
    ) -> Result<Fetched, LoadBalancerError> {
        let octavia = &self.clients.octavia;
        Ok(match self.look_up(query).await? {
            Lookup::Absent => Fetched::Absent,
            Lookup::Foreign(other) => Fetched::Foreign(other),
            Lookup::Ours(balancer) if balancer.state.is_pending() => Fetched::Pending(balancer),
            Lookup::Ours(balancer) => Fetched::Unlocked(octavia.fetch_tree(*balancer, earlier).await?.into()),
        })
    }

    async fn look_up(&self, query: &LoadBalancerQuery<'_>) -> Result<Lookup, LoadBalancerError> {
        let is_ours = |it: &LoadBalancer| belongs_to_service(it, query.uid, query.kuryr_lb, &self.clients.cluster_id);
        let recorded = query.kuryr_lb.and_then(KuryrLoadBalancer::load_balancer_id);
        let searches = query.addresses.iter().map(|&(address, subnet)| Search::Address { address, subnet });
        Ok(find_load_balancer(&self.clients.octavia, recorded, searches, is_ours).await?)
    }

    /// Returns a new load balancer if it becomes active as soon as one of the OVN provider usually does.
    pub(super) async fn await_active(
        &self,
        query: &LoadBalancerQuery<'_>,
    ) -> Result<Option<LoadBalancer>, LoadBalancerError> {
        let deadline = Instant::now() + USUAL_CREATION_TIME;
        while Instant::now() < deadline {
            sleep(CREATION_POLL_INTERVAL).await;
            match self.look_up(query).await? {
                Lookup::Ours(balancer) if balancer.state.is_pending() => {}
                Lookup::Ours(balancer) if !balancer.state.has_failed() => return Ok(Some(*balancer)),
                _ => break,
            }
        }
        Ok(None)
    }

    /// Returns how long this Service has been waiting, and starts the timer if it is not running yet.
    pub(super) fn waited(&self, key: &ObjectKey) -> Duration {
        self.with_state(key, |state| state.wait.elapsed())
    }

    pub(super) fn has_timed_out(&self, key: &ObjectKey) -> bool {
        self.waited(key) > self.settings.services.balancers.activation_timeout
    }

    /// Whether some parts are pending and the timeout has not passed. The timer restarts whenever a part finishes.
    pub(super) fn should_wait_for(&self, key: &ObjectKey, tree: &LoadBalancerTree) -> bool {
        let pending = tree.pending_parts();
        self.with_state(key, |state| {
            if pending < std::mem::replace(&mut state.pending_parts, pending) {
                state.wait.restart();
            }
        });
        pending > 0 && !self.has_timed_out(key)
    }

    pub(super) fn poll_later(&self, key: &ObjectKey) -> Outcome {
        Outcome::RequeueAfter(self.with_state(key, |state| state.wait.until_next_poll()))
    }

    /// Schedules the next poll of a pending load balancer, and emits an Event if it has been pending for too long.
    pub(super) fn poll_while_pending(
        &self,
        key: &ObjectKey,
        about: ObjectReference,
        balancer: &LoadBalancer,
    ) -> Outcome {
        if let Some(WarningEvent { reason, message }) =
            self.with_state(key, |state| state.wait.overdue(balancer, &self.settings.services.balancers))
        {
            self.clients.events.warn(about, reason, message, None);
        }
        self.poll_later(key)
    }

    pub(super) async fn delete_load_balancer(
        &self,
        balancer: &LoadBalancer,
        why: &str,
    ) -> Result<(), LoadBalancerError> {
        self.clients.octavia.send(delete_request(&balancer.id)).await?;
        let id = &balancer.id;
        let object = &balancer.name;
        info!(object, balancer = %id, "Deleting load balancer {id} of Service {object}: {why}");
        Ok(())
    }

    /// Deletes the VIP port that a failed create call left on this address, since it would make every later call fail.
    /// Returns false if the port may still belong to a call that is running.
    pub(super) async fn delete_leftover_vip_port(
        &self,
        key: &ObjectKey,
        address: IpAddr,
        subnet: &str,
    ) -> Result<bool, LoadBalancerError> {
        let filters = [format!("ip_address={address}"), format!("subnet_id={subnet}")];
        for port in self.clients.neutron.list::<Port>(&filters.each_ref().map(|it| ("fixed_ips", &**it))).await? {
            let Some(balancer) = load_balancer_of_vip_port(&port) else {
                return Err(LoadBalancerError::Other(LoadBalancerCause::AddressTaken {
                    address,
                    port: port.id,
                    owner: port.device_owner,
                }));
            };
            if self.clients.octavia.load_balancer(&balancer).await?.is_some() {
                continue;
            }
            let since = self.with_state(key, |state| {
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
