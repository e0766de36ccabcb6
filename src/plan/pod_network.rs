//! The network that pods join: how to ask Neutron for a port on it, and how a node should plug that port.

use crate::config::Pods;
use crate::model::Id;
use crate::model::mark::Mark;
use crate::model::neutron::{AnyAddress, Network, NewPort, POD_DEVICE_OWNER, Port, Subnet};
use crate::model::pod::Pod;
use crate::model::vif::{Route, Vif, VifNetwork, VifSubnet};

const LONGEST_NEUTRON_NAME: usize = 255;

/// The references in `[neutron_defaults]`, looked up.
#[derive(Clone, Debug, PartialEq)]
pub struct PodNetwork {
    pub project: Option<Id>,
    pub network: Network,
    pub subnets: Vec<Subnet>,
    pub security_groups: Vec<Id>,
}

/// Why a bound port cannot be given to a pod.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unpluggable {
    #[error("Neutron bound it as {0}, and this release plugs only a plain Open vSwitch port")]
    Binding(String),
    #[error("Neutron hides how it is bound, as it does from a user who has neither the admin nor the service role")]
    HiddenBinding,
}

impl PodNetwork {
    pub fn new_port(&self, settings: &Pods, pod: &Pod, mark: &Mark, host: &str) -> NewPort {
        let name = if settings.name_ports { pod.key().to_string() } else { String::new() };
        NewPort {
            project_id: self.project.clone(),
            network_id: self.network.identity.id.clone(),
            fixed_ips: self.subnets.iter().map(|subnet| AnyAddress { subnet_id: subnet.identity.id.clone() }).collect(),
            security_groups: self.security_groups.clone(),
            name: name.chars().take(LONGEST_NEUTRON_NAME).collect(),
            description: mark.to_string(),
            device_owner: POD_DEVICE_OWNER,
            device_id: mark.pod_uid.clone(),
            host: host.to_owned(),
            tags: settings.resource_tags.clone(),
        }
    }

    /// False for a port that was made before `pod_subnet` changed.
    pub fn holds(&self, port: &Port) -> bool {
        self.subnets.iter().all(|subnet| port.fixed_ips.iter().any(|ip| ip.subnet_id == subnet.identity.id))
    }

    pub fn vif(&self, settings: &Pods, port: &Port) -> Result<Vif, Unpluggable> {
        match port.vif_type.as_str() {
            "ovs" if port.vif_details.ovs_hybrid_plug => return Err(Unpluggable::Binding("a hybrid plug".into())),
            "ovs" => {}
            "" => return Err(Unpluggable::HiddenBinding),
            other => return Err(Unpluggable::Binding(other.into())),
        }
        let subnet = |subnet: &Subnet| VifSubnet {
            cidr: subnet.cidr,
            gateway: subnet.gateway_ip,
            dns: subnet.dns_nameservers.clone(),
            addresses: (port.fixed_ips.iter())
                .filter(|ip| ip.subnet_id == subnet.identity.id)
                .map(|ip| ip.ip_address)
                .collect(),
            routes: (subnet.host_routes.iter())
                .map(|route| Route { destination: route.destination, gateway: Some(route.nexthop) })
                .collect(),
        };
        Ok(Vif {
            port: port.id.clone(),
            mac: port.mac_address,
            active: false,
            filtered: port.vif_details.port_filter,
            bridge: port.vif_details.bridge_name.clone().unwrap_or_else(|| settings.bridge.clone()),
            network: VifNetwork {
                id: self.network.identity.id.clone(),
                name: self.network.identity.name.clone(),
                // The node's own kuryr.conf may hold nothing but api_root, so the limit travels with the port.
                mtu: [self.network.mtu, settings.mtu_limit.value].into_iter().flatten().filter(|mtu| *mtu > 0).min(),
                subnets: self.subnets.iter().map(subnet).collect(),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{from, located, pod, port};

    fn dual_stack() -> PodNetwork {
        PodNetwork {
            project: "project".parse().ok(),
            network: from(json!({"id": "net", "name": "pods", "mtu": 1442})),
            subnets: from(json!([
                {"id": "v4", "network_id": "net", "cidr": "10.244.0.0/16", "gateway_ip": "10.244.0.1"},
                {"id": "v6", "network_id": "net", "cidr": "fd00::/64"},
            ])),
            security_groups: from(json!(["group"])),
        }
    }

    fn settings() -> Pods {
        Pods {
            project: located(None),
            subnets: located(vec![]),
            security_groups: located(vec![]),
            bridge: "br-pods".into(),
            mtu_limit: located(None),
            resource_tags: vec!["k8s".into()],
            name_ports: true,
            router: located(None),
        }
    }

    #[test]
    fn the_create_call_carries_the_mark_the_host_and_both_subnets() {
        let mark = Mark { cluster: "c".into(), pod_uid: "u".into() };
        assert_eq!(
            json!(dual_stack().new_port(&settings(), &pod("u"), &mark, "node1.example.org")),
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
        let vif = dual_stack().vif(&settings(), &port("p")).unwrap();
        assert_eq!(json!(vif.addresses().collect::<Vec<_>>()), json!(["10.244.0.5/16", "fd00::5/64"]));
        assert_eq!((vif.bridge.as_str(), vif.active), ("br-pods", false));
    }

    #[test]
    fn the_mtu_option_can_only_lower_the_networks() {
        for (limit, expected) in [(None, 1442), (Some(1300), 1300), (Some(9000), 1442)] {
            let settings = Pods { mtu_limit: located(limit), ..settings() };
            assert_eq!(dual_stack().vif(&settings, &port("p")).unwrap().network.mtu, Some(expected));
        }
    }

    #[test]
    fn a_hybrid_plug_is_refused_because_a_plain_one_would_skip_the_firewall() {
        let mut hybrid = port("p");
        hybrid.vif_details.ovs_hybrid_plug = true;
        assert_eq!(dual_stack().vif(&settings(), &hybrid), Err(Unpluggable::Binding("a hybrid plug".into())));
    }

    #[test]
    fn a_port_that_lacks_a_family_is_not_held() {
        let mut port = port("p");
        assert!(dual_stack().holds(&port));
        port.fixed_ips.pop();
        assert!(!dual_stack().holds(&port));
    }
}
