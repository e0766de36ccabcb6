//! Compares OpenStack with Kubernetes: at start, at intervals, and when somebody suspects an orphan.

mod counter;

use std::collections::{BTreeSet, HashSet};
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;
use tokio::time::Instant;

use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::Context;
use super::ports::Ports;
use super::trouble::Trouble;
use crate::estate::{Estate, stranded};
use crate::model::roster::Share;
use crate::openstack;
use crate::plan::estate::collection::Suspects;
use crate::plan::estate::{self, Census, Holdings, Item, Standing};
use crate::runtime::{Backoff, lock};

/// A call of the controller before us may still have been under way at our first look.
const SECOND_LOOK: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

/// Every active controller looks, for the sake of its own pods and pools. Only the lead deletes.
pub struct Collector<'a> {
    context: &'a Context,
    ports: &'a Ports<'a>,
    /// When we last took work over.
    inherited: Mutex<Instant>,
}

impl<'a> Collector<'a> {
    pub fn new(context: &'a Context, ports: &'a Ports<'a>) -> Self {
        Self { context, ports, inherited: Mutex::new(Instant::now()) }
    }

    pub fn inherit(&self) {
        *lock(&self.inherited) = Instant::now();
        self.context.orphan_suspected.notify_one();
    }

    pub async fn keep_collecting(&self) -> Infallible {
        tokio::select! {
            never = self.keep_comparing() => never,
            never = self.context.shares.as_lead(counter::keep_counting(self.context)) => never,
        }
    }

    async fn keep_comparing(&self) -> Infallible {
        let (context, mut suspects, mut backoff) = (self.context, Suspects::default(), Backoff::default());
        let mut doubts = context.shares.doubts();
        loop {
            let pause = match collect(context, self.ports, &mut suspects).await {
                Ok(pause) => {
                    backoff = Backoff::default();
                    pause.min(SECOND_LOOK.checked_sub(lock(&self.inherited).elapsed()).unwrap_or(pause))
                }
                Err(trouble) => {
                    debug!("The search for orphans will be repeated. {trouble}");
                    backoff.pause() * 3
                }
            };
            sleep(SHORTEST_PAUSE).await;
            tokio::select! {
                () = sleep(pause.saturating_sub(SHORTEST_PAUSE)) => {}
                () = context.orphan_suspected.notified() => {}
                () = doubts.next() => {}
            }
        }
    }
}

/// Returns the time until the next pass.
async fn collect(context: &Context, ports: &Ports<'_>, suspects: &mut Suspects) -> Result<Duration, Trouble> {
    let (settings, estate) = (&context.settings, context.estate());
    // From before the lists, so that whatever they name is older than those are.
    let records = context.port_records.all();
    let (holdings, balancer_trouble) = estate.holdings().await?;
    ports.compare(&records, &holdings.ports).await;
    drop(records);
    let mut census = cached_census(context);
    estate.add_newer_namespaces(&mut census).await?;
    let mut items = estate.appraise(&holdings, &census);
    for item in &items {
        if let Standing::Unlisted(pool) = &item.standing {
            ports.doubt_pool(pool);
        }
    }
    // Without Octavia's list, what was held stays so.
    let holds_ports = balancer_trouble.is_none() && hold_orphans_members(context, ports, &holdings, &items).await;
    let longest_pause = if holds_ports { SECOND_LOOK } else { Duration::MAX };
    if !context.shares.has(Share::Lead) {
        if items.iter().any(|item| item.reason().is_some()) {
            context.shares.raise_doubt();
        }
        return Ok(settings.collector.interval.min(longest_pause));
    }
    stranded(&census).for_each(|stranded| warn!("{stranded}"));
    drop(census);
    if items.iter().any(Item::is_orphan) {
        let census = estate.census().await?;
        if let Some(kind) = census.gap() {
            warn!("Kubernetes lists no {kind}, which cannot be, so no orphan is deleted. Check [kubernetes] api_root.");
            return Ok(settings.collector.interval);
        }
        items = estate.appraise(&holdings, &census);
    }
    let idle_time = if settings.pools.enabled { context.pool_settings().idle_time } else { Duration::ZERO };
    let mut round = suspects.round(&items, &settings.collector, idle_time, Instant::now());
    round.spared.iter().for_each(|too_many| warn!("{too_many}"));
    // This comes after the lists, so that a restore in the middle of the pass is seen too.
    if !round.delete.is_empty()
        && let Some(objection) = objection(&estate).await
    {
        warn!("No orphan is deleted. {objection}");
        round.delete.clear();
    }
    if holds_ports && !round.delete.is_empty() {
        context.orphan_suspected.notify_one();
    }
    for item in round.delete {
        match estate.delete(item).await {
            Ok(()) => info!("{}: {}", item.fate(), item.reason().unwrap_or_default()),
            Err(error) => warn!("The orphan {item} is not deleted yet. {error}"),
        }
    }
    match balancer_trouble.filter(|error| error.is_outage() && (settings.services.enabled || settings.ingress.enabled))
    {
        Some(_) => Ok(round.next_in.min(SECOND_LOOK)),
        None => Ok(round.next_in.min(longest_pause)),
    }
}

/// An orphaned balancer still sends to its members, so no other pod may get their addresses. True if there may be any.
async fn hold_orphans_members(context: &Context, ports: &Ports<'_>, holdings: &Holdings, items: &[Item]) -> bool {
    let unwanted = HashSet::<_>::from_iter(items.iter().filter(|it| it.reason().is_some()).map(|it| &it.id));
    let mut members = BTreeSet::new();
    for balancer in holdings.balancers.iter().filter(|balancer| unwanted.contains(&balancer.id)) {
        match context.octavia.tree(balancer.clone(), None).await {
            Ok(tree) => members.extend(tree.pools.iter().flat_map(|pool| &pool.members).map(|it| it.address)),
            Err(error) => {
                debug!("The members of the orphaned load balancer {} are not known yet. {error}", balancer.id);
                return true;
            }
        }
    }
    ports.set_orphans_members(&members);
    !members.is_empty()
}

async fn objection(estate: &Estate<'_>) -> Option<String> {
    match estate.counters().await {
        Ok(stored) => stored.counters.objection().map(Into::into),
        Err(error) => Some(format!("The counter that reveals a restored etcd cannot be read. {error}")),
    }
}

/// Whether this cluster had the Python Kuryr before. It takes a list of everything.
pub async fn was_taken_over(context: &Context) -> Result<bool, openstack::Error> {
    let (holdings, _) = context.estate().holdings().await?;
    Ok(estate::was_taken_over(&context.estate().appraise(&holdings, &cached_census(context))))
}

impl Context {
    pub(super) fn estate(&self) -> Estate<'_> {
        let Self { settings, cluster_id, cluster, neutron, octavia, barbican, .. } = self;
        Estate { settings, cluster_id, cluster, neutron, octavia, barbican, site: self.topology.site() }
    }
}

fn cached_census(context: &Context) -> Census {
    Census {
        namespaces: context.namespaces.all(),
        kube_nodes: context.kube_nodes.all(),
        nodes: context.nodes.all(),
        pods: context.pods.all(),
        records: context.port_records.all(),
        pools: context.pools.all(),
        services: context.services.all(),
        balancers: context.balancer_records.all(),
        ingress_records: context.ingress_records.all(),
        networks: context.network_records.all(),
        policy_records: context.policy_records.all(),
        // They are not watched. An ordinal between two pods looks like an orphan here, which gets them listed.
        stateful_sets: Vec::new(),
    }
}
