//! The reconciler that gives each Service a load balancer in Octavia.
//!
//! This file queues Services when something changes, and starts each pass. A pass goes to `reconcile`, which uses
//! `inputs`, `fetch` and `floating_ip`, or to `release` if the load balancer is no longer needed. The loops in
//! `capabilities`, `drift` and `nodes` run in the background and queue Services too. [`admission`] is independent of
//! the reconciler.

pub mod admission;
mod capabilities;
mod drift;
mod fetch;
mod floating_ip;
mod inputs;
mod nodes;
mod reconcile;
mod release;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use kube::Resource;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use self::capabilities::Survey;
use super::plan::repairs::Repairs;
use crate::api::hosts::Hosts;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_network::KuryrNetwork;
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::{Mark, Owner};
use crate::api::membership::Shard;
use crate::api::octavia::{EarlierTree, Tree};
use crate::api::service::{EndpointSlice, INHERITED_FINALIZER, Service};
use crate::api::{Id, ObjectKey};
use crate::clients::kubernetes::Cache;
use crate::config::ControllerSettings;
use crate::features::policy::controller::PolicyReconciler;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::queue::{Outcome, Queue};
use crate::framework::shards::Shards;
use crate::framework::wakeups::Wakeups;
use crate::runtime::lock;
use crate::shared::context::Context;
use crate::shared::load_balancer::controller::Wait;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::topology::controller::Topology;

pub struct ServiceReconciler<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    wakeups: &'a Wakeups,
    shards: &'a Shards,
    topology: &'a Topology,
    policies: &'a PolicyReconciler<'a>,
    services: &'a Cache<Service>,
    slices: &'a Cache<EndpointSlice>,
    /// The Service of each EndpointSlice. When a slice is relabelled, its previous Service must be reconciled too, and
    /// the cache no longer knows which one that was.
    owners: Mutex<HashMap<ObjectKey, Option<ObjectKey>>>,
    queue: &'a Queue<ObjectKey>,
    survey: Mutex<Survey>,
    /// Makes the controller discover Octavia's capabilities again without waiting for the next refresh.
    resurvey: Notify,
    hosts: Mutex<Arc<Hosts>>,
    memory: Mutex<HashMap<ObjectKey, Memory>>,
}

/// What we know about a Service's load balancer beyond its KuryrLoadBalancer. It is safe to lose in a restart.
#[derive(Default)]
struct Memory {
    /// Octavia may differ from the KuryrLoadBalancer, so the next pass must fetch the load balancer even if it is
    /// settled.
    is_invalidated: bool,
    last_look: Option<LastLook>,
    /// Times the wait for the first EndpointSlice, or for Octavia.
    wait: Wait,
    /// The inputs with which the floating IP was last reconciled successfully. While they are the same, Neutron is not
    /// asked again.
    floated: Option<String>,
    /// How many parts of the load balancer were pending at the last fetch.
    pending_parts: usize,
    repairs: Repairs,
    /// The id of a missing load balancer whose VIP port holds the cluster IP, and when we first saw that port.
    suspect_port: Option<(Id, Instant)>,
}

enum LastLook {
    /// We have made no call since this was fetched.
    Whole(Tree),
    /// We have made one call since this was fetched.
    BeforeCall(EarlierTree),
}

impl<'a> ServiceReconciler<'a> {
    pub fn new(context: &'a Context, policies: &'a PolicyReconciler<'a>) -> Self {
        Self {
            settings: &context.settings,
            clients: &context.clients,
            caches: &context.caches,
            wakeups: &context.wakeups,
            shards: &context.shards,
            topology: &context.topology,
            policies,
            services: &context.caches.services,
            slices: &context.caches.endpoint_slices,
            owners: Mutex::default(),
            queue: &context.wakeups.services,
            survey: Mutex::default(),
            resurvey: Notify::new(),
            hosts: Mutex::default(),
            memory: Mutex::default(),
        }
    }

