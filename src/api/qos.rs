//! Neutron's QoS policies.

use serde::Deserialize;

use super::neutron::{Collection, Direction, Identity, Named};
use super::{null_as_default, readable_items};

#[derive(Clone, Debug, Deserialize)]
pub struct QosPolicy {
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub tags: Vec<String>,
    /// The bandwidth limit rules. Rules of other kinds are skipped.
    #[serde(rename = "rules", default, deserialize_with = "readable_items")]
    pub limits: Vec<Limit>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Limit {
    pub direction: Direction,
    pub max_kbps: u32,
    pub id: super::Id,
}

impl Collection for QosPolicy {
    const PARENT: &[&str] = &["qos"];
    const PATH: &str = "policies";
    const FIELDS: &[&str] = &[];
}

impl Named for QosPolicy {
    const NOUN: &str = "network qos policy";

    fn identity(&self) -> &Identity {
        &self.identity
    }
}
