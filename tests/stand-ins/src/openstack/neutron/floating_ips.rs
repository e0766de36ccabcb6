//! Floating IPs.

use serde_json::{Value, json};

use super::{amend, bad_request, new_row, policy, ports, routers};
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed, take};
use crate::openstack::kind::Kind;

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let defaults = json!({
        "floating_network_id": null, "subnet_id": null, "floating_ip_address": null,
        "port_id": null, "fixed_ip_address": null,
    });
    let mut ip = new_row(cloud, caller, defaults, given)?;
    take(&mut ip, "subnet_id");
    let network = given.text("floating_network_id");
    if !policy::visible(cloud, caller, Kind::Network, network)?.is("router:external") {
        return Err(bad_request("floatingip", format!("Network {network} is not a valid external network")));
    }
    if !cloud.store.with(Kind::Subnet, "network_id", network).any(|subnet| subnet["ip_version"] == 4) {
        return Err(bad_request("floatingip", format!("Network {network} does not contain any IPv4 subnet")));
    }
    // A port on the external network holds the address. It counts against no project's quota.
    let mut fields = json!({"network_id": network, "device_owner": ports::FLOATING_IP, "device_id": ip["id"]});
    let named = [("subnet_id", given.optional("subnet_id")), ("ip_address", given.optional("floating_ip_address"))];
    let request =
        serde_json::Map::from_iter(named.iter().filter_map(|(name, it)| Some((name.to_string(), json!((*it)?)))));
    if !request.is_empty() {
        fields["fixed_ips"] = json!([request]);
    }
    let port = ports::create(cloud, &Caller::admin_of(""), &fields)?;
    let Some(held) = ipv4_addresses(cloud.store.get(Kind::Port, &port)?).next() else {
        let message = format!("Unable to find any IP address on external network {network}.");
        return Err(Refusal::new(400, "ExternalIpAddressExhausted", message));
    };
    ip.merge(json!({"floating_ip_address": held["ip_address"], "_floating_port_id": port}));
    associate(cloud, caller, &mut ip, given)?;
    Ok(cloud.store.put(Kind::FloatingIp, ip))
}

pub fn updated(cloud: &Cloud, caller: &Caller, old: &Value, changes: &Value) -> Result<Value> {
    let mut ip = changed(old, changes, &["description", "port_id", "fixed_ip_address"])?;
    if changes.has("port_id") || changes.has("fixed_ip_address") {
        associate(cloud, caller, &mut ip, changes)?;
    }
    Ok(ip)
}

pub fn delete(cloud: &mut Cloud, id: &str) -> Result<()> {
    let ip = cloud.store.remove(Kind::FloatingIp, id)?;
    ports::remove(cloud, ip.text("_floating_port_id"))
}

pub fn disassociate_from(cloud: &mut Cloud, port: &str) -> Result<()> {
    for id in cloud.store.ids_with(Kind::FloatingIp, "port_id", port) {
        amend(cloud, Kind::FloatingIp, &id, disassociated())?;
    }
    Ok(())
}

fn disassociated() -> Value {
    json!({"port_id": null, "fixed_ip_address": null, "router_id": null, "status": "DOWN"})
}

fn ipv4_addresses(port: &Value) -> impl Iterator<Item = &Value> {
    port.items("fixed_ips").iter().filter(|ip| !ip.text("ip_address").contains(':'))
}

/// Points the floating IP at the port that the call has `given`, even if it had another.
fn associate(cloud: &Cloud, caller: &Caller, ip: &mut Value, given: &Value) -> Result<()> {
    let named = given.optional("fixed_ip_address");
    let Some(port) = given.optional("port_id") else {
        ip.merge(disassociated());
        let unusable = bad_request("floatingip", "fixed_ip_address cannot be specified without a port_id");
        return if named.is_some() { Err(unusable) } else { Ok(()) };
    };
    let target = target(policy::visible(cloud, caller, Kind::Port, port)?, named)?;
    let subnet = target.text("subnet_id");
    let address = target.text("ip_address");
    let external = ip.text("floating_network_id");
    let Some(router) = routers::between(cloud, subnet, external) else {
        let message = format!(
            "External network {external} is not reachable from subnet {subnet}.  Therefore, cannot associate Port \
             {port} with a Floating IP."
        );
        return Err(Refusal::new(404, "ExternalGatewayForFloatingIPNotFound", message));
    };
    let is_rival = |other: &Value| {
        other["id"] != ip["id"] && other["fixed_ip_address"] == address && other["floating_network_id"] == external
    };
    if cloud.store.with(Kind::FloatingIp, "port_id", port).any(is_rival) {
        let message = format!(
            "Cannot associate floating IP {} ({}) with port {port} using fixed IP {address}, as that fixed IP already \
             has a floating IP on external network {external}.",
            ip.text("floating_ip_address"),
            ip.id()
        );
        return Err(Refusal::new(409, "FloatingIPPortAlreadyAssociated", message));
    }
    ip.merge(json!({"port_id": port, "fixed_ip_address": address, "router_id": router, "status": "ACTIVE"}));
    Ok(())
}

/// The fixed IP of the port that the floating IP is to lead to.
fn target<'a>(port: &'a Value, named: Option<&str>) -> Result<&'a Value> {
    let id = port.id();
    let candidates = Vec::from_iter(ipv4_addresses(port).filter(|ip| named.is_none_or(|it| ip["ip_address"] == it)));
    let why = match (candidates.as_slice(), named) {
        ([only], _) => return Ok(only),
        (_, Some(named)) => format!("Port {id} does not have fixed ip {named}"),
        ([], None) => format!("Cannot add floating IP to port {id} that has no fixed IPv4 addresses"),
        (_, None) => format!("Port {id} has multiple fixed IPv4 addresses.  Must provide a specific IPv4 address"),
    };
    Err(bad_request("floatingip", why))
}
