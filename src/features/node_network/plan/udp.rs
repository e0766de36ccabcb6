//! Decides which tracked UDP connections a node must delete when its translations change.
//!
//! The kernel translates every packet of a connection as it did the first one. A UDP client that keeps its source port
//! never starts a new connection, so it would never notice that a translation was added, changed or removed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::firewall::translations;
use crate::api::kuryr_load_balancer::KuryrLoadBalancerSpec;
use crate::api::service::Protocol;
use crate::api::udp_flows::Connection;

/// The UDP translations in the node's nftables table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UdpTargets {
    by_address: BTreeMap<SocketAddr, SocketAddr>,
    /// The keys of `by_address` that apply only if the address is not the node's own.
    unless_local: BTreeSet<SocketAddr>,
    /// The key is whether the address is IPv4, and the NodePort.
    by_node_port: BTreeMap<(bool, u16), SocketAddr>,
}

impl UdpTargets {
    pub fn of(node: &str, load_balancers: &[&KuryrLoadBalancerSpec], has_kube_proxy: bool) -> Self {
        let all = translations(node, load_balancers, has_kube_proxy);
        let by_address = all.arriving.into_iter().chain(all.shortcuts).filter(|((_, it, _), _)| *it == Protocol::Udp);
        let by_node_port = all.node_ports.into_iter().filter(|((_, it, _), _)| *it == Protocol::Udp);
        let unless_local = all.unless_local.into_iter().filter(|(_, it, _)| *it == Protocol::Udp);
        Self {
            unless_local: unless_local.map(|(address, _, port)| (address, port).into()).collect(),
            by_address: by_address.map(|((address, _, port), to)| ((address, port).into(), to)).collect(),
            by_node_port: by_node_port.map(|((is_v4, _, port), to)| ((is_v4, port), to)).collect(),
        }
    }

    fn target(&self, sent_to: SocketAddr, own_addresses: &[IpAddr]) -> Option<SocketAddr> {
        let is_local = || own_addresses.contains(&sent_to.ip());
        let of_address =
            self.by_address.get(&sent_to).filter(|_| !(self.unless_local.contains(&sent_to) && is_local()));
        let of_node_port = self.by_node_port.get(&(sent_to.is_ipv4(), sent_to.port()));
        of_address.or(of_node_port.filter(|_| is_local() && !sent_to.ip().is_loopback())).copied()
    }

    /// Whether the change from `before` to these translations makes the connection stale. A connection that already
    /// goes to the right target is kept, because deleting it would lose the reply that it is waiting for.
    pub fn makes_stale(&self, before: &Self, connection: Connection, own_addresses: &[IpAddr]) -> bool {
        let [old, new] = [before, self].map(|targets| targets.target(connection.sent_to, own_addresses));
        let actual = Some(connection.answered_by);
        old != new && if new.is_some() { actual != new } else { actual == old }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    fn targets(cluster_ip: &str, protocol: &str) -> UdpTargets {
        let ports = json!([{"port": 53, "protocol": protocol, "targetPort": "53", "nodePort": 30053}]);
        // The second address is the node's own, and the Service has no grant for it.
        let external = ["198.51.100.9", "192.0.2.11"];
        let spec = from(json!({"clusterIPs": [cluster_ip], "externalIPs": external, "ports": ports}));
        UdpTargets::of("node1", &[&spec], false)
    }

    fn is_stale(before: &UdpTargets, now: &UdpTargets, sent_to: &str, answered_by: &str) -> bool {
        let connection = Connection { sent_to: sent_to.parse().unwrap(), answered_by: answered_by.parse().unwrap() };
        now.makes_stale(before, connection, &[[192, 0, 2, 11].into(), [127, 0, 0, 1].into()])
    }

    #[test]
    fn a_new_service_makes_only_the_connections_stale_that_called_it_too_early() {
        let none = UdpTargets::default();
        let udp = targets("10.96.0.7", "UDP");
        let becomes_stale = |address| is_stale(&none, &udp, address, address);
        assert!(becomes_stale("192.0.2.11:30053") && becomes_stale("198.51.100.9:53"));
        assert!(
            !becomes_stale("192.0.2.12:30053") && !becomes_stale("127.0.0.1:30053") && !becomes_stale("192.0.2.11:53")
        );
        assert!(!is_stale(&none, &udp, "192.0.2.11:30053", "10.96.0.7:53"));
        assert!(!is_stale(&udp, &udp, "198.51.100.9:53", "198.51.100.9:53"));
        assert_eq!(targets("10.96.0.7", "TCP"), none);
    }

    #[test]
    fn a_translation_that_changes_or_goes_takes_its_connections_with_it() {
        let none = UdpTargets::default();
        let old = targets("10.96.0.7", "UDP");
        let new = targets("10.96.0.8", "UDP");
        assert!(is_stale(&old, &new, "192.0.2.11:30053", "10.96.0.7:53"));
        assert!(is_stale(&old, &none, "192.0.2.11:30053", "10.96.0.7:53"));
        assert!(!is_stale(&old, &none, "192.0.2.11:30053", "10.244.0.5:53"), "kube-proxy has translated it");
    }
}
