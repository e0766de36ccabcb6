//! Tests of the planner. `cluster` builds the Kubernetes objects, and `cloud` applies a plan to a simulated Neutron.

mod agreement;
mod cloud;
mod cluster;
mod isolation;
mod sharing;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use self::cloud::Cloud;
use self::cluster::{TestCluster, address, environment};
use super::group_state::GroupState;
use super::groups::{GroupKey, Remote};
use super::kuryr_network_policy::{Applied, build_manifest};
use super::membership::scopes;
use super::notices::{CLIENT_HIDDEN, NOT_IN_FULL, SERVICE_PARTLY_ALLOWED};
use super::rules::MAX_RULES;
use super::{Environment, Plan, Proxy, plan};
use crate::api::kuryr_network_policy::{FullKuryrNetworkPolicy, KuryrNetworkPolicy};
use crate::api::kuryr_node::HostPort;
use crate::api::neutron::SecurityGroupWithRules;
use crate::api::service::Protocol;
use crate::testing::{STORED_POLICY, from, id};

fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

/// Builds a cluster in which `web` at 10.0.0.1 may call `db` at 10.0.0.2, whose Service is at 10.96.0.1. The policies
/// limit the egress of `web` and the ingress of `db` to that connection.
fn shop() -> TestCluster {
    let mut cluster = TestCluster::empty();
    cluster.add_pod("x", json!({"app": "web"}), json!([]));
    add_db(&mut cluster, json!({"app": "db"}));
    cluster.add_service("x", json!({"app": "db"}), json!({"protocol": "TCP", "port": 80, "targetPort": "sql"}));
    let ingress = json!([{"from": [{"podSelector": app("web")}], "ports": [{"port": 5432}]}]);
    cluster.add_policy("x", json!({"podSelector": app("db"), "ingress": ingress}));
    let egress = json!([{"to": [{"podSelector": app("db")}], "ports": [{"port": "sql"}]}]);
    cluster.add_policy("x", json!({"podSelector": app("web"), "egress": egress}));
    cluster
}

fn add_db(cluster: &mut TestCluster, labels: Value) {
    cluster.add_pod("x", labels, json!([{"name": "sql", "protocol": "TCP", "containerPort": 5432}]));
}

fn reasons(plan: &Plan) -> Vec<&'static str> {
    plan.policies.values().flat_map(|policy| policy.notices.iter()).map(|(reason, _)| reason).collect()
}

#[test]
fn pods_that_come_and_go_write_no_rule() {
    let mut cluster = shop();
    let mut cloud = Cloud::of(&cluster);
    let writes = cloud.rule_writes;
    for _ in 0..3 {
        add_db(&mut cluster, json!({"app": "db"}));
        cluster.add_pod("x", json!({"app": "web"}), json!([]));
        cloud.settle(&cluster);
        cluster.pods.drain(..2);
        cloud.settle(&cluster);
    }
    assert_eq!(cloud.rule_writes, writes);
}

#[test]
fn each_case_in_which_a_policy_allows_less_gets_a_notice() {
    let notices = |change: fn(&mut TestCluster, &mut Environment)| {
        let mut cluster = shop();
        let mut environment = environment();
        change(&mut cluster, &mut environment);
        reasons(&plan(&cluster.snapshot(), &environment))
    };
    assert_eq!(notices(|_, _| ()), [""; 0]);
    assert_eq!(notices(|_, environment| environment.has_kube_proxy = true), [CLIENT_HIDDEN]);
    assert_eq!(notices(|_, environment| environment.proxy = Some(Proxy::Unknown)), [CLIENT_HIDDEN]);
    assert_eq!(
        notices(|cluster, _| cluster.services[0]["spec"]["ports"][0]["nodePort"] = 30080.into()),
        [CLIENT_HIDDEN]
    );
    assert_eq!(
        notices(|cluster, _| cluster.pods[1]["spec"]["containers"][0]["ports"][0]["hostPort"] = 5432.into()),
        [CLIENT_HIDDEN]
    );
    fn partly(cluster: &mut TestCluster, _: &mut Environment) {
        cluster.policies[1]["spec"]["egress"][0]["to"][0]["podSelector"] = json!({"matchLabels": {"tier": "a"}});
        add_db(cluster, json!({"app": "db", "tier": "a"}));
    }
    assert_eq!(notices(partly), [SERVICE_PARTLY_ALLOWED]);
    let translated = |cluster: &mut TestCluster, environment: &mut Environment| {
        partly(cluster, environment);
        environment.nodes_without_hooks.clear();
    };
    assert_eq!(notices(translated), [""; 0]);
}

