//! Builds the security groups and rules of one policy. Security groups can only allow traffic, so one policy's groups
//! never remove what another policy allows.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::Environment;
use super::frontends::{Backend, Frontend, Frontends};
use super::groups::{GroupKey, GroupPlan, PlannedRule, Remote, peer_key, peer_name};
use super::index::Index;
use super::membership::has_main_group;
use super::notices::{NOT_IN_FULL, SERVICE_PARTLY_ALLOWED};
use crate::api::kuryr_node::HostPort;
use crate::api::network_policy::{NetworkPolicy, Peer, PolicyPort, PolicyRule, PortName, Ports};
use crate::api::neutron::{Direction, Family};
use crate::api::notices::Notices;
use crate::api::pod::Pod;
use crate::api::prefixes::subtract;
use crate::api::service::Protocol;

/// The limit for one policy. Peers, ports and exceptions multiply, and each rule becomes a flow on every node.
pub const MAX_RULES: usize = 5000;

/// A port's name, and the number that it has in some pods.
type NamedPort = (PortName, u16);

/// The groups that one policy needs: its own, which hold its rules, and those of its peers.
#[derive(Default)]
pub struct PolicyGroups {
    pub own: BTreeMap<GroupKey, GroupPlan>,
    pub peers: BTreeMap<GroupKey, PeerGroup>,
    pub notices: Notices,
}

/// The group of a peer's pods. If `port` is set, it holds only the pods in which that named port has that number.
#[derive(Clone)]
pub struct PeerGroup {
    peer: Peer,
    port: Option<NamedPort>,
}

impl PeerGroup {
    pub fn plan(&self) -> GroupPlan {
        GroupPlan::named(peer_name(&self.peer) + &suffix(self.port.as_ref()), None)
    }

    pub fn pods<'a>(&self, index: &Index<'a>) -> impl Iterator<Item = &'a Pod> {
        let has_port = |pod: &&Pod| self.port.as_ref().is_none_or(|(name, number)| pod.port(name) == Some(*number));
        index.pods_of(&self.peer).filter(has_port)
    }
}

/// The security group rules that result from one direction of a policy.
struct DirectionRules<'a> {
    environment: &'a Environment,
    /// The rules for all selected pods are under `None`. A named port may have a different number in each pod, so each
    /// number gets a group of its own.
    rules: BTreeMap<Option<NamedPort>, BTreeSet<PlannedRule>>,
    peers: BTreeMap<GroupKey, PeerGroup>,
    /// The notices about the cluster IPs that stay closed although some of their backends are allowed.
    partly_allowed: BTreeSet<(Protocol, String)>,
    /// The NodePorts to which load balancers may pass a call to an open cluster IP.
    node_ports: BTreeSet<(Family, Protocol, u16)>,
    /// Counts the rules, and also the steps that yield no rule, so that the time spent on one policy is bounded.
    steps: usize,
}

/// The policy has used up its [`MAX_RULES`] steps.
struct LimitReached;

pub struct Builder<'a, 'i> {
    index: &'i Index<'a>,
    frontends: &'i Frontends<'a, 'i>,
    environment: &'a Environment,
    /// Caches the result for each list of egress rules. Computing it may mean checking every backend of every Service,
    /// and many namespaces have the same egress rules.
    egress: BTreeMap<&'a [PolicyRule], DirectionRules<'a>>,
}

impl<'a, 'i> Builder<'a, 'i> {
    pub fn new(index: &'i Index<'a>, frontends: &'i Frontends<'a, 'i>, environment: &'a Environment) -> Self {
        Self { index, frontends, environment, egress: BTreeMap::new() }
    }

    /// Returns how many different lists of egress rules have been computed.
    #[cfg(test)]
    pub fn egress_results(&self) -> usize {
        self.egress.len()
    }

