//! What this release does to a running cluster that the Python Kuryr or release 11 did not.

use std::collections::HashSet;
use std::sync::Arc;

use serde::Serialize;

use super::findings::listed;
use super::projects::{Asset, Refused, project_of};
use crate::config::ControllerSettings;
use crate::model::further::NETWORKS_ANNOTATION;
use crate::model::ingress::IngressClass;
use crate::model::kuryr_node::KuryrNode;
use crate::model::neutron::{Direction, Family, GroupRule, Rule};
use crate::model::policy::NetworkPolicy;
use crate::model::{Id, ObjectKey};
use crate::plan::estate::Census;

/// An object that works today and will work differently.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Change {
    /// Its kind and name, such as `Service shop/web`.
    pub object: String,
    /// A sentence without its full stop, as is the cure.
    pub effect: String,
    pub cure: String,
}

impl Change {
    pub fn new(kind: &str, key: &ObjectKey, effect: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { object: format!("{kind} {key}"), effect: effect.into(), cure: cure.into() }
    }
}

/// The namespaces that name a project which `allowed_projects` lacks.
pub fn of_namespaces(census: &Census, settings: &ControllerSettings, usual: Option<&Id>) -> Vec<Change> {
    let refused = |namespace| {
        let assets = [Asset::Port, Asset::Network, Asset::Group, Asset::Balancer];
        assets.into_iter().find_map(|asset| match project_of(asset, namespace, &settings.projects, usual) {
            Err(Refused::NotAllowed { namespace, project }) => Some(Change::new(
                "Namespace",
                &ObjectKey::cluster_wide(&namespace),
                format!("Nothing new is made for it in its project {project}"),
                format!("Add {project} to [kubernetes] allowed_projects"),
            )),
            _ => None,
        })
    };
    census.namespaces.iter().map(Arc::as_ref).filter_map(refused).collect()
}

/// The running pods that name further networks which Kuryr has not given them, as where Multus does.
pub fn of_pods(census: &Census, settings: &ControllerSettings) -> Vec<Change> {
    if settings.drivers.further.is_none() {
        return Vec::new();
    }
    let without = census.records.iter().filter(|it| it.ports().count() == 1).map(|it| it.key());
    let without = HashSet::<_>::from_iter(without);
    let names_some = |text: &str| !["", "[]"].contains(&text.trim());
    let pods = census.pods.iter().filter(|pod| pod.annotation(NETWORKS_ANNOTATION).is_some_and(names_some));
    let change = |key: ObjectKey| {
        let effect = "Its successors start only if Kuryr can give them the further networks that they name";
        Change::new("Pod", &key, effect, "If Multus serves those, set [kubernetes] multi_vif_drivers = noop")
    };
    pods.map(|pod| pod.key()).filter(|key| without.contains(key)).map(change).collect()
}

/// The policies that have had no effect so far, because the old `kuryr.conf` left them off by default.
pub fn of_idle_policies(census: &Census, policies: &[NetworkPolicy], settings: &ControllerSettings) -> Vec<Change> {
    if !settings.enforce_policies || !census.policy_records.is_empty() {
        return Vec::new();
    }
    let cure = "Check it with `kuryrctl policy check`, or set [kubernetes] pod_security_groups_driver = default";
    policies.iter().map(|policy| Change::new("NetworkPolicy", &policy.key(), "It will be enforced", cure)).collect()
}

/// The features that these settings turn on, and of which the cluster shows no trace yet.
pub fn new_features(census: &Census, classes: &[IngressClass], settings: &ControllerSettings) -> Vec<String> {
    let is_connected = census.nodes.iter().any(|node| node.spec.uplink.is_some());
    let has_classes = classes.iter().any(|class| class.is_ours);
    let features = [
        (settings.services.connect_nodes && !is_connected, "Each node gets a port of its own", "connect_nodes = false"),
        (settings.pools.enabled && census.pools.is_empty(), "Each node gets a pool of ports", "vif_pool_driver = noop"),
        (
            settings.ingress.enabled && has_classes && census.ingress_records.is_empty(),
            "The Ingresses of Kuryr's classes are served",
            "enabled_handlers without ingress",
        ),
    ];
    let told = |(is_new, effect, way_out): (bool, &str, &str)| {
        is_new.then(|| format!("{effect}, unless [kubernetes] has {way_out}."))
    };
    features.into_iter().filter_map(told).collect()
}

pub fn has_nodes_of_release_11(nodes: &[Arc<KuryrNode>]) -> bool {
    nodes.iter().any(|node| node.status.host.version.starts_with("11."))
}

