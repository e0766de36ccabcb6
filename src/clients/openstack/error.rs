//! How a call to OpenStack can fail.

use reqwest::StatusCode;
use serde_json::Value;

use crate::config::Problem;

const LONGEST_MESSAGE: usize = 400;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Retrying will not help until somebody changes `kuryr.conf` or the cloud.
    #[error(transparent)]
    Config(#[from] Problem),
    /// The request was never sent.
    #[error("{service} cannot be reached at {address}: {cause}.")]
    Unreachable { service: &'static str, address: String, cause: String },
    /// The request may have been carried out, or may still be.
    #[error("{service} gave no usable answer: {cause}.")]
    NoAnswer { service: &'static str, cause: String },
    #[error(transparent)]
    Refused(#[from] Refusal),
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{service} answered {status}: {message}.")]
pub struct Refusal {
    pub service: &'static str,
    pub status: StatusCode,
    /// Neutron's type for the error, such as `OverQuota`. It is empty if the reply had none.
    pub kind: String,
    pub message: String,
    /// This id identifies the call in the service's own log.
    pub request_id: Option<String>,
}

impl Refusal {
    pub(super) fn new(service: &'static str, status: StatusCode, request_id: Option<String>, body: &[u8]) -> Self {
        let reply: Value = serde_json::from_slice(body).unwrap_or_default();
        let neutron = &reply["NeutronError"];
        // Any other body is a proxy's error page, which says no more than the status does.
        let message =
            [&neutron["message"], neutron, &reply["faultstring"], &reply["error"]["message"], &reply["description"]]
                .into_iter()
                .find_map(Value::as_str);
        let message: String = message.unwrap_or("no reason given").chars().take(LONGEST_MESSAGE).collect();
        Self {
            service,
            status,
            kind: neutron["type"].as_str().unwrap_or_default().into(),
            message: message.trim().trim_end_matches('.').into(),
            request_id,
        }
    }
}

/// Turns a configuration error into an empty list. This is for callers that can work without the resource that an
/// option names, and leave reporting the error to the feature that owns the option.
pub fn none_if_misconfigured<T>(found: Result<Vec<T>, Error>) -> Result<Vec<T>, Error> {
    match found {
        Err(Error::Config(_)) => Ok(Vec::new()),
        found => found,
    }
}

impl Error {
    pub fn refusal(&self) -> Option<&Refusal> {
        match self {
            Self::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    pub fn request_id(&self) -> Option<&str> {
        self.refusal()?.request_id.as_deref()
    }

    pub fn has_status(&self, status: StatusCode) -> bool {
        self.refusal().is_some_and(|refusal| refusal.status == status)
    }

    /// Returns whether Neutron gave the error this type, such as `OverQuota`.
    pub fn is_kind(&self, kind: &str) -> bool {
        self.refusal().is_some_and(|refusal| refusal.kind == kind)
    }

    pub fn is_not_found(&self) -> bool {
        self.has_status(StatusCode::NOT_FOUND)
    }

    /// Returns whether a write may have taken effect in spite of the error.
    pub fn has_unknown_outcome(&self) -> bool {
        matches!(self, Self::NoAnswer { .. }) || self.refusal().is_some_and(|refusal| refusal.status.is_server_error())
    }

    /// Returns whether the service is down, broken or rate-limiting us, so that any other request would fail too.
    pub fn is_outage(&self) -> bool {
        self.has_unknown_outcome()
            || matches!(self, Self::Unreachable { .. })
            || self.has_status(StatusCode::TOO_MANY_REQUESTS)
    }

    /// Whether the service works and has refused the call, so that waiting will not help.
    pub fn is_lasting_refusal(&self) -> bool {
        self.refusal().is_some() && !self.is_outage()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neutrons_type_and_message_are_kept() {
        let body = br#"{"NeutronError": {"type": "OverQuota", "message": "Quota exceeded.", "detail": ""}}"#;
        let refusal = Refusal::new("Neutron", StatusCode::CONFLICT, None, body);
        assert_eq!(refusal.kind, "OverQuota");
        assert_eq!(refusal.to_string(), "Neutron answered 409 Conflict: Quota exceeded.");
        assert!(!Error::from(refusal).has_unknown_outcome());
    }

    #[test]
    fn a_gateway_timeout_leaves_the_outcome_of_a_write_unknown() {
        let error = Error::from(Refusal::new("Neutron", StatusCode::GATEWAY_TIMEOUT, None, b"<html>"));
        assert_eq!(error.to_string(), "Neutron answered 504 Gateway Timeout: no reason given.");
        assert!(error.has_unknown_outcome() && error.is_outage());
    }
}
