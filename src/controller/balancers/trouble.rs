//! What can keep a Service or an IngressClass from its load balancer, in the words of the Event that it gets.

use std::net::IpAddr;

use reqwest::StatusCode;

use crate::model::Id;
use crate::model::event::{QUOTA_EXCEEDED, UNAVAILABLE, WRITE_FAILED};
use crate::model::neutron::QUOTAS;
use crate::plan::balancers::wanted::{ADDRESS_SKIPPED, NO_FLOATING_IP};
use crate::plan::notices::Complaint;
use crate::plan::projects;
use crate::{kubernetes, openstack};

#[derive(Debug, thiserror::Error)]
pub enum Trouble {
    #[error("{} {}", .0, diagnose(.0).1)]
    OpenStack(#[from] openstack::Error),
    #[error(transparent)]
    Kubernetes(#[from] kubernetes::Error),
    #[error(transparent)]
    Project(#[from] projects::Refused),
    #[error(
        "Cluster IP {address} is taken by port {port} ({owner}). Delete that port, and keep the allocation pool of \
         service_subnet out of the Service range."
    )]
    AddressTaken { address: IpAddr, port: Id, owner: String },
    #[error("{}", .0.message)]
    Refused(Complaint),
}

/// The Event's reason, and the cure.
fn diagnose(error: &openstack::Error) -> (&'static str, String) {
    let (kind, message) = error.refusal().map_or(("", ""), |refusal| (&refusal.kind, &refusal.message));
    // Octavia passes on only the words of Neutron's refusal, and the OVN provider does so with the status 500.
    if kind == "OverQuota" || message.contains("Quota exceeded for resources") {
        let quotas = QUOTAS.iter().filter(|quota| message.contains(&format!("'{}'", quota.resource)));
        let flags: String = quotas.map(|quota| format!(" {}", quota.flag)).collect();
        return (QUOTA_EXCEEDED, format!("Raise the project's quota with `openstack quota set{flags}`."));
    }
    let (reason, cure) = match kind {
        "ExternalGatewayForFloatingIPNotFound" => {
            (NO_FLOATING_IP, "Attach service_subnet to a router whose gateway is on the floating IP's network.")
        }
        "IpAddressGenerationFailure" | "ExternalIpAddressExhausted" => {
            (NO_FLOATING_IP, "Free an address on external_svc_net.")
        }
        _ if error.has_status(StatusCode::FORBIDDEN) && error.refusal().is_some_and(|it| it.service == "Barbican") => {
            ("KuryrEnsureLBError", "Give the user in [neutron] the role creator, and check Barbican's quota.")
        }
        _ if error.has_status(StatusCode::FORBIDDEN) && message.contains("Quota") => {
            (QUOTA_EXCEEDED, "Raise the project's quota with `openstack loadbalancer quota set`.")
        }
        _ if error.has_status(StatusCode::FORBIDDEN) => {
            ("KuryrEnsureLBError", "Give the user in [neutron] the role member or load-balancer_member.")
        }
        _ if error.is_outage() && !error.has_status(StatusCode::NOT_IMPLEMENTED) => {
            (UNAVAILABLE, "The call is retried until it works.")
        }
        _ => ("KuryrEnsureLBError", "The call is retried."),
    };
    (reason, cure.into())
}

impl Trouble {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::OpenStack(error) => diagnose(error).0,
            Self::Kubernetes(_) => WRITE_FAILED,
            Self::Project(_) => projects::REFUSED,
            Self::AddressTaken { .. } => ADDRESS_SKIPPED,
            Self::Refused(complaint) => complaint.reason,
        }
    }

    pub fn request_id(&self) -> Option<&str> {
        match self {
            Self::OpenStack(error) => error.request_id(),
            _ => None,
        }
    }

    pub fn is_outage(&self) -> bool {
        matches!(self, Self::OpenStack(error) if error.is_outage() || matches!(error, openstack::Error::Config(_)))
    }

    /// Something changed between our look and our call. Nothing is wrong, and nobody need be told.
    pub fn is_outdated_view(&self) -> bool {
        match self {
            Self::Kubernetes(error) => error.is_outdated(),
            Self::OpenStack(error) => error.refusal().is_some_and(|refusal| {
                let is_locked = refusal.status == StatusCode::CONFLICT && refusal.message.contains("immutable");
                is_locked
                    || (refusal.service == "Octavia" && error.is_not_found() && refusal.message.ends_with("not found"))
            }),
            Self::Project(_) | Self::AddressTaken { .. } | Self::Refused(_) => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::openstack::Refusal;

    #[test]
    fn a_neutron_quota_is_named_also_when_octavia_reports_it() {
        for (service, status, kind, message, flag) in [
            ("Octavia", 500, "", "Provider 'ovn' reports error: Quota exceeded for resources: ['port']", "--ports"),
            ("Neutron", 409, "OverQuota", "Quota exceeded for resources: ['floatingip']", "--floating-ips"),
        ] {
            let status = StatusCode::from_u16(status).unwrap();
            let refusal = Refusal { service, status, kind: kind.into(), message: message.into(), request_id: None };
            let trouble = Trouble::from(openstack::Error::from(refusal));
            assert_eq!(trouble.reason(), QUOTA_EXCEEDED);
            assert!(trouble.to_string().ends_with(&format!("`openstack quota set {flag}`.")), "{trouble}");
        }
    }
}
