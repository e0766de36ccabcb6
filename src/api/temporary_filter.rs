//! What a node filters in a pod for as long as the pod's security groups still allow more than its policies.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::service::Protocol;

/// The new connections that a pod may accept and make. A direction that is `None` is not filtered. It is written as
/// `null`, so that a merge patch removes its earlier rules.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TemporaryFilter {
    pub ingress: Option<Vec<FilterRule>>,
    pub egress: Option<Vec<FilterRule>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FilterRule {
    pub peers: Vec<IpNet>,
    /// If this is absent, the rule allows every protocol and port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ports: Option<PortRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortRange {
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}
