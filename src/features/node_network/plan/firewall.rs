//! Generates the node's nftables table. Only addresses, numbers and protocol names go into it, so no text that a user
//! wrote can reach nft.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::{LINK, REPLY_MARK};
use crate::api::kuryr_load_balancer::{KuryrLoadBalancerSpec, PortSpec};
use crate::api::kuryr_node::{NodeInterface, NodeInterfaceKind, NodeInterfaceSubnet};
use crate::api::service::Protocol;

pub const TABLE: &str = "inet kuryr";

/// The node's destination NAT rules. If two Services ask for the same address and port, the first one gets it.
#[derive(Default)]
pub(super) struct Translations {
    /// The translations for incoming packets, by destination. They serve relays and `externalIPs`.
    pub(super) arriving: BTreeMap<(IpAddr, Protocol, u16), SocketAddr>,
    /// The keys of `arriving` that apply only if the address is not the node's own.
    pub(super) unless_local: BTreeSet<(IpAddr, Protocol, u16)>,
    /// The translations that send the node's own calls to a cluster IP straight to the backend that it relays to.
    pub(super) shortcuts: BTreeMap<(IpAddr, Protocol, u16), SocketAddr>,
    /// The key is whether the address is IPv4, the protocol, and the NodePort.
    pub(super) node_ports: BTreeMap<(bool, Protocol, u16), SocketAddr>,
}

pub(super) fn translations(
    node: &str,
    load_balancers: &[&KuryrLoadBalancerSpec],
    has_kube_proxy: bool,
) -> Translations {
    let mut all = Translations::default();
    let mut ungranted = Vec::new();
    for relay in load_balancers.iter().flat_map(|spec| &spec.relays).filter(|relay| relay.node == node) {
        all.arriving.entry((relay.member.ip(), relay.protocol, relay.member.port())).or_insert(relay.to);
    }
    for spec in load_balancers.iter().filter(|_| !has_kube_proxy) {
        for &vip in &spec.cluster_ips {
            for &PortSpec { protocol, port, node_port, .. } in &spec.ports {
                // A node that relays for this port bypasses the load balancer. That could send the node's packet back
                // to the node, which would then receive a packet from its own address.
                let mut relays = spec.relays.iter().filter(|it| it.node == node && it.to.is_ipv4() == vip.is_ipv4());
                let local = relays.find(|it| (it.protocol, it.port) == (protocol, port)).map(|it| it.to);
                all.shortcuts.extend(local.map(|to| ((vip, protocol, port), to)));
                let target = local.unwrap_or((vip, port).into());
                if let Some(node_port) = node_port {
                    all.node_ports.entry((vip.is_ipv4(), protocol, node_port)).or_insert(target);
                }
                for address in spec.external_ips.iter().filter(|address| address.is_ipv4() == vip.is_ipv4()) {
                    if spec.node_addresses.contains(address) {
                        all.arriving.entry((*address, protocol, port)).or_insert(target);
                    } else {
                        ungranted.push(((*address, protocol, port), target));
                    }
                }
            }
        }
    }
    // These come last, so that an older Service without a grant does not block one that has a grant.
    for (key, target) in ungranted {
        all.arriving.entry(key).or_insert_with(|| {
            all.unless_local.insert(key);
            target
        });
    }
    all
}

/// Returns a DNAT rule with a map of the entries. Without entries it returns no rule, because nft rejects an empty map.
fn dnat<'a>(condition: &str, ip: &str, key: &str, entries: impl Iterator<Item = (String, &'a SocketAddr)>) -> String {
    let entries: Vec<_> = entries.map(|(from, to)| format!("{from} : {} . {}", to.ip(), to.port())).collect();
    match entries.is_empty() {
        true => String::new(),
        false => format!(
            "    {condition} meta l4proto {{ tcp, udp, sctp }} dnat {ip} to {key} map {{ {} }}\n",
            entries.join(", ")
        ),
    }
}

#[derive(Default)]
struct Chains {
    arriving: String,
    own: String,
    node_ports: String,
}

impl Chains {
    fn add_family(&mut self, is_v4: bool, all: &Translations) {
        let (ip, loopback) = if is_v4 { ("ip", "127.0.0.0/8") } else { ("ip6", "::1") };
        let by_address = |condition: &str, map: &BTreeMap<(IpAddr, Protocol, u16), SocketAddr>| {
            let entries = map.iter().filter(|((from, ..), to)| from.is_ipv4() == is_v4 && to.is_ipv4() == is_v4);
            let entries = entries
                .map(|((from, protocol, port), to)| (format!("{from} . {} . {port}", protocol.lower_case()), to));
            dnat(condition, ip, &format!("{ip} daddr . meta l4proto . th dport"), entries)
        };
        let (unless_local, anywhere): (BTreeMap<_, _>, BTreeMap<_, _>) =
            all.arriving.clone().into_iter().partition(|(key, _)| all.unless_local.contains(key));
        self.arriving += &by_address("", &anywhere);
        // Only the kernel knows all of the node's addresses, such as one that keepalived has just moved here.
        self.arriving += &by_address("fib daddr type != { local, broadcast, anycast, multicast }", &unless_local);
        self.own += &by_address("", &all.shortcuts);
        // The node's own calls to an external IP are translated only if the node has that address. Otherwise a Service
        // could capture the node's calls to any host.
        self.own += &by_address("fib daddr type local", &anywhere);
        let node_ports = all.node_ports.iter().filter(|((family, ..), _)| *family == is_v4);
        let node_ports =
            node_ports.map(|((_, protocol, port), to)| (format!("{} . {port}", protocol.lower_case()), to));
        let is_for_us = format!("{ip} daddr != {loopback} fib daddr type local");
        self.node_ports += &dnat(&is_for_us, ip, "meta l4proto . th dport", node_ports);
    }

