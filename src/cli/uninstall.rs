//! `kuryrctl uninstall`: deletes the cluster's OpenStack resources, and then Kuryr's custom resources. That order lets
//! a failed run be repeated.

use std::collections::HashSet;
use std::io;
use std::io::{BufRead, Read};
use std::sync::Arc;
use std::time::Duration;

use kube::api::Patch;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::admin_context::{AdminArgs, AdminContext, InventorySnapshot, count_by_kind};
use super::bootstrap::removal::Bootstrapped;
use super::output::{Progress, is_json, print_line, text};
use super::{Failure, Outcome, SUCCESS};
use crate::api::findings::{counted, listed};
use crate::api::ingress::{Ingress, Route};
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::kuryr_node::{KuryrNode, KuryrNodeSpec, NodeInterfaceReport};
use crate::api::kuryr_security_group::KuryrSecurityGroup;
use crate::api::network_attachment::{STATUS_ANNOTATION, network_status};
use crate::api::network_policy::NetworkPolicy;
use crate::api::pod::{INTERFACES_ANNOTATION, Pod};
use crate::api::restore_counter::CounterLease;
use crate::api::{
    ObjectKey, kuryr_ingress, kuryr_load_balancer, kuryr_network, kuryr_network_policy, kuryr_port, kuryr_port_pool,
    pod, service,
};
use crate::clients::kubernetes::{Cluster, Error, Object};
use crate::clients::openstack;
use crate::clients::openstack::{Neutron, Session};
use crate::features::ingress::plan::status::{cleared_ingress_status, route_status};
use crate::features::node_network::plan::LINK;
use crate::gc::inventory;
use crate::gc::inventory::namespace_gone_errors;
use crate::gc::plan::{Kind, KubernetesObjects};
use crate::shared::restore_counter::plan::OPENSTACK_IS_AHEAD;
use crate::shared::topology::controller::finder::find_defaults;

/// How long a deletion may go without progress. Octavia needs much longer than Neutron.
const OCTAVIA_TIMEOUT: Duration = Duration::from_secs(300);
const NEUTRON_TIMEOUT: Duration = Duration::from_secs(10);
/// A daemon may first wait 15 s for OVN to bind the port that we have deleted.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(40);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Uninstall {
    #[command(flatten)]
    access: AdminArgs,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    /// Also delete the networks, the router and the security group that `bootstrap` created
    #[arg(long)]
    all: bool,
}

impl Uninstall {
    pub async fn run(&self) -> Outcome {
        if is_json() && !self.yes {
            return Err("With -o json nobody can be asked. Add --yes".into());
        }
        let (settings, cluster) = self.access.load().await?;
        let session = Session::new(settings.cloud.clone())?;
        let neutron = Neutron::new(session.clone());
        let bootstrapped = match self.all {
            true => {
                let project = session.account().find_project(&settings.pods.project).await?;
                let id = cluster.id(settings.cluster_id.as_deref()).await?;
                Some(Bootstrapped::find(&neutron, project.as_ref(), &id).await?)
            }
            false => None,
        };
        // An earlier run may have deleted a subnet or group that kuryr.conf names. It has deleted the counter before.
        let is_resumed = self.all
            && matches!(find_defaults(&session, &settings.pods).await, Err(openstack::Error::Config(_)))
            && cluster.get::<CounterLease>(&CounterLease::key()).await?.is_none();
        if let Some(names) = bootstrapped.as_ref().map(Bootstrapped::names).filter(|names| !names.is_empty()) {
            print_line(format!("What bootstrap created is deleted too: {}.", listed(names)));
        }
        if is_resumed {
            self.confirm()?;
        } else {
            self.remove_controllers_resources().await?;
        }
        if let Some(bootstrapped) = bootstrapped {
            bootstrapped.delete(&neutron, print_line).await?;
        }
        print_line(
            "Kuryr has left the cluster. Delete the pods that it served, which takes its daemons and its plugin. Then run \
             `kuryrctl manifests | kubectl delete -f -`, and purge its packages.",
        );
        SUCCESS
    }

    fn confirm(&self) -> Result<(), Failure> {
        if !self.yes {
            text("Type `uninstall` to go on: ");
            let mut answer = String::new();
            io::stdin().lock().take(100).read_line(&mut answer)?;
            if answer.trim() != "uninstall" {
                return Err("Nothing is deleted".into());
            }
        }
        Ok(())
    }