/// Calls that release 11 let through or routed otherwise. No object says whether anybody makes them, so these are
/// for the operator to judge. `usual_rules` are those of `pod_security_groups`.
pub fn changed_paths(
    census: &Census,
    policies: &[NetworkPolicy],
    usual_rules: &[GroupRule],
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
            let spelt_out = Rule { remote_ip_prefix: Some(family.everything()), ..open.clone() };
            !usual_rules.iter().any(|it| it.rule == open || it.rule == spelt_out)
        })
    };
    let (ingress_is_limited, egress_is_limited) = (is_limited(Direction::Ingress), is_limited(Direction::Egress));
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
    let has_balancers = settings.services.enabled && census.balancers.iter().any(|it| it.balancer_id().is_some());
    let proxied = Vec::from_iter(census.nodes.iter().filter(|it| it.uses_kube_proxy()).map(|it| it.name()));
    let proxied = (has_balancers && settings.services.kube_proxy.is_none() && !proxied.is_empty()).then(|| {
        format!(
            "The pods of these nodes call cluster IPs through Octavia in place of kube-proxy, which ends their open \
             connections once: {}. Set [kubernetes] use_kube_proxy = true to keep kube-proxy.",
            listed(proxied)
        )
    });
    [isolating, one_way, proxied].into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::namespace::PROJECT_ANNOTATION;
    use crate::testing::{controller_settings, from, pod, record_with, vif};

    fn objects(changes: Vec<Change>) -> Vec<String> {
        changes.into_iter().map(|change| change.object).collect()
    }

    fn policy(name: &str, types: &[&str]) -> NetworkPolicy {
        from(
            json!({"metadata": {"namespace": "shop", "name": name}, "spec": {"podSelector": {}, "policyTypes": types}}),
        )
    }

    #[test]
    fn a_namespace_is_named_with_the_project_that_must_be_listed() {
        let (project, mut settings) = ("b".repeat(32), controller_settings());
        let namespace =
            |name, annotations: Value| from(json!({"metadata": {"name": name, "annotations": annotations}}));
        let namespaces = [namespace("shop", json!({PROJECT_ANNOTATION: project})), namespace("bar", json!({}))];
        let census = Census { namespaces: namespaces.map(Arc::new).into(), ..Census::default() };
        assert_eq!(of_namespaces(&census, &settings, None), []);
        settings.projects.of_services = true;
        let [change] = &of_namespaces(&census, &settings, None)[..] else { panic!("not one change") };
        assert_eq!(change.object, "Namespace shop");
        assert_eq!(change.cure, format!("Add {project} to [kubernetes] allowed_projects"));
        settings.projects.allowed.push(project);
        assert_eq!(of_namespaces(&census, &settings, None), []);
    }

    #[test]
    fn a_pod_is_named_if_it_runs_without_the_further_networks_that_it_names() {
        let mut settings = controller_settings();
        let census = |networks: &str| {
            let metadata =
                json!({"namespace": "default", "name": "web", "annotations": {NETWORKS_ANNOTATION: networks}});
            Census {
                pods: vec![Arc::new(from(json!({"metadata": metadata})))],
                records: vec![Arc::new(record_with(&pod("uid"), vif()))],
                ..Census::default()
            }
        };
        assert_eq!(objects(of_pods(&census("sriov"), &settings)), ["Pod default/web"]);
        assert_eq!(of_pods(&census("[]"), &settings), []);
        settings.drivers.further = None;
        assert_eq!(of_pods(&census("sriov"), &settings), []);
    }

    #[test]
    fn what_an_old_file_left_off_is_named_until_the_file_turns_it_off() {
        let (census, policies, mut settings) =
            (Census::default(), [policy("deny", &["Ingress"])], controller_settings());
        assert_eq!(objects(of_idle_policies(&census, &policies, &settings)), ["NetworkPolicy shop/deny"]);
        let [port, pool] = &new_features(&census, &[], &settings)[..] else { panic!("not two features") };
        assert!(port.contains("connect_nodes = false") && pool.contains("vif_pool_driver = noop"));
        (settings.enforce_policies, settings.services.connect_nodes, settings.pools.enabled) = (false, false, false);
        assert_eq!(of_idle_policies(&census, &policies, &settings), []);
        assert!(new_features(&census, &[], &settings).is_empty());
    }

    #[test]
    fn a_policy_for_one_direction_is_named_only_if_the_usual_groups_limit_the_other() {
        let policies = [policy("in", &["Ingress"]), policy("out", &["Egress"])];
        let paths = |open: &[&str]| {
            let rule = |direction| {
                from(json!({"id": "r", "security_group_id": "g", "direction": direction, "ethertype": "IPv4"}))
            };
            let rules = Vec::from_iter(open.iter().map(rule));
            changed_paths(&Census::default(), &policies, &rules, &[Family::IPv4], &controller_settings())
        };
        let [own_node] = &paths(&["ingress", "egress"])[..] else { panic!("not one note") };
        assert!(own_node.contains("only their own node: shop/in. "), "{own_node}");
        assert!(paths(&["ingress"])[1].contains("pod_security_groups: shop/in. "));
        assert!(paths(&["egress"])[1].contains("pod_security_groups: shop/out. "));
    }
}
