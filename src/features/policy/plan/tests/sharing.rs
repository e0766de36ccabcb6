//! Tests that one namespace's policies cannot use up the quota or the time that other namespaces need.

use serde_json::{Value, json};

use super::cloud::Cloud;
use super::cluster::{TestCluster, address, environment};
use super::{app, shop};
use crate::api::neutron::Direction::Ingress;
use crate::features::policy::plan::frontends::Frontends;
use crate::features::policy::plan::group_state::Urgency;
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::index::Index;
use crate::features::policy::plan::membership::scopes;
use crate::features::policy::plan::notices::NOT_IN_FULL;
use crate::features::policy::plan::plan;
use crate::features::policy::plan::rules::Builder;

/// Lets the namespace `y` fill the quota first, and checks that the policies of the shop in `x` are still applied.
fn assert_the_shop_gets_its_room(mut cloud: Cloud, greedy_rule: &Value) -> Cloud {
    let mut cluster = shop();
    let shops = std::mem::take(&mut cluster.policies);
    cluster.add_pod("y", json!({}), json!([]));
    cluster.add_policy("y", json!({"ingress": [greedy_rule]}));
    cloud.settle(&cluster);
    cluster.policies.extend(shops);
    cloud.settle(&cluster);
    let admits = |from| cloud.passes(Ingress, address("10.0.0.2"), address(from), "TCP", 5432);
    assert_eq!(["10.0.0.1", "10.0.0.202", "10.0.0.6"].map(admits), [true, true, false]);
    let is_cut = |notices: &crate::api::notices::Notices| notices.iter().any(|(reason, _)| reason == NOT_IN_FULL);
    let cut = cloud.plan.policies.iter().filter(|(_, planned)| is_cut(&planned.notices));
    assert_eq!(Vec::from_iter(cut.map(|(key, _)| &*key.namespace)), ["y"]);
    let uncut = plan(&cluster.snapshot(), &environment());
    assert!(cloud.plan.groups.iter().all(|(key, group)| group.digest() == uncut.groups[key].digest()));
    cloud
}

#[test]
fn the_namespace_that_uses_the_most_groups_makes_room() {
    let mut cloud = Cloud::empty();
    cloud.environment.quota.groups = Some(20);
    let peers = Vec::from_iter((0..50).map(|number| json!({"podSelector": app(&number.to_string())})));
    assert_eq!(assert_the_shop_gets_its_room(cloud, &json!({"from": peers})).group_state.existing().len(), 20);
}

#[test]
fn the_namespace_that_uses_the_most_rules_makes_room() {
    let mut cloud = Cloud::empty();
    (cloud.environment.quota.rules, cloud.rule_quota) = (Some(100), Some(100));
    let ports = Vec::from_iter((1..200).map(|port| json!({"port": port})));
    let cloud = assert_the_shop_gets_its_room(cloud, &json!({"ports": ports}));
    assert!((80..=100).contains(&cloud.group_state.existing().values().map(|group| group.rules.len()).sum::<usize>()));
}

#[test]
fn a_policy_that_selects_no_pod_comes_last_and_holds_up_neither_a_pod_nor_a_service() {
    let mut cluster = TestCluster::empty();
    cluster.add_pod("x", json!({}), json!([]));
    cluster.add_pod("z", json!({}), json!([]));
    let mut cloud = Cloud::of(&cluster);
    cluster.add_policy("y", json!({"ingress": [{"from": [{"namespaceSelector": {}}]}]}));
    cluster.add_policy("x", json!({"ingress": [{"ports": [{"port": 80}]}]}));
    cloud.set_desired_state(&cluster);
    let snapshot = cluster.snapshot();
    let [idle, restricting] = [0, 1].map(|index| GroupKey::of_policy(&snapshot.policies[index]));
    assert_eq!(
        [&idle, &restricting].map(|key| cloud.group_state.urgency(key, &cloud.plan)),
        [Urgency::Idle, Urgency::Restricting]
    );

    let scopes = scopes(&snapshot.policies, &snapshot.namespaces);
    let bystander = scopes["z"].membership(&snapshot.pods[1], None, &cloud.environment.original_groups).unwrap();
    assert!(!bystander.groups.is_empty() && cloud.group_state.assignment(&bystander, &cloud.plan, None).is_some());

    cloud.reconcile_group(&idle, 1);
    assert_eq!(cloud.group_state.existing()[&idle].rules.len(), 1, "it has the template's rule for all egress");
    assert!(!cloud.group_state.exposes(&[address("10.96.0.1")], &cloud.plan));
}

#[test]
fn a_running_pod_is_isolated_without_waiting_for_the_groups_of_many_policies() {
    let mut cluster = TestCluster::empty();
    cluster.add_pod("x", json!({}), json!([]));
    let mut cloud = Cloud::of(&cluster);
    (1..30).for_each(|port| cluster.add_policy("x", json!({"ingress": [{"ports": [{"port": port}]}]})));
    cloud.set_desired_state(&cluster);
    for key in Vec::from_iter(cloud.plan.groups.keys().filter(|key| key.is_shared()).cloned()) {
        cloud.reconcile_group(&key, usize::MAX);
    }
    let snapshot = cluster.snapshot();
    let scopes = scopes(&snapshot.policies, &snapshot.namespaces);
    let membership = scopes["x"].membership(&snapshot.pods[0], None, &cloud.environment.original_groups).unwrap();
    let isolated =
        cloud.group_state.assignment(&membership, &cloud.plan, Some(&cloud.ports[&address("10.0.0.1")])).unwrap();
    assert_eq!((isolated.groups.len(), isolated.missing.len()), (2, 29));
}

#[test]
fn policies_with_the_same_egress_rules_share_one_result() {
    let mut cluster = shop();
    cluster.policies.clear();
    let egress = json!({"policyTypes": ["Egress"], "egress": [{"to": [{"ipBlock": {"cidr": "10.0.0.0/24"}}]}]});
    ["x", "y", "z"].into_iter().for_each(|namespace| cluster.add_policy(namespace, egress.clone()));
    let snapshot = cluster.snapshot();
    let environment = environment();
    let index = Index::new(&snapshot);
    let frontends = Frontends::new(&snapshot, &index);
    let mut builder = Builder::new(&index, &frontends, &environment);
    let sizes = snapshot.policies.iter().map(|it| builder.build(it).own[&GroupKey::of_policy(it)].rules.len());
    assert_eq!(Vec::from_iter(sizes), [2, 2, 2], "the block, and the cluster IP of the Service behind it");
    assert_eq!(builder.egress_results(), 1);
}

#[test]
fn the_key_of_a_group_that_is_being_deleted_gets_a_new_group_at_once() {
    let cluster = shop();
    let mut cloud = Cloud::of(&cluster);
    let own = GroupKey::of_policy(&cluster.snapshot().policies[0]);
    let peers = cloud.plan.groups[&own].peers().next().unwrap().clone();
    assert!(cloud.group_state.is_named_by_a_rule(&peers) && !cloud.group_state.is_named_by_a_rule(&own));
    let old = cloud.group_state.id_of(&peers);
    let retired = cloud.group_state.retire(&peers).unwrap();
    assert!(
        cloud.reconcile_group(&peers, 1)
            && cloud.group_state.id_of(&peers) != old
            && cloud.group_state.id_of(&retired) == old
    );
}
