//! Ingress policies behind a balancer that hides its clients: its listeners admit whom all the backends would.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ipnet::IpNet;

use super::fronts::{Backend, Front, Fronts};
use super::index::Index;
use super::rules::sources;
use super::{Guards, Terrain};
use crate::model::ObjectKey;
use crate::model::neutron::Family;
use crate::model::policy::{NetworkPolicy, Peer};
use crate::plan::prefixes::intersect;

pub fn guards(
    policies: &[Arc<NetworkPolicy>],
    index: &Index<'_>,
    fronts: &Fronts<'_, '_>,
    terrain: &Terrain,
) -> HashMap<ObjectKey, Guards> {
    let mut by_namespace = HashMap::<_, Vec<_>>::new();
    for policy in policies.iter().filter(|policy| policy.ingress.is_some()) {
        by_namespace.entry(policy.namespace()).or_default().push(&**policy);
    }
    let mut all = HashMap::<_, Guards>::new();
    for front in fronts.all() {
        let peers_of = |backend: &Backend<'_>| {
            let pod = backend.pod?;
            let mut isolating =
                by_namespace.get(pod.namespace())?.iter().filter(|it| it.selector.matches(&pod.labels)).peekable();
            isolating.peek()?;
            let rules = isolating.flat_map(|policy| policy.ingress_rules()).filter(|rule| backend.listens_on(rule));
            Some(rules.flat_map(|rule| &rule.peers).collect::<BTreeSet<_>>())
        };
        let isolated = front.backends.iter().filter_map(|backend| Some((peers_of(backend)?, backend.pod?)));
        let (demands, nodes): (BTreeSet<_>, BTreeSet<_>) =
            isolated.map(|(peers, pod)| (peers, &pod.spec.node_name)).unzip();
        let everything = BTreeSet::from([Family::of(front.address).everything()]);
        let mut admitted =
            demands.iter().fold(everything, |so_far, peers| intersect(&so_far, &clients(front, peers, index, terrain)));
        // A pod admits only its own node, and the balancer may pick any backend.
        if let Some(node) = nodes.first().filter(|_| nodes.len() == 1) {
            admitted.extend(terrain.nodes.get(*node).into_iter().flatten());
        }
        let guard = all.entry(front.service.key()).or_default().entry((front.port.protocol, front.port.port));
        guard.or_default().extend(IpNet::aggregate(&Vec::from_iter(admitted)));
    }
    all.retain(|_, guards| {
        guards.retain(|_, admitted| admitted.iter().any(|prefix| prefix.prefix_len() > 0));
        !guards.is_empty()
    });
    all
}

/// Never empty, which Octavia would read as all: the cluster IP is there, and calls nobody.
fn clients(front: &Front<'_>, peers: &BTreeSet<&Peer>, index: &Index<'_>, terrain: &Terrain) -> BTreeSet<IpNet> {
    let mut clients = BTreeSet::from([front.address.into()]);
    if let [only] = front.backends.as_slice() {
        clients.extend(only.address.map(IpNet::from));
    }
    for peer in peers {
        clients.extend(sources(peer, terrain));
        if matches!(peer, Peer::Pods { .. }) {
            clients.extend(index.pods_of(peer).flat_map(|pod| pod.status.addresses.iter().copied().map(IpNet::from)));
        }
    }
    clients
}
