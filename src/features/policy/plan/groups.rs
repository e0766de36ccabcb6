//! The kinds of security group, and what each is called.

use std::collections::BTreeSet;
use std::fmt;

use ipnet::IpNet;
use serde::Serialize;
use serde_json::json;

use super::{Environment, Proxy};
use crate::api::kuryr_security_group::GroupReport;
use crate::api::mark::{Mark, Owner};
use crate::api::network_policy::{Namespaces, NetworkPolicy, Peer, PortName, Ports};
use crate::api::neutron::{Direction, Family, LONGEST_NAME, Rule};
use crate::api::{Id, digest, strong_digest};

/// Making a group and emptying it of the cloud's template rules takes longer than all else that a new policy needs.
const SPARES: [&str; 2] = ["spare-1", "spare-2"];
const KEY_PREFIX: &str = "policy/";
/// A mark must fit into a description of 255 characters.
const LONGEST_NODE_NAME: usize = 100;

/// What a group is for. Its mark holds this, so it is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct GroupKey(String);

impl GroupKey {
    /// What a pod on this node admits whatever its policies say.
    pub fn base(node: &str) -> Self {
        Self(format!("base/{}", if node.len() > LONGEST_NODE_NAME { strong_digest(&json!(node)) } else { node.into() }))
    }

    /// The one base group for all nodes, which ports from before release 12 are in.
    pub fn common_base() -> Self {
        Self("base".into())
    }

    /// For a direction in which no policy isolates a pod: the rules of a chosen group, or of `pod_security_groups`.
    pub fn open(direction: Direction, chosen: Option<&Id>) -> Self {
        Self(format!("open-{}{}", word(direction), chosen.map(|id| format!("/{id}")).unwrap_or_default()))
    }

    /// The [bridge](super::bridges) of a policy's own group.
    pub fn bridge(&self, direction: Direction) -> Self {
        Self(format!("bridge/{}/{}", word(direction), self.0))
    }

    pub fn spares() -> impl Iterator<Item = Self> {
        SPARES.into_iter().map(|key| Self(key.into()))
    }

    pub fn of_report(report: &GroupReport) -> Self {
        Self(report.purpose.clone())
    }

    /// For a group that is to go.
    pub fn retired(id: &Id) -> Self {
        Self(format!("retired/{id}"))
    }

    /// Another selector gets another group. Pods that are yet to leave the old one must not gain the new rules.
    pub fn of_policy(policy: &NetworkPolicy) -> Self {
        Self(format!("rules/{}/{}", policy.uid(), digest(&json!(policy.selector))))
    }

    /// For those pods only in which the name has this number.
    pub fn with_port(&self, port: &PortName, number: u16) -> Self {
        Self(format!("{}/{}/{}/{number}", self.0, port.protocol, port.name))
    }

    pub fn is_spare(&self) -> bool {
        SPARES.contains(&self.0.as_str())
    }

    pub fn is_base(&self) -> bool {
        self.0.starts_with("base/")
    }

    /// It belongs to no policy.
    pub fn is_shared(&self) -> bool {
        self.is_base() || self.is_spare() || self.is_copy()
    }

    /// It has the rules of a pod's usual groups for one direction.
    pub fn is_copy(&self) -> bool {
        self.0.starts_with("open-")
    }

    pub fn is_of_peers(&self) -> bool {
        self.0.starts_with("peers/")
    }

    pub fn is_bridge(&self) -> bool {
        self.0.starts_with("bridge/")
    }

    pub fn is_retired(&self) -> bool {
        self.0.starts_with("retired/")
    }

    /// Whether it holds rules of the policy with this UID.
    pub fn is_of_policy(&self, uid: &str) -> bool {
        self.0.strip_prefix("rules/").and_then(|rest| rest.split('/').next()) == Some(uid)
    }

    pub fn mark(&self, cluster: &str) -> Mark {
        Mark { cluster: cluster.into(), owner: Owner::Group(format!("{KEY_PREFIX}{}", self.0)) }
    }

