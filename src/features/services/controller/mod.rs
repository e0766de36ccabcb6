//! The reconciler that gives each Service a load balancer in Octavia.
//!
//! This file queues Services when something changes, and starts each pass. A pass goes to `reconcile`, which uses
//! `inputs`, `sharing`, `fetch`, `provider`, `policies`, `draining`, `floating_ip` and [`offers`], or to `release` if
//! the load balancer is no longer needed. The loops in `capabilities`, `drift` and `nodes` run in the background and
//! queue Services too.
//! [`admission`] and [`proxy`] are independent of the reconciler.

pub mod admission;
mod capabilities;
mod draining;
mod drift;
mod fetch;
mod floating_ip;
mod inputs;
mod nodes;
pub mod offers;
mod policies;
mod provider;
pub mod proxy;
mod reconcile;
mod release;
mod sharing;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use crate::api::Object;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use self::capabilities::Discovery;
use super::plan::batches::{Pace, Watch};
use super::plan::cloud_provider::has_needless_finalizer;
use super::plan::repairs::Repairs;
use crate::api::hosts::Hosts;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_network::KuryrNetwork;
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::{Mark, Owner};
use crate::api::membership::Shard;
use crate::api::octavia::{EarlierTree, LoadBalancerTree};
use crate::api::service::{CLOUD_PROVIDER_FINALIZER, EndpointSlice, INHERITED_FINALIZER, Service};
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
use crate::shared::load_balancer::controller::WaitTimer;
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
    queue: &'a Queue<ObjectKey>,
    discovery: Mutex<Discovery>,
    /// Makes the controller discover Octavia's capabilities again without waiting for the next refresh.
    rediscover: Notify,
    hosts: Mutex<Arc<Hosts>>,
    states: Mutex<HashMap<ObjectKey, ServiceState>>,
    /// The floating IP of each KuryrLoadBalancer at its last change.
    addresses: Mutex<HashMap<ObjectKey, IpAddr>>,
    draining: draining::Draining,
    pace: Mutex<Pace>,
}

/// What we know about a Service's load balancer beyond its KuryrLoadBalancer. It is safe to lose in a restart.
#[derive(Default)]
struct ServiceState {
    /// Octavia may differ from the KuryrLoadBalancer, so the next pass must fetch the load balancer even if it is
    /// settled.
    is_invalidated: bool,
    last_fetch: Option<LastFetch>,
    /// When a pass last found the load balancer complete.
    completed_at: Option<Instant>,
    /// While members are being added, those that the policies' plan is known to account for.
    known_to_policies: Option<policies::MemberSource>,
    /// Times the wait for the first EndpointSlice, or for Octavia.
    wait: WaitTimer,
    /// The inputs with which the floating IP was last reconciled successfully. While they are the same, Neutron is not
    /// asked again.
    floating_ip_inputs: Option<String>,
    /// Runs from when the Service first failed to get an address that another Service names too.
    sharing_wait: WaitTimer,
    /// How many parts of the load balancer were pending at the last fetch.
    pending_parts: usize,
    repairs: Repairs,
    /// The id of a missing load balancer whose VIP port holds the cluster IP, and when we first saw that port.
    suspect_port: Option<(Id, Instant)>,
    /// The load balancer that we have asked Neutron about, and the second address that it does not serve.
    unserved: Option<(Id, Option<IpAddr>)>,
    /// The last call, if it was a batch that may show the provider's pace.
    batch: Option<Watch>,
}

