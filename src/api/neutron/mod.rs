//! Neutron's resources, reduced to the fields that Kuryr reads.

mod port;
mod rules;

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub use self::port::*;
pub use self::rules::*;
use super::mark::Mark;
use super::{Id, null_as_default};

/// The longest name that Neutron and Octavia accept, in characters.
pub const MAX_NAME_LENGTH: usize = 255;

/// A kind of resource that Neutron or Octavia lists.
pub trait Collection: DeserializeOwned {
    /// The segments of the URL that come before [`Self::PATH`].
    const PARENT: &[&str] = &[];
    /// The collection's name in the URL. The key in the reply is the same, with `_` instead of `-`.
    const PATH: &str;
    /// The fields to request. Asking for only these saves Neutron much work, but saves Octavia none.
    const FIELDS: &[&str];
}

/// A kind of resource that can be found by id or by name.
pub trait Named: Collection {
    /// The name of this kind in the `openstack` command.
    const NOUN: &str;

    fn identity(&self) -> &Identity;
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Identity {
    pub id: Id,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub project_id: String,
}

macro_rules! named {
    ($type:ident, $noun:literal, $path:literal $(, $field:literal)*) => {
        impl Collection for $type {
            const PATH: &str = $path;
            const FIELDS: &[&str] = &["id", "name", "project_id" $(, $field)*];
        }

        impl Named for $type {
            const NOUN: &str = $noun;

            fn identity(&self) -> &Identity {
                &self.identity
            }
        }
    };
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Network {
    #[serde(flatten)]
    pub identity: Identity,
    pub mtu: Option<u32>,
    #[serde(rename = "router:external", default)]
    pub external: bool,
    pub port_security_enabled: Option<bool>,
    pub qos_policy_id: Option<Id>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub tags: Vec<String>,
}
named!(
    Network,
    "network",
    "networks",
    "mtu",
    "router:external",
    "port_security_enabled",
    "qos_policy_id",
    "description",
    "tags"
);

#[derive(Clone, Debug, Deserialize)]
pub struct NamedPort {
    #[serde(flatten)]
    pub identity: Identity,
}

named!(NamedPort, "port", "ports");

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct SubnetPool {
    #[serde(flatten)]
    pub identity: Identity,
    pub prefixes: Vec<IpNet>,
}
named!(SubnetPool, "subnet pool", "subnetpools", "prefixes");

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Subnet {
    #[serde(flatten)]
    pub identity: Identity,
    pub network_id: Id,
    pub cidr: IpNet,
    pub gateway_ip: Option<IpAddr>,
    #[serde(default)]
    pub dns_nameservers: Vec<IpAddr>,
    #[serde(default)]
    pub host_routes: Vec<HostRoute>,
    #[serde(default)]
    pub allocation_pools: Vec<AllocationPool>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub tags: Vec<String>,
}
named!(
    Subnet,
    "subnet",
    "subnets",
    "network_id",
    "cidr",
    "gateway_ip",
    "dns_nameservers",
    "host_routes",
    "allocation_pools",
    "tags"
);

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct HostRoute {
    pub destination: IpNet,
    pub nexthop: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct AllocationPool {
    pub start: IpAddr,
    pub end: IpAddr,
}

#[derive(Clone, Debug, Deserialize)]
pub struct SecurityGroup {
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    /// It is `None` on a cloud that has only stateful security groups.
    #[serde(default)]
    pub stateful: Option<bool>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub tags: Vec<String>,
}
named!(SecurityGroup, "security group", "security-groups", "description", "stateful", "tags");

#[derive(Clone, Debug, Deserialize)]
pub struct Router {
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    #[serde(rename = "external_gateway_info")]
    pub gateway: Option<Gateway>,
    pub admin_state_up: Option<bool>,
}
named!(Router, "router", "routers", "description", "external_gateway_info", "admin_state_up");

#[derive(Clone, Debug, Deserialize)]
pub struct Gateway {
    pub network_id: Id,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Agent {
    pub host: String,
    pub alive: bool,
}

impl Collection for Agent {
    const PATH: &str = "agents";
    const FIELDS: &[&str] = &["id", "host", "alive"];
}

#[derive(Clone, Debug, Deserialize)]
pub struct FloatingIp {
    pub id: Id,
    pub floating_ip_address: IpAddr,
    pub floating_network_id: Option<Id>,
    pub port_id: Option<Id>,
    pub revision_number: Option<u64>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub project_id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub tags: Vec<String>,
}

impl Collection for FloatingIp {
    const PATH: &str = "floatingips";
    const FIELDS: &[&str] = &[
        "id",
        "floating_ip_address",
        "floating_network_id",
        "revision_number",
        "port_id",
        "project_id",
        "description",
        "tags",
    ];
}

impl FloatingIp {
    pub fn mark(&self) -> Option<Mark> {
        Mark::parse(&self.description)
    }
}

pub struct Quota {
    /// The name of the resource in Neutron's quota API.
    pub resource: &'static str,
    /// The flag of `openstack quota set` that changes this quota.
    pub flag: &'static str,
}

/// The quotas that Kuryr uses.
pub const QUOTAS: [Quota; 6] = [
    Quota { resource: "security_group_rule", flag: "--secgroup-rules" },
    Quota { resource: "security_group", flag: "--secgroups" },
    Quota { resource: "subnet", flag: "--subnets" },
    Quota { resource: "network", flag: "--networks" },
    Quota { resource: "port", flag: "--ports" },
    Quota { resource: "floatingip", flag: "--floating-ips" },
];

/// The total and the free amount of a subnet's addresses, or of a resource that has a quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub total: usize,
    pub free: usize,
}

#[derive(Clone, Debug)]
pub struct SubnetCapacity {
    pub id: Id,
    pub name: String,
    pub cidr: IpNet,
    pub capacity: Capacity,
}
