//! `kuryrctl migrate check`: says what a takeover or an upgrade would do. It changes nothing.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Pod;

use super::{changes, obstacles, quota};
use crate::api::ObjectKey;
use crate::api::neutron::GroupWithRules;
use crate::cli::admin_context::{Access, AdminContext, Appraisal, tally};
use crate::cli::output::{cell, fact, say, table};
use crate::cli::{Failure, Outcome, answer};
use crate::features::policy::plan::takeover::{Resident, Stoppage, stoppages};
use crate::framework::election::current_leader;
use crate::gc::plan::{Item, Kind, Standing};

#[derive(clap::Args)]
#[command(
    after_help = "Exit code: 0 if nothing stands in the way, 3 if something must be done first or an object will work \
                  differently, 1 or 2 on an error."
)]
pub struct Check {
    #[command(flatten)]
    access: Access,
    /// List each resource
    #[arg(long, short)]
    verbose: bool,
}

impl Check {
    pub async fn run(&self) -> Outcome {
        let admin = self.access.open().await?;
        let inventory = admin.appraise().await?;
        if let Some(leader) = current_leader(&admin.cluster).await? {
            let pending = inventory.objects.policy_records.iter().filter(|it| it.is_inherited()).count();
            let nodes = inventory.objects.kube_nodes.len().saturating_sub(inventory.objects.nodes.len());
            say(format!("Our controller has taken over: {leader:.200} holds the Lease."));
            say(format!("NetworkPolicies that still have the Python Kuryr's rules: {pending}."));
            say(format!("Nodes without our daemon: {nodes}."));
            return answer(!changes::tell(&admin, &inventory).await?);
        }
        let pods = admin.cluster.list::<Pod>().await?;
        self.tell_adoption(&admin, &inventory);
        tell_traffic(&admin, &inventory, &pods).await?;
        let is_affected = changes::tell(&admin, &inventory).await?;
        let mut blockers = obstacles::find(&admin, &inventory, &pods).await?;
        blockers.extend(quota::tell(&admin, &inventory).await?);
        say(match (blockers.is_empty(), is_affected) {
            (true, false) => "\nThe takeover can go ahead.",
            (true, true) => "\nThe takeover can go ahead once you have cured or accepted each object's change above.",
            (false, _) => "\nBefore the takeover:",
        });
        blockers.iter().for_each(|obstacle| say(format!("- {obstacle}")));
        fact("obstacles", &blockers);
        answer(blockers.is_empty() && !is_affected)
    }

    fn tell_adoption(&self, admin: &AdminContext, Appraisal { items, objects, .. }: &Appraisal) {
        let inherited = || items.iter().filter(|item| item.is_inherited);
        say(format!("To be adopted: {}.", tally(inherited().filter(|item| item.standing == Standing::Wanted))));
        let idle = inherited().filter(|item| item.kind == Kind::Port && item.standing != Standing::Wanted).count();
        if idle > 0 {
            let fate = match admin.settings.pools.enabled {
                true => "go to the nodes' pools, or are deleted where no pool needs them",
                false => "are deleted, since pools are off",
            };
            say(format!("Idle ports, {idle} in all, {fate}."));
        }
        let lacks_one =
            |key: ObjectKey| !objects.balancers.iter().any(|it| it.key() == key && it.balancer_id().is_some());
        let unserved = objects.services.iter().filter(|it| it.needs_balancer() && lacks_one(it.key()));
        let subject = "Services that get a new load balancer, unless one holds the cluster IP";
        let new = obstacles::obstacle(subject, unserved.map(|it| it.key()), "See `openstack loadbalancer quota show`");
        new.filter(|_| admin.settings.services.enabled).into_iter().for_each(say);
        if self.verbose {
            let row =
                |item: &Item| [item.kind.to_string(), item.id.to_string(), item.purpose.escape_debug().to_string()];
            table("resources", ["KIND", "ID", "FOR"], inherited().map(|item| row(item).map(cell)));
        }
    }
}

async fn tell_traffic(admin: &AdminContext, inventory: &Appraisal, pods: &[Pod]) -> Result<(), Failure> {
    if !admin.settings.enforce_policies {
        say("\nNo traffic will stop, since this kuryr.conf enforces no NetworkPolicies.");
        return Ok(());
    }
    let kuryr_ports: HashMap<_, _> = inventory.objects.records.iter().map(|it| (it.key(), it)).collect();
    let ports: HashMap<_, _> = inventory.resources.ports.iter().map(|port| (&port.id, port)).collect();
    let resident = |pod| {
        let vif = kuryr_ports.get(&ObjectKey::of(kube::Resource::meta(pod)))?.primary_vif().ok()??;
        Some(Resident { pod, address: vif.addresses().next()?.addr(), groups: &ports.get(&vif.port)?.security_groups })
    };
    let residents = Vec::from_iter(pods.iter().filter_map(resident));
    let ids = std::collections::BTreeSet::from_iter(residents.iter().flat_map(|resident| resident.groups));
    let groups: Vec<GroupWithRules> = admin.neutron.list_any("id", &Vec::from_iter(ids)).await?;
    let (policies, namespaces) = tokio::try_join!(admin.cluster.list(), admin.cluster.list())?;
    let found = stoppages(&residents, &groups, &policies, &namespaces);
    if found.is_empty() {
        say("\nNo traffic will stop: the pods' security groups allow nothing that the policies forbid.");
        return Ok(());
    }
    say("\nThis passes today and will stop, since no rule of these policies allows it. Add one where it is needed.");
    let row = |it: Stoppage| [cell(it.from), cell(it.to), cell(it.ports), cell(it.policies)];
    table("stoppages", ["FROM", "TO", "PORTS", "POLICIES"], found.into_iter().map(row));
    say("(+N) are further pods like the one named. \"other\" is a port that no pod declares and no rule names.");
    Ok(())
}
