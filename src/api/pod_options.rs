//! The options that a pod sets through annotations, in the form in which KuryrPorts and pools store them.
//!
//! Empty fields are serialized too, because a merge patch that left one out would keep the old value.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Id;
use super::pod::{HOOKS_ANNOTATION, INTERFACES_ANNOTATION};
use super::pod_network::PodSubnet;

pub const PREFIX: &str = "kuryr.openstack.org/";
pub const INGRESS_BANDWIDTH: &str = "kubernetes.io/ingress-bandwidth";
pub const EGRESS_BANDWIDTH: &str = "kubernetes.io/egress-bandwidth";

/// Whether the annotation is a pod option. A misspelt key with Kuryr's prefix counts too, because ignoring it could
/// start the pod on the wrong network.
pub fn is_pod_option(annotation: &str) -> bool {
    (annotation.starts_with(PREFIX) && ![INTERFACES_ANNOTATION, HOOKS_ANNOTATION].contains(&annotation))
        || [INGRESS_BANDWIDTH, EGRESS_BANDWIDTH].contains(&annotation)
}

/// The parts of a pod's class that come from its options, and not from `kuryr.conf`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chosen {
    /// Whether the pod has chosen its subnets.
    pub subnets: bool,
    /// Whether the chosen subnets are on the pods' router, through which the nodes can reach them.
    pub routed: bool,
    /// Whether the primary interface has no port security, and so can have no security groups.
    pub unfiltered: bool,
    /// The sorted security groups that replace `pod_security_groups`.
    pub groups: Option<Vec<Id>>,
}

impl Chosen {
    pub fn is_nothing(&self) -> bool {
        *self == Self::default()
    }
}

/// The resources that a pod uses because of its options. This is stored before any of them is taken, so that they can
/// be released after a crash.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodOptionsStatus {
    pub class: Chosen,
    /// The chosen subnets. The list is empty if the pod has chosen none.
    pub subnets: Vec<PodSubnet>,
    /// Whether the port belongs to the StatefulSet's ordinal, and so outlives the pod.
    pub lasting: bool,
    #[serde(rename = "loan")]
    pub borrowed_port: Option<BorrowedPort>,
    /// The external network from which Kuryr allocates a floating IP for the pod.
    pub floating_network: Option<Id>,
    /// The pod's floating IP. The user's own is set from the start, and one that Kuryr allocates is set once it exists.
    pub floating_ip: Option<PodFloatingIp>,
    pub qos_policy: Option<Id>,
    pub dns_name: String,
    /// When the controller asked the node to unplug the port, because the pod had ended.
    pub recalled: Option<Timestamp>,
}

impl PodOptionsStatus {
    /// Whether the port is lasting or borrowed, so that another pod may get it after this one.
    pub fn port_outlives_pod(&self) -> bool {
        self.lasting || self.borrowed_port.is_some()
    }

    /// Whether both use the same lasting or borrowed port and the same floating IP, so that one can replace the other
    /// without releasing anything.
    pub fn uses_same_resources_as(&self, other: &Self) -> bool {
        let taken = |it: &Self| {
            let own_ip = it.floating_ip.clone().filter(|_| it.floating_network.is_none());
            let borrowed_port = it.borrowed_port.as_ref().map(|borrowed| borrowed.port.clone());
            (it.lasting, borrowed_port, it.floating_network.clone(), own_ip)
        };
        taken(self) == taken(other)
    }
}

/// A port that somebody else created, in the state that it had before the pod borrowed it. Its device owner and device
/// id were empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BorrowedPort {
    pub port: Id,
    pub host: String,
    pub security_groups: Vec<Id>,
    pub qos_policy: Option<Id>,
    pub dns_name: String,
    pub floating_ips: Vec<Id>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodFloatingIp {
    pub id: Id,
    pub address: IpAddr,
}

/// Bandwidth limits in kbit/s. Both Kubernetes and Neutron use "ingress" for the traffic that the pod receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bandwidth {
    pub ingress: Option<u32>,
    pub egress: Option<u32>,
}

pub const FLOATING_IP: &str = "kuryr.openstack.org/floating-ip";

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::kuryr_port::KuryrPort;
    use crate::testing::{from, id};

    fn stored() -> Value {
        include_str!("../../tests/fixtures/kuryrport.choices.json").parse().unwrap()
    }

    #[test]
    fn the_stored_form_is_read_without_loss() {
        let kuryr_port: KuryrPort = from(stored());
        assert_eq!(json!(kuryr_port.status.pod_options), stored()["status"]["choices"]);
        assert_eq!(kuryr_port.pod_options().borrowed_port.as_ref().unwrap().security_groups, [id("operators-group")]);
        assert!(kuryr_port.is_recalled());
    }

    #[test]
    fn it_is_read_without_the_nulls_that_kubernetes_drops() {
        let borrowed_port = json!({"port": "p", "host": "", "securityGroups": [], "dnsName": "", "floatingIps": []});
        let options: PodOptionsStatus = from(json!({"class": {"subnets": true}, "loan": borrowed_port}));
        assert!(options.port_outlives_pod());
    }

    #[test]
    fn allocating_the_requested_floating_ip_does_not_count_as_a_change_of_options() {
        let ip = Some(PodFloatingIp { id: id("ip"), address: [203, 0, 113, 9].into() });
        let wanted = PodOptionsStatus { floating_network: Some(id("public")), ..PodOptionsStatus::default() };
        assert!(wanted.uses_same_resources_as(&PodOptionsStatus { floating_ip: ip.clone(), ..wanted.clone() }));
        assert!(
            !PodOptionsStatus::default()
                .uses_same_resources_as(&PodOptionsStatus { floating_ip: ip, ..PodOptionsStatus::default() })
        );
    }
}
