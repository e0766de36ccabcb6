//! The Neutron resources that pods use.

use crate::config::options::{Opt, kubernetes, namespace_subnet, neutron_defaults as opt};
use crate::config::reader::Reader;
use crate::config::value::Complaint;
use crate::config::{Located, Pods};

/// The least that IPv4 allows.
const MIN_MTU: u32 = 68;

pub fn pods(reader: &mut Reader) -> Pods {
    let subnets = subnets(reader, opt::POD_SUBNET);
    if subnets.value.is_empty() {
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
        router: reader.text(namespace_subnet::POD_ROUTER),
    }
}

pub fn subnets(reader: &mut Reader, opt: &Opt) -> Located<Vec<String>> {
    let subnets = reader.list(opt);
    if subnets.value.len() > 2 {
        let cause = format!("names {} subnets", subnets.value.len());
        reader.error(&subnets.place, cause, "Name one, or one for IPv4 and one for IPv6");
    }
    subnets
}

pub fn bridge(reader: &mut Reader) -> Located<String> {
    reader.or_default(opt::OVS_BRIDGE, |name| match name.contains(|c: char| c.is_whitespace() || c == '/') {
        true => Err(Complaint::new("the value is not the name of a bridge", "See \"ovs-vsctl list-br\"")),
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
