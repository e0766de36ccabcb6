//! Finds a load balancer in Octavia, and keeps track of the wait while Octavia is busy with it.

pub mod error;

use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::plan::provider::{OVN, Provider, choose_provider, with_provider_in_use};
use super::plan::waiting::{poll_interval, stuck_warning};
use crate::api::Id;
use crate::api::mark::Mark;
use crate::api::neutron::PortOwnership;
use crate::api::notices::WarningEvent;
use crate::api::octavia::LoadBalancer;
use crate::clients::openstack::{Error, Neutron, Octavia};
use crate::config::{Balancers, Problem};

/// How to search for a load balancer whose id is not recorded, as after a create call whose reply was lost.
pub enum Search<'a> {
    Address { address: IpAddr, subnet: &'a str },
    Mark(&'a Mark),
}

pub enum Lookup {
    Absent,
    Ours(Box<LoadBalancer>),
    /// The search found only a load balancer that belongs to someone else.
    Foreign(Box<LoadBalancer>),
}

/// Looks up the recorded id first, and falls back to each of `searches` in turn. If a late reply to a create call has
/// left us with two load balancers, this returns one and the collector deletes the other.
pub async fn find_load_balancer(
    octavia: &Octavia,
    recorded: Option<&Id>,
    searches: impl IntoIterator<Item = Search<'_>>,
    is_ours: impl Fn(&LoadBalancer) -> bool,
) -> Result<Lookup, Error> {
    if let Some(id) = recorded
        && let Some(found) = octavia.load_balancer(id).await?.filter(&is_ours)
    {
        return Ok(Lookup::Ours(found.into()));
    }
    for search in searches {
        let mut found: Vec<LoadBalancer> = match search {
            Search::Mark(mark) => octavia.list(&[("description", &mark.to_string())]).await?,
            Search::Address { address, subnet } => {
                let filters = [("vip_address", &*address.to_string()), ("vip_subnet_id", subnet)];
                let listed = octavia.list::<LoadBalancer>(&filters).await?;
                listed.into_iter().filter(|balancer| balancer.vip_address == Some(address)).collect()
            }
        };
        if let Some(at) = found.iter().position(&is_ours) {
            return Ok(Lookup::Ours(found.swap_remove(at).into()));
        }
        if let Some(other) = found.into_iter().next() {
            return Ok(Lookup::Foreign(other.into()));
        }
    }
    Ok(Lookup::Absent)
}

/// Returns a second address that Octavia lists for the load balancer, but that the OVN provider has ignored. A release
/// that serves the address has made a port for it by the time that the load balancer is listed.
pub async fn unserved_address(neutron: &Neutron, balancer: &LoadBalancer) -> Result<Option<IpAddr>, Error> {
    let Some(vip) = balancer.additional_vips.first().filter(|_| balancer.provider == OVN) else { return Ok(None) };
    let filters = [format!("ip_address={}", vip.ip_address), format!("subnet_id={}", vip.subnet_id)];
    let ports: Vec<PortOwnership> = neutron.list(&filters.each_ref().map(|it| ("fixed_ips", &**it))).await?;
    Ok(ports.is_empty().then_some(vip.ip_address))
}

/// How long we have been waiting for one load balancer.
#[derive(Default)]
pub struct WaitTimer {
    since: Option<Instant>,
}

impl WaitTimer {
    /// Returns how long we have waited, and starts the timer if it is not running yet.
    pub fn elapsed(&mut self) -> Duration {
        self.since.get_or_insert_with(Instant::now).elapsed()
    }

    pub fn restart(&mut self) {
        self.since = Some(Instant::now());
    }

    pub fn until_next_poll(&mut self) -> Duration {
        poll_interval(self.elapsed())
    }

    /// Returns the Event for a load balancer that has been pending for too long.
    pub fn overdue(&mut self, balancer: &LoadBalancer, settings: &Balancers) -> Option<WarningEvent> {
        stuck_warning(balancer, self.elapsed(), settings)
    }
}

/// Asks Octavia for its providers and picks one. Also returns a warning if the configured algorithm does not work on
/// it. `in_use` has the provider of each of the cluster's load balancers.
pub async fn find_provider<'a>(
    octavia: &Octavia,
    settings: &Balancers,
    in_use: impl Iterator<Item = &'a str>,
) -> Result<(Provider, Option<Problem>), Error> {
    let offered = octavia.providers().await?;
    Ok(choose_provider(&with_provider_in_use(settings, &offered, in_use), &offered, octavia.minor_version().await)?)
}