    pub fn build(&mut self, policy: &'a NetworkPolicy) -> PolicyGroups {
        let DirectionRules { mut rules, mut peers, mut steps, .. } =
            DirectionRules::new(self.environment, |result| result.ingress(policy, self.index));
        if has_main_group(policy) {
            rules.entry(None).or_default();
        }
        let mut notices = Notices::default();
        let written = policy.egress_rules();
        if !written.is_empty() && steps <= MAX_RULES {
            let compute =
                || DirectionRules::new(self.environment, |result| result.egress(written, self.index, self.frontends));
            let egress = self.egress.entry(written).or_insert_with(compute);
            rules.entry(None).or_default().extend(egress.rules.values().flatten().take(MAX_RULES - steps).cloned());
            peers.extend(egress.peers.clone());
            // A pod whose node translates the cluster IP sends straight to a backend, and needs no rule for it.
            let is_untranslated = |pod: &Pod, protocol| {
                pod.spec.bypasses_hooks(protocol) || self.environment.nodes_without_hooks.contains(&*pod.spec.node_name)
            };
            for (protocol, text) in &egress.partly_allowed {
                if self.index.selected_by(policy).any(|pod| is_untranslated(pod, *protocol)) {
                    notices.add(SERVICE_PARTLY_ALLOWED, text);
                }
            }
            steps += egress.steps;
            let is_needed = |protocol| self.index.selected_by(policy).any(|pod| is_untranslated(pod, protocol));
            let needed = Vec::from_iter(
                [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
                    .into_iter()
                    .filter(|it| egress.node_ports.iter().any(|(_, protocol, _)| protocol == it) && is_needed(*it)),
            );
            let node_ports = egress.node_ports.iter().filter(|(_, protocol, _)| needed.contains(protocol));
            for rule in node_ports.flat_map(|port| rules_for_members(*port, self.environment)) {
                steps += 1;
                if steps > MAX_RULES {
                    break;
                }
                rules.entry(None).or_default().insert(rule);
            }
        }
        if steps > MAX_RULES {
            let text =
                format!("It needs more than {MAX_RULES} rules, and the rest allow nothing. Split it, or merge peers.");
            notices.add(NOT_IN_FULL, text);
        }
        for flaw in &policy.flaws {
            notices.add(NOT_IN_FULL, format!("A part of it allows nothing, since {flaw}. Correct that."));
        }
        PolicyGroups {
            own: rules.into_iter().map(|(port, rules)| own_group(policy, port, rules)).collect(),
            peers,
            notices,
        }
    }
}

/// Returns the egress rules for a NodePort on every node that could be a load balancer's member.
fn rules_for_members(
    (family, protocol, port): (Family, Protocol, u16),
    environment: &Environment,
) -> impl Iterator<Item = PlannedRule> {
    let members = environment.forwarding_addresses.iter().filter(move |it| Family::of(it.addr()) == family);
    let ports = Ports::one(protocol, port);
    members.map(move |member| PlannedRule { direction: Direction::Egress, remote: Remote::Prefix(*member), ports })
}

fn own_group(policy: &NetworkPolicy, port: Option<NamedPort>, rules: BTreeSet<PlannedRule>) -> (GroupKey, GroupPlan) {
    let main = GroupKey::of_policy(policy);
    let object = policy.key();
    let name = format!("sg/{}-{}{}", object.namespace, object.name, suffix(port.as_ref()));
    let key = port.map_or(main.clone(), |(name, number)| main.with_port(&name, number));
    (key, GroupPlan { rules, ..GroupPlan::named(name, Some(&object.namespace)) })
}

/// Returns the source ranges that a peer names by address. A node forwards traffic for any client, so the forwarding
/// addresses are cut out unless the peer matches every client.
pub fn sources(peer: &Peer, environment: &Environment) -> Vec<IpNet> {
    let is_everything = !matches!(peer, Peer::Block(block) if !block.is_everything());
    prefixes(peer, if is_everything { &[] } else { &environment.forwarding_addresses }, environment)
}

/// Returns the address ranges of a peer without `holes`. A peer that selects pods has none.
fn prefixes(peer: &Peer, holes: &[IpNet], environment: &Environment) -> Vec<IpNet> {
    match peer {
        Peer::Any => environment.families.iter().flat_map(|family| subtract(family.all_addresses(), holes)).collect(),
        Peer::Block(block) if environment.families.contains(&Family::of(block.cidr.addr())) => {
            subtract(block.cidr, &[&block.except, holes].concat())
        }
        Peer::Block(_) | Peer::Pods { .. } => Vec::new(),
    }
}

/// Returns the Neutron addresses to cut out of a block, so that it allows none of the `closed` ports of the nodes. A
/// pod's call to a node is sent to such an address, which a block for the pod subnet would contain. A block of just
/// that one address is left alone, because its author means the node.
fn relays_to_exclude(peer: &Peer, ports: Ports, closed: &[&HostPort]) -> BTreeSet<IpNet> {
    let Peer::Block(block) = peer else { return BTreeSet::new() };
    let covered = closed.iter().filter(|relay| ports.contains(relay.protocol, relay.via.port()));
    covered.map(|relay| relay.via.ip().into()).filter(|address| *address != block.cidr).collect()
}

fn numbers<'p>(pods: impl Iterator<Item = &'p Pod>, name: &PortName) -> BTreeSet<u16> {
    pods.filter_map(|pod| pod.port(name)).collect()
}

