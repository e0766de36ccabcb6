//! `kuryrctl status`: shows the whole cluster's network on one screen.

pub mod plan;

use std::collections::{BTreeMap, HashMap};

use futures::{StreamExt, stream};

use self::plan::{ClusterState, Ownership, Stuck};
use super::access::{Kubeconfig, controller_settings, warnings};
use super::doctor::{or_failure, stopped_collector};
use super::output::{cell, findings, heading, is_json, print_line, set_json_key, table, with_spinner};
use super::probe::Prober;
use super::{Outcome, check_outcome, doctor};
use crate::api::findings::{Finding, HealthResponse};
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::neutron::Agent;
use crate::clients::kubernetes::{Cluster, Error};
use crate::clients::openstack::{Neutron, Session};
use crate::config::{ControllerSettings, Sources};
use crate::features::pools::plan::port_state::recount;
use crate::framework::election::{LiveControllers, live_controllers};
use crate::runtime::clock;
use crate::shared::topology::controller::finder::find_defaults;

const MAX_CONCURRENT_PROBES: usize = 128;
const MAX_STUCK_SHOWN: usize = 10;
/// A longer list of names is shown as a count.
const MAX_NAMES_SHOWN: usize = 3;

#[derive(clap::Args)]
#[command(after_help = "Quota needs the controller's kuryr.conf. Exit code: 3 if something fails or is stuck.")]
pub struct Status {
    #[command(flatten)]
    sources: Sources,
    #[command(flatten)]
    kubeconfig: Kubeconfig,
}

impl Status {
    pub async fn run(&self) -> Outcome {
        let cluster = self.kubeconfig.connect(&self.sources).await?;
        let prober = Prober::new()?;
        let settings = controller_settings(&self.sources);
        let wants_balancers = settings.as_ref().is_ok_and(|it| it.services.enabled);
        let gather = async {
            tokio::join!(
                live_controllers(&cluster),
                fetch_state(&cluster, &prober, wants_balancers),
                check_cloud(&cluster, &settings)
            )
        };
        let (controllers, state, (cloud_findings, agents)) = with_spinner("Looking at the cluster", gather).await;
        let state = match state {
            Err(Error::Forbidden(cause)) => Err(format!("{cause}. Pass an administrator's --kubeconfig"))?,
            state => state?,
        };
        let sections = state.sections();
        let LiveControllers { leader, members } = controllers?;
        let owners = state.owners(&members);
        set_json_key("leader", &leader);
        set_json_key(
            "counts",
            BTreeMap::from_iter(
                sections.iter().map(|section| (section.finding.subject.to_lowercase(), &section.counts)),
            ),
        );

        let mut lines = vec![plan::controllers(leader, &members)];
        if let Ok(settings) = settings {
            let own = prober.probe_local(settings.ports.health.value).await;
            lines.extend(
                (own != HealthResponse::Down).then(|| own.into_local_finding("Controller here", "kuryr-controller")),
            );
        }
        lines.extend(sections.iter().map(|section| section.finding.clone()));
        let reported = state.nodes.into_iter().filter_map(|(node, kuryr_node, _)| Some((node, kuryr_node?)));
        let (nodes, kuryr_nodes): (Vec<_>, Vec<_>) = reported.unzip();
        lines.extend(
            doctor::plan::hosts(&nodes, &kuryr_nodes, &agents)
                .into_iter()
                .filter(Finding::has_failed)
                .chain(cloud_findings),
        );
        findings("summary", &lines);
        show_owners(&owners);
        show_stuck(&Vec::from_iter(sections.iter().flat_map(|section| &section.stuck)));
        check_outcome(!lines.iter().any(Finding::has_failed))
    }
}

