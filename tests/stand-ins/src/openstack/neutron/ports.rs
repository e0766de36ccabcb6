//! Ports.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    addresses, binding, floating_ips, invalid_field, invalid_input, new_row, policy, qos, security_groups, sorted_texts,
};
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed};
use crate::openstack::kind::Kind;
use crate::openstack::{Backend, Release};

pub(super) const ROUTER_INTERFACE: &str = "network:router_interface";
pub(super) const ROUTER_GATEWAY: &str = "network:router_gateway";
pub(super) const FLOATING_IP: &str = "network:floatingip";
const METADATA: &str = "network:distributed";

const WRITABLE: [&str; 13] = [
    "name",
    "description",
    "admin_state_up",
    "device_id",
    "device_owner",
    "fixed_ips",
    "security_groups",
    "port_security_enabled",
    "allowed_address_pairs",
    "qos_policy_id",
    "dns_name",
    "binding:host_id",
    "binding:vnic_type",
];

pub(super) fn is_router_interface(port: &Value) -> bool {
    port["device_owner"] == ROUTER_INTERFACE
}

pub(super) fn goes_with_its_network(port: &Value) -> bool {
    ["network:dhcp", METADATA].contains(&port.text("device_owner"))
}

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let network = policy::visible(cloud, caller, Kind::Network, given.text("network_id"))?;
    let has_port_security = network.is("port_security_enabled") && !given.text("device_owner").starts_with("network:");
    let [_, high, middle, low] = cloud.store.next_serial().to_be_bytes();
    // Neutron accepts the tags of a create call and drops them, as `new_row` does.
    let defaults = json!({
        "name": "", "network_id": null, "admin_state_up": true, "device_id": "", "device_owner": "", "tags": [],
        "mac_address": format!("fa:16:3e:{high:02x}:{middle:02x}:{low:02x}"), "fixed_ips": null,
        "security_groups": [], "port_security_enabled": has_port_security, "allowed_address_pairs": [],
        "qos_policy_id": null, "dns_name": "", "binding:host_id": "", "binding:vnic_type": "normal",
    });
    let mut port = new_row(cloud, caller, defaults, given)?;
    port.merge(json!({"trunk_details": null, "binding:profile": {}}));
    if given.has("mac_address") {
        port["mac_address"] = given.text("mac_address").to_ascii_lowercase().into();
        check_mac_is_free(cloud, &port)?;
    }
    if !given.has("security_groups") && port.is("port_security_enabled") {
        port["security_groups"] = json!([security_groups::ensure_default(cloud, port.text("project_id"))?]);
    }
    addresses::assign(cloud, &mut port, &given["fixed_ips"])?;
    normalize(cloud, caller, &mut port, given)?;
    binding::bind(cloud, &mut port);
    Ok(cloud.store.put(Kind::Port, port))
}

pub(super) fn updated(cloud: &mut Cloud, caller: &Caller, old: &Value, changes: &Value) -> Result<Value> {
    let mut port = changed(old, changes, &WRITABLE)?;
    if let Some(requests) = changes["fixed_ips"].as_array() {
        // A request that names only a subnet keeps the address that the port has there.
        let kept = |request: &Value| {
            let own = old.items("fixed_ips").iter().find(|ip| ip["subnet_id"] == request["subnet_id"]);
            own.filter(|_| !request.has("ip_address")).unwrap_or(request).clone()
        };
        addresses::release(cloud, old)?;
        addresses::assign(cloud, &mut port, &requests.iter().map(kept).collect())?;
    }
    normalize(cloud, caller, &mut port, changes)?;
    let has_moved = ["binding:host_id", "binding:vnic_type"].iter().any(|name| port[name] != old[name]);
    if has_moved || port["binding:vif_type"] == "binding_failed" {
        binding::bind(cloud, &mut port);
    }
    check_macs_of_pairs(cloud, &port)?;
    Ok(port)
}

/// What a user may delete. Routers, floating IPs and trunks must first let go of their ports.
pub fn delete(cloud: &mut Cloud, id: &str) -> Result<()> {
    let port = cloud.store.get(Kind::Port, id)?;
    let owner = port.text("device_owner");
    let device = match owner {
        ROUTER_INTERFACE | ROUTER_GATEWAY => cloud.store.table(Kind::Router).get(port.text("device_id")),
        FLOATING_IP => cloud.store.table(Kind::FloatingIp).get(port.text("device_id")),
        _ => None,
    };
    if device.is_some() {
        let message = format!("Port {id} cannot be deleted directly via the port API: has device owner {owner}.");
        return Err(Refusal::new(409, "ServicePortInUse", message));
    }
    if let Some(trunk) = port["trunk_details"].optional("trunk_id") {
        let message = format!("Port {id} is currently a parent port for trunk {trunk}.");
        return Err(Refusal::new(409, "PortInUseAsTrunkParent", message));
    }
    if let Some(trunk) = port.optional("_trunk_id") {
        let message = format!("Port {id} is currently a subport for trunk {trunk}.");
        return Err(Refusal::new(409, "PortInUseAsSubPort", message));
    }
    remove(cloud, id)
}

pub(super) fn remove(cloud: &mut Cloud, id: &str) -> Result<()> {
    let port = cloud.store.remove(Kind::Port, id)?;
    addresses::release(cloud, &port)?;
    floating_ips::disassociate_from(cloud, id)
}

fn check_mac_is_free(cloud: &Cloud, port: &Value) -> Result<()> {
    let network = port.text("network_id");
    let mac = port.text("mac_address");
    if cloud.store.with(Kind::Port, "mac_address", mac).any(|other| other["network_id"] == network) {
        let message = format!("Unable to complete operation for network {network}. The mac address {mac} is in use.");
        return Err(Refusal::new(409, "MacAddressInUse", message));
    }
    Ok(())
}

