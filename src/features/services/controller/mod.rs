//! Gives each Service a load balancer in Octavia.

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
    /// The Service of each slice. One that is relabelled leaves its old Service, which the cache no longer tells.
    owners: Mutex<HashMap<ObjectKey, Option<ObjectKey>>>,
    queue: &'a Queue<ObjectKey>,
    survey: Mutex<Survey>,
    resurvey: Notify,
    hosts: Mutex<Arc<Hosts>>,
    memory: Mutex<HashMap<ObjectKey, Memory>>,
}

/// What is known about a balancer beyond its record. A restart loses it and does no harm.
#[derive(Default)]
struct Memory {
    /// It may differ from what the record says.
    is_invalidated: bool,
    last_look: Option<LastLook>,
    /// The wait for the first EndpointSlice, or for Octavia.
    wait: Wait,
    /// What the floating IP was last brought in line with.
    floated: Option<String>,
    /// How many of its parts were pending at the last look.
    pending_parts: usize,
    repairs: Repairs,
    /// A port on the cluster IP whose balancer does not exist, and since when.
    suspect_port: Option<(Id, Instant)>,
}

enum LastLook {
    /// Nothing has been asked of the balancer since.
    Whole(Tree),
    /// One call has been made since.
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

    /// Otherwise balancers from before stay as they are, until their records are deleted.
    fn is_enabled(&self) -> bool {
        self.settings.services.enabled
    }

    pub fn record_changed(&self, record: &KuryrLoadBalancer) {
        // The rest are our own writes, and a pass for those would cut the pause between two polls short.
        let is_news = !lock(&self.memory).contains_key(&record.key()) || self.record(&record.key()).is_none();
        if record.is_terminating() || ((is_news || record.is_mislabelled()) && self.is_enabled()) {
            self.queue.push(record.key());
        }
        record.status.public_ip.iter().for_each(|ip| self.floating_ip_changed(ip.ip_addr, &record.key()));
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

    /// A subnet that a backend has chosen may have joined the router, or left it.
    pub fn port_changed(&self, record: &KuryrPort) {
        if self.is_enabled() && record.choices().class.subnets {
            self.review(|service| Some(service.namespace()) == record.metadata.namespace.as_deref());
        }
        record.choices().floating_ip.iter().for_each(|ip| self.floating_ip_changed(ip.address, &record.key()));
    }

    /// A member's subnet may have come or gone.
    pub fn network_changed(&self, record: &KuryrNetwork) {
        if self.is_enabled() && self.settings.services.balancers.members_on_own_subnet {
            self.review(|service| service.namespace() == record.namespace() || service.spec.selector.is_empty());
        }
    }

    /// We have gained these, or given them up.
    pub fn shards_moved(&self, moved: &BTreeSet<Shard>) {
        let services = self.services.all();
        let records = self.caches.kuryr_load_balancers.all();
        let keys = services.iter().map(|it| it.key()).chain(records.iter().map(|it| it.key()));
        let mut keys = Vec::from_iter(keys.filter(|key| moved.contains(&self.shard_of(key))));
        // Somebody waits for those that have not settled.
        keys.sort_by_cached_key(|key| self.record(key).is_some_and(|record| record.status.settled.is_some()));
        keys.into_iter().for_each(|key| self.queue.defer(key));
    }

    /// A record stays with its address when a namesake of its Service has come with another.
    fn shard_of(&self, key: &ObjectKey) -> Shard {
        let of_service = || self.services.get(key).and_then(|service| service.spec.cluster_ips.first().copied());
        self.record(key).map_or_else(|| Shard::of_cluster_ip(of_service()), |record| record.shard())
    }

    /// Runs passes until `stopping`, and then lets those in hand finish.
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

    fn review(&self, is_concerned: impl Fn(&Service) -> bool) {
        self.services
            .all()
            .iter()
            .filter(|service| is_concerned(service))
            .for_each(|service| self.queue.push(service.key()));
    }

    fn record(&self, key: &ObjectKey) -> Option<Arc<KuryrLoadBalancer>> {
        self.caches.kuryr_load_balancers.get(key)
    }

    fn remember<T>(&self, key: &ObjectKey, access: impl FnOnce(&mut Memory) -> T) -> T {
        access(lock(&self.memory).entry(key.clone()).or_default())
    }

    fn invalidate(&self, key: ObjectKey) {
        self.remember(&key, |memory| memory.is_invalidated = true);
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
        let record = self.record(&key);
        let served = service.as_deref().filter(|service| service.needs_balancer());
        let is_unwanted = |record: &KuryrLoadBalancer| self.is_enabled() && served.is_none_or(|it| !record.is_for(it));
        let pass = async {
            if let Some(service) = service.as_deref() {
                self.clients.kubernetes.remove_finalizer(service, INHERITED_FINALIZER).await?;
            }
            match (served, record.as_deref()) {
                (_, Some(record)) if record.is_terminating() || is_unwanted(record) => self.release(record).await,
                (Some(_), Some(record)) if record.is_mislabelled() => self.relabel(record).await,
                (Some(service), record) => self.converge(service, record).await,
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
        self.remember(&key, |memory| (memory.is_invalidated, memory.last_look) = (true, None));
        if error.is_outdated_view() {
            debug!("Service {key} will be looked at again. {error}");
        } else if let Some(about) = service.map(|it| it.object_ref(&())).or(record.map(|it| it.object_ref(&()))) {
            if error.is_outage() {
                self.resurvey.notify_one();
            }
            self.clients.events.warn(about, error.reason(), error.to_string(), error.request_id());
        }
        Outcome::Failed
    }
}
