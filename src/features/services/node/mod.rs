//! The part of Services that runs in the daemon on each node.
//!
//! This file watches Services and EndpointSlices, and plans each Service that changes. `hooks` writes the plans into
//! the kernel's maps, and [`clients`] says whose calls the hooks translate. `forwarding` maintains the nftables table,
//! with the help of `replies`, and `health_checks` answers on each `healthCheckNodePort`. None of them waits for
//! another, or for Octavia. `api_server` runs some of this on a machine that has an API server and is no node.
//!
//! [`udp_flows`] is separate from all that, and serves the clients that go through a load balancer.

mod api_server;
pub mod clients;
mod forwarding;
mod health_checks;
mod hooks;
mod replies;
mod report;
pub mod udp_flows;
mod watches;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::api::Object;
use futures::StreamExt;
use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout_at};

pub use self::api_server::{is_api_server_only, serve_api_server};
use self::clients::Cookies;
use self::forwarding::Source;
use self::health_checks::HealthCheck;
use self::hooks::HookedTable;
use self::watches::Caches;
use super::plan::external_ips::{API_SERVICE, api_servers};
use super::plan::proxy::table::{Owner, Update};
use super::plan::proxy::view::ClusterView;
use super::plan::proxy::{ServicePlan, plan, size_bound};
use crate::api::ObjectKey;
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::{KuryrNode, ServicesReport};
use crate::api::udp_flows::StalePeers;
use crate::runtime::{Health, clock, lock, metrics};
use crate::shared::node::NodeContext;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// How often a node that cannot serve Services checks whether it can by now.
const FALLBACK_INTERVAL: Duration = Duration::from_secs(1);

pub struct ServiceAgent {
    context: Arc<NodeContext>,
    /// On an API server's machine, this is the KuryrNode that stands in for the one that it lacks.
    stand_in: Option<Mutex<Arc<KuryrNode>>>,
    caches: Caches,
    pending: Mutex<Pending>,
    /// Is notified when `pending` has grown.
    has_pending: Notify,
    table: Mutex<HookedTable>,
    cookies: Mutex<Cookies>,
    /// Each of the remaining fields is the input of one task. `None` means that the first pass has not ended yet.
    forwarding: watch::Sender<Option<Source>>,
    report: watch::Sender<Option<ServicesReport>>,
    forwarding_error: watch::Sender<Option<String>>,
    health_checks: watch::Sender<BTreeMap<ObjectKey, HealthCheck>>,
    stale_peers: watch::Sender<StalePeers>,
}

/// What has changed since the last pass.
#[derive(Default)]
struct Pending {
    is_view_outdated: bool,
    /// The value is set if an EndpointSlice has changed.
    owners: HashMap<Owner, Option<EndpointChange>>,
}

#[derive(Clone, Copy)]
struct EndpointChange {
    received: Instant,
    triggered: Option<Timestamp>,
}

impl ServiceAgent {
    pub fn new(context: Arc<NodeContext>) -> Self {
        Self {
            stand_in: None,
            caches: Caches::new(),
            pending: Mutex::default(),
            has_pending: Notify::new(),
            table: Mutex::new(HookedTable::new(context.mounts(), context.settings.max_backends)),
            cookies: Mutex::default(),
            forwarding: watch::Sender::new(None),
            report: watch::Sender::new(None),
            forwarding_error: watch::Sender::new(None),
            health_checks: watch::Sender::default(),
            stale_peers: watch::Sender::default(),
            context,
        }
    }

    pub async fn run(&self, health: &Health) -> Infallible {
        // Until the machine has a KuryrNode, it may turn out to be no node.
        let mut changes = self.context.nodes.changes().boxed();
        while self.context.own_node().is_none() {
            changes.next().await;
        }
        tokio::select! {
            biased;
            never = self.run_watches(health) => never,
            never = self.run_passes() => never,
            never = self.run_forwarding() => never,
            never = self.run_health_checks() => never,
            never = self.run_udp_reconnects() => never,
            never = self.run_client_updates() => never,
            never = self.run_reports() => never,
        }
    }

    async fn run_passes(&self) -> Infallible {
        while let Some(obstacle) = self.obstacle().await {
            lock(&self.table).detach();
            self.forwarding.send_if_modified(|source| source.replace(Source::LoadBalancers).is_none());
            self.set_report(ServicesReport { error: obstacle.error(), ..ServicesReport::default() });
            sleep(FALLBACK_INTERVAL).await;
        }
        let mut own_node = Arc::default();
        let mut view = Arc::new(ClusterView::default());
        let mut next_view = Instant::now();
        let mut next_beat = Instant::now();
        *lock(&self.pending) = Pending { is_view_outdated: true, ..Pending::default() };
        loop {
            let began = Instant::now();
            let mut owners = std::mem::take(&mut lock(&self.pending).owners);
            let updates_view = began >= next_view && std::mem::take(&mut lock(&self.pending).is_view_outdated);
            if updates_view && let Some(new) = self.view(&mut own_node).filter(|new| *new != *view) {
                view = Arc::new(new);
                let all = self.caches.services.all().into_iter().map(|service| Owner::Service(service.key()));
                all.chain([Owner::HostPorts]).for_each(|owner| _ = owners.entry(owner).or_default());
            }
            self.pass(&owners, &view);
            // A new view means planning every Service, so a cluster whose nodes keep changing gets one less often.
            if updates_view {
                next_view = began + began.elapsed() * 10;
            }
            if began >= next_beat {
                lock(&self.table).beat();
                next_beat = began + HEARTBEAT_INTERVAL;
            }
            let outcome = self.attach_hooks(&view).await;
            let cluster_ips = view.cluster.socket_hooks && outcome.is_ok() && !view.leaves_cluster_ips_to_kube_proxy();
            let error = outcome.err().map(|it| format!("The node leaves cluster IPs to Octavia or kube-proxy. {it}."));
            self.set_report(ServicesReport { cluster_ips, load_balancers: true, error });
            owners.values().flatten().for_each(EndpointChange::observe);
            let deadline = if lock(&self.pending).is_view_outdated { next_view.min(next_beat) } else { next_beat };
            let _ = timeout_at(deadline, self.has_pending.notified()).await;
        }
    }

