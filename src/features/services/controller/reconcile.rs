//! One pass over one Service: compute the desired state, fetch the load balancer, update the KuryrLoadBalancer, and
//! make at most one change in Octavia.

use std::time::Duration;

use kube::Resource;
use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info};

use super::fetch::{Clue, Sight};
use super::{LastLook, ServiceReconciler};
use crate::api::ObjectKey;
use crate::api::event::{ADDRESS_SKIPPED, BALANCER_REBUILT};
use crate::api::kuryr_load_balancer::{BalancerSpec, BalancerStatus, KuryrLoadBalancer, Settled};
use crate::api::neutron::Subnet;
use crate::api::octavia::{EarlierTree, LoadBalancer, Tree};
use crate::api::service::Service;
use crate::features::services::plan::ownership::service_of;
use crate::features::services::plan::requests::request;
use crate::features::services::plan::steps::{Cause, Step, is_guarded, next_step};
use crate::features::services::plan::wanted::Wanted;
use crate::features::services::plan::{record, takeover};
use crate::framework::queue::Outcome;
use crate::runtime::lock;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::load_balancer::plan::waiting::SOONEST_POLL;

/// How long a new Service waits for its first EndpointSlice, which normally follows at once. A load balancer starts
/// serving sooner if it is created together with its members.
const SLICE_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How often to recheck a problem that only an operator can fix.
const LATER: Duration = Duration::from_secs(30);
/// How often to check whether NetworkPolicies are enforced far enough for a new member to be added safely.
const POLICY_PAUSE: Duration = Duration::from_millis(500);

