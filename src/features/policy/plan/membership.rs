//! Decides which security groups a pod's port should be in. That depends only on the pod, its namespace and the
//! policies, and never on another pod.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use kube::api::ObjectMeta;

use super::groups::{GroupKey, peer_key};
use super::index::{selects_namespace, selects_pod};
use super::original_groups::{Isolation, OriginalGroups};
use crate::api::Id;
use crate::api::kuryr_port_pool::GroupGenerations;
use crate::api::namespace::Namespace;
use crate::api::network_policy::{NetworkPolicy, Peer, PolicyPort, PolicyRule, PortName};
use crate::api::pod::Pod;

#[derive(Debug, PartialEq)]
struct PeerGroup {
    key: GroupKey,
    peer: Peer,
    /// If this is set, the members are the pods that have a port of this name, with one group for each port number.
    port: Option<PortName>,
}

impl PeerGroup {
    fn new((peer, port): (&Peer, Option<&PortName>)) -> Arc<Self> {
        Arc::new(Self { key: peer_key(peer), peer: peer.clone(), port: port.cloned() })
    }
}

/// The policies and peer groups that can apply to the pods of one namespace.
#[derive(Debug, Default)]
pub struct Scope {
    /// The namespace's own policies, sorted by UID.
    policies: Vec<Arc<NetworkPolicy>>,
    peers: Vec<Arc<PeerGroup>>,
}

/// The security groups that a pod should be in.
#[derive(Debug, Default, PartialEq)]
pub struct Membership {
    pub isolation: Isolation,
    /// The original groups that the pod stays in.
    pub kept: Vec<Id>,
    /// The groups that the policies add.
    pub groups: BTreeSet<GroupKey>,
}

/// Returns the scope of each namespace, by name.
pub fn scopes(policies: &[Arc<NetworkPolicy>], namespaces: &[Arc<Namespace>]) -> HashMap<String, Scope> {
    let peers: BTreeSet<_> = policies.iter().flat_map(|policy| peer_groups(policy)).collect();
    let peers: Vec<_> = peers.into_iter().map(PeerGroup::new).collect();
    let mut own = HashMap::<_, BTreeMap<_, _>>::new();
    for policy in policies {
        own.entry(policy.namespace()).or_default().insert(policy.uid(), policy.clone());
    }
    let mut scope = |namespace: &Namespace| Scope {
        policies: own.remove(namespace.name()).unwrap_or_default().into_values().collect(),
        peers: peers.iter().filter(|group| selects_namespace(&group.peer, namespace)).cloned().collect(),
    };
    namespaces.iter().map(|namespace| (namespace.name().into(), scope(namespace))).collect()
}

fn port_names(rule: &PolicyRule) -> impl Iterator<Item = &PortName> {
    rule.ports.iter().filter_map(|port| match port {
        PolicyPort::Named(name) => Some(name),
        PolicyPort::Numbered(_) => None,
    })
}

fn has_numbered_ports(rule: &PolicyRule) -> bool {
    rule.ports.iter().any(|port| matches!(port, PolicyPort::Numbered(_)))
}

fn peer_groups(policy: &NetworkPolicy) -> impl Iterator<Item = (&Peer, Option<&PortName>)> {
    let plain =
        policy.ingress_rules().iter().chain(policy.egress_rules().iter().filter(|rule| has_numbered_ports(rule)));
    let plain = plain.flat_map(|rule| &rule.peers).filter(|peer| matches!(peer, Peer::Pods { .. }));
    let named = policy
        .egress_rules()
        .iter()
        .flat_map(|rule| port_names(rule).flat_map(|name| rule.peers.iter().map(move |peer| (peer, Some(name)))));
    plain.map(|peer| (peer, None)).chain(named).take(super::rules::MAX_RULES)
}

/// Whether the policy needs a main group. It does not if it allows nothing, or only ingress to named ports.
pub fn has_main_group(policy: &NetworkPolicy) -> bool {
    !policy.egress_rules().is_empty() || policy.ingress_rules().iter().any(has_numbered_ports)
}

