//! Finds or makes a class's balancer, waits while Octavia is busy with it, and keeps a picture of its parts.

use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

use super::address::Floated;
use super::{Pass, Trouble, unusable};
use crate::model::event::BALANCER_REBUILT;
use crate::model::neutron::{Port, Subnet};
use crate::model::octavia::{L7Policy, LoadBalancer};
use crate::plan::balancers::ground::choose_proxy;
use crate::plan::balancers::requests::{deletion, enabling};
use crate::plan::balancers::waiting::{poll_after, stuck};
use crate::plan::ingress::NO_LAYER_7;
use crate::plan::ingress::existing::objection;
use crate::plan::ingress::present::Present;
use crate::plan::ingress::requests::Style;
use crate::plan::ingress::turns::{RETRY, Turns};
use crate::plan::notices::Complaint;

/// From our last call to the look that tells whether Octavia has carried all out. It doubles while parts keep failing.
const SOONEST_CHECK: Duration = Duration::from_secs(2);
const LATEST_CHECK: Duration = Duration::from_secs(300);
/// Looks get no more than a tenth of the time of a class whose members keep changing.
const LOOK_FACTOR: u32 = 10;

#[derive(Default)]
pub struct View {
    /// `None` from each call until Octavia has been seen to be done with it.
    balancer: Option<LoadBalancer>,
    pub present: Option<Present>,
    look_due: Option<Instant>,
    look_took: Duration,
    /// The balancer's version when its rules were last read, and when that was.
    audited: Option<(String, Instant)>,
    waiting_since: Option<Instant>,
    /// In a row.
    repairs: u32,
    next_rebuild: Option<Instant>,
    /// Why Barbican could not be asked.
    pub barbican_trouble: Option<Trouble>,
    pub turns: Turns,
    pub floated: Option<Floated>,
}

