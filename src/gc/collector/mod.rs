//! Runs the collector, which compares OpenStack with Kubernetes and deletes orphans. A pass runs at the start, at
//! intervals, and when another part of the controller suspects an orphan.
//!
//! `orphan_scan` watches for ports from calls whose outcome is unknown, and `counter` maintains the counter that stops
//! deletions after etcd has been restored.

mod counter;
mod orphan_scan;

use std::collections::{BTreeSet, HashSet};
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use super::inventory::{Inventory, namespace_gone_errors};
use super::plan;
use super::plan::collection::OrphanTracker;
use super::plan::{Item, ItemStatus, KubernetesObjects, OpenStackResources};
use crate::api::membership::Shard;
use crate::clients::openstack;
use crate::features::pods::controller::PodReconciler;
use crate::features::pools::controller::PoolManager;
use crate::framework::clients::Clients;
use crate::framework::error::ReconcileError;
use crate::runtime::{Backoff, lock};
use crate::shared::context::Context;
use crate::shared::ports::controller::PortBinder;
use crate::shared::ports::controller::held_addresses::HeldAddresses;

/// The next pass comes this soon if the last one may have missed something. For example, a call by the previous
/// controller may still have been in progress during our first pass.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);
const MIN_PASS_INTERVAL: Duration = Duration::from_secs(2);

/// Every active controller runs the passes, because they also check its own pods and pools. Only the leader deletes.
pub struct Collector<'a> {
    context: &'a Context,
    binder: &'a PortBinder<'a>,
    held_addresses: &'a HeldAddresses<'a>,
    pools: &'a PoolManager<'a>,
    pods: &'a PodReconciler<'a>,
    /// When this controller last took over work from another.
    took_over_at: Mutex<Instant>,
}

impl<'a> Collector<'a> {
    pub fn new(
        context: &'a Context,
        binder: &'a PortBinder<'a>,
        held_addresses: &'a HeldAddresses<'a>,
        pools: &'a PoolManager<'a>,
        pods: &'a PodReconciler<'a>,
    ) -> Self {
        Self { context, binder, held_addresses, pools, pods, took_over_at: Mutex::new(Instant::now()) }
    }

    pub fn note_new_shards(&self) {
        *lock(&self.took_over_at) = Instant::now();
        self.context.wakeups.orphan_suspected.notify_one();
    }

    pub async fn run(&self) -> Infallible {
        tokio::select! {
            never = self.run_passes() => never,
            never = self.run_orphan_scan() => never,
            never = self.context.shards.as_leader(counter::run_counter(self.context)) => never,
        }
    }

    async fn run_passes(&self) -> Infallible {
        let context = self.context;
        let mut suspects = OrphanTracker::default();
        let mut backoff = Backoff::default();
        let mut resync_requests = context.shards.resync_requests();
        loop {
            let pause = match self.collect(&mut suspects).await {
                Ok(pause) => {
                    backoff = Backoff::default();
                    pause.min(RECHECK_INTERVAL.checked_sub(lock(&self.took_over_at).elapsed()).unwrap_or(pause))
                }
                Err(error) => {
                    debug!("The search for orphans will be repeated. {error}");
                    backoff.next_delay() * 3
                }
            };
            sleep(MIN_PASS_INTERVAL).await;
            tokio::select! {
                () = sleep(pause.saturating_sub(MIN_PASS_INTERVAL)) => {}
                () = context.wakeups.orphan_suspected.notified() => {}
                () = resync_requests.next() => {}
            }
        }
    }

