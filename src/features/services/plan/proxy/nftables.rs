//! Generates the nftables table that forwards packets to backends. Only addresses, numbers and protocol names go into
//! it, so no text that a user wrote can reach nft.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::forwarding::{Forwarding, Membership, PortForwarding, ServiceForwarding};
use super::udp::UdpTargets;
use crate::api::Mac;
use crate::api::kuryr_node::NodeInterfaceSubnet;
use crate::api::nftables::{Table, family_of};
use crate::api::service::{DEFAULT_NODE_PORTS, Protocol};
use crate::features::node_network::plan::{FORWARDED_MARK, LINK, REPLY_MARK};

pub const TABLE: &str = "kuryr-services";
/// The table in a pod that sees its clients' own addresses.
pub const POD_TABLE: &str = "kuryr";

/// The packets that one entry of the table matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    /// Packets to this address. The node's own calls are translated only if the node has the address, because
    /// otherwise a Service could capture the node's calls to any host.
    Address(SocketAddr),
    /// Packets from outside to this address, unless the node has it. Only the kernel knows all of the node's
    /// addresses, such as one that keepalived has just moved here.
    ForeignAddress(SocketAddr),
    /// The node's own calls to this cluster IP.
    ClusterIp(SocketAddr),
    NodePort {
        is_ipv4: bool,
        port: u16,
    },
}

/// The chains that choose a backend.
struct Chains {
    /// The chain for packets from outside.
    arriving: String,
    /// The chain for the node's own calls.
    own: String,
}

#[derive(Default)]
struct Builder {
    table: Table,
    entries: BTreeMap<(Destination, Protocol), Chains>,
    /// The chain that checks the source of each packet from a load balancer, by the packet's destination.
    source_checks: BTreeMap<(SocketAddr, Protocol), String>,
    udp: UdpTargets,
}

/// Returns the table, and the UDP translations in it.
pub fn table(forwarding: &Forwarding<'_>) -> (Table, UdpTargets) {
    let mut builder = Builder::default();
    for relay in forwarding.relays {
        builder.add(Destination::Address(relay.via), relay.protocol, &[&[relay.address]], |table| {
            let chain = format!("relay-{}", name_of(relay.via, relay.protocol));
            table.add_chain(&chain, "", [dnat(relay.address, relay.protocol)]);
            Chains { arriving: chain.clone(), own: chain }
        });
    }
    for service in &forwarding.services {
        if let Some(membership) = &service.membership {
            service.ports.iter().for_each(|port| builder.add_member(forwarding, service, membership, port));
        }
        if !forwarding.has_kube_proxy {
            service.ports.iter().for_each(|port| builder.add_port(service, port));
        }
    }
    builder.add_dispatch(forwarding);
    builder.add_source_checks();
    builder.add_udp_replies(forwarding);
    builder.add_routing(forwarding);
    builder.add_sources(forwarding);
    (builder.table, builder.udp)
}

/// Returns the table that marks a pod's replies to what the node has sent from `node_mac`, so that they go back to the
/// node and not to the router.
pub fn pod_table(node_mac: Mac) -> Table {
    let mark_request = format!("ether saddr {node_mac} ct state new ct mark set ct mark | {REPLY_MARK:#x}");
    let mark_reply =
        format!("ct direction reply ct mark & {REPLY_MARK:#x} != 0 meta mark set meta mark | {REPLY_MARK:#x}");
    let mut table = Table::default();
    table.add_chain("mark_arriving", "type filter hook prerouting priority -150", [mark_request, mark_reply.clone()]);
    table.add_chain("mark_own", "type route hook output priority -150", [mark_reply]);
    table
}

/// Returns an nft set of the ranges that are in the address's family, or `None` if there are none.
fn set_of(ranges: &[IpNet], family_of: IpAddr) -> Option<String> {
    let ranges =
        IpNet::aggregate(&ranges.iter().copied().filter(|it| it.addr().is_ipv4() == family_of.is_ipv4()).collect());
    (!ranges.is_empty()).then(|| format!("{{ {} }}", Vec::from_iter(ranges.iter().map(ToString::to_string)).join(", ")))
}

