//! Finds what a Service asks for that the nodes do not serve, whether or not it has a load balancer.

use std::collections::BTreeSet;

use crate::api::event::{MEMBER_SKIPPED, NOT_HONOURED};
use crate::api::hosts::Hosts;
use crate::api::notices::Notices;
use crate::api::parse_switch;
use crate::api::service::{EndpointSlice, LOAD_BALANCER_ANNOTATION, Service};
use crate::config::Services;
use crate::shared::load_balancer::plan::endpoints::{NODE_ENDPOINT_REMEDY, forbidden_node_endpoint};

/// `own_nodes` are the nodes on which the Service's namespace runs a `hostNetwork` pod.
pub fn report_for_nodes(
    service: &Service,
    slices: &[&EndpointSlice],
    settings: &Services,
    hosts: &Hosts,
    own_nodes: &BTreeSet<&str>,
    notices: &mut Notices,
) {
    let spec = &service.spec;
    // A Service of type LoadBalancer also has node ports, but nobody asked for those, so they get no notice.
    for (is_set, what) in [(spec.r#type == "NodePort", "nodePort"), (!spec.external_ips.is_empty(), "externalIPs")] {
        if is_set && !settings.connect_nodes {
            notices.add(NOT_HONOURED, format!("The nodes do not serve {what}: set [kubernetes] connect_nodes = true."));
        }
    }
    if service.annotation(LOAD_BALANCER_ANNOTATION).is_some_and(|text| parse_switch(text).is_none()) {
        notices.add(
            NOT_HONOURED,
            format!("The annotation {LOAD_BALANCER_ANNOTATION} is ignored. Set it to true or false."),
        );
    }
    if slices.iter().any(|slice| slice.has_names) {
        notices.add(MEMBER_SKIPPED, "An EndpointSlice of type FQDN gets no traffic. Give addresses.");
    }
    for endpoint in slices.iter().flat_map(|slice| &slice.endpoints).filter(|it| it.is_ready || it.is_draining) {
        if let Some(cause) = forbidden_node_endpoint(endpoint.address, service, hosts, own_nodes) {
            notices.add(MEMBER_SKIPPED, format!("{cause}. {NODE_ENDPOINT_REMEDY}."));
        }
    }
}
