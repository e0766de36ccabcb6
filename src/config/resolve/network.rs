//! Reads the options that name the Neutron resources of pods.

use crate::config::options::network::{namespace_subnet, neutron_defaults as opt, pod_vif_nested};
use crate::config::options::{Opt, kubernetes};
use crate::config::reader::Reader;
use crate::config::value::InvalidValue;
use crate::config::{ControllerSettings, Located, Pods};

/// This is the smallest MTU that IPv4 allows.
const MIN_MTU: u32 = 68;

pub fn pods(reader: &mut Reader) -> Pods {
    let subnets = subnets(reader, opt::POD_SUBNET);
    let per_namespace = reader.choice(kubernetes::POD_SUBNETS_DRIVER).value == Some("namespace");
    let router = reader.text(namespace_subnet::POD_ROUTER);
    let subnet_pools = self::subnets(reader, namespace_subnet::SUBNET_POOL);
    if per_namespace && router.value.is_none() {
        reader.missing(namespace_subnet::POD_ROUTER, "the id or name of the router for the namespaces' networks");
    }
    if per_namespace && subnet_pools.value.is_empty() {
        reader.missing(namespace_subnet::SUBNET_POOL, "the id or name of a subnet pool for the namespaces' subnets");
    }
    if subnets.value.is_empty() && !per_namespace {
        reader.missing(opt::POD_SUBNET, "the id or name of the pods' subnet");
    }
    let security_groups = reader.list(opt::POD_SECURITY_GROUPS);
    if security_groups.value.is_empty() {
        reader.missing(opt::POD_SECURITY_GROUPS, "the ids or names of the pods' security groups");
    }
    Pods {
        project: reader.text(opt::PROJECT),
        subnets,
        security_groups,
        bridge: bridge(reader).value,
        mtu_limit: mtu_limit(reader),
        resource_tags: reader.list(opt::RESOURCE_TAGS).value,
        name_ports: reader.switch(kubernetes::PORT_DEBUG),
        node_subnets: reader.list(pod_vif_nested::NODE_SUBNETS),
        per_namespace,
        router,
        subnet_pools,
    }
}

pub fn check_nodes(reader: &mut Reader, settings: &ControllerSettings) {
    let pods = &settings.pods;
    if settings.services.connect_nodes && pods.per_namespace && pods.subnets.value.is_empty() {
        reader
            .missing(opt::POD_SUBNET, "a subnet on pod_router for the nodes' own ports, which connect_nodes asks for");
    }
    if settings.enforce_policies && !settings.services.connect_nodes && pods.node_subnets.value.is_empty() {
        let cause = "is not set, nor is connect_nodes, so a NetworkPolicy will keep kubelet's probes from its pods";
        reader.warn(
            &pods.node_subnets.place,
            cause,
            "Set [kubernetes] connect_nodes = true, or name the subnets that the nodes call pods from",
        );
    }
}

pub fn subnets(reader: &mut Reader, opt: &Opt) -> Located<Vec<String>> {
    let subnets = reader.list(opt);
    if subnets.value.len() > 2 {
        let cause = format!("has {} names", subnets.value.len());
        reader.error(&subnets.place, cause, "Name one, or one for IPv4 and one for IPv6");
    }
    subnets
}

pub fn bridge(reader: &mut Reader) -> Located<String> {
    reader.or_default(opt::OVS_BRIDGE, |name| match name.contains(|c: char| c.is_whitespace() || c == '/') {
        true => Err(InvalidValue::new("the value is not the name of a bridge", "See \"ovs-vsctl list-br\"")),
        false => Ok(name.to_owned()),
    })
}

pub fn mtu_limit(reader: &mut Reader) -> Located<Option<u32>> {
    let mtu = reader.number(opt::MTU);
    if (1..MIN_MTU).contains(&mtu.value) {
        reader.error(&mtu.place, format!("an MTU is at least {MIN_MTU}"), "Raise it, or write 0 for the network's MTU");
    }
    mtu.map(|mtu| (mtu > 0).then_some(mtu))
}
