//! One policy's groups and their rules. Groups only allow, so no policy can take from another's, or cancel its limits.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::Terrain;
use super::fronts::{Backend, Front, Fronts};
use super::groups::{GroupKey, GroupPlan, Permit, Remote, peer_key, peer_name};
use super::index::Index;
use super::membership::has_main_group;
use super::notices::{NOT_IN_FULL, SERVICE_CLOSED};
use crate::model::neutron::{Direction, Family};
use crate::model::pod::Pod;
use crate::model::policy::{NetworkPolicy, Peer, PolicyPort, PortName, Ports};
use crate::plan::notices::Notices;
use crate::plan::prefixes::subtract;

/// Of one policy. Peers, ports and exceptions multiply, and each rule is a flow on every node.
pub const MOST_RULES: usize = 5000;

#[derive(Default)]
pub struct Built {
    pub groups: BTreeMap<GroupKey, GroupPlan>,
    pub notices: Notices,
}

struct Builder<'b> {
    policy: &'b NetworkPolicy,
    terrain: &'b Terrain,
    main: GroupKey,
    /// Counts what gives no rule too, which bounds the time that a policy can cost.
    steps: usize,
    built: Built,
}

/// The budget is spent.
struct Full;

pub fn build<'a>(policy: &NetworkPolicy, index: &Index<'a>, fronts: &Fronts<'a, '_>, terrain: &Terrain) -> Built {
    let mut builder = Builder { policy, terrain, main: GroupKey::of_policy(policy), steps: 0, built: Built::default() };
    if has_main_group(policy) {
        builder.own_group(None);
    }
    if builder.ingress(index).and_then(|()| builder.egress(index, fronts)).is_err() {
        let text =
            format!("It needs more than {MOST_RULES} rules, and the rest allow nothing. Split it, or merge peers.");
        builder.built.notices.add(NOT_IN_FULL, text);
    }
    for flaw in &policy.flaws {
        builder.built.notices.add(NOT_IN_FULL, format!("A part of it allows nothing, since {flaw}. Correct that."));
    }
    builder.built
}

/// The sources that a peer names by address. A node forwards for anybody, so only a peer that is anybody admits that.
pub fn sources(peer: &Peer, terrain: &Terrain) -> Vec<IpNet> {
    let is_everything = !matches!(peer, Peer::Block(block) if !block.is_everything());
    prefixes(peer, if is_everything { &[] } else { &terrain.forwarders }, terrain)
}

fn prefixes(peer: &Peer, holes: &[IpNet], terrain: &Terrain) -> Vec<IpNet> {
    match peer {
        Peer::Any => terrain.families.iter().flat_map(|family| subtract(family.everything(), holes)).collect(),
        Peer::Block(block) if terrain.families.contains(&Family::of(block.cidr.addr())) => {
            subtract(block.cidr, &[&block.except, holes].concat())
        }
        Peer::Block(_) | Peer::Pods { .. } => Vec::new(),
    }
}

fn numbers<'p>(pods: impl Iterator<Item = &'p Pod>, name: &PortName) -> BTreeSet<u16> {
    pods.filter_map(|pod| pod.port(name)).collect()
}

fn suffix(port: Option<(&PortName, u16)>) -> String {
    port.map(|(port, number)| format!(":{}={number}/{}", port.name, port.protocol)).unwrap_or_default()
}

