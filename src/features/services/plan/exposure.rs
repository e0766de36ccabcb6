//! Decides who may reach a Service from outside the cluster, and on which address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::annotations::{INTERNAL_ANNOTATION, SOURCE_RANGES_ANNOTATION};
use super::desired::Inputs;
use crate::api::event::{NO_FLOATING_IP, NOT_HONOURED};
use crate::api::notices::Notices;
use crate::api::octavia::Vip;
use crate::api::service::{OUR_CLASS, Service};
use crate::config::Balancers;
use crate::shared::floating_ip::plan::FloatingIpSpec;

/// Whether a Service gets a public address, judging by its spec and annotations.
#[derive(Clone, Debug, PartialEq)]
pub enum Exposure {
    /// The Service is not of type LoadBalancer, or its `loadBalancerClass` leaves it to another controller.
    NotOurs,
    Internal,
    /// The Service asks for a restriction that we cannot enforce, so a floating IP would expose it to everyone.
    Unenforceable {
        cause: String,
        remedy: &'static str,
    },
    Public,
}

pub fn exposure(service: &Service, settings: &Balancers, is_ovn: bool) -> Exposure {
    if !is_ours_to_publish(service, settings) {
        return Exposure::NotOurs;
    }
    match service.annotation(INTERNAL_ANNOTATION).map(|text| text.trim().to_ascii_lowercase()).as_deref() {
        Some("true") => Exposure::Internal,
        None | Some("" | "false") => enforceable_ranges(service, is_ovn).err().unwrap_or(Exposure::Public),
        Some(other) => Exposure::Unenforceable {
            cause: format!("the annotation {INTERNAL_ANNOTATION} is {other:.50}"),
            remedy: "Set it to true or false",
        },
    }
}

fn is_ours_to_publish(service: &Service, settings: &Balancers) -> bool {
    let class = service.spec.load_balancer_class.as_deref();
    service.spec.r#type == "LoadBalancer" && class.map_or(!settings.require_class, |it| it == OUR_CLASS)
}

/// Returns the source ranges that the Service asks for, or the first text that is no range.
pub(super) fn requested_source_ranges(service: &Service) -> Result<Vec<IpNet>, &str> {
    let mut texts: Vec<_> = service.spec.load_balancer_source_ranges.iter().map(String::as_str).collect();
    if texts.is_empty() {
        texts.extend(service.annotation(SOURCE_RANGES_ANNOTATION).into_iter().flat_map(|list| list.split(',')));
    }
    texts.into_iter().map(str::trim).filter(|text| !text.is_empty()).map(|text| text.parse().or(Err(text))).collect()
}

/// Returns the Service's source ranges, or an empty list if it allows every client. The error is always
/// [`Exposure::Unenforceable`].
fn enforceable_ranges(service: &Service, is_ovn: bool) -> Result<Vec<IpNet>, Exposure> {
    let withheld = |why: &str, remedy| Exposure::Unenforceable {
        cause: format!("loadBalancerSourceRanges cannot be applied: {why}"),
        remedy,
    };
    let ranges = requested_source_ranges(service)
        .map_err(|text| withheld(&format!("{text:.50} is no address range"), "Correct it"))?;
    if ranges.is_empty() || ranges.iter().any(|range| range.prefix_len() == 0 && range.addr().is_ipv4()) {
        return Ok(Vec::new());
    }
    if is_ovn {
        return Err(withheld("the OVN provider has no allowed_cidrs", "Remove the field, or use Amphora"));
    }
    Ok(ranges)
}

/// Returns the CIDRs that the listeners allow. An empty set allows every client.
pub(super) fn source_ranges(inputs: &Inputs<'_>, vips: &[Vip]) -> BTreeSet<IpNet> {
    let Inputs { service, settings, capabilities, pod_ranges, .. } = inputs;
    let ranges = enforceable_ranges(service, capabilities.provider.is_ovn()).unwrap_or_default();
    if ranges.is_empty() || !is_ours_to_publish(service, &settings.balancers) {
        return BTreeSet::new();
    }
    // Source ranges restrict only external clients. The same listeners also serve the cluster IP, so they must allow
    // the cluster's own ranges too.
    let inside = pod_ranges.iter().copied().chain(capabilities.subnets.iter().map(|(_, cidr)| *cidr));
    let has_vip = |range: &IpNet| vips.iter().any(|vip| vip.ip_address.is_ipv4() == range.addr().is_ipv4());
    ranges.into_iter().chain(inside).filter(has_vip).map(|range| range.trunc()).collect()
}

pub(super) fn floating_ip(inputs: &Inputs<'_>, vips: &[Vip], notices: &mut Notices) -> FloatingIpSpec {
    let Inputs { service, settings, capabilities, .. } = inputs;
    let has_v4 = vips.iter().any(|vip| vip.ip_address.is_ipv4());
    let is_ovn = capabilities.provider.is_ovn();
    match exposure(service, &settings.balancers, is_ovn) {
        Exposure::NotOurs => {
            let offered = Vec::from_iter(service.spec.external_ips.iter().copied().filter(|it| it.is_ipv4() && has_v4));
            if offered.is_empty() { FloatingIpSpec::None } else { FloatingIpSpec::OneOf(offered) }
        }
        Exposure::Internal => {
            if let Err(Exposure::Unenforceable { cause, remedy }) = enforceable_ranges(service, is_ovn) {
                notices
                    .add(NOT_HONOURED, format!("All that reach the cluster IP may call it, since {cause}. {remedy}."));
            }
            if !service.spec.load_balancer_ip.is_empty() {
                notices.add(NOT_HONOURED, "loadBalancerIP is ignored: an internal load balancer is on the cluster IP.");
            }
            FloatingIpSpec::Internal
        }
        Exposure::Unenforceable { cause, remedy } => {
            notices.add(NOT_HONOURED, format!("No floating IP leads to the Service, since {cause}. {remedy}."));
            FloatingIpSpec::Detached
        }
        Exposure::Public => public_address(inputs, has_v4).unwrap_or_else(|why| {
            notices.add(NO_FLOATING_IP, format!("The Service gets no new floating IP: {why}"));
            FloatingIpSpec::Keep
        }),
    }
}

fn public_address(Inputs { service, capabilities, .. }: &Inputs<'_>, has_v4: bool) -> Result<FloatingIpSpec, String> {
    match service.spec.load_balancer_ip.as_str() {
        _ if !has_v4 => Err("floating IPs are IPv4, and it has no such cluster IP. Make it dual stack.".into()),
        "" => capabilities.external.clone().map(FloatingIpSpec::Any),
        text => (text.parse::<IpAddr>().map(FloatingIpSpec::Exactly))
            .map_err(|_| format!("loadBalancerIP {text:.50} is no address. Correct it.")),
    }
}
