//! Turns NetworkPolicies into security groups, and decides which of them each pod's port must be in.
//!
//! [`plan`] computes the desired groups from a [`Snapshot`] of the cluster. Rules name a group of peers instead of the
//! peers' addresses, so they do not depend on which pods run, except for named ports and the backends of Services. A
//! plan identifies each group by a [`GroupKey`], because the group may not have a Neutron id yet.
//!
//! - `groups` defines the kinds of group, and `rules` builds the groups of one policy. It looks pods up in `index` and
//!   cluster IPs in `frontends`.
//! - `original_groups` decides what an isolated pod keeps of the groups that it would have without policies.
//! - `temporary_groups` keeps allowed traffic flowing while peers join their groups, `quota` cuts the plan down to the
//!   project's quotas, and `allowed_clients` keeps policies working behind load balancers.
//! - `group_state` tracks the groups that exist in Neutron, and `changes` compares one of them with its plan.
//! - `membership` says which groups a pod should be in, and `assignment` says which of those it can join already.
//! - `temporary_filters` says what a node filters until a pod's groups have caught up, and `nftables` says how.
//! - `kuryr_network_policy`, `notices`, `gaps` and `explain` report on a policy to the user.
//! - `evaluator` is an independent reading of the policies. It serves the tests, `kuryrctl policy check`, and
//!   `takeover`, which finds the traffic that stops when the Python Kuryr is replaced.

mod allowed_clients;
pub mod assignment;
pub mod changes;
pub mod evaluator;
pub mod explain;
mod frontends;
pub mod gaps;
pub mod group_state;
pub mod groups;
mod index;
pub mod kuryr_network_policy;
pub mod membership;
pub mod nftables;
pub mod notices;
pub mod original_groups;
pub mod quota;
mod rules;
pub mod takeover;
pub mod temporary_filters;
mod temporary_groups;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use self::groups::{GroupKey, GroupPlan};
use self::index::Index;
use self::original_groups::{Isolation, OriginalGroups};
use self::quota::Quota;
use self::rules::{PeerGroup, PolicyGroups};
use self::temporary_groups::{TemporaryGroup, TemporaryGroupPlanner};
use crate::api::kuryr_node::{HostPort, Node};
use crate::api::kuryr_port::KuryrPort;
use crate::api::namespace::Namespace;
use crate::api::network_policy::NetworkPolicy;
use crate::api::neutron::{Direction, Family};
use crate::api::notices::Notices;
use crate::api::pod::Pod;
use crate::api::service::{EndpointSlice, Protocol, Service};
use crate::api::{Id, ObjectKey};

/// A policy's peer groups are postponed until its own pods are isolated, but for no longer than this, because one of
/// those pods may never become isolated.
const POSTPONEMENT_TIMEOUT: Duration = Duration::from_secs(10);
/// A temporary group allows more than its policy does, so it is removed after this time even if a peer has not joined
/// its peer group.
pub const TEMPORARY_GROUP_TIMEOUT: Duration = Duration::from_secs(600);

/// The state of the cluster from which one plan is computed.
#[derive(Default)]
pub struct Snapshot {
    pub policies: Vec<Arc<NetworkPolicy>>,
    pub namespaces: Vec<Arc<Namespace>>,
    pub pods: Vec<Arc<Pod>>,
    /// Pods that are about to be created or scheduled. They only make the groups of their policies more urgent.
    pub upcoming: Vec<Arc<Pod>>,
    pub services: Vec<Arc<Service>>,
    pub slices: Vec<Arc<EndpointSlice>>,
    /// For each pod that has chosen security groups, the groups that it has instead of `pod_security_groups`.
    pub chosen: HashMap<ObjectKey, Vec<Id>>,
    /// The time since each policy last changed, for the policies that are recent enough to have a temporary group. The
    /// next two fields are needed only for those policies.
    pub policy_ages: HashMap<ObjectKey, Duration>,
    /// They say which security groups each pod's port is in.
    pub kuryr_ports: Vec<Arc<KuryrPort>>,
    /// The key of each of our security groups that exists in Neutron.
    pub existing_groups: HashMap<Id, GroupKey>,
}

/// The facts about the nodes, the load balancers and the project that the rules depend on.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    pub families: Vec<Family>,
    /// The source addresses of each node's own traffic, by node name.
    pub nodes: BTreeMap<String, Vec<IpNet>>,
    /// The source addresses of the traffic that nodes forward for others.
    pub forwarding_addresses: Vec<IpNet>,
    /// The ranges from which cluster IPs are taken.
    pub cluster_ips: Vec<IpNet>,
    /// The ports of nodes and API servers that pods reach through a node's Neutron port.
    pub relays: Vec<HostPort>,
    pub proxy: Option<Proxy>,
    /// Whether some pods call cluster IPs through kube-proxy.
    pub has_kube_proxy: bool,
    /// Whether a `hostPort` and `externalTrafficPolicy: Local` show a pod the address of a client outside.
    pub shows_clients: bool,
    /// The nodes that do not serve cluster IPs themselves.
    pub nodes_without_hooks: BTreeSet<String>,
    pub original_groups: OriginalGroups,
    pub quota: Quota,
}

