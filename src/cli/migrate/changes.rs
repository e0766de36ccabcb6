//! What this release will do differently to the objects of a running cluster.

use std::sync::Arc;

use crate::cli::Failure;
use crate::cli::deputy::{Deputy, Inventory};
use crate::cli::output::{fact, say};
use crate::model::ingress::IngressClass;
use crate::model::neutron::Subnet;
use crate::model::policy::NetworkPolicy;
use crate::openstack::Finder;
use crate::plan::balancers::admission::may_run_kube_proxy;
use crate::plan::balancers::upgrade::{Running, affected_services, ungranted_beside_kube_proxy};
use crate::plan::ingress;
use crate::plan::upgrade::{self, Change};

/// Returns whether any object is affected.
pub async fn tell(deputy: &Deputy, inventory: &Inventory) -> Result<bool, Failure> {
    let (Deputy { settings, cluster, site, .. }, census) = (deputy, &inventory.census);
    let (policies, classes) = tokio::try_join!(cluster.list::<NetworkPolicy>(), cluster.list::<IngressClass>())?;
    let mut changes = [
        upgrade::of_namespaces(census, settings, site.project.as_ref()),
        upgrade::of_pods(census, settings),
        upgrade::of_idle_policies(census, &policies, settings),
        of_services(deputy, inventory).await?,
        of_external_ips(deputy, inventory),
        of_ingresses(deputy, inventory, &classes).await?,
    ]
    .concat();
    changes.sort();
    say(match changes.is_empty() {
        true => "\nThe defaults of this release take nothing from any object.",
        false => "\nThese objects will work differently under this release:",
    });
    for Change { object, effect, cure } in &changes {
        say(format!("- {object}: {effect}. {cure}."));
    }
    fact("changes", &changes);

    let mut notes = upgrade::new_features(census, &classes, settings);
    if upgrade::has_nodes_of_release_11(&census.nodes) {
        let usual_rules = deputy.neutron.list_any("security_group_id", &site.security_groups).await?;
        notes.extend(upgrade::changed_paths(census, &policies, &usual_rules, &site.families(), settings));
    }
    if !notes.is_empty() {
        say("\nConsider also:");
        notes.iter().for_each(|note| say(format!("- {note}")));
    }
    fact("notes", &notes);
    Ok(!changes.is_empty())
}

fn owned<T: Clone>(objects: &[Arc<T>]) -> Vec<T> {
    objects.iter().map(|object| T::clone(object)).collect()
}

async fn of_services(deputy: &Deputy, Inventory { census, holdings, .. }: &Inventory) -> Result<Vec<Change>, Failure> {
    let Deputy { settings, cluster, neutron, site, .. } = deputy;
    if census.balancers.is_empty() {
        return Ok(Vec::new());
    }
    let finder = Finder { neutron, project: site.project.as_ref() };
    let subnets: Vec<Subnet> = finder.find_all(&settings.services.subnets).await?;
    let ranges = Vec::from_iter(site.pod_ranges().into_iter().chain(subnets.iter().map(|subnet| subnet.cidr)));
    Ok(affected_services(&Running {
        services: &owned(&census.services),
        slices: &cluster.list().await?,
        pods: &owned(&census.pods),
        nodes: &owned(&census.kube_nodes),
        node_records: &owned(&census.nodes),
        records: &owned(&census.balancers),
        floating_ips: &holdings.floating_ips,
        ranges: &ranges,
        grants: &settings.grants,
        settings: &settings.services.balancers,
    }))
}

fn of_external_ips(deputy: &Deputy, Inventory { census, holdings, .. }: &Inventory) -> Vec<Change> {
    if !may_run_kube_proxy(&Vec::from_iter(census.nodes.iter().map(|node| &node.status.uplink))) {
        return Vec::new();
    }
    let services = census.services.iter().map(Arc::as_ref);
    ungranted_beside_kube_proxy(services, &holdings.floating_ips, &deputy.settings.grants)
}

async fn of_ingresses(
    deputy: &Deputy,
    inventory: &Inventory,
    classes: &[IngressClass],
) -> Result<Vec<Change>, Failure> {
    let (Deputy { settings, cluster, .. }, records) = (deputy, owned(&inventory.census.ingress_records));
    let (ingresses, routes) = tokio::try_join!(cluster.list(), cluster.list_if_defined())?;
    Ok(Vec::from_iter(ingress::upgrade::affected(classes, &ingresses, &routes, &records, settings)))
}
