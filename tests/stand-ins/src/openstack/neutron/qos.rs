//! QoS policies, each of which holds its bandwidth limits in its own row.

use serde_json::{Value, json};

use super::{new_row, policy, revise};
use crate::openstack::call::{Call, Caller, Refusal, Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, fill};
use crate::openstack::kind::Kind;

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let mut policy = new_row(cloud, caller, json!({"name": "", "shared": false}), given)?;
    policy.merge(json!({"rules": [], "is_default": false}));
    Ok(cloud.store.put(Kind::QosPolicy, policy))
}

pub fn delete(cloud: &mut Cloud, id: &str) -> Result<()> {
    for kind in [Kind::Network, Kind::Port] {
        if let Some(user) = cloud.store.with(kind, "qos_policy_id", id).next() {
            let message = format!("QoS Policy {id} is used by {} {}.", kind.singular(), user.id());
            return Err(Refusal::new(409, "QosPolicyInUse", message));
        }
    }
    cloud.store.remove(Kind::QosPolicy, id).map(drop)
}

/// Refuses the fields of a network or a port if they name a policy that the caller cannot see.
pub fn check_reference(cloud: &Cloud, caller: &Caller, fields: &Value) -> Result<()> {
    fields.optional("qos_policy_id").map_or(Ok(()), |id| policy::visible(cloud, caller, Kind::QosPolicy, id).map(drop))
}

pub fn add_rule(cloud: &mut Cloud, policy: &str, call: &Call<'_>) -> Result<Reply> {
    let key = Kind::QosRule.singular();
    let mut rule = fill(json!({"max_kbps": 0, "max_burst_kbps": 0, "direction": "egress"}), call.fields(key)?)?;
    rule["id"] = cloud.store.new_id().into();
    let rules = revise(cloud, Kind::QosPolicy, policy)?.items_mut("rules");
    if let Some(other) = rules.iter().find(|other| other["direction"] == rule["direction"]).map(Fields::id) {
        let message =
            format!("Rule bandwidth_limit conflicts with rule {other} which already exists in QoS Policy {policy}.");
        return Err(Refusal::new(409, "QoSRulesConflict", message));
    }
    let reply = Reply::under(201, key, rule.clone());
    rule.merge(json!({"type": "bandwidth_limit", "qos_policy_id": policy}));
    rules.push(rule);
    Ok(reply)
}

pub fn remove_rule(cloud: &mut Cloud, policy: &str, id: &str) -> Result<Reply> {
    let rules = revise(cloud, Kind::QosPolicy, policy)?.items_mut("rules");
    let index = rules.iter().position(|rule| rule.id() == id).ok_or_else(|| Refusal::not_found(Kind::QosRule, id))?;
    rules.remove(index);
    Ok(Reply::no_content())
}
