//! Turns a pod's temporary filter into the nftables table for its network namespace.

use std::time::Duration;

use ipnet::IpNet;

use crate::api::nftables::{Table, family_of};
use crate::api::temporary_filter::{FilterRule, PortRange, TemporaryFilter};

pub const FILTER_TABLE: &str = "kuryr_temporary_filter";
/// The table stops filtering this long after it was written. So a daemon that is stopped, or replaced by an older one,
/// cannot leave a pod behind a filter that nobody updates.
pub const FILTER_LIFETIME: Duration = Duration::from_secs(60);

/// The packets that begin a connection. Connection tracking starts only with this table, so it would take the reply to
/// an earlier request for a new connection. A UDP packet therefore counts only if it goes from a port that Linux gives
/// to clients to one that it does not.
const FIRST_PACKETS: [&str; 3] =
    ["tcp flags & (syn | ack) == syn", "sctp vtag 0", "udp sport >= 32768 udp dport < 32768 ct state new"];

/// `interface` is the index of the pod's link to its Neutron port.
pub fn filter_table(filter: &TemporaryFilter, interface: u32) -> Table {
    let mut table = Table::default();
    let expiring = format!("type nf_proto; timeout {}s; elements = {{ ipv4, ipv6 }}", FILTER_LIFETIME.as_secs());
    table.sets.insert("filtered".into(), expiring);
    // The priorities keep both chains outside a sidecar's NAT, so that they see the same addresses as Neutron.
    for (name, hook, link, peer, rules) in [
        ("arriving", "type filter hook prerouting priority -150", "iif", "saddr", &filter.ingress),
        ("leaving", "type filter hook postrouting priority 150", "oif", "daddr", &filter.egress),
    ] {
        let Some(rules) = rules else { continue };
        let verdicts = format!("new_{name}");
        let is_new = |first| format!("{link} {interface} {first} goto {verdicts}");
        table.add_chain(name, hook, FIRST_PACKETS.map(is_new));
        let allowed = rules.iter().flat_map(|rule| accepting(rule, peer));
        table.add_chain(&verdicts, "", allowed.chain(["meta nfproto @filtered drop".into()]));
    }
    table
}

/// Returns one rule for each address family that has peers. `peer` is nft's name for the peer's address in a packet.
fn accepting(rule: &FilterRule, peer: &str) -> Vec<String> {
    let ports = rule.ports.map_or_else(String::new, |PortRange { protocol, first, last }| {
        format!(" {} dport {first}-{last}", protocol.lower_case())
    });
    let (v4, v6): (Vec<_>, Vec<_>) = IpNet::aggregate(&rule.peers).into_iter().partition(|it| it.addr().is_ipv4());
    let of_family = |peers: Vec<IpNet>| {
        let (header, _) = family_of(peers.first()?.addr());
        let peers = Vec::from_iter(peers.iter().map(ToString::to_string)).join(", ");
        Some(format!("{header} {peer} {{ {peers} }}{ports} accept"))
    };
    [v4, v6].into_iter().filter_map(of_family).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    #[test]
    fn only_an_isolated_direction_is_filtered_and_each_family_has_its_own_rule() {
        let web = json!({"protocol": "TCP", "first": 80, "last": 81});
        let rules = json!([{"peers": ["10.0.0.0/8", "10.1.0.1/32", "fd00::1/128"], "ports": web}, {"peers": []}]);
        let table = filter_table(&from(json!({"egress": rules})), 7);
        assert!(table.chains.keys().eq(["leaving", "new_leaving"]));
        assert!(table.chains["leaving"].rules.iter().all(|rule| rule.starts_with("oif 7 ")));
        let expected = [
            "ip daddr { 10.0.0.0/8 } tcp dport 80-81 accept",
            "ip6 daddr { fd00::1/128 } tcp dport 80-81 accept",
            "meta nfproto @filtered drop",
        ];
        assert_eq!(table.chains["new_leaving"].rules, expected);
    }
}
