//! Plans the load balancer that keeps the connections of removed members open on the OVN provider.
//!
//! A router in OVN translates a reply to a client outside only while its sender is a member of some load balancer on
//! that router. So removing a member cuts its open connections, although it would still answer them. To prevent that,
//! the member is first added to a load balancer that nobody calls. The cluster has at most one for each protocol.

use std::net::SocketAddr;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use super::desired::DesiredLoadBalancer;
use super::steps::Step;
use crate::api::mark::{Mark, Owner};
use crate::api::octavia::{LoadBalancer, LoadBalancerTree, Member, Request};
use crate::api::service::Protocol;
use crate::api::{Id, ObjectKey};
use crate::shared::load_balancer::plan::provider::{OVN, OVN_ALGORITHM};
use crate::shared::load_balancer::plan::requests::{delete_request, without_nulls};

/// How long the connections of a removed member may go on.
pub const DRAINING_TIME: Duration = Duration::from_secs(3600);
/// The OVN provider gets slower with each member. Beyond this many, the oldest makes room.
const MAX_MEMBERS: usize = 200;
/// The port of the discard protocol. The listener has to have one, but no client is meant to call it.
const LISTENER_PORT: u16 = 9;

/// A member that is about to be removed from a Service's load balancer, and that still answers.
#[derive(Clone, Debug, PartialEq)]
pub struct Leaving {
    /// The name of its pool, which says whose member it was.
    pub name: String,
    pub protocol: Protocol,
    pub target: SocketAddr,
    /// Whether its last backend is terminating, so that it will soon fail new calls.
    pub is_urgent: bool,
}

/// Where the load balancer for draining is created.
pub struct Placement<'a> {
    pub mark: &'a Mark,
    pub project: Option<&'a Id>,
    /// A subnet on the pods' router. The Service subnet would not do, since its addresses belong to Kubernetes.
    pub subnet: &'a Id,
    pub tags: &'a [String],
}

pub enum Progress<'a> {
    /// The member with this id keeps the connections open.
    Kept(&'a Id),
    Pending,
    Call(Request<'a>),
}

pub fn owner(protocol: Protocol) -> Owner {
    Owner::Draining(protocol.name().into())
}

pub fn name(protocol: Protocol) -> String {
    format!("kuryr-draining-{protocol}")
}

pub fn is_for_draining(balancer: &LoadBalancer, cluster: &str) -> bool {
    balancer.mark().is_some_and(|mark| mark.cluster == cluster && matches!(mark.owner, Owner::Draining(_)))
}

/// Returns the member that `step` removes, if that would cut connections through the floating IP.
pub fn leaving(step: &Step<'_>, desired: &DesiredLoadBalancer, tree: &LoadBalancerTree) -> Option<Leaving> {
    let Step::RemoveMember(pool, member) = *step else { return None };
    let name = &tree.pools.iter().find(|it| it.id == *pool)?.name;
    let listener = desired.listeners.iter().find(|it| it.name == *name)?;
    let target = member.target();
    let is_urgent = !listener.still_serving.contains(&target);
    // A floating IP leads only to members with IPv4.
    let has_connections = target.is_ipv4() && (!is_urgent || listener.finishing.contains(&target));
    has_connections.then(|| Leaving { name: name.clone(), protocol: listener.protocol, target, is_urgent })
}

/// Says what remains to be done for `leaving`. `tree` is the load balancer for its protocol, if there is one.
pub fn progress<'a>(leaving: &Leaving, tree: Option<&'a LoadBalancerTree>, placement: &Placement<'_>) -> Progress<'a> {
    let member = json!({
        "name": leaving.name, "address": leaving.target.ip(), "protocol_port": leaving.target.port(),
        "subnet_id": placement.subnet, "admin_state_up": true,
    });
    let Some(tree) = tree else { return Progress::Call(creation(leaving.protocol, member, placement)) };
    if tree.is_pending() {
        return Progress::Pending;
    }
    if is_broken(tree) {
        return Progress::Call(delete_request(&tree.load_balancer.id));
    }
    let present = members(tree).find(|(_, it)| it.target() == leaving.target);
    Progress::Call(match (present, members(tree).next()) {
        (Some((_, it)), _) if !it.state.has_failed() => return Progress::Kept(&it.id),
        (Some(failed), _) => removal(failed),
        // Octavia lists the oldest member first.
        (None, Some(oldest)) if members(tree).count() >= MAX_MEMBERS => removal(oldest),
        (None, _) => {
            let path = tree.pools.iter().flat_map(|pool| ["pools", pool.id.as_str(), "members"]).collect();
            Request { method: Method::POST, path, body: Some(json!({"member": member})) }
        }
    })
}

/// Returns the next call that removes what has had its time. The load balancer goes with its last member.
pub fn expiry(tree: &LoadBalancerTree, has_expired: impl Fn(&Member) -> bool) -> Option<Request<'_>> {
    match () {
        () if tree.is_pending() => None,
        () if is_broken(tree) || members(tree).all(|(_, it)| has_expired(it)) => {
            Some(delete_request(&tree.load_balancer.id))
        }
        () => members(tree).find(|(_, it)| has_expired(it)).map(removal),
    }
}

/// Returns the Service whose member this was. Its name is that of a pool, `namespace/name:protocol:port`.
pub fn service_of(member: &Member) -> Option<ObjectKey> {
    ObjectKey::parse(member.name.split_once(':')?.0)
}

/// Returns each member with the id of its pool.
pub fn members(tree: &LoadBalancerTree) -> impl Iterator<Item = (&Id, &Member)> {
    tree.pools.iter().flat_map(|pool| pool.members.iter().map(|member| (&pool.id, member)))
}

fn is_broken(tree: &LoadBalancerTree) -> bool {
    let ([listener], [pool]) = (&tree.listeners[..], &tree.pools[..]) else { return true };
    [&tree.load_balancer.state, &listener.state, &pool.state].iter().any(|it| it.has_failed() || !it.admin_state_up)
}

fn removal<'a>((pool, member): (&'a Id, &'a Member)) -> Request<'a> {
    Request { method: Method::DELETE, path: vec!["pools", pool.as_str(), "members", member.id.as_str()], body: None }
}

fn creation(protocol: Protocol, member: Value, placement: &Placement<'_>) -> Request<'static> {
    let (name, protocol) = (name(protocol), protocol.name());
    let pool = json!({"name": name, "protocol": protocol, "lb_algorithm": OVN_ALGORITHM, "members": [member]});
    let balancer = json!({
        "name": name,
        "description": placement.mark.to_string(),
        "tags": Some(placement.tags).filter(|tags| !tags.is_empty()),
        "project_id": placement.project,
        "provider": OVN,
        "vip_subnet_id": placement.subnet,
        "listeners": [{"name": name, "protocol": protocol, "protocol_port": LISTENER_PORT, "default_pool": pool}],
    });
    let body = Some(json!({"loadbalancer": without_nulls(balancer)}));
    Request { method: Method::POST, path: vec!["loadbalancers"], body }
}
