//! Decides who may reach a Service from outside the cluster, and on which address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::annotations::{Annotations, INTERNAL_ANNOTATION, SOURCE_RANGES_ANNOTATION};
use super::cloud_provider::{inherited_address, is_moving_over};
use super::desired::Inputs;
use super::node_members::MemberKind;
use crate::api::event::{NO_FLOATING_IP, NOT_HONOURED};
use crate::api::kuryr_load_balancer::{KuryrLoadBalancer, MemberEntry};
use crate::api::notices::Notices;
use crate::api::octavia::Vip;
use crate::api::parse_switch;
use crate::api::service::{LOAD_BALANCER_ID_ANNOTATION, OUR_CLASS, Service};
use crate::config::Balancers;
use crate::shared::floating_ip::plan::FloatingIpSpec;

/// Whether the Service is of type LoadBalancer, and its `loadBalancerClass` does not leave it to another controller.
pub fn is_ours_to_publish(service: &Service, settings: &Balancers) -> bool {
    let class = service.spec.load_balancer_class.as_deref();
    service.is_load_balancer() && class.map_or(!settings.require_class, |it| it == OUR_CLASS)
}

/// The error is a cause and a remedy.
pub fn is_internal(service: &Service) -> Result<bool, String> {
    match service.annotation(INTERNAL_ANNOTATION).map(str::trim) {
        None | Some("") => Ok(false),
        Some(text) => parse_switch(text)
            .ok_or_else(|| format!("the annotation {INTERNAL_ANNOTATION} is {text:.50}. Set it to true or false")),
    }
}

/// Returns the Service's source ranges, or an empty list if it allows every client. The error is a cause and a remedy.
pub fn requested_source_ranges(service: &Service) -> Result<Vec<IpNet>, String> {
    let mut texts: Vec<_> = service.spec.load_balancer_source_ranges.iter().map(String::as_str).collect();
    let mut field = "loadBalancerSourceRanges";
    if texts.is_empty() {
        texts.extend(service.annotation(SOURCE_RANGES_ANNOTATION).into_iter().flat_map(|list| list.split(',')));
        field = SOURCE_RANGES_ANNOTATION;
    }
    let parse = |text: &str| {
        text.parse().map_err(|_| format!("{field} cannot be applied: {text:.50} is no address range. Correct it"))
    };
    let ranges: Vec<IpNet> =
        texts.into_iter().map(str::trim).filter(|it| !it.is_empty()).map(parse).collect::<Result<_, _>>()?;
    // Helm charts write 0.0.0.0/0 to mean no limit, also for a Service that has both IP families.
    let allows_all = ranges.iter().any(|range| range.prefix_len() == 0 && range.addr().is_ipv4());
    Ok(if allows_all { Vec::new() } else { ranges })
}

/// Returns the CIDRs that the listeners of a proxy allow. An empty set allows every client.
pub(super) fn listener_ranges(inputs: &Inputs<'_>, vips: &[Vip]) -> BTreeSet<IpNet> {
    let Inputs { service, settings, capabilities, pod_ranges, .. } = inputs;
    let ranges = requested_source_ranges(service).unwrap_or_default();
    if ranges.is_empty() || capabilities.provider.is_ovn() || !is_ours_to_publish(service, &settings.balancers) {
        return BTreeSet::new();
    }
    // Source ranges restrict only external clients. The same listeners also serve the cluster IP, so they must allow
    // the cluster's own ranges too.
    let inside = pod_ranges.iter().copied().chain(capabilities.subnets.iter().map(|(_, cidr)| *cidr));
    let has_vip = |range: &IpNet| vips.iter().any(|vip| vip.ip_address.is_ipv4() == range.addr().is_ipv4());
    ranges.into_iter().chain(inside).filter(has_vip).map(|range| range.trunc()).collect()
}

/// Whether the Service has source ranges that its load balancer cannot enforce, so that the nodes have to.
pub(super) fn needs_nodes_for_ranges(Inputs { service, capabilities, .. }: &Inputs<'_>) -> bool {
    capabilities.provider.is_ovn() && requested_source_ranges(service).is_ok_and(|ranges| !ranges.is_empty())
}

