//! Octavia's providers, and what each of them refuses.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::load_balancer_of;
use super::load_balancers::vips;
use crate::openstack::call::{Refusal, Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::Fields;
use crate::openstack::kind::Kind;
use crate::openstack::options::OctaviaRelease;

pub const OVN: &str = "ovn";

pub fn list(cloud: &Cloud) -> Reply {
    Reply::under(200, "providers", cloud.options.providers.iter().map(|name| json!({"name": name})).collect())
}

pub fn choose(cloud: &Cloud, named: Option<&str>) -> Result<&'static str> {
    let found = cloud.options.providers.iter().copied().find(|name| named.is_none_or(|named| named == *name));
    found.ok_or_else(|| Refusal::untyped(400, format!("Provider '{}' is not enabled.", named.unwrap_or_default())))
}

pub fn is_ovn(cloud: &Cloud, row: &Value) -> bool {
    cloud.store.get(Kind::LoadBalancer, load_balancer_of(row)).is_ok_and(|found| found["provider"] == OVN)
}

/// Refuses a new or changed part that the provider of its load balancer cannot serve.
pub fn check(cloud: &Cloud, kind: Kind, row: &Value) -> Result<()> {
    let load_balancer = cloud.store.get(Kind::LoadBalancer, load_balancer_of(row))?;
    let provider = load_balancer.text("provider");
    let refusal =
        |what, why| Refusal::untyped(501, format!("Provider '{provider}' does not support a requested {what}: {why}"));
    if provider == OVN && [Kind::L7Policy, Kind::L7Rule].contains(&kind) {
        return Err(refusal("action", "This provider does not support creating l7policies.".into()));
    }
    let objection = if provider == OVN { ovn_objection } else { amphora_objection };
    objection(cloud, load_balancer, kind, row).map_or(Ok(()), |why| Err(refusal("option", why)))
}

fn ovn_objection(cloud: &Cloud, load_balancer: &Value, kind: Kind, row: &Value) -> Option<String> {
    let persistence = row["session_persistence"].optional("type");
    let served = if cloud.options.octavia_release == OctaviaRelease::Oldest { 1 } else { usize::MAX };
    let unsupported = match kind {
        Kind::Listener | Kind::Pool if !["TCP", "UDP", "SCTP"].contains(&row.text("protocol")) => {
            format!("{} protocol", row.text("protocol"))
        }
        Kind::Listener if !row.items("allowed_cidrs").is_empty() => "allowed_cidrs option".into(),
        Kind::Pool if row["lb_algorithm"] != "SOURCE_IP_PORT" => format!("{} algorithm", row.text("lb_algorithm")),
        Kind::Pool if persistence.is_some_and(|kind| kind != "SOURCE_IP") => {
            format!("{} session persistence", persistence?)
        }
        Kind::HealthMonitor if !["TCP", "UDP-CONNECT"].contains(&row.text("type")) => {
            format!("{} health monitor type", row.text("type"))
        }
        Kind::Member if !has_vip_for(vips(load_balancer).take(served), row) => {
            "mixing IPv4/IPv6 configuration within the same Load Balancer.".into()
        }
        _ => return None,
    };
    Some(format!("OVN provider does not support {unsupported}"))
}

fn amphora_objection(cloud: &Cloud, load_balancer: &Value, kind: Kind, row: &Value) -> Option<String> {
    let parents_protocol = |kind| cloud.store.get(kind, row.text("_parent_id")).map_or("", |it| it.text("protocol"));
    match kind {
        Kind::Pool if row["lb_algorithm"] == "SOURCE_IP_PORT" => {
            Some("Amphora provider does not support SOURCE_IP_PORT algorithm.".into())
        }
        Kind::Member
            if ["UDP", "SCTP"].contains(&parents_protocol(Kind::Pool)) && !has_vip_for(vips(load_balancer), row) =>
        {
            let protocol = parents_protocol(Kind::Pool);
            Some(format!(
                "This provider doesn't support mixing IPv4 and IPv6 addresses for its VIP and members in \
                 {protocol} load balancers."
            ))
        }
        Kind::L7Policy if !["HTTP", "TERMINATED_HTTPS"].contains(&parents_protocol(Kind::Listener)) => {
            Some(format!("{} protocol listeners do not support L7 policies", parents_protocol(Kind::Listener)))
        }
        _ => None,
    }
}

fn has_vip_for(mut vips: impl Iterator<Item = IpAddr>, member: &Value) -> bool {
    vips.any(|vip| member.address("address").is_some_and(|address| address.is_ipv4() == vip.is_ipv4()))
}