    /// Returns `None` if the KuryrCluster has been deleted. The last view then stays until the controller writes it
    /// again. For the same reason, `own` keeps the last KuryrNode of ours that had a spec.
    fn view(&self, own: &mut Arc<KuryrNode>) -> Option<ClusterView> {
        let key = self.context.node_key();
        let current = self.stand_in.as_ref().map(|node| lock(node).clone()).or_else(|| self.caches.nodes.get(&key));
        if let Some(current) = current.filter(|node| node.spec.host.is_some() || own.spec.host.is_none()) {
            *own = current;
        }
        let others = self.caches.nodes.all();
        let mut nodes =
            Vec::from_iter(others.iter().map(|it| &**it).filter(|it| it.name() != own.name()).chain([&**own]));
        nodes.sort_by_key(|node| node.name());
        let mut servers = api_servers(self.caches.slices.by_index(API_SERVICE).iter().map(|slice| &**slice));
        servers.sort();
        Some(ClusterView::new(own, &nodes, self.caches.cluster.get(&KuryrCluster::key())?.spec.clone(), servers))
    }

    fn pass(&self, owners: &HashMap<Owner, Option<EndpointChange>>, view: &Arc<ClusterView>) {
        let table = &mut *lock(&self.table);
        let mut forwarded = Vec::new();
        let mut to_retry = Vec::new();
        table.set_nodes(&view.node_addresses);
        for owner in owners.keys() {
            let mut update = Update::default();
            match owner {
                Owner::HostPorts => table.plan.set(owner, view.host_port_frontends(), &mut update),
                Owner::Service(key) => {
                    let ServicePlan { frontends, forwarding, health_check } = match self.plan_service(key, view) {
                        Ok(plan) => plan,
                        Err(size) => {
                            table.plan.refuse(owner, size, &mut update);
                            ServicePlan::default()
                        }
                    };
                    if update.refused.is_empty() {
                        table.plan.set(owner, frontends, &mut update);
                    }
                    self.set_health_check(key, health_check);
                    forwarded.push((key, forwarding));
                }
            }
            self.stale_peers.send_if_modified(|stale| table.apply(&update.changes, stale));
            update.refused.iter().for_each(|key| self.warn_of_refusal(key));
            to_retry.extend(update.to_retry);
        }
        to_retry.into_iter().for_each(|owner| self.enqueue(owner, None));
        self.set_forwarding(view, forwarded);
        metrics::SERVICE_BACKENDS.of([]).set(metrics::count(table.plan.size()));
    }

    /// Fails with the Service's size if it would not fit even into an empty table.
    fn plan_service(&self, key: &ObjectKey, view: &ClusterView) -> Result<ServicePlan, usize> {
        let Some(service) = self.caches.services.get(key) else { return Ok(ServicePlan::default()) };
        let slices = self.caches.slices.by_index(&key.to_string());
        let slices = Vec::from_iter(slices.iter().map(|slice| &**slice));
        match size_bound(&service, &slices) {
            size if size > self.context.settings.max_backends && service.is_proxied() => Err(size),
            _ => Ok(plan(&service, &slices, self.context.load_balancers.get(key).as_deref(), view)),
        }
    }

    fn warn_of_refusal(&self, key: &ObjectKey) {
        if let Some(service) = self.caches.services.get(key) {
            self.context.events.warn(service.reference(), "ServiceTableFull", self.refusal(), None);
        }
    }

    fn refusal(&self) -> String {
        format!(
            "Node {} does not serve the Service, because it is the largest and the node's table has room for only {} \
             backends. Split the Service, or raise [cni_daemon] max_service_backends.",
            self.context.settings.node_name.value, self.context.settings.max_backends
        )
    }

    pub fn load_balancer_changed(&self, kuryr_lb: &KuryrLoadBalancer) {
        self.enqueue(Owner::Service(kuryr_lb.key()), None);
    }

    fn view_changed(&self) {
        lock(&self.pending).is_view_outdated = true;
        self.has_pending.notify_one();
    }

    fn enqueue(&self, owner: Owner, change: Option<EndpointChange>) {
        let pending = &mut lock(&self.pending).owners;
        let earliest = pending.entry(owner).or_default();
        *earliest = earliest.or(change);
        self.has_pending.notify_one();
    }
}

impl EndpointChange {
    fn observe(&self) {
        metrics::SERVICE_SYNC_SECONDS.of([]).observe(self.received.elapsed().as_secs_f64());
        if let Some(triggered) = self.triggered {
            metrics::SERVICE_PROGRAMMING_SECONDS
                .of([])
                .observe(clock::now().duration_since(triggered).as_secs_f64().max(0.0));
        }
    }
}
