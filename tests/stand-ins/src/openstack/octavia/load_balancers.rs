//! Load balancers, which a create call can make together with their listeners, pools and members.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::{Value, json};

use super::provisioning::Job;
use super::{forbidden, invalid, listeners, members, new_row, pools, providers, tree, vip_ports};
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed, take};
use crate::openstack::kind::Kind;

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let project = given.optional("project_id").unwrap_or(&caller.project);
    if project != caller.project && !caller.is_admin() {
        return Err(forbidden());
    }
    let provider = providers::choose(cloud, given.optional("provider"))?;
    let defaults = json!({
        "name": "", "description": "", "provider": null, "listeners": [], "pools": [],
        "vip_address": null, "vip_subnet_id": null, "vip_port_id": null, "additional_vips": [],
    });
    let mut row = new_row(cloud, Kind::LoadBalancer, project, defaults, given)?;
    row.merge(json!({"provider": provider, "listeners": [], "pools": []}));
    vip_ports::provide(cloud, &mut row)?;
    // The ports are in Neutron's database, so they stay if Octavia refuses the rest of the call.
    cloud.store.commit();
    let id = cloud.store.put(Kind::LoadBalancer, row);
    add_children(cloud, &id, given)?;

    let mut own = Job::new(cloud, &id);
    own.mark(cloud, Kind::LoadBalancer, &id, "PENDING_CREATE")?;
    let mut rest = Job::new(cloud, &id);
    for (kind, part) in tree::descendants(cloud, Kind::LoadBalancer, cloud.store.get(Kind::LoadBalancer, &id)?) {
        rest.mark(cloud, kind, &part, "PENDING_CREATE")?;
    }
    // The OVN provider reports the load balancer as ACTIVE while it still works on the children.
    if provider == providers::OVN {
        rest.prolong(cloud, 1);
    }
    own.start(cloud, Kind::LoadBalancer);
    rest.queue(cloud);
    Ok(id)
}

pub fn updated(old: &Value, changes: &Value) -> Result<Value> {
    changed(old, changes, &["name", "description", "admin_state_up", "tags"])
}

/// Deletion is the only write that a load balancer in ERROR takes.
pub fn lock_for_deletion(cloud: &Cloud, row: &Value, cascade: bool) -> Result<Job> {
    if !(cascade || row.items("listeners").is_empty() && row.items("pools").is_empty()) {
        return Err(invalid(format!("Cannot delete Load Balancer {} - it has children", row.id())));
    }
    match row.text("provisioning_status") {
        "ACTIVE" | "ERROR" => Ok(Job::new(cloud, row.id())),
        _ => Err(invalid_state(row)),
    }
}

pub fn invalid_state(row: &Value) -> Refusal {
    let status = row.text("provisioning_status");
    Refusal::untyped(409, format!("Invalid state {status} of loadbalancer resource {}", row.id()))
}

pub fn vips(row: &Value) -> impl Iterator<Item = IpAddr> {
    let additional = row.items("additional_vips").iter().filter_map(|vip| vip.address("ip_address"));
    row.address("vip_address").into_iter().chain(additional)
}

fn add_children(cloud: &mut Cloud, id: &str, given: &Value) -> Result<()> {
    let mut names = BTreeSet::new();
    let default_pools = given.items("listeners").iter().filter_map(|listener| listener.get("default_pool"));
    for pool in given.items("pools").iter().chain(default_pools) {
        let Some(name) = pool.optional("name") else {
            return Err(invalid("Pools must be named when creating a fully populated loadbalancer."));
        };
        if !names.insert(name) {
            return Err(invalid("Pool names must be unique when creating a fully populated loadbalancer."));
        }
    }
    for pool in given.items("pools") {
        add_pool(cloud, id, pool.clone())?;
    }
    for mut listener in given.items("listeners").iter().cloned() {
        if listener.has("default_pool") {
            listener["default_pool_id"] = add_pool(cloud, id, take(&mut listener, "default_pool"))?.into();
        }
        listeners::add(cloud, id, &listener)?;
    }
    Ok(())
}

fn add_pool(cloud: &mut Cloud, load_balancer: &str, mut given: Value) -> Result<String> {
    let members = take(&mut given, "members");
    let id = pools::add(cloud, load_balancer, &given)?;
    for member in members.as_array().into_iter().flatten() {
        members::add(cloud, &id, member)?;
    }
    Ok(id)
}
