//! Keeps a KuryrLoadBalancer within etcd's limit of 1.5 MiB, however large its Service is.
//!
//! The KuryrLoadBalancer is written before each call to Octavia, so one that is too large would block every change. The
//! budgets below leave room for the ports, and for the addresses of members that have no entry in the status.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::Serialize;

use super::desired::DesiredLoadBalancer;
use crate::api::event::MEMBER_SKIPPED;
use crate::api::kuryr_load_balancer::{KuryrLoadBalancerStatus, Relay};

pub const MAX_PORTS: usize = 1000;
pub const MAX_EXTERNAL_IPS: usize = 1000;
/// The budget for the endpoints and relays in the spec.
const SPEC_BYTES: usize = 400_000;
/// The budget for the listeners, pools and members in the status.
const STATUS_BYTES: usize = 480_000;
/// Upper bounds on the size of one endpoint and of one slice in the spec.
const ENDPOINT_BYTES: usize = 60;
const SLICE_BYTES: usize = 140;

fn bytes(entry: &impl Serialize) -> usize {
    serde_json::to_vec(entry).map_or(0, |text| text.len() + 1)
}

/// Drops the members that do not fit into the spec. Members are counted round-robin over ports and address families, so
/// that each of those keeps some.
pub(super) fn limit_members(desired: &mut DesiredLoadBalancer) {
    let mut turns = Vec::new();
    for (index, listener) in desired.listeners.iter().enumerate() {
        for is_v4 in [true, false] {
            let family = listener.members.keys().filter(|target| target.is_ipv4() == is_v4);
            turns.extend(family.enumerate().map(|(turn, target)| (turn, index, *target)));
        }
    }
    turns.sort_unstable();
    let key_of = |relay: &Relay| (relay.protocol, relay.port, relay.member);
    let relay_bytes = BTreeMap::from_iter(desired.relays.iter().map(|it| (key_of(it), bytes(it))));
    let mut used = 0;
    let mut slices = BTreeSet::new();
    let mut left_out = BTreeSet::<(_, _, SocketAddr)>::new();
    for (_, index, target) in turns {
        let Some(listener) = desired.listeners.get_mut(index) else { continue };
        let key = (listener.protocol, listener.port, target);
        used += ENDPOINT_BYTES + relay_bytes.get(&key).unwrap_or(&0);
        used += if slices.insert((index, target.port())) { SLICE_BYTES } else { 0 };
        if used > SPEC_BYTES {
            listener.members.remove(&target);
            left_out.insert(key);
        }
    }
    if !left_out.is_empty() {
        desired.relays.retain(|relay| !left_out.contains(&key_of(relay)));
        let text = "Some endpoints get no traffic: endpoints times ports times address families are more than a \
                    KuryrLoadBalancer can hold. Split the Service.";
        desired.notices.add(MEMBER_SKIPPED, text);
    }
}

/// Drops the entries that do not fit into the status. A dropped member's address is kept in `more_members`, because it
/// must not go to another pod while the load balancer still sends traffic to it.
pub(super) fn limit_status(status: &mut KuryrLoadBalancerStatus) {
    let mut room = STATUS_BYTES;
    split_off_excess(&mut status.listeners, &mut room);
    split_off_excess(&mut status.pools, &mut room);
    let addresses = BTreeSet::from_iter(split_off_excess(&mut status.members, &mut room).iter().map(|it| it.ip));
    status.more_members = addresses.into_iter().collect();
}

/// Keeps the entries that fit into `room`, subtracts their size from it, and returns the rest.
fn split_off_excess<T: Serialize>(entries: &mut Vec<T>, room: &mut usize) -> Vec<T> {
    let fitting = entries.iter().map_while(|entry| room.checked_sub(bytes(entry)).map(|rest| *room = rest)).count();
    entries.split_off(fitting)
}
