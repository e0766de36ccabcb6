//! Routers, with their gateways and interfaces.

use serde_json::{Value, json};

use super::ports::{self, ROUTER_GATEWAY, ROUTER_INTERFACE};
use super::subnets::{overlap, range};
use super::{addresses, bad_request, new_row, revise};
use crate::openstack::call::{Caller, Refusal, Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed, fill};
use crate::openstack::kind::Kind;

const GATEWAY: &str = "external_gateway_info";

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let mut router = new_row(cloud, caller, json!({"name": "", "admin_state_up": true, GATEWAY: null}), given)?;
    router["status"] = "ACTIVE".into();
    router[GATEWAY] = connect(cloud, router.id(), &given[GATEWAY])?;
    Ok(cloud.store.put(Kind::Router, router))
}

pub fn updated(cloud: &mut Cloud, old: &Value, changes: &Value) -> Result<Value> {
    let mut router = changed(old, changes, &["name", "description", "admin_state_up", GATEWAY])?;
    router[GATEWAY] = if router[GATEWAY]["network_id"] == old[GATEWAY]["network_id"] {
        old[GATEWAY].clone()
    } else {
        disconnect(cloud, old.id())?;
        connect(cloud, old.id(), &changes[GATEWAY])?
    };
    Ok(router)
}

pub fn delete(cloud: &mut Cloud, id: &str) -> Result<()> {
    if interfaces(cloud, id).next().is_some() {
        return Err(Refusal::new(409, "RouterInUse", format!("Router {id} still has ports")));
    }
    disconnect(cloud, id)?;
    cloud.store.remove(Kind::Router, id).map(drop)
}

/// A router that has an interface on the subnet and its gateway on the external network.
pub fn between<'a>(cloud: &'a Cloud, subnet: &str, external: &str) -> Option<&'a str> {
    let routers = cloud.store.all(Kind::Router).filter(|router| router[GATEWAY]["network_id"] == external);
    routers.map(Fields::id).find(|router| interfaces(cloud, router).any(|port| is_on(port, subnet)))
}

pub fn add_interface(cloud: &mut Cloud, id: &str, body: &Value) -> Result<Reply> {
    fill(json!({"subnet_id": null}), body)?;
    let subnet = cloud.store.get(Kind::Subnet, body.text("subnet_id"))?.clone();
    check_new_interface(cloud, id, &subnet)?;
    let fixed_ip = json!({"subnet_id": subnet["id"], "ip_address": subnet["gateway_ip"]});
    // The IPv6 subnets of one network share a port.
    let is_shared = |port: &&Value| {
        subnet["ip_version"] == 6
            && port["network_id"] == subnet["network_id"]
            && port["fixed_ips"][0].text("ip_address").contains(':')
    };
    let shared = interfaces(cloud, id).find(is_shared).cloned();
    let port = match shared {
        Some(port) => {
            let fixed_ips = port.items("fixed_ips").iter().cloned().chain([fixed_ip]).collect();
            set_addresses(cloud, port, &fixed_ips)?
        }
        None => {
            let owner = Caller::admin_of(cloud.store.get(Kind::Router, id)?.text("project_id"));
            let fields = json!({
                "network_id": subnet["network_id"], "fixed_ips": [fixed_ip],
                "device_owner": ROUTER_INTERFACE, "device_id": id,
            });
            ports::create(cloud, &owner, &fields)?
        }
    };
    interface_reply(cloud, id, &port, &subnet["network_id"], &[subnet.id()])
}

pub fn remove_interface(cloud: &mut Cloud, id: &str, body: &Value) -> Result<Reply> {
    fill(json!({"subnet_id": null, "port_id": null}), body)?;
    let named = body.optional("subnet_id");
    let is_meant = |port: &&Value| named.map_or(port["id"] == body["port_id"], |subnet| is_on(port, subnet));
    let port = interfaces(cloud, id).find(is_meant).cloned().ok_or_else(|| no_such_interface(id, body))?;
    let (leaving, staying): (Vec<_>, Vec<_>) =
        port.items("fixed_ips").iter().partition(|ip| named.is_none_or(|subnet| ip["subnet_id"] == subnet));
    let subnets = Vec::from_iter(leaving.iter().map(|ip| ip.text("subnet_id")));
    for subnet in &subnets {
        check_carries_no_floating_ip(cloud, id, subnet)?;
    }
    match staying.is_empty() {
        true => ports::remove(cloud, port.id())?,
        false => drop(set_addresses(cloud, port.clone(), &staying.into_iter().cloned().collect())?),
    }
    interface_reply(cloud, id, port.id(), &port["network_id"], &subnets)
}

