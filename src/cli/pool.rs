//! `kuryrctl pool`: shows the pools of warm ports, and asks the controller to fill or drain them.

use std::time::Duration;

use jiff::Timestamp;
use kube::api::Patch;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::access::Kubeconfig;
use super::output::{Progress, cell, table};
use super::{Failure, Outcome, SUCCESS, duration};
use crate::api::findings::counted;
use crate::api::kuryr_port_pool::{KuryrPortPool, Request};
use crate::clients::kubernetes::Cluster;
use crate::config::Sources;
use crate::features::pools::plan::port_state::recount;
use crate::features::pools::plan::sizing::MAX_IDLE_PER_NODE;
use crate::runtime::clock;

/// The controller reacts to a request within a second or two, so a pool that stands still for this long has settled.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Pool {
    #[command(subcommand)]
    action: Action,
    /// Only the pools of this node; may be repeated
    #[arg(long, global = true)]
    node: Vec<String>,
    /// Only this pool; may be repeated
    #[arg(long, global = true)]
    pool: Vec<String>,
    #[command(flatten)]
    kubeconfig: Kubeconfig,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each pool's ports: ready, wanted and in use
    List,
    /// Warm ports up ahead of a rollout, and wait until they are ready
    Fill {
        /// How many ports should be ready in each pool
        #[arg(long, value_parser = clap::value_parser!(u16).range(1..=MAX_IDLE_PER_NODE as i64))]
        ports: u16,
        #[command(flatten)]
        terms: RequestOptions,
    },
    /// Delete the idle ports, and wait until they are gone. Pods still get ports, only more slowly
    Drain(RequestOptions),
    /// End a fill or a drain, so that the pools size themselves again
    Reset,
}

#[derive(clap::Args)]
struct RequestOptions {
    /// How long the request holds, such as 30m or 2h
    #[arg(long = "for", default_value = "1h", value_parser = duration)]
    lasting: Duration,
    /// How long to wait until the request is met; 0s does not wait
    #[arg(long, default_value = "10m", value_parser = duration)]
    timeout: Duration,
}

impl Pool {
    pub async fn run(&self) -> Outcome {
        let cluster = self.kubeconfig.connect(&Sources::default()).await?;
        let (options, ports) = match &self.action {
            Action::List => return self.list(&cluster).await,
            Action::Reset => return self.request(&cluster, |_| None).await.and(SUCCESS),
            Action::Fill { ports, terms: options } => (options, Some(usize::from(*ports))),
            Action::Drain(options) => (options, None),
        };
        let until = clock::now().checked_add(options.lasting).unwrap_or(Timestamp::MAX);
        let total = |pool: &KuryrPortPool| ports.map_or(0, |ports| ports + pool.status.summary.in_use.unwrap_or(0));
        self.request(&cluster, |pool| Some(Request { until, total: total(pool), drain: ports.is_none() })).await?;
        if options.timeout.is_zero() { SUCCESS } else { self.wait(&cluster, options.timeout).await }
    }

    async fn list(&self, cluster: &Cluster) -> Outcome {
        let mut pools = self.pools(cluster).await?;
        if pools.iter().any(|pool| !pool.status.report.claims.is_empty()) {
            recount(&mut pools, &cluster.list().await?);
        }
        show(&pools);
        SUCCESS
    }

    async fn pools(&self, cluster: &Cluster) -> Result<Vec<KuryrPortPool>, Failure> {
        let mut pools: Vec<KuryrPortPool> = cluster.list().await?;
        if pools.is_empty() {
            return Err(
                "There are no pools. They need [kubernetes] vif_pool_driver = neutron for kuryr-controller, and \
                        with a network for each namespace, a pod."
                    .into(),
            );
        }
        if let Some(node) = self.node.iter().find(|node| pools.iter().all(|pool| pool.spec.node_name != **node)) {
            return Err(format!("Node {node:?} has no pool. `kubectl get kuryrnodes` lists those that can.").into());
        }
        pools.retain(|pool| self.node.is_empty() || self.node.iter().any(|node| pool.spec.node_name == *node));
        if let Some(name) = self.pool.iter().find(|name| pools.iter().all(|pool| pool.name() != *name)) {
            return Err(format!("There is no pool {name:?} on these nodes. See `kuryrctl pool list`.").into());
        }
        pools.retain(|pool| self.pool.is_empty() || self.pool.iter().any(|name| name == pool.name()));
        if !matches!(self.action, Action::List) {
            pools.retain(|pool| pool.status.summary.ending != Some(true));
        }
        if pools.is_empty() {
            return Err("These pools are ending, and take no requests. See `kuryrctl pool list`.".into());
        }
        Ok(pools)
    }

