//! Lists the frontends of all Services, each with its backends. A frontend is one port of one cluster IP.
//!
//! The backends come from the Service's selector, and not from the EndpointSlices that Kubernetes derives from it. So a
//! pod counts before it is ready, and a rollout or a failed probe changes no rule.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::net::IpAddr;

use super::Snapshot;
use super::index::{Index, selects_namespace};
use crate::api::labels::Labels;
use crate::api::namespace::Namespace;
use crate::api::network_policy::{Peer, PolicyPort, PolicyRule, PortName};
use crate::api::pod::Pod;
use crate::api::service::{EndpointSlice, Protocol, Service, ServicePort};

pub struct Frontend<'a> {
    pub service: &'a Service,
    pub address: IpAddr,
    pub port: &'a ServicePort,
    pub backends: Vec<Backend<'a>>,
}

pub struct Backend<'a> {
    /// This is `None` until the pod has an address.
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
    /// The namespace and labels that a peer's selectors are matched against. It is `None` for a host-network pod, and
    /// for a backend that is not a pod.
    pub identity: Option<(&'a Namespace, &'a Labels)>,
    pub pod: Option<&'a Pod>,
}

impl<'a> Backend<'a> {
    pub fn outside(address: IpAddr, protocol: Protocol, port: u16) -> Self {
        Self { address: Some(address), protocol, port, identity: None, pod: None }
    }

    pub fn of_pod(pod: &'a Pod, address: Option<IpAddr>, protocol: Protocol, port: u16, index: &Index<'a>) -> Self {
        let pod = Some(pod).filter(|pod| !pod.spec.host_network);
        let identity = pod.and_then(|pod| Some((index.namespace(pod.namespace())?, &pod.labels)));
        Self { address, protocol, port, identity, pod }
    }

    pub fn listens_on(&self, rule: &PolicyRule) -> bool {
        rule.ports.iter().any(|port| match port {
            PolicyPort::Numbered(ports) => ports.contains(self.protocol, self.port),
            PolicyPort::Named(name) => {
                name.protocol == self.protocol && self.pod.is_some_and(|pod| pod.port(name) == Some(self.port))
            }
        })
    }

    /// Returns `None` if the answer depends on the backend's address, and it has none yet.
    pub fn is_allowed_by(&self, egress: &[PolicyRule]) -> Option<bool> {
        let mut verdict = Some(false);
        for peer in egress.iter().filter(|rule| self.listens_on(rule)).flat_map(|rule| &rule.peers) {
            match (peer, self.address, self.identity) {
                (Peer::Any, ..) => return Some(true),
                (Peer::Block(block), Some(address), _) if block.contains(&address) => return Some(true),
                (Peer::Block(_), None, _) => verdict = None,
                (Peer::Pods { pods, .. }, _, Some((namespace, labels)))
                    if selects_namespace(peer, namespace) && pods.matches(labels) =>
                {
                    return Some(true);
                }
                _ => {}
            }
        }
        verdict
    }
}

pub struct Frontends<'a, 'i> {
    snapshot: &'a Snapshot,
    index: &'i Index<'a>,
    /// The frontends by the namespace of their backends. Those of a Service with manually managed EndpointSlices are
    /// under `None`, because their backends may be anywhere.
    all: OnceCell<HashMap<Option<&'a str>, Vec<Frontend<'a>>>>,
}

impl<'a, 'i> Frontends<'a, 'i> {
    pub fn new(snapshot: &'a Snapshot, index: &'i Index<'a>) -> Self {
        Self { snapshot, index, all: OnceCell::new() }
    }

    pub fn all(&self) -> impl Iterator<Item = &Frontend<'a>> {
        self.by_namespace().values().flatten()
    }

    /// Returns the frontends that may have a backend in one of these namespaces.
    pub fn with_backends_in(
        &self,
        namespaces: impl IntoIterator<Item = &'a str>,
    ) -> impl Iterator<Item = &Frontend<'a>> {
        namespaces
            .into_iter()
            .map(Some)
            .chain([None])
            .filter_map(|namespace| self.by_namespace().get(&namespace))
            .flatten()
    }

    fn by_namespace(&self) -> &HashMap<Option<&'a str>, Vec<Frontend<'a>>> {
        self.all.get_or_init(|| {
            let mut manual_slices = HashMap::<_, Vec<_>>::new();
            let mut all = HashMap::<_, Vec<_>>::new();
            for slice in self.snapshot.slices.iter().filter(|slice| !slice.follows_selector) {
                manual_slices.entry(slice.service.as_str()).or_default().push(&**slice);
            }
            for service in &self.snapshot.services {
                let slices = manual_slices.get(service.key().to_string().as_str()).map_or(&[][..], Vec::as_slice);
                let namespace = slices.is_empty().then(|| service.namespace());
                all.entry(namespace).or_default().extend(frontends_of(service, slices, self.index));
            }
            all
        })
    }
}

pub fn frontends_of<'a>(service: &'a Service, slices: &[&EndpointSlice], index: &Index<'a>) -> Vec<Frontend<'a>> {
    let spec = &service.spec;
    let mut frontends = Vec::new();
    let pods = index.labelled(service.namespace(), &spec.selector);
    for (&address, port) in spec.cluster_ips.iter().flat_map(|ip| spec.ports.iter().map(move |port| (ip, port))) {
        let protocol = port.protocol;
        let is_same_family = |other: &IpAddr| other.is_ipv4() == address.is_ipv4();
        let name = port.target_port.as_str().map(|name| PortName { protocol, name: name.into() });
        let number = port.target_port.as_u64().and_then(|number| number.try_into().ok()).unwrap_or(port.port);
        let selected = pods.iter().filter_map(|pod| {
            let number = name.as_ref().map_or(Some(number), |name| pod.port(name))?;
            Some(Backend::of_pod(
                pod,
                pod.status.addresses.iter().copied().find(is_same_family),
                protocol,
                number,
                index,
            ))
        });
        let mut backends: Vec<_> = selected.collect();
        for (slice, number) in slices.iter().filter_map(|slice| Some((slice, slice.number_of(port)?))) {
            backends.extend(slice.endpoints.iter().map(|it| it.address).filter(is_same_family).map(|address| {
                match index.pod_at(&address) {
                    Some(pod) => Backend::of_pod(pod, Some(address), protocol, number, index),
                    None => Backend::outside(address, protocol, number),
                }
            }));
        }
        // A placeholder with just the selector's labels stands in for the missing pods, so that no rule changes while a
        // Service's only pod is replaced.
        if backends.is_empty() && !spec.selector.is_empty() && name.is_none() {
            let identity = index.namespace(service.namespace()).map(|namespace| (namespace, &spec.selector));
            backends.push(Backend { address: None, protocol, port: number, identity, pod: None });
        }
        backends.shrink_to_fit();
        frontends.push(Frontend { service, address, port, backends });
    }
    frontends
}
