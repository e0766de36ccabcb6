//! Keeps the connections of a removed member open for a while. [`draining`] says why that takes a load balancer.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use http::StatusCode;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::ServiceReconciler;
use crate::api::Id;
use crate::api::octavia::{LoadBalancer, LoadBalancerTree, Member, Request};
use crate::api::service::Protocol;
use crate::clients::openstack::Error;
use crate::features::services::plan::draining::{self, DRAINING_TIME, Leaving, Placement, Progress};
use crate::shared::load_balancer::plan::waiting::MIN_POLL_INTERVAL;

/// How long Octavia may take to add one member, before that is removed from its Service all the same.
const ADD_TIMEOUT: Duration = Duration::from_secs(30);
const URGENT_ADD_TIMEOUT: Duration = Duration::from_secs(3);
/// What is not cleaned up within this time is left until the next check for drift.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Draining {
    /// Since when each member has been draining, by its id. After a restart the time begins again. The lock also keeps
    /// the passes of several Services from changing a load balancer at once.
    since: Mutex<HashMap<Protocol, HashMap<Id, Instant>>>,
    pub needs_cleanup: Notify,
}

impl Draining {
    pub fn service_released(&self) {
        if self.since.try_lock().map_or(true, |since| !since.is_empty()) {
            self.needs_cleanup.notify_one();
        }
    }
}

impl ServiceReconciler<'_> {
    /// Returns whether the member may be removed now, which is when its connections are kept or cannot be. A member
    /// that is not urgent waits for its turn however long that takes, without holding up a worker.
    pub(super) async fn keep_connections(&self, leaving: &Leaving) -> bool {
        let Leaving { name, target, protocol, is_urgent } = leaving;
        if !is_urgent && self.draining.since.try_lock().is_err() {
            return false;
        }
        let limit = if *is_urgent { URGENT_ADD_TIMEOUT } else { ADD_TIMEOUT };
        let cause = match timeout(limit, self.add_draining_member(leaving)).await {
            Ok(Ok(())) => return true,
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("Octavia has not added it to load balancer {} in time.", draining::name(*protocol)),
        };
        warn!("Removing member {target} of pool {name} may cut its open connections. {cause}");
        true
    }

    async fn add_draining_member(&self, leaving: &Leaving) -> Result<(), Error> {
        let (mark, defaults) = (self.clients.mark(draining::owner(leaving.protocol)), self.topology.defaults());
        // The nodes' ports are on this subnet, so without it no node is a member.
        let Some(subnet) = defaults.shared_subnets().iter().find(|it| it.cidr.addr().is_ipv4()) else { return Ok(()) };
        let (project, tags) = (defaults.project.as_ref(), &self.settings.pods.resource_tags);
        let placement = Placement { mark: &mark, project, subnet: &subnet.id, tags };
        let mut since = self.draining.since.lock().await;
        let since = since.entry(leaving.protocol).or_default();
        loop {
            let tree = self.fetch_draining(leaving.protocol).await?;
            match draining::progress(leaving, tree.as_ref(), &placement) {
                Progress::Kept(member) => {
                    since.insert(member.clone(), Instant::now());
                    return Ok(());
                }
                Progress::Pending => {}
                Progress::Call(request) => self.send_for_draining(request).await?,
            }
            sleep(MIN_POLL_INTERVAL).await;
        }
    }

    /// Removes each member that has had its time or whose Service is gone, whenever a cleanup is asked for.
    pub(super) async fn run_draining_cleanup(&self) -> Infallible {
        loop {
            self.draining.needs_cleanup.notified().await;
            for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
                let cleanup = async {
                    while self.clean_up_once(protocol).await? {
                        sleep(MIN_POLL_INTERVAL).await;
                    }
                    Ok::<_, Error>(())
                };
                if let Ok(Err(error)) = timeout(CLEANUP_TIMEOUT, cleanup).await {
                    debug!("Load balancer {} will be cleaned up later. {error}", draining::name(protocol));
                }
            }
        }
    }

    /// Makes at most one call, so that a Service need not wait long for the lock. Returns whether more may be needed.
    async fn clean_up_once(&self, protocol: Protocol) -> Result<bool, Error> {
        let mut all = self.draining.since.lock().await;
        let Some(tree) = self.fetch_draining(protocol).await? else {
            all.remove(&protocol);
            return Ok(false);
        };
        if tree.is_pending() {
            return Ok(true);
        }
        let since = all.entry(protocol).or_default();
        let ids = draining::members(&tree).map(|(_, member)| &member.id);
        *since = ids.map(|id| (id.clone(), since.get(id).copied().unwrap_or_else(Instant::now))).collect();
        let has_expired = |member: &Member| {
            since.get(&member.id).is_some_and(|it| it.elapsed() > DRAINING_TIME)
                || draining::service_of(member).is_none_or(|key| self.services.get(&key).is_none())
        };
        let Some(request) = draining::expiry(&tree, has_expired) else { return Ok(false) };
        self.send_for_draining(request).await?;
        Ok(true)
    }

    /// If two controllers have each created a load balancer, this finds the second when the first is gone.
    async fn fetch_draining(&self, protocol: Protocol) -> Result<Option<LoadBalancerTree>, Error> {
        let (name, mark) = (draining::name(protocol), self.clients.mark(draining::owner(protocol)));
        let defaults = self.topology.defaults();
        let project = defaults.project.as_ref().map(|id| ("project_id", id.as_str()));
        let filters = Vec::from_iter([("name", &*name)].into_iter().chain(project));
        let found = self.clients.octavia.list::<LoadBalancer>(&filters).await?;
        match found.into_iter().find(|balancer| balancer.mark().as_ref() == Some(&mark)) {
            Some(load_balancer) if load_balancer.state.is_pending() => {
                Ok(Some(LoadBalancerTree { load_balancer, listeners: Vec::new(), pools: Vec::new() }))
            }
            Some(load_balancer) => self.clients.octavia.fetch_tree(load_balancer, None).await.map(Some),
            None => Ok(None),
        }
    }

    /// A conflict means that another controller has been faster, which the next fetch shows.
    async fn send_for_draining(&self, request: Request<'_>) -> Result<(), Error> {
        match self.clients.octavia.send(request).await {
            Err(error) if !error.has_status(StatusCode::CONFLICT) => Err(error),
            _ => Ok(()),
        }
    }
}
