//! Avoids disrupting the load balancers that we take over from the Python Kuryr, whose Services have not changed.

use serde_json::json;

use super::desired::DesiredLoadBalancer;
use crate::api::digest;
use crate::api::event::NOT_HONOURED;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::octavia::LoadBalancer;
use crate::api::service::Service;
use crate::shared::floating_ip::plan::FloatingIpSpec;

/// Lets a Service keep the floating IP that it got from the Python Kuryr, which ignored `loadBalancerClass` and any
/// later change to `loadBalancerIP`. The Service keeps it until one of those fields changes again.
///
/// Returns the value for `adoptedFor` in the status of the KuryrLoadBalancer.
pub fn keep_floating_ip(
    desired: &mut DesiredLoadBalancer,
    service: &Service,
    kuryr_lb: Option<&KuryrLoadBalancer>,
) -> Option<String> {
    let spec = &service.spec;
    let kuryr_lb = kuryr_lb?;
    let address = kuryr_lb.status.public_ip.as_ref().filter(|_| service.is_load_balancer())?.ip_addr;
    let request_digest = digest(&json!([spec.load_balancer_ip, spec.load_balancer_class]));
    (kuryr_lb.spec.service_uid.is_empty() || kuryr_lb.status.adopted_for.as_ref() == Some(&request_digest))
        .then_some(())?;
    let needs_no_exception = matches!(desired.floating_ip, FloatingIpSpec::Any(_) | FloatingIpSpec::Keep)
        || desired.floating_ip.forbids_public_access();
    if !needs_no_exception && desired.floating_ip != FloatingIpSpec::Exactly(address) {
        desired.floating_ip = FloatingIpSpec::Keep;
        let text = format!(
            "The Service keeps the floating IP {address} from the Python Kuryr, which its fields would not give it. \
             To end that, change loadBalancerIP or the type."
        );
        desired.notices.add(NOT_HONOURED, text);
    }
    Some(request_digest)
}

/// Drops session affinity from the desired state of a load balancer that the Python Kuryr created. That version ignored
/// affinity, and on the OVN provider we could add it only by rebuilding the load balancer.
pub fn avoid_affinity_rebuild(desired: &mut DesiredLoadBalancer, balancer: &LoadBalancer) {
    let has_affinity = desired.listeners.iter().any(|listener| listener.persistence.is_some());
    if balancer.mark().is_none() && desired.provider.is_ovn() && has_affinity {
        desired.listeners.iter_mut().for_each(|listener| listener.persistence = None);
        let text = "sessionAffinity has no effect on a load balancer from the Python Kuryr. To have it rebuilt, with a \
                    short outage, delete the Service's KuryrLoadBalancer.";
        desired.notices.add(NOT_HONOURED, text);
    }
}