    async fn remove_controllers_resources(&self) -> Result<(), Failure> {
        let admin = self.access.open().await?;
        let InventorySnapshot { items, objects, .. } = admin.fetch_inventory().await?;
        if let Some(stranded) = namespace_gone_errors(&objects).next() {
            return Err(stranded.into());
        }
        if admin.inventory().counters().await?.counters.is_openstack_ahead() {
            return Err(OPENSTACK_IS_AHEAD.into());
        }
        if let Some(kuryr_ingress) = objects.kuryr_ingresses.iter().find(|it| it.spec.existing_balancer.is_some()) {
            let remedy = "Delete the class first, while kuryr-controller runs";
            return Err(format!(
                "IngressClass {} has added to a load balancer that is not ours. {remedy}",
                kuryr_ingress.key()
            )
            .into());
        }
        print_line(format!("Cluster {} has {} in OpenStack.", admin.cluster_id, count_by_kind(items.iter())));
        print_line(format!(
            "All that is deleted, and {} will have no network.",
            counted(objects.kuryr_ports.len(), "pod")
        ));
        print_line("A Python controller must be stopped first, or it makes all of that again.");
        if !self.yes {
            // Check first that no controller runs, so that nobody confirms a run that is then refused. The Lease is not
            // held while we wait for the answer.
            admin.with_lease(async { Ok(()) }).await?;
        }
        self.confirm()?;
        let removal = async {
            delete_idle_python_ports(&admin).await?;
            let objects = delete_openstack_resources(&admin).await?;
            admin.inventory().remove_counters().await?;
            Ok(clean_up_kubernetes(&admin.cluster, &objects).await?)
        };
        admin.with_lease(removal).await?;
        Ok(await_nodes(&admin.cluster).await?)
    }
}

/// Deletes the Python Kuryr's idle ports. They go first, because only the other resources prove that this cluster ran
/// the Python Kuryr.
async fn delete_idle_python_ports(admin: &AdminContext) -> Result<(), Failure> {
    let InventorySnapshot { items, resources, .. } = admin.fetch_inventory().await?;
    for item in items.iter().filter(|item| item.is_left_by_python()) {
        if resources.ports.iter().any(|port| port.id == item.id && port.is_active()) {
            let cause = "has no mark, no custom resource names it and it is ACTIVE, so it stays";
            print_line(format!("Port {} {cause}. If it is this cluster's, delete it by hand.", item.id));
        } else {
            admin.inventory().delete(item).await?;
            print_line(item.deletion_message());
        }
    }
    Ok(())
}

