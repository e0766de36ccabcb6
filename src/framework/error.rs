//! The error of a failed reconcile, and the reason and message of the Event that reports it.

use std::convert::Infallible;
use std::fmt;

use reqwest::StatusCode;

use crate::api::event::{PROJECT_REFUSED, QUOTA_EXCEEDED, UNAVAILABLE, WRITE_FAILED};
use crate::api::namespace::ProjectRefused;
use crate::api::neutron::QUOTAS;
use crate::api::notices::WarningEvent;
use crate::clients::{kubernetes, openstack};

/// The failures that every reconciler can meet, and those of type `C` that are particular to one feature.
#[derive(Debug)]
pub enum ReconcileError<C = Infallible> {
    OpenStack(openstack::Error),
    Kubernetes(kubernetes::Error),
    Project(ProjectRefused),
    Other(C),
}

/// The failures that are particular to one feature, and the feature's advice on errors from OpenStack.
pub trait Cause: fmt::Display {
    /// Returns the reason of the Event.
    fn reason(&self) -> &'static str;

    /// Returns the reason of the Event, and what the operator can do.
    fn diagnose(error: &openstack::Error) -> (&'static str, String) {
        diagnose_neutron(error)
    }

    /// Whether OpenStack has refused a call only because the resource changed after we read it.
    fn is_conflict(_error: &openstack::Error) -> bool {
        false
    }
}

impl Cause for Infallible {
    fn reason(&self) -> &'static str {
        match *self {}
    }
}

/// Returns the reason and the remedy for a Neutron error, for features that have no more specific advice.
pub fn diagnose_neutron(error: &openstack::Error) -> (&'static str, String) {
    match error.refusal() {
        Some(refusal) if refusal.kind == "OverQuota" => diagnose_quota(&refusal.message),
        _ if error.is_outage() => (UNAVAILABLE, "The call is retried until it works.".into()),
        _ if error.has_status(StatusCode::FORBIDDEN) => (
            "NeutronRefused",
            "The cloud's administrator can give Kuryr's user the role member in that project, or admin.".into(),
        ),
        _ => ("NeutronRefused", "The call is retried.".into()),
    }
}

/// Returns the reason and the remedy for an exceeded quota. `message` is Neutron's, which names the affected resources.
pub fn diagnose_quota(message: &str) -> (&'static str, String) {
    let quotas = QUOTAS.iter().filter(|quota| message.contains(&format!("'{}'", quota.resource)));
    let flags: String = quotas.map(|quota| format!(" {}", quota.flag)).collect();
    (QUOTA_EXCEEDED, format!("Raise the project's quota with `openstack quota set{flags}`."))
}

impl<C: Cause> ReconcileError<C> {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::OpenStack(error) => C::diagnose(error).0,
            Self::Kubernetes(_) => WRITE_FAILED,
            Self::Project(_) => PROJECT_REFUSED,
            Self::Other(cause) => cause.reason(),
        }
    }

    pub fn warning_event(&self) -> WarningEvent {
        WarningEvent { reason: self.reason(), message: self.to_string() }
    }

    pub fn request_id(&self) -> Option<&str> {
        if let Self::OpenStack(error) = self { error.request_id() } else { None }
    }

    /// Whether the pass failed only because it worked from an outdated copy of an object. Such a pass is retried
    /// without an Event.
    pub fn is_stale_read(&self) -> bool {
        match self {
            Self::Kubernetes(error) => error.is_outdated(),
            Self::OpenStack(error) => C::is_conflict(error),
            Self::Project(_) | Self::Other(_) => false,
        }
    }

    pub fn map_cause<D>(self, convert: impl FnOnce(C) -> D) -> ReconcileError<D> {
        match self {
            Self::OpenStack(error) => ReconcileError::OpenStack(error),
            Self::Kubernetes(error) => ReconcileError::Kubernetes(error),
            Self::Project(error) => ReconcileError::Project(error),
            Self::Other(cause) => ReconcileError::Other(convert(cause)),
        }
    }
}

impl<C: Cause> fmt::Display for ReconcileError<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OpenStack(error) => write!(f, "{error} {}", C::diagnose(error).1),
            Self::Kubernetes(error) => error.fmt(f),
            Self::Project(error) => error.fmt(f),
            Self::Other(cause) => cause.fmt(f),
        }
    }
}

impl<C> From<openstack::Error> for ReconcileError<C> {
    fn from(error: openstack::Error) -> Self {
        Self::OpenStack(error)
    }
}

impl<C> From<kubernetes::Error> for ReconcileError<C> {
    fn from(error: kubernetes::Error) -> Self {
        Self::Kubernetes(error)
    }
}

impl<C> From<ProjectRefused> for ReconcileError<C> {
    fn from(error: ProjectRefused) -> Self {
        Self::Project(error)
    }
}

impl<C: Cause> From<C> for ReconcileError<C> {
    fn from(cause: C) -> Self {
        Self::Other(cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::neutron::Quota;
    use crate::clients::openstack::Refusal;

    #[test]
    fn the_remedy_names_the_quota_that_ran_out() {
        for Quota { resource, flag } in QUOTAS {
            let message = format!("Quota exceeded for resources: ['{resource}']");
            let refusal = Refusal {
                service: "Neutron",
                status: StatusCode::CONFLICT,
                kind: "OverQuota".into(),
                message,
                request_id: None,
            };
            let event = <ReconcileError>::from(openstack::Error::from(refusal)).warning_event();
            assert!(event.message.ends_with(&format!("`openstack quota set {flag}`.")), "{event:?}");
        }
    }
}
