//! Security groups and their rules. A stored security group lists only the ids of its rules.

use serde_json::{Value, json};

use super::{addresses, invalid_field, new_row, policy, quotas, revise};
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, public};
use crate::openstack::kind::Kind;

const RULES: &str = "security_group_rules";
const DEFAULT: &str = "default";
const FAMILIES: [&str; 2] = ["IPv4", "IPv6"];

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let project = given.optional("project_id").unwrap_or(&caller.project);
    if given["name"] == DEFAULT {
        return Err(Refusal::new(409, "SecurityGroupDefaultAlreadyExists", "Default security group already exists."));
    }
    ensure_default(cloud, project)?;
    // Neutron compares the two rules of a new security group with the limit alone, whatever is used already.
    if (0..2).contains(&quotas::limit(cloud, project, Kind::SecurityGroupRule)) {
        return Err(quotas::exceeded(Kind::SecurityGroupRule));
    }
    create_with_egress(cloud, &Caller::admin_of(project), given)
}

/// The id of the security group that a project is given when it first uses Neutron.
pub fn ensure_default(cloud: &mut Cloud, project: &str) -> Result<String> {
    if let Some(group) = cloud.store.with(Kind::SecurityGroup, "name", DEFAULT).find(|it| it["project_id"] == project) {
        return Ok(group.id().into());
    }
    let owner = Caller::admin_of(project);
    let id = create_with_egress(cloud, &owner, &json!({"name": DEFAULT, "description": "Default security group"}))?;
    for family in FAMILIES {
        let rule = json!({"security_group_id": id, "direction": "ingress", "ethertype": family, "remote_group_id": id});
        create_rule(cloud, &owner, &rule)?;
    }
    Ok(id)
}

fn create_with_egress(cloud: &mut Cloud, owner: &Caller, given: &Value) -> Result<String> {
    let mut group = new_row(cloud, owner, json!({"name": "", "stateful": true}), given)?;
    group.merge(json!({RULES: [], "shared": false}));
    let id = cloud.store.put(Kind::SecurityGroup, group);
    for family in FAMILIES {
        create_rule(cloud, owner, &json!({"security_group_id": id, "direction": "egress", "ethertype": family}))?;
    }
    Ok(id)
}

/// The rules of other security groups that name it go with it.
pub fn delete(cloud: &mut Cloud, caller: &Caller, id: &str) -> Result<()> {
    if cloud.store.all(Kind::Port).any(|port| port.items("security_groups").iter().any(|group| group == id)) {
        return Err(Refusal::new(409, "SecurityGroupInUse", format!("Security Group {id} in use.")));
    }
    if cloud.store.get(Kind::SecurityGroup, id)?["name"] == DEFAULT && !caller.is_admin() {
        let message = "Insufficient rights for removing default security group.";
        return Err(Refusal::new(409, "SecurityGroupCannotRemoveDefault", message));
    }
    for field in ["security_group_id", "remote_group_id"] {
        for rule in cloud.store.ids_with(Kind::SecurityGroupRule, field, id) {
            delete_rule(cloud, &rule)?;
        }
    }
    cloud.store.remove(Kind::SecurityGroup, id).map(drop)
}

pub fn embed_rules(cloud: &Cloud, shown: &mut Value) {
    for rule in shown.get_mut(RULES).and_then(Value::as_array_mut).into_iter().flatten() {
        *rule = public(&cloud.store.table(Kind::SecurityGroupRule)[rule.as_str().unwrap_or_default()]);
    }
}

pub fn check_bulk(requests: &[Value]) -> Result<()> {
    if requests.iter().any(|rule| rule["security_group_id"] != requests[0]["security_group_id"]) {
        let message = "Only allowed to update rules for one security profile at a time";
        return Err(Refusal::new(400, "SecurityGroupNotSingleGroupRules", message));
    }
    match std::collections::BTreeSet::from_iter(requests.iter().map(meaning)).len() < requests.len() {
        true => Err(Refusal::new(409, "DuplicateSecurityGroupRuleInPost", "Duplicate Security Group Rule in POST.")),
        false => Ok(()),
    }
}

