//! Subnet pools, and the address scopes that they can belong to.

use ipnet::IpNet;
use serde_json::{Value, json};

use super::subnets::{overlap, range};
use super::{addresses, invalid_field, new_row};
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed, fill};
use crate::openstack::kind::Kind;

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let defaults =
        json!({"name": "", "prefixes": [], "default_prefixlen": null, "shared": false, "address_scope_id": null});
    let mut pool = new_row(cloud, caller, defaults, given)?;
    let first = prefixes(&pool).first().copied().ok_or_else(|| invalid_field("prefixes", "there is no prefix"))?;
    pool["ip_version"] = addresses::version(first.addr()).into();
    if pool["default_prefixlen"].is_null() {
        pool["default_prefixlen"] = if first.addr().is_ipv4() { 8 } else { 64 }.into();
    }
    if let Some(scope) = pool.optional("address_scope_id") {
        cloud.store.get(Kind::AddressScope, scope)?;
    }
    merge_prefixes(&mut pool);
    Ok(cloud.store.put(Kind::SubnetPool, pool))
}

pub fn updated(old: &Value, changes: &Value) -> Result<Value> {
    let mut pool = changed(old, changes, &["name", "description", "prefixes", "default_prefixlen"])?;
    merge_prefixes(&mut pool);
    let new = prefixes(&pool);
    if !prefixes(old).iter().all(|prefix| new.iter().any(|wider| wider.contains(prefix))) {
        let message = "Illegal update to prefixes: Existing prefixes must be a subset of the new prefixes.";
        return Err(Refusal::new(400, "IllegalSubnetPoolPrefixUpdate", message));
    }
    Ok(pool)
}

pub fn delete(cloud: &mut Cloud, id: &str) -> Result<()> {
    if cloud.store.with(Kind::Subnet, "subnetpool_id", id).next().is_some() {
        let message = "Unable to delete subnet pool: Subnet pool has existing allocations.";
        return Err(Refusal::new(400, "SubnetPoolDeleteError", message));
    }
    cloud.store.remove(Kind::SubnetPool, id).map(drop)
}

/// The `wanted` range if it is free, or else the first free one with this prefix length.
pub fn allocate(cloud: &Cloud, id: &str, wanted: Option<IpNet>, length: Option<u64>) -> Result<IpNet> {
    let pool = cloud.store.get(Kind::SubnetPool, id)?;
    let taken = Vec::from_iter(cloud.store.with(Kind::Subnet, "subnetpool_id", id).map(range));
    let is_free = |candidate: &IpNet| !taken.iter().any(|other| overlap(*candidate, *other));
    let length = length.or(pool["default_prefixlen"].as_u64()).unwrap_or_default() as u8;
    let prefixes = prefixes(pool);
    let found = match wanted {
        Some(wanted) => Some(wanted).filter(|wanted| prefixes.iter().any(|it| it.contains(wanted)) && is_free(wanted)),
        None => prefixes.iter().filter_map(|prefix| prefix.subnets(length).ok()).flatten().find(is_free),
    };
    let message = format!("Failed to allocate subnet: Insufficient prefix space to allocate subnet size /{length}.");
    found.ok_or_else(|| Refusal::new(500, "SubnetAllocationError", message))
}

fn prefixes(pool: &Value) -> Vec<IpNet> {
    pool.items("prefixes").iter().filter_map(|prefix| prefix.as_str()?.parse().ok()).collect()
}

fn merge_prefixes(pool: &mut Value) {
    pool["prefixes"] = IpNet::aggregate(&prefixes(pool)).iter().map(ToString::to_string).collect();
}

/// An address scope has no description, tags or revision number.
pub fn create_address_scope(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let mut scope =
        fill(json!({"name": "", "ip_version": null, "shared": false, "project_id": caller.project}), given)?;
    if scope["ip_version"] != 4 && scope["ip_version"] != 6 {
        return Err(invalid_field("ip_version", "it must be 4 or 6"));
    }
    scope.merge(json!({"id": cloud.store.new_id(), "tenant_id": scope["project_id"]}));
    Ok(cloud.store.put(Kind::AddressScope, scope))
}

pub fn delete_address_scope(cloud: &mut Cloud, id: &str) -> Result<()> {
    if cloud.store.with(Kind::SubnetPool, "address_scope_id", id).next().is_some() {
        let reason = "There are one or more subnet pools in use on the address scope";
        let message = format!("Unable to complete operation on address scope {id}. {reason}.");
        return Err(Refusal::new(409, "AddressScopeInUse", message));
    }
    cloud.store.remove(Kind::AddressScope, id).map(drop)
}
