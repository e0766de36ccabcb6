//! Networks.

use serde_json::{Value, json};

use super::{invalid_input, new_row, ports, qos, security_groups};
use crate::openstack::Backend;
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed};
use crate::openstack::kind::Kind;

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let defaults = json!({
        "name": "", "admin_state_up": true, "shared": false, "router:external": false, "mtu": null,
        "port_security_enabled": true, "qos_policy_id": null,
        "provider:network_type": if cloud.options.backend == Backend::Ovn { "geneve" } else { "vxlan" },
        "provider:physical_network": null,
    });
    let mut network = new_row(cloud, caller, defaults, given)?;
    network.merge(json!({"status": "ACTIVE", "subnets": []}));
    check(cloud, caller, &mut network)?;
    security_groups::ensure_default(cloud, network.text("project_id"))?;
    Ok(cloud.store.put(Kind::Network, network))
}

pub fn updated(cloud: &Cloud, caller: &Caller, old: &Value, changes: &Value) -> Result<Value> {
    let writable = ["name", "description", "admin_state_up", "shared", "mtu", "port_security_enabled", "qos_policy_id"];
    let mut network = changed(old, changes, &writable)?;
    check(cloud, caller, &mut network)?;
    Ok(network)
}

/// Also gives the network the largest MTU if it has none.
fn check(cloud: &Cloud, caller: &Caller, network: &mut Value) -> Result<()> {
    let largest = match network.text("provider:network_type") {
        "geneve" => 1442,
        "vxlan" => 1450,
        _ => 1500,
    };
    match network["mtu"].as_u64() {
        None => network["mtu"] = largest.into(),
        Some(mtu) if mtu > largest => {
            return Err(invalid_input(format!("Requested MTU is too big, maximum is {largest}")));
        }
        Some(_) => {}
    }
    qos::check_reference(cloud, caller, network)
}

/// Its subnets go with it, and so do the ports that Neutron keeps for DHCP and metadata.
pub fn delete(cloud: &mut Cloud, id: &str) -> Result<()> {
    if cloud.store.with(Kind::Port, "network_id", id).any(|port| !ports::goes_with_its_network(port)) {
        let reason = "There are one or more ports still in use on the network";
        let message = format!("Unable to complete operation on network {id}. {reason}.");
        return Err(Refusal::new(409, "NetworkInUse", message));
    }
    for port in cloud.store.ids_with(Kind::Port, "network_id", id) {
        ports::remove(cloud, &port)?;
    }
    for subnet in cloud.store.ids_with(Kind::Subnet, "network_id", id) {
        cloud.store.remove(Kind::Subnet, &subnet)?;
    }
    cloud.store.remove(Kind::Network, id).map(drop)
}
