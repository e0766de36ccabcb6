//! NetworkPolicies as security groups.
//!
//! `membership` says which groups a pod's port is in, and `rules` what each group allows. Neither depends on which pods
//! run, but for named ports and for the backends of Services. Groups go by keys here; `changes` puts ids in their place.

mod bridges;
pub mod changes;
pub mod evaluator;
pub mod explain;
mod frontends;
pub mod gaps;
pub mod group_state;
pub mod grouping;
pub mod groups;
mod guards;
mod index;
pub mod membership;
pub mod notices;
pub mod quota;
pub mod record;
mod rules;
pub mod takeover;
#[cfg(test)]
mod tests;
pub mod usual;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use self::bridges::{Bridge, Bridges};
use self::groups::{GroupKey, GroupPlan};
use self::index::Index;
use self::quota::Quota;
use self::rules::Built;
use self::usual::{Isolation, UsualGroups};
use crate::api::kuryr_load_balancer::Relay;
use crate::api::kuryr_node::Node;
use crate::api::namespace::Namespace;
use crate::api::network_policy::NetworkPolicy;
use crate::api::neutron::{Direction, Family};
use crate::api::notices::Notices;
use crate::api::pod::Pod;
use crate::api::service::{EndpointSlice, Protocol, Service};
use crate::api::{Id, ObjectKey};

/// The longest that a policy's peers stand back for its own pods, one of which may never be closed.
const LONGEST_POSTPONEMENT: Duration = Duration::from_secs(10);
/// A bridge allows more than its policy, so a peer that never joins must not keep it for ever.
pub const LONGEST_BRIDGE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Snapshot {
    pub policies: Vec<Arc<NetworkPolicy>>,
    pub namespaces: Vec<Arc<Namespace>>,
    pub pods: Vec<Arc<Pod>>,
    pub services: Vec<Arc<Service>>,
    pub slices: Vec<Arc<EndpointSlice>>,
    /// By pod, the groups that it has in place of `pod_security_groups`.
    pub chosen: HashMap<ObjectKey, Vec<Id>>,
    /// How long each policy has been as it is, for those that may have a bridge. Only they need the next two.
    pub ages: HashMap<ObjectKey, Duration>,
    /// By pod, the groups of its port. `None` while they are being changed.
    pub ports: HashMap<ObjectKey, Option<Vec<Id>>>,
    pub existing: HashMap<Id, GroupKey>,
}

/// What lies between pods, besides policies.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    pub families: Vec<Family>,
    /// By name, what each node's own traffic comes from.
    pub nodes: BTreeMap<String, Vec<IpNet>>,
    /// What they send from on behalf of others.
    pub forwarders: Vec<IpNet>,
    pub cluster_ips: Vec<IpNet>,
    pub relays: Vec<Relay>,
    pub proxy: Option<Proxy>,
    pub has_kube_proxy: bool,
    pub usual: UsualGroups,
    pub quota: Quota,
}

/// What a node with no port of its own sends from: those of its addresses that are in the nodes' `subnets`. In a
/// family in which it reports none, it may be anywhere in them.
pub fn own_addresses(node: &Node, subnets: &[IpNet]) -> Vec<IpNet> {
    let of_family = |family| {
        let subnets = Vec::from_iter(subnets.iter().copied().filter(|subnet| Family::of(subnet.addr()) == family));
        let within = node.addresses.iter().filter(|address| subnets.iter().any(|subnet| subnet.contains(*address)));
        let reported = Vec::from_iter(within.map(|address| IpNet::from(*address)));
        if reported.is_empty() { subnets } else { reported }
    };
    Family::BOTH.into_iter().flat_map(of_family).collect()
}

/// Balancers that call their members from an address of their own, as Amphora does.
#[derive(Clone, Debug)]
pub enum Proxy {
    /// From these. They are admitted, and the listeners keep out whom the policies do not allow.
    From(Vec<IpNet>),
    /// From among the pods, where they cannot be told apart.
    Unknown,
}

/// The clients that each protocol and port of a Service is to be limited to.
pub type Guards = BTreeMap<(Protocol, u16), BTreeSet<IpNet>>;

#[derive(Default)]
pub struct Plan {
    pub groups: HashMap<GroupKey, Arc<GroupPlan>>,
    /// Of every group.
    pub demands: HashMap<GroupKey, Demand>,
    /// `pod_security_groups`.
    pub configured: Vec<Id>,
    pub policies: HashMap<ObjectKey, PolicyPlan>,
    /// By Service.
    pub guards: HashMap<ObjectKey, Guards>,
    /// Isolated pods admit them, and `guards` do the rest.
    pub trusts_balancers: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PolicyPlan {
    /// The policy's UID and generation.
    pub edition: (String, Option<i64>),
    pub selects_a_pod: bool,
    /// Its own, its peers', its bridges, and the one for a direction that it leaves open.
    pub groups: BTreeSet<GroupKey>,
    pub notices: Notices,
}

/// Who waits for a group.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    pub need: Need,
    /// That of a policy which asks for it. Empty for a shared group.
    pub namespace: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Need {
    /// No traffic depends on it, since none of its policies selects a pod.
    #[default]
    Idle,
    Due,
    /// A peer group that is to be made only when its policy's own pods are closed.
    Postponed,
}

impl Plan {
    pub fn need(&self, key: &GroupKey) -> Need {
        self.demands.get(key).map_or(Need::Idle, |demand| demand.need)
    }

