//! `kuryr-controller`: makes Neutron and Octavia match Kubernetes. The only holder of OpenStack credentials.

mod balancers;
mod networks;
mod policies;
mod ports;
mod queue;
mod setback;
mod topology;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use kube::runtime::watcher;
use tokio::sync::Notify;
use tracing::{info, warn};

use self::balancers::Balancers;
use self::networks::Networks;
use self::policies::Policies;
use self::ports::Ports;
use self::queue::Queue;
use self::topology::Topology;
use crate::config::{ControllerSettings, Located, Logging, Problem};
use crate::kubernetes::{self, Cache, Cluster, Events, manifests};
use crate::model::kuryr_balancer::KuryrLoadBalancer;
use crate::model::kuryr_network::KuryrNetwork;
use crate::model::kuryr_node::KuryrNode;
use crate::model::kuryr_port::KuryrPort;
use crate::model::namespace::Namespace;
use crate::model::pod::Pod;
use crate::model::pool::KuryrPortPool;
use crate::model::service::{EndpointSlice, Service as KubeService};
use crate::model::{Id, ObjectKey};
use crate::openstack::{Neutron, Octavia, Session};
use crate::plan::projects::{self, Asset, project_of};
use crate::runtime::{Backoff, Failure, Health, Process, Service};

/// Pods go on without the KuryrLoadBalancers if those cannot be listed, as before new RBAC has been applied.
const BALANCERS_PATIENCE: Duration = Duration::from_secs(5);

/// What every reconciler shares.
struct Context {
    settings: ControllerSettings,
    /// In the mark of everything that we create.
    cluster_id: String,
    cluster: Cluster,
    neutron: Neutron,
    octavia: Octavia,
    events: Events,
    topology: Topology,
    namespaces: Cache<Namespace>,
    /// By namespace.
    pods: Cache<Pod>,
    records: Cache<KuryrPort>,
    nodes: Cache<KuryrNode>,
    /// By node, as the records are.
    pools: Cache<KuryrPortPool>,
    balancers: Cache<KuryrLoadBalancer>,
    /// By the id of their network.
    networks: Cache<KuryrNetwork>,
    /// Watched only if balancers or policies need them, as are the slices.
    services: Cache<KubeService>,
    /// By Service.
    slices: Cache<EndpointSlice>,
    /// Here, since networks and policies hold pods and Services up, and wake them.
    pod_queue: Queue<ObjectKey>,
    service_queue: Queue<ObjectKey>,
    /// A network or a group has changed or is going, and with it which pools are of use.
    classes_changed: Notify,
}

impl Service for ControllerSettings {
    const NAME: &str = "kuryr-controller";

    fn logging(&self) -> &Logging {
        &self.logging
    }

    fn health_port(&self) -> &Located<u16> {
        &self.health_port
    }

    async fn run(self, Process { health, stopping }: Process) -> Result<(), Failure> {
        let Some(context) = stopping.run_until_cancelled(Context::gather(self, &health)).await else { return Ok(()) };
        let context = &context?;
        let (networks, policies) = (&Networks::new(context), &Policies::new(context));
        let (ports, balancers) = (&Ports::new(context, networks, policies), &Balancers::new(context, policies));
        let filled = || async {
            tokio::join!(
                context.namespaces.filled(),
                context.pods.filled(),
                context.records.filled(),
                context.nodes.filled(),
                context.pools.filled(),
                context.networks.filled(),
                policies.filled(),
            );
            let _ = tokio::time::timeout(BALANCERS_PATIENCE, context.balancers.filled()).await;
        };
        // Nothing is decided on half a view: a record whose pod is not listed yet would look abandoned.
        let reconcile = async {
            if stopping.run_until_cancelled(filled()).await.is_some() {
                let stopping = &stopping;
                tokio::join!(
                    ports.work(stopping),
                    balancers.work(stopping),
                    networks.work(stopping),
                    policies.work(stopping)
                );
            }
        };
        let background = async {
            filled().await;
            info!("Serving cluster {}", context.cluster_id);
            let (summary, advice) = (context.summarize(&health, balancers), context.topology.advise(context));
            tokio::join!(summary, ports.tend(), networks.tend(), policies.tend(), advice).0
        };
        tokio::select! {
            () = reconcile => Ok(()),
            never = background => match never {},
            never = context.watch(&health, ports) => match never {},
            never = context.watch_namespaces(&health, networks, policies, balancers) => match never {},
            never = context.watch_services(&health, ports, balancers) => match never {},
            never = policies.watch(&health) => match never {},
            never = context.topology.follow(context, &health) => match never {},
        }
    }
}

impl Context {
    /// Waits for peers that are down. Fails on what the configuration has wrong.
    async fn gather(settings: ControllerSettings, health: &Health) -> Result<Self, Problem> {
        let session = Arc::new(Session::new(settings.cloud.clone())?);
        let neutron = Neutron::new(session.clone());
        let cluster = Cluster::new(&settings.kubernetes).await?;
        let (topology, cluster_id) = tokio::try_join!(
            Topology::discover(&session, &neutron, &cluster, &settings, health),
            prepare_cluster(&cluster, &settings, health),
        )?;
        Ok(Self {
            events: Events::start(&cluster, settings.kubernetes.use_events, ControllerSettings::NAME, None),
            namespaces: Cache::new("The watch of namespaces"),
            pods: Cache::new("The watch of pods").grouped_by(Pod::namespace),
            networks: Cache::<KuryrNetwork>::new("The watch of KuryrNetworks")
                .grouped_by(|record| record.status.net_id.as_ref().map_or("", Id::as_str)),
            services: Cache::new("The watch of Services"),
            slices: Cache::<EndpointSlice>::new("The watch of EndpointSlices").grouped_by(|slice| &slice.service),
            pod_queue: Queue::default(),
            service_queue: Queue::default(),
            classes_changed: Notify::new(),
            records: Cache::<KuryrPort>::new("The watch of KuryrPorts").grouped_by(|record| &record.spec.pod_node_name),
            pools: Cache::<KuryrPortPool>::new("The watch of KuryrPortPools").grouped_by(|pool| &pool.spec.node_name),
            nodes: Cache::new("The watch of KuryrNodes"),
            balancers: Cache::new("The watch of KuryrLoadBalancers"),
            octavia: Octavia::new(session),
            settings,
            cluster_id,
            cluster,
            neutron,
            topology,
        })
    }

