//! Decides whether a node may give a pod a port by itself, and from which pool. The controller and the daemon use the
//! same functions, so that the controller knows which pods it can leave to the daemon.

use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{GroupGenerations, Offer};
use crate::api::namespace::Namespace;
use crate::api::network_attachment::NETWORKS_ANNOTATION;
use crate::api::pod::Pod;
use crate::api::pod_options::is_pod_option;

/// Why a node gives a pod no port by itself.
#[derive(Debug, thiserror::Error)]
pub enum WaitReason {
    #[error("Only the controller can serve a static pod, or one with options or further networks")]
    NeedsController,
    #[error("The port of an earlier pod with this name has not been deleted yet")]
    Predecessor,
    #[error("The node's copy of the namespace's NetworkPolicies is out of date")]
    OutdatedPolicies,
    #[error(
        "The node has no pool with the pod's network and security groups, as happens for a new workload and after a \
         NetworkPolicy is created or edited"
    )]
    NoPool,
    #[error("The pool {0} has no idle port for it")]
    EmptyPool(String),
}

/// Whether a node can tell the pod's class. It cannot if an annotation needs a grant or a lookup in Neutron. A static
/// pod is left to the controller too, because its UID in the API changes while it runs.
pub fn node_can_decide(pod: &Pod, namespace: &Namespace) -> bool {
    let of_namespace = namespace.metadata.annotations.iter().flatten();
    let mut annotations = pod.metadata.annotations.iter().chain(of_namespace);
    pod.static_uid().is_none() && !annotations.any(|(key, _)| is_pod_option(key) || key == NETWORKS_ANNOTATION)
}

/// Whether the KuryrPort of the pod's name still belongs to an earlier pod, and can go only with Neutron's help. The
/// pod must not start meanwhile, because no new policy can be applied to a pod without a KuryrPort.
pub fn awaits_predecessor(pod: &Pod, kuryr_port: Option<&KuryrPort>) -> bool {
    kuryr_port.is_some_and(|it| !it.is_for(pod) && it.claim().is_none())
}

/// Returns the values of a namespace's project annotation that put its pods into `project`.
pub fn annotations_for(project: Option<&Id>, default_project: Option<&Id>) -> Vec<String> {
    let absent = (project == default_project).then(String::new);
    absent.into_iter().chain(project.map(Id::to_string)).collect()
}

/// Whether the offer is for a pod of this namespace. `groups` holds what the policies give the pod, or `None` if the
/// namespace's current policies are not known.
pub fn is_offered(offer: &Offer, namespace: &Namespace, groups: Option<&GroupGenerations>) -> bool {
    let project = namespace.project.as_deref().unwrap_or_default().trim();
    offer.namespace_uid.as_deref().is_none_or(|uid| uid == namespace.uid())
        && offer.projects.as_ref().is_none_or(|projects| projects.iter().any(|it| it == project))
        && (offer.ignores_policies || groups == Some(&offer.groups))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::features::pools::plan::port_state::PortState;
    use crate::testing::{claiming, from, id, kuryr_port_with, pod, pool_of, vif};

    fn namespace(uid: &str, annotations: Value) -> Namespace {
        from(json!({"metadata": {"name": "shop", "uid": uid, "annotations": annotations}}))
    }

    #[test]
    fn any_option_of_a_pod_or_its_namespace_leaves_the_pod_to_the_controller() {
        let decides = |of_pod: Value, of_namespace: Value| {
            node_can_decide(&from(json!({"metadata": {"annotations": of_pod}})), &namespace("a", of_namespace))
        };
        let harmless = json!({"prometheus.io/scrape": "true", "kuryr.openstack.org/translate-cluster-ips": "false"});
        assert!(decides(harmless.clone(), harmless));
        for key in ["kuryr.openstack.org/subnet", "kuryr.openstack.org/misspelt", "kubernetes.io/egress-bandwidth"] {
            assert!(!decides(json!({key: "x"}), json!({})) && !decides(json!({}), json!({key: "x"})), "{key}");
        }
        for key in ["k8s.v1.cni.cncf.io/networks", "kubernetes.io/config.mirror"] {
            assert!(!decides(json!({key: "x"}), json!({})), "{key}");
        }
    }

    #[test]
    fn a_pod_waits_only_for_a_predecessor_whose_port_is_from_no_pool() {
        let made_for = |uid| Some(kuryr_port_with(&pod(uid), vif()));
        let pooled = claiming(&pool_of(&[("a", PortState::InUse)]), "old", "a");
        let kuryr_ports = [None, made_for("new"), made_for("old"), Some(pooled)];
        assert_eq!(kuryr_ports.map(|it| awaits_predecessor(&pod("new"), it.as_ref())), [false, false, true, false]);
    }

    #[test]
    fn an_offer_needs_the_same_groups_at_the_same_generations() {
        let groups = |generation| GroupGenerations::from_iter([("base/n".into(), 0), ("rules/p/s".into(), generation)]);
        let offer = Offer { groups: groups(2), ..Offer::default() };
        let shop = namespace("a", json!({}));
        let pods = [Some(groups(2)), Some(groups(3)), Some(GroupGenerations::new()), None];
        assert_eq!(pods.clone().map(|it| is_offered(&offer, &shop, it.as_ref())), [true, false, false, false]);
        assert!(!is_offered(&Offer::default(), &shop, None));
        let unenforced = Offer { ignores_policies: true, ..Offer::default() };
        assert!(pods.iter().all(|it| is_offered(&unenforced, &shop, it.as_ref())));
    }

    #[test]
    fn a_namespaces_network_and_project_serve_no_other_namespace() {
        let none = GroupGenerations::new();
        let own_network = Offer { namespace_uid: Some("a".into()), ..Offer::default() };
        assert_eq!(
            ["a", "b"].map(|uid| is_offered(&own_network, &namespace(uid, json!({})), Some(&none))),
            [true, false]
        );

        let serves = |project: &str, annotation: &str| {
            let projects = Some(annotations_for(Some(&id(project)), Some(&id("default"))));
            let namespace = namespace("a", json!({"openstack.org/kuryr-project": annotation}));
            is_offered(&Offer { projects: projects.map(Into::into), ..Offer::default() }, &namespace, Some(&none))
        };
        assert_eq!(["", "default", " bank "].map(|it| serves("default", it)), [true, true, false]);
        assert_eq!(["", "default", " bank "].map(|it| serves("bank", it)), [false, false, true]);
    }
}
