//! What a class writes into the statuses of Ingresses and Routes. A status is `None` if nothing changes.

use std::collections::HashSet;
use std::net::IpAddr;

use serde_json::{Value, json};

use super::present::Present;
use super::steps::Task;
use super::wanted::Wanted;
use super::{Scheme, TAKEN};
use crate::api::event::NOT_HONOURED;
use crate::api::ingress::{Ingress, Route};

/// The UIDs of the objects whose rules the balancer has, given all `tasks` that are left.
pub fn finished<'w>(wanted: &'w Wanted, present: &Present, tasks: &[Task<'_>]) -> HashSet<&'w str> {
    let has_listener = present.listeners.contains_key(&Scheme::Http) || present.blocked.contains(&Scheme::Http);
    let waiting: HashSet<_> = tasks.iter().flat_map(|task| &task.users).collect();
    let planned = wanted.notices.keys().map(String::as_str).filter(|_| has_listener && !present.awaits_barbican());
    planned.filter(|uid| !waiting.contains(uid)).collect()
}

pub fn of_served_ingress(ingress: &Ingress, address: IpAddr) -> Option<Value> {
    (ingress.addresses != [address.to_string()]).then(|| json!({"loadBalancer": {"ingress": [{"ip": address}]}}))
}

/// Of one that is not, or no longer, in the class with this address.
pub fn of_other_ingress(ingress: &Ingress, address: IpAddr) -> Option<Value> {
    (ingress.addresses == [address.to_string()]).then(|| json!({"loadBalancer": {"ingress": null}}))
}

/// `served` is `None` if the class does not serve Routes, or no longer.
pub fn of_route(route: &Route, class: &str, served: Option<(&Wanted, IpAddr)>) -> Option<Value> {
    let (own, mut entries): (Vec<_>, Vec<_>) = route.routers.iter().cloned().partition(|it| it["routerName"] == class);
    let entry = served.map(|(wanted, address)| {
        let uid = route.routing.uid();
        let mut condition = json!({"type": "Admitted", "status": "True"});
        if !wanted.admitted.contains(uid) {
            let mut notices = wanted.notices.get(uid).into_iter().flat_map(|notices| notices.iter());
            let (reason, message) =
                notices.find(|(reason, _)| [TAKEN, NOT_HONOURED].contains(reason)).unwrap_or_default();
            condition = json!({"type": "Admitted", "status": "False", "reason": reason, "message": message});
        }
        json!({"host": route.host, "routerName": class, "routerCanonicalHostname": address, "conditions": [condition]})
    });
    // The API server may add fields. And another router may have our name, as OpenShift's has `default`.
    let gist = |it: &Value| {
        json!([
            it["host"],
            it["routerCanonicalHostname"],
            it["conditions"][0]["status"],
            it["conditions"][0]["message"]
        ])
    };
    let is_ours =
        |it: &Value| it["routerCanonicalHostname"].as_str().is_some_and(|text| text.parse::<IpAddr>().is_ok());
    if !own.iter().all(is_ours) || own.iter().map(gist).eq(entry.iter().map(gist)) {
        return None;
    }
    entries.extend(entry);
    Some(json!({"ingress": entries}))
}
