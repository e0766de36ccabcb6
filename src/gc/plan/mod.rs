//! What this cluster has in OpenStack, and whether Kubernetes accounts for it.

pub mod accounts;
mod appraisal;
pub mod collection;
mod ingress;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use kube::api::ObjectMeta;

pub use self::appraisal::{Terms, appraise, was_taken_over};
use crate::api::Id;
use crate::api::barbican::StoredCertificate;
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_network::KuryrNetwork;
use crate::api::kuryr_network_policy::KuryrNetworkPolicy;
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::mark::Mark;
use crate::api::namespace::Namespace;
use crate::api::neutron::{FloatingIp, Network, Port, PortOwnership, SecurityGroup};
use crate::api::octavia::{Listener, LoadBalancer};
use crate::api::pod::Pod;
use crate::api::qos::QosPolicy;
use crate::api::service::Service;
use crate::api::stateful_set::StatefulSet;

/// OpenStack's lists. They hold what is others' too.
#[derive(Default)]
pub struct OpenStackResources {
    pub ports: Vec<PortOwnership>,
    pub balancers: Vec<LoadBalancer>,
    pub floating_ips: Vec<FloatingIp>,
    pub networks: Vec<Network>,
    pub groups: Vec<SecurityGroup>,
    pub qos_policies: Vec<QosPolicy>,
    pub certificates: Vec<StoredCertificate>,
    /// Those with TLS. They are listed only if there is a certificate whose class has no balancer of its own.
    pub listeners: Vec<Listener>,
    /// Those that Octavia made on cluster IPs for balancers that do not exist.
    pub vip_ports: Vec<Port>,
}

impl OpenStackResources {
    pub fn has_balancer(&self, mark: &Mark) -> bool {
        self.balancers.iter().any(|balancer| balancer.mark().as_ref() == Some(mark))
    }

    /// A listener that loses a certificate in this way can lock its balancer for good.
    pub fn is_on_a_listener(&self, certificate: &Id) -> bool {
        let mut references =
            self.listeners.iter().flat_map(|it| it.default_tls_container_ref.iter().chain(&it.sni_container_refs));
        references.any(|reference| reference.rsplit('/').next() == Some(certificate.as_str()))
    }
}

/// Kubernetes' lists. A record is written before its resource is made, so these must be the later ones.
#[derive(Clone, Default)]
pub struct KubernetesObjects {
    pub namespaces: Vec<Arc<Namespace>>,
    pub kube_nodes: Vec<Arc<Node>>,
    pub nodes: Vec<Arc<KuryrNode>>,
    pub pods: Vec<Arc<Pod>>,
    pub records: Vec<Arc<KuryrPort>>,
    pub pools: Vec<Arc<KuryrPortPool>>,
    pub services: Vec<Arc<Service>>,
    pub balancers: Vec<Arc<KuryrLoadBalancer>>,
    pub ingress_records: Vec<Arc<KuryrIngress>>,
    pub networks: Vec<Arc<KuryrNetwork>>,
    pub policy_records: Vec<Arc<KuryrNetworkPolicy>>,
    pub stateful_sets: Vec<Arc<StatefulSet>>,
}

impl KubernetesObjects {
    /// The kind of which every cluster has an object, and this one is said to have none.
    pub fn gap(&self) -> Option<&'static str> {
        let lists = [("namespaces", self.namespaces.len()), ("Services", self.services.len())];
        lists.into_iter().find_map(|(kind, count)| (count == 0).then_some(kind))
    }

    /// Those that records are in, but that are not listed.
    pub fn missing_namespaces(&self) -> BTreeSet<String> {
        let listed: HashSet<_> = self.namespaces.iter().map(|namespace| namespace.name()).collect();
        let metadata = (self.records.iter().map(|it| &it.metadata))
            .chain(self.balancers.iter().map(|it| &it.metadata))
            .chain(self.networks.iter().map(|it| &it.metadata))
            .chain(self.policy_records.iter().map(|it| &it.metadata));
        metadata.flat_map(|it| &it.namespace).filter(|name| !listed.contains(name.as_str())).cloned().collect()
    }

    /// Without the records in `namespaces`, but for those whose pods or Services have outlasted the namespace too.
    fn without_records_in(&self, namespaces: &BTreeSet<String>) -> Self {
        let is_elsewhere = |it: &ObjectMeta| it.namespace.as_ref().is_none_or(|name| !namespaces.contains(name));
        let mut rest = self.clone();
        rest.records.retain(|it| is_elsewhere(&it.metadata) || self.pods.iter().any(|pod| it.is_for(pod)));
        rest.balancers.retain(|it| is_elsewhere(&it.metadata) || self.services.iter().any(|one| it.is_for(one)));
        rest.networks.retain(|it| is_elsewhere(&it.metadata));
        rest
    }
}

/// In the order in which they can be deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    FloatingIp,
    Balancer,
    Certificate,
    /// Somebody else's port that a pod has. The loan ends, and the port stays.
    BorrowedPort,
    Port,
    Limit,
    Network,
    Group,
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::FloatingIp,
        Self::Balancer,
        Self::Certificate,
        Self::BorrowedPort,
        Self::Port,
        Self::Limit,
        Self::Network,
        Self::Group,
    ];
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FloatingIp => "floating IP",
            Self::Balancer => "load balancer",
            Self::Certificate => "certificate",
            Self::BorrowedPort => "port loan",
            Self::Port => "port",
            Self::Limit => "bandwidth limit",
            Self::Network => "network",
            Self::Group => "security group",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub kind: Kind,
    pub id: Id,
    /// For people: what it is, or was, for.
    pub purpose: String,
    /// The Python Kuryr made it, and it has no mark.
    pub is_inherited: bool,
    pub standing: Standing,
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ({})", self.kind, self.id, self.purpose)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Wanted,
    /// A port of the pool with this name, which has yet to take it in.
    Unlisted(String),
    /// Nothing accounts for it, but it may not go, for this reason.
    Held(&'static str),
    /// It may go, for this reason.
    Orphan(&'static str),
}

impl Item {
    pub fn is_orphan(&self) -> bool {
        matches!(self.standing, Standing::Orphan(_))
    }

    /// An unmarked port that no record names.
    pub fn is_left_by_python(&self) -> bool {
        self.kind == Kind::Port && self.is_inherited && self.standing != Standing::Wanted
    }

    /// What has become of it once it is no longer ours.
    pub fn fate(&self) -> String {
        match self.kind {
            Kind::BorrowedPort => format!("Handed back port {} ({})", self.id, self.purpose),
            _ => format!("Deleted {self}"),
        }
    }

    /// `None` if something accounts for it.
    pub fn reason(&self) -> Option<&'static str> {
        match self.standing {
            Standing::Held(reason) | Standing::Orphan(reason) => Some(reason),
            Standing::Wanted | Standing::Unlisted(_) => None,
        }
    }
}