    /// Returns the time until the next pass.
    async fn collect(&self, suspects: &mut OrphanTracker) -> Result<Duration, ReconcileError> {
        let context = self.context;
        let settings = &context.settings;
        let inventory = inventory(context);
        // The KuryrPorts are read before Neutron's list, so that every port that they name is older than that list.
        let kuryr_ports = context.caches.kuryr_ports.all();
        let (resources, octavia_error) = inventory.resources().await?;
        self.pods.check_drift(&kuryr_ports, &resources.ports).await;
        drop(kuryr_ports);
        let mut objects = cached_objects(context);
        inventory.add_newer_namespaces(&mut objects).await?;
        let mut items = inventory.classify(&resources, &objects);
        for item in &items {
            if let ItemStatus::Unlisted(pool) = &item.status {
                self.pools.invalidate_pool(pool);
            }
        }
        // If Octavia could not be listed, the addresses that were held before stay held.
        let holds_ports = octavia_error.is_none() && self.hold_orphans_members(&resources, &items).await;
        let longest_pause = if holds_ports { RECHECK_INTERVAL } else { Duration::MAX };
        if !context.shards.owns(Shard::Leader) {
            if items.iter().any(|item| item.reason().is_some()) {
                context.shards.request_resync();
            }
            return Ok(settings.collector.interval.min(longest_pause));
        }
        namespace_gone_errors(&objects).for_each(|stranded| warn!("{stranded}"));
        drop(objects);
        if items.iter().any(Item::is_orphan) {
            let objects = inventory.objects().await?;
            if let Some(kind) = objects.missing_kind() {
                warn!(
                    "Kubernetes lists no {kind}, although every cluster has some, so no orphan is deleted. \
                     Check [kubernetes] api_root."
                );
                return Ok(settings.collector.interval);
            }
            items = inventory.classify(&resources, &objects);
        }
        let idle_time = if settings.pools.enabled { context.pool_settings.borrow().idle_time } else { Duration::ZERO };
        let mut deletions = suspects.plan_deletions(&items, &settings.collector, idle_time, Instant::now());
        deletions.spared.iter().for_each(|too_many| warn!("{too_many}"));
        // The counters are read after the lists, so that a restore in the middle of the pass is noticed too.
        if !deletions.delete.is_empty()
            && let Some(objection) = reason_not_to_delete(&inventory).await
        {
            warn!("No orphan is deleted. {objection}");
            deletions.delete.clear();
        }
        if holds_ports && !deletions.delete.is_empty() {
            context.wakeups.orphan_suspected.notify_one();
        }
        for item in deletions.delete {
            match inventory.delete(item).await {
                Ok(()) => info!("{}: {}", item.deletion_message(), item.reason().unwrap_or_default()),
                Err(error) => warn!("The orphan {item} is not deleted yet. {error}"),
            }
        }
        match octavia_error.filter(|error| error.is_outage() && (settings.services.enabled || settings.ingress.enabled))
        {
            Some(_) => Ok(deletions.next_in.min(RECHECK_INTERVAL)),
            None => Ok(deletions.next_in.min(longest_pause)),
        }
    }

    /// An orphaned load balancer still sends traffic to its members, so this keeps other pods from getting their
    /// addresses. Returns true if there may be any such members.
    async fn hold_orphans_members(&self, resources: &OpenStackResources, items: &[Item]) -> bool {
        let context = self.context;
        let unwanted = HashSet::<_>::from_iter(items.iter().filter(|it| it.reason().is_some()).map(|it| &it.id));
        let mut members = BTreeSet::new();
        for load_balancer in
            resources.load_balancers.iter().filter(|load_balancer| unwanted.contains(&load_balancer.id))
        {
            match context.clients.octavia.fetch_tree(load_balancer.clone(), None).await {
                Ok(tree) => members.extend(tree.pools.iter().flat_map(|pool| &pool.members).map(|it| it.address)),
                Err(error) => {
                    debug!("The members of the orphaned load balancer {} are not known yet. {error}", load_balancer.id);
                    return true;
                }
            }
        }
        self.held_addresses.set_orphan_members(&members);
        !members.is_empty()
    }
}

/// Returns the reason why nothing may be deleted, if the counters cannot rule out a restore of etcd.
async fn reason_not_to_delete(inventory: &Inventory<'_>) -> Option<String> {
    match inventory.counters().await {
        Ok(stored) => stored.counters.reason_not_to_delete().map(Into::into),
        Err(error) => Some(format!("The counter that reveals a restored etcd cannot be read. {error}")),
    }
}

/// Whether this cluster ran the Python Kuryr before. This is expensive, because it lists all OpenStack resources.
pub async fn was_taken_over(context: &Context) -> Result<bool, openstack::Error> {
    let (resources, _) = inventory(context).resources().await?;
    Ok(plan::was_taken_over(&inventory(context).classify(&resources, &cached_objects(context))))
}

fn cached_objects(context: &Context) -> KubernetesObjects {
    KubernetesObjects {
        namespaces: context.caches.namespaces.all(),
        kube_nodes: context.caches.nodes.all(),
        kuryr_nodes: context.caches.kuryr_nodes.all(),
        pods: context.caches.pods.all(),
        kuryr_ports: context.caches.kuryr_ports.all(),
        pools: context.caches.pools.all(),
        services: context.caches.services.all(),
        kuryr_load_balancers: context.caches.kuryr_load_balancers.all(),
        kuryr_ingresses: context.caches.kuryr_ingresses.all(),
        kuryr_networks: context.caches.kuryr_networks.all(),
        kuryr_network_policies: context.caches.kuryr_network_policies.all(),
        // StatefulSets are not watched. A port that is kept between two pods of one therefore looks like an orphan
        // here, which makes the pass list all objects from the API server before it deletes anything.
        stateful_sets: Vec::new(),
    }
}

fn inventory(context: &Context) -> Inventory<'_> {
    let Clients { cluster_id, kubernetes, neutron, octavia, barbican, .. } = &context.clients;
    Inventory {
        settings: &context.settings,
        cluster_id,
        cluster: kubernetes,
        neutron,
        octavia,
        barbican,
        defaults: context.topology.defaults(),
    }
}
