//! The membership of the active controllers: who they are, and which shards each one owns. It is stored in annotations
//! of their Lease.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::digest;

const MEMBERSHIP_ANNOTATION: &str = "kuryr.openstack.org/roster";
const RENEWAL_PREFIX: &str = "kuryr.openstack.org/renewed-";
/// The holder of the Lease while it stores a membership. No controller has this identity, so a controller that wants to
/// lead alone waits.
pub const GROUP_IDENTITY: &str = "active-group";
/// The number of shards for nodes, and also for Services. It divides evenly among two, three or four members. Releases
/// that run side by side must agree on this number and on the hash.
pub const BUCKETS: u8 = 48;

/// A part of the work that exactly one controller owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shard {
    /// All work that belongs to no node and no Service.
    Leader,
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

    /// Services are sharded by cluster IP, so that one controller handles both a Service and the earlier Service that
    /// had the same address.
    pub fn of_cluster_ip(address: Option<IpAddr>) -> Self {
        Self::Services(address.map_or(0, |address| bucket(&address.to_string())))
    }

    pub fn of_ingress_class(name: &str) -> Self {
        Self::Services(bucket(name))
    }
}

/// How many calls to OpenStack may be in flight at once. Calls to Barbican count against Octavia's limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallLimits {
    pub neutron: usize,
    pub octavia: usize,
}

impl CallLimits {
    /// The limits for all controllers together. Neutron and Octavia serve the whole cloud, and more concurrent calls
    /// would not make them answer sooner.
    pub const TOTAL: Self = Self { neutron: 8, octavia: 4 };
}

/// The shards and the call limits of one member.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignment {
    pub lead: bool,
    pub nodes: BTreeSet<u8>,
    pub services: BTreeSet<u8>,
    pub calls: CallLimits,
}

impl Assignment {
    pub fn everything() -> Self {
        Self { lead: true, nodes: (0..BUCKETS).collect(), services: (0..BUCKETS).collect(), calls: CallLimits::TOTAL }
    }

    pub fn of(shards: impl IntoIterator<Item = Shard>, calls: CallLimits) -> Self {
        let mut assignment = Self { calls, ..Self::default() };
        for shard in shards {
            match shard {
                Shard::Leader => assignment.lead = true,
                Shard::Nodes(bucket) => assignment.nodes.extend([bucket]),
                Shard::Services(bucket) => assignment.services.extend([bucket]),
            }
        }
        assignment
    }

    pub fn shards(&self) -> BTreeSet<Shard> {
        let nodes = self.nodes.iter().copied();
        let services = self.services.iter().copied();
        nodes.map(Shard::Nodes).chain(services.map(Shard::Services)).chain(self.lead.then_some(Shard::Leader)).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    /// When the member last renewed. Clocks differ, so the others only check whether the value changes. It is stored in
    /// [`renewal_annotation`].
    #[serde(skip)]
    pub renewed: Timestamp,
    #[serde(flatten)]
    pub assignment: Assignment,
    /// The member increments this to ask the leader to compare OpenStack with Kubernetes at once.
    #[serde(rename = "doubts")]
    pub resync_requests: u64,
    /// A digest of the settings that must be the same on all members.
    pub settings: String,
}

/// The members, by identity.
pub type Membership = BTreeMap<String, Member>;

/// Returns the annotation that holds a member's renewal time. Each member has its own, so that renewals do not
/// conflict.
pub fn renewal_annotation(identity: &str) -> String {
    format!("{RENEWAL_PREFIX}{}", digest(&json!(identity)))
}

/// Reads the membership from the annotations of a Lease.
pub fn membership_in(annotations: &BTreeMap<String, String>) -> Option<Membership> {
    let mut membership: Membership = serde_json::from_str(annotations.get(MEMBERSHIP_ANNOTATION)?).ok()?;
    for (identity, member) in &mut membership {
        member.renewed =
            annotations.get(&renewal_annotation(identity)).and_then(|it| it.parse().ok()).unwrap_or_default();
    }
    Some(membership)
}

/// Returns the changes that store `membership` in a Lease whose annotations are `present`. A value of `None` removes
/// the annotation.
pub fn annotations_for(
    membership: &Membership,
    present: &BTreeMap<String, String>,
) -> BTreeMap<String, Option<String>> {
    let old = present.keys().filter(|key| *key == MEMBERSHIP_ANNOTATION || key.starts_with(RENEWAL_PREFIX));
    let renewals = membership.iter().map(|(identity, it)| (renewal_annotation(identity), Some(it.renewed.to_string())));
    let members = (!membership.is_empty()).then(|| (MEMBERSHIP_ANNOTATION.into(), Some(json!(membership).to_string())));
    old.map(|key| (key.clone(), None)).chain(renewals).chain(members).collect()
}

/// Returns the host name in a controller's identity.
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
    fn a_membership_is_read_as_it_was_written_and_a_removed_member_loses_its_annotation() {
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