/// Returns the source addresses of a node that has no port of its own, which are its addresses within `subnets`. For an
/// address family in which the node reports no such address, it returns the whole subnets.
pub fn own_addresses(node: &Node, subnets: &[IpNet]) -> Vec<IpNet> {
    let of_family = |family| {
        let subnets = Vec::from_iter(subnets.iter().copied().filter(|subnet| Family::of(subnet.addr()) == family));
        let within = node.addresses.iter().filter(|address| subnets.iter().any(|subnet| subnet.contains(*address)));
        let reported = Vec::from_iter(within.map(|address| IpNet::from(*address)));
        if reported.is_empty() { subnets } else { reported }
    };
    Family::BOTH.into_iter().flat_map(of_family).collect()
}

/// Describes load balancers that replace the client's address with their own, as Amphora does.
#[derive(Clone, Debug)]
pub enum Proxy {
    /// They call their members from these ranges. Isolated pods admit the ranges, and the listeners refuse the clients
    /// that the policies do not allow.
    From(Vec<IpNet>),
    /// They call from addresses in the pod subnets, so rules cannot tell them apart from pods.
    Unknown,
}

/// The client ranges that a Service's listener may admit, for each protocol and port of the Service.
pub type AllowedClients = BTreeMap<(Protocol, u16), BTreeSet<IpNet>>;

/// What the policies of a Service's backends ask of its load balancer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restrictions {
    pub allowed_clients: AllowedClients,
    /// Whether a backend admits only some clients, so that it must see their addresses.
    pub needs_client_addresses: bool,
}

/// The desired state of all security groups that the policies need.
#[derive(Default)]
pub struct Plan {
    pub groups: HashMap<GroupKey, Arc<GroupPlan>>,
    /// This has an entry for every group in `groups`.
    pub demands: HashMap<GroupKey, Demand>,
    /// Which pods belong in each peer group.
    peers: HashMap<GroupKey, PeerGroup>,
    /// The groups in `pod_security_groups`.
    pub configured: Vec<Id>,
    pub policies: HashMap<ObjectKey, PolicyPlan>,
    /// The generation of each planned policy, by UID.
    generations: HashMap<String, i64>,
    /// The limits for the listeners of each Service. A Service that admits every client has no entry.
    pub allowed_clients: HashMap<ObjectKey, AllowedClients>,
    /// The Services of type LoadBalancer whose backends must see their clients' addresses to enforce their policies.
    pub restricted_services: HashSet<ObjectKey>,
    /// Whether isolated pods admit all load balancers, so that `allowed_clients` must enforce the policies there.
    pub trusts_load_balancers: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PolicyPlan {
    /// The UID and generation of the policy that was planned.
    pub uid_and_generation: (String, Option<i64>),
    pub selects_a_pod: bool,
    /// The policy's own groups, its peer groups, its temporary groups, and the group for a direction that it does not
    /// isolate.
    pub groups: BTreeSet<GroupKey>,
    pub notices: Notices,
}

/// How much a group is needed, and by which namespace. This decides the group's place in the work queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demand {
    pub need: Need,
    /// The namespace of a policy that needs the group. It is empty for a shared group.
    pub namespace: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Need {
    /// No traffic depends on the group, because none of its policies selects a pod.
    #[default]
    Idle,
    Required,
    /// The group is a peer group that must not be created until its policy's own pods are isolated.
    Postponed,
}

impl Plan {
    pub fn need(&self, key: &GroupKey) -> Need {
        self.demands.get(key).map_or(Need::Idle, |demand| demand.need)
    }

    pub fn restrictions_of(&self, service: &ObjectKey) -> Restrictions {
        Restrictions {
            allowed_clients: self.allowed_clients.get(service).cloned().unwrap_or_default(),
            needs_client_addresses: self.restricted_services.contains(service),
        }
    }

    pub fn has_temporary_groups(&self) -> bool {
        self.groups.keys().any(GroupKey::is_temporary)
    }

    fn add(&mut self, key: GroupKey, group: GroupPlan, need: Need, namespace: &str) {
        self.demand(&key, need, namespace);
        self.groups.insert(key, Arc::new(group));
    }

    /// Keeps the highest demand for the group. The namespace breaks ties, so the order of the calls does not matter.
    fn demand(&mut self, key: &GroupKey, need: Need, namespace: &str) {
        let known = self.demands.get(key);
        if known.is_none_or(|known| (need, namespace) > (known.need, &known.namespace)) {
            self.demands.insert(key.clone(), Demand { need, namespace: namespace.into() });
        }
    }