/// Returns the condition that a packet goes to one of these ports, for each family that has any.
fn to_ports(ports: &[(SocketAddr, Protocol)]) -> Vec<(IpAddr, String)> {
    let of_family = |is_ipv4| {
        let ports = Vec::from_iter(ports.iter().filter(|(address, _)| address.is_ipv4() == is_ipv4));
        let first = ports.first()?.0.ip();
        let keys =
            ports.iter().map(|(it, protocol)| format!("{} . {} . {}", it.ip(), protocol.lower_case(), it.port()));
        Some((
            first,
            format!("{} daddr . meta l4proto . th dport {{ {} }}", family_of(first).0, Vec::from_iter(keys).join(", ")),
        ))
    };
    [true, false].into_iter().filter_map(of_family).collect()
}

fn name_of(address: SocketAddr, protocol: Protocol) -> String {
    format!("{}-{}-{}", address.ip(), protocol.lower_case(), address.port()).replace(':', "_")
}

fn dnat(backend: SocketAddr, protocol: Protocol) -> String {
    format!("meta l4proto {} dnat {} to {backend}", protocol.lower_case(), family_of(backend.ip()).0)
}

/// Adds a chain that picks one of the backends, and returns its name.
fn add_choice(
    table: &mut Table,
    kind: &str,
    service: &ServiceForwarding,
    port: &PortForwarding,
    backends: &[SocketAddr],
) -> String {
    let name = name_of(port.cluster_ip, port.protocol);
    let (ip, family) = family_of(port.cluster_ip.ip());
    let mut remembered = Vec::new();
    let mut random = Vec::new();
    for (index, &backend) in backends.iter().enumerate() {
        let translate = dnat(backend, port.protocol);
        let chance = format!("numgen random mod {} 0", backends.len() - index);
        let Some(seconds) = service.affinity_seconds else {
            random.push(format!("{chance} {translate}"));
            continue;
        };
        let clients = format!("clients-{name}-{}-{seconds}", name_of(backend, port.protocol));
        table.sets.insert(clients.clone(), format!("type {family}_addr; flags dynamic,timeout; timeout {seconds}s"));
        let remember = format!("update @{clients} {{ {ip} saddr }} {translate}");
        remembered.push(format!("{ip} saddr @{clients} {remember}"));
        random.push(format!("{chance} {remember}"));
    }
    let last = match backends.first() {
        // A rule above does not match if its set of clients is full.
        Some(&backend) => service.affinity_seconds.map(|_| dnat(backend, port.protocol)),
        // The endpoints are on other nodes, so a load balancer should time out here and try one of those.
        None if !port.backends.is_empty() => Some("drop".into()),
        None if port.protocol == Protocol::Tcp => Some("meta l4proto tcp reject with tcp reset".into()),
        None => Some("reject".into()),
    };
    let mark = format!("ct mark set ct mark | {FORWARDED_MARK:#x}");
    let chain = format!("{kind}-{name}");
    table.add_chain(&chain, "", [mark].into_iter().chain(remembered).chain(random).chain(last));
    chain
}

/// Adds a chain that lets only the clients in `ranges` go on to `next`, and returns its name.
fn add_source_check(table: &mut Table, address: SocketAddr, ranges: &[IpNet], next: &str) -> String {
    let (ip, _) = family_of(address.ip());
    let allowed = set_of(ranges, address.ip()).map(|ranges| format!("{ip} saddr {ranges} goto {next}"));
    let chain = format!("sources-{next}");
    table.add_chain(&chain, "", allowed.into_iter().chain(["drop".into()]));
    chain
}

impl Builder {
    /// Adds an entry, unless an earlier one has its destination.
    fn add(
        &mut self,
        to: Destination,
        protocol: Protocol,
        backends: &[&[SocketAddr]],
        chains: impl FnOnce(&mut Table) -> Chains,
    ) {
        if !self.entries.contains_key(&(to, protocol)) {
            self.entries.insert((to, protocol), chains(&mut self.table));
            if protocol == Protocol::Udp {
                self.udp.add(to, backends.concat());
            }
        }
    }

