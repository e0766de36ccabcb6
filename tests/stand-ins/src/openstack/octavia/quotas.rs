//! Octavia's quotas. By default there is no limit.

use serde_json::Value;

use super::forbidden;
use crate::openstack::call::{Call, Caller, Refusal, Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::fill;
use crate::openstack::kind::Kind;

const NAMES: [(Kind, &str); 7] = [
    (Kind::LoadBalancer, "load_balancer"),
    (Kind::Listener, "listener"),
    (Kind::Pool, "pool"),
    (Kind::Member, "member"),
    (Kind::HealthMonitor, "health_monitor"),
    (Kind::L7Policy, "l7policy"),
    (Kind::L7Rule, "l7rule"),
];

/// Refuses one more of this kind if the project is at its limit. Members that a batch update removes do not count.
pub fn check(cloud: &Cloud, project: &str, kind: Kind) -> Result<()> {
    let name = NAMES.iter().find(|(limited, _)| *limited == kind).map_or("", |(_, name)| name);
    let Some(limit) = cloud.octavia.quotas.get(project).and_then(|limits| limits[name].as_u64()) else { return Ok(()) };
    let counts = |row: &&Value| kind != Kind::Member || row["provisioning_status"] != "PENDING_DELETE";
    if cloud.store.with(kind, "project_id", project).filter(counts).count() as u64 >= limit {
        return Err(Refusal::untyped(403, format!("Quota has been met for resources: {}", kind.noun())));
    }
    Ok(())
}

pub fn serve(cloud: &mut Cloud, caller: &Caller, call: &Call<'_>, project: &str) -> Result<Reply> {
    if !caller.is_admin() && (call.method != "GET" || ![&caller.project, "defaults"].contains(&project)) {
        return Err(forbidden());
    }
    let unlimited = || NAMES.iter().map(|(_, name)| (*name, -1)).collect();
    let own = cloud.octavia.quotas.get(project).cloned().unwrap_or_else(unlimited);
    match call.method {
        "GET" => Ok(Reply::under(200, "quota", own)),
        "PUT" => {
            let limits = fill(own, call.fields("quota")?)?;
            cloud.octavia.quotas.insert(project.into(), limits.clone());
            Ok(Reply::under(202, "quota", limits))
        }
        "DELETE" => {
            cloud.octavia.quotas.remove(project);
            Ok(Reply::new(202, Value::Null))
        }
        _ => Err(Refusal::not_imitated("this call")),
    }
}
