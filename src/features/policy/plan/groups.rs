//! Defines the kinds of security group that policies need, with their keys, their names and their planned rules.

use std::collections::BTreeSet;
use std::fmt;

use ipnet::IpNet;
use serde::Serialize;
use serde_json::json;

use super::{Environment, Proxy};
use crate::api::mark::{Mark, Owner};
use crate::api::network_policy::{Namespaces, NetworkPolicy, Peer, PortName, Ports};
use crate::api::neutron::{Direction, Family, MAX_NAME_LENGTH, Rule};
use crate::api::{Id, digest, strong_digest};

/// Creating a group and deleting the cloud's template rules from it is the slowest step for a new policy, so these
/// empty groups are kept ready. A workload's policies for ingress and egress take four, with one for each peer.
const SPARES: [&str; 4] = ["spare-1", "spare-2", "spare-3", "spare-4"];
const KEY_PREFIX: &str = "policy/";
/// A longer node name is replaced by its digest, because the mark must fit into a description of 255 characters.
const MAX_NODE_NAME_LENGTH: usize = 100;

/// Identifies a security group by its purpose. The key is stored in the group's description in Neutron, so its format
/// must not change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct GroupKey(String);

impl GroupKey {
    /// The group of the node's pods that are isolated for ingress. It admits what they must accept under any policy.
    pub fn base(node: &str) -> Self {
        Self(format!(
            "base/{}",
            if node.len() > MAX_NODE_NAME_LENGTH { strong_digest(&json!(node)) } else { node.into() }
        ))
    }

    /// The single base group that release 11.0.0 used for all nodes. Ports are still in it just after an upgrade.
    pub fn common_base() -> Self {
        Self("base".into())
    }

    /// The group for a direction in which no policy isolates a pod. It holds a copy of the rules of the `chosen` group,
    /// or of `pod_security_groups` if that is `None`.
    pub fn open(direction: Direction, chosen: Option<&Id>) -> Self {
        Self(format!("open-{}{}", direction_name(direction), chosen.map(|id| format!("/{id}")).unwrap_or_default()))
    }

    /// The [temporary group](super::temporary_groups) that accompanies this group of a policy. Its stored key and its
    /// name in Neutron begin with `bridge/`, which has nothing to do with Open vSwitch's bridges.
    pub fn temporary(&self, direction: Direction) -> Self {
        Self(format!("bridge/{}/{}", direction_name(direction), self.0))
    }

    pub fn spares() -> impl Iterator<Item = Self> {
        SPARES.into_iter().map(|key| Self(key.into()))
    }

    /// The key that a custom resource has stored in the field `purpose`.
    pub fn from_purpose(purpose: &str) -> Self {
        Self(purpose.into())
    }

    /// The key of a group that is no longer used, and is waiting to be deleted.
    pub fn retired(id: &Id) -> Self {
        Self(format!("retired/{id}"))
    }

    /// The key of the policy's main group. It includes the pod selector, so that a changed selector gets a new group.
    /// Otherwise pods that have yet to leave the old group would gain the new rules.
    pub fn of_policy(policy: &NetworkPolicy) -> Self {
        Self(format!("rules/{}/{}", policy.uid(), digest(&json!(policy.selector))))
    }

    /// The variant of this group for the pods in which the named port has this number.
    pub fn with_port(&self, port: &PortName, number: u16) -> Self {
        Self(format!("{}/{}/{}/{number}", self.0, port.protocol, port.name))
    }

    pub fn is_spare(&self) -> bool {
        SPARES.contains(&self.0.as_str())
    }

    pub fn is_base(&self) -> bool {
        self.0.starts_with("base/")
    }

    /// Whether the group belongs to no particular policy.
    pub fn is_shared(&self) -> bool {
        self.is_base() || self.is_spare() || self.is_copy()
    }