    async fn request(
        &self,
        cluster: &Cluster,
        request: impl Fn(&KuryrPortPool) -> Option<Request>,
    ) -> Result<(), Failure> {
        for pool in self.pools(cluster).await? {
            let patch = Patch::Merge(json!({"spec": {"request": request(&pool)}}));
            cluster.patch::<KuryrPortPool>(&pool.key(), patch).await?;
        }
        Ok(())
    }

    async fn wait(&self, cluster: &Cluster, timeout: Duration) -> Outcome {
        let mut shown = Progress::default();
        let began = Instant::now();
        let mut last_shown = None;
        let mut last_change = Instant::now();
        loop {
            let pools = self.pools(cluster).await?;
            let lacking: usize = pools.iter().map(remaining_ports).sum();
            let error = pools.iter().find_map(|pool| pool.status.summary.error.as_deref()).unwrap_or_default();
            let progress = format!("{} to go. {error}", counted(lacking, "port"));
            if last_shown.replace(progress.clone()).as_ref() != Some(&progress) {
                last_change = Instant::now();
                shown.show(progress);
            }
            let outcome = if lacking == 0 {
                SUCCESS
            } else if last_change.elapsed() > STALL_TIMEOUT
                && pools.iter().all(|pool| remaining_ports(pool) == 0 || has_stopped_growing(pool))
            {
                Err("The pools grow no further. Check that kuryr-controller runs, and then ports_pool_max, the port \
                     quota and the subnet's free addresses."
                    .into())
            } else if began.elapsed() > timeout {
                Err("Gave up waiting; the request still holds. See `kubectl describe kuryrportpools`.".into())
            } else {
                sleep(Duration::from_millis(500)).await;
                continue;
            };
            show(&pools);
            return outcome;
        }
    }
}

fn remaining_ports(pool: &KuryrPortPool) -> usize {
    let summary = &pool.status.summary;
    let ready = summary.ready.unwrap_or(0);
    let in_use = summary.in_use.unwrap_or(0);
    match pool.spec.request.as_deref() {
        Some(Request { drain: true, .. }) => pool.spec.ports.len().saturating_sub(in_use).max(summary.idle()),
        Some(Request { total, .. }) => total.saturating_sub(ready + in_use),
        None => 0,
    }
}

fn has_stopped_growing(pool: &KuryrPortPool) -> bool {
    pool.spec.request.as_ref().is_some_and(|request| !request.drain)
        && pool.status.summary.ready >= pool.status.summary.wanted
        && pool.status.summary.unchecked.unwrap_or(0) == 0
}

fn show(pools: &[KuryrPortPool]) {
    let row = |pool: &KuryrPortPool| {
        let summary = &pool.status.summary;
        let request = pool.spec.request.as_ref().filter(|request| request.until > clock::now());
        let request =
            request.map(|it| format!("{} until {:.0}", if it.drain { "drained" } else { "filled" }, it.until));
        let ending = (summary.ending == Some(true)).then(|| "goes with its last pod".into());
        let unchecked = summary.unchecked.filter(|count| *count > 0).map(|count| format!("{count} more once checked"));
        let note =
            [ending, request, unchecked, summary.error.clone()].into_iter().flatten().collect::<Vec<_>>().join("; ");
        let [ready, wanted, in_use] = [summary.ready, summary.wanted, summary.in_use].map(cell);
        [cell(pool.name()), cell(&pool.spec.node_name), ready, wanted, in_use, cell(note)]
    };
    table("pools", ["POOL", "NODE", "READY", "WANTED", "IN USE", "NOTE"], pools.iter().map(row));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::STORED_POOL;

    #[test]
    fn a_fill_counts_ports_in_use_and_a_drain_counts_those_not_yet_deleted() {
        let mut pool: KuryrPortPool = serde_json::from_str(STORED_POOL).unwrap();
        pool.status.summary.in_use = Some(1);
        assert_eq!((remaining_ports(&pool), has_stopped_growing(&pool)), (28, false));
        pool.spec.request.as_mut().unwrap().drain = true;
        pool.status.summary.ready = Some(0);
        assert_eq!(remaining_ports(&pool), 1);
    }

    #[test]
    fn durations_need_a_unit_and_a_sane_size() {
        assert_eq!(duration("1h30m"), Ok(Duration::from_secs(5400)));
        assert!(["90", "-1h", "99999999h"].into_iter().all(|text| duration(text).is_err()));
    }
}
