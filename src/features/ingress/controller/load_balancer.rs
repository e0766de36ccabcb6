//! Finds or creates the load balancer of an IngressClass, waits while Octavia is busy with it, and caches its parts.

use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

use super::address::FloatingIpAttempt;
use super::{Pass, unusable};
use crate::api::event::LOAD_BALANCER_REBUILT;
use crate::api::neutron::{Port, Subnet};
use crate::api::notices::WarningEvent;
use crate::api::octavia::{L7Policy, LoadBalancer};
use crate::features::ingress::plan::NO_LAYER_7;
use crate::features::ingress::plan::existing::why_unusable;
use crate::features::ingress::plan::observed::ObservedState;
use crate::features::ingress::plan::requests::RequestBuilder;
use crate::features::ingress::plan::scheduler::{FairScheduler, RETRY_INTERVAL};
use crate::framework::resync::Resync;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::load_balancer::controller::{Lookup, Search, WaitTimer, find_load_balancer};
use crate::shared::load_balancer::plan::provider::choose_l7_provider;
use crate::shared::load_balancer::plan::requests::{delete_request, enable_request};

/// The time from a call to the fetch that verifies its result. It doubles while parts keep failing.
const MIN_VERIFY_INTERVAL: Duration = Duration::from_secs(2);
const MAX_VERIFY_INTERVAL: Duration = Duration::from_secs(300);
/// The time from a call to that fetch is at least the duration of the last fetch times this factor. A class whose
/// members keep changing therefore spends only about a tenth of its time on fetching.
const FETCH_INTERVAL_FACTOR: u32 = 10;

/// What we know about the load balancer of one IngressClass between passes.
#[derive(Default)]
pub struct LoadBalancerCache {
    /// `None` from each call until a poll shows that the load balancer is no longer pending.
    balancer: Option<LoadBalancer>,
    pub observed: Option<ObservedState>,
    next_fetch: Option<Instant>,
    fetch_duration: Duration,
    /// The load balancer's version when its L7 rules were last read, and the timer for reading them again.
    rules_read: Option<(String, Resync)>,
    wait: WaitTimer,
    /// How many times in a row the load balancer has needed a repair.
    repairs: u32,
    next_rebuild: Option<Instant>,
    /// Why our certificates in Barbican could not be listed.
    pub barbican_error: Option<LoadBalancerError>,
    pub scheduler: FairScheduler,
    pub floating_ip: Option<FloatingIpAttempt>,
}

impl LoadBalancerCache {
    pub fn invalidate(&mut self) {
        self.balancer = None;
        self.observed = None;
        self.floating_ip = None;
    }

    pub fn until_next_fetch(&self) -> Duration {
        self.next_fetch.map(|due| due.saturating_duration_since(Instant::now())).unwrap_or_default()
    }

    fn schedule_fetch(&mut self, pause: Duration) {
        let due = Instant::now() + pause;
        self.next_fetch = Some(self.next_fetch.map_or(due, |earlier| earlier.min(due)));
    }

    fn repair_backoff(&self) -> Duration {
        MIN_VERIFY_INTERVAL.saturating_mul(2u32.saturating_pow(self.repairs)).min(MAX_VERIFY_INTERVAL)
    }

    /// Records that Octavia has accepted a call. Returns the time until the first poll.
    pub fn record_call(&mut self) -> Duration {
        self.balancer = None;
        self.wait.restart();
        self.schedule_fetch(self.repair_backoff().max(self.fetch_duration * FETCH_INTERVAL_FACTOR));
        self.wait.until_next_poll()
    }
}

pub enum Found {
    Absent,
    /// The load balancer is pending. Poll it again after this long.
    Pending(Duration),
    Unlocked(Box<LoadBalancer>),
}