    /// While the handler is disabled, existing load balancers stay as they are until their KuryrLoadBalancers are
    /// deleted.
    fn is_enabled(&self) -> bool {
        self.settings.services.enabled
    }

    pub fn record_changed(&self, kuryr_lb: &KuryrLoadBalancer) {
        // Other changes are our own writes, and reconciling after each would cut the pause between two polls short.
        let is_external_change =
            !lock(&self.memory).contains_key(&kuryr_lb.key()) || self.record(&kuryr_lb.key()).is_none();
        if kuryr_lb.is_terminating() || ((is_external_change || kuryr_lb.is_mislabelled()) && self.is_enabled()) {
            self.queue.push(kuryr_lb.key());
        }
        kuryr_lb.status.public_ip.iter().for_each(|ip| self.floating_ip_changed(ip.ip_addr, &kuryr_lb.key()));
    }

    /// A Service of another namespace may name the address in its `externalIPs`.
    fn floating_ip_changed(&self, address: IpAddr, owner: &ObjectKey) {
        if self.is_enabled() {
            self.review(|service| {
                service.spec.external_ips.contains(&address) && service.namespace() != owner.namespace
            });
        }
    }

    pub fn service_changed(&self, service: &Service) {
        if self.is_enabled() {
            self.queue.push(service.key());
        }
    }

    pub fn slice_changed(&self, slice: &EndpointSlice) {
        if self.is_enabled() {
            let key = ObjectKey::of(&slice.metadata);
            let mut owners = lock(&self.owners);
            let exists = self.slices.get(&key).is_some();
            let former = if exists { owners.insert(key, slice.service_key()) } else { owners.remove(&key) };
            former.flatten().into_iter().chain(slice.service_key()).for_each(|service| self.queue.push(service));
        }
    }

    pub fn namespace_changed(&self, namespace: &str) {
        if self.is_enabled() && self.settings.projects.of_services {
            self.review(|service| service.namespace() == namespace);
        }
    }

    /// The pod may have chosen a subnet that has since been attached to the router or detached from it.
    pub fn port_changed(&self, port: &KuryrPort) {
        if self.is_enabled() && port.choices().class.subnets {
            self.review(|service| Some(service.namespace()) == port.metadata.namespace.as_deref());
        }
        port.choices().floating_ip.iter().for_each(|ip| self.floating_ip_changed(ip.address, &port.key()));
    }

    /// The subnet of a member may have been created or deleted.
    pub fn network_changed(&self, network: &KuryrNetwork) {
        if self.is_enabled() && self.settings.services.balancers.members_on_own_subnet {
            self.review(|service| service.namespace() == network.namespace() || service.spec.selector.is_empty());
        }
    }

    /// Queues the Services of the shards that this controller has gained or lost.
    pub fn shards_moved(&self, moved: &BTreeSet<Shard>) {
        let services = self.services.all();
        let kuryr_lbs = self.caches.kuryr_load_balancers.all();
        let keys = services.iter().map(|it| it.key()).chain(kuryr_lbs.iter().map(|it| it.key()));
        let mut keys = Vec::from_iter(keys.filter(|key| moved.contains(&self.shard_of(key))));
        // Services that have not settled go first, because someone is waiting for them.
        keys.sort_by_cached_key(|key| self.record(key).is_some_and(|kuryr_lb| kuryr_lb.status.settled.is_some()));
        keys.into_iter().for_each(|key| self.queue.defer(key));
    }

    /// If a Service is recreated with another cluster IP, its old KuryrLoadBalancer stays in the old address's shard.
    fn shard_of(&self, key: &ObjectKey) -> Shard {
        let of_service = || self.services.get(key).and_then(|service| service.spec.cluster_ips.first().copied());
        self.record(key).map_or_else(|| Shard::of_cluster_ip(of_service()), |kuryr_lb| kuryr_lb.shard())
    }

