//! Neutron's quotas, and how much of them a project uses.

use serde_json::{Value, json};

use super::policy;
use crate::openstack::call::{Call, Caller, Refusal, Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::Fields;
use crate::openstack::kind::Kind;

const DEFAULTS: [(Kind, i64); 9] = [
    (Kind::Network, 100),
    (Kind::Subnet, 100),
    (Kind::SubnetPool, -1),
    (Kind::Port, 500),
    (Kind::Router, 10),
    (Kind::FloatingIp, 50),
    (Kind::SecurityGroup, 10),
    (Kind::SecurityGroupRule, 100),
    (Kind::Trunk, -1),
];

/// Refuses `count` more of this kind if they would take the project over its limit.
pub fn check(cloud: &Cloud, project: &str, kind: Kind, count: i64) -> Result<()> {
    let limit = limit(cloud, project, kind);
    if limit >= 0 && used(cloud, project, kind) + count > limit { Err(exceeded(kind)) } else { Ok(()) }
}

pub(super) fn exceeded(kind: Kind) -> Refusal {
    Refusal::new(409, "OverQuota", format!("Quota exceeded for resources: ['{}'].", kind.singular()))
}

/// It is -1 if there is none.
pub(super) fn limit(cloud: &Cloud, project: &str, kind: Kind) -> i64 {
    let own = cloud.neutron.quotas.get(project).and_then(|limits| limits.get(kind.singular()));
    own.or_else(|| DEFAULTS.iter().find(|(limited, _)| *limited == kind).map(|(_, limit)| limit)).map_or(-1, |it| *it)
}

fn used(cloud: &Cloud, project: &str, kind: Kind) -> i64 {
    cloud.store.with(kind, "project_id", project).count() as i64
}

pub(super) fn serve(
    cloud: &mut Cloud,
    caller: &Caller,
    call: &Call<'_>,
    project: &str,
    rest: &[&str],
) -> Result<Reply> {
    call.allow_parameters(&[])?;
    if !caller.is_admin() && (call.method != "GET" || caller.project != project) {
        return Err(policy::forbidden(if call.method == "GET" { "get_quota" } else { "update_quota" }));
    }
    match (call.method, rest) {
        ("GET", []) => {}
        ("GET", ["default"]) => return Ok(each(|kind| limit(cloud, "", kind).into())),
        ("GET", ["details"]) => {
            let details =
                |kind| json!({"limit": limit(cloud, project, kind), "used": used(cloud, project, kind), "reserved": 0});
            return Ok(each(details));
        }
        ("PUT", []) => set(cloud, project, call.fields("quota")?)?,
        ("DELETE", []) => {
            cloud.neutron.quotas.remove(project);
            return Ok(Reply::no_content());
        }
        _ => return Err(Refusal::not_imitated("this call")),
    }
    Ok(each(|kind| limit(cloud, project, kind).into()))
}

fn each(value: impl Fn(Kind) -> Value) -> Reply {
    Reply::under(200, "quota", DEFAULTS.iter().map(|(kind, _)| (kind.singular(), value(*kind))).collect())
}

fn set(cloud: &mut Cloud, project: &str, given: &Value) -> Result<()> {
    let mut limits = Vec::new();
    for (name, limit) in given.as_object().into_iter().flatten().filter(|(name, _)| *name != "force") {
        let kind = DEFAULTS.iter().map(|(kind, _)| *kind).find(|kind| kind.singular() == name);
        let (kind, limit) =
            kind.zip(limit.as_i64()).ok_or_else(|| Refusal::not_imitated(format!("the quota {name}")))?;
        let used = used(cloud, project, kind);
        if (0..used).contains(&limit) && !given.is("force") {
            let why = format!("Quota limit {limit} for {name} must be greater than or equal to already used {used}");
            return Err(Refusal::new(400, "HTTPBadRequest", why));
        }
        limits.push((name.clone(), limit));
    }
    cloud.neutron.quotas.entry(project.into()).or_default().extend(limits);
    Ok(())
}
