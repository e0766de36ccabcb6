//! Creates a network for a namespace when its first pod needs one, and deletes it with the namespace.
//!
//! `create` builds the network. `release` waits until nothing uses it any more, and then deletes it with [`tear_down`],
//! which the collector uses too. `drift` finds networks that somebody has broken.

mod create;
mod drift;
mod error;
mod release;
pub mod tear_down;

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use crate::api::Object;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use self::error::NetworkError;
use super::plan::{belongs_to, mark};
use crate::api::kuryr_network::KuryrNetwork;
use crate::api::membership::Shard;
use crate::api::namespace::Namespace;
use crate::api::neutron::Network;
use crate::api::notices::WarningEvent;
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
use crate::shared::topology::plan::projects::ProjectResource;

/// Reconciles each namespace's KuryrNetwork, and the Neutron network, subnets and router interfaces behind it.
pub struct NetworkReconciler<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    wakeups: &'a Wakeups,
    shards: &'a Shards,
    topology: &'a Topology,
    /// The names of the namespaces to reconcile.
    queue: Queue<String>,
    /// The last error of each namespace, which its waiting pods get as an Event.
    errors: Mutex<HashMap<String, WarningEvent>>,
    /// The namespaces whose network in Neutron may differ from their KuryrNetwork.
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

    pub fn enqueue(&self, namespace: &str) {
        self.queue.push(namespace.into());
    }

    /// Only the leader creates networks, so it must also react to waiting pods that another controller owns.
    pub fn pod_changed(&self, pod: &Pod) {
        if self.settings.pods.per_namespace && self.is_waiting_in_other_shard(pod) {
            self.network_for(pod);
        }
    }

    fn is_waiting_in_other_shard(&self, pod: &Pod) -> bool {
        let shards = self.shards;
        shards.owns(Shard::Leader) && !shards.owns(Shard::of_node(&pod.spec.node_name)) && self.is_waiting(pod)
    }

    pub fn kuryr_network_changed(&self, kuryr_network: &KuryrNetwork) {
        self.enqueue(kuryr_network.namespace());
        // Kuryr clears `status.network` before it deletes a KuryrNetwork, so this one was removed by force.
        if kuryr_network.status.network.is_some() && self.kuryr_network(kuryr_network.namespace()).is_none() {
            self.wakeups.orphan_suspected.notify_one();
        }
    }

    /// Has the network compared with Neutron again, because it may have been deleted or changed. A controller that is
    /// not the leader asks the leader to do that.
    pub fn invalidate(&self, network: &Id) {
        for kuryr_network in self.caches.kuryr_networks.by_index(network.as_str()) {
            if !self.shards.owns(Shard::Leader) {
                return self.shards.request_resync();
            }
            lock(&self.invalidated).insert(kuryr_network.namespace().into());
            self.enqueue(kuryr_network.namespace());
        }
    }

    /// Returns the network of the pod's namespace. With `None` the pod has to wait, and is requeued when the network
    /// exists.
    pub fn network_for(&self, pod: &Pod) -> Option<PodNetwork> {
        let network = self.network_of(pod.namespace());
        if network.is_none() {
            // After an error the namespace is not requeued, because that would cut its back-off short.
            match lock(&self.errors).get(pod.namespace()).cloned() {
                Some(WarningEvent { reason, message }) => {
                    self.clients.events.warn(pod.reference(), reason, message, None)
                }
                None => self.enqueue(pod.namespace()),
            }
        }
        network
    }

    pub fn network_of(&self, namespace: &str) -> Option<PodNetwork> {
        self.kuryr_network(namespace)?.status.network.clone()
    }

    /// Reconciles namespaces until `stopping` is cancelled, and then lets the running passes finish.
    pub async fn work(&self, stopping: &CancellationToken) {
        self.queue
            .run("networks", stopping, |name| self.shards.reconcile_if_owned(Shard::Leader, self.reconcile(name)))
            .await;
    }

    fn kuryr_network(&self, namespace: &str) -> Option<std::sync::Arc<KuryrNetwork>> {
        self.caches.kuryr_networks.get(&KuryrNetwork::key_in(namespace))
    }

    async fn reconcile(&self, name: String) -> Outcome {
        let namespace = self.caches.namespaces.get(&ObjectKey::cluster_wide(&name));
        let outcome = match &namespace {
            Some(namespace) => self.try_reconcile(namespace).await,
            None => Ok(Outcome::Done),
        };
        match (outcome, namespace) {
            (Err(error), Some(namespace)) if !error.is_stale_read() => {
                let message = format!("The network of namespace {name} is not as it should be. {error}");
                // No Event can be created in a terminating namespace, so the Event is about the Namespace object
                // itself.
                self.clients.events.warn(namespace.reference(), error.reason(), message.clone(), error.request_id());
                lock(&self.errors).insert(name.clone(), WarningEvent { reason: error.reason(), message });
                self.wakeups.wake_pods_in(self.caches, &name);
                self.caches.pods.by_index(&name).iter().for_each(|pod| self.pod_changed(pod));
                Outcome::Failed
            }
            (Err(error), _) => {
                debug!("Namespace {name} will be reconciled again. {error}");
                Outcome::Failed
            }
            (Ok(outcome), _) => {
                lock(&self.errors).remove(&name);
                outcome
            }
        }
    }

    async fn try_reconcile(&self, namespace: &Namespace) -> Result<Outcome, NetworkError> {
        let defaults = self.topology.defaults();
        let defaults = defaults.namespaces.as_ref().filter(|_| !namespace.is_terminating());
        let is_invalidated = lock(&self.invalidated).contains(namespace.name());
        match (self.kuryr_network(namespace.name()), defaults) {
            (Some(kuryr_network), _) if kuryr_network.is_terminating() => {
                return self.release(namespace, &kuryr_network).await;
            }
            (Some(kuryr_network), Some(defaults)) if is_invalidated || kuryr_network.status.network.is_none() => {
                self.ensure_network(namespace, &kuryr_network, defaults).await?;
            }
            (None, Some(defaults)) if self.has_waiting_pod(namespace.name()) => {
                let Some(project) =
                    self.topology.project_of(self.caches, ProjectResource::Network, namespace.name())?
                else {
                    return Ok(Outcome::Done);
                };
                // Create the KuryrNetwork first, because its finalizer ensures that the network is deleted again.
                let kuryr_network =
                    self.clients.kubernetes.create(&KuryrNetwork::for_namespace(namespace, project.as_ref())).await?;
                self.caches.kuryr_networks.catch_up_with(&kuryr_network).await;
                self.ensure_network(namespace, &kuryr_network, defaults).await?;
            }
            _ => {}
        }
        lock(&self.invalidated).remove(namespace.name());
        Ok(Outcome::Done)
    }

    fn has_waiting_pod(&self, namespace: &str) -> bool {
        self.caches.pods.by_index(namespace).iter().any(|pod| self.is_waiting(pod))
    }

    fn is_waiting(&self, pod: &Pod) -> bool {
        let has_port = self.caches.kuryr_ports.get(&pod.key()).is_some_and(|it| it.has_port_for(pod));
        pod.needs_port() && !pod.is_terminating() && !has_port
    }

    /// Returns every Neutron network of the namespace. The one that the KuryrNetwork names comes first.
    async fn networks_of(
        &self,
        namespace: &Namespace,
        kuryr_network: &KuryrNetwork,
    ) -> Result<Vec<Network>, NetworkError> {
        let neutron = &self.clients.neutron;
        let cluster = &self.clients.cluster_id;
        let mut found: Vec<Network> = neutron.list(&[("description", &mark(namespace, cluster).to_string())]).await?;
        let unseen = kuryr_network.status.net_id.as_ref().filter(|id| found.iter().all(|it| it.identity.id != **id));
        found.extend(neutron.list_any("id", unseen.as_slice()).await?);
        found.retain(|network| belongs_to(network, namespace, kuryr_network, cluster));
        found.sort_by_key(|it| (kuryr_network.status.net_id.as_ref() != Some(&it.identity.id), it.identity.id.clone()));
        Ok(found)
    }
}
