//! Finds a Service's balancer in Octavia, and waits while Octavia is busy with it.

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

/// Octavia makes the port before it lists the balancer, so a create call may still be under way for this long.
const VIP_PORT_GRACE_PERIOD: Duration = Duration::from_secs(10);

pub enum Sight {
    Absent,
    /// Its address has a balancer that is not this Service's.
    Taken(Box<LoadBalancer>),
    /// Octavia refuses all calls for it.
    Locked(Box<LoadBalancer>),
    /// Parts of it may be pending still.
    Open(Box<Tree>),
}

/// Where to look, and for whose balancer.
pub struct Clue<'a> {
    pub uid: &'a str,
    pub record: Option<&'a KuryrLoadBalancer>,
    pub address: Option<IpAddr>,
    pub subnet: &'a str,
}

impl ServiceReconciler<'_> {
    pub(super) async fn look(
        &self,
        clue: &Clue<'_>,
        earlier: Option<&EarlierTree>,
    ) -> Result<Sight, LoadBalancerError> {
        let octavia = &self.clients.octavia;
        let is_ours = |it: &LoadBalancer| goes_with(it, clue.uid, clue.record, &self.clients.cluster_id);
        let recorded = clue.record.and_then(KuryrLoadBalancer::balancer_id);
        let search = clue.address.map(|address| Search::Address { address, subnet: clue.subnet });
        Ok(match find_load_balancer(octavia, recorded, search, is_ours).await? {
            Lookup::Absent => Sight::Absent,
            Lookup::Foreign(other) => Sight::Taken(other),
            Lookup::Ours(balancer) if balancer.state.is_pending() => Sight::Locked(balancer),
            Lookup::Ours(balancer) => Sight::Open(octavia.tree(*balancer, earlier).await?.into()),
        })
    }

    /// How long this Service has been waiting, from now if it was not.
    pub(super) fn waited(&self, key: &ObjectKey) -> Duration {
        self.remember(key, |memory| memory.wait.elapsed())
    }

    pub(super) fn is_out_of_patience(&self, key: &ObjectKey) -> bool {
        self.waited(key) > self.settings.services.balancers.patience
    }

    /// Whether Octavia works on parts of the tree. The wait starts anew whenever it has finished one of them.
    pub(super) fn is_worth_waiting_for(&self, key: &ObjectKey, tree: &Tree) -> bool {
        let pending = tree.pending_parts();
        self.remember(key, |memory| {
            if pending < std::mem::replace(&mut memory.pending_parts, pending) {
                memory.wait.restart();
            }
        });
        pending > 0 && !self.is_out_of_patience(key)
    }

    pub(super) fn poll(&self, key: &ObjectKey) -> Outcome {
        Outcome::AgainIn(self.remember(key, |memory| memory.wait.until_next_poll()))
    }

    pub(super) fn await_unlocking(&self, key: &ObjectKey, about: ObjectReference, balancer: &LoadBalancer) -> Outcome {
        if let Some(Complaint { reason, message }) =
            self.remember(key, |memory| memory.wait.overdue(balancer, &self.settings.services.balancers))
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

    /// Deletes the port that a failed create call left on this address. It would fail every later one.
    /// False while it is too early to tell.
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
            let since = self.remember(key, |memory| {
                memory.suspect_port.take_if(|(suspect, _)| *suspect != balancer);
                memory.suspect_port.get_or_insert((balancer, Instant::now())).1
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
