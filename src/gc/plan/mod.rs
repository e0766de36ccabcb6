//! Decides which OpenStack resources belong to this cluster, and which of those are orphans.
//!
//! `classification` compares [`OpenStackResources`] with [`KubernetesObjects`], and returns an [`Item`] for each
//! resource of ours. It uses `port_references` for ports, and `ingress` for the resources of IngressClasses.
//! `collection` then decides which orphans are deleted in a pass.

mod classification;
pub mod collection;
mod ingress;
pub mod port_references;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

pub use self::classification::{OwnershipSettings, classify, was_taken_over};
use crate::api::Id;
use crate::api::Object;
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
use crate::api::neutron::{FloatingIp, Network, Port, PortOwnership, SecurityGroup, Trunk};
use crate::api::octavia::{Listener, LoadBalancer};
use crate::api::pod::Pod;
use crate::api::qos::QosPolicy;
use crate::api::service::Service;
use crate::api::stateful_set::StatefulSet;

/// The resources that OpenStack has listed. They include resources that belong to others.
#[derive(Default)]
pub struct OpenStackResources {
    pub ports: Vec<PortOwnership>,
    pub trunks: Vec<Trunk>,
    pub load_balancers: Vec<LoadBalancer>,
    pub floating_ips: Vec<FloatingIp>,
    pub networks: Vec<Network>,
    pub security_groups: Vec<SecurityGroup>,
    pub qos_policies: Vec<QosPolicy>,
    pub certificates: Vec<StoredCertificate>,
    /// The TLS listeners. They are listed only if there is a certificate whose class has no load balancer of its own.
    pub listeners: Vec<Listener>,
    /// The ports that Octavia created on cluster IPs, for load balancers that do not exist.
    pub vip_ports: Vec<Port>,
}

impl OpenStackResources {
    pub fn has_load_balancer(&self, mark: &Mark) -> bool {
        self.load_balancers.iter().any(|balancer| balancer.mark().as_ref() == Some(mark))
    }

    /// Whether a listener uses the certificate. Deleting it then could lock the listener's load balancer for ever.
    pub fn is_on_a_listener(&self, certificate: &Id) -> bool {
        let mut references =
            self.listeners.iter().flat_map(|it| it.default_tls_container_ref.iter().chain(&it.sni_container_refs));
        references.any(|reference| reference.rsplit('/').next() == Some(certificate.as_str()))
    }
}

/// The objects that Kubernetes has listed. They must be listed after the OpenStack resources: a custom resource is
/// written before its OpenStack resource is created, so the owner of every listed resource is then included.
#[derive(Clone, Default)]
pub struct KubernetesObjects {
    pub namespaces: Vec<Arc<Namespace>>,
    pub kube_nodes: Vec<Arc<Node>>,
    pub kuryr_nodes: Vec<Arc<KuryrNode>>,
    pub pods: Vec<Arc<Pod>>,
    pub kuryr_ports: Vec<Arc<KuryrPort>>,
    pub pools: Vec<Arc<KuryrPortPool>>,
    pub services: Vec<Arc<Service>>,
    pub kuryr_load_balancers: Vec<Arc<KuryrLoadBalancer>>,
    pub kuryr_ingresses: Vec<Arc<KuryrIngress>>,
    pub kuryr_networks: Vec<Arc<KuryrNetwork>>,
    pub kuryr_network_policies: Vec<Arc<KuryrNetworkPolicy>>,
    pub stateful_sets: Vec<Arc<StatefulSet>>,
}

