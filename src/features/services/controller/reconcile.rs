//! One pass over one Service: plan, look, record, and make one call.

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

/// A Service's first slice follows it at once, and a balancer answers soonest if it is created with its members.
const SLICE_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// Between looks at something that only an operator can change.
const LATER: Duration = Duration::from_secs(30);
/// Between looks at whether the policies have closed what a new member would open.
const POLICY_PAUSE: Duration = Duration::from_millis(500);

impl ServiceReconciler<'_> {
    pub(super) async fn converge(
        &self,
        service: &Service,
        record: Option<&KuryrLoadBalancer>,
    ) -> Result<Outcome, LoadBalancerError> {
        let key = service.key();
        let Some(guards) = self.policies.guards_of(&key) else { return Ok(Outcome::Done) };
        let Some(mut wanted) = self.plan(service, record, &guards)? else { return Ok(Outcome::Done) };
        let adopted_for = takeover::keep_floating_ip(&mut wanted, service, record);
        let plan = wanted.digest(service);
        let is_settled = record.and_then(|it| it.status.settled.as_ref()).is_some_and(|settled| settled.plan == plan);
        if is_settled && lock(&self.memory).get(&key).is_none_or(|memory| !memory.is_invalidated) {
            return Ok(Outcome::Done);
        }
        self.tell(service, record, &wanted);
        let Some(vip) = wanted.vips.first().cloned() else { return Ok(Outcome::Done) };
        if record.is_none()
            && !service.spec.selector.is_empty()
            && self.slices.in_group(&key.to_string()).is_empty()
            && let Some(rest) = SLICE_GRACE_PERIOD.checked_sub(self.waited(&key))
        {
            return Ok(Outcome::AgainIn(rest));
        }

        let clue = Clue { uid: service.uid(), record, address: Some(vip.ip_address), subnet: vip.subnet_id.as_str() };
        let tree = match self.recall_or_look(&key, &wanted, &clue).await? {
            Sight::Absent => None,
            Sight::Taken(other) => return self.stand_back(service, &other).await,
            Sight::Locked(balancer) => {
                self.close_floating_ip(service, &wanted, &balancer, record).await?;
                return Ok(self.await_unlocking(&key, service.object_ref(&()), &balancer));
            }
            Sight::Open(tree) if self.is_worth_waiting_for(&key, &tree) => {
                self.close_floating_ip(service, &wanted, &tree.balancer, record).await?;
                return Ok(self.poll(&key));
            }
            Sight::Open(tree) => Some(*tree),
        };
        if let Some(tree) = tree.as_ref().filter(|tree| tree.balancer.mark().is_none()) {
            takeover::spare_rebuild(&mut wanted, &tree.balancer);
            self.tell(service, record, &wanted);
        }
        let step = match &tree {
            Some(tree) if tree.is_pending() => Some(Step::Rebuild(&tree.balancer.id, Cause::Stuck)),
            _ => next_step(&wanted, tree.as_ref()),
        };

        let spec = record::spec(service, &wanted, &self.topology.site().security_groups);
        let mut status = BalancerStatus { adopted_for, ..record::status(&wanted, tree.as_ref(), record) };
        let mut record = record.cloned();
        // The record comes before the call: it has the finalizer, and it keeps the members' addresses from other pods.
        let mut outcome = Outcome::Done;
        if step.is_some() || record.is_none() {
            record = Some(self.store(service, record, &spec, &status).await?);
        }
        // The record has the first address that is served, which need not be the Service's first.
        if record.as_ref().is_some_and(|record| !self.shards.has(record.shard())) {
            return Ok(Outcome::Done);
        }
        if let Some(step) = &step {
            if let Some(tree) = &tree
                && self.close_floating_ip(service, &wanted, &tree.balancer, record.as_ref()).await?
            {
                return Ok(Outcome::AgainIn(Duration::ZERO));
            }
            // A record that did not name the balancer could not tell the plan which provider to stay on.
            if matches!(step, Step::Rebuild(_, Cause::Provider)) && !self.names_a_provider() {
                return Ok(Outcome::AgainIn(SOONEST_POLL));
            }
            if step.adds_members() && !self.policies.are_ready_for(&key, &guards, &spec.cluster_ips).await {
                return Ok(Outcome::AgainIn(POLICY_PAUSE));
            }
            outcome = match tree.as_ref().filter(|_| step.is_repair()) {
                Some(tree) => self.repair(service, &wanted, step, tree, &spec).await?,
                None => self.take(service, &wanted, step, &spec).await?,
            };
        }
        let is_staying = !matches!(step, Some(Step::Rebuild(..)));
        let Some(tree) = tree.as_ref().filter(|_| is_staying) else { return Ok(outcome) };
        let is_floating =
            is_guarded(&wanted, tree) && self.float(service, &wanted, &tree.balancer, &mut status).await?;
        if step.is_none() && is_floating {
            status.settled = Some(Settled { plan, octavia: tree.balancer.version() });
        }
        self.publish(service, &wanted, status.public_ip.as_ref().filter(|_| is_floating)).await?;
        self.store(service, record, &spec, &status).await?;
        self.remember(&key, |memory| match &step {
            None => {
                (memory.repairs, memory.wait, memory.is_invalidated) = Default::default();
                memory.last_look = Some(LastLook::Whole(tree.clone()));
            }
            Some(step) if step.is_repair() => memory.last_look = None,
            Some(step) => {
                let earlier = EarlierTree { tree: tree.clone(), changed_pool: step.pool_of_members().cloned() };
                memory.last_look = Some(LastLook::BeforeCall(earlier));
            }
        });
        Ok(if step.is_none() && !is_floating { Outcome::AgainIn(LATER) } else { outcome })
    }

    fn tell(&self, service: &Service, record: Option<&KuryrLoadBalancer>, wanted: &Wanted) {
        let told = record.map_or(&[][..], |record| &record.status.notices);
        for (reason, message) in wanted.notices.iter().filter(|(_, message)| !told.contains(message)) {
            self.clients.events.warn(service.object_ref(&()), reason, message, None);
        }
    }

    fn names_a_provider(&self) -> bool {
        self.settings.services.balancers.provider.value.is_some()
    }

    /// Takes the floating IP off a Service that asks for that, however long Octavia takes over the rest. Returns whether
    /// the record has changed.
    async fn close_floating_ip(
        &self,
        service: &Service,
        wanted: &Wanted,
        balancer: &LoadBalancer,
        record: Option<&KuryrLoadBalancer>,
    ) -> Result<bool, LoadBalancerError> {
        let is_open = |record: &&KuryrLoadBalancer| record.status.public_ip.is_some() && !record.status.is_detached;
        let Some(record) = record.filter(is_open).filter(|_| wanted.floating_ip.closes()) else { return Ok(false) };
        let mut status = BalancerStatus { settled: None, ..record.status.clone() };
        self.float(service, wanted, balancer, &mut status).await?;
        self.store(service, Some(record.clone()), &record.spec, &status).await?;
        Ok(status != record.status)
    }

    /// A member can come or go on what we saw last, with no look first. If that was wrong, the next look tells.
    async fn recall_or_look(
        &self,
        key: &ObjectKey,
        wanted: &Wanted,
        clue: &Clue<'_>,
    ) -> Result<Sight, LoadBalancerError> {
        let last_look = self.remember(key, |memory| {
            if std::mem::take(&mut memory.is_invalidated) {
                (memory.last_look, memory.floated) = (None, None);
            }
            memory.last_look.take()
        });
        let frame = match last_look {
            Some(LastLook::Whole(tree))
                if next_step(wanted, Some(&tree)).is_some_and(|it| it.pool_of_members().is_some()) =>
            {
                return Ok(Sight::Open(tree.into()));
            }
            Some(LastLook::BeforeCall(earlier)) => Some(earlier),
            _ => None,
        };
        let sight = self.look(clue, frame.as_ref()).await?;
        let is_busy = matches!(&sight, Sight::Locked(_)) || matches!(&sight, Sight::Open(tree) if tree.is_pending());
        self.remember(key, |memory| {
            // A record that is settled must not end the wait for a balancer that somebody else keeps busy.
            memory.is_invalidated |= is_busy && frame.is_none();
            memory.last_look = frame.map(LastLook::BeforeCall);
        });
        Ok(sight)
    }

    async fn stand_back(&self, service: &Service, other: &LoadBalancer) -> Result<Outcome, LoadBalancerError> {
        let key = service.key();
        let id = &other.id;
        if service_of(other.mark(), &self.clients.cluster_id).is_some() {
            // An earlier Service had the address.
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
        self.remember(&key, |memory| memory.is_invalidated = true);
        Ok(Outcome::AgainIn(LATER.min(self.settings.drift_interval)))
    }

    async fn take(
        &self,
        service: &Service,
        wanted: &Wanted,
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
        let sent = self.clients.octavia.send(request(step, wanted, &self.mark(service.uid()))).await;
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
        self.remember(&object, |memory| {
            memory.wait.restart();
            memory.last_look = None;
        });
        Ok(Outcome::AgainIn(SOONEST_POLL))
    }

    /// What is in ERROR may well carry traffic still, and Octavia can make nothing anew while Neutron is down.
    async fn repair(
        &self,
        service: &Service,
        wanted: &Wanted,
        step: &Step<'_>,
        Tree { balancer, .. }: &Tree,
        spec: &BalancerSpec,
    ) -> Result<Outcome, LoadBalancerError> {
        let key = service.key();
        let now = || Instant::now();
        if let Some(rest) = self.remember(&key, |memory| memory.repairs.pause_before(step, now())) {
            return Ok(Outcome::AgainIn(rest));
        }
        let subnets = Vec::from_iter(wanted.vips.iter().map(|vip| &vip.subnet_id));
        self.clients.neutron.list_any::<Subnet>("id", &subnets).await?;
        let step = self.remember(&key, |memory| memory.repairs.attempt(step.clone(), &balancer.id, now()));
        self.take(service, wanted, &step, spec).await
    }

    /// It needs no plan, so the nodes get their NodePorts and relays back also while Octavia is down.
    pub(super) async fn relabel(&self, record: &KuryrLoadBalancer) -> Result<Outcome, LoadBalancerError> {
        let changes = json!({"metadata": {"labels": record::labels(&record.spec)}});
        let written = self.clients.kubernetes.update(record, changes).await?;
        self.caches.kuryr_load_balancers.catch_up_with(&written).await;
        Ok(Outcome::AgainIn(Duration::ZERO))
    }

    /// Writes only if it must.
    async fn store(
        &self,
        service: &Service,
        record: Option<KuryrLoadBalancer>,
        spec: &BalancerSpec,
        status: &BalancerStatus,
    ) -> Result<KuryrLoadBalancer, LoadBalancerError> {
        let cluster = &self.clients.kubernetes;
        let metadata = record::metadata(service, spec);
        let written = match record {
            Some(record) if (&record.spec, &record.status) == (spec, status) => return Ok(record),
            Some(record) => cluster.update(&record, record::patch(spec, status)).await?,
            None => cluster.create(&KuryrLoadBalancer::new(metadata, spec.clone(), status.clone())).await?,
        };
        self.caches.kuryr_load_balancers.catch_up_with(&written).await;
        Ok(written)
    }
}
