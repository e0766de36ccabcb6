//! The counter by which a cluster detects that its etcd was restored and is older than its resources in OpenStack.
//!
//! Kubernetes stores it in an annotation of a Lease, and OpenStack in the name of an address scope. An address scope
//! suits because any member of a project may create one, it has no quota, and it has no effect while it contains no
//! subnet pool.

use std::collections::BTreeMap;
use std::fmt;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::neutron::Collection;
use super::{Id, ObjectKey, api_resource, null_as_default};

pub const ANNOTATION: &str = "kuryr.openstack.org/counter";
/// The cluster id under which the Lease was created. It never changes, so a copy of the cluster can tell that it is a
/// copy.
const FIRST_CLUSTER_ID: &str = "kuryr.openstack.org/cluster";

/// A counter, which is stored as `<number>/<digest>`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counter {
    pub number: u64,
    /// A digest of what the cluster had when the number was incremented. It tells apart two clusters that have reached
    /// the same number.
    pub digest: String,
}

impl Counter {
    pub fn parse(text: &str) -> Option<Self> {
        let (number, digest) = text.split_once('/')?;
        Some(Self { number: number.parse().ok()?, digest: digest.into() })
    }

    pub fn scope_name(&self, cluster: &str) -> String {
        format!("{}{self}", scope_prefix(cluster))
    }
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.digest)
    }
}

fn scope_prefix(cluster: &str) -> String {
    format!("kuryr cluster={cluster} counter=")
}

#[derive(Clone, Debug, Deserialize)]
pub struct AddressScope {
    pub id: Id,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
}

impl Collection for AddressScope {
    const PATH: &str = "address-scopes";
    const FIELDS: &[&str] = &["id", "name"];
}

impl AddressScope {
    pub fn counter(&self, cluster: &str) -> Option<Counter> {
        Counter::parse(self.name.strip_prefix(&scope_prefix(cluster))?)
    }
}

/// The Lease that stores the counter. It has no holder. A Lease is used because the controller may create Leases, but
/// not ConfigMaps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CounterLease {
    pub metadata: ObjectMeta,
}

api_resource!(CounterLease, "coordination.k8s.io", "Lease", "leases", NamespaceResourceScope);

impl CounterLease {
    pub fn key() -> ObjectKey {
        ObjectKey { namespace: "kube-system".into(), name: "kuryr-counter".into() }
    }

    pub fn new(counter: &Counter, cluster: &str) -> Self {
        let ObjectKey { namespace, name } = Self::key();
        let annotations =
            Some(BTreeMap::from([(ANNOTATION.into(), counter.to_string()), (FIRST_CLUSTER_ID.into(), cluster.into())]));
        let metadata =
            ObjectMeta { namespace: Some(namespace), name: Some(name), annotations, ..ObjectMeta::default() };
        Self { metadata }
    }

    pub fn counter(&self) -> Option<Counter> {
        Counter::parse(self.metadata.annotations.as_ref()?.get(ANNOTATION)?)
    }

    pub fn first_cluster_id(&self) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(FIRST_CLUSTER_ID).map(String::as_str)
    }
}
