//! `kuryrctl migrate check`: says what a takeover or an upgrade would do. It changes nothing.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Pod;

use super::{changes, obstacles, quota};
use crate::api::ObjectKey;
use crate::api::neutron::SecurityGroupWithRules;
use crate::cli::admin_context::{AdminArgs, AdminContext, InventorySnapshot, count_by_kind};
use crate::cli::output::{cell, print_line, set_json_key, table};
use crate::cli::{Failure, Outcome, check_outcome};
use crate::features::policy::plan::takeover::{BlockedTraffic, RunningPod, find_blocked_traffic};
use crate::framework::election::current_leader;
use crate::gc::plan::{Item, ItemStatus, Kind};

#[derive(clap::Args)]
#[command(
    after_help = "Exit code: 0 if nothing stands in the way, 3 if something must be done first or an object will work \
                  differently, 1 or 2 on an error."
)]
pub struct Check {
    #[command(flatten)]
    access: AdminArgs,
    /// List each resource
    #[arg(long, short)]
    verbose: bool,
}

impl Check {
    pub async fn run(&self) -> Outcome {
        let admin = self.access.open().await?;
        let inventory = admin.fetch_inventory().await?;
        if let Some(leader) = current_leader(&admin.cluster).await? {
            let pending = inventory.objects.kuryr_network_policies.iter().filter(|it| it.is_inherited()).count();
            let nodes = inventory.objects.kube_nodes.len().saturating_sub(inventory.objects.kuryr_nodes.len());
            print_line(format!("kuryr-controller is running: {leader:.200} holds the Lease."));
            print_line(format!("NetworkPolicies that still have the Python Kuryr's rules: {pending}."));
            print_line(format!("Nodes on which this Kuryr's daemon has not run: {nodes}."));
            return check_outcome(!changes::print(&admin, &inventory).await?);
        }
        let pods = admin.cluster.list::<Pod>().await?;
        self.print_adoption(&admin, &inventory);
        print_blocked_traffic(&admin, &inventory, &pods).await?;
        let is_affected = changes::print(&admin, &inventory).await?;
        let mut blockers = obstacles::find(&admin, &inventory, &pods).await?;
        blockers.extend(quota::print(&admin, &inventory).await?);
        print_line(match (blockers.is_empty(), is_affected) {
            (true, false) => "\nThe takeover can go ahead.",
            (true, true) => "\nThe takeover can go ahead once you have fixed or accepted each object's change above.",
            (false, _) => "\nBefore the takeover:",
        });
        blockers.iter().for_each(|obstacle| print_line(format!("- {obstacle}")));
        set_json_key("obstacles", &blockers);
        check_outcome(blockers.is_empty() && !is_affected)
    }

    fn print_adoption(&self, admin: &AdminContext, InventorySnapshot { items, objects, .. }: &InventorySnapshot) {
        let inherited = || items.iter().filter(|item| item.is_inherited);
        print_line(format!(
            "To be adopted: {}.",
            count_by_kind(inherited().filter(|item| item.status == ItemStatus::Wanted))
        ));
        let idle = inherited().filter(|item| item.kind == Kind::Port && item.status != ItemStatus::Wanted).count();
        if idle > 0 {
            let fate = match admin.settings.pools.enabled {
                true => "go to the nodes' pools, or are deleted where no pool needs them",
                false => "are deleted, since pools are off",
            };
            print_line(format!("Idle ports, {idle} in all, {fate}."));
        }
        let lacks_one = |key: ObjectKey| {
            !objects.kuryr_load_balancers.iter().any(|it| it.key() == key && it.load_balancer_id().is_some())
        };
        let unserved = objects
            .services
            .iter()
            .filter(|it| it.needs_load_balancer(admin.settings.services.load_balancer_use()) && lacks_one(it.key()));
        let subject = "Services that get a new load balancer, unless one holds the cluster IP";
        let new = obstacles::obstacle(subject, unserved.map(|it| it.key()), "See `openstack loadbalancer quota show`");
        new.filter(|_| admin.settings.services.enabled).into_iter().for_each(print_line);
        if self.verbose {
            let row =
                |item: &Item| [item.kind.to_string(), item.id.to_string(), item.purpose.escape_debug().to_string()];
            table("resources", ["KIND", "ID", "FOR"], inherited().map(|item| row(item).map(cell)));
        }
    }
}

async fn print_blocked_traffic(
    admin: &AdminContext,
    inventory: &InventorySnapshot,
    pods: &[Pod],
) -> Result<(), Failure> {
    if !admin.settings.enforce_policies {
        print_line("\nNo traffic will stop, since this kuryr.conf enforces no NetworkPolicies.");
        return Ok(());
    }
    let kuryr_ports: HashMap<_, _> = inventory.objects.kuryr_ports.iter().map(|it| (it.key(), it)).collect();
    let ports: HashMap<_, _> = inventory.resources.ports.iter().map(|port| (&port.id, port)).collect();
    let resident = |pod| {
        let vif = kuryr_ports.get(&ObjectKey::of(kube::Resource::meta(pod)))?.primary_vif().ok()??;
        Some(RunningPod {
            pod,
            address: vif.addresses().next()?.addr(),
            groups: &ports.get(&vif.port)?.security_groups,
        })
    };
    let residents = Vec::from_iter(pods.iter().filter_map(resident));
    let ids = std::collections::BTreeSet::from_iter(residents.iter().flat_map(|resident| resident.groups));
    let groups: Vec<SecurityGroupWithRules> = admin.neutron.list_any("id", &Vec::from_iter(ids)).await?;
    let (policies, namespaces) = tokio::try_join!(admin.cluster.list(), admin.cluster.list())?;
    let found = find_blocked_traffic(&residents, &groups, &policies, &namespaces);
    if found.is_empty() {
        print_line("\nNo traffic will stop: the pods' security groups allow nothing that the policies forbid.");
        return Ok(());
    }
    print_line(
        "\nThis passes today and will stop, since no rule of these policies allows it. Add one where it is needed.",
    );
    let row = |it: BlockedTraffic| [cell(it.from), cell(it.to), cell(it.ports), cell(it.policies)];
    table("stoppages", ["FROM", "TO", "PORTS", "POLICIES"], found.into_iter().map(row));
    print_line("(+N) are further pods like the one named. \"other\" is a port that no pod declares and no rule names.");
    Ok(())
}
