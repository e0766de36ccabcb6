//! One pass over one Service: compute the desired state, fetch the load balancer, update the KuryrLoadBalancer, and
//! make at most one change in Octavia.

use std::time::Duration;

use crate::api::Object;
use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info};

use super::fetch::{Fetched, LoadBalancerQuery};
use super::{LastFetch, ServiceReconciler};
use crate::api::ObjectKey;
use crate::api::event::{ADDRESS_SKIPPED, LOAD_BALANCER_REBUILT};
use crate::api::findings::listed;
use crate::api::kuryr_load_balancer::{KuryrLoadBalancer, KuryrLoadBalancerSpec, KuryrLoadBalancerStatus, Settled};
use crate::api::neutron::Subnet;
use crate::api::notices::WarningEvent;
use crate::api::octavia::{EarlierTree, LoadBalancer, LoadBalancerTree};
use crate::api::service::Service;
use crate::features::services::plan::batches::{Watch, widen};
use crate::features::services::plan::desired::DesiredLoadBalancer;
use crate::features::services::plan::draining::leaving;
use crate::features::services::plan::ownership::service_of;
use crate::features::services::plan::requests::{annotations_in, request};
use crate::features::services::plan::steps::{RebuildCause, Step, is_safe_to_publish, may_publish_during, next_step};
use crate::features::services::plan::{kuryr_load_balancer, takeover};
use crate::framework::queue::Outcome;
use crate::runtime::lock;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::load_balancer::plan::waiting::MIN_POLL_INTERVAL;

/// How long a new Service waits for its first EndpointSlice, which normally follows at once. A load balancer starts
/// serving sooner if it is created together with its members.
const SLICE_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How often to recheck a problem that only an operator can fix.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);
/// How often to check whether NetworkPolicies are enforced far enough for a new member to be added safely.
const POLICY_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How often to check whether it is a member's turn to be added to the load balancer for draining.
const DRAINING_POLL_INTERVAL: Duration = Duration::from_secs(1);

