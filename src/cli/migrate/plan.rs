//! Works out how this release treats a running cluster differently from the Python Kuryr or release 11.

use std::collections::HashSet;
use std::sync::Arc;

use crate::api::findings::listed;
use crate::api::ingress::IngressClass;
use crate::api::kuryr_node::KuryrNode;
use crate::api::namespace::ProjectRefused;
use crate::api::network_attachment::NETWORKS_ANNOTATION;
use crate::api::network_policy::NetworkPolicy;
use crate::api::neutron::{Direction, Family, Rule, SecurityGroupRule};
use crate::api::service::Service;
use crate::api::{Id, ObjectKey};
use crate::config::ControllerSettings;
use crate::features::services::plan::exposure::is_ours_to_publish;
use crate::gc::plan::KubernetesObjects;
use crate::shared::load_balancer::plan::provider::OVN;
use crate::shared::plan::upgrade::Change;
use crate::shared::topology::plan::projects::{ProjectResource, project_of};

/// Returns a change for each namespace that names a project which is not in `allowed_projects`.
pub fn of_namespaces(objects: &KubernetesObjects, settings: &ControllerSettings, usual: Option<&Id>) -> Vec<Change> {
    let refused = |namespace| {
        let assets = [
            ProjectResource::Port,
            ProjectResource::Network,
            ProjectResource::SecurityGroup,
            ProjectResource::LoadBalancer,
        ];
        assets.into_iter().find_map(|asset| match project_of(asset, namespace, &settings.projects, usual) {
            Err(ProjectRefused::NotAllowed { namespace, project }) => Some(Change::new(
                "Namespace",
                &ObjectKey::cluster_wide(&namespace),
                format!("Nothing new is made for it in its project {project}"),
                format!("Add {project} to [kubernetes] allowed_projects"),
            )),
            _ => None,
        })
    };
    objects.namespaces.iter().map(Arc::as_ref).filter_map(refused).collect()
}

/// Returns a change for each running pod that names further networks which Kuryr has not given it. That is the case
/// where Multus serves them.
pub fn of_pods(objects: &KubernetesObjects, settings: &ControllerSettings) -> Vec<Change> {
    if settings.drivers.further.is_none() {
        return Vec::new();
    }
    let without = objects.kuryr_ports.iter().filter(|it| it.ports().count() == 1).map(|it| it.key());
    let without = HashSet::<_>::from_iter(without);
    let names_some = |text: &str| !["", "[]"].contains(&text.trim());
    let pods = objects.pods.iter().filter(|pod| pod.annotation(NETWORKS_ANNOTATION).is_some_and(names_some));
    let change = |key: ObjectKey| {
        let effect = "Its successors start only if Kuryr can give them the further networks that they name";
        Change::new("Pod", &key, effect, "If Multus serves those, set [kubernetes] multi_vif_drivers = noop")
    };
    pods.map(|pod| pod.key()).filter(|key| without.contains(key)).map(change).collect()
}

/// Returns a change for each NetworkPolicy that has had no effect so far, because earlier defaults left policies off.
pub fn of_unenforced_policies(
    objects: &KubernetesObjects,
    policies: &[NetworkPolicy],
    settings: &ControllerSettings,
) -> Vec<Change> {
    if !settings.enforce_policies || !objects.kuryr_network_policies.is_empty() {
        return Vec::new();
    }
    let remedy = "Check it with `kuryrctl policy check`, or set [kubernetes] pod_security_groups_driver = default";
    policies.iter().map(|policy| Change::new("NetworkPolicy", &policy.key(), "It will be enforced", remedy)).collect()
}

