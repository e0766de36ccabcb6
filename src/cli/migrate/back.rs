//! `kuryrctl migrate back`: removes what the Python Kuryr would leak or fail on.

use std::collections::HashSet;

use kube::api::Patch;
use serde_json::json;

use crate::api::findings::{counted, listed};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::{NODE_DEVICE_OWNERS, Port, PortOwnership};
use crate::api::{Id, kuryr_network_policy, kuryr_port_pool};
use crate::cli::admin_context::{AdminArgs, AdminContext, InventorySnapshot};
use crate::cli::output::print_line;
use crate::cli::uninstall::{delete_finalized, detach_socket_hooks, ignore_not_found};
use crate::cli::{Failure, Outcome, SUCCESS};
use crate::gc::plan::{Item, Kind};
use crate::shared::ports::controller::parent_ports::delete_ports;

#[derive(clap::Args)]
pub struct Back {
    #[command(flatten)]
    access: AdminArgs,
}

impl Back {
    pub async fn run(&self) -> Outcome {
        let admin = self.access.open().await?;
        let work = async {
            let inventory = admin.fetch_inventory().await?;
            let own_ports = own_ports(&inventory);
            if own_ports.iter().any(|port| NODE_DEVICE_OWNERS.contains(&&*port.device_owner)) {
                let remedy = "Run kuryr-controller once with [kubernetes] connect_nodes = false";
                return Err(format!(
                    "The nodes have ports of their own, which the Python Kuryr does not manage. {remedy}"
                )
                .into());
            }
            let with_options =
                Vec::from_iter(inventory.objects.kuryr_ports.iter().filter(|it| it.status.pod_options.is_some()));
            if !with_options.is_empty() {
                let pods = listed(with_options.iter().map(|it| it.key()));
                let cause = "The Python Kuryr would delete or leak what these pods have got by their annotations";
                return Err(format!("{cause}: {pods}. Replace them without those, while kuryr-controller runs").into());
            }
            if let Some(kuryr_ingress) = inventory.objects.kuryr_ingresses.first() {
                let cause = format!(
                    "The Python Kuryr would not manage the load balancer of IngressClass {}",
                    kuryr_ingress.key()
                );
                return Err(format!("{cause}. Delete the class, while kuryr-controller runs").into());
            }
            detach_socket_hooks(&admin.cluster).await?;
            hand_back_ports(&admin, &inventory, &own_ports).await?;
            hand_back_custom_resources(&admin, &inventory).await?;
            remove_groups(&admin).await
        };
        admin.with_lease(work).await.and(SUCCESS)
    }
}

fn marked(inventory: &InventorySnapshot, kind: Kind) -> impl Iterator<Item = &Item> {
    inventory.items.iter().filter(move |item| item.kind == kind && !item.is_inherited)
}

fn own_ports(inventory: &InventorySnapshot) -> Vec<&PortOwnership> {
    let ids: HashSet<_> = marked(inventory, Kind::Port).map(|item| &item.id).collect();
    inventory.resources.ports.iter().filter(|port| ids.contains(&port.id)).collect()
}

/// Deletes our pools and idle ports, and removes our mark from the ports in use. The Python Kuryr passes a port from
/// pod to pod, after which the mark would name the wrong owner.
async fn hand_back_ports(
    admin: &AdminContext,
    inventory: &InventorySnapshot,
    ports: &[&PortOwnership],
) -> Result<(), Failure> {
    let in_use: HashSet<Id> = inventory.objects.kuryr_ports.iter().flat_map(|it| it.ports()).collect();
    let (kept, idle): (Vec<&PortOwnership>, Vec<_>) = ports.iter().partition(|port| in_use.contains(&port.id));
    delete_finalized(&admin.cluster, &inventory.objects.pools, kuryr_port_pool::FINALIZER).await?;
    let idle: Vec<Port> = admin.neutron.list_any("id", &Vec::from_iter(idle.iter().map(|port| &port.id))).await?;
    delete_ports(&admin.neutron, &Vec::from_iter(&idle)).await?;
    for port in &kept {
        admin.neutron.update_port(&port.id, json!({"description": ""})).await?;
    }
    print_line(format!(
        "Handed back {}, and deleted {}.",
        counted(kept.len(), "port"),
        counted(idle.len(), "idle port")
    ));
    Ok(())
}

/// Removes our own fields from the custom resources. The Python Kuryr would keep them without updating them, so they
/// would be stale at the next takeover.
async fn hand_back_custom_resources(
    admin: &AdminContext,
    InventorySnapshot { objects, .. }: &InventorySnapshot,
) -> Result<(), Failure> {
    let cluster = &admin.cluster;
    for kuryr_port in
        objects.kuryr_ports.iter().filter(|it| it.status.pool.is_some() || it.status.security_groups.is_some())
    {
        let changes = json!({"status": {"pool": null, "securityGroups": null}});
        ignore_not_found(cluster.patch::<KuryrPort>(&kuryr_port.key(), Patch::Merge(changes)).await)?;
    }
    for load_balancer in objects.kuryr_load_balancers.iter().filter(|it| it.status.settled.is_some()) {
        let changes = json!({"status": {"settled": null}});
        ignore_not_found(cluster.patch::<KuryrLoadBalancer>(&load_balancer.key(), Patch::Merge(changes)).await)?;
    }
    // The Python Kuryr cannot read rules that name a security group, so our KuryrNetworkPolicies are deleted. It
    // creates a new security group for each policy that has none.
    let ours = Vec::from_iter(objects.kuryr_network_policies.iter().filter(|it| !it.is_inherited()).cloned());
    Ok(delete_finalized(cluster, &ours, kuryr_network_policy::FINALIZER).await?)
}

/// Deletes our security groups, but only once each of their ports also has another one. Our rules refer to our
/// groups, so no port may leave one while a pod depends on those rules.
async fn remove_groups(admin: &AdminContext) -> Result<(), Failure> {
    let inventory = admin.fetch_inventory().await?;
    let groups: HashSet<_> = marked(&inventory, Kind::SecurityGroup).map(|item| &item.id).collect();
    let is_ours = |id: &Id| groups.contains(id);
    let members =
        Vec::from_iter(inventory.resources.ports.iter().filter(|port| port.security_groups.iter().any(is_ours)));
    let dependent = members.iter().filter(|port| port.security_groups.iter().all(is_ours)).count();
    if dependent > 0 {
        print_line(format!(
            "Our security groups stay, since they are all that guards {}. Start the Python controller, and run this \
             again when that has given the pods its own.",
            counted(dependent, "pod")
        ));
        return Ok(());
    }
    for port in members {
        let others = Vec::from_iter(port.security_groups.iter().filter(|id| !is_ours(id)));
        admin.neutron.update_port(&port.id, json!({"security_groups": others})).await?;
    }
    for group in marked(&inventory, Kind::SecurityGroup) {
        admin.inventory().delete(group).await?;
    }
    admin.inventory().remove_counters().await?;
    print_line(format!("Deleted {}. The cluster is the Python Kuryr's.", counted(groups.len(), "security group")));
    Ok(())
}
