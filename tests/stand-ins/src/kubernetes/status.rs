//! The Status objects with which the server refuses a request.

use serde_json::{Value, json};

use super::catalog::Resource;

#[derive(Debug)]
pub struct Status {
    pub code: u16,
    pub reason: &'static str,
    pub message: String,
}

impl Status {
    pub fn new(code: u16, reason: &'static str, message: impl Into<String>) -> Self {
        Self { code, reason, message: message.into() }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(400, "BadRequest", message)
    }

    /// For what the real server can do and this one cannot, so that a test never passes on a wrong answer.
    pub fn not_imitated(what: &str) -> Self {
        Self::new(501, "NotImplemented", format!("the stand-in does not imitate {what}"))
    }

    pub fn forbidden(resource: &Resource, name: &str, cause: &str) -> Self {
        Self::new(403, "Forbidden", format!("{} {name:?} is forbidden: {cause}", resource.name))
    }

    pub fn not_found(resource: &Resource, name: &str) -> Self {
        Self::new(404, "NotFound", format!("{} {name:?} not found", resource.name))
    }

    pub fn already_exists(resource: &Resource, name: &str, is_being_deleted: bool) -> Self {
        let prefix = if is_being_deleted { "object is being deleted: " } else { "" };
        Self::new(409, "AlreadyExists", format!("{prefix}{} {name:?} already exists", resource.name))
    }

    pub fn conflict(resource: &Resource, name: &str, cause: &str) -> Self {
        Self::new(409, "Conflict", format!("Operation cannot be fulfilled on {} {name:?}: {cause}", resource.name))
    }

    pub fn expired(message: impl Into<String>) -> Self {
        Self::new(410, "Expired", message)
    }

    /// Each error begins with the path of its field.
    pub fn invalid(resource: &Resource, name: &str, errors: &[String]) -> Self {
        let kind = format!("{}.{}", resource.kind, resource.group);
        let errors = if let [only] = errors { only.clone() } else { format!("[{}]", errors.join(", ")) };
        Self::new(422, "Invalid", format!("{} {name:?} is invalid: {errors}", kind.trim_end_matches('.')))
    }

    pub fn to_json(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Status",
            "metadata": {},
            "status": "Failure",
            "code": self.code,
            "reason": self.reason,
            "message": self.message,
        })
    }
}
