//! Enforces ingress policies on load balancers that hide the client's address. Each listener's `allowed_cidrs` is
//! limited to the clients that all of its backends admit.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ipnet::IpNet;

use super::frontends::{Backend, Frontend, Frontends};
use super::index::Index;
use super::rules::sources;
use super::{AllowedClients, Environment};
use crate::api::ObjectKey;
use crate::api::network_policy::{NetworkPolicy, Peer};
use crate::api::neutron::Family;
use crate::api::prefixes::intersect;

pub fn allowed_clients(
    policies: &[Arc<NetworkPolicy>],
    index: &Index<'_>,
    frontends: &Frontends<'_, '_>,
    environment: &Environment,
) -> HashMap<ObjectKey, AllowedClients> {
    let mut by_namespace = HashMap::<_, Vec<_>>::new();
    for policy in policies.iter().filter(|policy| policy.ingress.is_some()) {
        by_namespace.entry(policy.namespace()).or_default().push(&**policy);
    }
    let mut all = HashMap::<_, AllowedClients>::new();
    for frontend in frontends.all() {
        let peers_of = |backend: &Backend<'_>| {
            let pod = backend.pod?;
            let mut isolating =
                by_namespace.get(pod.namespace())?.iter().filter(|it| it.selector.matches(&pod.labels)).peekable();
            isolating.peek()?;
            let rules = isolating.flat_map(|policy| policy.ingress_rules()).filter(|rule| backend.listens_on(rule));
            Some(rules.flat_map(|rule| &rule.peers).collect::<BTreeSet<_>>())
        };
        let isolated = frontend.backends.iter().filter_map(|backend| Some((peers_of(backend)?, backend.pod?)));
        let (peer_sets, nodes): (BTreeSet<_>, BTreeSet<_>) =
            isolated.map(|(peers, pod)| (peers, &pod.spec.node_name)).unzip();
        let everything = BTreeSet::from([Family::of(frontend.address).all_addresses()]);
        let mut admitted = peer_sets
            .iter()
            .fold(everything, |so_far, peers| intersect(&so_far, &clients(frontend, peers, index, environment)));
        // A pod always admits its own node, but no other. The load balancer may pick any backend, so a node is admitted
        // only if all isolated backends run on it.
        if let Some(node) = nodes.first().filter(|_| nodes.len() == 1) {
            // Octavia refuses a range of a family in which the load balancer has no address.
            let addresses = environment.nodes.get(*node).into_iter().flatten();
            admitted.extend(addresses.filter(|range| Family::of(range.addr()) == Family::of(frontend.address)));
        }
        let listener =
            all.entry(frontend.service.key()).or_default().entry((frontend.port.protocol, frontend.port.port));
        listener.or_default().extend(IpNet::aggregate(&Vec::from_iter(admitted)));
    }
    all.retain(|_, listeners| {
        listeners.retain(|_, admitted| admitted.iter().any(|prefix| prefix.prefix_len() > 0));
        !listeners.is_empty()
    });
    all
}

/// Returns the clients that `peers` admit. Octavia reads an empty list as "allow all", so the result always includes
/// the cluster IP, which is never a client.
fn clients(
    frontend: &Frontend<'_>,
    peers: &BTreeSet<&Peer>,
    index: &Index<'_>,
    environment: &Environment,
) -> BTreeSet<IpNet> {
    let mut clients = BTreeSet::from([frontend.address.into()]);
    if let [only] = frontend.backends.as_slice() {
        clients.extend(only.address.map(IpNet::from));
    }
    for peer in peers {
        clients.extend(sources(peer, environment));
        if matches!(peer, Peer::Pods { .. }) {
            clients.extend(index.pods_of(peer).flat_map(|pod| pod.status.addresses.iter().copied().map(IpNet::from)));
        }
    }
    clients
}
