//! Turns each [`Step`] into a request to Octavia.

use std::net::SocketAddr;

use http::Method;
use serde_json::{Value, json};

use super::annotations::{ListenerSettings, PREFIX};
use super::batches::Batch;
use super::desired::{DesiredListener, DesiredLoadBalancer, DesiredMember};
use super::steps::{Part, Step};
use crate::api::Id;
use crate::api::mark::Mark;
use crate::api::neutron::MAX_NAME_LENGTH;
use crate::api::octavia::Request;
use crate::api::service::Protocol;
use crate::shared::load_balancer::plan::requests::{delete_request, enable_request, merge_fields, without_nulls};

/// The OVN provider takes over a second for each member of the create call, and no member can be removed until it has
/// added them all.
const OVN_MEMBERS_AT_CREATION: usize = 10;
/// For each member that it adds, the OVN provider rereads every listener and pool of the load balancer. With more ports
/// than this, it is faster to add the listeners after the members.
const OVN_LISTENERS_AT_CREATION: usize = 4;
const FORWARDED_FOR: &str = "X-Forwarded-For";

/// Returns the listener's description, which lists the settings that we have made. Octavia fills in defaults for the
/// others, so this is the only way to know later that a setting was ours and must be reset.
pub(super) fn description(settings: &ListenerSettings) -> String {
    let timeouts = [
        ("client", settings.client_timeout),
        ("member", settings.member_timeout),
        ("connect", settings.connect_timeout),
        ("inspect", settings.inspect_timeout),
    ];
    let timeouts = timeouts.into_iter().filter_map(|(side, timeout)| Some(format!("{side} timeout {} ms", timeout?)));
    let limit = settings.connection_limit.map(|limit| format!("at most {limit} connections"));
    Vec::from_iter(timeouts.chain(limit).chain(settings.adds_forwarded_for.then(|| FORWARDED_FOR.into()))).join(", ")
}

/// Adds the name and the tags to the fields of a create request, and drops the nulls.
fn with_name_and_tags(desired: &DesiredLoadBalancer, name: &str, fields: Value) -> Value {
    let name: String = name.chars().take(MAX_NAME_LENGTH).collect();
    without_nulls(merge_fields(
        fields,
        json!({"name": name, "tags": Some(&desired.tags).filter(|tags| !tags.is_empty())}),
    ))
}

/// In an update, null restores Octavia's default.
fn listener_settings(desired: &DesiredLoadBalancer, listener: &DesiredListener) -> Value {
    let mut settings = json!({"admin_state_up": true});
    if !desired.provider.is_ovn() {
        settings["allowed_cidrs"] = json!(Some(&listener.allowed_cidrs).filter(|cidrs| !cidrs.is_empty()));
    }
    let Some(proxy) = &listener.settings else { return settings };
    settings = merge_fields(
        settings,
        json!({
            "description": description(proxy),
            "timeout_client_data": proxy.client_timeout,
            "timeout_member_data": proxy.member_timeout,
            "timeout_member_connect": proxy.connect_timeout,
            "timeout_tcp_inspect": proxy.inspect_timeout,
            "connection_limit": proxy.connection_limit,
        }),
    );
    if listener.listener_protocol() != listener.protocol.name() {
        settings["insert_headers"] = json!({FORWARDED_FOR: proxy.adds_forwarded_for.to_string()});
    }
    proxy.certificate.iter().for_each(|reference| settings["default_tls_container_ref"] = json!(reference));
    settings
}

fn listener(desired: &DesiredLoadBalancer, listener: &DesiredListener) -> Value {
    let fields = json!({"protocol": listener.listener_protocol(), "protocol_port": listener.port});
    with_name_and_tags(desired, &listener.name, merge_fields(fields, listener_settings(desired, listener)))
}

fn pool_settings(listener: &DesiredListener) -> Value {
    // If an update lacks `admin_state_up`, the OVN provider puts the pool in ERROR.
    json!({"admin_state_up": true, "lb_algorithm": listener.algorithm, "session_persistence": listener.persistence})
}

fn pool(desired: &DesiredLoadBalancer, listener: &DesiredListener) -> Value {
    let fields = merge_fields(pool_settings(listener), json!({"protocol": listener.pool_protocol()}));
    with_name_and_tags(desired, &listener.name, fields)
}

