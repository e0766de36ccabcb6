//! Keeps ingress policies working behind load balancers that hide the client's address. Each listener of a proxy is
//! limited to the clients that all of its backends admit, and a node must not hide a client that a backend would
//! refuse.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ipnet::IpNet;

use super::frontends::{Backend, Frontend, Frontends, frontends_of};
use super::index::Index;
use super::rules::sources;
use super::{AllowedClients, Environment, Snapshot};
use crate::api::ObjectKey;
use crate::api::network_policy::{NetworkPolicy, Peer};
use crate::api::neutron::Family;
use crate::api::prefixes::intersect;

/// The policies that isolate pods for ingress, by namespace.
struct IngressPolicies<'a>(HashMap<&'a str, Vec<&'a NetworkPolicy>>);

impl<'a> IngressPolicies<'a> {
    fn new(policies: &'a [Arc<NetworkPolicy>]) -> Self {
        let mut by_namespace = HashMap::<_, Vec<_>>::new();
        for policy in policies.iter().filter(|policy| policy.ingress.is_some()) {
            by_namespace.entry(policy.namespace()).or_default().push(&**policy);
        }
        Self(by_namespace)
    }

    /// Returns the peers that may call the backend, or `None` if it is not isolated.
    fn peers_of(&self, backend: &Backend<'_>) -> Option<BTreeSet<&'a Peer>> {
        let pod = backend.pod?;
        let mut isolating =
            self.0.get(pod.namespace())?.iter().filter(|it| it.selector.matches(&pod.labels)).peekable();
        isolating.peek()?;
        let rules = isolating.flat_map(|policy| policy.ingress_rules()).filter(|rule| backend.listens_on(rule));
        Some(rules.flat_map(|rule| &rule.peers).collect())
    }
}

/// Returns the Services of type LoadBalancer that have a backend which admits only some clients.
pub fn restricted_services<'a>(snapshot: &'a Snapshot, index: &Index<'a>) -> HashSet<ObjectKey> {
    let policies = IngressPolicies::new(&snapshot.policies);
    let is_restricted = |frontend: &Frontend<'_>| {
        let admits_anybody = |peer: &&Peer| match peer {
            Peer::Block(block) => block.is_everything() && block.contains(&frontend.address),
            other => matches!(other, Peer::Any),
        };
        frontend.backends.iter().filter_map(|it| policies.peers_of(it)).any(|peers| !peers.iter().any(admits_anybody))
    };
    // The backends of a Service without a selector always see their clients, whatever the policies say.
    let published = snapshot.services.iter().filter(|service| service.is_load_balancer());
    published.filter(|it| frontends_of(it, &[], index).iter().any(is_restricted)).map(|it| it.key()).collect()
}

pub fn allowed_clients(
    policies: &[Arc<NetworkPolicy>],
    index: &Index<'_>,
    frontends: &Frontends<'_, '_>,
    environment: &Environment,
) -> HashMap<ObjectKey, AllowedClients> {
    let policies = IngressPolicies::new(policies);
    let mut all = HashMap::<_, AllowedClients>::new();
    for frontend in frontends.all() {
        let isolated = frontend.backends.iter().filter_map(|backend| Some((policies.peers_of(backend)?, backend.pod?)));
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
            let addresses = environment.nodes.get(&***node).into_iter().flatten();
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
