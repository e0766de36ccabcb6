//! What can keep a pod from its port, in the words of the Event that it gets.

use reqwest::StatusCode;

use crate::model::Id;
use crate::model::event::{PORT_LOST, PORT_NOT_ACTIVE, QUOTA_EXCEEDED, UNAVAILABLE, WRITE_FAILED};
use crate::model::neutron::{Agent, Port};
use crate::openstack::Unfit;
use crate::plan::choices::Refusal;
use crate::plan::nesting::Mislabelled;
use crate::plan::pod_network::Unpluggable;
use crate::plan::{further, projects};
use crate::{kubernetes, openstack};

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error("{} {}", .0, diagnose(.0).1)]
    OpenStack(#[from] openstack::Error),
    #[error(transparent)]
    Kubernetes(#[from] kubernetes::Error),
    #[error(transparent)]
    Project(#[from] projects::Refused),
    #[error(transparent)]
    Networks(#[from] further::Invalid),
    #[error(transparent)]
    Choice(#[from] Refusal),
    #[error(
        "Node {node} has not let port {port} go, so no other pod gets it yet. Start kuryr-daemon there. If the node is \
         dead, power it off and run `kubectl taint node {node} node.kubernetes.io/out-of-service:NoExecute`."
    )]
    NotReleased { port: Id, node: String },
    #[error(transparent)]
    Mislabelled(#[from] Mislabelled),
    #[error("{0}")]
    NoParent(String),
    #[error(transparent)]
    Unfit(#[from] Unfit),
    #[error(
        "The pod is to be on network {wanted}, but a macvlan can only be on {has}, where the node's port {parent} is. \
         Name a subnet of that network, or use nested-vlan."
    )]
    OtherNetwork { wanted: Id, parent: Id, has: Id },
    #[error("Neutron has made a port with other groups or addresses than were asked for. It is replaced.")]
    NotAsAsked,
    #[error(
        "Subport {port} is still DOWN after {waited} s. Check the node's trunk, and Neutron's agent on its hypervisor."
    )]
    SubportDown { port: Id, waited: u64 },
    #[error("Port {port} is {state} on host {host}. {advice} Binding is retried.")]
    Unbound { port: Id, state: String, host: String, advice: String },
    #[error("Port {port} is still DOWN on host {host} after {waited} s, and is being bound again. {}", down_advice(*.disabled, .port))]
    StaysDown { port: Id, host: String, waited: u64, disabled: bool },
    #[error(
        "Pooled port {port} does not work on host {host} after {waited} s, and is being replaced. Check kuryr-daemon, \
         and ovn-controller or the Open vSwitch agent, on that host."
    )]
    NeverWarm { port: Id, host: String, waited: u64 },
    #[error("Port {0} has been deleted in Neutron, taken by another or taken off its trunk. The pod gets a new one.")]
    Vanished(Id),
    #[error(
        "Port {0} has been deleted in Neutron, taken by another or taken off its trunk, \
         so the pod has no network. Delete the pod."
    )]
    Lost(Id),
    #[error("Port {port} cannot be used: {why}. Change that in OpenStack, and delete the pod.")]
    Unpluggable { port: Id, why: Unpluggable },
    #[error("The pod's KuryrPort cannot be used: {0}. Delete the pod, so that it gets a new one.")]
    UnusableRecord(String),
}

const QUOTA: &str = QUOTA_EXCEEDED;
const SUBNET_FULL: &str = "SubnetFull";
const PAIR_LIMIT: &str = "AddressPairLimit";
const TRUNK_FULL: &str = "TrunkFull";

/// The Event's reason, and the cure.
fn diagnose(error: &openstack::Error) -> (&'static str, &'static str) {
    match error.refusal().map_or("", |refusal| &refusal.kind) {
        "OverQuota" => (QUOTA, "Raise the project's quota with `openstack quota set --ports`."),
        "IpAddressGenerationFailure" => {
            (SUBNET_FULL, "The pod waits for an address. Delete pods, or widen the allocation pool of their subnet.")
        }
        "AllowedAddressPairExhausted" => (
            PAIR_LIMIT,
            "With nested-macvlan, each address of a pod takes one on the node's port, so the pod waits for another to \
             end. Lower kubelet's maxPods, have max_allowed_address_pair raised in Neutron, or use nested-vlan.",
        ),
        "IpAddressAlreadyAllocated" | "IpAddressInUse" | "MacAddressInUse" => (
            "AddressInUse",
            "The pod waits for it. An idle port, or that of a pod that has ended, makes way by itself. Delete anything \
             else that has that address, or ask for another.",
        ),
        "InvalidIpForSubnet" => ("InvalidAnnotation", "Ask for another address."),
        "AllocationOnAutoAddressSubnet" => {
            ("InvalidAnnotation", "With SLAAC, an address follows from the MAC. Ask for none.")
        }
        "SubPortMtuGreaterThanTrunkPortMtu" => {
            ("PortRefused", "Lower the MTU of the pod's network to that of the node's.")
        }
        _ if error.is_outage() => (UNAVAILABLE, "The call is retried until it works."),
        _ if error.has_status(StatusCode::FORBIDDEN) => (
            "PortRefused",
            "Give the user in [neutron] the admin role, or service and member: binding a port to a host needs it.",
        ),
        _ if error.is_not_found() => (
            "PortRefused",
            "Check project, pod_subnet and pod_security_groups in [neutron_defaults], and the pod's annotations.",
        ),
        _ => ("PortRefused", "The call is retried."),
    }
}

