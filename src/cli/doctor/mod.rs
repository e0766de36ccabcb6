//! `kuryrctl doctor`: checks what this machine's services depend on, with their own settings and credentials.

mod api_server;
mod cloud;
mod cluster;
mod files;
mod node;
pub mod plan;
mod provider;
pub mod rights;

use std::path::Path;

pub use self::cloud::{or_failure, stopped_collector};
use super::output::{findings, heading, print_line, with_spinner};
use super::probe::Prober;
use super::{Outcome, check_outcome, status};
use crate::api::findings::{Finding, HealthResponse, Verdict, counted};
use crate::clients::kubernetes::Cluster;
use crate::cni::DEFAULT_RUN_DIR;
use crate::config;
use crate::config::{ControllerSettings, DaemonSettings, Examination, Role, Sources};
use crate::daemon::identity::take_kubelets_node_name;
use crate::framework::election::live_controllers;

#[derive(clap::Args)]
#[command(after_help = "Run it as root, on the controller's machine and on a node. Exit code: 3 if a check fails.")]
pub struct Doctor {
    #[command(flatten)]
    sources: Sources,
    /// The service to check for [default: those that kuryr.conf is meant for]
    #[arg(long, value_enum)]
    role: Option<Role>,
    /// Exit with 3 on a warning too
    #[arg(long)]
    strict: bool,
}

impl Doctor {
    pub async fn run(&self) -> Outcome {
        let prober = Prober::new()?;
        let mut all = Vec::new();
        let mut show = |role: Role, found: Vec<Finding>| {
            heading(role.program());
            findings(role.program().trim_start_matches("kuryr-"), &found);
            all.extend(found);
        };
        match config::examine(&self.sources, self.role, Path::new(DEFAULT_RUN_DIR).exists()) {
            Err(problem) => {
                show(self.role.unwrap_or(Role::Controller), vec![Verdict::Failed.on("kuryr.conf", problem)])
            }
            Ok(Examination { files, controller, daemon }) => {
                if let Some((settings, report)) = controller {
                    let mut found = files::check(&files, &report, Role::Controller);
                    if let Some(settings) = settings {
                        with_spinner("Checking the controller", check_controller(&settings, &prober, &mut found)).await;
                    }
                    show(Role::Controller, found);
                }
                if let Some((settings, report)) = daemon {
                    let mut found = files::check(&files, &report, Role::Daemon);
                    if let Some(settings) = settings {
                        with_spinner("Checking this node", check_daemon(settings, &prober, &mut found)).await;
                    }
                    show(Role::Daemon, found);
                }
            }
        }
        let [failures, warnings] =
            [Verdict::Failed, Verdict::Warning].map(|it| all.iter().filter(|one| one.verdict == it).count());
        print_line(format!("\n{}, {}.", counted(failures, "failure"), counted(warnings, "warning")));
        check_outcome(failures == 0 && (warnings == 0 || !self.strict))
    }
}

async fn check_controller(settings: &ControllerSettings, prober: &Prober, found: &mut Vec<Finding>) {
    let cluster = cluster::check(&settings.kubernetes, Role::Controller, "`kuryrctl bootstrap --renew`", found).await;
    cloud::check(settings, cluster.as_ref(), found).await;
    if let Some(cluster) = &cluster {
        found.extend(api_server::check(cluster, prober).await);
    }
    let own = prober.probe_local(settings.ports.health.value).await;
    let controllers = if let Some(cluster) = &cluster { live_controllers(cluster).await.ok() } else { None };
    let has_leader = controllers.as_ref().is_some_and(|it| it.leader.is_some());
    // A controller that is down here is no failure while another leads, because these settings may be for another
    // machine.
    if own != HealthResponse::Down || !has_leader {
        found.push(own.clone().into_local_finding("Service", Role::Controller.program()));
    }
    found.extend(
        controllers
            .filter(|_| own != HealthResponse::Down || has_leader)
            .map(|it| status::plan::controllers(it.leader, &it.members)),
    );
}

async fn check_daemon(mut settings: DaemonSettings, prober: &Prober, found: &mut Vec<Finding>) {
    // Credentials that cannot be read are reported below.
    if let Ok(cluster) = Cluster::new(&settings.kubernetes).await
        && let Err(problem) = take_kubelets_node_name(&mut settings, &cluster).await
    {
        found.push(Verdict::Failed.on("Node", problem));
    }
    let settings = &settings;
    let renewal = format!("`kuryrctl bootstrap --node {}`", settings.node_name.value);
    if api_server::is_here_without_a_node(settings).await {
        found.push(node::socket_hooks(settings, None));
    } else {
        let cluster = cluster::check(&settings.kubernetes, Role::Daemon, &renewal, found).await;
        node::check(settings, cluster.as_ref(), found).await;
    }
    found.push(
        prober.probe_local(settings.ports.health.value).await.into_local_finding("Service", Role::Daemon.program()),
    );
}
