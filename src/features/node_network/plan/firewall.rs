//! Generates the nftables table that protects the node from the pod network, and that gives everything which leaves
//! through the node's port one of the port's addresses.

use super::{FORWARDED_MARK, LINK, REPLY_MARK};
use crate::api::kuryr_node::{NodeInterface, NodeInterfaceSubnet};
use crate::api::nftables::{Table, family_of};
use crate::api::plug::{IPVLAN_LINK, MACVLAN_LINK};

pub const TABLE: &str = "kuryr";
const SOURCE_NAT: &str = "type nat hook postrouting priority 95";

/// Like [`table`], for a nested node whose VM's interface has the link index `parent`. It filters nothing, because the
/// VM's own security groups protect the node.
pub fn nested_table(node_interface: &NodeInterface, parent: u32) -> Table {
    let rules = |NodeInterfaceSubnet { address, forwarding_address, .. }: &NodeInterfaceSubnet| {
        let (ip, family) = family_of(*address);
        let forward =
            format!("meta nfproto {family} ct status dnat fib saddr type != local snat {ip} to {forwarding_address}");
        [
            format!("oif {parent} {ip} saddr {forwarding_address} snat {ip} to {address}"),
            format!("oif {parent} {forward}"),
            format!("oifname {MACVLAN_LINK} {forward}"),
            format!("oifname {IPVLAN_LINK} {forward}"),
        ]
    };
    let mut table = Table::default();
    table.add_chain("sources", SOURCE_NAT, node_interface.subnets.iter().flat_map(rules));
    table
}

pub fn table(node_interface: &NodeInterface) -> Table {
    // Port security would drop a packet with any other source.
    let sources =
        node_interface.subnets.iter().flat_map(|NodeInterfaceSubnet { address, forwarding_address, .. }| {
            let (ip, family) = family_of(*address);
            [
                format!("oifname {LINK} meta nfproto {family} fib saddr type local snat {ip} to {address}"),
                format!("oifname {LINK} meta nfproto {family} snat {ip} to {forwarding_address}"),
                format!("oifname != lo {ip} saddr {address} ct status dnat masquerade"),
            ]
        });
    let came_in = format!("ct mark & {REPLY_MARK:#x} != 0");
    let mark_request = format!("iifname {LINK} ct state new ct mark set ct mark | {REPLY_MARK:#x}");
    let mark_reply = format!("ct direction reply {came_in} meta mark set meta mark | {REPLY_MARK:#x}");
    let unmark =
        format!("oifname {LINK} meta mark set 0 comment \"Open vSwitch would pass the mark on to its tunnel packet\"");
    let guard = |elsewhere: String, more: Vec<String>| {
        let known = ["ct state established,related accept".into(), "ct status dnat accept".into()];
        [elsewhere].into_iter().chain(known).chain(more).chain(["drop".into()])
    };
    let ping = "meta l4proto { icmp, ipv6-icmp } accept".into();
    let turn_back = node_interface.kube_proxy.then(|| format!("iifname {LINK} oifname {LINK} accept"));
    let forwarded = turn_back.into_iter().chain([format!("ct mark & {FORWARDED_MARK:#x} != 0 accept")]).collect();

    let mut table = Table::default();
    table.add_chain(
        "sources",
        SOURCE_NAT,
        sources.chain([format!("{came_in} oifname != lo ct status dnat masquerade")]),
    );
    table.add_chain("mark_forwarded", "type filter hook prerouting priority -150", [mark_request, mark_reply.clone()]);
    table.add_chain("mark_own", "type route hook output priority -150", [mark_reply]);
    table.add_chain("unmark", "type filter hook postrouting priority 110", [unmark]);
    table.add_chain(
        "guard_node",
        "type filter hook input priority 0",
        guard(format!("iifname != {LINK} accept"), vec![ping]),
    );
    table.add_chain(
        "guard_forwarding",
        "type filter hook forward priority 0",
        guard(format!("iifname != {LINK} oifname != {LINK} accept"), forwarded),
    );
    table
}
