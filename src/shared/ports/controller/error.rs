//! The errors that keep a port from being created or bound, and the Events that report them on a pod, pool or node.

use reqwest::StatusCode;

use super::parent_ports::UnusableParent;
use crate::api::Id;
use crate::api::event::{PORT_NOT_ACTIVE, QUOTA_EXCEEDED, UNAVAILABLE};
use crate::api::neutron::{Agent, Port};
use crate::clients::openstack;
use crate::framework::error::{Cause, ReconcileError};
use crate::shared::plan::rights::Right;
use crate::shared::ports::plan::nesting::Mislabelled;
use crate::shared::ports::plan::pod_network::Unpluggable;

pub type PortError = ReconcileError<PortCause>;

#[derive(Debug, thiserror::Error)]
pub enum PortCause {
    #[error(transparent)]
    Mislabelled(Mislabelled),
    #[error("{0}")]
    NoParent(String),
    #[error(transparent)]
    UnusableParent(UnusableParent),
    #[error(
        "Subport {port} is still DOWN after {waited} s. Check the node's trunk, and Neutron's agent on its hypervisor."
    )]
    SubportDown { port: Id, waited: u64 },
    #[error("Port {port} is {state} on host {host}. {advice} Binding is retried.")]
    Unbound { port: Id, state: String, host: String, advice: String },
    #[error(
        "Pooled port {port} does not work on host {host} after {waited} s, and is being replaced. Check kuryr-daemon, \
         and ovn-controller or the Open vSwitch agent, on that host."
    )]
    PooledPortDown { port: Id, host: String, waited: u64 },
    #[error("Port {port} cannot be used: {why}. Change that in OpenStack, and delete the pod.")]
    Unpluggable { port: Id, why: Unpluggable },
}

pub const PORT_BINDING_FAILED: &str = "PortBindingFailed";
const SUBNET_FULL: &str = "SubnetFull";
const PAIR_LIMIT: &str = "AddressPairLimit";
const TRUNK_FULL: &str = "TrunkFull";

/// Returns the reason of the Event and the remedy.
fn diagnose(error: &openstack::Error) -> (&'static str, &'static str) {
    match error.refusal().map_or("", |refusal| &refusal.kind) {
        "OverQuota" => (QUOTA_EXCEEDED, "Raise the project's quota with `openstack quota set --ports`."),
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
            "The cloud's administrator can give Kuryr's user the role member in the project of the port and its network.",
        ),
        _ if error.is_not_found() => (
            "PortRefused",
            "Check project, pod_subnet and pod_security_groups in [neutron_defaults], and the pod's annotations.",
        ),
        _ => ("PortRefused", "The call is retried."),
    }
}

impl PortCause {
    /// Explains a failed binding. `agents` are the Neutron agents on `host`, or `None` if they could not be listed.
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
}

impl Cause for PortCause {
    fn reason(&self) -> &'static str {
        match self {
            Self::UnusableParent(UnusableParent::NoVlan(_)) => TRUNK_FULL,
            Self::NoParent(_) | Self::UnusableParent(_) => "NoParentPort",
            Self::Mislabelled(_) | Self::Unbound { .. } | Self::Unpluggable { .. } => PORT_BINDING_FAILED,
            Self::SubportDown { .. } | Self::PooledPortDown { .. } => PORT_NOT_ACTIVE,
        }
    }

    fn diagnose(error: &openstack::Error) -> (&'static str, String) {
        let (reason, remedy) = diagnose(error);
        let refusal = error.refusal().filter(|refusal| refusal.status == StatusCode::FORBIDDEN);
        (reason, refusal.and_then(|it| Right::refused_in(&it.message)).map_or(remedy.into(), Right::lacking))
    }

    fn is_conflict(error: &openstack::Error) -> bool {
        error.has_status(StatusCode::PRECONDITION_FAILED)
    }
}

impl From<Mislabelled> for PortError {
    fn from(error: Mislabelled) -> Self {
        Self::Other(PortCause::Mislabelled(error))
    }
}

impl From<UnusableParent> for PortError {
    fn from(error: UnusableParent) -> Self {
        Self::Other(PortCause::UnusableParent(error))
    }
}

/// Whether the next port that is released may resolve the error.
pub fn awaits_a_release(error: &ReconcileError<impl Cause>) -> bool {
    is_out_of_capacity(error) || matches!(error.reason(), PAIR_LIMIT | TRUNK_FULL | "AddressInUse" | "PortInUse")
}

pub fn is_out_of_capacity(error: &ReconcileError<impl Cause>) -> bool {
    matches!(error.reason(), QUOTA_EXCEEDED | SUBNET_FULL)
}

/// Whether OpenStack may be down, or a resource that `kuryr.conf` names may be gone.
pub fn suggests_outdated_topology(error: &ReconcileError<impl Cause>) -> bool {
    matches!(error, ReconcileError::OpenStack(_)) && !awaits_a_release(error)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients::openstack::Refusal;

    fn refused(status: u16, kind: &str) -> PortError {
        let status = StatusCode::from_u16(status).unwrap();
        let refusal = Refusal { service: "Neutron", status, kind: kind.into(), message: "No".into(), request_id: None };
        openstack::Error::from(refusal).into()
    }

    #[test]
    fn each_refusal_has_its_reason_and_remedy() {
        for (status, kind, reason, remedy) in [
            (409, "OverQuota", "QuotaExceeded", "openstack quota set"),
            (409, "IpAddressGenerationFailure", "SubnetFull", "allocation pool"),
            (403, "PolicyNotAuthorized", "PortRefused", "the role member"),
            (404, "SecurityGroupNotFound", "PortRefused", "pod_security_groups"),
            (503, "", "OpenStackUnavailable", "retried"),
            (429, "", "OpenStackUnavailable", "retried"),
        ] {
            let error = refused(status, kind);
            assert_eq!(error.reason(), reason);
            assert!(error.to_string().contains(remedy), "{error}");
        }
    }

    #[test]
    fn a_failed_binding_is_explained_by_the_hosts_agents() {
        let explain =
            |agents: &[Agent]| PortCause::unbound(&crate::testing::port("p"), "h", "n", Some(agents)).to_string();
        assert!(explain(&[]).contains("neutron_host"));
        assert!(explain(&[Agent { host: "h".into(), alive: false }]).contains("is dead"));
        assert!(explain(&[Agent { host: "h".into(), alive: true }]).contains("Neutron's log"));
    }
}