    async fn watch(&self, health: &Health, ports: &Ports<'_>) -> Infallible {
        let (cluster, all) = (&self.cluster, watcher::Config::default);
        tokio::select! {
            never = self.pods.follow(cluster, all().fields("spec.nodeName!="), health, |it| ports.pod_changed(it)) => never,
            never = self.records.follow(cluster, all(), health, |it| ports.record_changed(it)) => never,
            never = self.nodes.follow(cluster, all(), health, |it| ports.node_changed(it)) => never,
            never = self.pools.follow(cluster, all(), health, |it| ports.pool_changed(it)) => never,
        }
    }

    async fn watch_namespaces(
        &self,
        health: &Health,
        networks: &Networks<'_>,
        policies: &Policies<'_>,
        balancers: &Balancers<'_>,
    ) -> Infallible {
        let namespace_changed = |namespace: &Namespace| {
            self.wake_pods_in(namespace.name());
            networks.review(namespace.name());
            policies.namespace_changed();
            balancers.namespace_changed(namespace.name());
        };
        let network_changed = |record: &KuryrNetwork| {
            self.wake_pods_in(record.namespace());
            self.classes_changed.notify_one();
            networks.record_changed(record);
            balancers.network_changed(record);
        };
        let (cluster, all) = (&self.cluster, watcher::Config::default);
        tokio::select! {
            never = self.namespaces.follow(cluster, all(), health, namespace_changed) => never,
            never = self.networks.follow(cluster, all(), health, network_changed) => never,
        }
    }

    async fn watch_services(&self, health: &Health, ports: &Ports<'_>, balancers: &Balancers<'_>) -> Infallible {
        let (cluster, all) = (&self.cluster, watcher::Config::default);
        let record_changed = |record: &KuryrLoadBalancer| {
            ports.balancer_changed(record);
            balancers.record_changed(record);
        };
        let are_needed = self.settings.services.enabled || self.settings.enforce_policies;
        tokio::select! {
            never = self.balancers.follow(cluster, all(), health, record_changed) => never,
            never = self.services.follow(cluster, all(), health, |it| balancers.service_changed(it)), if are_needed => never,
            never = self.slices.follow(cluster, all(), health, |it| balancers.slice_changed(it)), if are_needed => never,
            never = balancers.watch(health) => never,
        }
    }

    fn wake_pods_in(&self, namespace: &str) {
        self.pods.in_group(namespace).iter().for_each(|pod| self.pod_queue.push(pod.key()));
    }

    /// `Ok(None)` while the watch has not shown the namespace, whose arrival wakes all that is in it.
    fn project_of(&self, asset: Asset, namespace: &str) -> Result<Option<Option<Id>>, projects::Refused> {
        let (settings, site) = (&self.settings.projects, self.topology.site());
        if !asset.follows_annotation(settings) {
            return Ok(Some(site.project.clone()));
        }
        let namespace = self.namespaces.get(&ObjectKey::cluster_wide(namespace));
        namespace.map(|namespace| project_of(asset, &namespace, settings, site.project.as_ref())).transpose()
    }

    /// For a list of all that we may have made of this kind. An admin's list would hold the whole cloud's.
    fn project_filter(&self, asset: Asset) -> Option<String> {
        let project = self.topology.site().project.as_ref().map(Id::to_string);
        project.filter(|_| !asset.follows_annotation(&self.settings.projects))
    }

    /// Trouble with Services is told here and not as ill health, since pods do not depend on them.
    async fn summarize(&self, health: &Health, balancers: &Balancers<'_>) -> Infallible {
        let mut told = None;
        loop {
            let (pods, nodes, verdict) = (self.records.count(), self.nodes.count(), balancers.verdict());
            let summary = format!("Serving {pods} pods on {nodes} nodes");
            health.serving(match (&verdict, self.balancers.count()) {
                (Some(verdict), _) => format!("{summary}. {verdict}"),
                (None, 0) => summary,
                (None, services) => format!("{summary}, and {services} Services"),
            });
            if verdict != told {
                verdict.iter().for_each(|verdict| warn!("{verdict}"));
                told = verdict;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

/// Installs our definitions, and returns the cluster's id.
async fn prepare_cluster(cluster: &Cluster, settings: &ControllerSettings, health: &Health) -> Result<String, Problem> {
    const SUBJECT: &str = "The Kubernetes API";
    let identify = async || match &settings.cluster_id {
        Some(id) => Ok(id.clone()),
        None => (cluster.get::<Namespace>(&ObjectKey::cluster_wide("kube-system")).await?)
            .and_then(|namespace| namespace.metadata.uid)
            .ok_or_else(|| kubernetes::Error::NotFound("namespace kube-system; check [kubernetes] api_root".into())),
    };
    let attempt = async || {
        let id = identify().await?;
        manifests::install_definitions(cluster).await.map(|()| id)
    };
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Ok(id) => {
                health.working(SUBJECT);
                return Ok(id);
            }
            Err(kubernetes::Error::Config(problem)) => return Err(problem),
            Err(error) => health.failing(SUBJECT, error),
        }
        backoff.sleep().await;
    }
}