/// Deletes the resources one kind at a time, because each kind blocks the deletion of the next.
async fn delete_openstack_resources(admin: &AdminContext) -> Result<KubernetesObjects, Failure> {
    let mut fewest = usize::MAX;
    let mut last_progress = Instant::now();
    let mut kept = HashSet::new();
    let mut progress = Progress::default();
    loop {
        let InventorySnapshot { mut items, objects, resources } = admin.fetch_inventory().await?;
        items.retain(|item| !kept.contains(&item.id) && !item.is_left_by_python());
        let Some(kind) = items.first().map(|item| item.kind) else { return Ok(objects) };
        if items.len() < fewest {
            fewest = items.len();
            last_progress = Instant::now();
        }
        progress.show(format!("Still there: {}", count_by_kind(items.iter())));
        let mut last_error = None;
        for item in items.iter().filter(|item| item.kind == kind) {
            if resources.load_balancers.iter().any(|it| it.id == item.id && it.state.is_pending()) {
                last_error = Some(format!("Octavia is still busy with {item}."));
                continue;
            }
            if resources.is_on_a_listener(&item.id) {
                print_line(format!(
                    "The {item} stays, since a listener of another load balancer has it. Delete both by hand."
                ));
                kept.insert(item.id.clone());
                continue;
            }
            match admin.inventory().delete(item).await {
                Ok(()) => print_line(item.deletion_message()),
                Err(inventory::Error::InUse(in_use)) => {
                    print_line(format!("{in_use} Then delete the network by hand."));
                    kept.insert(item.id.clone());
                }
                Err(error) => last_error = Some(format!("Cannot delete {item}. {error}")),
            }
        }
        let timeout = if kind == Kind::LoadBalancer { OCTAVIA_TIMEOUT } else { NEUTRON_TIMEOUT };
        if let Some(error) = last_error.filter(|_| last_progress.elapsed() > timeout) {
            return Err(format!("{error} Then run this again; the custom resources are kept until then").into());
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Waits for the daemons to remove the nodes' own interfaces. A daemon that is uninstalled too soon would leave the
/// link, its routes and the firewall rules behind.
async fn await_nodes(cluster: &Cluster) -> Result<(), Error> {
    let began = Instant::now();
    let mut progress = Progress::default();
    loop {
        let mut nodes: Vec<KuryrNode> = cluster.list_if_defined().await?;
        nodes.retain(|node| node.spec.disconnected && node.status.node_interface != NodeInterfaceReport::default());
        let names = listed(nodes.iter().map(KuryrNode::name));
        if nodes.is_empty() {
            return Ok(());
        } else if began.elapsed() > DAEMON_TIMEOUT {
            print_line(format!(
                "The link {LINK} is still on {names}. It goes when kuryr-daemon next runs there, or at a reboot."
            ));
            return Ok(());
        }
        progress.show(format!("Still on the pod network: {names}"));
        sleep(POLL_INTERVAL).await;
    }
}

async fn clean_up_kubernetes(cluster: &Cluster, objects: &KubernetesObjects) -> Result<(), Error> {
    detach_socket_hooks(cluster).await?;
    for node in objects.kuryr_nodes.iter().filter(|node| node.spec.node_interface.is_some()) {
        let changes = Patch::Merge(KuryrNodeSpec::with_node_interface(None));
        ignore_not_found(cluster.patch::<KuryrNode>(&ObjectKey::of(&node.metadata), changes).await)?;
    }
    for service in &objects.services {
        let load_balancer = objects.kuryr_load_balancers.iter().find(|it| it.key() == service.key());
        if load_balancer
            .and_then(|it| it.status.public_ip.as_ref())
            .is_some_and(|ip| service.published == [ip.ip_addr.to_string()])
        {
            ignore_not_found(cluster.update_status(&**service, json!({"loadBalancer": {"ingress": null}})).await)?;
        }
        ignore_not_found(cluster.remove_finalizer(&**service, service::INHERITED_FINALIZER).await)?;
    }
    for pod in &objects.pods {
        if pod.has_interfaces_annotation() {
            let mut changes = json!({"metadata": {"annotations": {INTERFACES_ANNOTATION: null}}});
            // The network status annotation of any other pod belongs to Multus.
            if objects.kuryr_ports.iter().any(|it| it.is_for(pod) && network_status(it).is_some()) {
                changes["metadata"]["annotations"][STATUS_ANNOTATION] = json!(null);
            }
            ignore_not_found(cluster.patch::<Pod>(&pod.key(), Patch::Merge(changes)).await)?;
        }
        ignore_not_found(cluster.remove_finalizer(&**pod, pod::INHERITED_FINALIZER).await)?;
    }
    for policy in cluster.list::<NetworkPolicy>().await? {
        ignore_not_found(cluster.remove_finalizer(&policy, kuryr_network_policy::FINALIZER).await)?;
    }
    clean_up_ingresses(cluster, &objects.kuryr_ingresses).await?;
    for group in cluster.list_if_defined::<KuryrSecurityGroup>().await? {
        cluster.delete(&group).await?;
    }
    delete_finalized(cluster, &objects.kuryr_load_balancers, kuryr_load_balancer::FINALIZER).await?;
    delete_finalized(cluster, &objects.kuryr_ports, kuryr_port::FINALIZER).await?;
    delete_finalized(cluster, &objects.pools, kuryr_port_pool::FINALIZER).await?;
    delete_finalized(cluster, &objects.kuryr_networks, kuryr_network::FINALIZER).await?;
    delete_finalized(cluster, &objects.kuryr_network_policies, kuryr_network_policy::FINALIZER).await
}

/// Tells the daemons that still run to detach their hooks. The packages do that for a daemon that is removed.
pub(super) async fn detach_socket_hooks(cluster: &Cluster) -> Result<(), Error> {
    let changes = Patch::Merge(json!({"spec": {"socketHooks": false}}));
    ignore_not_found(cluster.patch::<KuryrCluster>(&KuryrCluster::key(), changes).await)
}

async fn clean_up_ingresses(cluster: &Cluster, kuryr_ingresses: &[Arc<KuryrIngress>]) -> Result<(), Error> {
    for (class, address) in kuryr_ingresses.iter().filter_map(|it| Some((it.key().name, it.status.address?))) {
        for ingress in cluster.list::<Ingress>().await? {
            if let Some(status) = cleared_ingress_status(&ingress, address) {
                ignore_not_found(cluster.update_status(&ingress, status).await)?;
            }
        }
        for route in cluster.list_if_defined::<Route>().await? {
            if let Some(status) = route_status(&route, &class, None) {
                ignore_not_found(cluster.update_status(&route, status).await)?;
            }
        }
    }
    delete_finalized(cluster, kuryr_ingresses, kuryr_ingress::FINALIZER).await
}

pub(super) async fn delete_finalized<K: Object>(
    cluster: &Cluster,
    objects: &[Arc<K>],
    finalizer: &str,
) -> Result<(), Error> {
    for object in objects {
        ignore_not_found(cluster.finalize_and_delete(&**object, finalizer).await)?;
    }
    Ok(())
}

pub(super) fn ignore_not_found<T>(outcome: Result<T, Error>) -> Result<(), Error> {
    match outcome {
        Ok(_) | Err(Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}
