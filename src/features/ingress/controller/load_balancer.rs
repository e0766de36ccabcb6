//! Finds or creates the load balancer of an IngressClass, waits while Octavia is busy with it, and caches its parts.

use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

use super::address::Floated;
use super::{Pass, unusable};
use crate::api::event::BALANCER_REBUILT;
use crate::api::neutron::{Port, Subnet};
use crate::api::notices::Complaint;
use crate::api::octavia::{L7Policy, LoadBalancer};
use crate::features::ingress::plan::NO_LAYER_7;
use crate::features::ingress::plan::existing::objection;
use crate::features::ingress::plan::present::Present;
use crate::features::ingress::plan::requests::Style;
use crate::features::ingress::plan::scheduler::{FairScheduler, RETRY};
use crate::framework::resync::Resync;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::load_balancer::controller::{Lookup, Search, Wait, find_load_balancer};
use crate::shared::load_balancer::plan::provider::choose_proxy;
use crate::shared::load_balancer::plan::requests::{deletion, enabling};

/// The time from a call to the fetch that verifies its result. It doubles while parts keep failing.
const SOONEST_CHECK: Duration = Duration::from_secs(2);
const LATEST_CHECK: Duration = Duration::from_secs(300);
/// The time from a call to that fetch is at least the duration of the last fetch times this factor. A class whose
/// members keep changing therefore spends only about a tenth of its time on fetching.
const LOOK_FACTOR: u32 = 10;

/// What we know about the load balancer of one IngressClass between passes.
#[derive(Default)]
pub struct View {
    /// `None` from each call until a poll shows that the load balancer is no longer pending.
    balancer: Option<LoadBalancer>,
    pub present: Option<Present>,
    look_due: Option<Instant>,
    look_took: Duration,
    /// The load balancer's version when its L7 rules were last read, and the timer for reading them again.
    audited: Option<(String, Resync)>,
    wait: Wait,
    /// How many times in a row the load balancer has needed a repair.
    repairs: u32,
    next_rebuild: Option<Instant>,
    /// Why our certificates in Barbican could not be listed.
    pub barbican_error: Option<LoadBalancerError>,
    pub scheduler: FairScheduler,
    pub floated: Option<Floated>,
}

impl View {
    pub fn invalidate(&mut self) {
        self.balancer = None;
        self.present = None;
        self.floated = None;
    }

    pub fn until_look(&self) -> Duration {
        self.look_due.map(|due| due.saturating_duration_since(Instant::now())).unwrap_or_default()
    }

    fn look_within(&mut self, pause: Duration) {
        let due = Instant::now() + pause;
        self.look_due = Some(self.look_due.map_or(due, |earlier| earlier.min(due)));
    }

    fn pause_after_repairs(&self) -> Duration {
        SOONEST_CHECK.saturating_mul(2u32.saturating_pow(self.repairs)).min(LATEST_CHECK)
    }

    /// Records that Octavia has accepted a call. Returns the time until the first poll.
    pub fn note_call(&mut self) -> Duration {
        self.balancer = None;
        self.wait.restart();
        self.look_within(self.pause_after_repairs().max(self.look_took * LOOK_FACTOR));
        self.wait.until_next_poll()
    }
}

pub enum Found {
    Absent,
    /// The load balancer is pending. Poll it again after this long.
    Locked(Duration),
    Open(Box<LoadBalancer>),
}

