//! Gives ports their addresses, and counts what a subnet has left.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::subnets::range;
use super::{invalid_field, invalid_input, ports};
use crate::openstack::Release;
use crate::openstack::call::{Call, Caller, Refusal, Reply, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, fill};
use crate::openstack::kind::Kind;

pub fn version(address: IpAddr) -> u8 {
    if address.is_ipv4() { 4 } else { 6 }
}

pub fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// The address with this number, in the family of `cidr`.
pub fn address_like(cidr: IpNet, number: u128) -> IpAddr {
    match cidr {
        IpNet::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
        IpNet::V6(_) => Ipv6Addr::from_bits(number).into(),
    }
}

/// All but the subnet's own address and IPv4's broadcast address.
pub fn usable(cidr: IpNet) -> RangeInclusive<u128> {
    number(cidr.network()) + 1..=number(cidr.broadcast()) - u128::from(cidr.addr().is_ipv4())
}

pub fn pools(subnet: &Value) -> Vec<RangeInclusive<u128>> {
    let bounds = |pool: &Value| Some(number(pool.address("start")?)..=number(pool.address("end")?));
    subnet.items("allocation_pools").iter().filter_map(bounds).collect()
}

pub fn used(cloud: &Cloud, subnet: &str) -> usize {
    let from_first = cloud.store.table(Kind::IpAllocation).range(subnet.to_owned()..);
    from_first.take_while(|(key, _)| key.starts_with(subnet)).filter(|(_, row)| !row.is("_is_lost")).count()
}

/// When a bulk create cannot get an address, older releases keep those that it has got so far. No port has them, and
/// they still count as free.
pub fn abandon_bulk(cloud: &mut Cloud, refusal: &Refusal) {
    let loses_addresses = matches!(
        cloud.options.neutron,
        Release(20, ..5, _) | Release(21, ..2, _) | Release(22, 0, _) | Release(23, 0, 0)
    );
    if loses_addresses && refusal.kind.starts_with("IpAddress") {
        let taken = cloud.store.added(Kind::IpAllocation);
        cloud.store.roll_back();
        for id in taken {
            cloud.store.put(Kind::IpAllocation, json!({"id": id, "_is_lost": true}));
        }
        cloud.store.commit();
    }
}

/// Gives a port that holds no address those that `wanted` asks for. With null, it gets one of each family that its
/// network has.
pub fn assign(cloud: &mut Cloud, port: &mut Value, wanted: &Value) -> Result<()> {
    let ids = cloud.store.get(Kind::Network, port.text("network_id"))?.items("subnets");
    let subnets =
        Vec::from_iter(ids.iter().filter_map(|id| cloud.store.table(Kind::Subnet).get(id.as_str()?).cloned()));
    let mut fixed_ips = Vec::new();
    if let Some(requests) = wanted.as_array() {
        // Named addresses go first, so that none of them is given to a request for any address.
        let (named, others): (Vec<_>, Vec<_>) = requests.iter().partition(|request| request.has("ip_address"));
        for request in named.into_iter().chain(others) {
            let (subnet, address) = resolve(cloud, port, &subnets, request)?;
            fixed_ips.push(take_address(cloud, port, &[subnet], address)?);
        }
    } else {
        for family in [4, 6] {
            let candidates = Vec::from_iter(subnets.iter().filter(|subnet| subnet["ip_version"] == family));
            if !candidates.is_empty() {
                fixed_ips.push(take_address(cloud, port, &candidates, None)?);
            }
        }
    }
    fixed_ips.sort_by(|one, other| one.text("ip_address").cmp(other.text("ip_address")));
    port["fixed_ips"] = fixed_ips.into();
    Ok(())
}

pub fn release(cloud: &mut Cloud, port: &Value) -> Result<()> {
    for ip in port.items("fixed_ips") {
        cloud.store.remove(Kind::IpAllocation, &key(ip.text("subnet_id"), ip.text("ip_address")))?;
    }
    Ok(())
}

fn key(subnet: &str, address: impl std::fmt::Display) -> String {
    format!("{subnet} {address}")
}

/// The subnet that one entry of `fixed_ips` means, and its address if it names one.
fn resolve<'a>(
    cloud: &Cloud,
    port: &Value,
    subnets: &'a [Value],
    request: &Value,
) -> Result<(&'a Value, Option<IpAddr>)> {
    fill(json!({"subnet_id": null, "ip_address": null}), request)?;
    let address = request.address("ip_address");
    if address.is_none() && (request.has("ip_address") || !request.has("subnet_id")) {
        return Err(invalid_field("fixed_ips", format!("{request} names no valid IP address")));
    }
    let invalid = |kind, place| {
        Refusal::new(400, kind, format!("IP address {} is not a valid IP for {place}.", request.text("ip_address")))
    };
    let is_usable = |subnet: &Value, address: IpAddr| {
        let is_gateway = ports::is_router_interface(port) && subnet.address("gateway_ip") == Some(address);
        is_gateway || (range(subnet).contains(&address) && usable(range(subnet)).contains(&number(address)))
    };
    let subnet = match request.optional("subnet_id") {
        Some(id) => {
            cloud.store.get(Kind::Subnet, id)?;
            let network = port.text("network_id");
            let why =
                format!("Failed to create port on network {network}, because fixed_ips included invalid subnet {id}");
            subnets.iter().find(|subnet| subnet.id() == id).ok_or_else(|| invalid_input(why))?
        }
        None => {
            let found = subnets.iter().find(|subnet| address.is_some_and(|address| is_usable(subnet, address)));
            found.ok_or_else(|| invalid("InvalidIpForNetwork", "any of the subnets on the specified network"))?
        }
    };
    if address.is_some_and(|address| !is_usable(subnet, address)) {
        return Err(invalid("InvalidIpForSubnet", "the specified subnet"));
    }
    Ok((subnet, address))
}

