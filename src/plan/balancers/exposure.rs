//! Who may call a Service from outside the cluster, and on which address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::floating::Wish;
use super::wanted::{Inputs, NO_FLOATING_IP, NOT_HONOURED};
use crate::config::Balancers;
use crate::model::octavia::Vip;
use crate::model::service::{INTERNAL_ANNOTATION, OUR_CLASS, SOURCE_RANGES_ANNOTATION, Service};
use crate::plan::notices::Notices;

/// What a Service's own fields say about its public address.
#[derive(Clone, Debug, PartialEq)]
pub enum Exposure {
    /// It is not of type LoadBalancer, or is left to another controller.
    NotOurs,
    Internal,
    /// It asks for a limit that cannot be enforced, so an address would be open to everybody.
    Withheld {
        cause: String,
        cure: &'static str,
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
        Some(other) => Exposure::Withheld {
            cause: format!("the annotation {INTERNAL_ANNOTATION} is {other:.50}"),
            cure: "Set it to true or false",
        },
    }
}

fn is_ours_to_publish(service: &Service, settings: &Balancers) -> bool {
    let class = service.spec.load_balancer_class.as_deref();
    service.spec.r#type == "LoadBalancer" && class.map_or(!settings.require_class, |it| it == OUR_CLASS)
}

/// Empty if the Service admits everybody. The error is [`Exposure::Withheld`].
fn enforceable_ranges(service: &Service, is_ovn: bool) -> Result<Vec<IpNet>, Exposure> {
    let withheld = |why: &str, cure| Exposure::Withheld {
        cause: format!("loadBalancerSourceRanges cannot be applied: {why}"),
        cure,
    };
    let mut texts: Vec<_> = service.spec.load_balancer_source_ranges.iter().map(String::as_str).collect();
    if texts.is_empty() {
        texts.extend(service.annotation(SOURCE_RANGES_ANNOTATION).into_iter().flat_map(|list| list.split(',')));
    }
    let parse =
        |text: &str| text.parse().map_err(|_| withheld(&format!("{text:.50} is no address range"), "Correct it"));
    let ranges: Vec<IpNet> =
        texts.into_iter().map(str::trim).filter(|text| !text.is_empty()).map(parse).collect::<Result<_, _>>()?;
    if ranges.is_empty() || ranges.iter().any(|range| range.prefix_len() == 0 && range.addr().is_ipv4()) {
        return Ok(Vec::new());
    }
    if is_ovn {
        return Err(withheld("the OVN provider has no allowed_cidrs", "Remove the field, or use Amphora"));
    }
    Ok(ranges)
}

/// Whom the listeners admit. Empty: all.
pub(super) fn source_ranges(inputs: &Inputs<'_>, vips: &[Vip]) -> BTreeSet<IpNet> {
    let Inputs { service, settings, ground, pod_ranges, .. } = inputs;
    let ranges = enforceable_ranges(service, ground.provider.is_ovn()).unwrap_or_default();
    if ranges.is_empty() || !is_ours_to_publish(service, &settings.balancers) {
        return BTreeSet::new();
    }
    // The ranges are about the outside. The same listeners serve the cluster IP, which must stay open to the cluster.
    let inside = pod_ranges.iter().copied().chain(ground.subnets.iter().map(|(_, cidr)| *cidr));
    let has_vip = |range: &IpNet| vips.iter().any(|vip| vip.ip_address.is_ipv4() == range.addr().is_ipv4());
    ranges.into_iter().chain(inside).filter(has_vip).map(|range| range.trunc()).collect()
}

pub(super) fn floating_ip(inputs: &Inputs<'_>, vips: &[Vip], notices: &mut Notices) -> Wish {
    let Inputs { service, settings, ground, .. } = inputs;
    let (has_v4, is_ovn) = (vips.iter().any(|vip| vip.ip_address.is_ipv4()), ground.provider.is_ovn());
    match exposure(service, &settings.balancers, is_ovn) {
        Exposure::NotOurs => {
            let offered = Vec::from_iter(service.spec.external_ips.iter().copied().filter(|it| it.is_ipv4() && has_v4));
            if offered.is_empty() { Wish::None } else { Wish::OneOf(offered) }
        }
        Exposure::Internal => {
            if let Err(Exposure::Withheld { cause, cure }) = enforceable_ranges(service, is_ovn) {
                notices.add(NOT_HONOURED, format!("All that reach the cluster IP may call it, since {cause}. {cure}."));
            }
            if !service.spec.load_balancer_ip.is_empty() {
                notices.add(NOT_HONOURED, "loadBalancerIP is ignored: an internal load balancer is on the cluster IP.");
            }
            Wish::Internal
        }
        Exposure::Withheld { cause, cure } => {
            notices.add(NOT_HONOURED, format!("No floating IP leads to the Service, since {cause}. {cure}."));
            Wish::Detached
        }
        Exposure::Public => public_address(inputs, has_v4).unwrap_or_else(|why| {
            notices.add(NO_FLOATING_IP, format!("The Service gets no new floating IP: {why}"));
            Wish::Keep
        }),
    }
}

fn public_address(Inputs { service, ground, .. }: &Inputs<'_>, has_v4: bool) -> Result<Wish, String> {
    match service.spec.load_balancer_ip.as_str() {
        _ if !has_v4 => Err("floating IPs are IPv4, and it has no such cluster IP. Make it dual stack.".into()),
        "" => ground.external.clone().map(Wish::Any),
        text => (text.parse::<IpAddr>().map(Wish::Exactly))
            .map_err(|_| format!("loadBalancerIP {text:.50} is no address. Correct it.")),
    }
}