impl View {
    pub fn doubt(&mut self) {
        (self.balancer, self.present, self.floated) = (None, None, None);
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

    /// Octavia has taken a call. Returns the time until the first poll.
    pub fn note_call(&mut self) -> Duration {
        (self.balancer, self.waiting_since) = (None, Some(Instant::now()));
        self.look_within(self.pause_after_repairs().max(self.look_took * LOOK_FACTOR));
        poll_after(Duration::ZERO)
    }
}

pub enum Found {
    Absent,
    /// For at least so long.
    Locked(Duration),
    Open(Box<LoadBalancer>),
}

impl Pass<'_> {
    pub(super) fn style(&self) -> Style<'_> {
        let settings = &self.context.settings;
        Style { mark: &self.mark, settings: &settings.services.balancers, tags: &settings.pods.resource_tags }
    }

    pub(super) async fn find_balancer(&mut self) -> Result<Found, Trouble> {
        if self.memory.view.until_look().is_zero() {
            (self.memory.view.balancer, self.memory.view.present) = (None, None);
        }
        if let Some(balancer) = &self.memory.view.balancer {
            return Ok(Found::Open(balancer.clone().into()));
        }
        let (octavia, existing) = (&self.context.octavia, self.record.spec.existing_balancer.as_ref());
        let is_ours = |it: &LoadBalancer| existing.is_some() || it.mark().as_ref() == Some(&self.mark);
        let mut found = match existing.or(self.status.balancer.as_ref()) {
            Some(id) => octavia.balancer(id).await?.filter(is_ours),
            None => None,
        };
        if found.is_none() && existing.is_none() {
            // Twins, from a create call that was answered too late, are left to the collector.
            found = octavia.list(&[("description", &self.mark.to_string())]).await?.into_iter().find(is_ours);
        }
        self.status.balancer = found.as_ref().map(|balancer| balancer.id.clone());
        let Some(balancer) = found else {
            self.memory.view.doubt();
            return Ok(Found::Absent);
        };
        if balancer.state.is_pending() {
            let waited = self.memory.view.waiting_since.get_or_insert_with(Instant::now).elapsed();
            if let Some(Complaint { reason, message }) =
                stuck(&balancer, waited, &self.context.settings.services.balancers)
            {
                self.warn(&[], reason, &message, None);
                self.status.trouble = Some(message);
            }
            return Ok(Found::Locked(poll_after(waited)));
        }
        (self.memory.view.waiting_since, self.memory.view.balancer) = (None, Some(balancer.clone()));
        Ok(Found::Open(balancer.into()))
    }

    /// One that takes calls, and its address. `Err` is the time to wait for that.
    pub(super) async fn provide_balancer(&mut self) -> Result<Result<(LoadBalancer, IpAddr), Duration>, Trouble> {
        let found = match self.find_balancer().await? {
            Found::Locked(pause) => return Ok(Err(pause)),
            Found::Absent => None,
            Found::Open(it) => Some(*it),
        };
        let existing = self.record.spec.existing_balancer.as_ref();
        if let Some(complaint) = existing.and_then(|id| objection(id, found.as_ref())) {
            return Err(Trouble::Refused(complaint));
        }
        let balancer = match found {
            None => return self.create_balancer().await.map(Err),
            Some(it) if it.state.has_failed() => return self.rebuild(&it).await.map(Err),
            Some(it) if existing.is_none() && !it.state.admin_state_up => {
                self.context.octavia.send(enabling(&it.id)).await?;
                return Ok(Err(self.memory.view.note_call()));
            }
            Some(it) => it,
        };
        let address =
            balancer.vip_address.ok_or_else(|| unusable(format!("Load balancer {} has no address.", balancer.id)))?;
        Ok(Ok((balancer, address)))
    }

    async fn create_balancer(&mut self) -> Result<Duration, Trouble> {
        let (context, offered) = (self.context, self.context.octavia.providers().await?);
        let provider = choose_proxy(context.settings.ingress.provider.as_deref(), &offered)
            .map_err(|message| Trouble::Refused(Complaint { reason: NO_LAYER_7, message }))?;
        let port = match self.vip_ports().await?.into_iter().next() {
            Some(port) => port,
            None => self.create_vip_port().await?,
        };
        context.neutron.tag::<Port>(&port.id, &port.tags, &context.settings.pods.resource_tags).await?;
        self.status.balancer = context.octavia.send(self.style().balancer(self.name, provider, &port)).await?;
        info!(object = self.name, "IngressClass {} gets a load balancer on port {}", self.name, port.id);
        Ok(self.memory.view.note_call())
    }

    pub(super) async fn vip_ports(&self) -> Result<Vec<Port>, Trouble> {
        let mut ports: Vec<Port> = self.context.neutron.list(&[("description", &self.mark.to_string())]).await?;
        ports.retain(|port| port.mark().as_ref() == Some(&self.mark));
        ports.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(ports)
    }

    /// A port of our own keeps its address and its floating IP while the balancer is made again.
    async fn create_vip_port(&self) -> Result<Port, Trouble> {
        let (context, option) = (self.context, &self.context.settings.ingress.subnet);
        let subnet = match &option.value {
            Some(reference) => Some(context.find::<Subnet>(reference, &option.place).await?),
            None => context.service_subnets().await?.into_iter().min_by_key(|subnet| subnet.cidr.addr().is_ipv6()),
        };
        let unset =
            || option.place.problem("neither it nor service_subnet is set", "Name a subnet on the pods' router");
        let subnet = subnet.ok_or_else(|| Trouble::OpenStack(unset().into()))?;
        Ok(context.neutron.create(self.style().vip_port(&subnet, context.topology.site().project.as_ref())).await?)
    }

    /// One that fails whenever it is made must not be made every few seconds.
    async fn rebuild(&mut self, balancer: &LoadBalancer) -> Result<Duration, Trouble> {
        let id = &balancer.id;
        let message =
            format!("Load balancer {id} is in ERROR, and is deleted and made again. Octavia's log has the reason.");
        self.warn(&[], BALANCER_REBUILT, &message, None);
        self.status.trouble = Some(message);
        let view = &mut self.memory.view;
        view.doubt();
        if let Some(rest) = view.next_rebuild.and_then(|due| due.checked_duration_since(Instant::now())) {
            return Ok(rest.min(RETRY));
        }
        // Octavia can make no balancer while Neutron is down, and this one may still carry traffic.
        self.vip_ports().await?;
        self.context.octavia.send(deletion(id)).await?;
        let view = &mut self.memory.view;
        view.repairs = view.repairs.saturating_add(1);
        view.next_rebuild = Some(Instant::now() + view.pause_after_repairs());
        Ok(view.note_call())
    }

    /// What we know of the balancer's parts, from a look unless there has been one.
    pub(super) async fn picture(&mut self, balancer: &LoadBalancer) -> Result<Present, Trouble> {
        let (context, view, began) = (self.context, &mut self.memory.view, Instant::now());
        let needs_barbican = self.status.uses_barbican;
        if let Some(present) = view.present.take() {
            return Ok(present);
        }
        let (version, interval) = (balancer.version(), context.settings.drift_interval);
        let (audited, since) =
            view.audited.get_or_insert((self.record.status.settled.clone().unwrap_or_default(), began));
        let is_audit = *audited != version && (*since == began || since.elapsed() >= interval);
        let (tree, description) = (context.octavia.tree(balancer.clone(), None).await?, self.mark.to_string());
        // One that is disabled may be half made.
        let needs_rules = |it: &L7Policy| it.description == description && (is_audit || !it.state.admin_state_up);
        let policies = context.octavia.policies(&tree, needs_rules).await?;
        if is_audit {
            view.audited = Some((version, Instant::now()));
        }
        let stored = if needs_barbican { context.barbican.certificates(&self.mark).await } else { Ok(Vec::new()) };
        view.barbican_trouble = stored.clone().err().map(Into::into);
        let present = Present::new(tree, policies, stored.ok(), &self.mark);
        view.repairs = if present.needs_repair() { view.repairs.saturating_add(1) } else { 0 };
        (view.look_took, view.look_due) = (began.elapsed(), None);
        view.look_within(if present.stored.is_none() { interval.min(RETRY) } else { interval });
        Ok(present)
    }
}
