//! Prints which objects of a running cluster will work differently under this release.

use std::sync::Arc;

use super::{plan, published};
use crate::api::ingress::IngressClass;
use crate::api::network_policy::NetworkPolicy;
use crate::api::neutron::Subnet;
use crate::cli::Failure;
use crate::cli::admin_context::{AdminContext, InventorySnapshot};
use crate::cli::output::{print_line, set_json_key};
use crate::features::ingress;
use crate::features::services::plan::admission::may_run_kube_proxy;
use crate::features::services::plan::upgrade::{ClusterState, affected_services, ungranted_with_kube_proxy};
use crate::shared::plan::upgrade::Change;
use crate::shared::topology::controller::finder::Finder;

/// Prints the changes, and returns whether any object is affected.
pub async fn print(admin: &AdminContext, inventory: &InventorySnapshot) -> Result<bool, Failure> {
    let AdminContext { settings, cluster, defaults, .. } = admin;
    let objects = &inventory.objects;
    let (policies, classes) = tokio::try_join!(cluster.list::<NetworkPolicy>(), cluster.list::<IngressClass>())?;
    let mut changes = [
        plan::of_namespaces(objects, settings, defaults.project.as_ref()),
        plan::of_pods(objects, settings),
        plan::of_unenforced_policies(objects, &policies, settings),
        of_services(admin, inventory).await?,
        published::misplaced_floating_ips(admin, inventory).await?,
        of_external_ips(admin, inventory),
        of_ingresses(admin, inventory, &classes).await?,
    ]
    .concat();
    changes.sort();
    print_line(match changes.is_empty() {
        true => "\nNo object will work differently under this release.",
        false => "\nThese objects will work differently under this release:",
    });
    for Change { object, effect, remedy } in &changes {
        print_line(format!("- {object}: {effect}. {remedy}."));
    }
    set_json_key("changes", &changes);
    let must_look_at_moves = published::print_moves(admin, inventory).await?;

    let mut notes = plan::new_features(objects, &classes, settings);
    if plan::has_nodes_of_release_11(&objects.kuryr_nodes) {
        let usual_rules = admin.neutron.list_any("security_group_id", &defaults.security_groups).await?;
        notes.extend(plan::changed_paths(objects, &policies, &usual_rules, &defaults.families(), settings));
    }
    if !notes.is_empty() {
        print_line("\nConsider also:");
        notes.iter().for_each(|note| print_line(format!("- {note}")));
    }
    set_json_key("notes", &notes);
    Ok(!changes.is_empty() || must_look_at_moves)
}

fn owned<T: Clone>(objects: &[Arc<T>]) -> Vec<T> {
    objects.iter().map(|object| T::clone(object)).collect()
}

async fn of_services(
    admin: &AdminContext,
    InventorySnapshot { objects, resources, .. }: &InventorySnapshot,
) -> Result<Vec<Change>, Failure> {
    let AdminContext { settings, cluster, neutron, defaults, .. } = admin;
    if objects.kuryr_load_balancers.is_empty() {
        return Ok(Vec::new());
    }
    let finder = Finder { neutron, project: defaults.project.as_ref() };
    let subnets: Vec<Subnet> = finder.find_all(&settings.services.subnets).await?;
    let ranges = Vec::from_iter(defaults.pod_ranges().into_iter().chain(subnets.iter().map(|subnet| subnet.cidr)));
    Ok(affected_services(&ClusterState {
        services: &owned(&objects.services),
        slices: &cluster.list().await?,
        pods: &owned(&objects.pods),
        nodes: &owned(&objects.kube_nodes),
        kuryr_nodes: &owned(&objects.kuryr_nodes),
        kuryr_lbs: &owned(&objects.kuryr_load_balancers),
        floating_ips: &resources.floating_ips,
        ranges: &ranges,
        grants: &settings.grants,
        settings: &settings.services.balancers,
    }))
}

fn of_external_ips(
    admin: &AdminContext,
    InventorySnapshot { objects, resources, .. }: &InventorySnapshot,
) -> Vec<Change> {
    if !may_run_kube_proxy(&Vec::from_iter(objects.kuryr_nodes.iter().map(|node| &node.status.node_interface))) {
        return Vec::new();
    }
    let services = objects.services.iter().map(Arc::as_ref);
    ungranted_with_kube_proxy(services, &resources.floating_ips, &admin.settings.grants)
}

async fn of_ingresses(
    admin: &AdminContext,
    inventory: &InventorySnapshot,
    classes: &[IngressClass],
) -> Result<Vec<Change>, Failure> {
    let AdminContext { settings, cluster, .. } = admin;
    let kuryr_ingresses = owned(&inventory.objects.kuryr_ingresses);
    let (ingresses, routes) = tokio::try_join!(cluster.list(), cluster.list_if_defined())?;
    Ok(Vec::from_iter(ingress::plan::upgrade::affected_objects(
        classes,
        &ingresses,
        &routes,
        &kuryr_ingresses,
        settings,
    )))
}
