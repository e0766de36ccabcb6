//! Tests when the nodes are the members of a load balancer, and which ones.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Case, external, member_node, published};
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::testing::from;

const PODS: &str = "10.244.100.1:8080 10.244.100.3:8080";

fn web() -> Case {
    published("ovn").pods_on(&[1, 3])
}

fn local() -> Case {
    web().spec(json!({"externalTrafficPolicy": "Local"}))
}

fn nodes(numbers: &[u8]) -> Vec<String> {
    vec![Vec::from_iter(numbers.iter().map(|number| format!("10.244.{number}.12:30080"))).join(" ")]
}

fn with_member(case: Case, name: &str) -> Case {
    let pool = json!({"id": "p", "listener_id": "", "loadbalancer_id": "b", "name": "shop/web:TCP:80", "project_id": "", "protocol": "TCP"});
    let member = json!({"id": "m", "ip": "10.244.1.12", "name": name, "pool_id": "p", "port": 1, "project_id": "", "subnet_id": ""});
    let stored =
        json!({"metadata": {"namespace": "shop", "name": "web"}, "status": {"pools": [pool], "members": [member]}});
    case.with(|it| it.kuryr_lb = Some(from(stored)))
}

#[test]
fn a_rollout_changes_neither_the_members_nor_the_digest() {
    let digest = |case: Case| case.plan().digest(&from(case.service));
    assert_eq!((web().members(), web().plan().keeps_clients), (nodes(&[1, 2, 3]), false));
    assert_eq!(digest(web()), digest(published("ovn").pods_on(&[2])));
}

#[test]
fn a_node_that_is_down_leaving_or_excluded_is_a_member_only_if_no_other_is_left() {
    for flaw in [
        json!({"status": {}}),
        json!({"spec": {"unschedulable": true}}),
        json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}}),
        json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": ""}}}),
    ] {
        assert_eq!(web().with(|it| it.nodes[1] = member_node(2, flaw.clone())).members(), nodes(&[1, 3]));
        assert_eq!(web().with(|it| it.nodes = vec![member_node(2, flaw)]).members(), nodes(&[2]));
    }
}

#[test]
fn a_large_cluster_has_ten_members_of_which_a_new_node_displaces_at_most_one() {
    let members = |count| {
        let case = web().with(|it| it.nodes = (1..=count).map(|number| member_node(number, json!({}))).collect());
        BTreeSet::from_iter(case.plan().listeners.remove(0).members.into_keys())
    };
    for count in 10..40 {
        assert_eq!(members(count).len(), 10);
        assert!(members(count).difference(&members(count + 1)).count() <= 1);
    }
    assert_ne!(members(10), members(40));
}

#[test]
fn backends_that_must_see_their_clients_are_reached_through_their_own_nodes() {
    let cordoned = local().with(|it| it.nodes[0] = member_node(1, json!({"spec": {"unschedulable": true}})));
    for case in [local(), cordoned, web().with(|it| it.restrictions.needs_client_addresses = true)] {
        assert_eq!((case.members(), case.plan().keeps_clients, case.notices()), (nodes(&[1, 3]), true, String::new()));
    }
}

#[test]
fn the_pods_are_the_members_where_the_nodes_would_let_in_other_clients_or_none() {
    let without_any_source = |it: &mut Case| it.nodes[0].1.spec.node_interface.as_mut().unwrap().any_source = false;
    for case in [
        web().spec(json!({"allocateLoadBalancerNodePorts": false})),
        web().spec(json!({"loadBalancerClass": "example.org/other"})),
        web().spec(json!({"ports": [{"port": 80, "nodePort": 8443}]})),
        web().with(|it| it.settings.balancers.nodes_as_members = false),
        web().with(|it| it.backends.have_own_groups = true),
        web().with(|it| it.open_pod_ports.clear()).with(without_any_source),
        web().with(|it| it.nodes[1..].iter_mut().for_each(|(_, node)| node.status.services = None)),
        local().with(|it| it.backends.have_own_stack = true),
        local().with(without_any_source),
    ] {
        assert_eq!(case.members(), [PODS], "{}", case.service);
    }
    let few = web().with(|it| it.nodes[1..].iter_mut().for_each(|(_, node)| node.status.services = None));
    assert_eq!(with_member(few, "node node1:30080").members(), nodes(&[1]));
}

#[test]
fn with_source_ranges_on_ovn_the_address_is_attached_only_while_all_members_are_nodes() {
    let ranged = |case: Case| case.spec(json!({"loadBalancerSourceRanges": ["198.51.100.0/24"]}));
    let public = FloatingIpSpec::Any(external());
    assert_eq!(with_member(ranged(web()), "node node1:30080").plan().floating_ip, public);
    assert_eq!(with_member(ranged(web()), "shop/web-1:8080").plan().floating_ip, FloatingIpSpec::Detached);
    assert_eq!(
        ranged(web().with(|it| it.backends.have_own_groups = true)).plan().floating_ip,
        FloatingIpSpec::Detached
    );

    let hidden = ranged(local().with(|it| it.backends.have_own_stack = true));
    assert_eq!((hidden.members(), hidden.plan().floating_ip), (nodes(&[1, 3]), public));
    assert!(hidden.notices().contains("do not see their clients"));
}

#[test]
fn a_node_selector_needs_each_of_its_labels() {
    let labelled = |labels: Value| json!({"metadata": {"labels": labels}});
    let case = web().with(|it| {
        it.nodes = vec![
            member_node(1, labelled(json!({"edge": "yes"}))),
            member_node(2, labelled(json!({"edge": "yes", "fast": "very"}))),
            member_node(3, labelled(json!({"edge": "no", "fast": ""}))),
        ];
    });
    assert_eq!(case.clone().asking("node-selector", "edge = yes, fast").members(), nodes(&[2]));
    for malformed in ["edge!=no", "edge in (yes)", "edge==yes", "=yes"] {
        let case = case.clone().asking("node-selector", malformed);
        assert!(case.members() == nodes(&[1, 2, 3]) && case.notices().contains("key=value"), "{malformed}");
    }
    let none = case.asking("node-selector", "slow");
    assert!(none.members() == nodes(&[]) && none.notices().contains("node-selector"));
}
