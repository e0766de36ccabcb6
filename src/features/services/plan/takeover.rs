//! What the Python Kuryr's balancers are spared, since their Services have asked for no change.

use serde_json::json;

use super::wanted::Wanted;
use crate::api::digest;
use crate::api::event::NOT_HONOURED;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::octavia::LoadBalancer;
use crate::api::service::Service;
use crate::shared::floating_ip::plan::FloatingIpSpec;

/// That Kuryr ignored `loadBalancerClass`, and a `loadBalancerIP` that was changed later. Its floating IP stays until
/// the Service asks for something else. Returns the record's `adoptedFor`.
pub fn keep_floating_ip(wanted: &mut Wanted, service: &Service, record: Option<&KuryrLoadBalancer>) -> Option<String> {
    let spec = &service.spec;
    let record = record?;
    let address = record.status.public_ip.as_ref().filter(|_| spec.r#type == "LoadBalancer")?.ip_addr;
    let asked = digest(&json!([spec.load_balancer_ip, spec.load_balancer_class]));
    (record.spec.service_uid.is_empty() || record.status.adopted_for.as_ref() == Some(&asked)).then_some(())?;
    let stands =
        matches!(wanted.floating_ip, FloatingIpSpec::Any(_) | FloatingIpSpec::Keep) || wanted.floating_ip.closes();
    if !stands && wanted.floating_ip != FloatingIpSpec::Exactly(address) {
        wanted.floating_ip = FloatingIpSpec::Keep;
        let text = format!(
            "The Service keeps the floating IP {address} from the Python Kuryr, which its fields would not give it. \
             To end that, change loadBalancerIP or the type."
        );
        wanted.notices.add(NOT_HONOURED, text);
    }
    Some(asked)
}

/// That Kuryr ignored affinity, and the OVN provider could add it only by a rebuild.
pub fn spare_rebuild(wanted: &mut Wanted, balancer: &LoadBalancer) {
    if balancer.mark().is_none() && wanted.provider.is_ovn() && wanted.persistence.take().is_some() {
        let text = "sessionAffinity has no effect on a load balancer from the Python Kuryr. To have it rebuilt, with a \
                    short outage, delete the Service's KuryrLoadBalancer.";
        wanted.notices.add(NOT_HONOURED, text);
    }
}
