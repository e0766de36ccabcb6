//! Security groups and their rules.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};

use super::Collection;
use crate::api::{Id, null_as_default};

#[derive(Clone, Debug, Deserialize)]
pub struct SecurityGroupWithRules {
    pub id: Id,
    #[serde(default, deserialize_with = "null_as_default")]
    pub project_id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    #[serde(rename = "security_group_rules")]
    pub rules: Vec<SecurityGroupRule>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub tags: Vec<String>,
}

impl Collection for SecurityGroupWithRules {
    const PATH: &str = "security-groups";
    const FIELDS: &[&str] = &["id", "project_id", "description", "security_group_rules", "tags"];
}

/// Every rule that Neutron can hold must parse, because a rule that we skipped would never be deleted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct SecurityGroupRule {
    pub id: Id,
    pub security_group_id: Id,
    #[serde(flatten)]
    pub rule: Rule,
}

impl Collection for SecurityGroupRule {
    const PATH: &str = "security-group-rules";
    const FIELDS: &[&str] = &[];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    IPv4,
    IPv6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::IPv4, Self::IPv6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::IPv4 } else { Self::IPv6 }
    }

    pub fn all_addresses(self) -> IpNet {
        match self {
            Self::IPv4 => IpNet::V4(Default::default()),
            Self::IPv6 => IpNet::V6(Default::default()),
        }
    }
}

/// The traffic that one rule allows. A field that is `None` matches everything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rule {
    pub direction: Direction,
    pub ethertype: Family,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port_range_min: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port_range_max: Option<u16>,
    #[serde(default, deserialize_with = "prefix_or_address", skip_serializing_if = "Option::is_none")]
    pub remote_ip_prefix: Option<IpNet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_group_id: Option<Id>,
    /// Kuryr never sets this, because older back ends treat it as any address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_address_group_id: Option<Id>,
}

fn prefix_or_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<IpNet>, D::Error> {
    let parse = |text: String| text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    Option::deserialize(deserializer)?.map(parse).transpose().map_err(serde::de::Error::custom)
}

impl Rule {
    pub fn any(direction: Direction, ethertype: Family) -> Self {
        Self {
            direction,
            ethertype,
            protocol: None,
            port_range_min: None,
            port_range_max: None,
            remote_ip_prefix: None,
            remote_group_id: None,
            remote_address_group_id: None,
        }
    }
}
