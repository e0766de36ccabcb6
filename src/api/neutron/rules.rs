//! Security groups and their rules.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize};

use super::Collection;
use crate::api::service::Protocol;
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

/// The ports of one protocol from `first` to `last`, in one IP family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortRange {
    pub family: Family,
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    pub fn contains(&self, protocol: Protocol, target: SocketAddr) -> bool {
        (self.family, self.protocol) == (Family::of(target.ip()), protocol)
            && (self.first..=self.last).contains(&target.port())
    }

    /// Returns the ports on which these rules admit every address, sorted.
    pub fn open_to_all<'a>(rules: impl IntoIterator<Item = &'a Rule>) -> Vec<Self> {
        let is_for_all = |rule: &&Rule| {
            let names_a_group = rule.remote_group_id.is_some() || rule.remote_address_group_id.is_some();
            rule.direction == Direction::Ingress
                && !names_a_group
                && rule.remote_ip_prefix.is_none_or(|prefix| prefix.prefix_len() == 0)
        };
        let mut ranges = BTreeSet::new();
        for rule in rules.into_iter().filter(is_for_all) {
            let (first, last) = (rule.port_range_min.unwrap_or(1), rule.port_range_max.unwrap_or(u16::MAX));
            // Neutron takes a protocol by its name or by its number.
            for (protocol, number) in [(Protocol::Tcp, "6"), (Protocol::Udp, "17"), (Protocol::Sctp, "132")] {
                if rule.protocol.as_ref().is_none_or(|it| it == number || it.eq_ignore_ascii_case(protocol.name())) {
                    ranges.insert(Self { family: rule.ethertype, protocol, first, last });
                }
            }
        }
        ranges.into_iter().collect()
    }

    /// Returns the rule that admits every address to these ports.
    pub fn rule(&self) -> Rule {
        Rule {
            protocol: Some(self.protocol.lower_case()),
            port_range_min: Some(self.first),
            port_range_max: Some(self.last),
            ..Rule::any(Direction::Ingress, self.family)
        }
    }
}
