//! Subnets, with their gateways and allocation pools.

use ipnet::IpNet;
use serde_json::{Value, json};

use super::addresses::{self, address_like, number};
use super::{bad_request, invalid_input, new_row, policy, revise, subnet_pools};
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, changed, take};
use crate::openstack::kind::Kind;

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let defaults = json!({
        "name": "", "network_id": null, "ip_version": null, "cidr": null, "subnetpool_id": null, "prefixlen": null,
        "gateway_ip": null, "allocation_pools": null, "enable_dhcp": true, "dns_nameservers": [], "host_routes": [],
        "ipv6_address_mode": null, "ipv6_ra_mode": null,
    });
    let mut subnet = new_row(cloud, caller, defaults, given)?;
    let length = take(&mut subnet, "prefixlen").as_u64();
    let network = policy::visible(cloud, caller, Kind::Network, given.text("network_id"))?.id();
    let cidr = match (given.optional("subnetpool_id"), given.prefix("cidr")) {
        (Some(pool), wanted) => subnet_pools::allocate(cloud, pool, wanted, length)?,
        (None, Some(cidr)) => cidr.trunc(),
        (None, None) => return Err(bad_request("subnets", "a subnetpool must be specified in the absence of a cidr")),
    };
    if subnet["ip_version"] != addresses::version(cidr.addr()) {
        return Err(invalid_input(format!("cidr '{cidr}' does not match the ip_version '{}'", subnet["ip_version"])));
    }
    if cloud.store.with(Kind::Subnet, "network_id", network).any(|other| overlap(cidr, range(other))) {
        let why = format!("Requested subnet with cidr: {cidr} for network: {network} overlaps with another subnet");
        return Err(invalid_input(why));
    }
    subnet["cidr"] = cidr.to_string().into();
    if !given.has("gateway_ip") {
        // The gateway of an IPv6 subnet is the address of the subnet itself.
        let offset = u128::from(cidr.addr().is_ipv4());
        subnet["gateway_ip"] = address_like(cidr, number(cidr.network()) + offset).to_string().into();
    }
    if subnet["allocation_pools"].is_null() {
        subnet["allocation_pools"] = pools_around_gateway(&subnet);
    }
    check_pools(&subnet)?;
    revise(cloud, Kind::Network, given.text("network_id"))?.items_mut("subnets").push(subnet["id"].clone());
    Ok(cloud.store.put(Kind::Subnet, subnet))
}

pub fn updated(old: &Value, changes: &Value) -> Result<Value> {
    let writable =
        ["name", "description", "gateway_ip", "allocation_pools", "enable_dhcp", "dns_nameservers", "host_routes"];
    let subnet = changed(old, changes, &writable)?;
    check_pools(&subnet)?;
    Ok(subnet)
}

pub fn delete(cloud: &mut Cloud, id: &str) -> Result<()> {
    if addresses::used(cloud, id) > 0 {
        let reason = "One or more ports have an IP allocation from this subnet";
        let message = format!("Unable to complete operation on subnet {id}: {reason}.");
        return Err(Refusal::new(409, "SubnetInUse", message));
    }
    let subnet = cloud.store.remove(Kind::Subnet, id)?;
    revise(cloud, Kind::Network, subnet.text("network_id"))?.items_mut("subnets").retain(|own| own != id);
    Ok(())
}

pub fn range(subnet: &Value) -> IpNet {
    subnet.prefix("cidr").expect("a stored subnet has a CIDR")
}

pub fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other) || other.contains(&one)
}

fn pools_around_gateway(subnet: &Value) -> Value {
    let cidr = range(subnet);
    let (first, last) = addresses::usable(cidr).into_inner();
    let pieces = match subnet.address("gateway_ip").map(number).filter(|gateway| (first..=last).contains(gateway)) {
        Some(gateway) => vec![(first, gateway - 1), (gateway + 1, last)],
        None => vec![(first, last)],
    };
    let text = |address| address_like(cidr, address).to_string();
    let pieces = pieces.into_iter().filter(|(start, end)| start <= end);
    pieces.map(|(start, end)| json!({"start": text(start), "end": text(end)})).collect()
}

fn check_pools(subnet: &Value) -> Result<()> {
    let cidr = range(subnet);
    let usable = addresses::usable(cidr);
    for pool in addresses::pools(subnet) {
        let written = format!("{}-{}", address_like(cidr, *pool.start()), address_like(cidr, *pool.end()));
        if !usable.contains(pool.start()) || !usable.contains(pool.end()) {
            let message = format!("The allocation pool {written} spans beyond the subnet cidr {cidr}.");
            return Err(Refusal::new(400, "OutOfBoundsAllocationPool", message));
        }
        if let Some(gateway) = subnet.address("gateway_ip").filter(|gateway| pool.contains(&number(*gateway))) {
            let message = format!("Gateway ip {gateway} conflicts with allocation pool {written}.");
            return Err(Refusal::new(409, "GatewayConflictWithAllocationPools", message));
        }
    }
    Ok(())
}
