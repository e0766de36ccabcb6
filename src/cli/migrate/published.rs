//! Says what becomes of the floating IP of each Service of type LoadBalancer that cloud-provider-openstack has served,
//! or that names a network for it.

use crate::api::neutron::FloatingIp;
use crate::api::notices::Notices;
use crate::api::service::Service;
use crate::cli::Failure;
use crate::cli::admin_context::{AdminContext, InventorySnapshot};
use crate::cli::output::{print_line, set_json_key};
use crate::features::services::controller::offers::fetch_offer;
use crate::features::services::plan::annotations::read_annotations;
use crate::features::services::plan::exposure::{is_internal, is_ours_to_publish};
use crate::features::services::plan::moving_over::{Move, forecast};
use crate::shared::floating_ip::plan::{ExternalNetwork, FloatingIpSpec};
use crate::shared::load_balancer::plan::provider::{OVN, first_offered};
use crate::shared::plan::grants::NamespaceGrants;
use crate::shared::plan::upgrade::Change;
use crate::shared::topology::controller::finder::Finder;

/// Prints a line for each Service that has cloud-provider-openstack's finalizer. Returns whether any of them needs the
/// operator's attention.
pub async fn print_moves(
    admin: &AdminContext,
    InventorySnapshot { objects, resources, .. }: &InventorySnapshot,
) -> Result<bool, Failure> {
    let settings = &admin.settings.services.balancers;
    let services = Vec::from_iter(objects.services.iter().map(|it| &**it));
    let plan =
        |is_ovn| forecast(&services, &resources.floating_ips, &resources.load_balancers, &admin.settings, is_ovn);
    if plan(false).is_empty() {
        return Ok(false);
    }
    let in_use = objects.kuryr_load_balancers.first().map(|it| it.provider());
    let moves = plan(
        first_offered(settings.provider.value.as_deref().or(in_use), &admin.octavia.providers().await?) == Some(OVN),
    );
    print_line("\nThese Services are cloud-provider-openstack's:");
    for Move { object, effect, notices, .. } in &moves {
        print_line(format!("- {object}: {effect}."));
        notices.iter().for_each(|notice| print_line(format!("  {notice}")));
    }
    set_json_key("moves", &moves);
    Ok(moves.iter().any(|it| !it.keeps_address))
}

/// Returns the Services whose floating IP is not on the network or subnet that their annotations name.
pub async fn misplaced_floating_ips(
    admin: &AdminContext,
    InventorySnapshot { objects, resources, .. }: &InventorySnapshot,
) -> Result<Vec<Change>, Failure> {
    let AdminContext { settings, neutron, defaults, .. } = admin;
    let finder = Finder { neutron, project: defaults.project.as_ref() };
    let chooses = |it: &&Service| {
        is_ours_to_publish(it, &settings.services.balancers)
            && is_internal(it) == Ok(false)
            && it.spec.load_balancer_ip.is_empty()
    };
    let floating_ip_of = |service: &Service| -> Option<&FloatingIp> {
        let kuryr_lb = objects.kuryr_load_balancers.iter().find(|it| it.key() == service.key())?;
        resources.floating_ips.iter().find(|ip| Some(ip.floating_ip_address) == kuryr_lb.public_address())
    };
    let mut changes = Vec::new();
    for service in objects.services.iter().map(|it| &**it).filter(chooses) {
        let annotations =
            read_annotations(service, true, false, &settings.grants.certificates, &mut Notices::default());
        let Some((source, ip)) = annotations.floating_source.and_then(|it| Some((it, floating_ip_of(service)?))) else {
            continue;
        };
        let default: Option<ExternalNetwork> = finder.find_external(&settings.services).await.ok();
        let granted = NamespaceGrants { list: &settings.grants.external_networks, namespace: service.namespace() };
        let offer = fetch_offer(neutron, &source, default.as_ref(), granted).await?;
        let fate = match source.choose(&offer, Some(ip), default.as_ref(), granted, defaults.project.as_ref()) {
            Ok(FloatingIpSpec::Keep) => continue,
            Ok(_) => "is replaced by another address",
            Err(_) => "is detached",
        };
        let effect =
            format!("Floating IP {} {fate}, since it does not match {}", ip.floating_ip_address, source.annotations());
        changes.push(Change::new("Service", &service.key(), effect, "To keep it, remove that from the Service"));
    }
    Ok(changes)
}
