//! Helpers for `kuryrctl explain`, which shows a chain of findings from a Kubernetes object to its resources in
//! OpenStack.

use crate::api::ObjectKey;
use crate::api::event::Warning;
use crate::api::findings::{Finding, Verdict};

pub const UNENFORCED: &str = "The controller is down, or does not enforce policies: that takes policy in \
                              [kubernetes] enabled_handlers and as pod_security_groups_driver.";
pub const REPAIR: &str = "The controller repairs that; if it stays, see `journalctl -u kuryr-controller`.";

/// The result of a lookup, or the reason why `kuryrctl` cannot do it from where it runs.
pub type FetchResult<T> = Result<T, String>;

pub fn kubectl(verb: &str, kind: &str, key: &ObjectKey) -> String {
    format!("kubectl -n {} {verb} {kind} {}{}", key.namespace, key.name, if verb == "get" { " -o yaml" } else { "" })
}

/// Returns the finding for a missing resource. Its cause is taken from `warning` if that concerns the network, and is
/// `otherwise` if not.
pub fn missing(subject: &str, what: &str, warning: Option<&Warning>, otherwise: &str) -> Finding {
    let cause = warning.filter(|it| it.is_about_the_network()).map_or(otherwise, |it| &it.message);
    Verdict::Failed.on(subject, format!("{what}. {cause}"))
}

#[cfg(test)]
pub fn broken(chain: &[Finding]) -> Vec<&str> {
    chain.iter().filter(|link| link.has_failed()).map(|link| link.subject.as_str()).collect()
}
