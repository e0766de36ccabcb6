//! Which of the active controllers owns what. The roster is kept in their Lease.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::digest;

const MEMBERSHIP_ANNOTATION: &str = "kuryr.openstack.org/roster";
const RENEWAL_PREFIX: &str = "kuryr.openstack.org/renewed-";
/// The Lease's holder while it has a roster. No controller has this identity, so one that would lead alone waits.
pub const GROUP: &str = "active-group";
/// Two, three and four members get equal parts. Releases that run side by side must agree on it, and on the hash.
pub const BUCKETS: u8 = 48;

/// The unit of ownership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shard {
    /// All that belongs to no node and no Service.
    Lead,
    Nodes(u8),
    Services(u8),
}

fn bucket(name: &str) -> u8 {
    let hash = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
    let remainder = |so_far: u16, byte: &u8| (so_far * 256 + u16::from(*byte)) % u16::from(BUCKETS);
    hash.as_ref().iter().fold(0, remainder) as u8
}

impl Shard {
    pub fn of_node(name: &str) -> Self {
        Self::Nodes(bucket(name))
    }

    /// By address, so that a Service and the one that had its cluster IP before have one writer.
    pub fn of_cluster_ip(address: Option<IpAddr>) -> Self {
        Self::Services(address.map_or(0, |address| bucket(&address.to_string())))
    }

    pub fn of_ingress_class(name: &str) -> Self {
        Self::Services(bucket(name))
    }
}

/// How many may be in flight. Barbican's count as Octavia's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Calls {
    pub neutron: usize,
    pub octavia: usize,
}

impl Calls {
    /// Of all controllers together. Both serve the whole cloud, and answer no sooner for being asked more at once.
    pub const ALL: Self = Self { neutron: 8, octavia: 4 };
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignment {
    pub lead: bool,
    pub nodes: BTreeSet<u8>,
    pub services: BTreeSet<u8>,
    pub calls: Calls,
}

impl Assignment {
    pub fn everything() -> Self {
        Self { lead: true, nodes: (0..BUCKETS).collect(), services: (0..BUCKETS).collect(), calls: Calls::ALL }
    }

    pub fn of(shards: impl IntoIterator<Item = Shard>, calls: Calls) -> Self {
        let mut assignment = Self { calls, ..Self::default() };
        for shard in shards {
            match shard {
                Shard::Lead => assignment.lead = true,
                Shard::Nodes(bucket) => assignment.nodes.extend([bucket]),
                Shard::Services(bucket) => assignment.services.extend([bucket]),
            }
        }
        assignment
    }

    pub fn shards(&self) -> BTreeSet<Shard> {
        let nodes = self.nodes.iter().copied();
        let services = self.services.iter().copied();
        nodes.map(Shard::Nodes).chain(services.map(Shard::Services)).chain(self.lead.then_some(Shard::Lead)).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    /// Only its changing counts, since clocks differ. It is kept in [`renewal_annotation`].
    #[serde(skip)]
    pub renewed: Timestamp,
    #[serde(flatten)]
    pub assignment: Assignment,
    /// Raised to have the lead compare OpenStack with Kubernetes now.
    #[serde(rename = "doubts")]
    pub resync_requests: u64,
    /// A digest of those that all members must share.
    pub settings: String,
}

/// By identity.
pub type Membership = BTreeMap<String, Member>;

/// Each member has its own, so that renewals need not wait for each other.
pub fn renewal_annotation(identity: &str) -> String {
    format!("{RENEWAL_PREFIX}{}", digest(&json!(identity)))
}

/// Of a Lease with these annotations.
pub fn membership_in(annotations: &BTreeMap<String, String>) -> Option<Membership> {
    let mut membership: Membership = serde_json::from_str(annotations.get(MEMBERSHIP_ANNOTATION)?).ok()?;
    for (identity, member) in &mut membership {
        member.renewed =
            annotations.get(&renewal_annotation(identity)).and_then(|it| it.parse().ok()).unwrap_or_default();
    }
    Some(membership)
}

/// The changes that give a Lease with these annotations this roster. `None` removes one.
pub fn annotations_for(
    membership: &Membership,
    present: &BTreeMap<String, String>,
) -> BTreeMap<String, Option<String>> {
    let old = present.keys().filter(|key| *key == MEMBERSHIP_ANNOTATION || key.starts_with(RENEWAL_PREFIX));
    let renewals = membership.iter().map(|(identity, it)| (renewal_annotation(identity), Some(it.renewed.to_string())));
    let whole = (!membership.is_empty()).then(|| (MEMBERSHIP_ANNOTATION.into(), Some(json!(membership).to_string())));
    old.map(|key| (key.clone(), None)).chain(renewals).chain(whole).collect()
}

/// Of a controller's identity.
pub fn host_of(identity: &str) -> &str {
    identity.rsplitn(3, '_').last().unwrap_or(identity)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_the_remainder_of_sha_256() {
        assert_eq!(Shard::of_node("node-1"), Shard::Nodes(45));
        assert_eq!(Shard::of_cluster_ip("10.96.0.1".parse().ok()), Shard::Services(47));
    }

    #[test]
    fn a_roster_is_read_as_it_was_written_and_a_leaver_loses_its_renewal() {
        let member = Member { renewed: Timestamp::MAX, assignment: Assignment::everything(), ..Member::default() };
        let mut membership = Membership::from([("a".into(), member.clone()), ("b".into(), member)]);
        let written = annotations_for(&membership, &BTreeMap::new())
            .into_iter()
            .map(|(key, value)| (key, value.unwrap()))
            .collect();
        assert_eq!(membership_in(&written).as_ref(), Some(&membership));
        membership.remove("b");
        assert_eq!(annotations_for(&membership, &written)[&renewal_annotation("b")], None);
        assert!(annotations_for(&Membership::new(), &written).values().all(Option::is_none));
    }
}