    /// Adds the entry for the calls that the Service's load balancer sends to this node.
    fn add_member(
        &mut self,
        forwarding: &Forwarding<'_>,
        service: &ServiceForwarding,
        membership: &Membership,
        port: &PortForwarding,
    ) {
        let subnet = forwarding.subnets.iter().find(|it| it.address.is_ipv4() == port.cluster_ip.is_ipv4());
        let Some(member) = subnet.map(|it| it.forwarding_address).zip(port.node_port).map(SocketAddr::from) else {
            return;
        };
        let (kind, backends) = match port.local.as_ref().filter(|_| membership.keeps_clients) {
            Some(local) => ("local", local),
            None => ("cluster", &port.backends),
        };
        self.add(Destination::Address(member), port.protocol, &[backends], |table| {
            let chain = add_choice(table, kind, service, port, backends);
            Chains { arriving: chain.clone(), own: chain }
        });
        if let Some(ranges) = &membership.source_ranges {
            let (ip, _) = family_of(member.ip());
            let allowed = set_of(ranges, member.ip()).map(|ranges| format!("{ip} saddr {ranges} return"));
            let chain = format!("clients-of-{}", name_of(port.cluster_ip, port.protocol));
            self.table.add_chain(&chain, "", allowed.into_iter().chain(["drop".into()]));
            self.source_checks.entry((member, port.protocol)).or_insert(chain);
        }
    }

    /// Checks every packet and not only a connection's first, so that narrower ranges also end the open connections.
    fn add_source_checks(&mut self) {
        let mut by_family = BTreeMap::<_, Vec<_>>::new();
        for ((member, protocol), chain) in &self.source_checks {
            let element = format!("{} . {} . {} : jump {chain}", member.ip(), protocol.lower_case(), member.port());
            by_family.entry(family_of(member.ip()).0).or_default().push(element);
        }
        let rules = by_family.into_iter().map(|(ip, elements)| {
            format!("ct direction original {ip} daddr . meta l4proto . th dport vmap {{ {} }}", elements.join(", "))
        });
        self.table.add_chain("source_ranges", "type filter hook prerouting priority -110", rules);
    }

    fn add_port(&mut self, service: &ServiceForwarding, port: &PortForwarding) {
        let PortForwarding { cluster_ip, protocol, .. } = *port;
        if !port.relayed.is_empty() {
            self.add(Destination::ClusterIp(cluster_ip), protocol, &[&port.relayed], |table| {
                let chain = add_choice(table, "own", service, port, &port.relayed);
                Chains { arriving: chain.clone(), own: chain }
            });
        }
        let addresses =
            Vec::from_iter(service.addresses.iter().filter(|it| it.address.is_ipv4() == cluster_ip.is_ipv4()));
        if addresses.is_empty() && port.node_port.is_none() {
            return;
        }
        // `externalTrafficPolicy` does not apply to the node's own calls.
        let own = add_choice(&mut self.table, "cluster", service, port, &port.backends);
        let local = port.local.as_deref().filter(|_| service.is_local);
        let arriving = local.map_or_else(|| own.clone(), |it| add_choice(&mut self.table, "local", service, port, it));
        let backends = [&port.backends[..], local.unwrap_or_default()];
        if let Some(node_port) = port.node_port {
            let to = Destination::NodePort { is_ipv4: cluster_ip.is_ipv4(), port: node_port };
            self.add(to, protocol, &backends, |_| Chains { arriving: arriving.clone(), own: own.clone() });
        }
        for external in addresses {
            let address = (external.address, cluster_ip.port()).into();
            let to =
                if external.is_granted { Destination::Address(address) } else { Destination::ForeignAddress(address) };
            self.add(to, protocol, &backends, |table| Chains {
                arriving: match &external.source_ranges {
                    Some(ranges) => add_source_check(table, address, ranges, &arriving),
                    None => arriving.clone(),
                },
                own: own.clone(),
            });
        }
    }

