//! `kuryrctl uninstall`: OpenStack first and the records last, so that a run that fails can be repeated.

use std::collections::HashSet;
use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::time::Duration;

use kube::api::Patch;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::deputy::{Access, Deputy, Inventory, tally};
use super::output::{Progress, is_json, say, text};
use super::{Failure, Outcome, YES};
use crate::estate::{self, stranded};
use crate::kubernetes::{Cluster, Error, Object};
use crate::model::further::{STATUS_ANNOTATION, network_status};
use crate::model::ingress::{Ingress, Route};
use crate::model::kuryr_group::KuryrSecurityGroup;
use crate::model::kuryr_ingress::{self, KuryrIngress};
use crate::model::kuryr_node::{KuryrNode, KuryrNodeSpec, UplinkReport};
use crate::model::pod::{INTERFACES_ANNOTATION, Pod};
use crate::model::policy::NetworkPolicy;
use crate::model::{ObjectKey, kuryr_balancer, kuryr_network, kuryr_policy, kuryr_port, pod, pool, service};
use crate::plan::estate::counter::OPENSTACK_IS_AHEAD;
use crate::plan::estate::{Census, Kind};
use crate::plan::findings::{counted, listed};
use crate::plan::ingress::status::{of_other_ingress, of_route};
use crate::plan::uplink::LINK;