/// Takes the `named` address, or else a free one from the first of the subnets that has one.
fn take_address(cloud: &mut Cloud, port: &Value, subnets: &[&Value], named: Option<IpAddr>) -> Result<Value> {
    for subnet in subnets {
        let id = subnet.id();
        let automatic = slaac_address(subnet, port).filter(|_| !ports::is_router_interface(port));
        if let Some(address) = named.filter(|named| automatic.is_some_and(|automatic| automatic != *named)) {
            let message = format!(
                "IPv6 address {address} cannot be directly assigned to a port on subnet {id} as the subnet is \
                 configured for automatic addresses"
            );
            return Err(Refusal::new(400, "AllocationOnAutoAddressSubnet", message));
        }
        let Some(address) = named.or(automatic).or_else(|| next_free(cloud, subnet)) else { continue };
        if cloud.store.table(Kind::IpAllocation).contains_key(&key(id, address)) {
            let message = format!("IP address {address} already allocated in subnet {id}");
            return Err(Refusal::new(409, "IpAddressAlreadyAllocated", message));
        }
        cloud.store.put(Kind::IpAllocation, json!({"id": key(id, address)}));
        return Ok(json!({"subnet_id": id, "ip_address": address.to_string()}));
    }
    let message = format!("No more IP addresses available on network {}.", port.text("network_id"));
    Err(Refusal::new(409, "IpAddressGenerationFailure", message))
}

/// Neutron picks at random, and so seldom gives out an address that has just been freed. Going round the pools has the
/// same effect, and is the same in every run.
fn next_free(cloud: &mut Cloud, subnet: &Value) -> Option<IpAddr> {
    let cidr = range(subnet);
    let pools = pools(subnet);
    let last = cloud.neutron.last_addresses.get(subnet.id()).copied().unwrap_or_default();
    let after_last = pools.iter().flat_map(|pool| (last + 1).max(*pool.start())..=*pool.end());
    let mut candidates = after_last.chain(pools.iter().cloned().flatten()).map(|it| address_like(cidr, it));
    let free = candidates.find(|it| !cloud.store.table(Kind::IpAllocation).contains_key(&key(subnet.id(), it)))?;
    cloud.neutron.last_addresses.insert(subnet.id().into(), number(free));
    Some(free)
}

/// On a subnet with automatic addresses, the one that follows from the port's MAC address by EUI-64.
fn slaac_address(subnet: &Value, port: &Value) -> Option<IpAddr> {
    if !["slaac", "dhcpv6-stateless"].contains(&subnet.text("ipv6_address_mode")) {
        return None;
    }
    let mac = u128::from_str_radix(&port.text("mac_address").replace(':', ""), 16).ok()?;
    let interface = (((mac >> 24) << 40) | (0xfffe << 24) | (mac & 0xff_ffff)) ^ (1 << 57);
    Some(address_like(range(subnet), number(range(subnet).network()) | interface))
}

/// Serves `network-ip-availabilities`, which only an administrator is shown.
pub fn availability(cloud: &Cloud, caller: &Caller, call: &Call<'_>, rest: &[&str]) -> Result<Reply> {
    call.allow_parameters(&["project_id"])?;
    match rest {
        [] => {
            let is_listed = |network: &&Value| {
                caller.is_admin() && call.parameter("project_id").is_none_or(|id| network["project_id"] == id)
            };
            let listed = cloud.store.all(Kind::Network).filter(is_listed).map(|network| count(cloud, network));
            Ok(Reply::under(200, "network_ip_availabilities", listed.collect()))
        }
        [_] if !caller.is_admin() => Err(Refusal::new(404, "HTTPNotFound", "The resource could not be found.")),
        [id] => Ok(Reply::under(200, "network_ip_availability", count(cloud, cloud.store.get(Kind::Network, id)?))),
        _ => Err(Refusal::not_imitated("this call")),
    }
}

fn count(cloud: &Cloud, network: &Value) -> Value {
    // The size of an IPv6 subnet may fit none of the integers that a `Value` holds.
    let written = |total: u128| u64::try_from(total).map_or(json!(total as f64), Value::from);
    let mut subnets = Vec::new();
    let mut total_ips = 0;
    let mut used_ips = 0;
    for subnet in cloud.store.with(Kind::Subnet, "network_id", network.id()) {
        let total: u128 = pools(subnet).iter().map(|pool| pool.end() - pool.start() + 1).sum();
        let used = used(cloud, subnet.id());
        total_ips += total;
        used_ips += used;
        subnets.push(json!({
            "subnet_id": subnet["id"], "subnet_name": subnet["name"], "cidr": subnet["cidr"],
            "ip_version": subnet["ip_version"], "total_ips": written(total), "used_ips": used,
        }));
    }
    json!({
        "network_id": network["id"], "network_name": network["name"], "project_id": network["project_id"],
        "total_ips": written(total_ips), "used_ips": used_ips, "subnet_ip_availability": subnets,
    })
}