    /// Returns the DNAT chains. Their priority puts them ahead of the chains of kube-proxy and portmap.
    fn of(
        node: &str,
        node_interface: &NodeInterface,
        load_balancers: &[&KuryrLoadBalancerSpec],
        has_kube_proxy: bool,
    ) -> String {
        let all = translations(node, load_balancers, has_kube_proxy);
        let mut chains = Self::default();
        node_interface.subnets.iter().for_each(|subnet| chains.add_family(subnet.address.is_ipv4(), &all));
        let Self { arriving, own, node_ports } = chains;
        // With the hybrid plug, bridged packets pass these hooks too, before Neutron's firewall has filtered them. They
        // must not be translated at that point.
        let unbridged =
            if node_interface.kind == NodeInterfaceKind::Hybrid { "    iifname \"qbr*\" accept\n" } else { "" };
        format!(
            "  chain arriving {{
    type nat hook prerouting priority -105;
{unbridged}{arriving}    jump node_ports
  }}
  chain own {{
    type nat hook output priority -105;
{own}    jump node_ports
  }}
  chain node_ports {{
{node_ports}  }}"
        )
    }
}

/// Returns nft's two names for the address's family: the one for a header, and the one for `meta nfproto`.
fn family_of(address: &IpAddr) -> (&'static str, &'static str) {
    if address.is_ipv4() { ("ip", "ipv4") } else { ("ip6", "ipv6") }
}

/// Like [`ruleset`], for a nested node whose VM's interface has the link index `parent`. It filters nothing, because
/// the VM's own security groups protect the node.
pub fn nested_ruleset(
    node: &str,
    node_interface: &NodeInterface,
    load_balancers: &[&KuryrLoadBalancerSpec],
    has_kube_proxy: bool,
    parent: u32,
) -> String {
    let rules = |NodeInterfaceSubnet { address, forwarding_address, .. }: &NodeInterfaceSubnet| {
        let (ip, family) = family_of(address);
        format!(
            "    oif {parent} {ip} saddr {forwarding_address} snat {ip} to {address}\n    \
             oif {parent} meta nfproto {family} ct status dnat fib saddr type != local snat {ip} to {forwarding_address}\n"
        )
    };
    let removal = removal();
    let sources = String::from_iter(node_interface.subnets.iter().map(rules));
    let translating = Chains::of(node, node_interface, load_balancers, has_kube_proxy);
    format!(
        "{removal}table {TABLE} {{
{translating}
  chain sources {{
    type nat hook postrouting priority 95;
{sources}  }}
}}
"
    )
}

/// Returns an nft script that replaces the table in one transaction. Everything that leaves through the node's port
/// gets one of the port's addresses as its source, because port security would drop it otherwise.
pub fn ruleset(
    node: &str,
    node_interface: &NodeInterface,
    load_balancers: &[&KuryrLoadBalancerSpec],
    has_kube_proxy: bool,
) -> String {
    let rules = |NodeInterfaceSubnet { address, forwarding_address, .. }: &NodeInterfaceSubnet| {
        let (ip, family) = family_of(address);
        format!(
            "    oifname {LINK} meta nfproto {family} fib saddr type local snat {ip} to {address}\n    \
             oifname {LINK} meta nfproto {family} snat {ip} to {forwarding_address}\n    \
             oifname != lo {ip} saddr {address} ct status dnat masquerade\n"
        )
    };
    let sources = String::from_iter(node_interface.subnets.iter().map(rules));
    let translating = Chains::of(node, node_interface, load_balancers, has_kube_proxy);
    let turn_back =
        if node_interface.kube_proxy { format!("iifname {LINK} oifname {LINK} accept") } else { String::new() };
    let removal = removal();
    let came_in = format!("ct mark & {REPLY_MARK:#x} != 0");
    let mark_reply = format!("ct direction reply {came_in} meta mark set meta mark | {REPLY_MARK:#x}");
    format!(
        "{removal}table {TABLE} {{
{translating}
  chain sources {{
    type nat hook postrouting priority 95;
{sources}    {came_in} oifname != lo ct status dnat masquerade
  }}
  chain mark_forwarded {{
    type filter hook prerouting priority -150;
    iifname {LINK} ct state new ct mark set ct mark | {REPLY_MARK:#x}
    {mark_reply}
  }}
  chain mark_own {{
    type route hook output priority -150;
    {mark_reply}
  }}
  chain unmark {{
    type filter hook postrouting priority 110;
    oifname {LINK} meta mark set 0 comment \"Open vSwitch would pass the mark on to its tunnel packet\"
  }}
  chain guard_node {{
    type filter hook input priority 0;
    iifname != {LINK} accept
    ct state established,related accept
    ct status dnat accept
    meta l4proto {{ icmp, ipv6-icmp }} accept
    drop
  }}
  chain guard_forwarding {{
    type filter hook forward priority 0;
    iifname != {LINK} oifname != {LINK} accept
    ct state established,related accept
    ct status dnat accept
    {turn_back}
    drop
  }}
}}
"
    )
}

/// Returns an nft script that deletes the table, and that also succeeds if the table does not exist.
pub fn removal() -> String {
    format!("add table {TABLE}\ndelete table {TABLE}\n")
}