fn monitor(desired: &DesiredLoadBalancer, listener: &DesiredListener, pool: &Id) -> Value {
    let kind = if listener.protocol == Protocol::Udp { "UDP-CONNECT" } else { listener.protocol.name() };
    let fields = json!({"pool_id": pool, "type": kind, "admin_state_up": true});
    with_name_and_tags(desired, &listener.name, merge_fields(fields, json!(listener.probes)))
}

fn member(desired: &DesiredLoadBalancer, target: SocketAddr, member: &DesiredMember) -> Value {
    let fields = json!({
        "address": target.ip(), "protocol_port": target.port(), "subnet_id": member.subnet, "admin_state_up": true,
    });
    with_name_and_tags(desired, &member.name, fields)
}

/// Returns the listeners, pools and members to include in the create call. That call cannot be interrupted, and the OVN
/// provider works on no other load balancer until it is done. So on OVN it includes only a few members, and later steps
/// add the rest. They are all of the first address family, because we cannot know yet whether the second is served, and a
/// release that does not serve it refuses the call halfway.
fn children(desired: &DesiredLoadBalancer) -> Value {
    let is_ovn = desired.provider.is_ovn();
    let pools_with_members = desired.listeners.len().clamp(1, OVN_MEMBERS_AT_CREATION);
    let is_first_family =
        |target: &SocketAddr| desired.vips.first().is_some_and(|vip| vip.ip_address.is_ipv4() == target.is_ipv4());
    let whole_pool = |(index, desired_listener): (usize, &DesiredListener)| {
        let limit = match is_ovn {
            false => usize::MAX,
            true if desired.is_published_early() => usize::from(index == 0),
            true if index < pools_with_members => OVN_MEMBERS_AT_CREATION / pools_with_members,
            true => 0,
        };
        let members = desired_listener.members.iter().filter(|(target, _)| !is_ovn || is_first_family(target));
        let members = members.take(limit).map(|(target, it)| member(desired, *target, it));
        merge_fields(pool(desired, desired_listener), json!({"members": members.collect::<Vec<_>>()}))
    };
    let pools = desired.listeners.iter().enumerate().map(whole_pool);
    // The OVN provider applies session affinity only to pools in the create call, so with affinity all must be there.
    let has_affinity = desired.listeners.iter().any(|listener| listener.persistence.is_some());
    if is_ovn && desired.listeners.len() > OVN_LISTENERS_AT_CREATION && !has_affinity {
        return json!({"pools": Vec::from_iter(pools.take(pools_with_members))});
    }
    let whole_listener = |(desired_listener, pool): (_, Value)| {
        merge_fields(listener(desired, desired_listener), json!({"default_pool": pool}))
    };
    json!({"listeners": Vec::from_iter(desired.listeners.iter().zip(pools).map(whole_listener))})
}

fn load_balancer(desired: &DesiredLoadBalancer, mark: &Mark) -> Value {
    let first = desired.vips.first();
    let additional = desired.vips.get(1..).filter(|vips| !vips.is_empty());
    let fields = json!({
        "description": mark.to_string(),
        "project_id": desired.project,
        "provider": desired.provider.name,
        "flavor_id": desired.flavor,
        "availability_zone": desired.zone,
        "vip_address": first.map(|vip| vip.ip_address),
        "vip_subnet_id": first.map(|vip| &vip.subnet_id),
        "additional_vips": additional,
    });
    with_name_and_tags(desired, &desired.name, merge_fields(fields, children(desired)))
}

/// Returns the annotations whose values go into the step's request, and which only Octavia can check.
pub fn annotations_in(step: &Step<'_>, desired: &DesiredLoadBalancer) -> Vec<String> {
    let listener = match step {
        Step::Create => desired.listeners.iter().find(|listener| listener.settings.is_some()),
        Step::CreateListener(_, it, _) | Step::UpdateListener(_, it) | Step::CreatePool(_, it) => Some(*it),
        _ => None,
    };
    let settings = listener.and_then(|listener| listener.settings.as_ref());
    let is_create = matches!(step, Step::Create);
    let all = [
        ("flavor-id", is_create && desired.flavor.is_some()),
        ("availability-zone", is_create && desired.zone.is_some()),
        ("default-tls-container-ref", settings.is_some_and(|it| it.certificate.is_some())),
        ("proxy-protocol", listener.is_some_and(|it| it.proxy_protocol.is_some())),
        ("enable-health-monitor", matches!(step, Step::CreateMonitor(..))),
    ];
    all.into_iter().filter(|(_, is_used)| *is_used).map(|(name, _)| format!("{PREFIX}{name}")).collect()
}