    /// Whether the group holds a copy of the rules that a pod's original groups have for one direction.
    pub fn is_copy(&self) -> bool {
        self.0.starts_with("open-")
    }

    /// Whether the group holds rules of some policy.
    pub fn is_rule_group(&self) -> bool {
        self.0.starts_with("rules/")
    }

    pub fn is_peer_group(&self) -> bool {
        self.0.starts_with("peers/")
    }

    pub fn is_temporary(&self) -> bool {
        self.0.starts_with("bridge/")
    }

    pub fn is_retired(&self) -> bool {
        self.0.starts_with("retired/")
    }

    /// Whether the group holds rules of the policy with this UID.
    pub fn is_of_policy(&self, uid: &str) -> bool {
        self.policy_uid() == Some(uid)
    }

    pub fn policy_uid(&self) -> Option<&str> {
        self.0.strip_prefix("rules/")?.split('/').next()
    }

    pub fn mark(&self, cluster: &str) -> Mark {
        Mark { cluster: cluster.into(), owner: Owner::SecurityGroup(format!("{KEY_PREFIX}{}", self.0)) }
    }

    pub fn in_description(description: &str, cluster: &str) -> Option<Self> {
        match Mark::parse(description).filter(|mark| mark.cluster == cluster)?.owner {
            Owner::SecurityGroup(purpose) => purpose.strip_prefix(KEY_PREFIX).map(|key| Self(key.into())),
            _ => None,
        }
    }
}

fn direction_name(direction: Direction) -> &'static str {
    if direction == Direction::Ingress { "ingress" } else { "egress" }
}

impl fmt::Display for GroupKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The desired state of one security group.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupPlan {
    pub name: String,
    /// The namespace that decides the group's project. It is `None` for a group that all namespaces share.
    pub namespace: Option<String>,
    pub rules: BTreeSet<PlannedRule>,
    /// Additional rules that are copied from a pod's original groups.
    pub copied: BTreeSet<Rule>,
    /// What was cut to fit the quota, and the digest that the plan had before the cut.
    pub(super) cut: Option<(QuotaCut, String)>,
}

/// What is left out of a group's plan because the quota is too small.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QuotaCut {
    /// Some of the group's rules are left out.
    Rules,
    /// The whole group is left out, and must not exist.
    Group,
}

/// A security group rule that names its remote group by key instead of by id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PlannedRule {
    pub direction: Direction,
    pub remote: Remote,
    pub ports: Ports,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Remote {
    Group(GroupKey, Family),
    Prefix(IpNet),
}

impl GroupPlan {
    pub(super) fn named(name: impl fmt::Display, namespace: Option<&str>) -> Self {
        let name = name.to_string().chars().take(MAX_NAME_LENGTH).collect();
        Self { name, namespace: namespace.map(Into::into), ..Self::default() }
    }

    pub(super) fn shared(key: &GroupKey) -> Self {
        Self::named(format!("kuryr-{key}"), None)
    }

    /// Returns a digest of the rules, by which active controllers check that they have planned the same. A cut does not
    /// change it, because only the leader knows the quota.
    pub fn digest(&self) -> String {
        let rules = self.rules.iter().map(|rule| json!(rule)).chain(self.copied.iter().map(|rule| json!(rule)));
        self.cut.as_ref().map_or_else(|| strong_digest(&rules.collect()), |(_, digest)| digest.clone())
    }

    pub fn rule_count(&self) -> usize {
        self.rules.len() + self.copied.len()
    }

    pub fn cut(&self) -> Option<QuotaCut> {
        self.cut.as_ref().map(|(cut, _)| *cut)
    }

    /// This must be called before any rule is removed, because it saves the digest of the uncut plan.
    pub(super) fn note_cut(&mut self, cut: QuotaCut) {
        self.cut = Some((cut, self.digest()));
    }

