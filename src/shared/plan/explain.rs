//! The chains that `kuryrctl explain` shows, from a Kubernetes object into OpenStack. Each link is a finding.

use crate::api::ObjectKey;
use crate::api::event::Warning;
use crate::api::findings::{Finding, Verdict};

pub const UNENFORCED: &str = "The controller is down, or does not enforce policies: that takes policy in \
                              [kubernetes] enabled_handlers and as pod_security_groups_driver.";
pub const REPAIR: &str = "The controller repairs that; if it stays, see `journalctl -u kuryr-controller`.";

/// What was looked up, or why that cannot be done from here.
pub type Seen<T> = Result<T, String>;

pub fn kubectl(verb: &str, kind: &str, key: &ObjectKey) -> String {
    format!("kubectl -n {} {verb} {kind} {}{}", key.namespace, key.name, if verb == "get" { " -o yaml" } else { "" })
}

/// A link that is missing, for the reason that the object's last Event gives.
pub fn missing(subject: &str, what: &str, warning: Option<&Warning>, otherwise: &str) -> Finding {
    let cause = warning.filter(|it| it.is_about_the_network()).map_or(otherwise, |it| &it.message);
    Verdict::Failed.on(subject, format!("{what}. {cause}"))
}

#[cfg(test)]
pub fn broken(chain: &[Finding]) -> Vec<&str> {
    chain.iter().filter(|link| link.has_failed()).map(|link| link.subject.as_str()).collect()
}