    /// Reconciles Services until `stopping` is cancelled, and then lets the running passes finish.
    pub async fn work(&self, stopping: &CancellationToken) {
        if !self.is_enabled() {
            return self.queue.work("services", stopping, |key| self.reconcile_in_shard(key)).await;
        }
        let filled = async {
            tokio::join!(self.services.filled(), self.slices.filled(), self.caches.kuryr_load_balancers.filled())
        };
        if stopping.run_until_cancelled(filled).await.is_none() {
            return;
        }
        self.update_hosts();
        tokio::select! {
            () = self.queue.work("services", stopping, |key| self.reconcile_in_shard(key)) => {}
            never = self.run_resync() => match never {},
            never = self.run_drift_checks() => match never {},
            never = self.follow_hosts() => match never {},
            never = self.follow_host_network_pods() => match never {},
        }
    }

    fn review(&self, is_affected: impl Fn(&Service) -> bool) {
        self.services
            .all()
            .iter()
            .filter(|service| is_affected(service))
            .for_each(|service| self.queue.push(service.key()));
    }

    fn record(&self, key: &ObjectKey) -> Option<Arc<KuryrLoadBalancer>> {
        self.caches.kuryr_load_balancers.get(key)
    }

    /// Runs `access` on the Service's state, which is created if there is none.
    fn remember<T>(&self, key: &ObjectKey, access: impl FnOnce(&mut Memory) -> T) -> T {
        access(lock(&self.memory).entry(key.clone()).or_default())
    }

    fn invalidate(&self, key: ObjectKey) {
        self.remember(&key, |state| state.is_invalidated = true);
        self.queue.push(key);
    }

    fn mark(&self, uid: &str) -> Mark {
        self.clients.mark(Owner::Service(uid.into()))
    }

    async fn reconcile_in_shard(&self, key: ObjectKey) -> Outcome {
        let outcome = self.shards.within(self.shard_of(&key), Box::pin(self.reconcile(key.clone()))).await;
        outcome.unwrap_or_else(|| {
            lock(&self.memory).remove(&key);
            Outcome::Done
        })
    }

    async fn reconcile(&self, key: ObjectKey) -> Outcome {
        let service = self.services.get(&key).filter(|_| self.is_enabled());
        let kuryr_lb = self.record(&key);
        let served = service.as_deref().filter(|service| service.needs_balancer());
        let is_unwanted =
            |kuryr_lb: &KuryrLoadBalancer| self.is_enabled() && served.is_none_or(|it| !kuryr_lb.is_for(it));
        let pass = async {
            if let Some(service) = service.as_deref() {
                self.clients.kubernetes.remove_finalizer(service, INHERITED_FINALIZER).await?;
            }
            match (served, kuryr_lb.as_deref()) {
                (_, Some(kuryr_lb)) if kuryr_lb.is_terminating() || is_unwanted(kuryr_lb) => {
                    self.release(kuryr_lb).await
                }
                (Some(_), Some(kuryr_lb)) if kuryr_lb.is_mislabelled() => self.relabel(kuryr_lb).await,
                (Some(service), kuryr_lb) => self.converge(service, kuryr_lb).await,
                (None, _) => {
                    lock(&self.memory).remove(&key);
                    Ok(Outcome::Done)
                }
            }
        };
        let error: LoadBalancerError = match pass.await {
            Ok(outcome) => return outcome,
            Err(error) => error,
        };
        self.remember(&key, |state| {
            state.is_invalidated = true;
            state.last_look = None;
        });
        if error.is_outdated_view() {
            debug!("Service {key} will be looked at again. {error}");
        } else if let Some(about) = service.map(|it| it.object_ref(&())).or(kuryr_lb.map(|it| it.object_ref(&()))) {
            if error.is_outage() {
                self.resurvey.notify_one();
            }
            self.clients.events.warn(about, error.reason(), error.to_string(), error.request_id());
        }
        Outcome::Failed
    }
}
