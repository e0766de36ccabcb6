//! Applies plans to the observed state of a load balancer, and routes requests through that state as HAProxy would.

mod access;
mod certificates;
mod hosts;
mod redirects;
mod routing;
mod steps;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use regex::Regex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Scheme;
use super::desired::{BackendService, DesiredState, desired_state};
use super::hosts::HostOwners;
use super::observed::{Listener, ObservedState, Policy};
use super::scheduler::FairScheduler;
use super::steps::{Step, tasks};
use crate::api::ObjectKey;
use crate::api::barbican::StoredCertificate;
use crate::api::ingress::{Ingress, Route, Routing};
use crate::api::kuryr_ingress::HostEntry;
use crate::api::mark::{Mark, Owner};
use crate::api::octavia::L7Rule;
use crate::config::GrantList;
use crate::testing::{from, id};

const VIP: [u8; 4] = [10, 96, 1, 1];

thread_local!(static MADE: Cell<u32> = const { Cell::new(0) });
thread_local!(static COMPILED: RefCell<HashMap<String, Regex>> = RefCell::default());

/// `name` has the form `namespace/name`, and is also used as the UID.
fn metadata(name: &str) -> Value {
    let key = ObjectKey::parse(name).unwrap();
    json!({"namespace": key.namespace, "name": key.name, "uid": name})
}

fn backend(service: &str) -> Value {
    json!({"service": {"name": service, "port": {"number": 80}}})
}

/// Each rule is a host, a path type, a path and a Service.
fn spec(rules: &[[&str; 4]]) -> Value {
    let rule = |[host, kind, path, service]: &[&str; 4]| {
        let paths = json!([{"pathType": kind, "path": path, "backend": backend(service)}]);
        json!({"host": host, "http": {"paths": paths}})
    };
    json!({"rules": Vec::from_iter(rules.iter().map(rule))})
}

fn ingress(name: &str, spec: Value) -> Arc<Routing> {
    from::<Ingress>(json!({"metadata": metadata(name), "spec": spec})).routing
}

fn route(name: &str, spec: Value) -> Route {
    from(json!({"metadata": metadata(name), "spec": spec}))
}

/// Every Service but `gone` has port 80, named `http`, which leads to 8080 on one pod.
fn backend_service(key: &ObjectKey) -> Option<BackendService> {
    let service = json!({"metadata": {}, "spec": {"ports": [{"name": "http", "port": 80, "targetPort": "web"}]}});
    let slice =
        json!({"metadata": {}, "ports": [{"name": "http", "port": 8080}], "endpoints": [{"addresses": ["10.0.0.5"]}]});
    let closed_ports = BTreeSet::from_iter((key.name == "closed").then_some(80));
    let refused = (key.name == "on-node").then(|| ([10, 0, 0, 5].into(), "It is a node".into())).into_iter().collect();
    let service = Arc::new(from(service));
    let slices = vec![Arc::new(from(slice))];
    (key.name != "gone").then_some(BackendService { service, slices, relays: Vec::new(), closed_ports, refused })
}

fn plan(objects: &[Arc<Routing>]) -> DesiredState {
    plan_with(objects, &[], &GrantList::default())
}

fn plan_with(objects: &[Arc<Routing>], recorded: &[HostEntry], shared: &GrantList) -> DesiredState {
    desired_state(objects, &HostOwners::new(objects, recorded, shared), &BTreeSet::new(), VIP.into(), backend_service)
}

fn reasons(desired: &DesiredState, uid: &str) -> Vec<&'static str> {
    desired.notices[uid].iter().map(|(reason, _)| reason).collect()
}

fn foreign_listener(policies: Vec<Policy>) -> Listener {
    let (name, allowed_cidrs, certificates) = Default::default();
    Listener { id: id("theirs"), is_ours: false, is_healthy: true, name, allowed_cidrs, certificates, policies }
}

fn empty() -> ObservedState {
    ObservedState { stored: Some(Vec::new()), ..ObservedState::default() }
}

/// Applies steps until none is left, and returns their number. `after_each` sees every intermediate state.
fn converge(desired: &DesiredState, observed: &mut ObservedState, mut after_each: impl FnMut(&ObservedState)) -> usize {
    let mut scheduler = FairScheduler::default();
    let now = Instant::now();
    for count in 0..5000 {
        let Some(task) = scheduler.next(tasks(desired, observed), now) else {
            if std::mem::take(&mut observed.is_unconfirmed) {
                continue;
            }
            return count;
        };
        let created = id(&format!("made-{}", MADE.replace(MADE.get() + 1)));
        if let Step::StoreCertificate(certificate) = &task.step {
            let mark = Mark { cluster: "c".into(), owner: Owner::Ingress("u".into()) };
            let digest = certificate.entry.digest.clone();
            observed.stored.as_mut().unwrap().push(StoredCertificate {
                id: created.clone(),
                reference: digest.clone(),
                mark,
                digest,
            });
        }
        observed.apply(task.step, Some(created));
        after_each(observed);
    }
    panic!("it does not converge");
}

fn built(desired: &DesiredState) -> ObservedState {
    let mut observed = empty();
    converge(desired, &mut observed, |_| ());
    observed
}

/// Returns the Service that gets the request, the URL that it is redirected to, or `503`.
fn answer(observed: &ObservedState, scheme: Scheme, host: &str, path: &str) -> String {
    let holds = |rule: &L7Rule| {
        let (case, text) = if rule.r#type == "HOST_NAME" { ("(?i)", host) } else { ("", path) };
        let is_match = COMPILED.with_borrow_mut(|all| {
            all.entry(format!("{case}{}", rule.value)).or_insert_with_key(|it| Regex::new(it).unwrap()).is_match(text)
        });
        is_match != rule.invert
    };
    let matches =
        |it: &&Policy| it.is_enabled && it.rules.as_ref().is_some_and(|all| !all.is_empty() && all.iter().all(holds));
    let matching =
        Vec::from_iter(observed.listeners.get(&scheme).into_iter().flat_map(|it| &it.policies).filter(matches));
    let service = |policy: &Policy| {
        let pool = observed.pools.iter().find(|pool| Some(&pool.id) == policy.pool.as_ref()).unwrap();
        Some(pool.name.split(['/', ':']).nth(1)?.to_owned()).filter(|_| !pool.members.is_empty())
    };
    let redirect = matching.iter().find_map(|policy| policy.redirect.clone());
    redirect.or_else(|| service(matching.first()?)).unwrap_or("503".into())
}
