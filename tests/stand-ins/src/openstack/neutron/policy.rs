//! Neutron's default policy, as far as it tells an administrator, a service and a member of a project apart.

use serde_json::Value;

use crate::openstack::Release;
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, take};
use crate::openstack::kind::Kind;

pub fn can_see(cloud: &Cloud, caller: &Caller, kind: Kind, row: &Value) -> bool {
    if caller.is_admin() || row["project_id"] == caller.project {
        return true;
    }
    match kind {
        Kind::Network | Kind::Subnet | Kind::Port if caller.acts_as("service") => true,
        Kind::Port => {
            cloud.store.get(Kind::Network, row.text("network_id")).is_ok_and(|it| it["project_id"] == caller.project)
        }
        Kind::Subnet => visible(cloud, caller, Kind::Network, row.text("network_id")).is_ok(),
        _ => row.is("shared") || row.is("router:external"),
    }
}

/// What the caller may not see is said not to exist.
pub fn visible<'a>(cloud: &'a Cloud, caller: &Caller, kind: Kind, id: &str) -> Result<&'a Value> {
    let row = cloud.store.get(kind, id)?;
    if can_see(cloud, caller, kind, row) { Ok(row) } else { Err(Refusal::not_found(kind, id)) }
}

pub fn writable<'a>(cloud: &'a Cloud, caller: &Caller, kind: Kind, id: &str) -> Result<&'a Value> {
    let row = visible(cloud, caller, kind, id)?;
    let is_allowed = caller.is_admin() || may_write(caller, kind, row.text("project_id"));
    if is_allowed { Ok(row) } else { Err(forbidden(&format!("update_{}", kind.singular()))) }
}

/// `action` is `create` or `update`.
pub fn check_request(caller: &Caller, kind: Kind, action: &str, given: &Value) -> Result<()> {
    let project = given.optional("project_id").unwrap_or(&caller.project);
    if project != caller.project && !caller.acts_as("service") {
        let message = "Specifying 'project_id' or 'tenant_id' other than the authenticated project in request \
                       requires admin or advsvc privileges";
        return Err(Refusal::new(400, "HTTPBadRequest", message));
    }
    let rule = format!("{action}_{}", kind.singular());
    if !caller.is_admin() && !may_write(caller, kind, project) {
        return Err(forbidden(&rule));
    }
    if given.has("binding:host_id") && !caller.acts_as("service") {
        return Err(forbidden(&format!("{rule}:binding:host_id")));
    }
    Ok(())
}

/// Since Neutron 29, a member may not delete what looks like the port of a server.
pub fn check_port_deletion(cloud: &Cloud, caller: &Caller, id: &str) -> Result<()> {
    let is_of_server = cloud.store.get(Kind::Port, id)?.text("device_owner").starts_with("compute:");
    match is_of_server && cloud.options.neutron >= Release(29, 0, 0) && !caller.acts_as("service") {
        true => Err(forbidden("delete_port")),
        false => Ok(()),
    }
}

pub fn hide_fields(caller: &Caller, kind: Kind, shown: &mut Value) {
    if kind == Kind::Port && !caller.acts_as("service") {
        for name in ["binding:host_id", "binding:vif_type", "binding:vif_details", "binding:profile"] {
            take(shown, name);
        }
    }
}

pub fn forbidden(rule: &str) -> Refusal {
    Refusal::new(403, "PolicyNotAuthorized", format!("rule:{rule} is disallowed by policy"))
}

fn may_write(caller: &Caller, kind: Kind, project: &str) -> bool {
    let role = if kind == Kind::QosPolicy { "manager" } else { "member" };
    (kind == Kind::Port && caller.acts_as("service")) || (project == caller.project && caller.acts_as(role))
}
