//! The mark in the description of an OpenStack resource, which says which cluster and which object own it.
//!
//! Tags would need a second call, and a crash between the two calls would leave a resource with no owner. The
//! description is part of the create call itself.

use std::fmt;
use std::ops::Deref;

use super::Id;

/// In the description of a nested port, this follows the mark. It introduces the id of the parent port, from which the
/// port must be detached before it is deleted.
const PARENT: &str = " parent=";

/// Identifies this cluster among all that share the cloud.
#[derive(Clone, Debug)]
pub struct ClusterId {
    id: String,
    /// Whether this cluster's etcd was first used under another id. If so, its custom resources may name unmarked
    /// resources that the Python Kuryr created for the original cluster.
    pub is_copy: bool,
}

impl ClusterId {
    /// `first` is the id under which the cluster's etcd was first served, if it has been.
    pub fn new(id: &str, first: Option<&str>) -> Self {
        Self { id: id.into(), is_copy: first.is_some_and(|first| first != id) }
    }
}

impl Deref for ClusterId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.id
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)
    }
}

/// A mark, which is stored as `kuryr cluster=<cluster id> <kind of owner>=<its id>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mark {
    pub cluster: String,
    pub owner: Owner,
}

/// What an OpenStack resource was created for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// A pod, by UID. A Service, a namespace and an IngressClass are identified by UID too.
    Pod(String),
    Service(String),
    Namespace(String),
    Ingress(String),
    /// A KuryrPortPool, by name. A node is identified by name too.
    Pool(String),
    Node(String),
    /// A security group, by its purpose.
    SecurityGroup(String),
    /// An ordinal of a StatefulSet, by the `namespace/name` of its pod. It stays the same when the pod is recreated.
    Ordinal(String),
    /// A QoS policy, by its limits in kbit/s as `ingress/egress`. A limit of 0 means no limit.
    Bandwidth(String),
    /// The load balancer that keeps the connections of removed members open, by its protocol.
    Draining(String),
}

impl Owner {
    pub fn id(&self) -> &str {
        let (Self::Pod(id)
        | Self::Service(id)
        | Self::Namespace(id)
        | Self::Ingress(id)
        | Self::Pool(id)
        | Self::Node(id)
        | Self::SecurityGroup(id)
        | Self::Ordinal(id)
        | Self::Bandwidth(id)
        | Self::Draining(id)) = self;
        id
    }
}

impl Mark {
    pub fn description(&self, parent: Option<&Id>) -> String {
        parent.map_or_else(|| self.to_string(), |parent| format!("{self}{PARENT}{parent}"))
    }

    pub fn parent_in(description: &str) -> Option<Id> {
        Self::split(description).filter(|_| Self::parse(description).is_some()).map(|(_, parent)| parent)
    }

    fn split(description: &str) -> Option<(&str, Id)> {
        let (mark, parent) = description.split_once(PARENT)?;
        Some((mark, parent.parse().ok()?))
    }

    pub fn parse(description: &str) -> Option<Self> {
        let description = Self::split(description).map_or(description, |(mark, _)| mark);
        let (cluster, owner) = description.strip_prefix("kuryr cluster=")?.split_once(' ')?;
        let word = |text: &str| (!text.is_empty() && !text.contains(' ')).then(|| text.to_owned());
        let owner = match owner.split_once('=')? {
            ("pod", uid) => Owner::Pod(word(uid)?),
            ("pool", name) => Owner::Pool(word(name)?),
            ("service", uid) => Owner::Service(word(uid)?),
            ("namespace", uid) => Owner::Namespace(word(uid)?),
            ("ingress", uid) => Owner::Ingress(word(uid)?),
            ("node", name) => Owner::Node(word(name)?),
            ("group", name) => Owner::SecurityGroup(word(name)?),
            ("ordinal", name) => Owner::Ordinal(word(name)?),
            ("bandwidth", limits) => Owner::Bandwidth(word(limits)?),
            ("draining", protocol) => Owner::Draining(word(protocol)?),
            _ => return None,
        };
        Some(Self { cluster: word(cluster)?, owner })
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self {
            Self::Pod(_) => "pod",
            Self::Service(_) => "service",
            Self::Namespace(_) => "namespace",
            Self::Ingress(_) => "ingress",
            Self::Pool(_) => "pool",
            Self::Node(_) => "node",
            Self::SecurityGroup(_) => "group",
            Self::Ordinal(_) => "ordinal",
            Self::Bandwidth(_) => "bandwidth",
            Self::Draining(_) => "draining",
        };
        write!(f, "{kind}={}", self.id())
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kuryr cluster={} {}", self.cluster, self.owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        for (owner, stored) in [
            (Owner::Pod("u1".into()), "pod=u1"),
            (Owner::Pool("n-1".into()), "pool=n-1"),
            (Owner::Service("u2".into()), "service=u2"),
            (Owner::Namespace("u3".into()), "namespace=u3"),
            (Owner::Node("n".into()), "node=n"),
            (Owner::SecurityGroup("nodes".into()), "group=nodes"),
            (Owner::Draining("TCP".into()), "draining=TCP"),
        ] {
            let mark = Mark { cluster: "c1".into(), owner };
            let stored = format!("kuryr cluster=c1 {stored}");
            assert_eq!(mark.to_string(), stored);
            assert_eq!(Mark::parse(&stored), Some(mark));
        }
    }

    #[test]
    fn other_descriptions_are_no_mark() {
        for text in ["", "kuryr", "kuryr cluster= pod=u", "was kuryr cluster=c pod=u", "kuryr cluster=c pod=u keep"] {
            assert_eq!(Mark::parse(text), None, "{text}");
        }
    }
}
