//! Chooses the endpoints that a node sends a Service's traffic to, by the rules of kube-proxy.

use std::net::{IpAddr, SocketAddr};

use super::view::ClusterView;
use crate::api::service::{Endpoint, EndpointSlice, Hints, Service, ServicePort};

/// Each list is sorted.
pub struct Selection {
    /// The endpoints for the traffic policy `Cluster`.
    pub cluster: Vec<SocketAddr>,
    /// The endpoints for the traffic policy `Local`.
    pub local: Vec<SocketAddr>,
}

type Candidate<'a> = (SocketAddr, &'a Endpoint);

pub fn select(
    service: &Service,
    slices: &[&EndpointSlice],
    port: &ServicePort,
    family_of: IpAddr,
    view: &ClusterView,
) -> Selection {
    let mut all = Vec::new();
    for (slice, number) in slices.iter().filter_map(|slice| Some((slice, slice.number_of(port)?))) {
        let usable = slice
            .endpoints
            .iter()
            .filter(|it| it.address.is_ipv4() == family_of.is_ipv4() && view.may_call(service, it.address));
        all.extend(usable.map(|endpoint| (SocketAddr::from((endpoint.address, number)), endpoint)));
    }
    let ready = Vec::from_iter(all.iter().copied().filter(|(_, endpoint)| endpoint.is_ready));
    let draining = || all.iter().copied().filter(|(_, endpoint)| endpoint.is_draining);
    let is_local = |(_, endpoint): &Candidate<'_>| view.is_local(endpoint);
    let local = or_else(ready.iter().copied().filter(is_local).collect(), draining().filter(is_local));
    let near =
        hinted(&ready, |hints| &hints.nodes, &view.node).or_else(|| hinted(&ready, |hints| &hints.zones, &view.zone));
    Selection { cluster: or_else(near.unwrap_or(ready), draining()), local }
}

/// Returns the endpoints whose hints name `ours`. Hints count only if every endpoint has them, because the control plane
/// may be halfway through adding or removing them.
fn hinted<'a>(ready: &[Candidate<'a>], names: fn(&Hints) -> &Vec<String>, ours: &String) -> Option<Vec<Candidate<'a>>> {
    let mut near = Vec::new();
    for candidate @ (_, endpoint) in ready {
        let names = endpoint.hints.as_deref().map(names).filter(|names| !names.is_empty())?;
        near.extend(names.contains(ours).then_some(*candidate));
    }
    Some(near).filter(|near| !near.is_empty())
}

fn or_else<'a>(mut chosen: Vec<Candidate<'a>>, draining: impl Iterator<Item = Candidate<'a>>) -> Vec<SocketAddr> {
    if chosen.is_empty() {
        chosen.extend(draining);
    }
    distinct(chosen.iter().map(|(address, _)| *address))
}

/// An endpoint may be in two slices while it moves from one to the other.
pub fn distinct(addresses: impl Iterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let mut addresses = Vec::from_iter(addresses);
    addresses.sort_unstable();
    addresses.dedup();
    addresses.shrink_to_fit();
    addresses
}