impl Isolation {
    pub fn by<'a>(policies: impl IntoIterator<Item = &'a NetworkPolicy>) -> Self {
        policies.into_iter().fold(Self::default(), |so_far, policy| Self {
            ingress: so_far.ingress || policy.ingress.is_some(),
            egress: so_far.egress || policy.egress.is_some(),
        })
    }
}

impl Scope {
    /// Returns what [`scopes`] would for this namespace, without the work for all others.
    pub fn of(namespace: &Namespace, policies: &[Arc<NetworkPolicy>]) -> Self {
        let peers = policies.iter().flat_map(|policy| peer_groups(policy));
        let peers = BTreeSet::from_iter(peers.filter(|(peer, _)| selects_namespace(peer, namespace)));
        let mut own = Vec::from_iter(policies.iter().filter(|it| it.namespace() == namespace.name()).cloned());
        own.sort_by(|one, other| one.uid().cmp(other.uid()));
        Self { policies: own, peers: peers.into_iter().map(PeerGroup::new).collect() }
    }

    /// Returns the groups that the policies give a pod which has chosen none.
    pub fn group_generations(&self, pod: &Pod) -> GroupGenerations {
        let generation_of = |key: &GroupKey| {
            let policy = self.policies.iter().find(|policy| key.is_of_policy(policy.uid()));
            policy.and_then(|policy| policy.metadata.generation).unwrap_or_default()
        };
        let groups = self.membership(pod, None, &OriginalGroups::default()).into_iter().flat_map(|it| it.groups);
        groups.map(|key| (key.to_string().into(), generation_of(&key))).collect()
    }

    /// Returns `None` for an isolated pod until the rules of its `chosen` groups have been fetched from Neutron.
    pub fn membership(&self, pod: &Pod, chosen: Option<&[Id]>, original: &OriginalGroups) -> Option<Membership> {
        let selecting =
            Vec::from_iter(self.policies.iter().map(|it| &**it).filter(|it| it.selector.matches(&pod.labels)));
        let mut groups = BTreeSet::new();
        let isolation = Isolation::by(selecting.iter().copied());
        for policy in selecting {
            let key = GroupKey::of_policy(policy);
            let named = policy.ingress_rules().iter().flat_map(port_names);
            groups.extend(named.filter_map(|name| Some(key.with_port(name, pod.port(name)?))));
            groups.extend(has_main_group(policy).then_some(key));
        }
        groups.extend(isolation.ingress.then(|| GroupKey::base(&pod.spec.node_name)));
        let kept = match chosen {
            _ if !isolation.is_any() => chosen.unwrap_or(&original.configured).to_vec(),
            Some(chosen) => {
                let split = original.split(chosen, isolation)?;
                groups.extend(split.copied.into_iter().map(|(direction, id)| GroupKey::open(direction, Some(id))));
                split.kept
            }
            None => {
                groups.extend(isolation.open_direction().map(|direction| GroupKey::open(direction, None)));
                Vec::new()
            }
        };
        for PeerGroup { key, port, .. } in self.peers.iter().map(|it| &**it).filter(|it| selects_pod(&it.peer, pod)) {
            groups.extend(match port {
                Some(name) => pod.port(name).map(|number| key.with_port(name, number)),
                None => Some(key.clone()),
            });
        }
        Some(Membership { isolation, kept, groups })
    }

    /// Whether the scope was built from exactly these policies, at the same generations.
    pub fn has_policies<'a>(&'a self, listed: impl IntoIterator<Item = &'a ObjectMeta>) -> bool {
        let version = |metadata: &'a ObjectMeta| (&metadata.uid, metadata.generation);
        let listed: BTreeSet<_> = listed.into_iter().map(version).collect();
        self.policies.iter().map(|policy| version(&policy.metadata)).eq(listed)
    }

    pub fn has_policies_of(&self, other: &Self) -> bool {
        self.has_policies(other.policies.iter().map(|policy| &policy.metadata))
    }

    pub fn is_equivalent(&self, other: &Self) -> bool {
        self.peers == other.peers && self.has_policies_of(other)
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        self.policies.iter().any(|policy| policy.selector.matches(&pod.labels))
    }
}
