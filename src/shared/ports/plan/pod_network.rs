//! Builds the request that creates a port on the pod network, and interprets Neutron's reply.

use super::nesting::counterpart_mac;
use crate::api::Id;
use crate::api::kuryr_port_pool::PoolSpec;
use crate::api::mark::{Mark, Owner};
use crate::api::neutron::{MAX_NAME_LENGTH, Network, NewPort, POD_DEVICE_OWNER, Port, RequestedAddress, Subnet};
use crate::api::plug::{Driver, Parent, Plug};
use crate::api::pod_network::{Binding, PodNetwork, PodSubnet};
use crate::api::vif::Route;
use crate::config::Pods;

/// Why a bound port cannot be given to a pod.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unpluggable {
    #[error("Neutron bound it as {0}, and this release plugs only ports of Open vSwitch")]
    Binding(String),
    #[error("Neutron hides how it is bound, as it does from a user who has neither the admin nor the service role")]
    HiddenBinding,
}

pub fn pod_network(
    settings: &Pods,
    project: Option<Id>,
    network: Network,
    subnets: Vec<Subnet>,
    security_groups: Vec<Id>,
) -> PodNetwork {
    let subnet = |subnet: Subnet| PodSubnet {
        id: subnet.identity.id,
        cidr: subnet.cidr,
        gateway: subnet.gateway_ip,
        dns: subnet.dns_nameservers,
        routes: (subnet.host_routes.into_iter())
            .map(|route| Route { destination: route.destination, gateway: Some(route.nexthop) })
            .collect(),
    };
    PodNetwork {
        project,
        id: network.identity.id,
        name: network.identity.name.into(),
        mtu: [network.mtu, settings.mtu_limit.value].into_iter().flatten().filter(|mtu| *mtu > 0).min(),
        subnets: subnets.into_iter().map(subnet).collect(),
        security_groups: security_groups.into(),
        chosen: Default::default(),
    }
}

/// Returns the name for a port, which is empty unless `port_debug` is set.
pub fn port_name(settings: &Pods, name: &str) -> String {
    name.chars().take(if settings.name_ports { MAX_NAME_LENGTH } else { 0 }).collect()
}

/// What the ports of a node's pods are attached to.
#[derive(Clone, Debug, PartialEq)]
pub enum BindingTarget {
    /// The ports are bound to the Neutron host with this name.
    Host(String),
    /// The ports are subports on the trunk of this parent.
    Trunk(Parent),
    /// The ports' addresses are allowed address pairs of this parent.
    AddressPairs(Parent),
}

impl BindingTarget {
    pub fn nested(driver: Driver, parent: Parent) -> Self {
        if driver == Driver::NestedMacvlan { Self::AddressPairs(parent) } else { Self::Trunk(parent) }
    }

    /// A pool with a parent uses its trunk, because nested-vlan is the only nested driver that has pools.
    pub fn of_pool(pool: &PoolSpec) -> Self {
        pool.parent.clone().map_or_else(|| Self::Host(pool.neutron_host.to_string()), Self::Trunk)
    }

    pub fn parent(&self) -> Option<&Parent> {
        match self {
            Self::Host(_) => None,
            Self::Trunk(parent) | Self::AddressPairs(parent) => Some(parent),
        }
    }

    pub fn description(&self, mark: &Mark) -> String {
        mark.description(self.parent().map(|parent| &parent.port))
    }

    /// Returns the `device_id` for a new port. It is empty for a subport, because Neutron adds no port that has one to
    /// a trunk.
    pub fn device_id(&self, mark: &Mark) -> String {
        if matches!(self, Self::Trunk(_)) { String::new() } else { device_id(&mark.owner) }
    }
}

/// Returns the `device_id` of the owner's ports, by which Neutron can find them quickly. Neutron would mistake a bare
/// UID for the id of a server, and notify Nova of every change.
pub fn device_id(owner: &Owner) -> String {
    owner.to_string()
}

/// Returns every `device_id` that the owner's ports may have. Ports that the Python Kuryr or release 11.0.0 created
/// have the bare UID or name.
pub fn device_ids(owner: &Owner) -> Vec<String> {
    [device_id(owner), owner.id().into()].into_iter().filter(|id| !id.is_empty()).collect()
}

pub fn new_port(network: &PodNetwork, settings: &Pods, name: &str, mark: &Mark, target: &BindingTarget) -> NewPort {
    let any_address = |subnet: &PodSubnet| RequestedAddress { subnet_id: subnet.id.clone(), ip_address: None };
    NewPort {
        project_id: network.project.clone(),
        network_id: network.id.clone(),
        fixed_ips: network.subnets.iter().map(any_address).collect(),
        mac_address: None,
        security_groups: network.security_groups.to_vec(),
        name: port_name(settings, name),
        description: target.description(mark),
        device_owner: POD_DEVICE_OWNER,
        device_id: target.device_id(mark),
        host: if let BindingTarget::Host(host) = target { host.clone() } else { String::new() },
        tags: settings.resource_tags.clone(),
        qos_policy_id: None,
        dns_name: String::new(),
    }
}

/// Whether the port has an address in each subnet of `network`. It may not if it was created before `pod_subnet`
/// changed.
pub fn is_on_all_subnets(network: &PodNetwork, port: &Port) -> bool {
    network.subnets.iter().all(|subnet| port.fixed_ips.iter().any(|ip| ip.subnet_id == subnet.id))
}

