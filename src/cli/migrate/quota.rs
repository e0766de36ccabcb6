//! How much more of each quota the takeover needs.

use std::sync::Arc;

use crate::cli::Failure;
use crate::cli::deputy::{Deputy, Inventory};
use crate::cli::output::{cell, table, text};
use crate::model::neutron::{GroupWithRules, Subnet};
use crate::openstack::Finder;
use crate::plan::estate::{Kind, Standing};
use crate::plan::policy::usual::UsualGroups;
use crate::plan::policy::{Snapshot, Terrain, own_addresses, plan};

/// Prints the table, and returns what must be raised.
pub async fn tell(deputy: &Deputy, inventory: &Inventory) -> Result<Vec<String>, Failure> {
    let (groups, rules) = groups_and_rules(deputy, inventory).await?;
    let needs = [
        ("port", "--ports", ports(deputy, inventory)),
        ("security_group", "--secgroups", groups),
        ("security_group_rule", "--secgroup-rules", rules),
    ];
    let (quotas, otherwise) = match deputy.neutron.quotas(deputy.site.project.as_ref()).await {
        Err(error) if error.refusal().is_some() && !error.is_outage() => (Default::default(), "not shown to us"),
        quotas => (quotas?, "no limit"),
    };
    let row = |(name, _, needed): &(&str, &str, usize)| {
        [cell(name), cell(needed), quotas.get(*name).map_or(cell(otherwise), |room| cell(room.free))]
    };
    text("\n");
    table("quotas", ["QUOTA", "MORE NEEDED", "FREE"], needs.iter().map(row));
    let project = deputy.site.project.as_ref().map_or("PROJECT", |id| id.as_str());
    let shortfall = |(name, flag, needed): &(&str, &str, usize)| {
        let room = quotas.get(*name).filter(|room| room.free < *needed)?;
        let total = room.total + needed - room.free;
        Some(format!("The quota for {name} is too small. Run `openstack quota set {flag} {total} {project}`."))
    };
    Ok(needs.iter().filter_map(shortfall).collect())
}

fn ports(Deputy { settings, site, .. }: &Deputy, Inventory { census, items, .. }: &Inventory) -> usize {
    let spares = if settings.pools.enabled && site.default_class().is_some() { settings.pools.min } else { 0 };
    let idle = items.iter().filter(|item| item.kind == Kind::Port && item.standing != Standing::Wanted).count();
    let nodes = census.kube_nodes.len();
    (nodes * spares).saturating_sub(idle) + nodes * usize::from(settings.services.connect_nodes)
}

/// All of ours, since the Python Kuryr's stay until those are in place.
async fn groups_and_rules(deputy: &Deputy, Inventory { census, .. }: &Inventory) -> Result<(usize, usize), Failure> {
    let Deputy { settings, cluster, neutron, site, .. } = deputy;
    if !settings.enforce_policies {
        return Ok((usize::from(settings.services.connect_nodes), 0));
    }
    let snapshot = Snapshot {
        policies: cluster.list().await?.into_iter().map(Arc::new).collect(),
        slices: cluster.list().await?.into_iter().map(Arc::new).collect(),
        namespaces: census.namespaces.clone(),
        pods: census.pods.clone(),
        services: census.services.clone(),
        ..Snapshot::default()
    };
    let finder = Finder { neutron, project: site.project.as_ref() };
    let ranges = |subnets: Vec<Subnet>| subnets.iter().map(|subnet| subnet.cidr).collect::<Vec<_>>();
    let node_subnets = ranges(finder.find_all(&settings.pods.node_subnets).await?);
    let usual: Vec<GroupWithRules> = neutron.list_any("id", &site.security_groups).await?;
    let rules_of = |group: GroupWithRules| (group.id, Some(group.rules.into_iter().map(|it| it.rule).collect()));
    let terrain = Terrain {
        families: site.families(),
        nodes: census.kube_nodes.iter().map(|node| (node.key().name, own_addresses(node, &node_subnets))).collect(),
        usual: UsualGroups {
            configured: site.security_groups.clone(),
            rules: usual.into_iter().map(rules_of).collect(),
        },
        cluster_ips: ranges(finder.find_all(&settings.services.subnets).await?),
        ..Terrain::default()
    };
    let planned = plan(&snapshot, &terrain).groups;
    let (groups, rules) = (planned.len(), planned.values().map(|group| group.rule_count()).sum::<usize>());
    let uplinks = usize::from(settings.services.connect_nodes);
    // A new group has Neutron's two rules at first, and each node that has a port is trusted by its address.
    Ok((groups + uplinks, rules + 2 * groups + uplinks * census.kube_nodes.len() * terrain.families.len()))
}
