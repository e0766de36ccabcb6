//! Runs the reconcilers while this controller is the leader or one of the active controllers. They all stop writing as
//! soon as the future of [`serve`] is dropped.

use std::convert::Infallible;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::config_warnings::warn_about_settings;
use super::gauges;
use super::watches::run_watches;
use crate::api::findings::counted;
use crate::api::membership::{Assignment, Shard};
use crate::features::ingress::controller::IngressReconciler;
use crate::features::namespaces::controller::NetworkReconciler;
use crate::features::node_network::controller::NodeNetwork;
use crate::features::pods::controller::PodReconciler;
use crate::features::policy::controller::PolicyReconciler;
use crate::features::pools::controller::PoolManager;
use crate::features::services::controller::ServiceReconciler;
use crate::framework::election::Worker;
use crate::framework::woken::when_woken;
use crate::gc::collector::{Collector, was_taken_over};
use crate::runtime::{Health, Scrapes};
use crate::shared::context::Context;
use crate::shared::ports::controller::PortBinder;
use crate::shared::ports::controller::held_addresses::HeldAddresses;

/// How long running passes may delay the next leader when this controller stops. That leader finishes what is left.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

/// The reconcilers are created afresh each time this controller becomes active, because another controller may have
/// made their state stale in the meantime.
pub struct Reconcilers<'a> {
    pub context: &'a Context,
    pub networks: &'a NetworkReconciler<'a>,
    pub policies: &'a PolicyReconciler<'a>,
    pub held_addresses: &'a HeldAddresses<'a>,
    pub pools: &'a PoolManager<'a>,
    pub pods: &'a PodReconciler<'a>,
    pub services: &'a ServiceReconciler<'a>,
    collector: &'a Collector<'a>,
    ingresses: &'a IngressReconciler<'a>,
}

/// Runs the reconcilers until `stopping` is cancelled. The caches must already be filled.
pub async fn serve(context: &Context, health: &Health, stopping: &CancellationToken, scrapes: &Scrapes) {
    let networks = &NetworkReconciler::new(context);
    let policies = &PolicyReconciler::new(context);
    let binder = &PortBinder::new(context);
    let held_addresses = &HeldAddresses::new(&context.caches);
    let node_network = &NodeNetwork::new(context, binder);
    let find_takeover = &|| was_taken_over(context).boxed_local();
    let pools = &PoolManager::new(context, binder, held_addresses, networks, policies, find_takeover);
    let pods = &PodReconciler::new(context, binder, held_addresses, pools, policies, networks);
    let services = &ServiceReconciler::new(context, policies);
    let collector = &Collector::new(context, binder, held_addresses, pools, pods);
    let ingresses = &IngressReconciler::new(context, policies);
    let reconcilers =
        Reconcilers { context, networks, policies, held_addresses, pools, pods, services, collector, ingresses };
    info!("Serving cluster {}", context.clients.cluster_id);
    let reconcile = when_woken(async {
        // Yielding lets the watches run first, so that the reconcilers hear of every object before any pass runs.
        tokio::task::yield_now().await;
        tokio::join!(
            when_woken(pods.work(stopping)),
            when_woken(pools.work(stopping)),
            when_woken(services.run(stopping)),
            when_woken(networks.work(stopping)),
            when_woken(policies.work(stopping)),
            when_woken(ingresses.run(stopping)),
        );
    });
    let background = when_woken(async {
        tokio::task::yield_now().await;
        tokio::join!(
            when_woken(run_status_updates(context, health, services)),
            when_woken(context.shards.as_leader(node_network.run())),
            when_woken(binder.run_background_tasks()),
            when_woken(pods.run_background_tasks()),
            when_woken(pools.run_background_tasks()),
            when_woken(context.shards.as_leader(networks.run_drift_checks())),
            when_woken(policies.run_background_tasks()),
            when_woken(collector.run()),
            when_woken(context.clients.events.run_sender(&context.clients.kubernetes)),
            when_woken(context.shards.as_leader(warn_about_settings(context))),
        )
        .0
    });
    let stop_deadline = async {
        stopping.cancelled().await;
        sleep(STOP_TIMEOUT).await;
    };
    tokio::select! {
        () = reconcile => {}
        () = stop_deadline => {}
        never = background => match never {},
        never = when_woken(context.shards.as_leader(gauges::run_as_leader(context, scrapes))) => match never {},
        never = reconcilers.run_shard_updates() => match never {},
        never = when_woken(run_watches(context, health, Some(&reconcilers))) => match never {},
    }
}

impl Reconcilers<'_> {
    /// Notifies the reconcilers whenever this controller gains or loses shards.
    async fn run_shard_updates(&self) -> Infallible {
        let shards = &self.context.shards;
        loop {
            let moved = shards.moved().await;
            // A sole leader gains all shards when it is elected, and the watches then report every object anyway.
            if !self.context.settings.all_active {
                continue;
            }
            self.pods.shards_moved(&moved);
            self.pools.shards_moved(&moved);
            self.services.shards_moved(&moved);
            self.ingresses.enqueue_all();
            if moved.contains(&Shard::Leader) {
                self.context
                    .caches
                    .namespaces
                    .all()
                    .iter()
                    .for_each(|namespace| self.networks.enqueue(namespace.name()));
            }
            let Assignment { lead, nodes, services, .. } = shards.work_in_progress();
            let nodes = nodes.len();
            let services = services.len();
            let lead = if lead { ", and is the leader" } else { "" };
            info!("This controller has {nodes} shards of nodes and {services} of Services{lead}");
            if moved.iter().any(|shard| shards.owns(*shard)) {
                self.collector.note_new_shards();
            }
        }
    }
}

/// Keeps the status line up to date. A problem with Services goes into that line and does not fail `/ready`, because
/// pods do not depend on Services.
async fn run_status_updates(context: &Context, health: &Health, reconciler: &ServiceReconciler<'_>) -> Infallible {
    let mut last_logged = None;
    loop {
        let problem = reconciler.problem();
        let has = |shard| context.shards.owns(shard);
        let (pods, nodes, services) = match context.settings.all_active {
            false => (
                context.caches.kuryr_ports.count(),
                context.caches.kuryr_nodes.count(),
                context.caches.kuryr_load_balancers.count(),
            ),
            true => {
                let mut nodes = context.caches.kuryr_nodes.all();
                nodes.retain(|node| has(Shard::of_node(node.name())));
                let pods = nodes.iter().map(|node| context.caches.kuryr_ports.by_index(node.name()).len()).sum();
                (
                    pods,
                    nodes.len(),
                    context.caches.kuryr_load_balancers.all().iter().filter(|it| has(it.shard())).count(),
                )
            }
        };
        let summary = format!("Serving {} on {}", counted(pods, "pod"), counted(nodes, "node"));
        health.serving(match (&problem, services) {
            (Some(problem), _) => format!("{summary}. {problem}"),
            (None, 0) => summary,
            (None, services) => format!("{summary}, and {}", counted(services, "Service")),
        });
        if problem != last_logged {
            problem.iter().for_each(|problem| warn!("{problem}"));
            last_logged = problem;
        }
        sleep(Duration::from_secs(1)).await;
    }
}
