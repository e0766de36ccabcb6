//! Describes the ports that a pod should have, builds the Neutron requests for them, and matches existing ports to
//! them.

use std::net::IpAddr;

use serde_json::{Map, Value, json};

use super::options::PortAttributes;
use crate::api::Mac;
use crate::api::mark::Mark;
use crate::api::network_attachment::Selection;
use crate::api::neutron::{NewPort, Port, RequestedAddress};
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::config::Pods;
use crate::shared::ports::plan::nesting::counterpart_mac;
use crate::shared::ports::plan::pod_network::{BindingTarget, is_on_all_subnets, new_port};

/// The desired state of one of a pod's ports.
#[derive(Clone, Debug, PartialEq)]
pub struct PortSpec {
    pub network: PodNetwork,
    pub binding_target: BindingTarget,
    /// The entry of the networks annotation that asks for this port, or `None` for the first interface.
    pub selection: Option<Selection>,
    pub attributes: PortAttributes,
}

impl PortSpec {
    pub fn new_port(&self, settings: &Pods, name: &str, mark: &Mark) -> NewPort {
        let mut port = new_port(&self.network, settings, name, mark, &self.binding_target);
        let PortAttributes { addresses, qos_policy, dns_name } = self.attributes.clone();
        port.mac_address = self.mac();
        port.qos_policy_id = qos_policy;
        port.dns_name = dns_name;
        port.fixed_ips.clear();
        for subnet in &self.network.subnets {
            let requested = Vec::from_iter(addresses.iter().filter(|it| subnet.cidr.contains(*it)).copied().map(Some));
            let each = if requested.is_empty() { vec![None] } else { requested };
            port.fixed_ips.extend(
                each.into_iter().map(|ip_address| RequestedAddress { subnet_id: subnet.id.clone(), ip_address }),
            );
        }
        port
    }

    /// Returns the fields that must be updated on an existing port, apart from its security groups.
    pub fn needed_updates(&self, port: &Port) -> Map<String, Value> {
        let mut changes = attribute_updates(port, &self.attributes);
        if let BindingTarget::Host(host) = &self.binding_target
            && !port.is_bound_to(host)
        {
            changes.insert("binding:host_id".into(), json!(host));
        }
        changes
    }

    /// Returns whether the port has the right network, subnets and requested addresses. Its security groups and its
    /// node do not matter.
    pub fn matches_addressing(&self, port: &Port) -> bool {
        is_on_all_subnets(&self.network, port) && self.has_requested_addresses(port)
    }

    fn has_requested_addresses(&self, port: &Port) -> bool {
        self.attributes.addresses.iter().all(|address| port.addresses().any(|own| own == *address))
    }

    /// Returns the addresses that identify this spec's port: those that the pod runs on, or else those that it has
    /// asked for.
    fn addresses<'a>(&'a self, pod: &'a Pod) -> &'a [IpAddr] {
        if self.selection.is_none() && pod.has_network() { &pod.status.addresses } else { &self.attributes.addresses }
    }

    /// Returns the MAC address that the port needs for the pod to get the one that it asks for. The two differ for a
    /// macvlan.
    fn mac(&self) -> Option<Mac> {
        let requested = self.selection.as_ref()?.mac?;
        Some(if matches!(self.binding_target, BindingTarget::AddressPairs(_)) {
            counterpart_mac(requested)
        } else {
            requested
        })
    }

    /// Returns whether the port can be used for this spec. For a running pod the security groups need not match,
    /// because they are updated in place afterwards.
    fn matches(&self, port: &Port, pod: &Pod) -> bool {
        self.matches_addressing(port)
            && (port.has_security_groups(&self.network.security_groups) || pod.has_network())
            && port.parent().as_ref() == self.binding_target.parent().map(|parent| &parent.port)
            && self.mac().is_none_or(|mac| mac == port.mac_address)
    }

    fn has_addresses(&self, port: &Port, pod: &Pod) -> bool {
        self.addresses(pod).iter().all(|address| port.addresses().any(|own| own == *address))
    }
}

/// Returns only the fields that differ, because a cloud without the QoS or DNS extension rejects any request that has
/// the field.
pub fn attribute_updates(
    port: &Port,
    PortAttributes { qos_policy, dns_name, .. }: &PortAttributes,
) -> Map<String, Value> {
    let qos = (port.qos_policy_id != *qos_policy).then(|| ("qos_policy_id".into(), json!(qos_policy)));
    qos.into_iter().chain((port.dns_name != *dns_name).then(|| ("dns_name".into(), json!(dns_name)))).collect()
}

