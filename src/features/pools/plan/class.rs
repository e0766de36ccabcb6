//! Decides which pool serves a pod. A class is a project, a network with its subnets, and a set of security groups. A
//! node has one pool for each class.

use kube::api::ObjectMeta;
use serde_json::json;

use crate::api::kuryr_node::KuryrNode;
use crate::api::kuryr_port::{KuryrPort, NODE_LABEL, node_label};
use crate::api::kuryr_port_pool::{CLUSTER_ANNOTATION, FINALIZER, KuryrPortPool, PoolSpec, PoolStatus};
use crate::api::plug::Driver;
use crate::api::pod_network::PodNetwork;
use crate::api::{Id, digest};

/// Returns `None` until the node's daemon has reported its host name, because nobody would plug the pool's ports.
pub fn pool_name(node: &KuryrNode, network: &PodNetwork) -> Option<String> {
    let name = node.metadata.name.as_ref()?;
    let status = &node.status.host;
    let (project, id, subnets, security_groups) = identity(network);
    let chosen = chosen_parts(network);
    let host = node.parent().map_or(&*status.neutron_host, |parent| parent.port.as_str());
    let mut class = json!([name, host, status.backend, project, id, subnets, security_groups]);
    if chosen != (false, None) {
        class = json!([class, chosen]);
    }
    (!status.neutron_host.is_empty()).then(|| format!("{}-{}", node_label(name), digest(&class)))
}

/// Whether the pool's ports are bound to the host that the node has now. They are not if the node has been given another
/// host name or trunk, as in a copy of a cluster.
pub fn is_for_node(pool: &KuryrPortPool, node: &KuryrNode) -> bool {
    pool.spec.network.as_ref().and_then(|class| pool_name(node, class)).is_some_and(|name| name == pool.name())
}

/// Returns whether both the spec and the status of the KuryrNode show this driver, which means that the daemon uses it.
/// A VM that can have no subports does not count, so no ports are made for it.
pub fn has_applied_driver(node: &KuryrNode, driver: Driver) -> bool {
    let reported = node.status.host.backend.parse().unwrap_or(Driver::NeutronVif);
    let desired =
        node.spec.nesting.as_ref().map_or(Some(Driver::NeutronVif), |it| it.usable_parent().ok().map(|_| it.driver));
    reported == driver && desired == Some(driver)
}

/// Returns whether a port that was created for one class can serve the other. Names, routes and the MTU may differ.
pub fn is_same_class(one: &PodNetwork, other: &PodNetwork) -> bool {
    identity(one) == identity(other) && chosen_parts(one) == chosen_parts(other)
}

/// Returns whether the pod's port is on this class's network, and in exactly its security groups.
pub fn has_class(kuryr_port: &KuryrPort, class: &PodNetwork) -> bool {
    kuryr_port.status.pool.is_some()
        && kuryr_port.status.security_groups.as_ref() == Some(&class.security_groups)
        && kuryr_port.pod_options().class == class.chosen
        && kuryr_port.primary_vif().is_ok_and(|vif| vif.is_some_and(|vif| vif.network.id == class.id))
}

/// Returns the part of the class that comes from pod options. Such a class gets its own pool even if it equals the
/// default class, because its pool must survive a change to `kuryr.conf`.
fn chosen_parts(class: &PodNetwork) -> (bool, Option<&[Id]>) {
    (class.chosen.subnets, class.chosen.groups.as_deref())
}

fn identity(class: &PodNetwork) -> (&Option<Id>, &Id, Vec<&Id>, &[Id]) {
    (&class.project, &class.id, class.subnets.iter().map(|subnet| &subnet.id).collect(), &class.security_groups)
}

pub fn empty_pool(name: &str, node: &KuryrNode, network: &PodNetwork, settings: &str, cluster: &str) -> KuryrPortPool {
    let node_name = node.metadata.name.clone().unwrap_or_default();
    KuryrPortPool {
        metadata: ObjectMeta {
            name: Some(name.into()),
            labels: Some([(NODE_LABEL.into(), node_label(&node_name))].into()),
            annotations: Some([(CLUSTER_ANNOTATION.into(), cluster.into())].into()),
            finalizers: Some(vec![FINALIZER.into()]),
            ..ObjectMeta::default()
        }
        .into(),
        spec: PoolSpec {
            node_name: node_name.into(),
            neutron_host: node.status.host.neutron_host.as_str().into(),
            backend: node.status.host.backend.as_str().into(),
            parent: node.parent().cloned(),
            settings: settings.into(),
            network: Some(network.clone()),
            ..PoolSpec::default()
        },
        status: PoolStatus::default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{from, id, network};

    fn node(host: &str) -> KuryrNode {
        from(json!({"metadata": {"name": "node1"}, "status": {"neutronHost": host, "backend": "ovn"}}))
    }

    #[test]
    fn the_digest_is_stable() {
        // The published FNV-1a value of "1" is af63ac4c86019afc.
        assert_eq!(digest(&json!(1)), "af63ac4c86");
    }

    #[test]
    fn security_groups_and_host_change_the_pool_name_but_routes_do_not() {
        let name = pool_name(&node("node1"), &network()).unwrap();
        let mut regrouped = network();
        let mut rerouted = network();
        regrouped.security_groups = [&regrouped.security_groups[..], &[id("other")]].concat().into();
        let mut subnets = rerouted.subnets.to_vec();
        subnets[0].gateway = None;
        rerouted.subnets = subnets.into();
        assert_ne!(pool_name(&node("node1"), &regrouped).unwrap(), name);
        assert_ne!(pool_name(&node("node1.example.org"), &network()).unwrap(), name);
        assert_eq!(pool_name(&node("node1"), &rerouted).unwrap(), name);
        assert_eq!(pool_name(&node(""), &network()), None);
    }

    #[test]
    fn a_pool_is_not_for_a_node_that_has_another_host_name_now() {
        let name = pool_name(&node("original"), &network()).unwrap();
        let pool = empty_pool(&name, &node("original"), &network(), "", "c1");
        assert_eq!(["original", "copy"].map(|host| is_for_node(&pool, &node(host))), [true, false]);
    }

    #[test]
    fn a_class_from_pod_options_has_its_own_pool() {
        let node = crate::testing::nested_node();
        let default = crate::testing::network();
        let mut subnets = default.clone();
        let mut groups = default.clone();
        (subnets.chosen.subnets, groups.chosen.groups) = (true, Some(default.security_groups.to_vec()));
        let names =
            std::collections::BTreeSet::from([&default, &subnets, &groups].map(|class| pool_name(&node, class)));
        assert_eq!(names.len(), 3);
        assert!(!is_same_class(&default, &subnets) && !is_same_class(&default, &groups));
    }
}
