//! Finds a Service's balancer in Octavia, and waits while Octavia is busy with it.

use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use tokio::time::Instant;
use tracing::info;

use super::{Balancers, Outcome, Trouble};

use crate::model::ObjectKey;
use crate::model::kuryr_balancer::KuryrLoadBalancer;
use crate::model::neutron::Port;
use crate::model::octavia::{EarlierTree, LoadBalancer, Tree};
use crate::plan::balancers::ownership::{balancer_of_vip_port, goes_with};
use crate::plan::balancers::requests::deletion;
use crate::plan::balancers::waiting::{poll_after, stuck};
use crate::plan::notices::Complaint;

/// Octavia makes the port before it lists the balancer, so a create call may still be under way for this long.
const VIP_PORT_PATIENCE: Duration = Duration::from_secs(10);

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

impl Balancers<'_> {
    pub(super) async fn look(&self, clue: &Clue<'_>, earlier: Option<&EarlierTree>) -> Result<Sight, Trouble> {
        let octavia = &self.context.octavia;
        let is_ours = |it: &LoadBalancer| goes_with(it, clue.uid, clue.record, &self.context.cluster_id);
        let mut found = match clue.record.and_then(KuryrLoadBalancer::balancer_id) {
            Some(id) => octavia.balancer(id).await?.filter(is_ours),
            None => None,
        };
        if let (None, Some(address)) = (&found, clue.address) {
            let filters = [("vip_address", &*address.to_string()), ("vip_subnet_id", clue.subnet)];
            let there = octavia.list::<LoadBalancer>(&filters).await?.into_iter();
            let (ours, others): (Vec<_>, Vec<_>) =
                there.filter(|it| it.vip_address == Some(address)).partition(is_ours);
            // Twins, from a create call that was answered too late, are left to the collector.
            found = ours.into_iter().next();
            if let (None, Some(other)) = (&found, others.into_iter().next()) {
                return Ok(Sight::Taken(other.into()));
            }
        }
        Ok(match found {
            None => Sight::Absent,
            Some(balancer) if balancer.state.is_pending() => Sight::Locked(balancer.into()),
            Some(balancer) => Sight::Open(octavia.tree(balancer, earlier).await?.into()),
        })
    }

    /// How long this Service has been waiting, from now if it was not.
    pub(super) fn waited(&self, key: &ObjectKey) -> Duration {
        self.remember(key, |memory| memory.waiting_since.get_or_insert_with(Instant::now).elapsed())
    }

    pub(super) fn is_out_of_patience(&self, key: &ObjectKey) -> bool {
        self.waited(key) > self.context.settings.services.balancers.patience
    }

    /// Whether Octavia works on parts of the tree. The wait starts anew whenever it has finished one of them.
    pub(super) fn is_worth_waiting_for(&self, key: &ObjectKey, tree: &Tree) -> bool {
        let pending = tree.pending_parts();
        self.remember(key, |memory| {
            if pending < std::mem::replace(&mut memory.pending_parts, pending) {
                memory.waiting_since = Some(Instant::now());
            }
        });
        pending > 0 && !self.is_out_of_patience(key)
    }

    pub(super) fn poll(&self, key: &ObjectKey) -> Outcome {
        Outcome::AgainIn(poll_after(self.waited(key)))
    }

    pub(super) fn await_unlocking(&self, key: &ObjectKey, about: ObjectReference, balancer: &LoadBalancer) -> Outcome {
        if let Some(Complaint { reason, message }) =
            stuck(balancer, self.waited(key), &self.context.settings.services.balancers)
        {
            self.context.events.warn(about, reason, message, None);
        }
        self.poll(key)
    }

    pub(super) async fn delete_balancer(&self, balancer: &LoadBalancer, why: &str) -> Result<(), Trouble> {
        self.context.octavia.send(deletion(&balancer.id)).await?;
        let (id, object) = (&balancer.id, &balancer.name);
        info!(object, balancer = %id, "Deleting load balancer {id} of Service {object}: {why}");
        Ok(())
    }

    /// Deletes the port that a failed create call left on this address. It would fail every later one.
    /// False while it is too early to tell.
    pub(super) async fn clear_address(&self, key: &ObjectKey, address: IpAddr, subnet: &str) -> Result<bool, Trouble> {
        let filters = [format!("ip_address={address}"), format!("subnet_id={subnet}")];
        for port in self.context.neutron.list::<Port>(&filters.each_ref().map(|it| ("fixed_ips", &**it))).await? {
            let Some(balancer) = balancer_of_vip_port(&port) else {
                return Err(Trouble::AddressTaken { address, port: port.id, owner: port.device_owner });
            };
            if self.context.octavia.balancer(&balancer).await?.is_some() {
                continue;
            }
            let since = self.remember(key, |memory| {
                memory.suspect_port.take_if(|(suspect, _)| *suspect != balancer);
                memory.suspect_port.get_or_insert((balancer, Instant::now())).1
            });
            if since.elapsed() < VIP_PORT_PATIENCE {
                return Ok(false);
            }
            self.context.neutron.delete_port(&port.id).await?;
            info!(port = %port.id, "Deleted port {}, which Octavia left on {address} with no load balancer", port.id);
        }
        Ok(true)
    }
}
