//! Between the pod network and Neutron's ports: what to ask for, and what a reply means.

use crate::config::Pods;
use crate::model::Id;
use crate::model::mark::Mark;
use crate::model::neutron::{AnyAddress, Network, NewPort, POD_DEVICE_OWNER, Port, Subnet};
use crate::model::pod_network::{Binding, PodNetwork, PodSubnet};
use crate::model::vif::Route;

const LONGEST_NEUTRON_NAME: usize = 255;

/// Why a bound port cannot be given to a pod.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unpluggable {
    #[error("Neutron bound it as {0}, and this release plugs only a plain Open vSwitch port")]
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
        name: network.identity.name,
        mtu: [network.mtu, settings.mtu_limit.value].into_iter().flatten().filter(|mtu| *mtu > 0).min(),
        subnets: subnets.into_iter().map(subnet).collect(),
        security_groups,
    }
}

/// A port has a name only with `port_debug`.
pub fn port_name(settings: &Pods, name: &str) -> String {
    name.chars().take(if settings.name_ports { LONGEST_NEUTRON_NAME } else { 0 }).collect()
}

pub fn new_port(network: &PodNetwork, settings: &Pods, name: &str, mark: &Mark, host: &str) -> NewPort {
    NewPort {
        project_id: network.project.clone(),
        network_id: network.id.clone(),
        fixed_ips: network.subnets.iter().map(|subnet| AnyAddress { subnet_id: subnet.id.clone() }).collect(),
        security_groups: network.security_groups.clone(),
        name: port_name(settings, name),
        description: mark.to_string(),
        device_owner: POD_DEVICE_OWNER,
        device_id: mark.owner.id().into(),
        host: host.to_owned(),
        tags: settings.resource_tags.clone(),
    }
}

/// False for a port that was made before `pod_subnet` changed.
pub fn holds(network: &PodNetwork, port: &Port) -> bool {
    network.subnets.iter().all(|subnet| port.fixed_ips.iter().any(|ip| ip.subnet_id == subnet.id))
}

pub fn binding(port: &Port, default_bridge: &str) -> Result<Binding, Unpluggable> {
    match port.vif_type.as_str() {
        "ovs" if port.vif_details.ovs_hybrid_plug => return Err(Unpluggable::Binding("a hybrid plug".into())),
        "ovs" => {}
        "" => return Err(Unpluggable::HiddenBinding),
        other => return Err(Unpluggable::Binding(other.into())),
    }
    let mut addresses: Vec<_> = port.fixed_ips.iter().map(|ip| ip.ip_address).collect();
    addresses.sort();
    Ok(Binding {
        mac: port.mac_address,
        addresses,
        bridge: port.vif_details.bridge_name.clone().unwrap_or_else(|| default_bridge.into()),
        filtered: port.vif_details.port_filter,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::mark::Owner;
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
            json!(new_port(&network(), &settings(), "default/web", &mark, "node1.example.org")),
            json!({
                "project_id": "project", "network_id": "net", "fixed_ips": [{"subnet_id": "v4"}, {"subnet_id": "v6"}],
                "security_groups": ["group"], "name": "default/web", "description": "kuryr cluster=c pod=u",
                "device_owner": "compute:kuryr", "device_id": "u", "binding:host_id": "node1.example.org",
                "tags": ["k8s"],
            })
        );
    }

    #[test]
    fn the_vif_has_an_address_of_each_family() {
        let vif = network().vif(&id("p"), &binding(&port("p"), "br-pods").unwrap(), false);
        assert_eq!(json!(vif.addresses().collect::<Vec<_>>()), json!(["10.244.0.5/16", "fd00::5/64"]));
        assert_eq!(vif.bridge, "br-pods");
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
    fn a_hybrid_plug_is_refused_because_a_plain_one_would_skip_the_firewall() {
        let mut hybrid = port("p");
        hybrid.vif_details.ovs_hybrid_plug = true;
        assert_eq!(binding(&hybrid, "br-int"), Err(Unpluggable::Binding("a hybrid plug".into())));
    }

    #[test]
    fn a_port_that_lacks_a_family_is_not_held() {
        let mut port = port("p");
        assert!(holds(&network(), &port));
        port.fixed_ips.pop();
        assert!(!holds(&network(), &port));
    }
}
