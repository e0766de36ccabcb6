//! Tests what a running pod loses when a policy isolates it, and what it must keep.

use std::net::IpAddr;

use serde_json::json;

use super::app;
use super::cloud::Cloud;
use super::cluster::{ORIGINAL_GROUP, Rng, TestCluster, address, any_address};
use crate::api::neutron::Direction::{Egress, Ingress};
use crate::api::neutron::{Direction, Family, Rule, SecurityGroupRule, SecurityGroupWithRules};
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::own_addresses;
use crate::testing::{from, id};

const POD: &str = "10.0.0.1";

fn one_pod() -> TestCluster {
    let mut cluster = TestCluster::empty();
    cluster.add_pod("x", json!({"app": "web"}), json!([]));
    cluster
}

fn only(direction: Direction, prefix: &str) -> Rule {
    Rule { remote_ip_prefix: Some(prefix.parse().unwrap()), ..Rule::any(direction, Family::IPv4) }
}

fn passes(cloud: &Cloud, direction: Direction, other: &str) -> bool {
    cloud.passes(direction, address(POD), address(other), "TCP", 80)
}

#[test]
fn a_policy_for_one_direction_leaves_the_other_as_pod_security_groups_have_it() {
    for (isolated, open) in [(Ingress, Egress), (Egress, Ingress)] {
        let mut cluster = one_pod();
        let mut cloud = Cloud::empty();
        cloud
            .environment
            .original_groups
            .rules
            .insert(id(ORIGINAL_GROUP), Some(vec![only(Ingress, "10.0.0.0/8"), only(Egress, "10.0.0.0/8")]));
        cluster.add_policy("x", json!({"policyTypes": [format!("{isolated:?}")]}));
        cloud.settle(&cluster);
        assert_eq!(["10.0.0.77", "198.51.100.7"].map(|other| passes(&cloud, open, other)), [true, false]);
        assert!(!passes(&cloud, isolated, "10.0.0.77"));
    }
}

#[test]
fn a_chosen_group_stays_unless_it_has_a_rule_for_an_isolated_direction() {
    let mut cluster = one_pod();
    let mut cloud = Cloud::empty();
    cloud.environment.original_groups.rules.extend([
        (id("empty"), Some(Vec::new())),
        (id("out"), Some(vec![only(Egress, "10.0.0.0/8")])),
        (id("both"), Some([any_address(Ingress), vec![only(Egress, "192.0.2.0/24")]].concat())),
        (id("deleted"), None),
    ]);
    let chosen = ["both", "deleted", "empty", "out"].map(id);
    cloud.chosen.insert(cluster.snapshot().pods[0].key(), chosen.to_vec());
    let joined = |cloud: &Cloud| chosen.each_ref().map(|group| cloud.ports[&address(POD)].contains(group));

    cluster.add_policy("x", json!({"policyTypes": ["Ingress"]}));
    cloud.settle(&cluster);
    assert_eq!(joined(&cloud), [false, false, true, true]);
    assert_eq!(["10.0.0.77", "192.0.2.7", "198.51.100.7"].map(|to| passes(&cloud, Egress, to)), [true, true, false]);
    assert!(!passes(&cloud, Ingress, "10.0.0.77"));

    cluster.add_policy("x", json!({"policyTypes": ["Egress"]}));
    cloud.settle(&cluster);
    assert_eq!(joined(&cloud), [false, false, true, false]);
    assert!(!passes(&cloud, Egress, "192.0.2.7"));
}

