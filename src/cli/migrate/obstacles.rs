//! Finds what the Python Kuryr has left that cannot be adopted as it is.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::ObjectMeta;
use serde::Deserialize;

use kube::Resource;

use crate::api::findings::listed;
use crate::api::{ObjectKey, api_resource};
use crate::cli::Failure;
use crate::cli::admin_context::{AdminContext, InventorySnapshot};
use crate::clients::kubernetes::{Cluster, Error, Object};
use crate::gc::plan::Kind;
use crate::shared::load_balancer::plan::provider::choose_provider;
use crate::shared::plan::grants::NamespaceGrants;

/// Releases before Victoria kept a pod's port and a Service's load balancer in these annotations.
const VIF_ANNOTATION: &str = "openstack.org/kuryr-vif";
const OLD_BALANCER_ANNOTATION: &str = "openstack.org/kuryr-lbaas-spec";

#[derive(Clone, Debug, Deserialize)]
struct KuryrNet {
    metadata: ObjectMeta,
}
api_resource!(KuryrNet, "openstack.org", "KuryrNet", "kuryrnets", ClusterResourceScope);

#[derive(Clone, Debug, Deserialize)]
struct KuryrNetPolicy {
    metadata: ObjectMeta,
}
api_resource!(KuryrNetPolicy, "openstack.org", "KuryrNetPolicy", "kuryrnetpolicies", NamespaceResourceScope);

/// Formats one obstacle with the affected objects and the remedy. Returns `None` if `names` is empty.
pub fn obstacle(subject: &str, names: impl IntoIterator<Item = impl ToString>, remedy: &str) -> Option<String> {
    let mut names = Vec::from_iter(names.into_iter().map(|name| name.to_string()));
    names.sort();
    (!names.is_empty()).then(|| format!("{subject}: {}. {remedy}.", listed(names)))
}

fn annotated<K: Object>(objects: &[K], annotation: &str, converted: &HashSet<ObjectKey>) -> Vec<ObjectKey> {
    let has_it =
        |object: &&K| object.object_meta().annotations.as_ref().is_some_and(|all| all.contains_key(annotation));
    objects
        .iter()
        .filter(has_it)
        .map(|object| ObjectKey::of(&object.object_meta()))
        .filter(|key| !converted.contains(key))
        .collect()
}

/// Lists the objects of an obsolete kind. A refusal counts as none, because the Python Kuryr's own role does not cover
/// the kinds that it has dropped.
async fn obsolete<K: Object>(cluster: &Cluster) -> Result<Vec<String>, Error> {
    let objects = match cluster.list_if_defined::<K>().await {
        Err(Error::Forbidden(_)) => Vec::new(),
        listed => listed?,
    };
    Ok(objects
        .iter()
        .map(|object| format!("{} {}", K::Kind::kind(&()), ObjectKey::of(&object.object_meta())))
        .collect())
}

pub async fn find(admin: &AdminContext, inventory: &InventorySnapshot, pods: &[Pod]) -> Result<Vec<String>, Failure> {
    let cluster = &admin.cluster;
    let InventorySnapshot { objects, resources, items } = inventory;
    let convert = "Run the Python Kuryr's Victoria release (3.0) once, which converts that";
    let old_pods = annotated(pods, VIF_ANNOTATION, &objects.kuryr_ports.iter().map(|it| it.key()).collect());
    let converted = objects.kuryr_load_balancers.iter().map(|it| it.key()).collect();
    let old_services = annotated(&cluster.list::<Service>().await?, OLD_BALANCER_ANNOTATION, &converted);
    let old_resources = [obsolete::<KuryrNet>(cluster).await?, obsolete::<KuryrNetPolicy>(cluster).await?].concat();
    let unusable =
        objects.kuryr_ports.iter().filter_map(|it| Some(format!("{} ({})", it.key(), it.unusable_reason()?)));
    let ours: HashSet<_> = items.iter().map(|item| &item.id).collect();
    let portless = objects
        .kuryr_ports
        .iter()
        .filter(|it| it.primary_vif().is_ok_and(|vif| vif.is_some_and(|it| !ours.contains(&it.port))));

    let ungranted = objects.kuryr_ports.iter().filter(|it| it.further_vifs().next().is_some()).map(|it| it.key());
    let ungranted = ungranted
        .filter(|pod| NamespaceGrants { list: &admin.settings.grants.subnets, namespace: &pod.namespace }.is_empty());
    let balancers: HashMap<_, _> = resources.load_balancers.iter().map(|balancer| (&balancer.id, balancer)).collect();
    let balancers =
        Vec::from_iter(items.iter().filter(|it| it.kind == Kind::LoadBalancer).filter_map(|it| balancers.get(&it.id)));
    let mut found = vec![
        obstacle(
            "Pods whose port is in an annotation, from a release before Victoria",
            old_pods,
            &format!("{convert}. Or else restart them after the takeover, and delete their old ports by hand"),
        ),
        obstacle(
            "Services whose load balancer is in an annotation, from a release before Victoria",
            old_services,
            &format!("{convert}. Or else delete their load balancers at the takeover, and they get new ones"),
        ),
        obstacle(
            "Records from a release before Victoria",
            old_resources,
            &format!("{convert}. If it has, delete them"),
        ),
        obstacle("Pods that this release cannot serve", unusable, "Move them to a driver that it has"),
        obstacle("Pods whose port is gone, or is not Kuryr's", portless.map(|it| it.key()), "Delete them"),
        obstacle(
            "Pods whose successors would be refused their further networks",
            ungranted,
            "List those in [grants] subnets",
        ),
    ];
    if admin.settings.services.enabled && !balancers.is_empty() {
        let settings = &admin.settings.services.balancers;
        // If no provider is configured, each load balancer keeps the provider that it has.
        if settings.provider.value.is_some() {
            let (provider, _) = choose_provider(settings, &admin.octavia.providers().await?, None)?;
            let others = balancers.iter().filter(|it| !provider.is_equivalent_to(&it.provider));
            found.push(obstacle(
                &format!("Load balancers that would be rebuilt on the provider {}", provider.name),
                others.map(|it| format!("{} ({})", it.name, it.provider)),
                "Name theirs in [kubernetes] endpoints_driver_octavia_provider, or leave that option out",
            ));
        }
        let failed = balancers.iter().filter(|it| it.state.has_failed()).map(|it| &it.name);
        found.push(obstacle("Load balancers in ERROR, which would be rebuilt", failed, "Mend or delete them"));
    }
    Ok(found.into_iter().flatten().collect())
}