fn interfaces<'a>(cloud: &'a Cloud, router: &'a str) -> impl Iterator<Item = &'a Value> {
    cloud.store.with(Kind::Port, "device_id", router).filter(|port| ports::is_router_interface(port))
}

fn is_on(port: &Value, subnet: &str) -> bool {
    port.items("fixed_ips").iter().any(|ip| ip["subnet_id"] == subnet)
}

fn set_addresses(cloud: &mut Cloud, mut port: Value, fixed_ips: &Value) -> Result<String> {
    addresses::release(cloud, &port)?;
    addresses::assign(cloud, &mut port, fixed_ips)?;
    Ok(cloud.store.put(Kind::Port, port))
}

fn interface_reply(cloud: &mut Cloud, id: &str, port: &str, network: &Value, subnets: &[&str]) -> Result<Reply> {
    revise(cloud, Kind::Router, id)?;
    let body =
        json!({"id": id, "port_id": port, "network_id": network, "subnet_id": subnets[0], "subnet_ids": subnets});
    Ok(Reply::new(200, body))
}

fn check_new_interface(cloud: &Cloud, router: &str, subnet: &Value) -> Result<()> {
    if subnet["gateway_ip"].is_null() {
        return Err(bad_request("router", "Subnet for router interface must have a gateway IP"));
    }
    for ip in cloud.store.with(Kind::Port, "device_id", router).flat_map(|port| port.items("fixed_ips")) {
        let other = cloud.store.get(Kind::Subnet, ip.text("subnet_id"))?;

        if overlap(range(subnet), range(other)) {
            let [own, others] = [subnet, other].map(|it| format!("{} of subnet {}", range(it), it.id()));
            return Err(bad_request("router", format!("Cidr {own} overlaps with cidr {others}")));
        }
    }
    Ok(())
}

fn no_such_interface(router: &str, body: &Value) -> Refusal {
    match body.optional("subnet_id") {
        Some(subnet) => {
            let message = format!("Router {router} has no interface on subnet {subnet}");
            Refusal::new(404, "RouterInterfaceNotFoundForSubnet", message)
        }
        None => {
            let message = format!("Router {router} does not have an interface with id {}", body.text("port_id"));
            Refusal::new(404, "RouterInterfaceNotFound", message)
        }
    }
}

fn check_carries_no_floating_ip(cloud: &Cloud, router: &str, subnet: &str) -> Result<()> {
    let cidr = range(cloud.store.get(Kind::Subnet, subnet)?);
    let mut targets =
        cloud.store.with(Kind::FloatingIp, "router_id", router).filter_map(|ip| ip.address("fixed_ip_address"));
    if targets.any(|address| cidr.contains(&address)) {
        let message = format!(
            "Router interface for subnet {subnet} on router {router} cannot be deleted, as it is required by one or \
             more floating IPs."
        );
        return Err(Refusal::new(409, "RouterInterfaceInUseByFloatingIP", message));
    }
    Ok(())
}

/// Creates the gateway's port if `wanted` names a network, and returns the router's `external_gateway_info`.
fn connect(cloud: &mut Cloud, router: &str, wanted: &Value) -> Result<Value> {
    let mut gateway = fill(json!({"network_id": null, "enable_snat": true}), wanted)?;
    let Some(network) = wanted.optional("network_id") else { return Ok(Value::Null) };
    if !cloud.store.get(Kind::Network, network)?.is("router:external") {
        return Err(bad_request("router", format!("Network {network} is not an external network")));
    }
    let fields = json!({"network_id": network, "device_owner": ROUTER_GATEWAY, "device_id": router});
    let port = ports::create(cloud, &Caller::admin_of(""), &fields)?;
    gateway["external_fixed_ips"] = cloud.store.get(Kind::Port, &port)?["fixed_ips"].clone();
    Ok(gateway)
}

fn disconnect(cloud: &mut Cloud, router: &str) -> Result<()> {
    if cloud.store.with(Kind::FloatingIp, "router_id", router).next().is_some() {
        let reason = "a gateway to its external network is required by one or more floating IPs";
        let message = format!("Gateway cannot be updated for router {router}, since {reason}.");
        return Err(Refusal::new(409, "RouterExternalGatewayInUseByFloatingIp", message));
    }
    let gateway = cloud.store.with(Kind::Port, "device_id", router).find(|port| port["device_owner"] == ROUTER_GATEWAY);
    gateway.map(|port| port.id().to_owned()).map_or(Ok(()), |port| ports::remove(cloud, &port))
}
