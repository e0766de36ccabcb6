//! Each step as a request to Octavia.

use std::net::SocketAddr;

use http::Method;
use serde_json::{Value, json};

use super::steps::{Part, Step};
use super::wanted::{Wanted, WantedListener, WantedMember};
use crate::api::mark::Mark;
use crate::api::neutron::LONGEST_NAME;
use crate::api::octavia::Request;
use crate::shared::load_balancer::plan::requests::{deletion, enabling, with, without_nulls};

/// On the OVN provider no member can leave until the last of the create call is in, at over a second each.
const OVN_MEMBERS_AT_CREATION: usize = 10;
/// For each member that it adds, the OVN provider reads back every listener and pool that the balancer has by then.
/// With more ports than this, it is faster to add the listeners afterwards.
const OVN_LISTENERS_AT_CREATION: usize = 4;

/// The listener's description. Octavia fills in defaults, so only this tells that a timeout was ours and is to go.
pub(super) fn timeouts_note(wanted: &Wanted) -> String {
    let set = [("client", wanted.client_timeout), ("member", wanted.member_timeout)];
    let notes = set.into_iter().filter_map(|(side, timeout)| Some(format!("{side} timeout {} ms", timeout?)));
    notes.collect::<Vec<_>>().join(", ")
}

fn named(wanted: &Wanted, name: &str, fields: Value) -> Value {
    let name: String = name.chars().take(LONGEST_NAME).collect();
    without_nulls(with(fields, json!({"name": name, "tags": Some(&wanted.tags).filter(|tags| !tags.is_empty())})))
}

/// In an update, null restores Octavia's default.
fn listener_settings(wanted: &Wanted, listener: &WantedListener) -> Value {
    let mut settings = json!({"admin_state_up": true});
    if !wanted.provider.is_ovn() {
        settings["allowed_cidrs"] = json!(Some(&listener.allowed_cidrs).filter(|cidrs| !cidrs.is_empty()));
    }
    if wanted.has_timeouts(listener.protocol.name()) {
        settings["description"] = timeouts_note(wanted).into();
        settings["timeout_client_data"] = json!(wanted.client_timeout);
        settings["timeout_member_data"] = json!(wanted.member_timeout);
    }
    settings
}

fn listener(wanted: &Wanted, listener: &WantedListener) -> Value {
    let fields = json!({"protocol": listener.protocol, "protocol_port": listener.port});
    named(wanted, &listener.name, with(fields, listener_settings(wanted, listener)))
}

fn pool_settings(wanted: &Wanted) -> Value {
    // Without admin_state_up, an update puts a pool of the OVN provider in ERROR.
    json!({"admin_state_up": true, "lb_algorithm": wanted.provider.algorithm, "session_persistence": wanted.persistence})
}

fn pool(wanted: &Wanted, listener: &WantedListener) -> Value {
    named(wanted, &listener.name, with(pool_settings(wanted), json!({"protocol": listener.protocol})))
}

fn member(wanted: &Wanted, target: SocketAddr, member: &WantedMember) -> Value {
    let fields = json!({
        "address": target.ip(), "protocol_port": target.port(), "subnet_id": member.subnet, "admin_state_up": true,
    });
    named(wanted, &member.name, fields)
}

/// The listeners, pools and members of the create call. Nothing can stop that call's work, and the OVN provider serves
/// no other balancer meanwhile, so it gets few members and the steps add the rest.
fn children(wanted: &Wanted) -> Value {
    let is_ovn = wanted.provider.is_ovn();
    let served = (OVN_MEMBERS_AT_CREATION / wanted.vips.len().max(1)).min(wanted.listeners.len()).max(1);
    let each = (OVN_MEMBERS_AT_CREATION / (served * wanted.vips.len().max(1))).max(1);
    let whole_pool = |(index, one): (usize, &WantedListener)| {
        let most = match is_ovn {
            false => usize::MAX,
            true if index < served => each,
            true => 0,
        };
        let family = |is_v4| one.members.iter().filter(move |(target, _)| target.is_ipv4() == is_v4).take(most);
        let members = family(true).chain(family(false)).map(|(target, it)| member(wanted, *target, it));
        with(pool(wanted, one), json!({"members": members.collect::<Vec<_>>()}))
    };
    let pools = wanted.listeners.iter().enumerate().map(whole_pool);
    // Only a pool of the create call gets OVN's affinity.
    if is_ovn && wanted.listeners.len() > OVN_LISTENERS_AT_CREATION && wanted.persistence.is_none() {
        return json!({"pools": Vec::from_iter(pools.take(served))});
    }
    let whole_listener = |(one, pool): (_, Value)| with(listener(wanted, one), json!({"default_pool": pool}));
    json!({"listeners": Vec::from_iter(wanted.listeners.iter().zip(pools).map(whole_listener))})
}