    /// Adds the chains that find a packet's entry. Their priority puts them ahead of kube-proxy's and portmap's.
    fn add_dispatch(&mut self, forwarding: &Forwarding<'_>) {
        // The elements of each rule's map, by the rule's place in its chain and the text that precedes the map.
        let [mut arriving, mut own] = [(); 2].map(|()| BTreeMap::<_, Vec<String>>::new());
        for (&(destination, protocol), chains) in &self.entries {
            let protocol = protocol.lower_case();
            let by_address = |condition: &str, address: SocketAddr| {
                let (ip, _) = family_of(address.ip());
                (
                    format!("{condition}{ip} daddr . meta l4proto . th dport"),
                    format!("{} . {protocol} . {}", address.ip(), address.port()),
                )
            };
            let (place, for_arriving, for_own) = match destination {
                Destination::Address(it) => {
                    (0, Some(by_address("", it)), Some(by_address("fib daddr type local ", it)))
                }
                Destination::ForeignAddress(it) => {
                    (1, Some(by_address("fib daddr type != { local, broadcast, anycast, multicast } ", it)), None)
                }
                Destination::ClusterIp(it) => (1, None, Some(by_address("", it))),
                Destination::NodePort { is_ipv4, port } => {
                    let elsewhere = if is_ipv4 { "ip daddr != 127.0.0.0/8" } else { "ip6 daddr != ::1" };
                    let rule = |condition: &str| {
                        let rule = format!("{condition}{elsewhere} fib daddr type local meta l4proto . th dport");
                        Some((rule, format!("{protocol} . {port}")))
                    };
                    // The security group of the node's port admits NodePorts only for the sake of load balancers.
                    (3, rule(&format!("iifname != {LINK} ")), rule(""))
                }
            };
            for (rules, found, chain) in
                [(&mut arriving, for_arriving, &chains.arriving), (&mut own, for_own, &chains.own)]
            {
                if let Some((rule, key)) = found {
                    rules.entry((place, rule)).or_default().push(format!("{key} : goto {chain}"));
                }
            }
        }
        // A load balancer's call that has no entry must not reach the plain NodePort, which has no source ranges.
        for NodeInterfaceSubnet { forwarding_address, .. } in forwarding.subnets {
            let (ip, _) = family_of(*forwarding_address);
            let (first, last) = DEFAULT_NODE_PORTS.into_inner();
            let rule = format!("{ip} daddr {forwarding_address} meta l4proto {{ tcp, udp, sctp }} th dport");
            arriving.insert((2, rule), vec![format!("{first}-{last} : drop")]);
        }
        let rules = |maps: BTreeMap<(u8, String), Vec<String>>| {
            maps.into_iter().map(|((_, rule), elements)| format!("{rule} vmap {{ {} }}", elements.join(", ")))
        };
        // With the hybrid plug, bridged packets pass this hook too, before Neutron's firewall has filtered them. They
        // must not be translated at that point.
        let unbridged = ["iifname \"qbr*\" accept".into()].into_iter();
        self.table.add_chain("arriving", "type nat hook prerouting priority -105", unbridged.chain(rules(arriving)));
        self.table.add_chain("own", "type nat hook output priority -105", rules(own));
    }

    /// A UDP server that listens on all addresses answers a pod from one of the node's addresses on the pod network,
    /// whichever address the request was translated to. This restores that address, so that conntrack knows the reply.
    fn add_udp_replies(&mut self, forwarding: &Forwarding<'_>) {
        let addresses = forwarding.subnets.iter().flat_map(|subnet| [subnet.address, subnet.forwarding_address]);
        let sources = Vec::from_iter(addresses.map(IpNet::from));
        let rules = forwarding.relays.iter().filter(|relay| relay.protocol == Protocol::Udp).filter_map(|relay| {
            let (server, port) = (relay.address.ip(), relay.address.port());
            let (ip, _) = family_of(server);
            Some(format!("{ip} saddr {} udp sport {port} {ip} saddr set {server}", set_of(&sources, server)?))
        });
        self.table.add_chain("udp_replies", "type filter hook output priority -300", rules);
    }

