//! `kuryr-controller`, which makes OpenStack match Kubernetes. It is the only service with OpenStack credentials.
//!
//! This file runs the election, and switches between standing by and being active. `startup` builds the context that
//! the reconcilers share, `watches` fills its caches, and `reconcilers` runs each feature's `controller` half while
//! this controller is active. `reloadable` holds what a reload can change. `accounts`, `config_warnings` and `gauges`
//! are tasks of the leader that belong to no feature.

mod accounts;
mod config_warnings;
mod gauges;
mod reconcilers;
mod reloadable;
mod startup;
mod watches;

use std::cell::OnceCell;
use std::ffi::OsString;

use futures::future::LocalBoxFuture;
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::reloadable::Reloadable;
use self::startup::build_context;
use self::watches::{run_watches, wait_for_caches};
use crate::api::digest;
use crate::api::membership::{Assignment, CallLimits};
use crate::config;
use crate::config::{ControllerSettings, LoadError, Loaded, Logging, StoredSecrets, load_controller};
use crate::features::services::controller::{admission, proxy};
use crate::framework::election::{ActiveGroup, Worker};
use crate::framework::election::{Election, Interrupted};
use crate::framework::woken::when_woken;
use crate::runtime::{Failure, Health, Process, Scrapes, Service, Transport};
use crate::shared::context::Context;

impl Service for ControllerSettings {
    const NAME: &str = "kuryr-controller";

    fn load(args: &[OsString], secrets: &StoredSecrets) -> Result<Loaded<Self>, LoadError> {
        load_controller(args, secrets)
    }

    fn logging(&self) -> &Logging {
        &self.logging
    }

    fn ports(&self) -> &config::ListenPorts {
        &self.ports
    }

    async fn run(self, process: Process<Self>) -> Result<(), Failure> {
        run(self, process, Transport::Network).await
    }
}

/// Runs the controller until `process` is told to stop.
///
/// The future is boxed so that its code is compiled once, here, and not again in each program and test that calls it.
pub fn run(
    settings: ControllerSettings,
    process: Process<ControllerSettings>,
    transport: Transport,
) -> LocalBoxFuture<'static, Result<(), Failure>> {
    let Process { health, stopping, scrapes, reloads, .. } = process;
    Box::pin(async move {
        let reloadable = Reloadable::new(&settings, transport).await?;
        let context = OnceCell::new();
        gauges::reset_for_standby();
        let work = async {
            let Some(built) = stopping.run_until_cancelled(build_context(settings, &reloadable, &health)).await else {
                return Ok(());
            };
            let built = built?;
            let context = context.get_or_init(|| built);
            tokio::select! {
                () = serve_while_elected(context, &health, &stopping, &scrapes) => Ok(()),
                never = when_woken(context.topology.run_refresh(&context.wakeups, &health)) => match never {},
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = reloads.run(async |settings| reloadable.reload(settings, context.get()).await) => match never {},
            never = when_woken(reloadable.cluster.run_token_renewal()) => match never {},
            never = when_woken(reloadable.cluster.run_expiry_gauge(&scrapes)) => match never {},
        }
    })
}

/// Stands by until this controller is elected, and then runs the reconcilers. It stands by again whenever it loses the
/// Lease, and returns when the process stops.
async fn serve_while_elected(context: &Context, health: &Health, stopping: &CancellationToken, scrapes: &Scrapes) {
    let settings = &context.settings;
    let shards = &context.shards;
    let election = Election::new(&context.clients.kubernetes, health, Some(settings.ports.health.value));
    let group = settings.all_active.then(|| ActiveGroup::new(&election, shards, shared_settings_digest(context)));
    // A standby still reads the topology from OpenStack. If all controllers are active, the members divide the limit on
    // calls among themselves, so a standby is assigned no part of it.
    let idle = Assignment::of([], if settings.all_active { CallLimits::default() } else { CallLimits::TOTAL });
    shards.set_assignment(&idle);
    while let Some(outcome) = stopping.run_until_cancelled(stand_by(context, &election, group.as_ref(), health)).await {
        if outcome.is_ok() {
            let work = Box::pin(async {
                tokio::select! {
                    () = when_woken(reconcilers::serve(context, health, stopping, scrapes)) => {}
                    never = when_woken(shards.as_leader(accounts::run_background_tasks(context))) => match never {},
                    never = when_woken(shards.as_leader(admission::run_address_publisher(context))) => match never {},
                    never = when_woken(shards.as_leader(proxy::run_publisher(context))) => match never {},
                }
            });
            let ended = if let Some(group) = &group {
                info!("Active as {}", election.identity());
                group.while_member(work).await
            } else {
                info!("Leading as {}", election.identity());
                shards.set_assignment(&Assignment::everything());
                election.while_leading(work).await
            };
            if ended.is_some() {
                break;
            }
            shards.set_assignment(&idle);
            warn!("The Lease was not renewed in time, so this controller has stopped writing and stands by");
            health.serving("Standing by".into());
            gauges::reset_for_standby();
        }
        context.caches.invalidate().await;
    }
    match &group {
        Some(group) => group.leave().await,
        None => election.release().await,
    }
}

/// Returns a digest of the settings that all active controllers must share. Controllers that differ in these would undo
/// each other's work, or wait for work that is never done.
fn shared_settings_digest(Context { settings, clients, topology, .. }: &Context) -> String {
    let ControllerSettings { services, ingress, pods, drivers, projects, grants, .. } = &**settings;
    let balancers = &services.balancers;
    let features = [settings.enforce_policies, settings.pools.enabled, pods.per_namespace];
    let of_services = (services.enabled, services.connect_nodes, services.kube_proxy, &services.subnets.value);
    let of_balancers = (&balancers.provider.value, balancers.algorithm.value, balancers.members_on_own_subnet);
    let of_ingress =
        (ingress.enabled, &ingress.provider, &ingress.subnet.value, &ingress.main_class, &ingress.balancer);
    let of_pods = format!("{:?}", (&pods.node_subnets.value, drivers, projects, grants));
    digest(&json!([*clients.cluster_id, topology.digest, features, of_services, of_balancers, of_ingress, of_pods]))
}

/// Keeps the caches current until this controller wins the Lease or joins the active controllers. It competes only once
/// its caches are filled, so that a controller that is ready wins over one that is still listing.
async fn stand_by(
    context: &Context,
    election: &Election,
    group: Option<&ActiveGroup<'_>>,
    health: &Health,
) -> Result<(), Interrupted> {
    let campaign = async {
        wait_for_caches(context).await;
        let standing_by = |leader: &str| health.serving(format!("Standing by; {leader:.200} leads"));
        match group {
            Some(group) => group.join(standing_by).await,
            None => election.acquire(standing_by).await,
        }
    };
    tokio::select! {
        outcome = campaign => outcome,
        never = when_woken(run_watches(context, health, None)) => match never {},
    }
}
