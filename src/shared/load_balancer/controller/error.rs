//! The errors of reconciling a load balancer, and the Events that report them on a Service or an IngressClass.

use std::net::IpAddr;

use reqwest::StatusCode;

use crate::api::Id;
use crate::api::event::{ADDRESS_SKIPPED, NO_FLOATING_IP, QUOTA_EXCEEDED, UNAVAILABLE};
use crate::api::notices::WarningEvent;
use crate::clients::openstack;
use crate::framework::error::{Cause, ReconcileError, diagnose_quota};
use crate::shared::floating_ip::controller::is_exhausted;

pub type LoadBalancerError = ReconcileError<LoadBalancerCause>;

#[derive(Debug, thiserror::Error)]
pub enum LoadBalancerCause {
    #[error(
        "Cluster IP {address} is taken by port {port} ({owner}). Delete that port, and keep the allocation pool of \
         service_subnet out of the Service range."
    )]
    AddressTaken { address: IpAddr, port: Id, owner: String },
    /// We have decided not to go on, and the Event says why.
    #[error("{}", .0.message)]
    Refused(WarningEvent),
}

/// Returns the reason for the Event, and the remedy to append to its message.
fn diagnose(error: &openstack::Error) -> (&'static str, String) {
    let (kind, message) = error.refusal().map_or(("", ""), |refusal| (&refusal.kind, &refusal.message));
    // Octavia passes on only the message of Neutron's error and not its type. The OVN provider also changes the status
    // to 500.
    if kind == "OverQuota" || message.contains("Quota exceeded for resources") {
        return diagnose_quota(message);
    }
    let (reason, remedy) = match kind {
        "ExternalGatewayForFloatingIPNotFound" => {
            (NO_FLOATING_IP, "Attach service_subnet to a router whose gateway is on the floating IP's network.")
        }
        _ if is_exhausted(kind) => (NO_FLOATING_IP, "Free an address on the external network."),
        _ if error.has_status(StatusCode::FORBIDDEN) && error.refusal().is_some_and(|it| it.service == "Barbican") => {
            ("KuryrEnsureLBError", "Give the user in [neutron] the role creator, and check Barbican's quota.")
        }
        _ if error.has_status(StatusCode::FORBIDDEN) && message.contains("Quota") => {
            (QUOTA_EXCEEDED, "Raise the project's quota with `openstack loadbalancer quota set`.")
        }
        _ if error.has_status(StatusCode::FORBIDDEN) => (
            "KuryrEnsureLBError",
            "The cloud's administrator can give Kuryr's user the role member or load-balancer_member.",
        ),
        _ if error.is_outage() && !error.has_status(StatusCode::NOT_IMPLEMENTED) => {
            (UNAVAILABLE, "The call is retried until it works.")
        }
        _ => ("KuryrEnsureLBError", "The call is retried."),
    };
    (reason, remedy.into())
}

impl Cause for LoadBalancerCause {
    fn reason(&self) -> &'static str {
        match self {
            Self::AddressTaken { .. } => ADDRESS_SKIPPED,
            Self::Refused(complaint) => complaint.reason,
        }
    }

    fn diagnose(error: &openstack::Error) -> (&'static str, String) {
        diagnose(error)
    }

    fn is_conflict(error: &openstack::Error) -> bool {
        error.refusal().is_some_and(|refusal| {
            let is_locked = refusal.status == StatusCode::CONFLICT && refusal.message.contains("immutable");
            is_locked
                || (refusal.service == "Octavia" && error.is_not_found() && refusal.message.ends_with("not found"))
        })
    }
}

impl LoadBalancerError {
    pub fn refused(complaint: WarningEvent) -> Self {
        Self::Other(LoadBalancerCause::Refused(complaint))
    }

    /// Whether OpenStack is unreachable or does not match the configuration, which affects every load balancer.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::OpenStack(error) if error.is_outage() || matches!(error, openstack::Error::Config(_)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients::openstack::Refusal;

    #[test]
    fn a_neutron_quota_is_named_also_when_octavia_reports_it() {
        for (service, status, kind, message, flag) in [
            ("Octavia", 500, "", "Provider 'ovn' reports error: Quota exceeded for resources: ['port']", "--ports"),
            ("Neutron", 409, "OverQuota", "Quota exceeded for resources: ['floatingip']", "--floating-ips"),
        ] {
            let status = StatusCode::from_u16(status).unwrap();
            let refusal = Refusal { service, status, kind: kind.into(), message: message.into(), request_id: None };
            let error = LoadBalancerError::from(openstack::Error::from(refusal));
            assert_eq!(error.reason(), QUOTA_EXCEEDED);
            assert!(error.to_string().ends_with(&format!("`openstack quota set {flag}`.")), "{error}");
        }
    }
}