fn suffix(port: Option<&NamedPort>) -> String {
    port.map(|(port, number)| format!(":{}={number}/{}", port.name, port.protocol)).unwrap_or_default()
}

impl<'t> DirectionRules<'t> {
    /// If `fill` reaches the limit, the remaining rules are left out, and `steps` is greater than [`MAX_RULES`].
    fn new(environment: &'t Environment, fill: impl FnOnce(&mut Self) -> Result<(), LimitReached>) -> Self {
        let (rules, peers, partly_allowed, node_ports, steps) = Default::default();
        let mut result = Self { environment, rules, peers, partly_allowed, node_ports, steps };
        let (Ok(()) | Err(LimitReached)) = fill(&mut result);
        result
    }

    fn step(&mut self) -> Result<(), LimitReached> {
        self.steps += 1;
        if self.steps > MAX_RULES { Err(LimitReached) } else { Ok(()) }
    }

    fn peer_group(&mut self, peer: &Peer, port: Option<(&PortName, u16)>) -> Vec<Remote> {
        let key = port.map_or_else(|| peer_key(peer), |(name, number)| peer_key(peer).with_port(name, number));
        let group = || PeerGroup { peer: peer.clone(), port: port.map(|(name, number)| (name.clone(), number)) };
        self.peers.entry(key.clone()).or_insert_with(group);
        let has_family =
            |family: &Family| !matches!(peer, Peer::Block(block) if Family::of(block.cidr.addr()) != *family);
        self.environment
            .families
            .iter()
            .copied()
            .filter(has_family)
            .map(|family| Remote::Group(key.clone(), family))
            .collect()
    }

    fn allow(
        &mut self,
        group: Option<&NamedPort>,
        direction: Direction,
        remotes: &[Remote],
        ports: Ports,
    ) -> Result<(), LimitReached> {
        if remotes.is_empty() {
            return self.step();
        }
        for remote in remotes {
            self.step()?;
            self.rules.entry(group.cloned()).or_default().insert(PlannedRule {
                direction,
                remote: remote.clone(),
                ports,
            });
        }
        Ok(())
    }

    fn ingress(&mut self, policy: &NetworkPolicy, index: &Index<'_>) -> Result<(), LimitReached> {
        for rule in policy.ingress_rules() {
            let mut targets = Vec::new();
            for port in &rule.ports {
                match port {
                    PolicyPort::Numbered(ports) => targets.push((None, *ports)),
                    PolicyPort::Named(name) => {
                        self.step()?;
                        for number in numbers(index.selected_by(policy), name) {
                            self.rules.entry(Some((name.clone(), number))).or_default();
                            targets.push((Some((name.clone(), number)), Ports::one(name.protocol, number)));
                        }
                    }
                }
            }
            for peer in &rule.peers {
                let remotes = match peer {
                    Peer::Pods { .. } => self.step().map(|()| self.peer_group(peer, None))?,
                    _ => sources(peer, self.environment).into_iter().map(Remote::Prefix).collect(),
                };
                targets
                    .iter()
                    .try_for_each(|(group, ports)| self.allow(group.as_ref(), Direction::Ingress, &remotes, *ports))?;
            }
        }
        Ok(())
    }