/// Returns a note for each feature that these settings turn on, and that the cluster does not use yet.
pub fn new_features(
    objects: &KubernetesObjects,
    classes: &[IngressClass],
    settings: &ControllerSettings,
) -> Vec<String> {
    let is_connected = objects.kuryr_nodes.iter().any(|node| node.spec.node_interface.is_some());
    let has_classes = classes.iter().any(|class| class.is_ours);
    let features = [
        (settings.services.connect_nodes && !is_connected, "Each node gets a port of its own", "connect_nodes = false"),
        (
            settings.pools.enabled && objects.pools.is_empty(),
            "Each node gets a pool of ports",
            "vif_pool_driver = noop",
        ),
        (
            settings.ingress.enabled && has_classes && objects.kuryr_ingresses.is_empty(),
            "The Ingresses of Kuryr's classes are served",
            "enabled_handlers without ingress",
        ),
    ];
    let note = |(is_new, effect, opt_out): (bool, &str, &str)| {
        is_new.then(|| format!("{effect}, unless [kubernetes] has {opt_out}."))
    };
    features.into_iter().filter_map(note).collect()
}

pub fn has_nodes_of_release_11(nodes: &[Arc<KuryrNode>]) -> bool {
    nodes.iter().any(|node| node.status.host.version.starts_with("11."))
}

