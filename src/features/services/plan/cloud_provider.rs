//! Recognises what cloud-provider-openstack has made for a Service, so that the Service can keep its floating IP.
//!
//! A Service is moving over for as long as it has that provider's finalizer. We remove the finalizer last.

use std::net::IpAddr;

use super::annotations::ADDRESS_ANNOTATION;
use super::exposure::is_ours_to_publish;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::neutron::{FloatingIp, MAX_NAME_LENGTH};
use crate::api::octavia::LoadBalancer;
use crate::api::service::{CLOUD_PROVIDER_FINALIZER, LOAD_BALANCER_ID_ANNOTATION, Service};
use crate::config::Balancers;

const NAME_PREFIX: &str = "kube_service_";
const DESCRIPTION_PREFIX: &str = "Floating IP for Kubernetes external service ";

pub fn is_moving_over(service: &Service, settings: &Balancers) -> bool {
    settings.cloud_provider_cluster.is_some()
        && service.has_finalizer(CLOUD_PROVIDER_FINALIZER)
        && is_ours_to_publish(service, settings)
}

/// Whether the finalizer is left over on a Service that has nothing to take over, and would keep it from being deleted.
pub fn has_needless_finalizer(service: &Service, settings: &Balancers) -> bool {
    let is_over = !service.is_load_balancer() || service.metadata.deletion_timestamp.is_some();
    let is_for_no_other = service.spec.load_balancer_class.is_none() && !settings.require_class;
    settings.cloud_provider_cluster.is_some() && is_over && is_for_no_other
}

/// Returns the address that the Service's status shows. If that shows a host name, an annotation has the address.
pub fn published_address(service: &Service) -> Option<IpAddr> {
    let entry = service.published.first()?;
    let by_name = || service.annotation(ADDRESS_ANNOTATION).or(entry.strip_suffix(".nip.io"))?.trim().parse().ok();
    entry.parse().ok().or_else(by_name).filter(|address| !service.spec.cluster_ips.contains(address))
}

/// Returns the floating IP that a Service without `loadBalancerIP` has from cloud-provider-openstack. Services that
/// shared a load balancer there name the same one in an annotation, and go on sharing the address while they have that.
pub fn inherited_address(
    service: &Service,
    kuryr_lb: Option<&KuryrLoadBalancer>,
    settings: &Balancers,
) -> Option<IpAddr> {
    let shared = kuryr_lb.filter(|it| it.status.is_shared).and_then(|it| it.status.public_ip.as_ref());
    match is_moving_over(service, settings) {
        true => published_address(service),
        false => service.annotation(LOAD_BALANCER_ID_ANNOTATION).and(shared).map(|ip| ip.ip_addr),
    }
}

/// Whether the floating IP is the one that cloud-provider-openstack gave to this Service in `cluster`. `balancers` must
/// include the one that it is attached to. The Service's own fields prove nothing, because a tenant can write them.
pub fn was_given(ip: &FloatingIp, balancers: &[LoadBalancer], service: &Service, cluster: &str) -> bool {
    let key = service.key();
    let name = String::from_iter(
        format!("{NAME_PREFIX}{cluster}_{}_{}", key.namespace, key.name).chars().take(MAX_NAME_LENGTH),
    );
    // A shared load balancer has the names of its other Services as tags.
    let is_its_own = |it: &LoadBalancer| it.vip_port_id == ip.port_id && (it.name == name || it.tags.contains(&name));
    published_address(service) == Some(ip.floating_ip_address)
        && match ip.port_id {
            Some(_) => balancers.iter().any(is_its_own),
            None => ip.description == format!("{DESCRIPTION_PREFIX}{key} from cluster {cluster}"),
        }
}

/// Whether cloud-provider-openstack allocated the floating IP, and would have deleted it with its Service.
pub fn was_allocated(ip: &FloatingIp) -> bool {
    ip.description.starts_with(DESCRIPTION_PREFIX)
}

/// Returns the `--cluster-name` under which this load balancer was made for the Service, if it was.
pub fn cluster_of<'a>(balancer: &'a LoadBalancer, service: &Service) -> Option<&'a str> {
    let key = service.key();
    let suffix = format!("_{}_{}", key.namespace, key.name);
    [&balancer.name]
        .into_iter()
        .chain(&balancer.tags)
        .find_map(|it| it.strip_prefix(NAME_PREFIX)?.strip_suffix(&suffix))
}
