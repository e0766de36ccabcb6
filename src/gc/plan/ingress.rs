//! What IngressClasses have in OpenStack. Each class's record comes before any of it.

use super::{Item, Kind, KubernetesObjects, OpenStackResources, Standing};
use crate::api::Id;
use crate::api::mark::{Mark, Owner};

pub fn appraise(resources: &OpenStackResources, objects: &KubernetesObjects, cluster: &str) -> Vec<Item> {
    let OpenStackResources { balancers, certificates, floating_ips, ports, .. } = resources;
    let ours = |mark: Option<Mark>| mark.filter(|it| it.cluster == cluster && matches!(it.owner, Owner::Ingress(_)));
    let record_of = |mark: &Mark| objects.ingress_records.iter().find(|it| it.spec.class_uid == mark.owner.id());
    let item = |kind, id: &Id, mark: Mark, held: Option<&'static str>, is_unused: bool| {
        let standing = match (record_of(&mark).filter(|_| !is_unused), held) {
            (Some(_), _) => Standing::Wanted,
            (None, Some(reason)) => Standing::Held(reason),
            (None, None) => Standing::Orphan("no IngressClass uses it"),
        };
        let purpose = record_of(&mark).map_or(mark.owner.to_string(), |it| format!("IngressClass {}", it.key()));
        Item { kind, id: id.clone(), purpose, is_inherited: false, standing }
    };
    let mut items = Vec::new();
    for (ip, mark) in floating_ips.iter().filter_map(|it| Some((it, ours(it.mark())?))) {
        // Whoever has attached it to something else is using it.
        let is_its_port = |id: &Id| ports.iter().any(|port| port.id == *id && port.mark().as_ref() == Some(&mark));
        if ip.port_id.as_ref().is_none_or(is_its_port) {
            items.push(item(Kind::FloatingIp, &ip.id, mark, None, false));
        }
    }
    for (it, mark) in balancers.iter().filter_map(|it| Some((it, ours(it.mark())?))) {
        let status = record_of(&mark).map(|record| &record.status);
        let is_twin = status.is_some_and(|status| status.settled.is_some() && status.balancer.as_ref() != Some(&it.id));
        items.push(item(
            Kind::Balancer,
            &it.id,
            mark,
            it.state.is_pending().then_some("Octavia is busy with it"),
            is_twin,
        ));
    }
    for (it, mark) in certificates.iter().filter_map(|it| Some((it, ours(Some(it.mark.clone()))?))) {
        let held = (resources.has_balancer(&mark).then_some("its load balancer goes first"))
            .or_else(|| resources.is_on_a_listener(&it.id).then_some("a listener has it"));
        // While the record says that its class uses Barbican, the class deletes its surplus certificates itself.
        let is_unused = record_of(&mark).is_some_and(|record| !record.status.uses_barbican);
        items.push(item(Kind::Certificate, &it.id, mark, held, is_unused));
    }
    for (it, mark) in ports.iter().filter_map(|it| Some((it, ours(it.mark())?))) {
        let held = resources.has_balancer(&mark).then_some("its load balancer goes first");
        items.push(item(Kind::Port, &it.id, mark, held, false));
    }
    items
}
