//! Decides whether the nodes are the members for a Service of type LoadBalancer, and which ones.
//!
//! Octavia takes seconds for each member, which is longer than a pod takes to stop. A node follows the endpoints within
//! milliseconds, and it can enforce source ranges. But it hides the client from a backend on another node. So where
//! the backends must see their clients, only the nodes that have a backend are members.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use super::annotations::{NodeSelector, PREFIX};
use super::desired::Inputs;
use crate::api::event::{MEMBER_SKIPPED, NOT_HONOURED};
use crate::api::hosts::ConnectedNode;
use crate::api::kuryr_load_balancer::MemberEntry;
use crate::api::notices::Notices;
use crate::api::octavia::Vip;
use crate::api::service::{Endpoint, ServicePort};
use crate::api::strong_digest;
use crate::shared::load_balancer::plan::endpoints::serving_endpoints;

/// Each member costs Octavia seconds, and ten nodes carry more than one floating IP does.
const MAX_NODES: usize = 10;
const EXCLUDED_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// The kind of members that a Service's load balancer has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemberKind {
    /// Any nodes. Each passes a call to any backend, which does not see the client.
    Nodes,
    /// The nodes that have a backend. Each passes a call to its own backends, with the client's address.
    NodesOfBackends,
    /// The backends themselves, for this cause and with this remedy.
    Endpoints(&'static str),
}

const DECLINED: &str = "the Service has no NodePorts for the load balancer. Set allocateLoadBalancerNodePorts to true";
const TURNED_OFF: &str = "the nodes may not be members. Set [octavia_defaults] nodes_as_members = true";
const NO_NODES: &str = "too few nodes can be members. Run `kuryrctl doctor` on the nodes, and let the security groups \
                        of a node that is a VM admit the NodePorts";
const NO_CLIENTS: &str = "the backends admit only some clients, and the nodes cannot show them who calls. Let the \
                          backends admit all clients";

pub struct NodeMembers<'a> {
    inputs: &'a Inputs<'a>,
    vips: &'a [Vip],
    /// The nodes that can take every port of the Service.
    capable: Vec<&'a ConnectedNode>,
    selector: &'a NodeSelector,
    pub kind: MemberKind,
}

fn target(node: &ConnectedNode, port: &ServicePort, family_of: IpAddr) -> Option<SocketAddr> {
    let target = (node.interface.subnet_for(family_of)?.forwarding_address, port.node_port?).into();
    node.interface.node_ports.iter().any(|range| range.contains(port.protocol, target)).then_some(target)
}

impl<'a> NodeMembers<'a> {
    /// `needs_nodes` says that only the nodes can enforce the Service's source ranges.
    pub fn new(
        inputs: &'a Inputs<'a>,
        vips: &'a [Vip],
        selector: &'a NodeSelector,
        needs_nodes: bool,
        notices: &mut Notices,
    ) -> Self {
        let spec = &inputs.service.spec;
        let is_capable = |node: &&ConnectedNode| {
            let takes = |port| vips.iter().all(|vip| target(node, port, vip.ip_address).is_some());
            node.serves_load_balancers && spec.ports.iter().all(takes)
        };
        let capable = inputs.hosts.connected().iter().filter(is_capable).collect();
        let mut members = Self { inputs, vips, capable, selector, kind: MemberKind::Nodes };
        members.kind = members.choose_kind(needs_nodes, notices);
        match members.kind {
            _ if selector.is_empty() => {}
            MemberKind::Endpoints(why) => notices.add_about(NOT_HONOURED, &format!("{PREFIX}node-selector"), why),
            _ if members.capable.iter().any(|node| selector.matches(&node.labels)) => {}
            _ => {
                notices.add(MEMBER_SKIPPED, format!("No node matches {PREFIX}node-selector. Label one, or correct it."))
            }
        }
        members
    }

    fn choose_kind(&self, needs_nodes: bool, notices: &mut Notices) -> MemberKind {
        let Inputs { service, settings, hosts, kuryr_lb, .. } = self.inputs;
        // While the nodes are being upgraded or have only just been connected, the first few must not get all traffic.
        let has_nodes = kuryr_lb.is_some_and(|it| it.own_members().any(MemberEntry::is_node));
        let is_too_few = self.capable.is_empty() || (!has_nodes && self.capable.len() * 2 < hosts.connected().len());
        let is_restricted = self.is_restricted();
        match () {
            () if !settings.balancers.nodes_as_members => MemberKind::Endpoints(TURNED_OFF),
            () if service.spec.allocate_load_balancer_node_ports == Some(false) => MemberKind::Endpoints(DECLINED),
            () if is_too_few => MemberKind::Endpoints(NO_NODES),
            () if !is_restricted && !service.keeps_client_address() => MemberKind::Nodes,
            () if self.can_show_clients() => MemberKind::NodesOfBackends,
            () if is_restricted || !needs_nodes => MemberKind::Endpoints(NO_CLIENTS),
            () => {
                let text = "With externalTrafficPolicy: Local, the backends do not see their clients: the nodes must \
                            enforce the source ranges, and cannot show the clients to these pods. Remove the ranges.";
                notices.add(NOT_HONOURED, text);
                MemberKind::NodesOfBackends
            }
        }
    }