async fn fetch_state(cluster: &Cluster, prober: &Prober, wants_balancers: bool) -> Result<ClusterState, Error> {
    let (nodes, kuryr_nodes): (Vec<Node>, Vec<KuryrNode>) =
        tokio::try_join!(cluster.list(), cluster.list_if_defined())?;
    let kuryr_nodes = HashMap::<_, _>::from_iter(kuryr_nodes.into_iter().map(|it| (it.name().to_owned(), it)));
    let probe = async |node: Node| {
        let kuryr_node = kuryr_nodes.get(&node.key().name).cloned();
        let answer = prober.probe_daemon(node.addresses.first(), kuryr_node.as_ref(), "ready").await;
        (node, kuryr_node, answer)
    };
    let nodes = stream::iter(nodes).map(probe).buffered(MAX_CONCURRENT_PROBES).collect().await;
    let (pods, services, policies) = tokio::try_join!(cluster.list(), cluster.list(), cluster.list())?;
    let (ports, mut pools, balancers, kuryr_policies) = tokio::try_join!(
        cluster.list_if_defined(),
        cluster.list_if_defined(),
        cluster.list_if_defined(),
        cluster.list_if_defined()
    )?;
    recount(&mut pools, &ports);
    let kuryr_ingresses = cluster.list_if_defined().await?;
    let warnings = warnings(cluster, "").await;
    Ok(ClusterState {
        now: clock::now(),
        wants_balancers,
        balancer_use: cluster.list_if_defined::<KuryrCluster>().await?.pop().map(|it| it.spec.load_balancers),
        nodes,
        pods,
        ports,
        pools,
        services,
        balancers,
        kuryr_ingresses,
        policies,
        kuryr_policies,
        warnings,
    })
}

/// Returns the findings about OpenStack, and Neutron's agents if this user may list them.
async fn check_cloud(cluster: &Cluster, settings: &Result<ControllerSettings, Finding>) -> (Vec<Finding>, Vec<Agent>) {
    let (settings, mut agents) = match settings {
        Ok(settings) => (settings, Vec::new()),
        Err(why) => return (vec![why.clone()], Vec::new()),
    };
    let check = async {
        let session = Session::new(settings.cloud.clone())?;
        let defaults = find_defaults(&session, &settings.pods).await?;
        let neutron = Neutron::new(session);
        let project = defaults.project.as_ref();
        agents = neutron.list(&[]).await.unwrap_or_default();
        let (quotas, subnets) = tokio::join!(neutron.quotas(project), neutron.ip_availabilities(&defaults));
        let quotas = or_failure("Quota", quotas.map(|rooms| doctor::plan::quotas(&rooms, project, settings)));
        let addresses = or_failure("Addresses", subnets.map(|subnets| doctor::plan::addresses(&subnets)));
        Ok([quotas, addresses, Vec::from_iter(stopped_collector(settings, cluster, &neutron, project).await)].concat())
    };
    (or_failure("OpenStack", check.await), agents)
}

fn show_owners(owners: &[Ownership]) {
    if !owners.is_empty() {
        heading("Active controllers");
    }
    let some = |names: &[String]| match names.len() {
        0 if !is_json() => cell("none"),
        count if !is_json() && count > MAX_NAMES_SHOWN => cell(format!("{count} in all")),
        _ => cell(names),
    };
    let row = |it: &Ownership| {
        let neutron = cell(it.calls.neutron);
        let octavia = cell(it.calls.octavia);
        [cell(&it.host), cell(it.is_lead), some(&it.nodes), some(&it.services), some(&it.classes), neutron, octavia]
    };
    let head = ["CONTROLLER", "LEAD", "NODES", "SERVICES", "INGRESS CLASSES", "NEUTRON CALLS", "OCTAVIA CALLS"];
    table("members", head, owners.iter().map(row));
}

fn show_stuck(stuck: &[&Stuck]) {
    let shown = if is_json() { stuck.len() } else { MAX_STUCK_SHOWN };
    if !stuck.is_empty() {
        heading("Stuck");
    }
    table(
        "stuck",
        ["KIND", "NAME", "CAUSE"],
        stuck.iter().take(shown).map(|it| [cell(it.kind), cell(&it.name), cell(&it.cause)]),
    );
    if stuck.len() > shown {
        print_line(format!("There are {} more, which `-o json` lists.", stuck.len() - shown));
    }
    if let Some(Stuck { kind, name, .. }) = stuck.iter().find(|it| it.name.contains('/')) {
        print_line(format!("\nLook closer with `kuryrctl explain {kind} {name}`."));
    }
}
