//! Decides which UDP clients must choose a backend again when a node's translations change.
//!
//! The kernel translates every packet of a connection as it did the first one, and the socket hooks translate a
//! connected socket only once. A UDP client that keeps its socket would never notice that a backend came or went.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::nftables::Destination;
use crate::api::frontend::{Change, Frontend, FrontendKey, Scope};
use crate::api::service::Protocol;
use crate::api::udp_flows::{Connection, StalePeers};

/// The backends of each UDP entry in the node's nftables table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UdpTargets(BTreeMap<Destination, Vec<SocketAddr>>);

impl UdpTargets {
    pub(super) fn add(&mut self, destination: Destination, backends: Vec<SocketAddr>) {
        self.0.insert(destination, backends);
    }

    fn backends(&self, sent_to: SocketAddr, own_addresses: &[IpAddr]) -> Option<&Vec<SocketAddr>> {
        let by_owner = match own_addresses.contains(&sent_to.ip()) {
            true if sent_to.ip().is_loopback() => return None,
            true => Destination::NodePort { is_ipv4: sent_to.is_ipv4(), port: sent_to.port() },
            false => Destination::ForeignAddress(sent_to),
        };
        [Destination::Address(sent_to), Destination::ClusterIp(sent_to), by_owner].iter().find_map(|it| self.0.get(it))
    }

    /// Whether the change from `before` to these translations makes the connection stale. A connection that already
    /// goes to a right backend is kept, because deleting it would lose the reply that it is waiting for.
    pub fn makes_stale(&self, before: &Self, connection: Connection, own_addresses: &[IpAddr]) -> bool {
        match [before, self].map(|targets| targets.backends(connection.sent_to, own_addresses)) {
            [old, new] if old == new => false,
            [_, Some(new)] => !new.contains(&connection.answered_by),
            [old, None] => old.is_some_and(|old| old.contains(&connection.answered_by)),
        }
    }
}

/// Notes the peers of the connected sockets that a change of the Service table concerns.
pub fn note_change(stale: &mut StalePeers, Change { key, old, new }: &Change, nodes: &BTreeSet<IpAddr>) {
    match old {
        _ if key.protocol != Protocol::Udp => {}
        None => note_frontend(stale, key, nodes),
        Some(Frontend { backends, .. }) => {
            let staying = BTreeSet::from_iter(new.iter().flat_map(|it| &it.backends));
            stale.backends.extend(backends.iter().filter(|backend| !staying.contains(backend)));
        }
    }
}

/// Notes that sockets may have been connected to this frontend before the hooks knew of it.
pub fn note_frontend(stale: &mut StalePeers, key: &FrontendKey, nodes: &BTreeSet<IpAddr>) {
    match key.scope {
        _ if key.protocol != Protocol::Udp => {}
        Scope::NodePort => stale.frontends.extend(nodes.iter().map(|node| SocketAddr::new(*node, key.address.port()))),
        _ => drop(stale.frontends.insert(key.address)),
    }
}