impl KubernetesObjects {
    /// Returns a kind that every cluster has objects of, but whose list is empty. The lists cannot be trusted then.
    pub fn missing_kind(&self) -> Option<&'static str> {
        let lists = [("namespaces", self.namespaces.len()), ("Services", self.services.len())];
        lists.into_iter().find_map(|(kind, count)| (count == 0).then_some(kind))
    }

    /// Returns the namespaces that contain custom resources of ours, but are not in the list of namespaces.
    pub fn missing_namespaces(&self) -> BTreeSet<String> {
        let listed: HashSet<_> = self.namespaces.iter().map(|namespace| namespace.name()).collect();
        let names = (self.kuryr_ports.iter().map(|it| it.names()))
            .chain(self.kuryr_load_balancers.iter().map(|it| it.names()))
            .chain(self.kuryr_networks.iter().map(|it| it.names()))
            .chain(self.kuryr_network_policies.iter().map(|it| it.names()));
        names
            .map(|(namespace, _)| namespace)
            .filter(|it| !it.is_empty() && !listed.contains(it))
            .map(Into::into)
            .collect()
    }

    /// Returns a copy without the KuryrPorts, KuryrLoadBalancers and KuryrNetworks in `namespaces`. Those whose pod or
    /// Service still exists are kept.
    fn without_custom_resources_in(&self, namespaces: &BTreeSet<String>) -> Self {
        let is_elsewhere = |(namespace, _): (&str, &str)| !namespaces.contains(namespace);
        let mut rest = self.clone();
        rest.kuryr_ports.retain(|it| is_elsewhere(it.names()) || self.pods.iter().any(|pod| it.is_for(pod)));
        rest.kuryr_load_balancers
            .retain(|it| is_elsewhere(it.names()) || self.services.iter().any(|one| it.is_for(one)));
        rest.kuryr_networks.retain(|it| is_elsewhere(it.names()));
        rest
    }
}

/// The kinds of resource, in the order in which they can be deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    FloatingIp,
    LoadBalancer,
    Certificate,
    /// A user's port that a pod has borrowed. It is handed back instead of being deleted.
    BorrowedPort,
    Port,
    Trunk,
    /// A QoS policy that Kuryr created to limit the bandwidth of pods.
    QosPolicy,
    Network,
    SecurityGroup,
}

impl Kind {
    pub const ALL: [Self; 9] = [
        Self::FloatingIp,
        Self::LoadBalancer,
        Self::Certificate,
        Self::BorrowedPort,
        Self::Port,
        Self::Trunk,
        Self::QosPolicy,
        Self::Network,
        Self::SecurityGroup,
    ];
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FloatingIp => "floating IP",
            Self::LoadBalancer => "load balancer",
            Self::Certificate => "certificate",
            Self::BorrowedPort => "port loan",
            Self::Port => "port",
            Self::Trunk => "trunk",
            Self::QosPolicy => "bandwidth limit",
            Self::Network => "network",
            Self::SecurityGroup => "security group",
        })
    }
}

/// One OpenStack resource that belongs to this cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub kind: Kind,
    pub id: Id,
    /// Tells the operator what the resource is or was used for.
    pub purpose: String,
    /// Whether the Python Kuryr created the resource, which therefore has no mark.
    pub is_inherited: bool,
    pub status: ItemStatus,
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ({})", self.kind, self.id, self.purpose)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ItemStatus {
    /// A Kubernetes object accounts for the resource.
    Wanted,
    /// The port has the mark of the pool with this name, but that pool does not list it yet.
    Unlisted(String),
    /// Nothing accounts for the resource, but it must not be deleted, for this reason.
    Held(&'static str),
    /// The resource may be deleted, for this reason.
    Orphan(&'static str),
}

impl Item {
    pub fn is_orphan(&self) -> bool {
        matches!(self.status, ItemStatus::Orphan(_))
    }

    /// Whether this is an unmarked port that no KuryrPort or pool names.
    pub fn is_left_by_python(&self) -> bool {
        self.kind == Kind::Port && self.is_inherited && self.status != ItemStatus::Wanted
    }

    /// Returns the message that reports that the resource has been deleted or handed back.
    pub fn deletion_message(&self) -> String {
        match self.kind {
            Kind::BorrowedPort => format!("Handed back port {} ({})", self.id, self.purpose),
            _ => format!("Deleted {self}"),
        }
    }

    /// Returns why the resource is held or is an orphan, or `None` if something accounts for it.
    pub fn reason(&self) -> Option<&'static str> {
        match self.status {
            ItemStatus::Held(reason) | ItemStatus::Orphan(reason) => Some(reason),
            ItemStatus::Wanted | ItemStatus::Unlisted(_) => None,
        }
    }
}