    /// Returns the peer groups that the rules name as their remote group.
    pub fn peers(&self) -> impl Iterator<Item = &GroupKey> {
        self.rules.iter().filter_map(|rule| match &rule.remote {
            Remote::Group(key, _) => Some(key),
            Remote::Prefix(_) => None,
        })
    }
}

/// Returns the key of the group that holds a peer's pods. That group has no rules, and all policies with the same peer
/// share it.
pub(super) fn peer_key(peer: &Peer) -> GroupKey {
    GroupKey(format!("peers/{}", strong_digest(&json!(peer))))
}

pub(super) fn peer_name(peer: &Peer) -> String {
    match peer {
        Peer::Any => "peers/*/*".into(),
        Peer::Pods { namespaces: Namespaces::One(name), pods } => format!("peers/{name}/{pods}"),
        Peer::Pods { namespaces: Namespaces::Matching(namespaces), pods } => format!("peers/({namespaces})/{pods}"),
        Peer::Block(block) => format!("peers/{}", block.cidr),
    }
}

/// Returns the base, open and spare groups. They are created before any policy exists, so that a default-deny policy
/// needs only an update of each port.
pub(super) fn shared(environment: &Environment) -> impl Iterator<Item = (GroupKey, GroupPlan)> {
    let bases = environment.nodes.iter().map(|(node, addresses)| base(node, addresses, environment));
    let open =
        [Direction::Ingress, Direction::Egress].map(|direction| environment.original_groups.copy(direction, None));
    bases.chain(open).chain(GroupKey::spares().map(|key| (key.clone(), GroupPlan::shared(&key))))
}

fn base(node: &str, addresses: &[IpNet], environment: &Environment) -> (GroupKey, GroupPlan) {
    // When a pod calls itself through its Service, the packet arrives from the cluster IP. No other traffic does.
    let mut trusted = [addresses, &environment.cluster_ips].concat();
    if let Some(Proxy::From(sources)) = &environment.proxy {
        trusted.extend(sources);
    }
    trusted.retain(|prefix| environment.families.contains(&Family::of(prefix.addr())));
    let ingress_from =
        |prefix| PlannedRule { direction: Direction::Ingress, remote: Remote::Prefix(prefix), ports: Ports::All };
    let key = GroupKey::base(node);
    let plan = GroupPlan { rules: trusted.into_iter().map(ingress_from).collect(), ..GroupPlan::shared(&key) };
    (key, plan)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::service::Protocol;

    #[test]
    fn the_stored_keys_are_fixed() {
        let http = PortName { protocol: Protocol::Tcp, name: "http".into() };
        let peer = Peer::Pods { namespaces: Namespaces::One("shop".into()), pods: Default::default() };
        assert_eq!(json!(peer).to_string(), r#"{"Pods":{"namespaces":{"One":"shop"},"pods":[]}}"#);
        let policy = crate::testing::from(json!({"metadata": {"uid": "u1"}}));
        for (key, stored) in [
            (GroupKey::common_base(), "base"),
            (GroupKey::base("node1"), "base/node1"),
            (GroupKey::open(Direction::Egress, None), "open-egress"),
            (GroupKey::open(Direction::Ingress, Some(&crate::testing::id("web"))), "open-ingress/web"),
            (GroupKey::of_policy(&policy).temporary(Direction::Egress), "bridge/egress/rules/u1/09612b07b5"),
            (GroupKey::of_policy(&policy).with_port(&http, 80), "rules/u1/09612b07b5/TCP/http/80"),
            (peer_key(&peer), "peers/f36f76495730ec5fcd17d90d88e22ccd"),
        ] {
            let description = format!("kuryr cluster=c1 group=policy/{stored}");
            assert_eq!(key.mark("c1").to_string(), description);
            assert_eq!(GroupKey::in_description(&description, "c1"), Some(key));
            assert_eq!(GroupKey::in_description(&description, "c2"), None);
        }
        assert_eq!(GroupKey::in_description("kuryr cluster=c1 group=nodes", "c1"), None);
    }
}