/// Checks what the call has `given`, and puts it in the form in which Neutron stores it.
fn normalize(cloud: &Cloud, caller: &Caller, port: &mut Value, given: &Value) -> Result<()> {
    if given.has("security_groups") {
        let groups = sorted_texts(given.items("security_groups"));
        if groups.len() < given.items("security_groups").len() {
            return Err(invalid_field("security_groups", "Duplicate items in the list"));
        }
        for group in &groups {
            policy::visible(cloud, caller, Kind::SecurityGroup, group)?;
        }
        port["security_groups"] = groups.into();
    }
    if given.has("allowed_address_pairs") {
        port["allowed_address_pairs"] = address_pairs(cloud, port)?;
        check_pairs_spare_metadata(cloud, port)?;
    }
    if given.has("dns_name") {
        port["dns_name"] = dns_name(given.text("dns_name"))?.into();
    }
    port["binding:host_id"] = port.text("binding:host_id").into();
    qos::check_reference(cloud, caller, given)?;
    check_port_security(port, given)
}

fn check_port_security(port: &Value, given: &Value) -> Result<()> {
    let is_enabled = port.is("port_security_enabled");
    if !is_enabled && !port.items("allowed_address_pairs").is_empty() {
        let message = "Port Security must be enabled in order to have allowed address pairs on a port.";
        return Err(Refusal::new(409, "AddressPairAndPortSecurityRequired", message));
    }
    if !is_enabled && !given.items("security_groups").is_empty() {
        let message = "Port security must be enabled and port must have an IP address in order to use security groups.";
        return Err(Refusal::new(400, "PortSecurityAndIPRequiredForSecurityGroups", message));
    }
    if !is_enabled && !port.items("security_groups").is_empty() {
        let message = "Port has security group associated. Cannot disable port security or IP address until security \
                       group is removed.";
        return Err(Refusal::new(409, "PortSecurityPortHasSecurityGroup", message));
    }
    Ok(())
}

fn address_pairs(cloud: &Cloud, port: &Value) -> Result<Value> {
    let given = port.items("allowed_address_pairs");
    let most = cloud.options.max_allowed_address_pairs;
    if given.len() > most {
        let message = format!("The number of allowed address pair exceeds the maximum {most}.");
        return Err(Refusal::new(400, "AllowedAddressPairExhausted", message));
    }
    let mut pairs = BTreeSet::new();
    for pair in given {
        let mac = pair.optional("mac_address").unwrap_or(port.text("mac_address"));
        let address = pair.text("ip_address");
        if pair.prefix("ip_address").is_none() {
            return Err(invalid_field("allowed_address_pairs", format!("'{address}' is not a valid IP address")));
        }
        if !pairs.insert((mac, address)) {
            let message = format!("Request contains duplicate address pair: mac_address {mac} ip_address {address}.");
            return Err(Refusal::new(400, "DuplicateAddressPairInRequest", message));
        }
    }
    Ok(pairs.into_iter().map(|(mac, address)| json!({"mac_address": mac, "ip_address": address})).collect())
}

/// A few releases refuse a pair whose prefix contains an address of OVN's metadata port.
fn check_pairs_spare_metadata(cloud: &Cloud, port: &Value) -> Result<()> {
    if !matches!(
        cloud.options.neutron,
        Release(24, 2, 1..) | Release(25, 2, 1) | Release(26, 0, 2) | Release(27, 0, ..2)
    ) {
        return Ok(());
    }
    let on_network = cloud.store.with(Kind::Port, "network_id", port.text("network_id"));
    let metadata = on_network.filter(|other| other["device_owner"] == METADATA);
    let prefixes = Vec::from_iter(port.items("allowed_address_pairs").iter().filter_map(|it| it.prefix("ip_address")));
    let mut addresses = metadata.flat_map(|other| other.items("fixed_ips")).filter_map(|ip| ip.address("ip_address"));
    match addresses.find(|address| prefixes.iter().any(|prefix| prefix.contains(address))) {
        Some(address) => Err(invalid_input(format!(
            "IP addresses '{address}' already used by the '{METADATA}' port(s) in the same network"
        ))),
        None => Ok(()),
    }
}

/// Since Neutron 28.0.1, ML2/OVN refuses every update of a bound port that has a pair with another MAC address, unless
/// that is one of VRRP's.
fn check_macs_of_pairs(cloud: &Cloud, port: &Value) -> Result<()> {
    let checks = cloud.options.backend == Backend::Ovn && cloud.options.neutron >= Release(28, 0, 1);
    let mut macs = port.items("allowed_address_pairs").iter().map(|pair| pair.text("mac_address"));
    match macs.find(|mac| port["mac_address"] != *mac && !mac.starts_with("00:00:5e:00:0")) {
        Some(mac) if checks && binding::is_bound(port) => {
            let message = format!(
                "Virtual MAC address {mac} in allowed address pair does not belong to the RFC 5798 VRRP virtual MAC \
                 ranges (00:00:5e:00:01:XX for IPv4 or 00:00:5e:00:02:XX for IPv6)."
            );
            Err(Refusal::new(400, "InvalidVirtualMACAddress", message))
        }
        _ => Ok(()),
    }
}

fn dns_name(given: &str) -> Result<String> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    match given.is_empty() || given.split('.').all(is_label) {
        true => Ok(given.to_ascii_lowercase()),
        false => Err(invalid_field("dns_name", format!("'{given}' not a valid PQDN or FQDN"))),
    }
}