#[test]
fn a_pod_leaves_the_common_base_group_with_no_gap_for_its_own_node() {
    let mut cluster = one_pod();
    cluster.add_policy("x", json!({"policyTypes": ["Ingress", "Egress"]}));
    for mut rng in (0..20).map(Rng) {
        let mut cloud = Cloud::empty();
        let rule =
            SecurityGroupRule { id: id("nodes"), security_group_id: id("old"), rule: only(Ingress, "10.0.0.200/30") };
        let (project_id, description, tags) = Default::default();
        let old = SecurityGroupWithRules { id: id("old"), rules: vec![rule], project_id, description, tags };
        cloud.group_state.insert(&GroupKey::common_base(), old);
        cloud.ports.insert(address(POD), vec![id("old")]);
        for quota in [Some(0), None] {
            cloud.rule_quota = quota;
            cloud.set_desired_state(&cluster);
            while cloud.step(&mut rng) {
                assert!(passes(&cloud, Ingress, "10.0.0.200"));
            }
        }
        assert!(!passes(&cloud, Ingress, "10.0.0.202") && cloud.group_state.key_of(&id("old")).is_none());
    }
}

#[test]
fn a_node_with_no_port_is_known_by_its_own_address_in_the_nodes_subnets() {
    let node =
        from(json!({"metadata": {}, "status": {"addresses": [{"address": "192.0.2.7"}, {"address": "10.9.9.9"}]}}));
    let subnets = ["192.0.2.0/24", "198.51.100.0/24", "2001:db8::/64"].map(|it| it.parse().unwrap());
    assert_eq!(
        Vec::from_iter(own_addresses(&node, &subnets).iter().map(ToString::to_string)),
        ["192.0.2.7/32", "2001:db8::/64"]
    );
}

#[test]
fn a_pod_is_isolated_before_its_many_peers_join_and_none_of_them_is_cut_off() {
    let mut cluster = one_pod();
    (2..=60).for_each(|number| cluster.add_pod(if number == 30 { "z" } else { "y" }, json!({}), json!([])));
    cluster.namespaces[2]["metadata"]["labels"] = json!({"shut": "out"});
    let peers = Vec::from_iter((2..=60).filter(|it| *it != 30).map(|it| IpAddr::from([10, 0, 0, it])));
    let all_but_z = json!({"matchExpressions": [{"key": "shut", "operator": "DoesNotExist"}]});
    for mut rng in (0..3).map(Rng) {
        let mut cloud = Cloud::of(&cluster);
        let mut cluster = cluster.clone();
        cluster.add_policy(
            "x",
            json!({"podSelector": app("web"), "ingress": [{"from": [{"namespaceSelector": all_but_z}]}]}),
        );
        cloud.set_desired_state(&cluster);
        while cloud.step(&mut rng) {
            assert!(peers.iter().all(|peer| cloud.passes(Ingress, address(POD), *peer, "TCP", 80)));
            let has_a_peer_joined = peers.iter().any(|peer| cloud.ports[peer] != [id(ORIGINAL_GROUP)]);
            assert!(!has_a_peer_joined || !passes(&cloud, Ingress, "10.0.0.30"), "the pod is still open");
        }
        assert!(
            !passes(&cloud, Ingress, "10.0.0.30") && !cloud.group_state.existing().keys().any(GroupKey::is_temporary)
        );
    }
}

#[test]
fn only_a_change_that_allows_a_port_less_is_restricting() {
    let mut cluster = super::shop();
    let mut cloud = Cloud::of(&cluster);
    let isolated = cloud.ports[&address(POD)].clone();
    let original = vec![id(ORIGINAL_GROUP)];
    let peers =
        isolated.iter().find(|group| cloud.group_state.key_of(group).is_some_and(GroupKey::is_peer_group)).unwrap();
    let as_a_peer = vec![id(ORIGINAL_GROUP), peers.clone()];
    assert!(cloud.group_state.is_restricting(&cloud.plan, &original, &isolated));
    assert!(cloud.group_state.is_restricting(&cloud.plan, &as_a_peer, &original));
    assert!(!cloud.group_state.is_restricting(&cloud.plan, &original, &as_a_peer));
    cluster.policies.clear();
    cloud.set_desired_state(&cluster);
    assert!(!cloud.group_state.is_restricting(&cloud.plan, &isolated, &original));
}