/// Returns what the Service asks for and would not get, each with the reason for its Event.
fn unenforceable(inputs: &Inputs<'_>, annotations: &Annotations, members: MemberKind) -> Vec<(&'static str, String)> {
    let ranges = match members {
        MemberKind::Endpoints(why) if needs_nodes_for_ranges(inputs) => {
            Some(format!("only the nodes can enforce loadBalancerSourceRanges on the OVN provider, and {why}"))
        }
        _ => requested_source_ranges(inputs.service).err(),
    };
    let fields = ranges.into_iter().chain(is_internal(inputs.service).err()).map(|why| (NOT_HONOURED, why));
    fields.chain(annotations.unenforceable.iter().cloned()).collect()
}

/// Returns the floating IP that the Service names, in `loadBalancerIP` or by what it has from cloud-provider-openstack.
pub fn named_address(service: &Service, kuryr_lb: Option<&KuryrLoadBalancer>, settings: &Balancers) -> Option<IpAddr> {
    match service.spec.load_balancer_ip.trim() {
        _ if !is_ours_to_publish(service, settings) => None,
        "" => inherited_address(service, kuryr_lb, settings),
        text => text.parse().ok(),
    }
}

pub(super) fn floating_ip(
    inputs: &Inputs<'_>,
    vips: &[Vip],
    annotations: &Annotations,
    members: MemberKind,
    notices: &mut Notices,
) -> FloatingIpSpec {
    let Inputs { service, settings, kuryr_lb, .. } = inputs;
    let has_v4 = vips.iter().any(|vip| vip.ip_address.is_ipv4());
    if !is_ours_to_publish(service, &settings.balancers) {
        let offered = Vec::from_iter(service.spec.external_ips.iter().copied().filter(|it| it.is_ipv4() && has_v4));
        return if offered.is_empty() { FloatingIpSpec::None } else { FloatingIpSpec::OneOf(offered) };
    }
    let unenforceable = unenforceable(inputs, annotations, members);
    if is_internal(service) == Ok(true) {
        for (reason, why) in unenforceable {
            notices.add(reason, format!("The cluster IP is served all the same, although {why}."));
        }
        if !service.spec.load_balancer_ip.is_empty() {
            notices.add(NOT_HONOURED, "loadBalancerIP is ignored: an internal load balancer is on the cluster IP.");
        }
        return FloatingIpSpec::Internal;
    }
    let is_moving_over = is_moving_over(service, &settings.balancers);
    let effect = match is_moving_over {
        true => "The floating IP stays with cloud-provider-openstack's load balancer",
        false => "No floating IP leads to the Service",
    };
    unenforceable.iter().for_each(|(reason, why)| notices.add(reason, format!("{effect}, since {why}.")));
    // Until the nodes have replaced them, the calls to such members pass no node.
    let has_endpoint_members = || kuryr_lb.is_some_and(|it| !it.own_members().all(MemberEntry::is_node));
    if !unenforceable.is_empty() || (needs_nodes_for_ranges(inputs) && has_endpoint_members()) {
        return if is_moving_over { FloatingIpSpec::Unchanged } else { FloatingIpSpec::Detached };
    }
    public_address(inputs, has_v4, notices).unwrap_or_else(|why| {
        notices.add(NO_FLOATING_IP, format!("The Service gets no new floating IP: {why}"));
        if is_moving_over { FloatingIpSpec::Unchanged } else { FloatingIpSpec::Keep }
    })
}

fn public_address(inputs: &Inputs<'_>, has_v4: bool, notices: &mut Notices) -> Result<FloatingIpSpec, String> {
    let Inputs { service, capabilities, kuryr_lb, settings, .. } = inputs;
    match (named_address(service, *kuryr_lb, &settings.balancers), service.spec.load_balancer_ip.trim()) {
        _ if !has_v4 => Err("floating IPs are IPv4, and it has no such cluster IP. Make it dual stack.".into()),
        (Some(address), _) => Ok(FloatingIpSpec::Exactly(address)),
        (None, "") => {
            if service.annotation(LOAD_BALANCER_ID_ANNOTATION).is_some() {
                let why = "Kuryr makes its own load balancer. Remove the annotation. To share an address, name it in \
                           loadBalancerIP";
                notices.add_about(NOT_HONOURED, LOAD_BALANCER_ID_ANNOTATION, why);
            }
            capabilities.external.clone().map(FloatingIpSpec::Any)
        }
        (None, text) => Err(format!("loadBalancerIP {text:.50} is no address. Correct it.")),
    }
}