/// Returns the matching port for each spec, if there is one, and removes it from `ports`. The ports that remain match
/// no spec.
pub fn match_ports(specs: &[PortSpec], ports: &mut Vec<Port>, pod: &Pod) -> Vec<Option<Port>> {
    let mut matched = vec![None; specs.len()];
    let mut order = Vec::from_iter(specs.iter().zip(&mut matched));
    // Match the most specific specs first, so that a spec which accepts any port does not take the only port that fits
    // another.
    order.sort_by_key(|(spec, _)| (spec.addresses(pod).is_empty(), spec.mac().is_none()));
    for (spec, slot) in order {
        ports.sort_by_key(|port| !spec.has_addresses(port, pod));
        *slot = ports.iter().position(|port| spec.matches(port, pod)).map(|at| ports.remove(at));
    }
    matched
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::mark::Owner;
    use crate::api::plug::Plug;
    use crate::shared::ports::plan::pod_network::binding;
    use crate::testing::{controller_settings, id, nested_node, network, port};

    fn spec(binding_target: BindingTarget, addresses: &[&str], mac: Option<Mac>) -> PortSpec {
        let addresses = Vec::from_iter(addresses.iter().map(|it| it.parse().unwrap()));
        let definition = crate::api::ObjectKey::cluster_wide("a");
        PortSpec {
            network: network(),
            binding_target,
            attributes: PortAttributes { addresses: addresses.clone(), ..PortAttributes::default() },
            selection: Some(Selection { definition, interface: "eth1".into(), addresses, mac }),
        }
    }

    #[test]
    fn a_nested_port_names_its_parent_and_no_host() {
        let mark = Mark { cluster: "c".into(), owner: Owner::Pod("u".into()) };
        let parent = nested_node().parent().cloned().unwrap();
        let subport = json!(spec(BindingTarget::Trunk(parent.clone()), &["fd00::9"], None).new_port(
            &controller_settings().pods,
            "",
            &mark
        ));
        assert_eq!(
            (&subport["description"], &subport["device_id"]),
            (&json!("kuryr cluster=c pod=u parent=vm-port"), &json!(""))
        );
        assert_eq!(subport.get("binding:host_id"), None);
        assert_eq!(subport["fixed_ips"], json!([{"subnet_id": "v4"}, {"subnet_id": "v6", "ip_address": "fd00::9"}]));

        let asked = Mac([2, 0, 0, 0, 0, 1]);
        let reserving = spec(BindingTarget::AddressPairs(parent), &[], Some(asked)).new_port(
            &controller_settings().pods,
            "",
            &mark,
        );
        let made = Port { mac_address: reserving.mac_address.unwrap(), ..port("p") };
        assert_ne!(made.mac_address, asked);
        assert_eq!(binding(&made, Plug::Macvlan {}).mac, asked);
    }

    #[test]
    fn a_port_with_an_address_that_was_asked_for_goes_to_that_interface() {
        let host = || BindingTarget::Host("node1".into());
        let specs = [
            PortSpec { selection: None, ..spec(host(), &[], None) },
            spec(host(), &["10.244.0.5"], None),
            spec(host(), &[], None),
        ];
        let mut ports = Vec::from(
            ["asked", "any", "regrouped"]
                .map(|name| Port { security_groups: network().security_groups.to_vec(), ..port(name) }),
        );
        ports[1].fixed_ips[0].ip_address = [10, 244, 0, 6].into();
        ports[2].security_groups.clear();
        let matched = match_ports(&specs, &mut ports, &crate::testing::pod("u"));
        assert_eq!(
            Vec::from_iter(matched.into_iter().map(|it| it.map(|port| port.id))),
            [Some(id("any")), Some(id("asked")), None]
        );
        assert_eq!(Vec::from_iter(ports.iter().map(|port| port.id.as_str())), ["regrouped"]);
    }

    #[test]
    fn only_the_attributes_that_differ_are_sent_to_neutron() {
        let mut spec = spec(BindingTarget::Host("node1".into()), &[], None);
        let mark = Mark::parse("kuryr cluster=c pod=u").unwrap();
        let asked = |spec: &PortSpec| json!(spec.new_port(&controller_settings().pods, "", &mark));
        assert!(spec.needed_updates(&port("p")).is_empty());
        assert_eq!((asked(&spec).get("qos_policy_id"), asked(&spec).get("dns_name")), (None, None));
        (spec.binding_target, spec.attributes.dns_name) = (BindingTarget::Host("node2".into()), "db".into());
        let limited = Port { qos_policy_id: Some(id("slow")), ..port("p") };
        assert_eq!(
            json!(spec.needed_updates(&limited)),
            json!({"binding:host_id": "node2", "dns_name": "db", "qos_policy_id": null})
        );
        assert_eq!(asked(&spec)["dns_name"], "db");
    }
}
