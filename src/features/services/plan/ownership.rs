//! Which load balancers and VIP ports are ours.

use crate::api::Id;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::mark::{ClusterId, Mark, Owner};
use crate::api::neutron::Port;
use crate::api::octavia::LoadBalancer;
use crate::api::service::Service;

/// The UID of the Service for which this cluster made the resource.
pub fn service_of(mark: Option<Mark>, cluster: &str) -> Option<String> {
    match mark? {
        Mark { cluster: marked, owner: Owner::Service(uid) } if marked == cluster => Some(uid),
        _ => None,
    }
}

/// The Python Kuryr left no mark, so an unmarked balancer goes with a record that names it and has its name.
pub fn goes_with(balancer: &LoadBalancer, uid: &str, record: Option<&KuryrLoadBalancer>, cluster: &ClusterId) -> bool {
    match balancer.mark() {
        None if cluster.is_copy => false,
        None => {
            record.is_some_and(|it| it.balancer_id() == Some(&balancer.id) && it.key().to_string() == balancer.name)
        }
        mark => service_of(mark, cluster).as_deref() == Some(uid),
    }
}

/// Of a balancer that was made for the Service with this UID: that Service is gone, or has another. It is from a create
/// call that was answered too late, or its record was removed by force.
pub fn is_orphan(balancer: &Id, uid: &str, service: Option<&Service>, record: Option<&KuryrLoadBalancer>) -> bool {
    match record.filter(|record| record.spec.service_uid == uid) {
        Some(record) => record.status.settled.is_some() && record.balancer_id() != Some(balancer),
        None => !service.is_some_and(|service| service.uid() == uid && service.needs_balancer()),
    }
}

/// The balancer for which Octavia made this port. It keeps the port when it then refuses the balancer.
pub fn balancer_of_vip_port(port: &Port) -> Option<Id> {
    let is_vip = ["ovn-lb-vip-", "octavia-lb-"].iter().any(|prefix| port.name.starts_with(prefix));
    let id = port.name.get(port.name.len().checked_sub(36)?..).filter(|_| is_vip && !port.is_active())?;
    id.parse().ok()
}