    /// A tenant may write any address into an EndpointSlice, and the node must not become a way into its own networks.
    /// So a forwarded packet leaves through the node's Neutron port, unless it is for a port that pods may call anyway.
    fn add_routing(&mut self, forwarding: &Forwarding<'_>) {
        let is_forwarded = format!("ct direction original ct mark & {FORWARDED_MARK:#x} != 0");
        let own_ports = Vec::from_iter(forwarding.own_ports.iter().map(|port| (port.address, port.protocol)));
        let direct = to_ports(&own_ports).into_iter().map(|(_, condition)| format!("{condition} return"));
        let from_api_servers = forwarding.api_servers.iter().filter_map(|&server| {
            let (ip, _) = family_of(server);
            let to_pods = format!("{ip} daddr {}", set_of(forwarding.ranges, server)?);
            Some(format!(
                "iifname != {LINK} {ip} saddr {server} {to_pods} ct state new ct mark set ct mark | {FORWARDED_MARK:#x}"
            ))
        });
        let route = format!("{is_forwarded} jump route");
        let table = &mut self.table;
        table.add_chain("route", "", direct.chain([format!("meta mark set meta mark | {REPLY_MARK:#x}")]));
        table.add_chain(
            "route_arriving",
            "type filter hook prerouting priority -95",
            from_api_servers.chain([route.clone()]),
        );
        table.add_chain("route_own", "type route hook output priority -95", [route]);
        let stayed = format!("{is_forwarded} meta mark & {REPLY_MARK:#x} != 0 drop");
        table.add_chain("guard_node", "type filter hook input priority 0", [stayed]);
    }

    /// The table `kuryr` replaces the source of all that goes to the pod network. One of these chains comes before it,
    /// and the other after.
    fn add_sources(&mut self, forwarding: &Forwarding<'_>) {
        let mut keep = Vec::new();
        for (backend, to_pod) in to_ports(forwarding.keeping_clients) {
            let (ip, _) = family_of(backend);
            let from_shown = match set_of(forwarding.client_ranges, backend) {
                Some(ranges) => format!("{ip} saddr {ranges} "),
                None if forwarding.client_ranges.is_empty() => String::new(),
                None => continue,
            };
            let forwarded = format!("{from_shown}oifname {LINK} ct status dnat fib saddr type != local {to_pod}");
            // A client outside must not pass for a pod, which NetworkPolicies may trust.
            keep.extend(
                set_of(forwarding.ranges, backend).map(|ranges| {
                    format!("iifname != {LINK} {ip} saddr != {ranges} {forwarded} snat {ip} to {ip} saddr")
                }),
            );
            // A load balancer may lead a pod to itself. The pod would drop a packet from its own address, but it always
            // admits its node.
            let from_load_balancer = format!("iifname {LINK} ct mark & {FORWARDED_MARK:#x} != 0 {forwarded}");
            let pods =
                forwarding.keeping_clients.iter().map(|(it, _)| it.ip()).filter(|it| it.is_ipv4() == backend.is_ipv4());
            let pairs =
                Vec::from_iter(BTreeSet::from_iter(pods).into_iter().map(|pod| format!("{pod} . {pod}"))).join(", ");
            keep.extend(forwarding.subnets.iter().filter(|it| it.address.is_ipv4() == backend.is_ipv4()).map(|it| {
                format!("{from_load_balancer} {ip} saddr . {ip} daddr {{ {pairs} }} snat {ip} to {}", it.address)
            }));
            keep.push(format!("{from_load_balancer} snat {ip} to {ip} saddr"));
        }
        self.table.add_chain("keep_clients", "type nat hook postrouting priority 90", keep);
        let to_api_server = format!("ct mark & {FORWARDED_MARK:#x} != 0 oifname != lo masquerade");
        self.table.add_chain("sources", "type nat hook postrouting priority 96", [to_api_server]);
    }
}
