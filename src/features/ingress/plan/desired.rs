//! Computes the pools and L7 policies that the Ingresses and Routes of a class ask for, with a notice for each request
//! that cannot be met.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde_json::json;

use super::certificates::DesiredCertificate;
use super::claims::{Claim, Claims, EMPTY_BACKEND};
use super::hosts::HostOwners;
use super::listeners::ListenerSettings;
use super::matching::Match;
use super::{BACKEND_CLOSED, NO_BACKEND, NoticesByObject, Scheme};
use crate::api::ingress::{Backend, BackendPort, Http, Routing};
use crate::api::kuryr_load_balancer::Relay;
use crate::api::notices::Notices;
use crate::api::octavia::L7Rule;
use crate::api::service::{EndpointSlice, Protocol, Service, ServicePort};
use crate::api::{ObjectKey, strong_digest};
use crate::shared::load_balancer::plan::endpoints::{NODE_ENDPOINT_REMEDY, serving_endpoints};

const MAX_RULES_PER_POLICY: usize = 50;

/// A backend's Service, with what the planner needs to know about its endpoints.
pub struct BackendService {
    pub service: Arc<Service>,
    pub slices: Vec<Arc<EndpointSlice>>,
    /// The relays through which the Service's own load balancer reaches endpoints on the nodes.
    pub relays: Vec<Relay>,
    /// The ports whose NetworkPolicies do not allow this load balancer, although the pods' security groups would.
    pub closed_ports: BTreeSet<u16>,
    /// The endpoints on nodes that the Service may not reach, each with the reason.
    pub refused: BTreeMap<IpAddr, String>,
}

#[derive(Default)]
pub struct DesiredState {
    /// The pools, by name.
    pub pools: BTreeMap<String, DesiredPool>,
    /// The policies of each listener, by position. A listener that has no entry here should not exist.
    pub policies: BTreeMap<Scheme, Vec<DesiredPolicy>>,
    pub listeners: ListenerSettings,
    pub certificates: Vec<DesiredCertificate>,
    /// The UIDs of the objects that were granted at least one claim.
    pub admitted: BTreeSet<String>,
    pub notices: NoticesByObject,
}

#[derive(Debug, Default)]
pub struct DesiredPool {
    /// The name of each member, by its address and port.
    pub members: BTreeMap<SocketAddr, String>,
    /// The UIDs of the objects whose policies lead to this pool.
    pub object_uids: BTreeSet<String>,
}

#[derive(Debug)]
pub struct DesiredPolicy {
    /// The name starts with a digest of the rules, so changing the rules replaces the policy.
    pub name: String,
    pub rules: Vec<L7Rule>,
    pub target: Target,
    pub matched: Match,
    /// The UID of the Ingress or Route that asks for the policy.
    pub object_uid: String,
}

#[derive(Debug, PartialEq)]
pub enum Target {
    /// The name of the pool.
    Pool(String),
    /// The scheme and host to redirect to.
    Redirect(String),
}

/// Sorts the objects oldest first. Creation times have only whole seconds, so this returns the order of the UIDs that
/// are tied or may yet be. Passing that as `earlier` next time keeps the order stable.
pub fn sort_by_age(objects: &mut [Arc<Routing>], earlier: &[String]) -> Vec<String> {
    objects.sort_by_cached_key(|it| {
        let version = it.object.resource_version.as_ref().and_then(|version| version.parse::<u64>().ok());
        (it.created, earlier.iter().position(|uid| uid == it.uid()).unwrap_or(usize::MAX), version, it.uid().to_owned())
    });
    let seconds = objects.chunk_by(|a, b| a.created == b.created);
    let latest = objects.last().map(|it| it.created);
    let tied = seconds.filter(|second| second.len() > 1 || second.first().map(|it| it.created) == latest);
    tied.flatten().map(|it| it.uid().into()).collect()
}

/// `objects` are sorted oldest first. `secured` are the hosts that have a certificate on port 443. Only endpoints in
/// the address family of `vip` become members.
pub fn desired_state(
    objects: &[Arc<Routing>],
    hosts: &HostOwners<'_>,
    secured: &BTreeSet<String>,
    vip: IpAddr,
    find_service: impl Fn(&ObjectKey) -> Option<BackendService>,
) -> DesiredState {
    let mut desired = DesiredState::default();
    let claims = Claims::new(objects, hosts, &mut desired.notices);
    for Claim { routing, backend, .. } in claims.held() {
        let notices = desired.notices.entry(routing.uid().into()).or_default();
        let members = members(&routing.key_of(&backend.service), &backend.port, vip, &find_service, notices);
        let members = members.unwrap_or_else(|(reason, text)| {
            notices.add(reason, text);
            BTreeMap::new()
        });
        desired.pools.entry(pool_name(routing, backend)).or_default().members = members;
        desired.admitted.insert(routing.uid().into());
    }
    for scheme in Scheme::BOTH {
        let policies = desired.policies_for(scheme, &claims.in_order(scheme, secured), secured);
        desired.policies.insert(scheme, policies);
    }
    desired
}