impl Pass<'_> {
    pub(super) fn request_builder(&self) -> RequestBuilder<'_> {
        let settings = self.settings;
        RequestBuilder { mark: &self.mark, settings: &settings.services.balancers, tags: &settings.pods.resource_tags }
    }

    pub(super) async fn fetch_load_balancer(&mut self) -> Result<Found, LoadBalancerError> {
        if self.state.cache.until_next_fetch().is_zero() {
            self.state.cache.balancer = None;
            self.state.cache.observed = None;
        }
        if let Some(balancer) = &self.state.cache.balancer {
            return Ok(Found::Unlocked(balancer.clone().into()));
        }
        let octavia = &self.clients.octavia;
        let existing = self.kuryr_ingress.spec.existing_balancer.as_ref();
        let is_ours = |it: &LoadBalancer| existing.is_some() || it.mark().as_ref() == Some(&self.mark);
        let search = existing.is_none().then_some(Search::Mark(&self.mark));
        let found =
            match find_load_balancer(octavia, existing.or(self.status.balancer.as_ref()), search, is_ours).await? {
                Lookup::Ours(balancer) => Some(*balancer),
                Lookup::Absent | Lookup::Foreign(_) => None,
            };
        self.status.balancer = found.as_ref().map(|balancer| balancer.id.clone());
        let Some(balancer) = found else {
            self.state.cache.invalidate();
            return Ok(Found::Absent);
        };
        if balancer.state.is_pending() {
            if let Some(WarningEvent { reason, message }) =
                self.state.cache.wait.overdue(&balancer, &self.settings.services.balancers)
            {
                self.warn(&[], reason, &message, None);
                self.status.error = Some(message);
            }
            return Ok(Found::Pending(self.state.cache.wait.until_next_poll()));
        }
        self.state.cache.wait = WaitTimer::default();
        self.state.cache.balancer = Some(balancer.clone());
        Ok(Found::Unlocked(balancer.into()))
    }

    /// Returns the load balancer and its VIP once it accepts changes, after creating or rebuilding it if necessary.
    /// Until then, the inner `Err` says how long to wait.
    pub(super) async fn ensure_load_balancer(
        &mut self,
    ) -> Result<Result<(LoadBalancer, IpAddr), Duration>, LoadBalancerError> {
        let found = match self.fetch_load_balancer().await? {
            Found::Pending(pause) => return Ok(Err(pause)),
            Found::Absent => None,
            Found::Unlocked(it) => Some(*it),
        };
        let existing = self.kuryr_ingress.spec.existing_balancer.as_ref();
        if let Some(warning) = existing.and_then(|id| why_unusable(id, found.as_ref())) {
            return Err(LoadBalancerError::refused(warning));
        }
        let balancer = match found {
            None => return self.create_load_balancer().await.map(Err),
            Some(it) if it.state.has_failed() => return self.rebuild(&it).await.map(Err),
            Some(it) if existing.is_none() && !it.state.admin_state_up => {
                self.clients.octavia.send(enable_request(&it.id)).await?;
                return Ok(Err(self.state.cache.record_call()));
            }
            Some(it) => it,
        };
        let address =
            balancer.vip_address.ok_or_else(|| unusable(format!("Load balancer {} has no address.", balancer.id)))?;
        Ok(Ok((balancer, address)))
    }

    async fn create_load_balancer(&mut self) -> Result<Duration, LoadBalancerError> {
        let offered = self.clients.octavia.providers().await?;
        let provider = choose_l7_provider(self.settings.ingress.provider.as_deref(), &offered)
            .map_err(|message| LoadBalancerError::refused(WarningEvent { reason: NO_LAYER_7, message }))?;
        let port = match self.vip_ports().await?.into_iter().next() {
            Some(port) => port,
            None => self.create_vip_port().await?,
        };
        self.clients.neutron.tag::<Port>(&port.id, &port.tags, &self.settings.pods.resource_tags).await?;
        self.status.balancer =
            self.clients.octavia.send(self.request_builder().load_balancer(self.name, provider, &port)).await?;
        info!(object = self.name, "IngressClass {} gets a load balancer on port {}", self.name, port.id);
        Ok(self.state.cache.record_call())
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
        Ok(self
            .clients
            .neutron
            .create(self.request_builder().vip_port(&subnet, self.topology.defaults().project.as_ref()))
            .await?)
    }

    /// Deletes a load balancer in ERROR, so that a later pass creates it again. This backs off, so that one that always
    /// fails is not recreated every few seconds.
    async fn rebuild(&mut self, balancer: &LoadBalancer) -> Result<Duration, LoadBalancerError> {
        let id = &balancer.id;
        let message =
            format!("Load balancer {id} is in ERROR, and is deleted and made again. Octavia's log has the reason.");
        self.warn(&[], LOAD_BALANCER_REBUILT, &message, None);
        self.status.error = Some(message);
        let cache = &mut self.state.cache;
        cache.invalidate();
        if let Some(rest) = cache.next_rebuild.and_then(|due| due.checked_duration_since(Instant::now())) {
            return Ok(rest.min(RETRY_INTERVAL));
        }
        // Check that Neutron answers. Octavia cannot create a load balancer without it, and the broken one may still
        // carry traffic.
        self.vip_ports().await?;
        self.clients.octavia.send(delete_request(id)).await?;
        let cache = &mut self.state.cache;
        cache.repairs = cache.repairs.saturating_add(1);
        cache.next_rebuild = Some(Instant::now() + cache.repair_backoff());
        Ok(cache.record_call())
    }

    /// Takes the observed state out of the cache, or fetches it if there is none. The caller puts it back.
    pub(super) async fn observed_state(&mut self, balancer: &LoadBalancer) -> Result<ObservedState, LoadBalancerError> {
        let cache = &mut self.state.cache;
        let began = Instant::now();
        let needs_barbican = self.status.uses_barbican;
        if let Some(observed) = cache.observed.take() {
            return Ok(observed);
        }
        let version = balancer.version();
        let interval = self.settings.drift_interval;
        let is_first = cache.rules_read.is_none();
        let (version_read, resync) = cache
            .rules_read
            .get_or_insert((self.kuryr_ingress.status.settled.clone().unwrap_or_default(), Resync::every(interval)));
        let rereads_rules = *version_read != version && (is_first || resync.is_due());
        let tree = self.clients.octavia.fetch_tree(balancer.clone(), None).await?;
        let description = self.mark.to_string();
        // A disabled policy may still lack some of its rules.
        let needs_rules = |it: &L7Policy| it.description == description && (rereads_rules || !it.state.admin_state_up);
        let policies = self.clients.octavia.l7_policies(&tree, needs_rules).await?;
        if rereads_rules {
            cache.rules_read = Some((version, Resync::every(interval)));
        }
        let stored = if needs_barbican { self.clients.barbican.certificates(&self.mark).await } else { Ok(Vec::new()) };
        cache.barbican_error = stored.clone().err().map(Into::into);
        let observed = ObservedState::new(tree, policies, stored.ok(), &self.mark);
        cache.repairs = if observed.needs_repair() { cache.repairs.saturating_add(1) } else { 0 };
        cache.fetch_duration = began.elapsed();
        cache.next_fetch = None;
        cache.schedule_fetch(if observed.stored.is_none() { interval.min(RETRY_INTERVAL) } else { interval });
        Ok(observed)
    }
}
