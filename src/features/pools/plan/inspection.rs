//! Checks that a pooled port is still as Kuryr created it. A change that somebody made for one pod must not pass to the
//! next pod.

use std::collections::BTreeSet;

use crate::api::kuryr_port_pool::{KuryrPortPool, PoolPort};
use crate::api::mark::{Mark, Owner};
use crate::api::neutron::Port;

pub fn mark_of(pool: &KuryrPortPool, cluster: &str) -> Mark {
    Mark { cluster: cluster.into(), owner: Owner::Pool(pool.name().into()) }
}

/// Returns whether the port has this pool's mark and a pod's device owner. The pool may change, delete or hand out only
/// such ports.
pub fn belongs_to(port: &Port, pool: &KuryrPortPool, cluster: &str) -> bool {
    port.is_for_pods() && port.mark() == Some(mark_of(pool, cluster))
}

/// Returns the first difference between the port in Neutron (`found`) and what the pool expects, if there is one.
pub fn defect(
    pool: &KuryrPortPool,
    cluster: &str,
    listed: &PoolPort,
    found: Option<&Port>,
    has_floating_ip: bool,
) -> Option<&'static str> {
    let Some(port) = found else { return Some("it is gone from Neutron") };
    let is_nested = listed.binding.plug.is_nested();
    let groups = pool.spec.network.iter().flat_map(|network| &network.security_groups);
    let addresses: BTreeSet<_> = port.fixed_ips.iter().map(|ip| &ip.ip_address).collect();
    [
        (has_floating_ip, "it has a floating IP"),
        (BTreeSet::from_iter(&port.security_groups) != groups.collect(), "its security groups have changed"),
        (!port.has_port_security(), "its port security is off"),
        (!port.allowed_address_pairs.is_empty(), "it has allowed address pairs"),
        (port.qos_policy_id.is_some(), "it has a QoS policy"),
        (port.trunk_details.is_some(), "it is the parent of a trunk"),
        (!port.dns_name.is_empty(), "it has a DNS name"),
        (!port.admin_state_up, "it is disabled"),
        (port.mac_address != listed.binding.mac, "its MAC address has changed"),
        (addresses != listed.binding.addresses.iter().collect(), "its addresses have changed"),
        (!is_nested && !port.is_bound_to(&pool.spec.neutron_host), "it is no longer bound to its node"),
        (is_nested && port.device_owner.is_empty(), "it is no longer on its trunk"),
        (!port.is_for_pods(), "its owner has changed"),
        (!belongs_to(port, pool, cluster), "its description has changed"),
    ]
    .into_iter()
    .find_map(|(changed, what)| changed.then_some(what))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::features::pools::plan::port_state::PortState;
    use crate::testing::{from, id, pool_of, port};

    #[test]
    fn every_manual_change_is_a_defect() {
        let pool = pool_of(&[("a", PortState::Unchecked)]);
        let defect_of = |port: Option<&Port>, floating| defect(&pool, "us", &pool.spec.ports[&id("a")], port, floating);
        let intact =
            Port { description: mark_of(&pool, "us").to_string(), security_groups: vec![id("group")], ..port("a") };
        assert_eq!(defect_of(Some(&intact), false), None);
        assert_eq!(defect_of(Some(&Port { name: "shop/web".into(), ..intact.clone() }), false), None);
        assert_eq!(defect_of(Some(&intact), true), Some("it has a floating IP"));
        assert_eq!(defect_of(None, false), Some("it is gone from Neutron"));
        let of_other_cluster = Port { description: mark_of(&pool, "them").to_string(), ..intact.clone() };
        assert_eq!(defect_of(Some(&of_other_cluster), false), Some("its description has changed"));
        let changes: [fn(&mut Port); 12] = [
            |port| port.trunk_details = from(json!({"trunk_id": "t"})),
            |port| port.security_groups.push(id("admin")),
            |port| port.port_security_enabled = Some(false),
            |port| port.allowed_address_pairs = from(json!([{"ip_address": "0.0.0.0/0"}])),
            |port| port.qos_policy_id = "slow".parse().ok(),
            |port| port.dns_name = "web".into(),
            |port| port.admin_state_up = false,
            |port| port.mac_address.0[5] = 9,
            |port| port.fixed_ips.truncate(1),
            |port| port.host = "node2".into(),
            |port| port.device_owner = "compute:nova".into(),
            |port| port.description.clear(),
        ];
        let found = changes.map(|change| {
            let mut port = intact.clone();
            change(&mut port);
            defect_of(Some(&port), false).unwrap()
        });
        assert_eq!(BTreeSet::from(found).len(), changes.len());
    }
}