enum LastFetch {
    /// We have made no call since this was fetched.
    Current(LoadBalancerTree),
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
            queue: &context.wakeups.services,
            discovery: Mutex::default(),
            rediscover: Notify::new(),
            hosts: Mutex::default(),
            states: Mutex::default(),
            addresses: Mutex::default(),
            draining: Default::default(),
            pace: Mutex::default(),
        }
    }

    /// While the handler is disabled, existing load balancers stay as they are until their KuryrLoadBalancers are
    /// deleted.
    fn is_enabled(&self) -> bool {
        self.settings.services.enabled
    }

    pub fn kuryr_load_balancer_changed(&self, kuryr_lb: &KuryrLoadBalancer) {
        // Other changes are our own writes, and reconciling after each would cut the pause between two polls short.
        let is_external_change =
            !lock(&self.states).contains_key(&kuryr_lb.key()) || self.cached_kuryr_lb(&kuryr_lb.key()).is_none();
        if kuryr_lb.is_terminating() || ((is_external_change || kuryr_lb.is_mislabelled()) && self.is_enabled()) {
            self.queue.push(kuryr_lb.key());
        }
        kuryr_lb.status.public_ip.iter().for_each(|ip| self.floating_ip_changed(ip.ip_addr, &kuryr_lb.key()));
        if self.is_enabled() {
            self.wake_sharers_of(kuryr_lb);
        }
    }

    /// A Service of another namespace may name the address in its `externalIPs`.
    fn floating_ip_changed(&self, address: IpAddr, owner: &ObjectKey) {
        if self.is_enabled() {
            self.enqueue_matching(|service| {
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
            slice.service_key().into_iter().for_each(|service| self.queue.push(service));
        }
    }

    pub fn namespace_changed(&self, namespace: &str) {
        if self.is_enabled() && self.settings.projects.of_services {
            self.enqueue_matching(|service| service.namespace() == namespace);
        }
    }

    /// The pod may have chosen a subnet that has since been attached to the router or detached from it.
    pub fn port_changed(&self, port: &KuryrPort) {
        if self.is_enabled() && port.pod_options().class.subnets {
            self.enqueue_matching(|service| service.namespace() == &*port.metadata.namespace);
        }
        port.pod_options().floating_ip.iter().for_each(|ip| self.floating_ip_changed(ip.address, &port.key()));
    }

    /// The subnet of a member may have been created or deleted.
    pub fn network_changed(&self, network: &KuryrNetwork) {
        if self.is_enabled() && self.settings.services.balancers.members_on_own_subnet {
            self.enqueue_matching(|service| {
                service.namespace() == network.namespace() || service.spec.selector.is_empty()
            });
        }
    }

    /// Queues the Services of the shards that this controller has gained or lost.
    pub fn shards_moved(&self, moved: &BTreeSet<Shard>) {
        let services = self.services.all();
        let kuryr_lbs = self.caches.kuryr_load_balancers.all();
        let keys = services.iter().map(|it| it.key()).chain(kuryr_lbs.iter().map(|it| it.key()));
        let mut keys = Vec::from_iter(keys.filter(|key| moved.contains(&self.shard_of(key))));
        // Services that have not settled go first, because someone is waiting for them.
        keys.sort_by_cached_key(|key| {
            self.cached_kuryr_lb(key).is_some_and(|kuryr_lb| kuryr_lb.status.settled.is_some())
        });
        keys.into_iter().for_each(|key| self.queue.defer(key));
    }

    /// If a Service is recreated with another cluster IP, its old KuryrLoadBalancer stays in the old address's shard.
    fn shard_of(&self, key: &ObjectKey) -> Shard {
        let of_service = || self.services.get(key).and_then(|service| service.spec.cluster_ips.first().copied());
        self.cached_kuryr_lb(key).map_or_else(|| Shard::of_cluster_ip(of_service()), |kuryr_lb| kuryr_lb.shard())
    }

    /// Reconciles Services until `stopping` is cancelled, and then lets the running passes finish.
    pub async fn run(&self, stopping: &CancellationToken) {
        if !self.is_enabled() {
            return self.queue.run("services", stopping, |key| self.reconcile_in_shard(key)).await;
        }
        let filled = async {
            tokio::join!(
                self.services.wait_until_synced(),
                self.slices.wait_until_synced(),
                self.caches.kuryr_load_balancers.wait_until_synced()
            )
        };
        if stopping.run_until_cancelled(filled).await.is_none() {
            return;
        }
        self.update_hosts();
        tokio::select! {
            () = self.queue.run("services", stopping, |key| self.reconcile_in_shard(key)) => {}
            never = self.run_discovery() => match never {},
            never = self.run_drift_checks() => match never {},
            never = self.run_draining_cleanup() => match never {},
            never = self.run_node_watch() => match never {},
            never = self.run_host_network_pod_watch() => match never {},
        }
    }

    fn enqueue_matching(&self, is_affected: impl Fn(&Service) -> bool) {
        self.services
            .all()
            .iter()
            .filter(|service| is_affected(service))
            .for_each(|service| self.queue.push(service.key()));
    }

    fn cached_kuryr_lb(&self, key: &ObjectKey) -> Option<Arc<KuryrLoadBalancer>> {
        self.caches.kuryr_load_balancers.get(key)
    }

    /// Runs `access` on the Service's state, which is created if there is none.
    fn with_state<T>(&self, key: &ObjectKey, access: impl FnOnce(&mut ServiceState) -> T) -> T {
        access(lock(&self.states).entry(key.clone()).or_default())
    }

    fn invalidate(&self, key: ObjectKey) {
        self.with_state(&key, |state| state.is_invalidated = true);
        self.queue.push(key);
    }

    fn mark(&self, uid: &str) -> Mark {
        self.clients.mark(Owner::Service(uid.into()))
    }

    async fn reconcile_in_shard(&self, key: ObjectKey) -> Outcome {
        self.wake_owner_for(&key);
        let outcome = self.shards.while_owning(self.shard_of(&key), Box::pin(self.reconcile(key.clone()))).await;
        outcome.unwrap_or_else(|| {
            lock(&self.states).remove(&key);
            Outcome::Done
        })
    }

    async fn reconcile(&self, key: ObjectKey) -> Outcome {
        let service = self.services.get(&key).filter(|_| self.is_enabled());
        let kuryr_lb = self.cached_kuryr_lb(&key);
        let served = service
            .as_deref()
            .filter(|service| service.needs_load_balancer(self.settings.services.load_balancer_use()));
        let is_unwanted =
            |kuryr_lb: &KuryrLoadBalancer| self.is_enabled() && served.is_none_or(|it| !kuryr_lb.is_for(it));
        let pass = async {
            if let Some(service) = service.as_deref() {
                self.clients.kubernetes.remove_finalizer(service, INHERITED_FINALIZER).await?;
                if has_needless_finalizer(service, &self.settings.services.balancers) {
                    self.clients.kubernetes.remove_finalizer(service, CLOUD_PROVIDER_FINALIZER).await?;
                }
            }
            match (served, kuryr_lb.as_deref()) {
                (_, Some(kuryr_lb)) if kuryr_lb.is_terminating() || is_unwanted(kuryr_lb) => {
                    self.release(kuryr_lb).await
                }
                (Some(_), Some(kuryr_lb)) if kuryr_lb.is_mislabelled() => self.relabel(kuryr_lb).await,
                (Some(service), kuryr_lb) => self.reconcile_load_balancer(service, kuryr_lb).await,
                (None, _) => {
                    service.iter().filter(|it| it.is_proxied()).for_each(|it| self.warn_about_node_paths(it));
                    lock(&self.states).remove(&key);
                    Ok(Outcome::Done)
                }
            }
        };
        let error: LoadBalancerError = match pass.await {
            Ok(outcome) => return outcome,
            Err(error) => error,
        };
        self.with_state(&key, |state| {
            state.is_invalidated = true;
            state.last_fetch = None;
        });
        if error.is_stale_read() {
            debug!("Service {key} will be reconciled again. {error}");
        } else if let Some(about) = service.map(|it| it.reference()).or(kuryr_lb.map(|it| it.reference())) {
            if error.is_outage() {
                self.rediscover.notify_one();
            }
            self.clients.events.warn(about, error.reason(), error.to_string(), error.request_id());
        }
        Outcome::Failed
    }
}