impl Pass<'_> {
    pub(super) fn style(&self) -> Style<'_> {
        let settings = self.settings;
        Style { mark: &self.mark, settings: &settings.services.balancers, tags: &settings.pods.resource_tags }
    }

    pub(super) async fn find_balancer(&mut self) -> Result<Found, LoadBalancerError> {
        if self.memory.view.until_look().is_zero() {
            self.memory.view.balancer = None;
            self.memory.view.present = None;
        }
        if let Some(balancer) = &self.memory.view.balancer {
            return Ok(Found::Open(balancer.clone().into()));
        }
        let octavia = &self.clients.octavia;
        let existing = self.record.spec.existing_balancer.as_ref();
        let is_ours = |it: &LoadBalancer| existing.is_some() || it.mark().as_ref() == Some(&self.mark);
        let search = existing.is_none().then_some(Search::Mark(&self.mark));
        let found =
            match find_load_balancer(octavia, existing.or(self.status.balancer.as_ref()), search, is_ours).await? {
                Lookup::Ours(balancer) => Some(*balancer),
                Lookup::Absent | Lookup::Foreign(_) => None,
            };
        self.status.balancer = found.as_ref().map(|balancer| balancer.id.clone());
        let Some(balancer) = found else {
            self.memory.view.invalidate();
            return Ok(Found::Absent);
        };
        if balancer.state.is_pending() {
            if let Some(Complaint { reason, message }) =
                self.memory.view.wait.overdue(&balancer, &self.settings.services.balancers)
            {
                self.warn(&[], reason, &message, None);
                self.status.error = Some(message);
            }
            return Ok(Found::Locked(self.memory.view.wait.until_next_poll()));
        }
        self.memory.view.wait = Wait::default();
        self.memory.view.balancer = Some(balancer.clone());
        Ok(Found::Open(balancer.into()))
    }

    /// Returns the load balancer and its VIP once it accepts changes, after creating or rebuilding it if necessary.
    /// Until then, the inner `Err` says how long to wait.
    pub(super) async fn provide_balancer(
        &mut self,
    ) -> Result<Result<(LoadBalancer, IpAddr), Duration>, LoadBalancerError> {
        let found = match self.find_balancer().await? {
            Found::Locked(pause) => return Ok(Err(pause)),
            Found::Absent => None,
            Found::Open(it) => Some(*it),
        };
        let existing = self.record.spec.existing_balancer.as_ref();
        if let Some(warning) = existing.and_then(|id| objection(id, found.as_ref())) {
            return Err(LoadBalancerError::refused(warning));
        }
        let balancer = match found {
            None => return self.create_balancer().await.map(Err),
            Some(it) if it.state.has_failed() => return self.rebuild(&it).await.map(Err),
            Some(it) if existing.is_none() && !it.state.admin_state_up => {
                self.clients.octavia.send(enabling(&it.id)).await?;
                return Ok(Err(self.memory.view.note_call()));
            }
            Some(it) => it,
        };
        let address =
            balancer.vip_address.ok_or_else(|| unusable(format!("Load balancer {} has no address.", balancer.id)))?;
        Ok(Ok((balancer, address)))
    }

    async fn create_balancer(&mut self) -> Result<Duration, LoadBalancerError> {
        let offered = self.clients.octavia.providers().await?;
        let provider = choose_proxy(self.settings.ingress.provider.as_deref(), &offered)
            .map_err(|message| LoadBalancerError::refused(Complaint { reason: NO_LAYER_7, message }))?;
        let port = match self.vip_ports().await?.into_iter().next() {
            Some(port) => port,
            None => self.create_vip_port().await?,
        };
        self.clients.neutron.tag::<Port>(&port.id, &port.tags, &self.settings.pods.resource_tags).await?;
        self.status.balancer = self.clients.octavia.send(self.style().balancer(self.name, provider, &port)).await?;
        info!(object = self.name, "IngressClass {} gets a load balancer on port {}", self.name, port.id);
        Ok(self.memory.view.note_call())
    }

    pub(super) async fn vip_ports(&self) -> Result<Vec<Port>, LoadBalancerError> {
        let mut ports: Vec<Port> = self.clients.neutron.list(&[("description", &self.mark.to_string())]).await?;
        ports.retain(|port| port.mark().as_ref() == Some(&self.mark));
        ports.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(ports)
    }

    /// We create the VIP port ourselves, so that the address and the floating IP survive a rebuild of the load
    /// balancer.
    async fn create_vip_port(&self) -> Result<Port, LoadBalancerError> {
        let option = &self.settings.ingress.subnet;
        let subnet = match &option.value {
            Some(reference) => Some(self.topology.find::<Subnet>(reference, &option.place).await?),
            None => {
                self.topology.service_subnets().await?.into_iter().min_by_key(|subnet| subnet.cidr.addr().is_ipv6())
            }
        };
        let unset =
            || option.place.problem("neither it nor service_subnet is set", "Name a subnet on the pods' router");
        let subnet = subnet.ok_or_else(|| LoadBalancerError::OpenStack(unset().into()))?;
        Ok(self.clients.neutron.create(self.style().vip_port(&subnet, self.topology.site().project.as_ref())).await?)
    }

    /// Deletes a load balancer in ERROR, so that a later pass creates it again. This backs off, so that one that always
    /// fails is not recreated every few seconds.
    async fn rebuild(&mut self, balancer: &LoadBalancer) -> Result<Duration, LoadBalancerError> {
        let id = &balancer.id;
        let message =
            format!("Load balancer {id} is in ERROR, and is deleted and made again. Octavia's log has the reason.");
        self.warn(&[], BALANCER_REBUILT, &message, None);
        self.status.error = Some(message);
        let cache = &mut self.memory.view;
        cache.invalidate();
        if let Some(rest) = cache.next_rebuild.and_then(|due| due.checked_duration_since(Instant::now())) {
            return Ok(rest.min(RETRY));
        }
        // Check that Neutron answers. Octavia cannot create a load balancer without it, and the broken one may still
        // carry traffic.
        self.vip_ports().await?;
        self.clients.octavia.send(deletion(id)).await?;
        let cache = &mut self.memory.view;
        cache.repairs = cache.repairs.saturating_add(1);
        cache.next_rebuild = Some(Instant::now() + cache.pause_after_repairs());
        Ok(cache.note_call())
    }

    /// Takes the observed state out of the cache, or fetches it if there is none. The caller puts it back.
    pub(super) async fn picture(&mut self, balancer: &LoadBalancer) -> Result<Present, LoadBalancerError> {
        let cache = &mut self.memory.view;
        let began = Instant::now();
        let needs_barbican = self.status.uses_barbican;
        if let Some(observed) = cache.present.take() {
            return Ok(observed);
        }
        let version = balancer.version();
        let interval = self.settings.drift_interval;
        let is_first = cache.audited.is_none();
        let (version_read, resync) = cache
            .audited
            .get_or_insert((self.record.status.settled.clone().unwrap_or_default(), Resync::every(interval)));
        let rereads_rules = *version_read != version && (is_first || resync.is_due());
        let tree = self.clients.octavia.tree(balancer.clone(), None).await?;
        let description = self.mark.to_string();
        // A disabled policy may still lack some of its rules.
        let needs_rules = |it: &L7Policy| it.description == description && (rereads_rules || !it.state.admin_state_up);
        let policies = self.clients.octavia.policies(&tree, needs_rules).await?;
        if rereads_rules {
            cache.audited = Some((version, Resync::every(interval)));
        }
        let stored = if needs_barbican { self.clients.barbican.certificates(&self.mark).await } else { Ok(Vec::new()) };
        cache.barbican_error = stored.clone().err().map(Into::into);
        let observed = Present::new(tree, policies, stored.ok(), &self.mark);
        cache.repairs = if observed.needs_repair() { cache.repairs.saturating_add(1) } else { 0 };
        cache.look_took = began.elapsed();
        cache.look_due = None;
        cache.look_within(if observed.stored.is_none() { interval.min(RETRY) } else { interval });
        Ok(observed)
    }
}
