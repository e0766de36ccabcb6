//! Lets several Services have the same floating IP.
//!
//! A floating IP leads to one load balancer. So the Service that has it attached, the owner, gets listeners for the
//! ports of the others too. Each of those keeps its own load balancer for its cluster IP.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::desired::{DesiredListener, DesiredLoadBalancer};
use crate::api::event::{NO_FLOATING_IP, NOT_GRANTED};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::service::{Protocol, Service};
use crate::config::GrantList;
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::shared::plan::grants::{NamespaceGrants, grant_remedy};

/// A Service that has the address or asks for it, with its load balancer as it would be without the others.
pub struct Claim<'a> {
    pub service: &'a Service,
    pub kuryr_lb: Option<&'a KuryrLoadBalancer>,
    pub desired: DesiredLoadBalancer,
}

impl Claim<'_> {
    fn has_recorded(&self, address: IpAddr) -> bool {
        self.kuryr_lb.and_then(|it| it.status.public_ip.as_ref()).is_some_and(|ip| ip.ip_addr == address)
    }

    fn owns(&self, address: IpAddr) -> bool {
        self.kuryr_lb.and_then(KuryrLoadBalancer::own_floating_ip).is_some_and(|ip| ip.ip_addr == address)
    }

    fn asks_for(&self, address: IpAddr) -> bool {
        self.desired.floating_ip == FloatingIpSpec::Exactly(address)
    }

    /// Whether its clients use the address already, through another Service or through cloud-provider-openstack.
    fn uses(&self, address: IpAddr) -> bool {
        self.asks_for(address) && (self.has_recorded(address) || self.desired.is_moving_over)
    }

    fn goes_on_publishing(&self, address: IpAddr) -> bool {
        self.asks_for(address) || matches!(self.desired.floating_ip, FloatingIpSpec::Any(_) | FloatingIpSpec::Keep)
    }

    fn ports(&self) -> impl Iterator<Item = (Protocol, u16)> {
        self.desired.listeners.iter().map(|listener| (listener.protocol, listener.port))
    }
}

/// Returns a key that sorts the oldest Service first.
pub fn age(service: &Service) -> impl Ord + use<> {
    (service.metadata.creation_timestamp.clone(), service.key())
}

/// Returns the one of `others` that takes the address over from its owner. [`share`] then makes it the new owner.
pub fn successor<'a>(
    others: impl Iterator<Item = (&'a Service, &'a KuryrLoadBalancer)>,
    address: IpAddr,
) -> Option<&'a Service> {
    let sharing =
        others.filter(|(_, kuryr_lb)| kuryr_lb.status.is_shared && kuryr_lb.public_address() == Some(address));
    sharing.map(|(service, _)| service).min_by_key(|service| age(service))
}

/// Changes the plans of all Services that claim `address`, so that they share it.
pub fn share(claims: &mut [Claim<'_>], address: IpAddr, grants: &GrantList) {
    // A Service that uses the address already keeps its ports, also against an older one.
    claims.sort_by_cached_key(|it| (!it.has_recorded(address), !it.uses(address), age(it.service)));
    // Without an owner, each Service tries to attach the address, and Neutron lets only the first do so.
    let owner = claims.iter().position(|it| it.owns(address)).or_else(|| claims.iter().position(|it| it.uses(address)));
    let Some(owner) = owner else { return };
    claims[..=owner].rotate_right(1);
    let Some((owner, others)) = claims.split_first_mut() else { return };
    let mut taken = BTreeMap::from_iter(owner.ports().map(|port| (port, owner.service)));
    for other in others.iter_mut().filter(|other| other.asks_for(address)) {
        if let Some((reason, why)) = refusal(owner, other, &taken, address, grants) {
            other.desired.notices.add(reason, format!("The Service cannot share the floating IP {address}: {why}."));
            other.desired.floating_ip =
                if other.has_recorded(address) { FloatingIpSpec::None } else { FloatingIpSpec::Unchanged };
            continue;
        }
        taken.extend(other.ports().map(|port| (port, other.service)));
        if owner.goes_on_publishing(address) {
            owner.desired.listeners.extend(other.desired.listeners.iter().map(DesiredListener::for_ipv4));
        } else if owner.desired.floating_ip == FloatingIpSpec::Detached {
            let text =
                format!("The floating IP {address} is detached. The Events of {} say why.", name(owner.service, other));
            other.desired.notices.add(NO_FLOATING_IP, text);
        }
        let serves = |it: &&KuryrLoadBalancer| {
            let has = |listener: &DesiredListener| it.status.listeners.iter().any(|found| found.name == listener.name);
            it.public_address() == Some(address) && !it.status.is_shared && other.desired.listeners.iter().all(has)
        };
        let served = owner.kuryr_lb.filter(serves).and_then(|it| it.status.public_ip.clone());
        other.desired.floating_ip = served.map_or(FloatingIpSpec::Unchanged, FloatingIpSpec::Shared);
    }
}

/// Names a Service in an Event on another. A tenant does not learn the names in other namespaces.
fn name(service: &Service, reader: &Claim<'_>) -> String {
    match service.namespace() == reader.service.namespace() {
        true => format!("Service {}", service.key().name),
        false => "a Service of another namespace".into(),
    }
}

fn refusal(
    owner: &Claim<'_>,
    other: &Claim<'_>,
    taken: &BTreeMap<(Protocol, u16), &Service>,
    address: IpAddr,
    list: &GrantList,
) -> Option<(&'static str, String)> {
    let namespace = other.service.namespace();
    // A pattern grants free addresses. It is no permission to add ports to an address that another tenant uses.
    let is_granted = NamespaceGrants { list, namespace }.has_exactly(&address.to_string());
    if namespace != owner.service.namespace() && !is_granted && !other.has_recorded(address) {
        return Some((
            NOT_GRANTED,
            format!("another namespace has it. {}", grant_remedy(namespace, address, list.option)),
        ));
    }
    let owner_name = name(owner.service, other);
    let has_affinity = [owner, other].iter().any(|it| it.service.affinity_seconds().is_some());
    let why = match other.ports().find_map(|port| Some((port, taken.get(&port)?))) {
        Some(((protocol, port), user)) => {
            format!("{} has port {port}/{protocol} on it. Choose another port", name(user, other))
        }
        None if !owner.desired.provider.is_equivalent_to(&other.desired.provider.name) => {
            format!("{owner_name} has it on another provider. Delete this Service's KuryrLoadBalancer to rebuild it")
        }
        None if has_affinity && owner.desired.provider.is_ovn() => {
            format!("the OVN provider has one session affinity for all ports. Remove it here and from {owner_name}")
        }
        None => return None,
    };
    Some((NO_FLOATING_IP, why))
}
