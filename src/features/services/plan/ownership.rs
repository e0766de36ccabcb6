//! Decides which load balancers and VIP ports belong to this cluster's Services.

use crate::api::Id;
use crate::api::kuryr_cluster::LoadBalancerUse;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::mark::{ClusterId, Mark, Owner};
use crate::api::neutron::Port;
use crate::api::octavia::LoadBalancer;
use crate::api::service::Service;

/// Returns the UID of the Service in the mark, if this cluster created the resource for a Service.
pub fn service_of(mark: Option<Mark>, cluster: &str) -> Option<String> {
    match mark? {
        Mark { cluster: marked, owner: Owner::Service(uid) } if marked == cluster => Some(uid),
        _ => None,
    }
}

/// Whether the load balancer belongs to the Service with this UID. The Python Kuryr left no mark, so an unmarked load
/// balancer counts if the KuryrLoadBalancer has both its id and its name.
pub fn belongs_to_service(
    balancer: &LoadBalancer,
    uid: &str,
    kuryr_lb: Option<&KuryrLoadBalancer>,
    cluster: &ClusterId,
) -> bool {
    match balancer.mark() {
        None if cluster.is_copy => false,
        None => kuryr_lb
            .is_some_and(|it| it.load_balancer_id() == Some(&balancer.id) && it.key().to_string() == balancer.name),
        mark => service_of(mark, cluster).as_deref() == Some(uid),
    }
}

/// Whether a load balancer that was created for the Service with this UID is unused, because the Service is gone or has
/// another one. That happens when the reply to a create call came too late, or when someone removed the
/// KuryrLoadBalancer by force.
pub fn is_orphan(
    balancer: &Id,
    uid: &str,
    service: Option<&Service>,
    kuryr_lb: Option<&KuryrLoadBalancer>,
    usage: LoadBalancerUse,
) -> bool {
    match kuryr_lb.filter(|kuryr_lb| kuryr_lb.spec.service_uid == uid) {
        Some(kuryr_lb) => kuryr_lb.status.settled.is_some() && kuryr_lb.load_balancer_id() != Some(balancer),
        None => !service.is_some_and(|service| service.uid() == uid && service.needs_load_balancer(usage)),
    }
}

/// Returns the id of the load balancer for which Octavia created this port, if it is a VIP port that is not active.
/// Octavia leaves such a port behind when it goes on to reject the load balancer.
pub fn load_balancer_of_vip_port(port: &Port) -> Option<Id> {
    let is_vip = ["ovn-lb-vip-", "octavia-lb-"].iter().any(|prefix| port.name.starts_with(prefix));
    let id = port.name.get(port.name.len().checked_sub(36)?..).filter(|_| is_vip && !port.is_active())?;
    id.parse().ok()
}