impl Builder<'_> {
    fn step(&mut self) -> Result<(), Full> {
        self.steps += 1;
        if self.steps > MOST_RULES { Err(Full) } else { Ok(()) }
    }

    /// A name may be another number in each pod, so each number has a group of its own.
    fn own_group(&mut self, port: Option<(&PortName, u16)>) -> GroupKey {
        let key = port.map_or(self.main.clone(), |(name, number)| self.main.with_port(name, number));
        let policy = self.policy.key();
        let name = format!("sg/{}-{}{}", policy.namespace, policy.name, suffix(port));
        self.built.groups.entry(key.clone()).or_insert_with(|| GroupPlan::named(name, Some(&policy.namespace)));
        key
    }

    fn peer_group(&mut self, peer: &Peer, port: Option<(&PortName, u16)>) -> Vec<Remote> {
        let key = port.map_or_else(|| peer_key(peer), |(name, number)| peer_key(peer).with_port(name, number));
        let group = || GroupPlan::named(peer_name(peer) + &suffix(port), None);
        self.built.groups.entry(key.clone()).or_insert_with(group);
        let is_meant =
            |family: &Family| !matches!(peer, Peer::Block(block) if Family::of(block.cidr.addr()) != *family);
        self.terrain
            .families
            .iter()
            .copied()
            .filter(is_meant)
            .map(|family| Remote::Group(key.clone(), family))
            .collect()
    }

    fn allow(&mut self, group: &GroupKey, direction: Direction, remotes: &[Remote], ports: Ports) -> Result<(), Full> {
        if remotes.is_empty() {
            return self.step();
        }
        for remote in remotes {
            self.step()?;
            if let Some(group) = self.built.groups.get_mut(group) {
                group.rules.insert(Permit { direction, remote: remote.clone(), ports });
            }
        }
        Ok(())
    }

    fn ingress(&mut self, index: &Index<'_>) -> Result<(), Full> {
        let policy = self.policy;
        for rule in policy.ingress_rules() {
            let mut targets = Vec::new();
            for port in &rule.ports {
                match port {
                    PolicyPort::Numbered(ports) => targets.push((self.main.clone(), *ports)),
                    PolicyPort::Named(name) => {
                        self.step()?;
                        for number in numbers(index.selected_by(policy), name) {
                            targets.push((self.own_group(Some((name, number))), Ports::one(name.protocol, number)));
                        }
                    }
                }
            }
            for peer in &rule.peers {
                let remotes = match peer {
                    Peer::Pods { .. } => self.step().map(|()| self.peer_group(peer, None))?,
                    _ => sources(peer, self.terrain).into_iter().map(Remote::Prefix).collect(),
                };
                targets
                    .iter()
                    .try_for_each(|(group, ports)| self.allow(group, Direction::Ingress, &remotes, *ports))?;
            }
        }
        Ok(())
    }

    /// OVN checks a connection's first packet against the cluster IP, and the rest against the backend. So a cluster
    /// IP must be open where all its backends are allowed, and closed elsewhere, or that first packet gets through.
    fn egress<'a>(&mut self, index: &Index<'a>, fronts: &Fronts<'a, '_>) -> Result<(), Full> {
        let (rules, main) = (self.policy.egress_rules(), self.main.clone());
        if rules.is_empty() {
            return Ok(());
        }
        let (open, closed) = self.sort_fronts(index, fronts);
        let mut broad = Vec::new();
        for (peer, port) in
            rules.iter().flat_map(|rule| rule.peers.iter().flat_map(|peer| rule.ports.iter().map(move |it| (peer, it))))
        {
            match (peer, port) {
                (_, PolicyPort::Named(name)) => {
                    self.step()?;
                    for number in numbers(index.pods_of(peer), name) {
                        let remotes = self.peer_group(peer, Some((name, number)));
                        self.allow(&main, Direction::Egress, &remotes, Ports::one(name.protocol, number))?;
                    }
                }
                (Peer::Pods { .. }, PolicyPort::Numbered(ports)) => {
                    let remotes = self.peer_group(peer, None);
                    self.allow(&main, Direction::Egress, &remotes, *ports)?;
                }
                (_, PolicyPort::Numbered(ports)) => {
                    let prefixes = prefixes(peer, &self.ranges_to_close(peer, *ports, &closed), self.terrain);
                    self.allow(
                        &main,
                        Direction::Egress,
                        &Vec::from_iter(prefixes.iter().copied().map(Remote::Prefix)),
                        *ports,
                    )?;
                    broad.extend(prefixes.into_iter().map(|prefix| (prefix, *ports)));
                }
            }
        }
        let is_allowed = |backend: Backend<'_>| backend.is_allowed_by(rules) == Some(true);
        let relays =
            self.terrain.relays.iter().filter(|it| is_allowed(Backend::outside(it.to.ip(), it.protocol, it.to.port())));
        let relays = relays.map(|relay| (relay.member.ip(), relay.protocol, relay.member.port()));
        let doors: BTreeSet<_> =
            open.iter().map(|it| (it.address, it.port.protocol, it.port.port)).chain(relays).collect();
        for (address, protocol, port) in doors {
            let is_open =
                broad.iter().any(|(prefix, ports)| prefix.contains(&address) && ports.contains(protocol, port));
            if !is_open && self.terrain.families.contains(&Family::of(address)) {
                self.allow(&main, Direction::Egress, &[Remote::Prefix(address.into())], Ports::one(protocol, port))?;
            }
        }
        Ok(())
    }

    /// Those whose backends are all allowed, and those with one that is not.
    fn sort_fronts<'f, 'a>(
        &mut self,
        index: &Index<'a>,
        fronts: &'f Fronts<'a, '_>,
    ) -> (Vec<&'f Front<'a>>, Vec<&'f Front<'a>>) {
        let rules = self.policy.egress_rules();
        let peers = || rules.iter().flat_map(|rule| &rule.peers);
        let candidates: Vec<_> = if peers().all(|peer| matches!(peer, Peer::Pods { .. })) {
            let namespaces: BTreeSet<_> =
                peers().flat_map(|peer| index.namespaces_of(peer)).map(|it| it.name()).collect();
            fronts.leading_into(namespaces).collect()
        } else {
            fronts.all().collect()
        };
        let (mut open, mut closed) = (Vec::new(), Vec::new());
        for front in candidates {
            let verdicts = front.backends.iter().filter_map(|backend| backend.is_allowed_by(rules));
            let (some, all) = verdicts.fold((false, true), |(some, all), allowed| (some || allowed, all && allowed));
            if !all {
                closed.push(front);
            } else if some {
                open.push(front);
            }
            if some && !all {
                let (service, port) = (front.service.key(), front.port);
                let text = format!(
                    "It allows only some backends of Service {service} on {}/{}, and so does not open its cluster IP. \
                     Allow them all in one policy.",
                    port.port, port.protocol
                );
                self.built.notices.add(SERVICE_CLOSED, text);
            }
        }
        (open, closed)
    }

    /// One hole takes up to a rule for each bit of its prefix, so it is the whole range, and only where one is needed.
    fn ranges_to_close(&self, peer: &Peer, ports: Ports, closed: &[&Front<'_>]) -> Vec<IpNet> {
        let is_covered = |front: &&&Front<'_>| {
            ports.contains(front.port.protocol, front.port.port)
                && !matches!(peer, Peer::Block(block) if !block.contains(&front.address))
        };
        let range = |front: &&Front<'_>| {
            self.terrain
                .cluster_ips
                .iter()
                .copied()
                .find(|range| range.contains(&front.address))
                .unwrap_or(front.address.into())
        };
        Vec::from_iter(closed.iter().filter(is_covered).map(range).collect::<BTreeSet<_>>())
    }
}