pub fn request<'a>(step: &Step<'a>, desired: &DesiredLoadBalancer, mark: &Mark) -> Request<'a> {
    let post = |path, body| Request { method: Method::POST, path, body: Some(body) };
    let put = |path, body| Request { method: Method::PUT, path, body: Some(body) };
    let delete = |path| Request { method: Method::DELETE, path, body: None };
    match *step {
        Step::Create => post(vec!["loadbalancers"], json!({"loadbalancer": load_balancer(desired, mark)})),
        Step::Rebuild(id, _) => delete_request(id),
        Step::Enable(id) => enable_request(id),
        Step::CreateListener(id, desired_listener, pool) => {
            let links = without_nulls(json!({"loadbalancer_id": id, "default_pool_id": pool}));
            post(vec!["listeners"], json!({"listener": merge_fields(listener(desired, desired_listener), links)}))
        }
        Step::UpdateListener(it, desired_listener) => {
            put(vec!["listeners", it.id.as_str()], json!({"listener": listener_settings(desired, desired_listener)}))
        }
        Step::DeleteListener(id) => delete(vec!["listeners", id.as_str()]),
        Step::CreatePool(id, desired_listener) => post(
            vec!["pools"],
            json!({"pool": merge_fields(pool(desired, desired_listener), json!({"listener_id": id}))}),
        ),
        Step::UpdatePool(it, desired_listener) => {
            // The pool API rejects the `persistence_timeout` that OVN's session affinity uses.
            let settings = if desired.provider.is_ovn() {
                json!({"admin_state_up": true})
            } else {
                pool_settings(desired_listener)
            };
            put(vec!["pools", it.id.as_str()], json!({"pool": settings}))
        }
        Step::DeletePool(id) => delete(vec!["pools", id.as_str()]),
        Step::CreateMonitor(pool, desired_listener) => {
            post(vec!["healthmonitors"], json!({"healthmonitor": monitor(desired, desired_listener, pool)}))
        }
        Step::DeleteMonitor(it) | Step::Replace(Part::Monitor(it)) => delete(vec!["healthmonitors", it.id.as_str()]),
        Step::AddMember(id, desired_listener, target) => {
            let fields = desired_listener.members.get(&target).map(|it| member(desired, target, it));
            post(vec!["pools", id.as_str(), "members"], json!({"member": fields}))
        }
        Step::RemoveMember(id, it) => delete(vec!["pools", id.as_str(), "members", it.id.as_str()]),
        Step::Replace(Part::Listener(it)) => delete(vec!["listeners", it.id.as_str()]),
        Step::Replace(Part::Pool(it)) => delete(vec!["pools", it.id.as_str()]),
        Step::Replace(Part::Member(pool, it)) => delete(vec!["pools", pool.id.as_str(), "members", it.id.as_str()]),
        Step::SetMembers(it, desired_listener) => {
            let members = desired_listener.members.iter().map(|(target, planned)| {
                // The subnet of an existing member cannot be changed.
                let kept = it.members.iter().find(|old| old.target() == *target).and_then(|old| old.subnet_id.clone());
                let subnet = kept.unwrap_or_else(|| planned.subnet.clone());
                member(desired, *target, &DesiredMember { subnet, name: planned.name.clone() })
            });
            put(vec!["pools", it.id.as_str(), "members"], json!({"members": members.collect::<Vec<_>>()}))
        }
        Step::ChangeMembers(Batch { pool, listener, ref kept, ref added }) => {
            let new = added.iter().filter_map(|target| Some(member(desired, *target, listener.members.get(target)?)));
            let old = kept.iter().filter_map(|it| {
                let as_it_is = DesiredMember { name: it.name.clone(), subnet: it.subnet_id.clone()? };
                Some(member(desired, it.target(), &as_it_is))
            });
            put(vec!["pools", pool.id.as_str(), "members"], json!({"members": Vec::from_iter(new.chain(old))}))
        }
    }
}
