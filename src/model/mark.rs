//! Ownership of an OpenStack resource, kept in its description.
//!
//! Tags need a second call, and a crash between the two would leave a resource that nobody can claim.
//! The description travels in the create call itself.

use std::fmt;

/// `kuryr cluster=<cluster id> pod=<pod UID>`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    pub cluster: String,
    pub pod_uid: String,
}

impl Mark {
    pub fn parse(description: &str) -> Option<Self> {
        let (cluster, pod_uid) = description.strip_prefix("kuryr cluster=")?.split_once(" pod=")?;
        let word = |text: &str| (!text.is_empty() && !text.contains(' ')).then(|| text.to_owned());
        Some(Self { cluster: word(cluster)?, pod_uid: word(pod_uid)? })
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kuryr cluster={} pod={}", self.cluster, self.pod_uid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let mark = Mark { cluster: "c1".into(), pod_uid: "u1".into() };
        assert_eq!(mark.to_string(), "kuryr cluster=c1 pod=u1");
        assert_eq!(Mark::parse("kuryr cluster=c1 pod=u1"), Some(mark));
    }

    #[test]
    fn other_descriptions_are_no_mark() {
        for text in ["", "kuryr", "kuryr cluster= pod=u", "was kuryr cluster=c pod=u", "kuryr cluster=c pod=u keep"] {
            assert_eq!(Mark::parse(text), None, "{text}");
        }
    }
}