    pub fn in_description(description: &str, cluster: &str) -> Option<Self> {
        match Mark::parse(description).filter(|mark| mark.cluster == cluster)?.owner {
            Owner::Group(purpose) => purpose.strip_prefix(KEY_PREFIX).map(|key| Self(key.into())),
            _ => None,
        }
    }
}

fn word(direction: Direction) -> &'static str {
    if direction == Direction::Ingress { "ingress" } else { "egress" }
}

impl fmt::Display for GroupKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupPlan {
    pub name: String,
    /// The namespace whose project it is in. `None` for a group that all share.
    pub namespace: Option<String>,
    pub rules: BTreeSet<Permit>,
    /// Further rules, as they stand in a pod's usual groups.
    pub copied: BTreeSet<Rule>,
    /// What the quota leaves out, and the digest from before that.
    pub(super) cut: Option<(Cut, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    /// Some of its rules.
    Rules,
    /// It is not to exist.
    Group,
}

/// A rule that names its peer group by key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Permit {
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
        let name = name.to_string().chars().take(LONGEST_NAME).collect();
        Self { name, namespace: namespace.map(Into::into), ..Self::default() }
    }

    pub(super) fn shared(key: &GroupKey) -> Self {
        Self::named(format!("kuryr-{key}"), None)
    }

    /// Active controllers compare it. Only the lead knows the quota, so a cut does not change it.
    pub fn digest(&self) -> String {
        let rules = self.rules.iter().map(|rule| json!(rule)).chain(self.copied.iter().map(|rule| json!(rule)));
        self.cut.as_ref().map_or_else(|| strong_digest(&rules.collect()), |(_, digest)| digest.clone())
    }

    pub fn rule_count(&self) -> usize {
        self.rules.len() + self.copied.len()
    }

    pub fn cut(&self) -> Option<Cut> {
        self.cut.as_ref().map(|(cut, _)| *cut)
    }

    /// To be called before any rule is taken out.
    pub(super) fn note_cut(&mut self, cut: Cut) {
        self.cut = Some((cut, self.digest()));
    }

    /// The peer groups that its rules name.
    pub fn peers(&self) -> impl Iterator<Item = &GroupKey> {
        self.rules.iter().filter_map(|rule| match &rule.remote {
            Remote::Group(key, _) => Some(key),
            Remote::Prefix(_) => None,
        })
    }
}

/// The group of a peer's pods. It has no rules, and all policies with that peer share it.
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

/// These exist before any policy does, so that a default deny needs nothing but a change to each port.
pub(super) fn shared(environment: &Environment) -> impl Iterator<Item = (GroupKey, GroupPlan)> {
    let bases = environment.nodes.iter().map(|(node, addresses)| base(node, addresses, environment));
    let open = [Direction::Ingress, Direction::Egress].map(|direction| environment.usual.copy(direction, None));
    bases.chain(open).chain(GroupKey::spares().map(|key| (key.clone(), GroupPlan::shared(&key))))
}

fn base(node: &str, addresses: &[IpNet], environment: &Environment) -> (GroupKey, GroupPlan) {
    // A pod that calls itself through its Service arrives from the cluster IP. Nobody else can.
    let mut trusted = [addresses, &environment.cluster_ips].concat();
    if let Some(Proxy::From(sources)) = &environment.proxy {
        trusted.extend(sources);
    }
    trusted.retain(|prefix| environment.families.contains(&Family::of(prefix.addr())));
    let permit = |prefix| Permit { direction: Direction::Ingress, remote: Remote::Prefix(prefix), ports: Ports::All };
    let key = GroupKey::base(node);
    let plan = GroupPlan { rules: trusted.into_iter().map(permit).collect(), ..GroupPlan::shared(&key) };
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
            (GroupKey::of_policy(&policy).bridge(Direction::Egress), "bridge/egress/rules/u1/09612b07b5"),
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
