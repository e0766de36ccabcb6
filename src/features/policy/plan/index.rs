//! Indexes the cluster's pods by namespace, label and address, for the planner's lookups.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::net::IpAddr;

use super::Snapshot;
use crate::api::Object;
use crate::api::kuryr_port::KuryrPort;
use crate::api::labels::Labels;
use crate::api::namespace::Namespace;
use crate::api::network_policy::{Namespaces, NetworkPolicy, Peer};
use crate::api::pod::Pod;

/// Whether pods of this namespace can match the peer.
pub fn selects_namespace(peer: &Peer, namespace: &Namespace) -> bool {
    match peer {
        Peer::Pods { namespaces: Namespaces::One(name), .. } => name == namespace.name(),
        Peer::Pods { namespaces: Namespaces::Matching(selector), .. } => selector.matches(&namespace.labels),
        Peer::Any | Peer::Block(_) => true,
    }
}

/// Whether the pod matches the peer. The caller must have checked [`selects_namespace`].
pub fn selects_pod(peer: &Peer, pod: &Pod) -> bool {
    match peer {
        Peer::Any => true,
        Peer::Pods { pods, .. } => pods.matches(&pod.labels),
        Peer::Block(block) => pod.status.addresses.iter().any(|address| block.contains(address)),
    }
}

pub struct Index<'a> {
    snapshot: &'a Snapshot,
    namespaces: HashMap<&'a str, &'a Namespace>,
    /// These are built on first use, because most policies need none of them and each takes milliseconds in a large
    /// cluster.
    by_namespace: OnceCell<HashMap<&'a str, Vec<&'a Pod>>>,
    by_label: OnceCell<HashMap<(&'a str, &'a str), Vec<&'a Pod>>>,
    by_address: OnceCell<HashMap<IpAddr, &'a Pod>>,
    kuryr_ports: OnceCell<HashMap<(&'a str, &'a str), &'a KuryrPort>>,
}

impl<'a> Index<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let namespaces = snapshot.namespaces.iter().map(|namespace| (namespace.name(), &**namespace)).collect();
        let (by_namespace, by_label, by_address, kuryr_ports) = Default::default();
        Self { snapshot, namespaces, by_namespace, by_label, by_address, kuryr_ports }
    }

    fn unfinished(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.snapshot.pods.iter().map(|pod| &**pod).filter(|pod| !pod.is_finished())
    }

    pub fn namespace(&self, name: &str) -> Option<&'a Namespace> {
        self.namespaces.get(name).copied()
    }

    pub fn namespaces_of(&self, peer: &Peer) -> Vec<&'a Namespace> {
        match peer {
            Peer::Pods { namespaces: Namespaces::One(name), .. } => Vec::from_iter(self.namespace(name)),
            _ => self.namespaces.values().copied().filter(|namespace| selects_namespace(peer, namespace)).collect(),
        }
    }

    /// Returns the namespace's unfinished pods that have a Neutron port or need one.
    pub fn pods_in(&self, namespace: &str) -> &[&'a Pod] {
        let all = self.by_namespace.get_or_init(|| {
            let mut all = HashMap::<_, Vec<_>>::new();
            self.unfinished()
                .filter(|pod| pod.needs_port())
                .for_each(|pod| all.entry(pod.namespace()).or_default().push(pod));
            all
        });
        all.get(namespace).map_or(&[], Vec::as_slice)
    }

    pub fn selected_by(&self, policy: &NetworkPolicy) -> impl Iterator<Item = &'a Pod> {
        self.pods_in(policy.namespace()).iter().copied().filter(|pod| policy.selector.matches(&pod.labels))
    }

    pub fn pods_of(&self, peer: &Peer) -> impl Iterator<Item = &'a Pod> {
        let pods = self.namespaces_of(peer).into_iter().flat_map(|namespace| self.pods_in(namespace.name()));
        pods.copied().filter(|pod| selects_pod(peer, pod))
    }

    /// Returns the pods that a Service's selector matches, including host-network pods. An empty selector matches none.
    pub fn labelled(&self, namespace: &'a str, selector: &'a Labels) -> Vec<&'a Pod> {
        let all = self.by_label.get_or_init(|| {
            let mut all = HashMap::<_, Vec<_>>::new();
            for pod in self.unfinished() {
                pod.labels.pairs().for_each(|pair| all.entry((pod.namespace(), pair)).or_default().push(pod));
            }
            all
        });
        let lists = selector.pairs().map(|pair| all.get(&(namespace, pair)).map_or(&[][..], Vec::as_slice));
        let shortest = lists.min_by_key(|pods| pods.len()).unwrap_or_default();
        shortest.iter().copied().filter(|pod| pod.labels.includes(selector)).collect()
    }

    /// Returns the pod's KuryrPort, if that names a port.
    pub fn kuryr_port_of(&self, pod: &Pod) -> Option<&'a KuryrPort> {
        let all = self.kuryr_ports.get_or_init(|| {
            let with_ports = self.snapshot.kuryr_ports.iter().filter(|it| !it.status.vifs.is_empty());
            with_ports.map(|it| (it.names(), &**it)).collect()
        });
        all.get(&pod.names()).copied()
    }

    pub fn pod_at(&self, address: &IpAddr) -> Option<&'a Pod> {
        let all = self.by_address.get_or_init(|| {
            let pods = self.unfinished().filter(|pod| pod.needs_port());
            pods.flat_map(|pod| pod.status.addresses.iter().map(move |address| (*address, pod))).collect()
        });
        all.get(address).copied()
    }
}
