//! The controller's copies of Kubernetes objects. There is one watch for each kind, and all reconcilers share it.

use std::sync::Arc;

use crate::api::deployment::Deployment;
use crate::api::hosts::Hosts;
use crate::api::ingress::{Ingress, IngressClass, Route, with_dedicated};
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_network::KuryrNetwork;
use crate::api::kuryr_network_policy::KuryrNetworkPolicy;
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::kuryr_security_group::KuryrSecurityGroup;
use crate::api::namespace::Namespace;
use crate::api::network_policy::NetworkPolicy;
use crate::api::pod::Pod;
use crate::api::service::{EndpointSlice, Service};
use crate::api::{Id, ObjectKey};
use crate::clients::kubernetes;
use crate::clients::kubernetes::{Cache, Cluster};

/// The group of Services that may ask for a particular floating IP.
pub const NAMING_AN_ADDRESS: &str = "naming an address";
/// The group of KuryrLoadBalancers that have a floating IP.
pub const WITH_FLOATING_IP: &str = "with a floating IP";
/// The group of Deployments that have yet to create some pods.
pub const LACKING_PODS: &str = "lacking pods";

pub struct Caches {
    pub namespaces: Cache<Namespace>,
    /// The pods that are on a node, and the NetworkPolicies, are grouped by namespace.
    pub pods: Cache<Pod>,
    pub network_policies: Cache<NetworkPolicy>,
    /// These two are watched only if there are pools.
    pub unscheduled_pods: Cache<Pod>,
    pub deployments: Cache<Deployment>,
    pub kuryr_network_policies: Cache<KuryrNetworkPolicy>,
    pub kuryr_security_groups: Cache<KuryrSecurityGroup>,
    /// The KuryrPorts and the pools are grouped by node.
    pub kuryr_ports: Cache<KuryrPort>,
    pub pools: Cache<KuryrPortPool>,
    pub kuryr_nodes: Cache<KuryrNode>,
    pub nodes: Cache<Node>,
    pub kuryr_clusters: Cache<KuryrCluster>,
    pub kuryr_load_balancers: Cache<KuryrLoadBalancer>,
    /// They are grouped by the id of their network.
    pub kuryr_networks: Cache<KuryrNetwork>,
    pub services: Cache<Service>,
    /// They are grouped by the `namespace/name` of their Service.
    pub endpoint_slices: Cache<EndpointSlice>,
    /// IngressClasses, Ingresses and Routes are watched only if their handler is enabled.
    pub ingress_classes: Cache<IngressClass>,
    pub ingresses: Cache<Ingress>,
    pub routes: Cache<Route>,
    pub kuryr_ingresses: Cache<KuryrIngress>,
}

impl Caches {
    pub fn new() -> Self {
        Self {
            namespaces: Cache::new("The watch of namespaces"),
            pods: Cache::new("The watch of pods").indexed_by(Pod::namespace),
            network_policies: Cache::new("The watch of NetworkPolicies").indexed_by(NetworkPolicy::namespace),
            unscheduled_pods: Cache::new("The watch of unscheduled pods"),
            deployments: Cache::<Deployment>::new("The watch of Deployments")
                .indexed_by(|deployment| if deployment.missing.is_some() { LACKING_PODS } else { "" }),
            kuryr_network_policies: Cache::new("The watch of KuryrNetworkPolicies"),
            kuryr_security_groups: Cache::new("The watch of KuryrSecurityGroups"),
            kuryr_ports: Cache::<KuryrPort>::new("The watch of KuryrPorts")
                .indexed_by(|kuryr_port| &kuryr_port.spec.pod_node_name),
            pools: Cache::<KuryrPortPool>::new("The watch of KuryrPortPools").indexed_by(|pool| &pool.spec.node_name),
            kuryr_nodes: Cache::new("The watch of KuryrNodes"),
            nodes: Cache::new("The watch of Nodes"),
            kuryr_clusters: Cache::new("The watch of the KuryrCluster"),
            kuryr_load_balancers: Cache::<KuryrLoadBalancer>::new("The watch of KuryrLoadBalancers")
                .indexed_by(|kuryr_lb| if kuryr_lb.status.public_ip.is_some() { WITH_FLOATING_IP } else { "" }),
            kuryr_networks: Cache::<KuryrNetwork>::new("The watch of KuryrNetworks")
                .indexed_by(|network| network.status.net_id.as_ref().map_or("", Id::as_str)),
            services: Cache::<Service>::new("The watch of Services")
                .indexed_by(|service| if service.may_name_an_address() { NAMING_AN_ADDRESS } else { "" }),
            endpoint_slices: Cache::<EndpointSlice>::new("The watch of EndpointSlices")
                .indexed_by(|slice| &slice.service)
                .reporting_moves(),
            ingress_classes: Cache::new("The watch of IngressClasses"),
            ingresses: Cache::new("The watch of Ingresses"),
            routes: Cache::new("The watch of Routes").optional(),
            kuryr_ingresses: Cache::new("The watch of KuryrIngresses"),
        }
    }

    pub fn hosts(&self) -> Hosts {
        let pairs = Vec::from_iter(self.nodes.all().into_iter().map(|node| (self.kuryr_nodes.get(&node.key()), node)));
        Hosts::new(pairs.iter().map(|(kuryr_node, node)| (&**node, kuryr_node.as_deref())))
    }

    /// Returns our IngressClasses, and one for each Ingress that has a load balancer of its own.
    pub fn served_classes(&self) -> Vec<IngressClass> {
        let (classes, ingresses) = (self.ingress_classes.all(), self.ingresses.all());
        with_dedicated(classes.iter().map(|it| &**it).filter(|it| it.is_ours), ingresses.iter().map(|it| &**it))
    }

    pub fn node(&self, name: &str) -> Option<Arc<Node>> {
        self.nodes.by_names(("", name))
    }

    pub fn has_namespace(&self, name: &str) -> bool {
        self.namespaces.by_names(("", name)).is_some()
    }

    /// Whether nothing can run on the node any more. A Node that is not in the cache may just be new, so the API server
    /// is asked in that case.
    pub async fn is_node_lost(&self, cluster: &Cluster, name: &str) -> Result<bool, kubernetes::Error> {
        match self.node(name) {
            Some(node) => Ok(node.is_dead()),
            None => Ok(cluster.get::<Node>(&ObjectKey::cluster_wide(name)).await?.is_none()),
        }
    }

    /// Makes every cache list its objects again. After a pause or a network partition, a watch may have died or be far
    /// behind.
    pub async fn invalidate(&self) {
        tokio::join!(
            self.namespaces.invalidate(),
            self.pods.invalidate(),
            self.unscheduled_pods.invalidate(),
            self.deployments.invalidate(),
            self.kuryr_ports.invalidate(),
            self.kuryr_nodes.invalidate(),
            self.nodes.invalidate(),
            self.kuryr_clusters.invalidate(),
            self.pools.invalidate(),
            self.kuryr_networks.invalidate(),
            self.network_policies.invalidate(),
            self.kuryr_network_policies.invalidate(),
            self.kuryr_security_groups.invalidate(),
            self.services.invalidate(),
            self.endpoint_slices.invalidate(),
            self.kuryr_load_balancers.invalidate(),
            self.ingress_classes.invalidate(),
            self.ingresses.invalidate(),
            self.routes.invalidate(),
            self.kuryr_ingresses.invalidate(),
        );
    }
}