#[test]
fn an_egress_block_decides_about_a_nodes_port_by_the_nodes_own_address() {
    let kubelet = HostPort {
        protocol: Protocol::Tcp,
        address: ([192, 0, 2, 11], 10250).into(),
        via: ([10, 244, 0, 11], 10250).into(),
    };
    let allows = |block| {
        let mut cluster = TestCluster::empty();
        cluster.add_policy("x", json!({"policyTypes": ["Egress"], "egress": [{"to": [{"ipBlock": block}]}]}));
        let plan = plan(&cluster.snapshot(), &Environment { relays: vec![kubelet], ..environment() });
        let own = plan.groups.iter().filter(|(key, _)| key.is_rule_group()).flat_map(|(_, group)| &group.rules);
        own.into_iter().any(|rule| matches!(rule.remote, Remote::Prefix(prefix) if prefix.contains(&kubelet.via.ip())))
    };
    assert!(allows(json!({"cidr": "192.0.2.0/24"})) && allows(json!({"cidr": "0.0.0.0/0"})));
    assert!(!allows(json!({"cidr": "198.51.100.0/24"})) && !allows(json!({"cidr": "10.0.0.0/8"})));
    assert!(allows(json!({"cidr": "10.244.0.11/32"})));
    assert!(!allows(json!({"cidr": "0.0.0.0/0", "except": ["192.0.2.0/24"]})));
}

#[test]
fn a_huge_policy_is_cut_short_and_says_so() {
    let ports: Vec<_> = (1..=200).map(|port| json!({"port": port})).collect();
    let peers: Vec<_> = (0..200).map(|last| json!({"ipBlock": {"cidr": format!("198.51.100.{last}/32")}})).collect();
    let mut cluster = TestCluster::empty();
    cluster.add_policy("x", json!({"ingress": [{"from": peers, "ports": ports}]}));
    let plan = plan(&cluster.snapshot(), &environment());
    assert_eq!(plan.groups.values().map(|group| group.rules.len()).max(), Some(MAX_RULES));
    assert_eq!(reasons(&plan), [NOT_IN_FULL]);
}

#[test]
fn an_amphoras_listener_admits_whom_its_backends_would() {
    let environment =
        Environment { proxy: Some(Proxy::From(vec!["10.96.128.0/17".parse().unwrap()])), ..environment() };
    let mut cluster = shop();
    cluster.add_pod("x", json!({"app": "stranger"}), json!([]));
    let admits = |cluster: &TestCluster, client: &str| {
        let allowed_clients = plan(&cluster.snapshot(), &environment).allowed_clients.into_values().next();
        allowed_clients.is_none_or(|allowed_clients| {
            allowed_clients[&(Protocol::Tcp, 80)].iter().any(|it| it.contains(&address(client)))
        })
    };
    let clients = ["10.0.0.1", "fd00::1", "10.0.0.202", "10.0.0.200", "10.0.0.6", "10.0.0.201"];
    assert_eq!(clients.map(|client| admits(&cluster, client)), [true, true, true, false, false, false]);
    cluster.policies.remove(0);
    assert!(admits(&cluster, "10.0.0.6"));
}

#[test]
fn a_duplicate_or_a_group_whose_mark_was_changed_is_retired_and_another_clusters_is_left() {
    let group = |id: &str, description: String| -> SecurityGroupWithRules {
        from(json!({"id": id, "description": description, "security_group_rules": []}))
    };
    let base = GroupKey::base("node1");
    let mut group_state = super::group_state::GroupState::default();
    group_state.replace(vec![group("old", base.mark("us").to_string())], "us");
    let found = ["new", "old"].map(|id| group(id, base.mark("us").to_string()));
    group_state.replace([&found[..], &[group("theirs", base.mark("them").to_string())]].concat(), "us");
    let keys = |group_state: &super::group_state::GroupState| {
        ["old", "new", "theirs"].map(|it| group_state.key_of(&id(it)).cloned())
    };
    assert_eq!(keys(&group_state), [Some(base), Some(GroupKey::retired(&id("new"))), None]);
    group_state.replace(vec![group("old", "mine now".into())], "us");
    assert_eq!(keys(&group_state), [Some(GroupKey::retired(&id("old"))), None, None]);
}

