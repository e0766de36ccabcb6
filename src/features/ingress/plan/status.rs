//! Computes the statuses of Ingresses and Routes. A function returns `None` if the status needs no change.

use std::collections::HashSet;
use std::net::IpAddr;

use serde_json::{Value, json};

use super::desired::DesiredState;
use super::observed::ObservedState;
use super::steps::Task;
use super::{Scheme, TAKEN};
use crate::api::event::NOT_HONOURED;
use crate::api::ingress::{Ingress, Route};

/// Returns the UIDs of the objects whose rules are fully in place. `tasks` are all the remaining tasks.
pub fn finished_objects<'w>(
    desired: &'w DesiredState,
    observed: &ObservedState,
    tasks: &[Task<'_>],
) -> HashSet<&'w str> {
    let has_listener = observed.listeners.contains_key(&Scheme::Http) || observed.blocked.contains(&Scheme::Http);
    let waiting: HashSet<_> = tasks.iter().flat_map(|task| &task.object_uids).collect();
    let planned = desired.notices.keys().map(String::as_str).filter(|_| has_listener && !observed.awaits_barbican());
    planned.filter(|uid| !waiting.contains(uid)).collect()
}

pub fn served_ingress_status(ingress: &Ingress, address: IpAddr) -> Option<Value> {
    (ingress.addresses != [address.to_string()]).then(|| json!({"loadBalancer": {"ingress": [{"ip": address}]}}))
}

/// Removes our address from an Ingress that is not, or no longer, in the class with that address.
pub fn cleared_ingress_status(ingress: &Ingress, address: IpAddr) -> Option<Value> {
    (ingress.addresses == [address.to_string()]).then(|| json!({"loadBalancer": {"ingress": null}}))
}

/// `served` is `None` if the class does not serve Routes, which removes its entry from the status.
pub fn route_status(route: &Route, class: &str, served: Option<(&DesiredState, IpAddr)>) -> Option<Value> {
    let (own, mut entries): (Vec<_>, Vec<_>) = route.routers.iter().cloned().partition(|it| it["routerName"] == class);
    let entry = served.map(|(desired, address)| {
        let uid = route.routing.uid();
        let mut condition = json!({"type": "Admitted", "status": "True"});
        if !desired.admitted.contains(uid) {
            let mut notices = desired.notices.get(uid).into_iter().flat_map(|notices| notices.iter());
            let (reason, message) =
                notices.find(|(reason, _)| [TAKEN, NOT_HONOURED].contains(reason)).unwrap_or_default();
            condition = json!({"type": "Admitted", "status": "False", "reason": reason, "message": message});
        }
        json!({"host": route.host, "routerName": class, "routerCanonicalHostname": address, "conditions": [condition]})
    });
    // Compare only the fields that we set, because the API server may add others.
    let compared_fields = |it: &Value| {
        json!([
            it["host"],
            it["routerCanonicalHostname"],
            it["conditions"][0]["status"],
            it["conditions"][0]["message"]
        ])
    };
    // Another router may have the same name as our class, such as OpenShift's `default`. Only our entries have an IP
    // address as their host name.
    let is_ours =
        |it: &Value| it["routerCanonicalHostname"].as_str().is_some_and(|text| text.parse::<IpAddr>().is_ok());
    if !own.iter().all(is_ours) || own.iter().map(compared_fields).eq(entry.iter().map(compared_fields)) {
        return None;
    }
    entries.extend(entry);
    Some(json!({"ingress": entries}))
}