/// Returns notes on traffic that release 11 allowed or routed differently. No object says whether such traffic exists,
/// so the operator must judge. `usual_rules` are the rules of `pod_security_groups`.
pub fn changed_paths(
    objects: &KubernetesObjects,
    policies: &[NetworkPolicy],
    usual_rules: &[SecurityGroupRule],
    families: &[Family],
    settings: &ControllerSettings,
) -> Vec<String> {
    let names = |is_meant: &dyn Fn(&NetworkPolicy) -> bool| {
        let meant = policies.iter().filter(|policy| settings.enforce_policies && is_meant(policy));
        Some(listed(meant.map(NetworkPolicy::key))).filter(|names| !names.is_empty())
    };
    let is_limited = |direction| {
        families.iter().any(|family| {
            let open = Rule::any(direction, *family);
            let spelt_out = Rule { remote_ip_prefix: Some(family.all_addresses()), ..open.clone() };
            !usual_rules.iter().any(|it| it.rule == open || it.rule == spelt_out)
        })
    };
    let ingress_is_limited = is_limited(Direction::Ingress);
    let egress_is_limited = is_limited(Direction::Egress);
    let isolating = names(&|policy| policy.ingress.is_some()).map(|names| {
        format!(
            "The pods of these NetworkPolicies admit only their own node: {names}. Give other nodes and host-network \
             pods that call them, such as an API server that calls a webhook, a rule with an ipBlock."
        )
    });
    let one_way = |policy: &NetworkPolicy| {
        (policy.ingress.is_none() && ingress_is_limited) || (policy.egress.is_none() && egress_is_limited)
    };
    let one_way = names(&one_way).map(|names| {
        format!(
            "These NetworkPolicies isolate one direction, and in the other their pods keep the limits of \
             pod_security_groups: {names}. Add what those pods need to that group."
        )
    });
    let has_balancers =
        settings.services.enabled && objects.kuryr_load_balancers.iter().any(|it| it.load_balancer_id().is_some());
    let proxied = Vec::from_iter(objects.kuryr_nodes.iter().filter(|it| it.uses_kube_proxy()).map(|it| it.name()));
    let proxied = (has_balancers && settings.services.kube_proxy.is_none() && !proxied.is_empty()).then(|| {
        format!(
            "The pods of these nodes call cluster IPs through Octavia in place of kube-proxy, which ends their open \
             connections once: {}. Set [kubernetes] use_kube_proxy = true to keep kube-proxy.",
            listed(proxied)
        )
    });
    let is_hidden = |service: &&Arc<Service>| {
        let is_on_ovn = objects.kuryr_load_balancers.iter().any(|it| it.is_for(service) && it.provider() == OVN);
        let declines = service.keeps_client_address() || service.spec.allocate_load_balancer_node_ports == Some(false);
        is_ours_to_publish(service, &settings.services.balancers) && is_on_ovn && !declines
    };
    let hidden = listed(objects.services.iter().filter(is_hidden).map(|it| it.key()));
    let are_members = settings.services.connect_nodes && settings.services.balancers.nodes_as_members;
    let hidden = (are_members && !hidden.is_empty()).then(|| {
        format!(
            "The pods of these Services no longer see the addresses of the load balancer's clients, unless a \
             NetworkPolicy or security group needs them: {hidden}. If an application does, set externalTrafficPolicy: \
             Local."
        )
    });
    [isolating, one_way, proxied, hidden].into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::namespace::PROJECT_ANNOTATION;
    use crate::testing::{controller_settings, from, kuryr_port_with, pod, vif};

    fn names(changes: Vec<Change>) -> Vec<String> {
        changes.into_iter().map(|change| change.object).collect()
    }

    fn policy(name: &str, types: &[&str]) -> NetworkPolicy {
        from(
            json!({"metadata": {"namespace": "shop", "name": name}, "spec": {"podSelector": {}, "policyTypes": types}}),
        )
    }

    #[test]
    fn a_namespace_is_named_with_the_project_that_must_be_listed() {
        let project = "b".repeat(32);
        let mut settings = controller_settings();
        let namespace =
            |name, annotations: Value| from(json!({"metadata": {"name": name, "annotations": annotations}}));
        let namespaces = [namespace("shop", json!({PROJECT_ANNOTATION: project})), namespace("bar", json!({}))];
        let objects = KubernetesObjects { namespaces: namespaces.map(Arc::new).into(), ..KubernetesObjects::default() };
        assert_eq!(of_namespaces(&objects, &settings, None), []);
        settings.projects.of_services = true;
        let [change] = &of_namespaces(&objects, &settings, None)[..] else { panic!("not one change") };
        assert_eq!(change.object, "Namespace shop");
        assert_eq!(change.remedy, format!("Add {project} to [kubernetes] allowed_projects"));
        settings.projects.allowed.push(project);
        assert_eq!(of_namespaces(&objects, &settings, None), []);
    }

    #[test]
    fn a_pod_is_named_if_it_runs_without_the_further_networks_that_it_names() {
        let mut settings = controller_settings();
        let objects = |networks: &str| {
            let metadata =
                json!({"namespace": "default", "name": "web", "annotations": {NETWORKS_ANNOTATION: networks}});
            KubernetesObjects {
                pods: vec![Arc::new(from(json!({"metadata": metadata})))],
                kuryr_ports: vec![Arc::new(kuryr_port_with(&pod("uid"), vif()))],
                ..KubernetesObjects::default()
            }
        };
        assert_eq!(names(of_pods(&objects("sriov"), &settings)), ["Pod default/web"]);
        assert_eq!(of_pods(&objects("[]"), &settings), []);
        settings.drivers.further = None;
        assert_eq!(of_pods(&objects("sriov"), &settings), []);
    }

    #[test]
    fn a_feature_that_was_off_by_default_is_named_until_kuryr_conf_turns_it_off() {
        let objects = KubernetesObjects::default();
        let policies = [policy("deny", &["Ingress"])];
        let mut settings = controller_settings();
        assert_eq!(names(of_unenforced_policies(&objects, &policies, &settings)), ["NetworkPolicy shop/deny"]);
        let [port, pool] = &new_features(&objects, &[], &settings)[..] else { panic!("not two features") };
        assert!(port.contains("connect_nodes = false") && pool.contains("vif_pool_driver = noop"));
        (settings.enforce_policies, settings.services.connect_nodes, settings.pools.enabled) = (false, false, false);
        assert_eq!(of_unenforced_policies(&objects, &policies, &settings), []);
        assert!(new_features(&objects, &[], &settings).is_empty());
    }

    #[test]
    fn a_policy_for_one_direction_is_named_only_if_the_usual_groups_limit_the_other() {
        let policies = [policy("in", &["Ingress"]), policy("out", &["Egress"])];
        let paths = |open: &[&str]| {
            let rule = |direction| {
                from(json!({"id": "r", "security_group_id": "g", "direction": direction, "ethertype": "IPv4"}))
            };
            let rules = Vec::from_iter(open.iter().map(rule));
            changed_paths(&KubernetesObjects::default(), &policies, &rules, &[Family::IPv4], &controller_settings())
        };
        let [own_node] = &paths(&["ingress", "egress"])[..] else { panic!("not one note") };
        assert!(own_node.contains("only their own node: shop/in. "), "{own_node}");
        assert!(paths(&["ingress"])[1].contains("pod_security_groups: shop/in. "));
        assert!(paths(&["egress"])[1].contains("pod_security_groups: shop/out. "));
    }
}