/// Returns how the host must plug the port, according to Neutron's binding.
pub fn plug_of(port: &Port, default_bridge: &str) -> Result<Plug, Unpluggable> {
    let details = &port.vif_details;
    let bridge = details.bridge_name.clone().unwrap_or_else(|| default_bridge.into());
    match (port.vif_type.as_str(), details.vhostuser_mode) {
        ("ovs", _) if details.ovs_hybrid_plug => Ok(Plug::Hybrid(bridge.into())),
        ("ovs", _) => Ok(Plug::Veth(bridge.into())),
        ("vhostuser", Some(mode)) => Ok(Plug::VhostUser { bridge: bridge.into(), mode }),
        ("vhostuser", None) => Err(Unpluggable::Binding("vhostuser with no mode".into())),
        ("", _) => Err(Unpluggable::HiddenBinding),
        (other, _) => Err(Unpluggable::Binding(other.into())),
    }
}

pub fn binding(port: &Port, plug: Plug) -> Binding {
    let mut addresses = Vec::from_iter(port.addresses());
    addresses.sort();
    let filtered = port.has_port_security()
        && match plug {
            Plug::Veth(_) | Plug::Hybrid(_) => port.vif_details.port_filter,
            // Neutron does not report `port_filter` for these, even where OVN filters them.
            Plug::Vlan(_) | Plug::VhostUser { .. } => true,
            Plug::Macvlan {} => false,
        };
    let mac = if plug == (Plug::Macvlan {}) { counterpart_mac(port.mac_address) } else { port.mac_address };
    Binding { mac, addresses: addresses.into(), plug, filtered }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{from, id, located, network, port};

    fn settings() -> Pods {
        Pods {
            project: located(None),
            subnets: located(vec![]),
            security_groups: located(vec![]),
            bridge: "br-pods".into(),
            mtu_limit: located(None),
            resource_tags: vec!["k8s".into()],
            name_ports: true,
            node_subnets: located(vec![]),
            per_namespace: false,
            router: located(None),
            subnet_pools: located(vec![]),
        }
    }

    #[test]
    fn the_create_call_carries_the_mark_the_host_and_both_subnets() {
        let mark = Mark { cluster: "c".into(), owner: Owner::Pod("u".into()) };
        assert_eq!(
            json!(new_port(
                &network(),
                &settings(),
                "default/web",
                &mark,
                &BindingTarget::Host("node1.example.org".into())
            )),
            json!({
                "project_id": "project", "network_id": "net", "fixed_ips": [{"subnet_id": "v4"}, {"subnet_id": "v6"}],
                "security_groups": ["group"], "name": "default/web", "description": "kuryr cluster=c pod=u",
                "device_owner": "compute:kuryr", "device_id": "pod=u", "binding:host_id": "node1.example.org",
                "tags": ["k8s"],
            })
        );
    }

    #[test]
    fn a_port_is_found_by_either_form_of_its_device_id_and_never_by_an_empty_one() {
        assert_eq!(device_ids(&Owner::Pod("u".into())), ["pod=u", "u"]);
        assert_eq!(device_ids(&Owner::Pod(String::new())), ["pod="]);
    }

    #[test]
    fn the_vif_has_an_address_of_each_family() {
        let vif = network().vif(&id("p"), &binding(&port("p"), plug_of(&port("p"), "br-pods").unwrap()), false);
        assert_eq!(json!(vif.addresses().collect::<Vec<_>>()), json!(["10.244.0.5/16", "fd00::5/64"]));
        assert_eq!(vif.plug, Plug::Veth("br-pods".into()));
    }

    #[test]
    fn the_mtu_option_can_only_lower_the_networks() {
        for (limit, expected) in [(None, 1442), (Some(1300), 1300), (Some(9000), 1442)] {
            let settings = Pods { mtu_limit: located(limit), ..settings() };
            let network = from(json!({"id": "net", "mtu": 1442}));
            assert_eq!(pod_network(&settings, None, network, vec![], vec![]).mtu, Some(expected));
        }
    }

    #[test]
    fn neutrons_binding_chooses_the_plug() {
        let plug = |vif_type: &str, details| {
            plug_of(&Port { vif_type: vif_type.into(), vif_details: from(details), ..port("p") }, "br")
        };
        assert_eq!(plug("ovs", json!({"ovs_hybrid_plug": true})), Ok(Plug::Hybrid("br".into())));
        let socket = Plug::VhostUser { bridge: "br".into(), mode: crate::api::plug::SocketMode::Client };
        assert_eq!(plug("vhostuser", json!({"vhostuser_mode": "client"})), Ok(socket));
        assert!(plug("vhostuser", json!({"vhostuser_mode": "odd"})).is_err());
        assert_eq!(plug("hw_veb", json!({})), Err(Unpluggable::Binding("hw_veb".into())));
    }

    #[test]
    fn a_port_that_lacks_a_family_is_not_on_all_subnets() {
        let mut port = port("p");
        assert!(is_on_all_subnets(&network(), &port));
        port.fixed_ips.pop();
        assert!(!is_on_all_subnets(&network(), &port));
    }
}