#[test]
fn in_a_takeover_a_running_pod_joins_a_group_with_old_rules_and_leaves_no_old_group() {
    let cluster = shop();
    let mut cloud = Cloud::of(&cluster);
    let snapshot = cluster.snapshot();
    let membership = scopes(&snapshot.policies, &snapshot.namespaces)["x"]
        .membership(&snapshot.pods[1], None, &cloud.environment.original_groups)
        .unwrap();
    let settled = cloud.group_state.assignment(&membership, &cloud.plan, None).unwrap().groups;

    let key = GroupKey::of_policy(&snapshot.policies[0]);
    let adopted = cloud.group_state.get_mut(&key).unwrap();
    let old_rule = json!({"id": "rule", "security_group_id": adopted.id, "direction": "ingress", "ethertype": "IPv4"});
    adopted.rules.push(from(old_rule));
    let inherited = [adopted.id.clone(), id("retired")].into();
    cloud.group_state.update_progress(&key, &cloud.plan.groups[&key], None);

    let present = [id("retired"), id("usual")];
    assert_eq!(cloud.group_state.assignment(&membership, &cloud.plan, Some(&present)), None);
    let joined = cloud.group_state.assignment_in_takeover(&membership, &cloud.plan, &present, &inherited).unwrap();
    assert_eq!(BTreeSet::from_iter(joined.groups), settled.into_iter().chain([id("retired")]).collect());
}

#[test]
fn the_stored_kuryr_network_policy_is_fixed() {
    let stored = from::<FullKuryrNetworkPolicy>(STORED_POLICY.parse().unwrap()).status;
    let keys = Vec::from_iter(stored.groups.iter().map(|group| GroupKey::from_purpose(&group.purpose)));
    let applied = Applied {
        main: stored.brief.security_group_id.as_ref().map(|id| (id, &stored.security_group_rules[..])),
        groups: keys.iter().zip(stored.groups.iter().map(|group| &group.id)).collect(),
        is_complete: true,
        rules: (2, 2),
        notices: Vec::new(),
    };
    let written = build_manifest(&shop().snapshot().policies[0], &applied);
    assert_eq!(written, STORED_POLICY.parse::<Value>().unwrap(), "{written}");
    let status = from::<KuryrNetworkPolicy>(written).status;
    assert_eq!((status.security_group_id, status.applied), (Some(id("id11")), true));
}

#[test]
fn a_pod_joins_a_reported_group_only_if_the_leader_has_planned_the_same_rules() {
    let mut cluster = shop();
    let cloud = Cloud::of(&cluster);
    let reported = |plan: &Plan| {
        let mut group_state = GroupState::from_reports();
        for key in cloud.group_state.existing().keys() {
            group_state.apply_report(key, cloud.group_state.report(key, &cloud.plan).as_ref(), plan.groups.get(key));
        }
        group_state
    };
    let groups = |group_state: &GroupState, cluster: &TestCluster, plan: &Plan| {
        let snapshot = cluster.snapshot();
        let scopes = scopes(&snapshot.policies, &snapshot.namespaces);
        let memberships = snapshot
            .pods
            .iter()
            .map(|pod| scopes[pod.namespace()].membership(pod, None, &cloud.environment.original_groups).unwrap());
        Vec::from_iter(memberships.map(|membership| group_state.assignment(&membership, plan, None)))
    };
    let same = plan(&cluster.snapshot(), &environment());
    let anything = ["10.96.0.1".parse().unwrap()];
    assert_eq!(groups(&reported(&same), &cluster, &same), groups(&cloud.group_state, &cluster, &cloud.plan));
    assert!(!groups(&reported(&same), &cluster, &same).contains(&None) && !reported(&same).exposes(&anything, &same));

    cluster
        .policies
        .iter_mut()
        .for_each(|policy| (policy["spec"]["ingress"], policy["spec"]["egress"]) = (json!([{}]), json!([{}])));
    let ahead = plan(&cluster.snapshot(), &environment());
    assert!(groups(&reported(&ahead), &cluster, &ahead).contains(&None) && reported(&ahead).exposes(&anything, &ahead));
}

#[test]
fn a_published_service_needs_its_clients_addresses_unless_its_backends_admit_anybody() {
    let is_restricted = |ingress: Value| {
        let mut cluster = shop();
        cluster.services[0]["spec"]["type"] = json!("LoadBalancer");
        cluster.policies[0]["spec"]["ingress"] = ingress;
        !plan(&cluster.snapshot(), &environment()).restricted_services.is_empty()
    };
    let from_block = |block: Value| json!([{"from": [{"ipBlock": block}]}]);
    assert!(is_restricted(json!([])) && is_restricted(json!([{"ports": [{"port": 22}]}])));
    assert!(is_restricted(from_block(json!({"cidr": "203.0.113.0/24"}))));
    assert!(is_restricted(from_block(json!({"cidr": "0.0.0.0/0", "except": ["203.0.113.0/24"]}))));
    assert!(!is_restricted(json!([{"from": [{"ipBlock": {"cidr": "0.0.0.0/0"}}, {"ipBlock": {"cidr": "::/0"}}]}])));
    assert!(!is_restricted(json!([{"ports": [{"port": "sql"}]}])));
}
