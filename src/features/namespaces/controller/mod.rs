//! Gives a namespace a network of its own when its first pod needs one, and takes it back with the namespace.

mod drift;
mod error;
mod provide;
mod release;
pub mod tear_down;

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use kube::Resource;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use self::error::NetworkError;
use super::plan::{goes_with, mark};
use crate::api::kuryr_network::KuryrNetwork;
use crate::api::membership::Shard;
use crate::api::namespace::Namespace;
use crate::api::neutron::Network;
use crate::api::notices::Complaint;
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::api::{Id, ObjectKey};
use crate::config::ControllerSettings;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::queue::{Outcome, Queue};
use crate::framework::shards::Shards;
use crate::framework::wakeups::Wakeups;
use crate::runtime::lock;
use crate::shared::context::Context;
use crate::shared::topology::controller::Topology;
use crate::shared::topology::plan::projects::Asset;

pub struct NetworkReconciler<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    wakeups: &'a Wakeups,
    shards: &'a Shards,
    topology: &'a Topology,
    /// Of namespaces' names, as are the next two.
    queue: Queue<String>,
    errors: Mutex<HashMap<String, Complaint>>,
    /// Their networks may not be as their records say.
    invalidated: Mutex<HashSet<String>>,
}

impl<'a> NetworkReconciler<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self {
            settings: &context.settings,
            clients: &context.clients,
            caches: &context.caches,
            wakeups: &context.wakeups,
            shards: &context.shards,
            topology: &context.topology,
            queue: Queue::default(),
            errors: Mutex::default(),
            invalidated: Mutex::default(),
        }
    }

    pub fn review(&self, namespace: &str) {
        self.queue.push(namespace.into());
    }

    /// The pod may be another controller's, which only waits for the network to come.
    pub fn pod_changed(&self, pod: &Pod) {
        if self.settings.pods.per_namespace && self.is_waited_for_elsewhere(pod) {
            self.network_for(pod);
        }
    }

    fn is_waited_for_elsewhere(&self, pod: &Pod) -> bool {
        let shards = self.shards;
        shards.has(Shard::Lead) && !shards.has(Shard::of_node(&pod.spec.node_name)) && self.is_waiting(pod)
    }

    pub fn record_changed(&self, record: &KuryrNetwork) {
        self.review(record.namespace());
        // We forget the network before we let its record go, so this one was removed by force.
        if record.status.network.is_some() && self.record(record.namespace()).is_none() {
            self.wakeups.orphan_suspected.notify_one();
        }
    }

    /// Neutron has refused a port on it.
    pub fn invalidate(&self, network: &Id) {
        for record in self.caches.kuryr_networks.in_group(network.as_str()) {
            if !self.shards.has(Shard::Lead) {
                return self.shards.request_resync();
            }
            lock(&self.invalidated).insert(record.namespace().into());
            self.review(record.namespace());
        }
    }

    /// With `None` the pod waits, and is woken.
    pub fn network_for(&self, pod: &Pod) -> Option<PodNetwork> {
        let network = self.record(pod.namespace()).and_then(|record| record.status.network.clone());
        if network.is_none() {
            // A push would cut a back-off short.
            match lock(&self.errors).get(pod.namespace()).cloned() {
                Some(Complaint { reason, message }) => {
                    self.clients.events.warn(pod.object_ref(&()), reason, message, None)
                }
                None => self.review(pod.namespace()),
            }
        }
        network
    }

    /// Runs passes until `stopping`, and then lets those in hand finish.
    pub async fn work(&self, stopping: &CancellationToken) {
        self.queue.work("networks", stopping, |name| self.shards.pass(Shard::Lead, self.reconcile(name))).await;
    }

    fn record(&self, namespace: &str) -> Option<std::sync::Arc<KuryrNetwork>> {
        self.caches.kuryr_networks.get(&KuryrNetwork::key_in(namespace))
    }

    async fn reconcile(&self, name: String) -> Outcome {
        let namespace = self.caches.namespaces.get(&ObjectKey::cluster_wide(&name));
        let outcome = match &namespace {
            Some(namespace) => self.pass(namespace).await,
            None => Ok(Outcome::Done),
        };
        match (outcome, namespace) {
            (Err(error), Some(namespace)) if !error.is_outdated_view() => {
                let message = format!("The network of namespace {name} is not as it should be. {error}");
                // A namespace that is being deleted takes no Events, so they are about the namespace itself.
                self.clients.events.warn(
                    namespace.object_ref(&()),
                    error.reason(),
                    message.clone(),
                    error.request_id(),
                );
                lock(&self.errors).insert(name.clone(), Complaint { reason: error.reason(), message });
                self.wakeups.wake_pods_in(self.caches, &name);
                self.caches.pods.in_group(&name).iter().for_each(|pod| self.pod_changed(pod));
                Outcome::Failed
            }
            (Err(error), _) => {
                debug!("Namespace {name} will be looked at again. {error}");
                Outcome::Failed
            }
            (Ok(outcome), _) => {
                lock(&self.errors).remove(&name);
                outcome
            }
        }
    }

    async fn pass(&self, namespace: &Namespace) -> Result<Outcome, NetworkError> {
        let site = self.topology.site();
        let site = site.namespaces.as_ref().filter(|_| !namespace.is_terminating());
        let is_invalidated = lock(&self.invalidated).contains(namespace.name());
        match (self.record(namespace.name()), site) {
            (Some(record), _) if record.is_terminating() => return self.release(namespace, &record).await,
            (Some(record), Some(site)) if is_invalidated || record.status.network.is_none() => {
                self.provide(namespace, &record, site).await?;
            }
            (None, Some(site)) if self.has_waiting_pod(namespace.name()) => {
                let Some(project) = self.topology.project_of(self.caches, Asset::Network, namespace.name())? else {
                    return Ok(Outcome::Done);
                };
                // The record comes first: it has the finalizer.
                let record =
                    self.clients.kubernetes.create(&KuryrNetwork::for_namespace(namespace, project.as_ref())).await?;
                self.caches.kuryr_networks.catch_up_with(&record).await;
                self.provide(namespace, &record, site).await?;
            }
            _ => {}
        }
        lock(&self.invalidated).remove(namespace.name());
        Ok(Outcome::Done)
    }

    fn has_waiting_pod(&self, namespace: &str) -> bool {
        self.caches.pods.in_group(namespace).iter().any(|pod| self.is_waiting(pod))
    }

    fn is_waiting(&self, pod: &Pod) -> bool {
        let has_port =
            self.caches.kuryr_ports.get(&pod.key()).is_some_and(|it| it.is_for(pod) && it.ports().count() > 0);
        pod.needs_port() && !pod.is_terminating() && !has_port
    }

    /// Every network that exists for the namespace, that of the record first.
    async fn networks_of(&self, namespace: &Namespace, record: &KuryrNetwork) -> Result<Vec<Network>, NetworkError> {
        let neutron = &self.clients.neutron;
        let cluster = &self.clients.cluster_id;
        let mut found: Vec<Network> = neutron.list(&[("description", &mark(namespace, cluster).to_string())]).await?;
        let unseen = record.status.net_id.as_ref().filter(|id| found.iter().all(|it| it.identity.id != **id));
        found.extend(neutron.list_any("id", unseen.as_slice()).await?);
        found.retain(|network| goes_with(network, namespace, record, cluster));
        found.sort_by_key(|it| (record.status.net_id.as_ref() != Some(&it.identity.id), it.identity.id.clone()));
        Ok(found)
    }
}
