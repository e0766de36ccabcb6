//! Decides what `status.loadBalancer.ingress` of a Service shows.

use serde_json::{Value, json};

use super::desired::DesiredLoadBalancer;
use crate::api::kuryr_load_balancer::KuryrLoadBalancerStatus;
use crate::api::service::Service;

/// Returns the entries of the Service's status that Kuryr has not written, as far as `records` tell.
pub fn foreign_entries(
    service: &Service,
    records: &[&KuryrLoadBalancerStatus],
    hostname: Option<&String>,
) -> Vec<String> {
    let floating = records.iter().flat_map(|record| &record.public_ip).map(|ip| &ip.ip_addr);
    let addresses = floating.chain(&service.spec.cluster_ips).map(ToString::to_string);
    let names = records.iter().flat_map(|record| &record.hostname).chain(hostname).cloned();
    let ours = Vec::from_iter(addresses.chain(names));
    service.published.iter().filter(|entry| !ours.contains(entry)).cloned().collect()
}

/// Returns the entries that the status should have, or `None` if it has them.
pub fn changed_entries(
    service: &Service,
    desired: &DesiredLoadBalancer,
    record: &KuryrLoadBalancerStatus,
) -> Option<Vec<Value>> {
    let floating = record.public_ip.as_ref().filter(|_| !record.is_detached);
    let addresses = desired.floating_ip.status_addresses(floating, &desired.vips);
    if let Some(name) = desired.hostname.as_ref().filter(|_| !addresses.is_empty()) {
        return (service.published != [name.clone()]).then(|| vec![json!({"hostname": name})]);
    }
    // With `VIP`, the nodes send a pod's call to the address straight to a backend. For a cluster IP, that would make
    // kube-proxy write a second set of rules.
    let is_vip = |address: &_| !desired.changes_traffic && !service.spec.cluster_ips.contains(address);
    let is_current = addresses.iter().map(ToString::to_string).eq(service.published.iter().cloned())
        && addresses.iter().filter(|it| is_vip(it)).eq(&service.load_balancer_ips);
    let entry = |address| json!({"ip": address, "ipMode": if is_vip(address) { "VIP" } else { "Proxy" }});
    (!is_current).then(|| addresses.iter().map(entry).collect())
}
