//! What a pod has chosen by its annotations, as its KuryrPort and its class keep it.
//!
//! No field is left out when it is empty, since a merge patch would then keep the old value.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Id;
use super::pod::INTERFACES_ANNOTATION;
use super::pod_network::PodSubnet;

pub const PREFIX: &str = "kuryr.openstack.org/";
pub const INGRESS_BANDWIDTH: &str = "kubernetes.io/ingress-bandwidth";
pub const EGRESS_BANDWIDTH: &str = "kubernetes.io/egress-bandwidth";

/// A misspelt key counts too. To overlook it would be to start the pod on another network.
pub fn is_choice(annotation: &str) -> bool {
    (annotation.starts_with(PREFIX) && annotation != INTERFACES_ANNOTATION)
        || [INGRESS_BANDWIDTH, EGRESS_BANDWIDTH].contains(&annotation)
}

/// The parts of a class that are the pod's choice, and not what `kuryr.conf` gives every pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chosen {
    pub subnets: bool,
    /// They are on the pods' router, so nodes can reach them through it.
    pub routed: bool,
    /// The first interface has no port security, and so can have no groups.
    pub unfiltered: bool,
    /// In order, in place of `pod_security_groups`.
    pub groups: Option<Vec<Id>>,
}

impl Chosen {
    pub fn is_nothing(&self) -> bool {
        *self == Self::default()
    }
}

/// It is written before any of it is taken, so that it can be given back after a crash.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Choices {
    pub class: Chosen,
    /// Empty unless they are chosen.
    pub subnets: Vec<PodSubnet>,
    /// The port is its ordinal's, and outlasts the pod.
    pub lasting: bool,
    #[serde(rename = "loan")]
    pub borrowed_port: Option<BorrowedPort>,
    /// The pod gets a floating IP of ours from this network.
    pub floating_network: Option<Id>,
    /// Ours is here once it exists, the user's own from the start.
    pub floating_ip: Option<PodFloatingIp>,
    pub qos_policy: Option<Id>,
    pub dns_name: String,
    /// The pod has ended, and since then its node is asked to let the port go.
    pub recalled: Option<Timestamp>,
}

impl Choices {
    /// Another sandbox may get the port after this pod's.
    pub fn passes_port_on(&self) -> bool {
        self.lasting || self.borrowed_port.is_some()
    }

    /// Whether both take the same from Neutron, so that one can stand for the other with nothing given back.
    pub fn takes_the_same_as(&self, other: &Self) -> bool {
        let taken = |it: &Self| {
            let own_ip = it.floating_ip.clone().filter(|_| it.floating_network.is_none());
            (
                it.lasting,
                it.borrowed_port.as_ref().map(|borrowed_port| borrowed_port.port.clone()),
                it.floating_network.clone(),
                own_ip,
            )
        };
        taken(self) == taken(other)
    }
}

/// A port that somebody else made, as we found it. It had no owner and no device.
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

/// In kbit/s. Ingress is what the pod receives, to Kubernetes and to Neutron alike.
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
    fn the_stored_form_opens_whole() {
        let record: KuryrPort = from(stored());
        assert_eq!(json!(record.status.choices), stored()["status"]["choices"]);
        assert_eq!(record.choices().borrowed_port.as_ref().unwrap().security_groups, [id("operators-group")]);
        assert!(record.is_recalled());
    }

    #[test]
    fn it_opens_without_the_nulls_that_kubernetes_drops() {
        let borrowed_port = json!({"port": "p", "host": "", "securityGroups": [], "dnsName": "", "floatingIps": []});
        let choices: Choices = from(json!({"class": {"subnets": true}, "loan": borrowed_port}));
        assert!(choices.passes_port_on());
    }

    #[test]
    fn a_floating_ip_of_ours_that_has_come_to_exist_is_no_new_choice() {
        let ip = Some(PodFloatingIp { id: id("ip"), address: [203, 0, 113, 9].into() });
        let wanted = Choices { floating_network: Some(id("public")), ..Choices::default() };
        assert!(wanted.takes_the_same_as(&Choices { floating_ip: ip.clone(), ..wanted.clone() }));
        assert!(!Choices::default().takes_the_same_as(&Choices { floating_ip: ip, ..Choices::default() }));
    }
}