fn down_advice(disabled: bool, port: &Id) -> String {
    if disabled {
        format!("Somebody has disabled it: run `openstack port set --enable {port}`.")
    } else {
        "Check kuryr-daemon, and ovn-controller or the Open vSwitch agent, on that host.".into()
    }
}

impl Trouble {
    /// `agents` are those on `host`, if Neutron would list them.
    pub fn unbound(port: &Port, host: &str, node: &str, agents: Option<&[Agent]>) -> Self {
        let advice = match agents {
            Some([]) => format!(
                "Neutron has no agent on a host of that name. Check that kuryr-daemon runs on node {node}, or set \
                 its [cni_daemon] neutron_host to the node's name in `openstack network agent list`."
            ),
            Some(agents) if agents.iter().any(|agent| !agent.alive) => {
                "An agent there is dead. Start ovn-controller or the Open vSwitch agent.".into()
            }
            _ => "Check that the host can reach the pod network; Neutron's log has the reason.".into(),
        };
        Self::Unbound { port: port.id.clone(), state: port.vif_type.clone(), host: host.into(), advice }
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::OpenStack(error) => diagnose(error).0,
            Self::Kubernetes(_) => WRITE_FAILED,
            Self::Project(_) => projects::REFUSED,
            Self::Networks(_) => "InvalidNetworks",
            Self::Choice(refusal) => refusal.reason(),
            Self::NotReleased { .. } => "PortNotReleased",
            Self::Unfit(Unfit::NoVlan(_)) => TRUNK_FULL,
            Self::NoParent(_) | Self::Unfit(_) => "NoParentPort",
            Self::NotAsAsked => "PortRefused",
            Self::Mislabelled(_) | Self::OtherNetwork { .. } | Self::Unbound { .. } | Self::Unpluggable { .. } => {
                "PortBindingFailed"
            }
            Self::SubportDown { .. } | Self::StaysDown { .. } | Self::NeverWarm { .. } | Self::Vanished(_) => {
                PORT_NOT_ACTIVE
            }
            Self::Lost(_) => PORT_LOST,
            Self::UnusableRecord(_) => "UnusableKuryrPort",
        }
    }

    /// Says why the pod needs a grant for something that its annotations do not name.
    pub fn needed_for(mut self, purpose: impl std::fmt::Display) -> Self {
        if let Self::Choice(Refusal::NotGranted { what, .. }) = &mut self {
            *what = format!("{what}, which it needs for {purpose}");
        }
        self
    }

    pub fn request_id(&self) -> Option<&str> {
        match self {
            Self::OpenStack(error) => error.refusal()?.request_id.as_deref(),
            _ => None,
        }
    }

    /// Nothing is wrong, and nobody need be told.
    pub fn is_outdated_view(&self) -> bool {
        match self {
            Self::Kubernetes(error) => error.is_outdated(),
            Self::OpenStack(error) => error.has_status(StatusCode::PRECONDITION_FAILED),
            _ => false,
        }
    }

    /// The next port that is released may cure it.
    pub fn awaits_a_release(&self) -> bool {
        self.is_lack_of_room() || matches!(self.reason(), PAIR_LIMIT | TRUNK_FULL | "AddressInUse" | "PortInUse")
    }

    pub fn is_lack_of_room(&self) -> bool {
        matches!(self.reason(), QUOTA | SUBNET_FULL)
    }

    pub fn is_lack_of_quota(&self) -> bool {
        self.reason() == QUOTA
    }

    pub fn casts_doubt_on_topology(&self) -> bool {
        matches!(self, Self::OpenStack(_)) && !self.awaits_a_release()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::openstack::Refusal;

    fn refused(status: u16, kind: &str) -> Trouble {
        let status = StatusCode::from_u16(status).unwrap();
        let refusal = Refusal { service: "Neutron", status, kind: kind.into(), message: "No".into(), request_id: None };
        openstack::Error::from(refusal).into()
    }

    #[test]
    fn each_refusal_has_its_reason_and_cure() {
        for (status, kind, reason, cure) in [
            (409, "OverQuota", "QuotaExceeded", "openstack quota set"),
            (409, "IpAddressGenerationFailure", "SubnetFull", "allocation pool"),
            (403, "PolicyNotAuthorized", "PortRefused", "admin role, or service and member"),
            (404, "SecurityGroupNotFound", "PortRefused", "pod_security_groups"),
            (503, "", "OpenStackUnavailable", "retried"),
            (429, "", "OpenStackUnavailable", "retried"),
        ] {
            let trouble = refused(status, kind);
            assert_eq!(trouble.reason(), reason);
            assert!(trouble.to_string().contains(cure), "{trouble}");
        }
    }

    #[test]
    fn a_failed_binding_is_explained_by_the_hosts_agents() {
        let explain =
            |agents: &[Agent]| Trouble::unbound(&crate::testing::port("p"), "h", "n", Some(agents)).to_string();
        assert!(explain(&[]).contains("neutron_host"));
        assert!(explain(&[Agent { host: "h".into(), alive: false }]).contains("is dead"));
        assert!(explain(&[Agent { host: "h".into(), alive: true }]).contains("Neutron's log"));
    }
}
