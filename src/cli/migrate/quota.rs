//! Works out how much more of each Neutron quota the takeover needs.

use std::sync::Arc;

use crate::api::neutron::{SecurityGroupWithRules, Subnet};
use crate::cli::Failure;
use crate::cli::admin_context::{AdminContext, InventorySnapshot};
use crate::cli::output::{cell, table, text};
use crate::features::policy::plan::original_groups::OriginalGroups;
use crate::features::policy::plan::{Environment, Snapshot, own_addresses, plan};
use crate::gc::plan::{ItemStatus, Kind};
use crate::shared::topology::controller::finder::Finder;

/// Prints the table of quotas, and returns a message for each one that must be raised.
pub async fn print(admin: &AdminContext, inventory: &InventorySnapshot) -> Result<Vec<String>, Failure> {
    let (groups, rules) = groups_and_rules(admin, inventory).await?;
    let needs = [
        ("port", "--ports", ports(admin, inventory)),
        ("security_group", "--secgroups", groups),
        ("security_group_rule", "--secgroup-rules", rules),
    ];
    let (quotas, otherwise) = match admin.neutron.quotas(admin.defaults.project.as_ref()).await {
        Err(error) if error.is_lasting_refusal() => (Default::default(), "not shown to us"),
        quotas => (quotas?, "no limit"),
    };
    let row = |(name, _, needed): &(&str, &str, usize)| {
        [cell(name), cell(needed), quotas.get(*name).map_or(cell(otherwise), |room| cell(room.free))]
    };
    text("\n");
    table("quotas", ["QUOTA", "MORE NEEDED", "FREE"], needs.iter().map(row));
    let project = admin.defaults.project.as_ref().map_or("PROJECT", |id| id.as_str());
    let shortfall = |(name, flag, needed): &(&str, &str, usize)| {
        let room = quotas.get(*name).filter(|room| room.free < *needed)?;
        let total = room.total + needed - room.free;
        Some(format!("The quota for {name} is too small. Run `openstack quota set {flag} {total} {project}`."))
    };
    Ok(needs.iter().filter_map(shortfall).collect())
}

fn ports(
    AdminContext { settings, defaults, .. }: &AdminContext,
    InventorySnapshot { objects, items, .. }: &InventorySnapshot,
) -> usize {
    // Without a minimum, the pools take only the room that there is.
    let has_pools = settings.pools.enabled && defaults.default_network().is_some();
    let spares = settings.pools.min.filter(|_| has_pools).unwrap_or_default();
    let idle = items.iter().filter(|item| item.kind == Kind::Port && item.status != ItemStatus::Wanted).count();
    let nodes = objects.kube_nodes.len();
    (nodes * spares).saturating_sub(idle) + nodes * usize::from(settings.services.connect_nodes)
}

/// Counts the security groups and rules that we will create. They all need free quota, because the Python Kuryr's stay
/// until ours are in place.
async fn groups_and_rules(
    admin: &AdminContext,
    InventorySnapshot { objects, .. }: &InventorySnapshot,
) -> Result<(usize, usize), Failure> {
    let AdminContext { settings, cluster, neutron, defaults, .. } = admin;
    if !settings.enforce_policies {
        return Ok((usize::from(settings.services.connect_nodes), 0));
    }
    let snapshot = Snapshot {
        policies: cluster.list().await?.into_iter().map(Arc::new).collect(),
        slices: cluster.list().await?.into_iter().map(Arc::new).collect(),
        namespaces: objects.namespaces.clone(),
        pods: objects.pods.clone(),
        services: objects.services.clone(),
        ..Snapshot::default()
    };
    let finder = Finder { neutron, project: defaults.project.as_ref() };
    let ranges = |subnets: Vec<Subnet>| subnets.iter().map(|subnet| subnet.cidr).collect::<Vec<_>>();
    let node_subnets = ranges(finder.find_all(&settings.pods.node_subnets).await?);
    let usual: Vec<SecurityGroupWithRules> = neutron.list_any("id", &defaults.security_groups).await?;
    let rules_of =
        |group: SecurityGroupWithRules| (group.id, Some(group.rules.into_iter().map(|it| it.rule).collect()));
    let environment = Environment {
        families: defaults.families(),
        nodes: objects.kube_nodes.iter().map(|node| (node.key().name, own_addresses(node, &node_subnets))).collect(),
        original_groups: OriginalGroups {
            configured: defaults.security_groups.clone(),
            rules: usual.into_iter().map(rules_of).collect(),
        },
        cluster_ips: ranges(finder.find_all(&settings.services.subnets).await?),
        ..Environment::default()
    };
    let planned = plan(&snapshot, &environment).groups;
    let groups = planned.len();
    let rules = planned.values().map(|group| group.rule_count()).sum::<usize>();
    let node_interfaces = usize::from(settings.services.connect_nodes);
    // Neutron adds two default rules to each new security group. Each node that has its own port also needs a rule for
    // each of its addresses.
    Ok((
        groups + node_interfaces,
        rules + 2 * groups + node_interfaces * objects.kube_nodes.len() * environment.families.len(),
    ))
}
