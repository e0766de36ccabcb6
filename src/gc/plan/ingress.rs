//! Classifies the OpenStack resources of IngressClasses. A class's KuryrIngress is created before any of them, so a
//! resource without a KuryrIngress is not needed.

use super::{Item, ItemStatus, Kind, KubernetesObjects, OpenStackResources};
use crate::api::Id;
use crate::api::mark::{Mark, Owner};

pub fn classify(resources: &OpenStackResources, objects: &KubernetesObjects, cluster: &str) -> Vec<Item> {
    let OpenStackResources { load_balancers: balancers, certificates, floating_ips, ports, .. } = resources;
    let ours = |mark: Option<Mark>| mark.filter(|it| it.cluster == cluster && matches!(it.owner, Owner::Ingress(_)));
    let kuryr_ingress_of = |mark: &Mark| objects.kuryr_ingresses.iter().find(|it| it.spec.class_uid == mark.owner.id());
    let item = |kind, id: &Id, mark: Mark, held: Option<&'static str>, is_unused: bool| {
        let status = match (kuryr_ingress_of(&mark).filter(|_| !is_unused), held) {
            (Some(_), _) => ItemStatus::Wanted,
            (None, Some(reason)) => ItemStatus::Held(reason),
            (None, None) => ItemStatus::Orphan("no IngressClass uses it"),
        };
        let purpose = kuryr_ingress_of(&mark).map_or(mark.owner.to_string(), |it| format!("IngressClass {}", it.key()));
        Item { kind, id: id.clone(), purpose, is_inherited: false, status }
    };
    let mut items = Vec::new();
    for (ip, mark) in floating_ips.iter().filter_map(|it| Some((it, ours(it.mark())?))) {
        // A floating IP that somebody has attached to another port is in use, and is left alone.
        let is_its_port = |id: &Id| ports.iter().any(|port| port.id == *id && port.mark().as_ref() == Some(&mark));
        if ip.port_id.as_ref().is_none_or(is_its_port) {
            items.push(item(Kind::FloatingIp, &ip.id, mark, None, false));
        }
    }
    for (it, mark) in balancers.iter().filter_map(|it| Some((it, ours(it.mark())?))) {
        let status = kuryr_ingress_of(&mark).map(|kuryr_ingress| &kuryr_ingress.status);
        let is_duplicate =
            status.is_some_and(|status| status.settled.is_some() && status.balancer.as_ref() != Some(&it.id));
        items.push(item(
            Kind::LoadBalancer,
            &it.id,
            mark,
            it.state.is_pending().then_some("Octavia is busy with it"),
            is_duplicate,
        ));
    }
    for (it, mark) in certificates.iter().filter_map(|it| Some((it, ours(Some(it.mark.clone()))?))) {
        let held = (resources.has_load_balancer(&mark).then_some("its load balancer goes first"))
            .or_else(|| resources.is_on_a_listener(&it.id).then_some("a listener has it"));
        // While the KuryrIngress says that it uses Barbican, the Ingress reconciler deletes surplus certificates
        // itself.
        let is_unused = kuryr_ingress_of(&mark).is_some_and(|kuryr_ingress| !kuryr_ingress.status.uses_barbican);
        items.push(item(Kind::Certificate, &it.id, mark, held, is_unused));
    }
    for (it, mark) in ports.iter().filter_map(|it| Some((it, ours(it.mark())?))) {
        let held = resources.has_load_balancer(&mark).then_some("its load balancer goes first");
        items.push(item(Kind::Port, &it.id, mark, held, false));
    }
    items
}