fn balancer(wanted: &Wanted, mark: &Mark) -> Value {
    let first = wanted.vips.first();
    let further = wanted.vips.get(1..).filter(|vips| !vips.is_empty());
    let fields = json!({
        "description": mark.to_string(),
        "project_id": wanted.project,
        "provider": wanted.provider.name,
        "vip_address": first.map(|vip| vip.ip_address),
        "vip_subnet_id": first.map(|vip| &vip.subnet_id),
        "additional_vips": further,
    });
    named(wanted, &wanted.name, with(fields, children(wanted)))
}

pub fn request<'a>(step: &Step<'a>, wanted: &Wanted, mark: &Mark) -> Request<'a> {
    let post = |path, body| Request { method: Method::POST, path, body: Some(body) };
    let put = |path, body| Request { method: Method::PUT, path, body: Some(body) };
    let delete = |path| Request { method: Method::DELETE, path, body: None };
    match *step {
        Step::Create => post(vec!["loadbalancers"], json!({"loadbalancer": balancer(wanted, mark)})),
        Step::Rebuild(id, _) => deletion(id),
        Step::Enable(id) => enabling(id),
        Step::CreateListener(id, one, pool) => {
            let links = without_nulls(json!({"loadbalancer_id": id, "default_pool_id": pool}));
            post(vec!["listeners"], json!({"listener": with(listener(wanted, one), links)}))
        }
        Step::UpdateListener(it, one) => {
            put(vec!["listeners", it.id.as_str()], json!({"listener": listener_settings(wanted, one)}))
        }
        Step::DeleteListener(id) => delete(vec!["listeners", id.as_str()]),
        Step::CreatePool(id, one) => {
            post(vec!["pools"], json!({"pool": with(pool(wanted, one), json!({"listener_id": id}))}))
        }
        Step::UpdatePool(it) => {
            // The pool API refuses the timeout that goes with OVN's affinity.
            let settings =
                if wanted.provider.is_ovn() { json!({"admin_state_up": true}) } else { pool_settings(wanted) };
            put(vec!["pools", it.id.as_str()], json!({"pool": settings}))
        }
        Step::DeletePool(id) => delete(vec!["pools", id.as_str()]),
        Step::AddMember(id, one, target) => {
            let fields = one.members.get(&target).map(|it| member(wanted, target, it));
            post(vec!["pools", id.as_str(), "members"], json!({"member": fields}))
        }
        Step::RemoveMember(id, it) => delete(vec!["pools", id.as_str(), "members", it.id.as_str()]),
        Step::Replace(Part::Listener(it)) => delete(vec!["listeners", it.id.as_str()]),
        Step::Replace(Part::Pool(it)) => delete(vec!["pools", it.id.as_str()]),
        Step::Replace(Part::Member(pool, it)) => delete(vec!["pools", pool.id.as_str(), "members", it.id.as_str()]),
        Step::SetMembers(it, one) => {
            let members = one.members.iter().map(|(target, planned)| {
                // A member keeps its subnet for life.
                let kept = it.members.iter().find(|old| old.target() == *target).and_then(|old| old.subnet_id.clone());
                let subnet = kept.unwrap_or_else(|| planned.subnet.clone());
                member(wanted, *target, &WantedMember { subnet, name: planned.name.clone() })
            });
            put(vec!["pools", it.id.as_str(), "members"], json!({"members": members.collect::<Vec<_>>()}))
        }
    }
}
