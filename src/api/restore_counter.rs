//! The counter by which a restored cluster sees that OpenStack has moved on without it.
//!
//! Kubernetes has it in an annotation of a Lease. OpenStack has it in the name of an address scope, which any member of
//! a project may make, which has no quota, and which does nothing while no subnet pool is in it.

use std::collections::BTreeMap;
use std::fmt;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::neutron::Collection;
use super::{Id, ObjectKey, api_resource, null_as_default};

pub const ANNOTATION: &str = "kuryr.openstack.org/counter";
/// Written once, with the Lease. A copy of the cluster inherits it, and so learns that it is one.
const FIRST_CLUSTER_ID: &str = "kuryr.openstack.org/cluster";

/// `<number>/<digest>`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counter {
    pub number: u64,
    /// Of what the cluster had when it counted. It tells two clusters apart that have reached the same number.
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

/// Nobody holds it. It is a Lease since the controller may create those, and no ConfigMap.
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
