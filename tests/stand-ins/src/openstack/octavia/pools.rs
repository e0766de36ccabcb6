//! Pools and their health monitors.

use serde_json::{Value, json};

use super::provisioning::Job;
use super::{check_choice, invalid, listeners, new_part, providers, tree};
use crate::openstack::call::{Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed, fill, take};
use crate::openstack::kind::Kind;

const PERSISTENCE: &str = "session_persistence";

pub fn add(cloud: &mut Cloud, load_balancer: &str, given: &Value) -> Result<String> {
    let defaults = json!({
        "name": "", "description": "", "loadbalancer_id": null, "listener_id": null,
        "protocol": null, "lb_algorithm": null, PERSISTENCE: null,
    });
    let mut row = new_part(cloud, Kind::Pool, (Kind::LoadBalancer, load_balancer), defaults, given)?;
    take(&mut row, "loadbalancer_id");
    take(&mut row, "listener_id");
    row.merge(json!({"loadbalancers": [{"id": load_balancer}], "listeners": [], "members": []}));
    check_choice(&row, "protocol", &["TCP", "UDP", "SCTP", "HTTP", "HTTPS"])?;
    normalize(cloud, &mut row)?;
    let id = tree::attach(cloud, Kind::Pool, row)?;
    if let Some(listener) = given.optional("listener_id") {
        let found = cloud.store.get(Kind::Listener, listener)?;
        listeners::check_pool(cloud, found, &id)?;
        if found.optional("default_pool_id").is_some() {
            return Err(Refusal::untyped(409, "This listener already has a default pool"));
        }
        cloud.store.edit(Kind::Listener, listener)?["default_pool_id"] = id.as_str().into();
        tree::set_pools_listener(cloud, Some(&id), Some(listener))?;
    }
    Ok(id)
}

pub fn updated(cloud: &Cloud, old: &Value, changes: &Value, job: &mut Job) -> Result<Value> {
    let writable = ["name", "description", "admin_state_up", "tags", "lb_algorithm", PERSISTENCE];
    let mut row = changed(old, changes, &writable)?;
    if changes.has(PERSISTENCE) {
        check_persistence(&row)?;
        // The OVN provider's worker fails on this update, after the API has accepted it.
        if providers::is_ovn(cloud, old) && !changes.has("admin_state_up") {
            job.fails = Some(Kind::Pool);
        }
    }
    normalize(cloud, &mut row)?;
    Ok(row)
}

/// Only the calls on `pools` make this check. A pool in the create call of a load balancer escapes it.
pub fn check_persistence(pool: &Value) -> Result<()> {
    if !pool[PERSISTENCE]["persistence_timeout"].is_null() && !["UDP", "SCTP"].contains(&pool.text("protocol")) {
        return Err(invalid(
            "persistence_timeout and persistence_granularity is only for UDP and SCTP protocol pools.",
        ));
    }
    Ok(())
}

fn normalize(cloud: &Cloud, row: &mut Value) -> Result<()> {
    check_choice(row, "lb_algorithm", &["ROUND_ROBIN", "LEAST_CONNECTIONS", "SOURCE_IP", "SOURCE_IP_PORT"])?;
    if !row[PERSISTENCE].is_null() {
        let defaults =
            json!({"type": null, "cookie_name": null, "persistence_timeout": null, "persistence_granularity": null});
        row[PERSISTENCE] = fill(defaults, &row[PERSISTENCE])?;
        check_choice(&row[PERSISTENCE], "type", &["SOURCE_IP", "HTTP_COOKIE", "APP_COOKIE"])?;
    }
    providers::check(cloud, Kind::Pool, row)
}

pub fn add_monitor(cloud: &mut Cloud, pool: &str, given: &Value) -> Result<String> {
    let defaults =
        json!({"name": "", "pool_id": null, "type": null, "delay": null, "timeout": null, "max_retries": null});
    let mut row = new_part(cloud, Kind::HealthMonitor, (Kind::Pool, pool), defaults, given)?;
    take(&mut row, "pool_id");
    row["pools"] = json!([{"id": pool}]);
    check_choice(&row, "type", &["TCP", "UDP-CONNECT", "SCTP", "HTTP", "HTTPS", "PING", "TLS-HELLO"])?;
    if cloud.store.get(Kind::Pool, pool)?.optional("healthmonitor_id").is_some() {
        return Err(Refusal::untyped(409, "This pool already has a health monitor"));
    }
    providers::check(cloud, Kind::HealthMonitor, &row)?;
    tree::attach(cloud, Kind::HealthMonitor, row)
}

pub fn updated_monitor(old: &Value, changes: &Value) -> Result<Value> {
    changed(old, changes, &["name", "admin_state_up", "tags", "delay", "timeout", "max_retries"])
}