    pub fn has_bridges(&self) -> bool {
        self.groups.keys().any(GroupKey::is_bridge)
    }

    fn add(&mut self, key: GroupKey, group: GroupPlan, need: Need, namespace: &str) {
        self.demand(&key, need, namespace);
        self.groups.insert(key, Arc::new(group));
    }

    /// Which of several equal demands counts does not depend on their order.
    fn demand(&mut self, key: &GroupKey, need: Need, namespace: &str) {
        let known = self.demands.get(key);
        if known.is_none_or(|known| (need, namespace) > (known.need, &known.namespace)) {
            self.demands.insert(key.clone(), Demand { need, namespace: namespace.into() });
        }
    }

    fn add_policy(&mut self, policy: &NetworkPolicy, built: &Built, selected: &[&Pod]) {
        let need = if selected.is_empty() { Need::Idle } else { Need::Due };
        let open = Isolation::by([policy]).open_direction().map(|direction| GroupKey::open(direction, None));
        open.iter().for_each(|key| self.demand(key, need, ""));
        if policy.ingress.is_some() {
            let nodes = BTreeSet::from_iter(selected.iter().map(|pod| &pod.spec.node_name));
            nodes.into_iter().for_each(|node| self.demand(&GroupKey::base(node), need, ""));
        }
        let peers = built.peers.iter().map(|(key, peer)| (key.clone(), peer.plan()));
        built.own.clone().into_iter().chain(peers).for_each(|(key, it)| self.add(key, it, need, policy.namespace()));
        let planned = PolicyPlan {
            edition: policy.edition(),
            selects_a_pod: !selected.is_empty(),
            groups: built.own.keys().chain(built.peers.keys()).cloned().chain(open).collect(),
            notices: built.notices.clone(),
        };
        self.policies.insert(policy.key(), planned);
    }

    fn add_copies_of_chosen(
        &mut self,
        snapshot: &Snapshot,
        selecting: &HashMap<ObjectKey, Vec<&NetworkPolicy>>,
        usual: &UsualGroups,
    ) {
        let isolated = snapshot.chosen.iter().filter_map(|(pod, chosen)| Some((chosen, selecting.get(pod)?)));
        let splits = isolated.filter_map(|(chosen, by)| usual.split(chosen, Isolation::by(by.iter().copied())));
        for (direction, id) in BTreeSet::from_iter(splits.flat_map(|split| split.copied)) {
            let (key, group) = usual.copy(direction, Some(id));
            self.add(key, group, Need::Due, "");
        }
    }

    fn add_bridge(&mut self, policy: &NetworkPolicy, Bridge { key, plan, postponed }: Bridge, age: Duration) {
        if age < LONGEST_POSTPONEMENT {
            postponed.iter().for_each(|key| self.demand(key, Need::Postponed, policy.namespace()));
        }
        self.policies.entry(policy.key()).or_default().groups.insert(key.clone());
        self.add(key, plan, Need::Due, policy.namespace());
    }
}

pub fn plan(snapshot: &Snapshot, environment: &Environment) -> Plan {
    let index = Index::new(snapshot);
    let frontends = frontends::Frontends::new(snapshot, &index);
    let bridges = Bridges { snapshot, index: &index, environment };
    let mut builder = rules::Builder::new(&index, &frontends, environment);
    let mut plan = Plan { configured: environment.usual.configured.clone(), ..Plan::default() };
    groups::shared(environment).for_each(|(key, group)| plan.add(key, group, Need::Idle, ""));
    let mut selecting = HashMap::<_, Vec<_>>::new();
    let mut bridged = Vec::new();
    for policy in &snapshot.policies {
        let mut built = builder.build(policy);
        let selected = Vec::from_iter(index.selected_by(policy));
        notices::on_hidden_clients(policy, &index, &frontends, environment, &mut built.notices);
        plan.add_policy(policy, &built, &selected);
        let choosers = selected.iter().filter(|_| !snapshot.chosen.is_empty()).map(|pod| pod.key());
        for pod in choosers.filter(|pod| snapshot.chosen.contains_key(pod)) {
            selecting.entry(pod).or_default().push(&**policy);
        }
        if let Some(age) = snapshot.ages.get(&policy.key()) {
            let sides = built.own.iter().flat_map(|own| [(own, Direction::Ingress), (own, Direction::Egress)]);
            let needed = sides.filter_map(|(own, direction)| bridges.of(own, direction, &selected, &built.peers));
            bridged.extend(needed.map(|bridge| (policy, bridge, *age)));
        }
    }
    plan.add_copies_of_chosen(snapshot, &selecting, &environment.usual);
    quota::apply(&environment.quota, snapshot, &mut plan);
    // A bridge would take the room of a group that is to last.
    if plan.groups.values().all(|group| group.cut().is_none()) {
        bridged.into_iter().for_each(|(policy, bridge, age)| plan.add_bridge(policy, bridge, age));
    }
    plan.trusts_balancers = matches!(environment.proxy, Some(Proxy::From(_)));
    if plan.trusts_balancers {
        plan.guards = guards::guards(&snapshot.policies, &index, &frontends, environment);
    }
    plan
}