impl DesiredState {
    pub fn with_certificates(mut self, certificates: Vec<DesiredCertificate>, notices: NoticesByObject) -> Self {
        for (uid, notices) in notices {
            let own = self.notices.entry(uid).or_default();
            notices.iter().for_each(|(reason, text)| own.add(reason, text));
        }
        Self { certificates, ..self }
    }

    fn policies_for(&mut self, scheme: Scheme, claims: &[Claim<'_>], secured: &BTreeSet<String>) -> Vec<DesiredPolicy> {
        let mut policies = Vec::new();
        let mut served_over_http = Vec::<&Match>::new();
        for claim @ Claim { matched, routing, backend, .. } in claims {
            let mut rules = matched.rules();
            let target = match if scheme == Scheme::Http { claim.over_http(secured) } else { Http::Served } {
                Http::Served => {
                    served_over_http.push(matched);
                    self.use_pool(routing, backend)
                }
                Http::Closed => self.use_pool(routing, &EMPTY_BACKEND),
                // HAProxy applies redirects before it chooses a backend, whatever their position. So a redirect must
                // exclude the earlier paths that are served over plain HTTP.
                Http::Redirected => {
                    rules.extend(served_over_http.iter().filter_map(|earlier| matched.except(earlier)));
                    rules.truncate(MAX_RULES_PER_POLICY);
                    Target::Redirect(format!("https://{}", matched.host))
                }
            };
            let digest = strong_digest(&json!([rules, matches!(target, Target::Pool(_)), matched.to_string()]));
            let name = format!("{digest} {matched:.200}");
            let user = routing.uid().into();
            policies.push(DesiredPolicy { name, rules, target, matched: matched.clone(), object_uid: user });
        }
        policies
    }

    fn use_pool(&mut self, routing: &Routing, backend: &Backend) -> Target {
        let name = pool_name(routing, backend);
        self.pools.entry(name.clone()).or_default().object_uids.insert(routing.uid().into());
        Target::Pool(name)
    }
}

/// Returns the name of the pool without members, which answers 503 for the requests that this object must not serve.
pub fn empty_pool(routing: &Routing) -> String {
    pool_name(routing, &EMPTY_BACKEND)
}

fn pool_name(routing: &Routing, Backend { service, port }: &Backend) -> String {
    let port = match port {
        BackendPort::Named(name) => format!("{:.70}", name.escape_default().to_string()),
        BackendPort::Numbered(number) => number.to_string(),
        BackendPort::Target(number) => format!("(target {number})"),
        BackendPort::First => "(first)".into(),
        BackendPort::None => "(none)".into(),
    };
    format!("{}/{:.70}:{port}", routing.namespace(), service.escape_default().to_string())
}

/// The error holds the reason and the message for an Event.
fn members(
    key: &ObjectKey,
    named: &BackendPort,
    vip: IpAddr,
    find_service: impl Fn(&ObjectKey) -> Option<BackendService>,
    notices: &mut Notices,
) -> Result<BTreeMap<SocketAddr, String>, (&'static str, String)> {
    if *named == BackendPort::None {
        return Ok(BTreeMap::new());
    }
    let missing = |what: &str| (NO_BACKEND, format!("Service {:.130} {what}.", key.to_string()));
    let BackendService { service, slices, relays, closed_ports, refused } =
        find_service(key).ok_or_else(|| missing("does not exist. Make it"))?;
    let is_named = |port: &&ServicePort| match named {
        BackendPort::Named(name) => port.name == *name,
        BackendPort::Numbered(number) => i64::from(port.port) == *number,
        BackendPort::Target(number) => {
            port.target_port == *number || slices.iter().any(|it| it.number_of(port).map(i64::from) == Some(*number))
        }
        BackendPort::First | BackendPort::None => true,
    };
    let port = service.spec.ports.iter().filter(|port| port.protocol == Protocol::Tcp).find(is_named);
    let port = port.filter(|_| service.spec.r#type != "ExternalName");
    let port =
        port.ok_or_else(|| missing("has no such TCP port, or is an ExternalName. Name one that leads to pods"))?;
    if closed_ports.contains(&port.port) {
        let remedy = "Admit the load balancer's subnet by an ipBlock, and give the Service a cluster IP";
        return Err((BACKEND_CLOSED, format!("NetworkPolicies keep the load balancer from Service {key}. {remedy}.")));
    }
    refused.values().for_each(|why| notices.add(BACKEND_CLOSED, format!("{why}. {NODE_ENDPOINT_REMEDY}.")));
    let endpoints = serving_endpoints(slices.iter().map(|slice| &**slice), port, vip).into_iter();
    let endpoints = endpoints.filter(|(target, _)| !refused.contains_key(&target.ip())).map(|(target, endpoint)| {
        let relay = relays.iter().find(|relay| (relay.to, relay.protocol) == (target, Protocol::Tcp));
        let name = format!("{}/{:.150}", key.namespace, endpoint.pod.as_deref().unwrap_or(&key.name));
        (relay.map_or(target, |relay| relay.member), name)
    });
    Ok(endpoints.collect())
}