    /// For a call that the node does not translate, OVN checks the first packet against the cluster IP, and later
    /// packets against the backend. So a cluster IP must be allowed if all of its backends are. Otherwise it must be
    /// blocked, or the first packet would reach a forbidden backend.
    fn egress<'a>(
        &mut self,
        rules: &[PolicyRule],
        index: &Index<'a>,
        frontends: &Frontends<'a, '_>,
    ) -> Result<(), LimitReached> {
        let (open, closed) = self.partition_frontends(rules, index, frontends);
        let (open_relays, closed_relays): (Vec<&HostPort>, Vec<_>) = self.environment.relays.iter().partition(|it| {
            Backend::outside(it.address.ip(), it.protocol, it.address.port()).is_allowed_by(rules) == Some(true)
        });
        let mut allowed_ranges = Vec::new();
        for (peer, port) in
            rules.iter().flat_map(|rule| rule.peers.iter().flat_map(|peer| rule.ports.iter().map(move |it| (peer, it))))
        {
            match (peer, port) {
                (_, PolicyPort::Named(name)) => {
                    self.step()?;
                    for number in numbers(index.pods_of(peer), name) {
                        let remotes = self.peer_group(peer, Some((name, number)));
                        self.allow(None, Direction::Egress, &remotes, Ports::one(name.protocol, number))?;
                    }
                }
                (Peer::Pods { .. }, PolicyPort::Numbered(ports)) => {
                    let remotes = self.peer_group(peer, None);
                    self.allow(None, Direction::Egress, &remotes, *ports)?;
                }
                (_, PolicyPort::Numbered(ports)) => {
                    let mut holes = self.ranges_to_exclude(peer, *ports, &closed);
                    holes.extend(relays_to_exclude(peer, *ports, &closed_relays));
                    let prefixes = prefixes(peer, &holes, self.environment);
                    self.allow(
                        None,
                        Direction::Egress,
                        &Vec::from_iter(prefixes.iter().copied().map(Remote::Prefix)),
                        *ports,
                    )?;
                    allowed_ranges.extend(prefixes.into_iter().map(|prefix| (prefix, *ports)));
                }
            }
        }
        for frontend in open.iter().filter(|it| it.service.is_load_balancer()) {
            let key = |number| (Family::of(frontend.address), frontend.port.protocol, number);
            self.node_ports.extend(frontend.port.node_port.map(key));
        }
        let relays = open_relays.iter().map(|relay| (relay.via.ip(), relay.protocol, relay.via.port()));
        let destinations: BTreeSet<_> =
            open.iter().map(|it| (it.address, it.port.protocol, it.port.port)).chain(relays).collect();
        for (address, protocol, port) in destinations {
            let is_open = allowed_ranges
                .iter()
                .any(|(prefix, ports)| prefix.contains(&address) && ports.contains(protocol, port));
            if !is_open && self.environment.families.contains(&Family::of(address)) {
                self.allow(None, Direction::Egress, &[Remote::Prefix(address.into())], Ports::one(protocol, port))?;
            }
        }
        Ok(())
    }

    /// Returns the frontends whose backends are all allowed, and the frontends with a backend that is not. A frontend
    /// that is only partly allowed also gets a notice.
    fn partition_frontends<'f, 'a>(
        &mut self,
        rules: &[PolicyRule],
        index: &Index<'a>,
        frontends: &'f Frontends<'a, '_>,
    ) -> (Vec<&'f Frontend<'a>>, Vec<&'f Frontend<'a>>) {
        let peers = || rules.iter().flat_map(|rule| &rule.peers);
        let candidates: Vec<_> = if peers().all(|peer| matches!(peer, Peer::Pods { .. })) {
            let namespaces: BTreeSet<_> =
                peers().flat_map(|peer| index.namespaces_of(peer)).map(|it| it.name()).collect();
            frontends.with_backends_in(namespaces).collect()
        } else {
            frontends.all().collect()
        };
        let mut open = Vec::new();
        let mut closed = Vec::new();
        for frontend in candidates {
            let verdicts = frontend.backends.iter().filter_map(|backend| backend.is_allowed_by(rules));
            let (some, all) = verdicts.fold((false, true), |(some, all), allowed| (some || allowed, all && allowed));
            if !all {
                closed.push(frontend);
            } else if some {
                open.push(frontend);
            }
            if some && !all {
                let service = frontend.service.key();
                let port = frontend.port;
                let text = format!(
                    "It allows only some backends of Service {service} on {}/{}, and so does not open its cluster IP \
                     to calls that go through the load balancer. Allow them all in one policy.",
                    port.port, port.protocol
                );
                self.partly_allowed.insert((port.protocol, text));
            }
        }
        (open, closed)
    }

    /// Returns the ranges to cut out of an egress rule so that it allows no `closed` frontend. A hole costs up to one
    /// rule for each bit of its prefix, so the whole cluster IP range is cut out at once, and only if the rule needs
    /// it.
    fn ranges_to_exclude(&self, peer: &Peer, ports: Ports, closed: &[&Frontend<'_>]) -> Vec<IpNet> {
        let is_covered = |frontend: &&&Frontend<'_>| {
            ports.contains(frontend.port.protocol, frontend.port.port)
                && !matches!(peer, Peer::Block(block) if !block.contains(&frontend.address))
        };
        let range = |frontend: &&Frontend<'_>| {
            self.environment
                .cluster_ips
                .iter()
                .copied()
                .find(|range| range.contains(&frontend.address))
                .unwrap_or(frontend.address.into())
        };
        Vec::from_iter(closed.iter().filter(is_covered).map(range).collect::<BTreeSet<_>>())
    }
}