impl ServiceReconciler<'_> {
    pub(super) async fn reconcile_load_balancer(
        &self,
        service: &Service,
        kuryr_lb: Option<&KuryrLoadBalancer>,
    ) -> Result<Outcome, LoadBalancerError> {
        let key = service.key();
        let Some(restrictions) = self.policies.restrictions_of(&key) else { return Ok(Outcome::Done) };
        let Some(mut desired) = self.plan_with_others(service, kuryr_lb, &restrictions)? else {
            if kuryr_lb.is_none() && self.lacks_octavia() {
                self.warn_about_node_paths(service);
            }
            return Ok(Outcome::Done);
        };
        let adopted_for = takeover::keep_floating_ip(&mut desired, service, kuryr_lb);
        let plan = desired.digest(service);
        let is_settled = kuryr_lb.and_then(|it| it.status.settled.as_ref()).is_some_and(|settled| settled.plan == plan);
        if is_settled && lock(&self.states).get(&key).is_none_or(|state| !state.is_invalidated) {
            return Ok(Outcome::Done);
        }
        let source = self.member_source(service, &plan);
        self.emit_notices(service, kuryr_lb, &desired);
        let vips = desired.vips.clone();
        if vips.is_empty() {
            return Ok(Outcome::Done);
        }
        if kuryr_lb.is_none()
            && !service.spec.selector.is_empty()
            && self.slices.by_index(&key.to_string()).is_empty()
            && let Some(rest) = SLICE_GRACE_PERIOD.checked_sub(self.waited(&key))
        {
            return Ok(Outcome::RequeueAfter(rest));
        }

        let query = LoadBalancerQuery {
            uid: service.uid(),
            kuryr_lb,
            addresses: vips.iter().map(|vip| (vip.ip_address, vip.subnet_id.as_str())).collect(),
        };
        let tree = match self.cached_or_fetch(&key, &desired, &query).await? {
            Fetched::Absent => None,
            Fetched::Foreign(other) => return self.handle_address_conflict(service, &other).await,
            Fetched::Pending(balancer) => {
                self.revoke_public_access(service, &desired, &balancer, kuryr_lb).await?;
                return Ok(self.poll_while_pending(&key, service.reference(), &balancer));
            }
            Fetched::Unlocked(tree) if self.should_wait_for(&key, &tree) => {
                self.revoke_public_access(service, &desired, &tree.load_balancer, kuryr_lb).await?;
                return Ok(self.poll_later(&key));
            }
            Fetched::Unlocked(tree) => Some(*tree),
        };
        if let Some(tree) = &tree {
            let planned = desired.notices.clone();
            takeover::avoid_affinity_rebuild(&mut desired, &tree.load_balancer);
            desired.report_fixed_settings(&tree.load_balancer);
            self.drop_unserved_family(&key, &mut desired, &tree.load_balancer).await?;
            if desired.notices != planned {
                self.emit_notices(service, kuryr_lb, &desired);
            }
        }
        let is_public = kuryr_lb.is_some_and(|it| it.public_address().is_some());
        let step = match &tree {
            Some(tree) if tree.is_pending() => Some(Step::Rebuild(&tree.load_balancer.id, RebuildCause::Stuck)),
            Some(tree) if !is_public => {
                next_step(&desired, Some(tree)).map(|step| widen(step, &desired, tree, self.pace()))
            }
            _ => next_step(&desired, tree.as_ref()),
        };

        let spec = kuryr_load_balancer::spec(service, &desired, &self.topology.defaults().security_groups);
        let mut status =
            KuryrLoadBalancerStatus { adopted_for, ..kuryr_load_balancer::status(&desired, tree.as_ref(), kuryr_lb) };
        let mut kuryr_lb = kuryr_lb.cloned();
        // Write the KuryrLoadBalancer before calling Octavia. It carries the finalizer, and it keeps the members'
        // addresses from being given to other pods.
        let mut outcome = Outcome::Done;
        if step.is_some() || kuryr_lb.is_none() {
            kuryr_lb = Some(self.write_kuryr_lb(service, kuryr_lb, &spec, &status).await?);
        }
        // The KuryrLoadBalancer's shard follows the first cluster IP that is served. That need not be the Service's
        // first cluster IP, so it may be a shard of another controller.
        if kuryr_lb.as_ref().is_some_and(|kuryr_lb| !self.shards.owns(kuryr_lb.shard())) {
            return Ok(Outcome::Done);
        }
        if let Some(step) = &step {
            if let Some(tree) = &tree
                && self.revoke_public_access(service, &desired, &tree.load_balancer, kuryr_lb.as_ref()).await?
            {
                return Ok(Outcome::RequeueAfter(Duration::ZERO));
            }
            // The planner did not know the existing provider, because the KuryrLoadBalancer did not name the load
            // balancer yet. It does now, so plan again instead of rebuilding.
            if matches!(step, Step::Rebuild(_, RebuildCause::Provider)) && !self.is_provider_configured() {
                return Ok(Outcome::RequeueAfter(MIN_POLL_INTERVAL));
            }
            if step.adds_members() && !self.await_policies(&key, &source).await {
                return Ok(Outcome::RequeueAfter(Duration::ZERO));
            }
            if step.adds_members() && !self.policies.are_ready_for(&key, &restrictions, &spec.cluster_ips) {
                return Ok(Outcome::RequeueAfter(POLICY_POLL_INTERVAL));
            }
            if let Some(tree) = tree.as_ref().filter(|_| is_public)
                && let Some(leaving) = leaving(step, &desired, tree)
                && !self.keep_connections(&leaving).await
            {
                self.with_state(&key, |state| state.last_fetch = Some(LastFetch::Current(tree.clone())));
                return Ok(Outcome::RequeueAfter(DRAINING_POLL_INTERVAL));
            }
            outcome = match tree.as_ref().filter(|_| step.is_repair()) {
                Some(tree) => self.repair(service, &desired, step, tree, &spec).await?,
                None => self.execute_step(service, &desired, step, &spec).await?,
            };
        }
        if let Some(kuryr_lb) = kuryr_lb.as_ref().filter(|_| matches!(step, Some(Step::Create))) {
            self.publish_early(service, &desired, &query, kuryr_lb).await?;
        }
        let is_staying = !matches!(step, Some(Step::Rebuild(..)));
        let Some(tree) = tree.as_ref().filter(|_| is_staying) else { return Ok(outcome) };
        // A floating IP that has clients elsewhere is moved only to a complete load balancer.
        let is_in_use = desired.is_moving_over || status.is_shared;
        let is_too_early = step.as_ref().is_some_and(|step| is_in_use || !may_publish_during(step, &desired, tree));
        let earlier = status.clone();
        let is_floating_ip_done = is_safe_to_publish(&desired, tree)
            && (!is_too_early || desired.floating_ip.forbids_public_access())
            && self.reconcile_floating_ip(service, &desired, &tree.load_balancer, &mut status).await?;
        if step.is_none() && is_floating_ip_done {
            status.settled = Some(Settled { plan, octavia: tree.load_balancer.version() });
        }
        // The KuryrLoadBalancer is written even if the Service has changed meanwhile, so that it names the floating IP.
        let published = match is_floating_ip_done || status.is_detached {
            true => self.publish(service, &desired, &earlier, &mut status).await,
            false => Ok(()),
        };
        status.settled.take_if(|_| published.is_err());
        let is_changed = kuryr_lb.as_ref().is_none_or(|it| it.status != status);
        self.write_kuryr_lb(service, kuryr_lb, &spec, &status).await?;
        published?;
        self.with_state(&key, |state| match &step {
            None => {
                state.repairs = Default::default();
                state.wait = Default::default();
                state.is_invalidated = false;
                state.known_to_policies = None;
                state.completed_at = Some(Instant::now());
                state.last_fetch = Some(LastFetch::Current(tree.clone()));
            }
            Some(step) if step.is_repair() => state.last_fetch = None,
            Some(step) => {
                let earlier = EarlierTree { tree: tree.clone(), changed_pool: step.pool_of_members().cloned() };
                state.last_fetch = Some(LastFetch::BeforeCall(earlier));
            }
        });
        Ok(match step {
            None if !is_floating_ip_done => Outcome::RequeueAfter(RECHECK_INTERVAL),
            // The plan depends on the KuryrLoadBalancer, and our own writes do not queue the Service.
            None if is_changed => Outcome::RequeueAfter(Duration::ZERO),
            _ => outcome,
        })
    }

    /// Emits an Event for each notice that is not yet in the KuryrLoadBalancer's status.
    fn emit_notices(&self, service: &Service, kuryr_lb: Option<&KuryrLoadBalancer>, desired: &DesiredLoadBalancer) {
        let reported = kuryr_lb.map_or(&[][..], |kuryr_lb| &kuryr_lb.status.notices);
        for (reason, message) in desired.notices.iter().filter(|(_, message)| !reported.contains(message)) {
            self.clients.events.warn_once(service.reference(), reason, message);
        }
    }

    fn is_provider_configured(&self) -> bool {
        self.settings.services.balancers.provider.value.is_some()
    }

    /// Attaches the floating IP as soon as a new load balancer is active. The OVN provider would miss it any earlier.
    async fn publish_early(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        query: &LoadBalancerQuery<'_>,
        kuryr_lb: &KuryrLoadBalancer,
    ) -> Result<(), LoadBalancerError> {
        // An address that the Service shares so far has clients, so it moves only to a complete load balancer.
        if !desired.is_published_early() || kuryr_lb.status.is_shared {
            return Ok(());
        }
        let Some(balancer) = self.await_active(query).await? else { return Ok(()) };
        let mut status = kuryr_lb.status.clone();
        let published = match self.reconcile_floating_ip(service, desired, &balancer, &mut status).await? {
            true => self.publish(service, desired, &kuryr_lb.status, &mut status).await,
            false => Ok(()),
        };
        self.write_kuryr_lb(service, Some(kuryr_lb.clone()), &kuryr_lb.spec, &status).await?;
        published
    }

    /// Removes the floating IP from a Service that must no longer be public, without waiting for Octavia to finish
    /// other work. Returns whether the KuryrLoadBalancer has changed.
    async fn revoke_public_access(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        balancer: &LoadBalancer,
        kuryr_lb: Option<&KuryrLoadBalancer>,
    ) -> Result<bool, LoadBalancerError> {
        let is_open = |kuryr_lb: &&KuryrLoadBalancer| kuryr_lb.public_address().is_some();
        let Some(kuryr_lb) = kuryr_lb.filter(is_open).filter(|_| desired.floating_ip.forbids_public_access()) else {
            return Ok(false);
        };
        let mut status = KuryrLoadBalancerStatus { settled: None, ..kuryr_lb.status.clone() };
        self.reconcile_floating_ip(service, desired, balancer, &mut status).await?;
        self.write_kuryr_lb(service, Some(kuryr_lb.clone()), &kuryr_lb.spec, &status).await?;
        Ok(status != kuryr_lb.status)
    }

    /// Skips the fetch if, by the cached load balancer, the next step only changes members. If the cache was out of
    /// date, the next fetch shows that.
    async fn cached_or_fetch(
        &self,
        key: &ObjectKey,
        desired: &DesiredLoadBalancer,
        query: &LoadBalancerQuery<'_>,
    ) -> Result<Fetched, LoadBalancerError> {
        let last_fetch = self.with_state(key, |state| {
            if std::mem::take(&mut state.is_invalidated) {
                state.last_fetch = None;
                state.floating_ip_inputs = None;
            }
            state.last_fetch.take()
        });
        let before_call = match last_fetch {
            Some(LastFetch::Current(tree))
                if next_step(desired, Some(&tree)).is_some_and(|it| it.pool_of_members().is_some()) =>
            {
                return Ok(Fetched::Unlocked(tree.into()));
            }
            Some(LastFetch::BeforeCall(tree)) => Some(tree),
            _ => None,
        };
        let fetched = self.fetch(query, before_call.as_ref()).await?;
        self.watch_batch(key, &fetched);
        let is_busy =
            matches!(&fetched, Fetched::Pending(_)) || matches!(&fetched, Fetched::Unlocked(tree) if tree.is_pending());
        self.with_state(key, |state| {
            // Someone else may be changing the load balancer. Keep polling it even if the KuryrLoadBalancer is settled.
            state.is_invalidated |= is_busy && before_call.is_none();
            state.last_fetch = before_call.map(LastFetch::BeforeCall);
        });
        Ok(fetched)
    }

    /// Handles another load balancer that holds the Service's cluster IP. It is deleted only if it is our own orphan.
    async fn handle_address_conflict(
        &self,
        service: &Service,
        other: &LoadBalancer,
    ) -> Result<Outcome, LoadBalancerError> {
        let key = service.key();
        let id = &other.id;
        if service_of(other.mark(), &self.clients.cluster_id).is_some() {
            // The load balancer belongs to an earlier Service that had the same cluster IP.
            self.delete_if_orphan(other).await?;
            return Ok(self.poll_later(&key));
        }
        if service.is_kubernetes_api() {
            debug!("Service {key} is left to load balancer {id}, which was there before us");
        } else {
            let message = format!(
                "Load balancer {id} ({:?}) has the cluster IP and is not this cluster's, so it is left alone. Delete \
                 it, or give the Service another cluster IP.",
                other.name
            );
            self.clients.events.warn(service.reference(), ADDRESS_SKIPPED, message, None);
        }
        self.with_state(&key, |state| state.is_invalidated = true);
        Ok(Outcome::RequeueAfter(RECHECK_INTERVAL.min(self.settings.drift_interval)))
    }

    async fn execute_step(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        step: &Step<'_>,
        spec: &KuryrLoadBalancerSpec,
    ) -> Result<Outcome, LoadBalancerError> {
        let object = service.key();
        match step {
            Step::Replace(part) => info!(%object, "Service {object}: {part} does not work, and is deleted"),
            Step::Create => info!(%object, "Service {object} gets a load balancer on {:?}", spec.cluster_ips),
            Step::Rebuild(id, cause) => {
                let message = format!("Load balancer {id} is being deleted and made again, since {cause}.");
                self.clients.events.warn(service.reference(), LOAD_BALANCER_REBUILT, message, None);
            }
            _ => {}
        }
        let sent = self.clients.octavia.send(request(step, desired, &self.mark(service.uid()))).await;
        let is_refused = matches!(step, Step::Create) && sent.as_ref().is_err_and(|error| error.refusal().is_some());
        if let Some(capabilities) = self.capabilities().filter(|_| is_refused) {
            for (&address, subnet) in
                spec.cluster_ips.iter().filter_map(|it| Some((it, capabilities.subnet_containing(*it)?)))
            {
                if !self.delete_leftover_vip_port(&object, address, subnet.as_str()).await? {
                    break;
                }
            }
        }
        let annotations = annotations_in(step, desired);
        match sent.map_err(LoadBalancerError::from) {
            Err(error) if !annotations.is_empty() && !error.is_outage() && !error.is_stale_read() => {
                let message = format!("{error} Check the Service's {}.", listed(annotations));
                return Err(LoadBalancerError::refused(WarningEvent { reason: error.reason(), message }));
            }
            sent => sent?,
        };
        self.with_state(&object, |state| {
            state.wait.restart();
            state.last_fetch = None;
            state.batch = Watch::of(step, Instant::now());
        });
        Ok(Outcome::RequeueAfter(MIN_POLL_INTERVAL))
    }

    /// Takes a repair step once its backoff has passed. It first checks that Neutron answers: a part in ERROR may still
    /// carry traffic, and Octavia could not recreate it while Neutron is down.
    async fn repair(
        &self,
        service: &Service,
        desired: &DesiredLoadBalancer,
        step: &Step<'_>,
        LoadBalancerTree { load_balancer: balancer, .. }: &LoadBalancerTree,
        spec: &KuryrLoadBalancerSpec,
    ) -> Result<Outcome, LoadBalancerError> {
        let key = service.key();
        let now = || Instant::now();
        if let Some(rest) = self.with_state(&key, |state| state.repairs.remaining_backoff(step, now())) {
            return Ok(Outcome::RequeueAfter(rest));
        }
        let subnets = Vec::from_iter(desired.vips.iter().map(|vip| &vip.subnet_id));
        self.clients.neutron.list_any::<Subnet>("id", &subnets).await?;
        let step = self.with_state(&key, |state| state.repairs.attempt(step.clone(), &balancer.id, now()));
        self.execute_step(service, desired, &step, spec).await
    }

    /// Restores the label by which daemons select the KuryrLoadBalancers to watch. This needs no desired state, so the
    /// nodes get their NodePorts and relays back even while Octavia is down.
    pub(super) async fn relabel(&self, kuryr_lb: &KuryrLoadBalancer) -> Result<Outcome, LoadBalancerError> {
        let changes = json!({"metadata": {"labels": kuryr_load_balancer::labels(&kuryr_lb.spec)}});
        let written = self.clients.kubernetes.update(kuryr_lb, changes).await?;
        self.caches.kuryr_load_balancers.catch_up_with(&written).await;
        Ok(Outcome::RequeueAfter(Duration::ZERO))
    }

    /// Creates or updates the KuryrLoadBalancer, unless it already has this spec and status.
    async fn write_kuryr_lb(
        &self,
        service: &Service,
        kuryr_lb: Option<KuryrLoadBalancer>,
        spec: &KuryrLoadBalancerSpec,
        status: &KuryrLoadBalancerStatus,
    ) -> Result<KuryrLoadBalancer, LoadBalancerError> {
        let cluster = &self.clients.kubernetes;
        let metadata = kuryr_load_balancer::metadata(service, spec);
        let written = match kuryr_lb {
            Some(kuryr_lb) if (&kuryr_lb.spec, &kuryr_lb.status) == (spec, status) => return Ok(kuryr_lb),
            Some(kuryr_lb) => cluster.update(&kuryr_lb, kuryr_load_balancer::patch(spec, status)).await?,
            None => cluster.create(&KuryrLoadBalancer::new(metadata, spec.clone(), status.clone())).await?,
        };
        self.caches.kuryr_load_balancers.catch_up_with(&written).await;
        Ok(written)
    }
}