    fn endpoints(&self) -> impl Iterator<Item = &'a Endpoint> {
        self.inputs.slices.iter().flat_map(|slice| &slice.endpoints)
    }

    fn is_on_node(&self, endpoint: &Endpoint) -> bool {
        self.inputs.hosts.owner_of(endpoint.address).is_some()
    }

    /// Whether a policy or a security group tells clients apart. If a node hid them, it would let in too few or too
    /// many.
    fn is_restricted(&self) -> bool {
        let Inputs { service, slices, capabilities, restrictions, backends, .. } = self.inputs;
        let is_closed = slices.iter().any(|slice| {
            let ports = Vec::from_iter(slice.ports.iter().filter_map(|it| Some((it.protocol, it.number()?))));
            let is_open = |address: IpAddr| {
                let is_open = |&(protocol, number): &(_, u16)| {
                    capabilities.open_pod_ports.iter().any(|range| range.contains(protocol, (address, number).into()))
                };
                ports.iter().all(is_open)
            };
            // We do not know the security groups of an endpoint that was written by hand.
            let mut off_nodes = slice.endpoints.iter().filter(|it| !self.is_on_node(it));
            off_nodes.any(|it| service.spec.selector.is_empty() || !is_open(it.address))
        });
        is_closed || restrictions.needs_client_addresses || backends.have_own_groups
    }

    /// A pod's replies must go back through its node. The daemon arranges that only for a plain pod on its own subnet.
    fn can_show_clients(&self) -> bool {
        let Inputs { hosts, backends, .. } = self.inputs;
        let can_show = |endpoint: &Endpoint| {
            endpoint.node.as_deref().is_some_and(|name| {
                // A node that has died and lost its port must not change the members of the others.
                hosts.connected_node(name).is_none_or(|ConnectedNode { interface, .. }| {
                    let is_on_subnet = interface.subnets.iter().any(|it| it.cidr.contains(&endpoint.address));
                    self.is_on_node(endpoint) || (interface.any_source && is_on_subnet)
                })
            })
        };
        let mut nodes = self.endpoints().filter_map(|endpoint| endpoint.node.as_deref()).peekable();
        let has_member = nodes.peek().is_none() || nodes.any(|name| self.capable.iter().any(|it| it.name == name));
        !backends.have_own_groups && !backends.have_own_stack && has_member && self.endpoints().all(can_show)
    }

    /// Returns the names of the nodes that are members for this port, by their address and NodePort.
    pub fn of_port(&self, port: &ServicePort) -> BTreeMap<SocketAddr, &'a str> {
        let mut members = BTreeMap::new();
        for vip in self.vips {
            let nodes = match self.kind {
                MemberKind::Nodes => self.any_nodes(),
                MemberKind::NodesOfBackends => self.nodes_of_backends(port, vip),
                MemberKind::Endpoints(_) => Vec::new(),
            };
            members.extend(nodes.into_iter().filter_map(|it| Some((target(it, port, vip.ip_address)?, &*it.name))));
        }
        members
    }

    /// Returns the nodes that would serve this port as well as its members do.
    pub fn able_to_serve(&self, port: &ServicePort) -> BTreeSet<SocketAddr> {
        let passes_to_any = !self.is_restricted() && !self.inputs.service.keeps_client_address();
        self.targets(self.capable.iter().copied().filter(|node| passes_to_any && node.is_ready), port)
    }

    /// Returns the nodes that have a backend which answers, even if it is terminating.
    pub fn finishing(&self, port: &ServicePort) -> BTreeSet<SocketAddr> {
        let answering = self.endpoints().filter(|it| it.is_ready || it.is_draining);
        let names = BTreeSet::from_iter(answering.filter_map(|endpoint| endpoint.node.as_deref()));
        self.targets(self.capable.iter().copied().filter(|node| node.is_ready && names.contains(&*node.name)), port)
    }

    fn targets(&self, nodes: impl Iterator<Item = &'a ConnectedNode>, port: &ServicePort) -> BTreeSet<SocketAddr> {
        nodes.flat_map(|node| self.vips.iter().filter_map(|vip| target(node, port, vip.ip_address))).collect()
    }

    fn selected(&self) -> impl Iterator<Item = &'a ConnectedNode> {
        self.capable.iter().copied().filter(|node| self.selector.matches(&node.labels))
    }

    /// Each Service ranks the nodes in its own order, so that the load is spread and a new node displaces at most one.
    fn any_nodes(&self) -> Vec<&'a ConnectedNode> {
        let mut nodes = fittest(self.selected().collect(), |node| node.is_leaving);
        if nodes.len() > MAX_NODES {
            nodes.sort_by_cached_key(|node| strong_digest(&json!([self.inputs.service.uid(), node.name])));
            nodes.truncate(MAX_NODES);
        }
        nodes
    }

    /// A cordoned node stays for as long as it has a backend, which would otherwise get no calls.
    fn nodes_of_backends(&self, port: &ServicePort, vip: &Vip) -> Vec<&'a ConnectedNode> {
        let serving = serving_endpoints(self.inputs.slices.iter().copied(), port, vip.ip_address);
        let names = BTreeSet::from_iter(serving.values().filter_map(|endpoint| endpoint.node.as_deref()));
        fittest(self.selected().filter(|node| names.contains(&*node.name)).collect(), |_| false)
    }
}

/// Keeps the nodes that are Ready, not excluded and not leaving. If there is none, it keeps the next best: a node that
/// is reported as down may still answer, and an empty pool does not.
fn fittest(mut nodes: Vec<&ConnectedNode>, is_leaving: fn(&ConnectedNode) -> bool) -> Vec<&ConnectedNode> {
    let flaws = |node: &ConnectedNode| (!node.is_ready, is_leaving(node), node.labels.get(EXCLUDED_LABEL).is_some());
    let fewest = nodes.iter().map(|node| flaws(node)).min();
    nodes.retain(|node| Some(flaws(node)) == fewest);
    nodes
}
