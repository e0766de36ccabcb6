//! Finds the Ingresses and Routes that an upgrade from 11.0.0 affects, for `kuryrctl migrate check`. That release
//! did not reserve hosts for namespaces, redirect Ingresses from port 80 to HTTPS, or limit their clients.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::certificates::secured_hosts;
use super::claims::Claims;
use super::desired::sort_by_age;
use super::hosts::{HostOwners, HostRefusal, claimed_by};
use super::{NoticesByObject, Scheme};
use crate::api::ingress::{
    Http, Ingress, IngressClass, REDIRECT_ANNOTATIONS, Route, Routing, objects_in_class, with_dedicated,
};
use crate::api::kuryr_ingress::{IngressStatus, KuryrIngress};
use crate::config::{ControllerSettings, GrantList};
use crate::shared::plan::upgrade::Change;

/// A class whose KuryrIngress already lists hosts has been upgraded, and is skipped.
pub fn affected_objects(
    classes: &[IngressClass],
    ingresses: &[Ingress],
    routes: &[Route],
    kuryr_ingresses: &[KuryrIngress],
    settings: &ControllerSettings,
) -> BTreeSet<Change> {
    let mut all = BTreeSet::new();
    for class in classes.iter().filter(|class| class.is_ours) {
        let kuryr_ingress =
            kuryr_ingresses.iter().find(|it| it.spec.class_uid == class.uid() && it.status.hosts.is_empty());
        let Some(kuryr_ingress) = kuryr_ingress else { continue };
        // Such an Ingress's status shows the class's address until its own load balancer serves it.
        let shared = Vec::from_iter(kuryr_ingress.status.address.map(|address| address.to_string()));
        let dedicated = with_dedicated([class], ingresses).split_off(1);
        for ingress in
            ingresses.iter().filter(|it| it.addresses == shared && dedicated.iter().any(|own| it.is_in_class(own)))
        {
            all.insert(Change {
                object: ingress.routing.to_string(),
                effect:
                    "It gets a load balancer and an address of its own, to enforce its source ranges or to be internal"
                        .into(),
                remedy: "Point its DNS names there, or remove that annotation".into(),
            });
        }
        let routes = routes.iter().filter(|_| settings.ingress.is_main(class.name()));
        all.extend(affected_in_class(
            objects_in_class(class, ingresses, routes),
            &kuryr_ingress.status,
            &settings.grants.shared_hosts,
        ));
    }
    all
}

pub(super) fn affected_in_class(
    mut objects: Vec<Arc<Routing>>,
    status: &IngressStatus,
    shared: &GrantList,
) -> BTreeSet<Change> {
    sort_by_age(&mut objects, &status.seniority);
    let hosts = HostOwners::new(&objects, &[], shared);
    let claims = Claims::new(&objects, &hosts, &mut NoticesByObject::new());
    let mut all = BTreeSet::new();
    let mut add =
        |routing: &Routing, effect, remedy| all.insert(Change { object: routing.to_string(), effect, remedy });
    for (routing, host) in objects.iter().flat_map(|routing| claimed_by(routing).map(move |host| (routing, host))) {
        if let Some(HostRefusal { cause, remedy }) = hosts.refusal(routing.namespace(), host) {
            add(routing, format!("It loses a host: {cause}"), remedy);
        }
    }
    for (host, claim) in claims.blocked_wider_claims() {
        let namespace = claim.routing.namespace();
        let owner = hosts.owner(host).unwrap_or_default();
        let effect = format!("It no longer gets the requests for {host} that namespace {owner} has no rule for");
        add(claim.routing, effect, format!("To keep them, add `{namespace}:{host}` to [grants] shared_hosts"));
    }
    let secured = secured_hosts(&objects, &hosts, &status.certificates);
    for claim in claims.in_order(Scheme::Http, &secured).iter().filter(|claim| claim.routing.http.is_none()) {
        let host = &claim.matched.host;
        let [annotation, ..] = REDIRECT_ANNOTATIONS;
        let effect = match claim.over_http(&secured) {
            Http::Served => continue,
            Http::Redirected => format!("Port 80 redirects {host} to HTTPS"),
            Http::Closed => format!("Port 80 answers 503 for {host}, since a wildcard cannot be redirected"),
        };
        add(claim.routing, effect, format!("To keep plain HTTP, annotate it with {annotation}=false"));
    }
    all
}
