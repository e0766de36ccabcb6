//! The members of pools, one by one and in a batch.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde_json::{Value, json};

use super::{
    check_port_number, invalid, invalid_field, load_balancer_of, new_part, providers, provisioning, tree, vip_ports,
};
use crate::openstack::call::{Refusal, Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed, take};
use crate::openstack::kind::Kind;
use crate::openstack::options::OctaviaRelease;

/// Octavia keeps the address of the metadata service from its members.
const RESERVED: &str = "169.254.169.254";

pub fn add(cloud: &mut Cloud, pool: &str, given: &Value) -> Result<String> {
    let defaults =
        json!({"name": "", "address": null, "protocol_port": null, "subnet_id": null, "weight": 1, "backup": false});
    let mut row = new_part(cloud, Kind::Member, (Kind::Pool, pool), defaults, given)?;
    let address = row.address("address").ok_or_else(|| invalid_field(given, "address"))?;
    row.merge(json!({"address": address.to_string(), "operating_status": "NO_MONITOR"}));
    check_port_number(&row)?;
    if row["address"] == RESERVED {
        return Err(Refusal::untyped(400, format!("{address} is not a valid option for member address")));
    }
    if let Some(subnet) = row.optional("subnet_id") {
        vip_ports::look_up(cloud, Kind::Subnet, subnet)?;
    }
    let is_twin = |other: &Value| other["address"] == row["address"] && other["protocol_port"] == row["protocol_port"];
    if tree::children(cloud, cloud.store.get(Kind::Pool, pool)?, Kind::Member).any(is_twin) {
        let port = &row["protocol_port"];
        let message = format!("Another member on this pool is already using ip {address} on protocol_port {port}");
        return Err(Refusal::untyped(409, message));
    }
    providers::check(cloud, Kind::Member, &row)?;
    tree::attach(cloud, Kind::Member, row)
}

pub fn updated(old: &Value, changes: &Value) -> Result<Value> {
    changed(old, changes, &["name", "admin_state_up", "tags", "weight", "backup"])
}

/// The batch update. A member is known by its address and port, and one that stays keeps its id.
pub fn replace_all(cloud: &mut Cloud, pool: &str, body: &Value) -> Result<Reply> {
    let wanted = body["members"].as_array().ok_or_else(|| invalid_field(body, "members"))?;
    let found = cloud.store.get(Kind::Pool, pool)?;
    let present = tree::children(cloud, found, Kind::Member).map(|member| (target(member), member.id().to_owned()));
    let present = BTreeMap::from_iter(present);
    let load_balancer = load_balancer_of(found).to_owned();
    let is_one_by_one = providers::is_ovn(cloud, found) && cloud.options.octavia_release != OctaviaRelease::Newest;
    let mut job = provisioning::lock(cloud, &load_balancer)?;
    job.lock_pool(cloud, pool)?;
    if wanted.is_empty() && present.is_empty() {
        // With nothing to do, Octavia does not leave the load balancer locked.
        cloud.store.roll_back();
        return Ok(Reply::new(202, Value::Null));
    }
    let targets = std::collections::BTreeSet::from_iter(wanted.iter().map(target));
    if targets.len() < wanted.len() {
        return Err(invalid("Member must be updated only once in the same request."));
    }
    let mut new = Vec::new();
    let mut old = Vec::new();
    for given in wanted {
        if let Some(id) = present.get(&target(given)) {
            let mut changes = given.clone();
            for fixed in ["address", "protocol_port", "subnet_id"] {
                take(&mut changes, fixed);
            }
            let row = updated(cloud.store.get(Kind::Member, id)?, &changes)?;
            cloud.store.put(Kind::Member, row);
            old.push((id.clone(), "PENDING_UPDATE"));
        } else {
            new.push((add(cloud, pool, given)?, "PENDING_CREATE"));
        }
    }
    let departed = present.into_iter().filter(|(target, _)| !targets.contains(target));
    // A provider that works one by one unlocks the load balancer after the first member.
    let mut later = Vec::new();
    for (turn, (id, status)) in
        (0..).zip(new.into_iter().chain(old).chain(departed.map(|(_, id)| (id, "PENDING_DELETE"))))
    {
        if is_one_by_one && turn > 0 {
            let mut own = provisioning::Job::new(cloud, &load_balancer);
            own.prolong(cloud, turn);
            own.mark(cloud, Kind::Member, &id, status)?;
            later.push(own);
        } else {
            job.mark(cloud, Kind::Member, &id, status)?;
        }
    }
    job.start(cloud, Kind::Member);
    later.into_iter().for_each(|job| job.queue(cloud));
    Ok(Reply::new(202, Value::Null))
}

fn target(member: &Value) -> (Option<IpAddr>, Option<u64>) {
    (member.address("address"), member["protocol_port"].as_u64())
}
