//! One term as leader, or as a member of the group. All that writes is in here, and ends when the term's future is
//! dropped.

use std::convert::Infallible;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::advice::advise;
use super::gauges;
use super::watches::watch;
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

/// How long work in hand may keep the next leader waiting. That one takes up whatever is left.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

/// The reconcilers. They are made anew for each term, since another controller may have outdated all they remember.
pub struct Reconcilers<'a> {
    pub context: &'a Context,
    pub networks: &'a NetworkReconciler<'a>,
    pub policies: &'a PolicyReconciler<'a>,
    pub held_addresses: &'a HeldAddresses<'a>,
    pub pools: &'a PoolManager<'a>,
    pub pods: &'a PodReconciler<'a>,
    pub balancers: &'a ServiceReconciler<'a>,
    collector: &'a Collector<'a>,
    ingresses: &'a IngressReconciler<'a>,
}

/// The caches must be filled. Returns after `stopping`.
pub async fn serve(context: &Context, health: &Health, stopping: &CancellationToken, scrapes: &Scrapes) {
    let networks = &NetworkReconciler::new(context);
    let policies = &PolicyReconciler::new(context);
    let binder = &PortBinder::new(context);
    let held_addresses = &HeldAddresses::new(&context.caches);
    let node_network = &NodeNetwork::new(context, binder);
    let find_takeover = &|| was_taken_over(context).boxed_local();
    let pools = &PoolManager::new(context, binder, held_addresses, networks, policies, find_takeover);
    let pods = &PodReconciler::new(context, binder, held_addresses, pools, policies, networks);
    let balancers = &ServiceReconciler::new(context, policies);
    let collector = &Collector::new(context, binder, held_addresses, pools, pods);
    let ingresses = &IngressReconciler::new(context, policies);
    let reconcilers =
        Reconcilers { context, networks, policies, held_addresses, pools, pods, balancers, collector, ingresses };
    info!("Serving cluster {}", context.clients.cluster_id);
    let reconcile = when_woken(async {
        // The watches go first, so that no pass runs before the crew has heard of every object.
        tokio::task::yield_now().await;
        tokio::join!(
            when_woken(pods.work(stopping)),
            when_woken(pools.work(stopping)),
            when_woken(balancers.work(stopping)),
            when_woken(networks.work(stopping)),
            when_woken(policies.work(stopping)),
            when_woken(ingresses.work(stopping)),
        );
    });
    let background = when_woken(async {
        tokio::task::yield_now().await;
        tokio::join!(
            when_woken(summarize(context, health, balancers)),
            when_woken(context.shards.as_lead(node_network.run())),
            when_woken(binder.run_background_tasks()),
            when_woken(pods.run_background_tasks()),
            when_woken(pools.run_background_tasks()),
            when_woken(context.shards.as_lead(networks.run_drift_checks())),
            when_woken(policies.run_background_tasks()),
            when_woken(collector.run()),
            when_woken(context.clients.events.deliver(&context.clients.kubernetes)),
            when_woken(context.shards.as_lead(advise(context))),
        )
        .0
    });
    let out_of_patience = async {
        stopping.cancelled().await;
        sleep(STOP_TIMEOUT).await;
    };
    tokio::select! {
        () = reconcile => {}
        () = out_of_patience => {}
        never = background => match never {},
        never = when_woken(context.shards.as_lead(gauges::lead(context, scrapes))) => match never {},
        never = reconcilers.follow_shards() => match never {},
        never = when_woken(watch(context, health, Some(&reconcilers))) => match never {},
    }
}

impl Reconcilers<'_> {
    async fn follow_shards(&self) -> Infallible {
        let shards = &self.context.shards;
        loop {
            let moved = shards.moved().await;
            // One that leads alone gains all as its term begins, when the watches tell of every object anyway.
            if !self.context.settings.all_active {
                continue;
            }
            self.pods.shards_moved(&moved);
            self.pools.shards_moved(&moved);
            self.balancers.shards_moved(&moved);
            self.ingresses.review();
            if moved.contains(&Shard::Lead) {
                self.context
                    .caches
                    .namespaces
                    .all()
                    .iter()
                    .for_each(|namespace| self.networks.review(namespace.name()));
            }
            let Assignment { lead, nodes, services, .. } = shards.busy();
            let nodes = nodes.len();
            let services = services.len();
            let lead = if lead { ", and the lead" } else { "" };
            info!("This controller has {nodes} buckets of nodes and {services} of Services{lead}");
            if moved.iter().any(|shard| shards.has(*shard)) {
                self.collector.inherit();
            }
        }
    }
}

/// Trouble with Services is told here and not as ill health, since pods do not depend on them.
async fn summarize(context: &Context, health: &Health, balancers: &ServiceReconciler<'_>) -> Infallible {
    let mut told = None;
    loop {
        let verdict = balancers.verdict();
        let has = |shard| context.shards.has(shard);
        let (pods, nodes, services) = match context.settings.all_active {
            false => (
                context.caches.kuryr_ports.count(),
                context.caches.kuryr_nodes.count(),
                context.caches.kuryr_load_balancers.count(),
            ),
            true => {
                let mut nodes = context.caches.kuryr_nodes.all();
                nodes.retain(|node| has(Shard::of_node(node.name())));
                let pods = nodes.iter().map(|node| context.caches.kuryr_ports.in_group(node.name()).len()).sum();
                (
                    pods,
                    nodes.len(),
                    context.caches.kuryr_load_balancers.all().iter().filter(|record| has(record.shard())).count(),
                )
            }
        };
        let summary = format!("Serving {} on {}", counted(pods, "pod"), counted(nodes, "node"));
        health.serving(match (&verdict, services) {
            (Some(verdict), _) => format!("{summary}. {verdict}"),
            (None, 0) => summary,
            (None, services) => format!("{summary}, and {}", counted(services, "Service")),
        });
        if verdict != told {
            verdict.iter().for_each(|verdict| warn!("{verdict}"));
            told = verdict;
        }
        sleep(Duration::from_secs(1)).await;
    }
}