/// With no progress. Octavia takes its time over a balancer.
const OCTAVIA_PATIENCE: Duration = Duration::from_secs(300);
const NEUTRON_PATIENCE: Duration = Duration::from_secs(10);
/// It may first wait 15 s for OVN to bind the port that we have deleted.
const DAEMON_PATIENCE: Duration = Duration::from_secs(40);
const PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Uninstall {
    #[command(flatten)]
    access: Access,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

impl Uninstall {
    pub async fn run(&self) -> Outcome {
        if is_json() && !self.yes {
            return Err("With -o json nobody can be asked. Add --yes".into());
        }
        let deputy = self.access.open().await?;
        let Inventory { items, census, .. } = deputy.inventory().await?;
        if let Some(stranded) = stranded(&census).next() {
            return Err(stranded.into());
        }
        if deputy.estate().counters().await?.counters.is_openstack_ahead() {
            return Err(OPENSTACK_IS_AHEAD.into());
        }
        if let Some(record) = census.ingress_records.iter().find(|record| record.spec.existing_balancer.is_some()) {
            let cure = "Delete the class first, while kuryr-controller runs";
            return Err(
                format!("IngressClass {} has added to a load balancer that is not ours. {cure}", record.key()).into()
            );
        }
        say(format!("Cluster {} has {} in OpenStack.", deputy.cluster_id, tally(items.iter())));
        say(format!("All that is deleted, and {} will have no network.", counted(census.records.len(), "pod")));
        say("A Python controller must be stopped first, or it makes all of that again.");
        if !self.yes {
            // Nobody should have to confirm what is then refused. The Lease is not held while we wait for the answer.
            deputy.alone(async { Ok(()) }).await?;
            text("Type `uninstall` to go on: ");
            let mut answer = String::new();
            io::stdin().lock().take(100).read_line(&mut answer)?;
            if answer.trim() != "uninstall" {
                return Err("Nothing is deleted".into());
            }
        }
        let removal = async {
            delete_idle_python_ports(&deputy).await?;
            let census = empty_openstack(&deputy).await?;
            deputy.estate().remove_counters().await?;
            Ok(empty_kubernetes(&deputy.cluster, &census).await?)
        };
        deputy.alone(removal).await?;
        await_nodes(&deputy.cluster).await?;
        say(
            "Kuryr has left the cluster. Delete the pods that it served, which takes its daemons and its plugin. Then run \
             `kuryrctl manifests | kubectl delete -f -`, and purge its packages.",
        );
        YES
    }
}

/// These go first, since only the rest shows that this cluster had the Python Kuryr.
async fn delete_idle_python_ports(deputy: &Deputy) -> Result<(), Failure> {
    let Inventory { items, holdings, .. } = deputy.inventory().await?;
    for item in items.iter().filter(|item| item.is_left_by_python()) {
        if holdings.ports.iter().any(|port| port.id == item.id && port.is_active()) {
            let cause = "has no mark, no record names it and it is ACTIVE, so it stays";
            say(format!("Port {} {cause}. If it is this cluster's, delete it by hand.", item.id));
        } else {
            deputy.estate().delete(item).await?;
            say(item.fate());
        }
    }
    Ok(())
}

/// One kind after another, since each keeps the next from going.
async fn empty_openstack(deputy: &Deputy) -> Result<Census, Failure> {
    let (mut fewest, mut since, mut kept) = (usize::MAX, Instant::now(), HashSet::new());
    let mut progress = Progress::default();
    loop {
        let Inventory { mut items, census, holdings } = deputy.inventory().await?;
        items.retain(|item| !kept.contains(&item.id) && !item.is_left_by_python());
        let Some(kind) = items.first().map(|item| item.kind) else { return Ok(census) };
        if items.len() < fewest {
            (fewest, since) = (items.len(), Instant::now());
        }
        progress.show(format!("Still there: {}", tally(items.iter())));
        let mut trouble = None;
        for item in items.iter().filter(|item| item.kind == kind) {
            if holdings.balancers.iter().any(|it| it.id == item.id && it.state.is_pending()) {
                trouble = Some(format!("Octavia is still busy with {item}."));
                continue;
            }
            if holdings.is_on_a_listener(&item.id) {
                say(format!(
                    "The {item} stays, since a listener of another load balancer has it. Delete both by hand."
                ));
                kept.insert(item.id.clone());
                continue;
            }
            match deputy.estate().delete(item).await {
                Ok(()) => say(item.fate()),
                Err(estate::Error::InUse(in_use)) => {
                    say(format!("{in_use} Then delete the network by hand."));
                    kept.insert(item.id.clone());
                }
                Err(error) => trouble = Some(format!("Cannot delete {item}. {error}")),
            }
        }
        let patience = if kind == Kind::Balancer { OCTAVIA_PATIENCE } else { NEUTRON_PATIENCE };
        if let Some(trouble) = trouble.filter(|_| since.elapsed() > patience) {
            return Err(format!("{trouble} Then run this again; the records are kept until then").into());
        }
        sleep(PAUSE).await;
    }
}

/// A daemon that is removed too soon leaves the node's link, routes and firewall behind.
async fn await_nodes(cluster: &Cluster) -> Result<(), Error> {
    let (began, mut progress) = (Instant::now(), Progress::default());
    loop {
        let mut nodes: Vec<KuryrNode> = cluster.list_if_defined().await?;
        nodes.retain(|node| node.spec.disconnected && node.status.uplink != UplinkReport::default());
        let names = listed(nodes.iter().map(KuryrNode::name));
        if nodes.is_empty() {
            return Ok(());
        } else if began.elapsed() > DAEMON_PATIENCE {
            say(format!(
                "The link {LINK} is still on {names}. It goes when kuryr-daemon next runs there, or at a reboot."
            ));
            return Ok(());
        }
        progress.show(format!("Still on the pod network: {names}"));
        sleep(PAUSE).await;
    }
}

async fn empty_kubernetes(cluster: &Cluster, census: &Census) -> Result<(), Error> {
    for node in census.nodes.iter().filter(|node| node.spec.uplink.is_some()) {
        let changes = Patch::Merge(KuryrNodeSpec::with_uplink(None));
        unless_gone(cluster.patch::<KuryrNode>(&ObjectKey::of(&node.metadata), changes).await)?;
    }
    for service in &census.services {
        let record = census.balancers.iter().find(|record| record.key() == service.key());
        if record
            .and_then(|it| it.status.public_ip.as_ref())
            .is_some_and(|ip| service.published == [ip.ip_addr.to_string()])
        {
            unless_gone(cluster.update_status(&**service, json!({"loadBalancer": {"ingress": null}})).await)?;
        }
        unless_gone(cluster.remove_finalizer(&**service, service::INHERITED_FINALIZER).await)?;
    }
    for pod in &census.pods {
        if pod.annotation(INTERFACES_ANNOTATION).is_some() {
            let mut changes = json!({"metadata": {"annotations": {INTERFACES_ANNOTATION: null}}});
            // On any other pod it is Multus's.
            if census.records.iter().any(|record| record.is_for(pod) && network_status(record).is_some()) {
                changes["metadata"]["annotations"][STATUS_ANNOTATION] = json!(null);
            }
            unless_gone(cluster.patch::<Pod>(&pod.key(), Patch::Merge(changes)).await)?;
        }
        unless_gone(cluster.remove_finalizer(&**pod, pod::INHERITED_FINALIZER).await)?;
    }
    for policy in cluster.list::<NetworkPolicy>().await? {
        unless_gone(cluster.remove_finalizer(&policy, kuryr_policy::FINALIZER).await)?;
    }
    forget_ingresses(cluster, &census.ingress_records).await?;
    for report in cluster.list_if_defined::<KuryrSecurityGroup>().await? {
        cluster.delete(&report).await?;
    }
    let_go(cluster, &census.balancers, kuryr_balancer::FINALIZER).await?;
    let_go(cluster, &census.records, kuryr_port::FINALIZER).await?;
    let_go(cluster, &census.pools, pool::FINALIZER).await?;
    let_go(cluster, &census.networks, kuryr_network::FINALIZER).await?;
    let_go(cluster, &census.policy_records, kuryr_policy::FINALIZER).await
}

async fn forget_ingresses(cluster: &Cluster, records: &[Arc<KuryrIngress>]) -> Result<(), Error> {
    for (class, address) in records.iter().filter_map(|record| Some((record.key().name, record.status.address?))) {
        for ingress in cluster.list::<Ingress>().await? {
            if let Some(status) = of_other_ingress(&ingress, address) {
                unless_gone(cluster.update_status(&ingress, status).await)?;
            }
        }
        for route in cluster.list_if_defined::<Route>().await? {
            if let Some(status) = of_route(&route, &class, None) {
                unless_gone(cluster.update_status(&route, status).await)?;
            }
        }
    }
    let_go(cluster, records, kuryr_ingress::FINALIZER).await
}

pub(super) async fn let_go<K: Object>(cluster: &Cluster, records: &[Arc<K>], finalizer: &str) -> Result<(), Error> {
    for record in records {
        unless_gone(cluster.let_go(&**record, finalizer).await)?;
    }
    Ok(())
}

pub(super) fn unless_gone<T>(outcome: Result<T, Error>) -> Result<(), Error> {
    match outcome {
        Ok(_) | Err(Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}