impl ServiceReconciler<'_> {
    pub(super) async fn converge(
        &self,
        service: &Service,
        kuryr_lb: Option<&KuryrLoadBalancer>,
    ) -> Result<Outcome, LoadBalancerError> {
        let key = service.key();
        let Some(allowed_clients) = self.policies.guards_of(&key) else { return Ok(Outcome::Done) };
        let Some(mut desired) = self.plan(service, kuryr_lb, &allowed_clients)? else { return Ok(Outcome::Done) };
        let adopted_for = takeover::keep_floating_ip(&mut desired, service, kuryr_lb);
        let plan = desired.digest(service);
        let is_settled = kuryr_lb.and_then(|it| it.status.settled.as_ref()).is_some_and(|settled| settled.plan == plan);
        if is_settled && lock(&self.memory).get(&key).is_none_or(|state| !state.is_invalidated) {
            return Ok(Outcome::Done);
        }
        self.tell(service, kuryr_lb, &desired);
        let Some(vip) = desired.vips.first().cloned() else { return Ok(Outcome::Done) };
        if kuryr_lb.is_none()
            && !service.spec.selector.is_empty()
            && self.slices.in_group(&key.to_string()).is_empty()
            && let Some(rest) = SLICE_GRACE_PERIOD.checked_sub(self.waited(&key))
        {
            return Ok(Outcome::AgainIn(rest));
        }

        let query = Clue {
            uid: service.uid(),
            record: kuryr_lb,
            address: Some(vip.ip_address),
            subnet: vip.subnet_id.as_str(),
        };
        let tree = match self.recall_or_look(&key, &desired, &query).await? {
            Sight::Absent => None,
            Sight::Taken(other) => return self.stand_back(service, &other).await,
            Sight::Locked(balancer) => {
                self.close_floating_ip(service, &desired, &balancer, kuryr_lb).await?;
                return Ok(self.await_unlocking(&key, service.object_ref(&()), &balancer));
            }
            Sight::Open(tree) if self.is_worth_waiting_for(&key, &tree) => {
                self.close_floating_ip(service, &desired, &tree.balancer, kuryr_lb).await?;
                return Ok(self.poll(&key));
            }
            Sight::Open(tree) => Some(*tree),
        };
        if let Some(tree) = tree.as_ref().filter(|tree| tree.balancer.mark().is_none()) {
            takeover::spare_rebuild(&mut desired, &tree.balancer);
            self.tell(service, kuryr_lb, &desired);
        }
        let step = match &tree {
            Some(tree) if tree.is_pending() => Some(Step::Rebuild(&tree.balancer.id, Cause::Stuck)),
            _ => next_step(&desired, tree.as_ref()),
        };

        let spec = record::spec(service, &desired, &self.topology.site().security_groups);
        let mut status = BalancerStatus { adopted_for, ..record::status(&desired, tree.as_ref(), kuryr_lb) };
        let mut kuryr_lb = kuryr_lb.cloned();
        // Write the KuryrLoadBalancer before calling Octavia. It carries the finalizer, and it keeps the members'
        // addresses from being given to other pods.
        let mut outcome = Outcome::Done;
        if step.is_some() || kuryr_lb.is_none() {
            kuryr_lb = Some(self.store(service, kuryr_lb, &spec, &status).await?);
        }
        // The KuryrLoadBalancer's shard follows the first cluster IP that is served. That need not be the Service's
        // first cluster IP, so it may be a shard of another controller.
        if kuryr_lb.as_ref().is_some_and(|kuryr_lb| !self.shards.has(kuryr_lb.shard())) {
            return Ok(Outcome::Done);
        }
        if let Some(step) = &step {
            if let Some(tree) = &tree
                && self.close_floating_ip(service, &desired, &tree.balancer, kuryr_lb.as_ref()).await?
            {
                return Ok(Outcome::AgainIn(Duration::ZERO));
            }
            // The planner did not know the existing provider, because the KuryrLoadBalancer did not name the load
            // balancer yet. It does now, so plan again instead of rebuilding.
            if matches!(step, Step::Rebuild(_, Cause::Provider)) && !self.names_a_provider() {
                return Ok(Outcome::AgainIn(SOONEST_POLL));
            }
            if step.adds_members() && !self.policies.are_ready_for(&key, &allowed_clients, &spec.cluster_ips).await {
                return Ok(Outcome::AgainIn(POLICY_PAUSE));
            }
            outcome = match tree.as_ref().filter(|_| step.is_repair()) {
                Some(tree) => self.repair(service, &desired, step, tree, &spec).await?,
                None => self.take(service, &desired, step, &spec).await?,
            };
        }
        let is_staying = !matches!(step, Some(Step::Rebuild(..)));
        let Some(tree) = tree.as_ref().filter(|_| is_staying) else { return Ok(outcome) };
        let is_floating_ip_done =
            is_guarded(&desired, tree) && self.float(service, &desired, &tree.balancer, &mut status).await?;
        if step.is_none() && is_floating_ip_done {
            status.settled = Some(Settled { plan, octavia: tree.balancer.version() });
        }
        self.publish(service, &desired, status.public_ip.as_ref().filter(|_| is_floating_ip_done)).await?;
        self.store(service, kuryr_lb, &spec, &status).await?;
        self.remember(&key, |state| match &step {
            None => {
                state.repairs = Default::default();
                state.wait = Default::default();
                state.is_invalidated = false;
                state.last_look = Some(LastLook::Whole(tree.clone()));
            }
            Some(step) if step.is_repair() => state.last_look = None,
            Some(step) => {
                let earlier = EarlierTree { tree: tree.clone(), changed_pool: step.pool_of_members().cloned() };
                state.last_look = Some(LastLook::BeforeCall(earlier));
            }
        });
        Ok(if step.is_none() && !is_floating_ip_done { Outcome::AgainIn(LATER) } else { outcome })
    }

    /// Emits an Event for each notice that is not yet in the KuryrLoadBalancer's status.
    fn tell(&self, service: &Service, kuryr_lb: Option<&KuryrLoadBalancer>, desired: &Wanted) {
        let reported = kuryr_lb.map_or(&[][..], |kuryr_lb| &kuryr_lb.status.notices);
        for (reason, message) in desired.notices.iter().filter(|(_, message)| !reported.contains(message)) {
            self.clients.events.warn(service.object_ref(&()), reason, message, None);
        }
    }

    fn names_a_provider(&self) -> bool {
        self.settings.services.balancers.provider.value.is_some()
    }

    /// Removes the floating IP from a Service that must no longer be public, without waiting for Octavia to finish
    /// other work. Returns whether the KuryrLoadBalancer has changed.
    async fn close_floating_ip(
        &self,
        service: &Service,
        desired: &Wanted,
        balancer: &LoadBalancer,
        kuryr_lb: Option<&KuryrLoadBalancer>,
    ) -> Result<bool, LoadBalancerError> {
        let is_open =
            |kuryr_lb: &&KuryrLoadBalancer| kuryr_lb.status.public_ip.is_some() && !kuryr_lb.status.is_detached;
        let Some(kuryr_lb) = kuryr_lb.filter(is_open).filter(|_| desired.floating_ip.closes()) else {
            return Ok(false);
        };
        let mut status = BalancerStatus { settled: None, ..kuryr_lb.status.clone() };
        self.float(service, desired, balancer, &mut status).await?;
        self.store(service, Some(kuryr_lb.clone()), &kuryr_lb.spec, &status).await?;
        Ok(status != kuryr_lb.status)
    }

    /// Skips the fetch if, by the cached load balancer, the next step only changes members. If the cache was out of
    /// date, the next fetch shows that.
    async fn recall_or_look(
        &self,
        key: &ObjectKey,
        desired: &Wanted,
        query: &Clue<'_>,
    ) -> Result<Sight, LoadBalancerError> {
        let last_fetch = self.remember(key, |state| {
            if std::mem::take(&mut state.is_invalidated) {
                state.last_look = None;
                state.floated = None;
            }
            state.last_look.take()
        });
        let before_call = match last_fetch {
            Some(LastLook::Whole(tree))
                if next_step(desired, Some(&tree)).is_some_and(|it| it.pool_of_members().is_some()) =>
            {
                return Ok(Sight::Open(tree.into()));
            }
            Some(LastLook::BeforeCall(tree)) => Some(tree),
            _ => None,
        };
        let fetched = self.look(query, before_call.as_ref()).await?;
        let is_busy =
            matches!(&fetched, Sight::Locked(_)) || matches!(&fetched, Sight::Open(tree) if tree.is_pending());
        self.remember(key, |state| {
            // Someone else may be changing the load balancer. Keep polling it even if the KuryrLoadBalancer is settled.
            state.is_invalidated |= is_busy && before_call.is_none();
            state.last_look = before_call.map(LastLook::BeforeCall);
        });
        Ok(fetched)
    }

    /// Handles another load balancer that holds the Service's cluster IP. It is deleted only if it is our own orphan.
    async fn stand_back(&self, service: &Service, other: &LoadBalancer) -> Result<Outcome, LoadBalancerError> {
        let key = service.key();
        let id = &other.id;
        if service_of(other.mark(), &self.clients.cluster_id).is_some() {
            // The load balancer belongs to an earlier Service that had the same cluster IP.
            self.delete_if_orphan(other).await?;
            return Ok(self.poll(&key));
        }
        if service.is_the_api() {
            debug!("Service {key} is left to load balancer {id}, which was there before us");
        } else {
            let message = format!(
                "Load balancer {id} ({:?}) has the cluster IP and is not this cluster's, so it is left alone. Delete \
                 it, or give the Service another cluster IP.",
                other.name
            );
            self.clients.events.warn(service.object_ref(&()), ADDRESS_SKIPPED, message, None);
        }
        self.remember(&key, |state| state.is_invalidated = true);
        Ok(Outcome::AgainIn(LATER.min(self.settings.drift_interval)))
    }

    async fn take(
        &self,
        service: &Service,
        desired: &Wanted,
        step: &Step<'_>,
        spec: &BalancerSpec,
    ) -> Result<Outcome, LoadBalancerError> {
        let object = service.key();
        match step {
            Step::Replace(part) => info!(%object, "Service {object}: {part} does not work, and is deleted"),
            Step::Create => info!(%object, "Service {object} gets a load balancer on {:?}", spec.cluster_ips),
            Step::Rebuild(id, cause) => {
                let message = format!("Load balancer {id} is being deleted and made again, since {cause}.");
                self.clients.events.warn(service.object_ref(&()), BALANCER_REBUILT, message, None);
            }
            _ => {}
        }
        let sent = self.clients.octavia.send(request(step, desired, &self.mark(service.uid()))).await;
        let is_refused = matches!(step, Step::Create) && sent.as_ref().is_err_and(|error| error.refusal().is_some());
        if let Some(capabilities) = self.capabilities().filter(|_| is_refused) {
            for (&address, subnet) in
                spec.cluster_ips.iter().filter_map(|it| Some((it, capabilities.subnet_holding(*it)?)))
            {
                if !self.clear_address(&object, address, subnet.as_str()).await? {
                    break;
                }
            }
        }
        sent?;
        self.remember(&object, |state| {
            state.wait.restart();
            state.last_look = None;
        });
        Ok(Outcome::AgainIn(SOONEST_POLL))
    }

    /// Takes a repair step once its backoff has passed. It first checks that Neutron answers: a part in ERROR may still
    /// carry traffic, and Octavia could not recreate it while Neutron is down.
    async fn repair(
        &self,
        service: &Service,
        desired: &Wanted,
        step: &Step<'_>,
        Tree { balancer, .. }: &Tree,
        spec: &BalancerSpec,
    ) -> Result<Outcome, LoadBalancerError> {
        let key = service.key();
        let now = || Instant::now();
        if let Some(rest) = self.remember(&key, |state| state.repairs.pause_before(step, now())) {
            return Ok(Outcome::AgainIn(rest));
        }
        let subnets = Vec::from_iter(desired.vips.iter().map(|vip| &vip.subnet_id));
        self.clients.neutron.list_any::<Subnet>("id", &subnets).await?;
        let step = self.remember(&key, |state| state.repairs.attempt(step.clone(), &balancer.id, now()));
        self.take(service, desired, &step, spec).await
    }

    /// Restores the label by which daemons select the KuryrLoadBalancers to watch. This needs no desired state, so the
    /// nodes get their NodePorts and relays back even while Octavia is down.
    pub(super) async fn relabel(&self, kuryr_lb: &KuryrLoadBalancer) -> Result<Outcome, LoadBalancerError> {
        let changes = json!({"metadata": {"labels": record::labels(&kuryr_lb.spec)}});
        let written = self.clients.kubernetes.update(kuryr_lb, changes).await?;
        self.caches.kuryr_load_balancers.catch_up_with(&written).await;
        Ok(Outcome::AgainIn(Duration::ZERO))
    }

    /// Creates or updates the KuryrLoadBalancer, unless it already has this spec and status.
    async fn store(
        &self,
        service: &Service,
        kuryr_lb: Option<KuryrLoadBalancer>,
        spec: &BalancerSpec,
        status: &BalancerStatus,
    ) -> Result<KuryrLoadBalancer, LoadBalancerError> {
        let cluster = &self.clients.kubernetes;
        let metadata = record::metadata(service, spec);
        let written = match kuryr_lb {
            Some(kuryr_lb) if (&kuryr_lb.spec, &kuryr_lb.status) == (spec, status) => return Ok(kuryr_lb),
            Some(kuryr_lb) => cluster.update(&kuryr_lb, record::patch(spec, status)).await?,
            None => cluster.create(&KuryrLoadBalancer::new(metadata, spec.clone(), status.clone())).await?,
        };
        self.caches.kuryr_load_balancers.catch_up_with(&written).await;
        Ok(written)
    }
}