pub fn create_rule(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let defaults = json!({
        "security_group_id": null, "direction": null, "ethertype": "IPv4", "protocol": null,
        "port_range_min": null, "port_range_max": null, "remote_ip_prefix": null, "remote_group_id": null,
    });
    let mut rule = new_row(cloud, caller, defaults, given)?;
    rule["protocol"] = rule.optional("protocol").map(str::to_ascii_lowercase).into();
    rule["remote_ip_prefix"] = rule.prefix("remote_ip_prefix").map(|prefix| prefix.to_string()).into();
    // Neutron stores the range of all ports as no range.
    if rule["port_range_min"] == 1 && rule["port_range_max"] == 65535 {
        rule.merge(json!({"port_range_min": null, "port_range_max": null}));
    }
    let own_meaning = meaning(&rule);
    rule.merge(json!({"remote_address_group_id": null, "_meaning": own_meaning}));
    check_rule(&rule, given)?;
    if let Some(remote) = rule.optional("remote_group_id") {
        policy::visible(cloud, caller, Kind::SecurityGroup, remote)?;
    }
    let group = given.text("security_group_id");
    let rules = cloud.store.table(Kind::SecurityGroupRule);
    let mut present =
        policy::visible(cloud, caller, Kind::SecurityGroup, group)?.items(RULES).iter().filter_map(Value::as_str);
    if let Some(twin) = present.find(|id| rules[*id]["_meaning"] == own_meaning) {
        let message = format!("Security group rule already exists. Rule id is {twin}.");
        return Err(Refusal::new(409, "SecurityGroupRuleExists", message));
    }
    revise(cloud, Kind::SecurityGroup, group)?.items_mut(RULES).push(rule["id"].clone());
    Ok(cloud.store.put(Kind::SecurityGroupRule, rule))
}

pub fn delete_rule(cloud: &mut Cloud, id: &str) -> Result<()> {
    let rule = cloud.store.remove(Kind::SecurityGroupRule, id)?;
    revise(cloud, Kind::SecurityGroup, rule.text("security_group_id"))?.items_mut(RULES).retain(|own| own != id);
    Ok(())
}

/// Equal for two rules that Neutron takes for duplicates.
fn meaning(rule: &Value) -> String {
    let prefix = rule.prefix("remote_ip_prefix").filter(|prefix| prefix.prefix_len() > 0);
    let ports = ["port_range_min", "port_range_max"].map(|name| rule[name].as_u64());
    let family = rule.optional("ethertype").unwrap_or("IPv4");
    format!(
        "{} {family} {} {ports:?} {prefix:?} {}",
        rule.text("direction"),
        protocol(rule),
        rule.text("remote_group_id")
    )
}

/// The protocol's name, also if the rule gives its number.
fn protocol(rule: &Value) -> &str {
    match rule.text("protocol") {
        "1" => "icmp",
        "6" => "tcp",
        "17" => "udp",
        "58" | "icmpv6" => "ipv6-icmp",
        "132" => "sctp",
        other => other,
    }
}

fn check_rule(rule: &Value, given: &Value) -> Result<()> {
    let invalid = |kind, message: &str| Err(Refusal::new(400, kind, message));
    if !["ingress", "egress"].contains(&rule.text("direction")) || !FAMILIES.contains(&rule.text("ethertype")) {
        return Err(invalid_field("direction or ethertype", "it is not among the valid values"));
    }
    let prefix = rule.prefix("remote_ip_prefix");
    if prefix.is_none() && !given["remote_ip_prefix"].is_null() {
        return Err(invalid_field("remote_ip_prefix", "it is not a valid CIDR"));
    }
    if prefix.is_some() && rule.optional("remote_group_id").is_some() {
        let message = "Only one of remote_ip_prefix or remote_group_id or remote_address_group_id may be provided.";
        return invalid("SecurityGroupMultipleRemoteEntites", message);
    }
    let family = rule.text("ethertype");
    if let Some(prefix) = prefix.filter(|prefix| family != format!("IPv{}", addresses::version(prefix.addr()))) {
        let message = format!("Conflicting value ethertype {family} for CIDR {prefix}");
        return invalid("SecurityGroupRuleParameterConflict", &message);
    }
    match (protocol(rule), rule["port_range_min"].as_u64(), rule["port_range_max"].as_u64()) {
        (_, None, None) | ("icmp" | "ipv6-icmp", Some(0..=255), None | Some(0..=255)) => Ok(()),
        ("", ..) => {
            invalid("SecurityGroupProtocolRequiredWithPorts", "Must also specify protocol if port range is given.")
        }
        ("tcp" | "udp" | "sctp", Some(first @ 1..), Some(last @ ..=65535)) if first <= last => Ok(()),
        _ => {
            invalid("SecurityGroupInvalidPortRange", "For TCP/UDP protocols, port_range_min must be <= port_range_max")
        }
    }
}