    fn add_policy(&mut self, policy: &NetworkPolicy, built: &PolicyGroups, selected: &[&Pod], need: Need) {
        let open = Isolation::by([policy]).open_direction().map(|direction| GroupKey::open(direction, None));
        open.iter().for_each(|key| self.demand(key, need, ""));
        if policy.ingress.is_some() {
            let nodes = BTreeSet::from_iter(selected.iter().map(|pod| &pod.spec.node_name));
            nodes.into_iter().for_each(|node| self.demand(&GroupKey::base(node), need, ""));
        }
        let peers = built.peers.iter().map(|(key, peer)| (key.clone(), peer.plan()));
        built.own.clone().into_iter().chain(peers).for_each(|(key, it)| self.add(key, it, need, policy.namespace()));
        self.peers.extend(built.peers.clone());
        let planned = PolicyPlan {
            uid_and_generation: policy.uid_and_generation(),
            selects_a_pod: !selected.is_empty(),
            groups: built.own.keys().chain(built.peers.keys()).cloned().chain(open).collect(),
            notices: built.notices.clone(),
        };
        self.policies.insert(policy.key(), planned);
        self.generations.insert(policy.uid().into(), policy.metadata.generation.unwrap_or_default());
    }

    /// Plans a copy of each chosen group that an isolated pod must leave, with the rules for the pod's other direction.
    /// `selecting` holds the policies that select each pod.
    fn add_copies_of_chosen(
        &mut self,
        snapshot: &Snapshot,
        selecting: &HashMap<ObjectKey, Vec<&NetworkPolicy>>,
        usual: &OriginalGroups,
    ) {
        let isolated = snapshot.chosen.iter().filter_map(|(pod, chosen)| Some((chosen, selecting.get(pod)?)));
        let splits = isolated.filter_map(|(chosen, by)| usual.split(chosen, Isolation::by(by.iter().copied())));
        for (direction, id) in BTreeSet::from_iter(splits.flat_map(|split| split.copied)) {
            let (key, group) = usual.copy(direction, Some(id));
            self.add(key, group, Need::Required, "");
        }
    }

    fn add_temporary_group(
        &mut self,
        policy: &NetworkPolicy,
        TemporaryGroup { key, plan: group, postponed }: TemporaryGroup,
        age: Duration,
    ) {
        if age < POSTPONEMENT_TIMEOUT {
            postponed.iter().for_each(|key| self.demand(key, Need::Postponed, policy.namespace()));
        }
        self.policies.entry(policy.key()).or_default().groups.insert(key.clone());
        self.add(key, group, Need::Required, policy.namespace());
    }
}

pub fn plan(snapshot: &Snapshot, environment: &Environment) -> Plan {
    let index = Index::new(snapshot);
    let frontends = frontends::Frontends::new(snapshot, &index);
    let temporary_planner = TemporaryGroupPlanner { snapshot, index: &index, environment };
    let mut builder = rules::Builder::new(&index, &frontends, environment);
    let mut plan = Plan { configured: environment.original_groups.configured.clone(), ..Plan::default() };
    groups::shared(environment).for_each(|(key, group)| plan.add(key, group, Need::Idle, ""));
    let mut selecting = HashMap::<_, Vec<_>>::new();
    let mut temporary_groups = Vec::new();
    for policy in &snapshot.policies {
        let mut built = builder.build(policy);
        let selected = Vec::from_iter(index.selected_by(policy));
        notices::add_hidden_client_notices(policy, &index, &frontends, environment, &mut built.notices);
        let will_select =
            |pod: &Arc<Pod>| pod.namespace() == policy.namespace() && policy.selector.matches(&pod.labels);
        let is_idle = selected.is_empty() && !snapshot.upcoming.iter().any(will_select);
        plan.add_policy(policy, &built, &selected, if is_idle { Need::Idle } else { Need::Required });
        let selected_pods = selected.iter().filter(|_| !snapshot.chosen.is_empty()).map(|pod| pod.key());
        for pod in selected_pods.filter(|pod| snapshot.chosen.contains_key(pod)) {
            selecting.entry(pod).or_default().push(&**policy);
        }
        if let Some(age) = snapshot.policy_ages.get(&policy.key()) {
            let directions = built.own.iter().flat_map(|own| [(own, Direction::Ingress), (own, Direction::Egress)]);
            let needed =
                directions.filter_map(|(own, direction)| temporary_planner.of(own, direction, &selected, &built.peers));
            temporary_groups.extend(needed.map(|temporary| (policy, temporary, *age)));
        }
    }
    plan.add_copies_of_chosen(snapshot, &selecting, &environment.original_groups);
    quota::apply(&environment.quota, snapshot, &mut plan);
    // When the quota is too small, a temporary group would use up room that a permanent group needs.
    if plan.groups.values().all(|group| group.cut().is_none()) {
        temporary_groups
            .into_iter()
            .for_each(|(policy, temporary, age)| plan.add_temporary_group(policy, temporary, age));
    }
    plan.restricted_services = allowed_clients::restricted_services(snapshot, &index);
    plan.trusts_load_balancers = matches!(environment.proxy, Some(Proxy::From(_)));
    if plan.trusts_load_balancers {
        plan.allowed_clients = allowed_clients::allowed_clients(&snapshot.policies, &index, &frontends, environment);
    }
    plan
}
