//! The filters with which nodes restrict running pods until Neutron has done so.

use super::{POLICIES_ONLY, admitting};
use crate::harness::*;

/// Returns the peers that the pod's filter admits to each port, or `None` if the pod has no filter.
fn admitted(namespace: &Namespace<'_>, pod: &str) -> Option<Value> {
    let filter = namespace.get("kuryrports", pod)["spec"]["temporaryFilter"].take();
    let rules = filter["ingress"].as_array()?.iter().filter(|rule| !rule["ports"].is_null());
    Some(Value::from_iter(rules.map(|rule| (rule["ports"]["first"].to_string(), rule["peers"].clone()))))
}

/// Starts the pod `web` and the policy `guard`. Neutron refuses to change ports, so the pod keeps its filter.
fn shop_with_filtered_pod(world: &World) -> Namespace<'_> {
    let shop = world.namespace("shop");
    shop.pod("web").start();
    let refusal = world.inject("neutron PUT /v2.0/ports", Fault::Status(503));
    shop.policy("guard").spec(admitting(&[80])).create();
    world.await_fault(&refusal);
    world.until("the filter", || admitted(&shop, "web").is_some());
    shop
}

#[test]
fn a_pod_is_filtered_for_as_long_as_neutron_refuses_to_isolate_it_and_the_filter_follows_its_peers() {
    let world = World::start(&[POLICIES_ONLY]);
    let shop = world.namespace("shop");
    shop.pod("web").start();
    shop.pod("client").start();
    shop.patch("pods", "web", json!({"metadata": {"labels": {"role": "guarded"}}}));
    let outage = world.inject("neutron PUT /v2.0/ports", Fault::Status(503));
    let rule = json!({"from": [{"podSelector": {"matchLabels": {"role": "caller"}}}], "ports": [{"port": 80}]});
    shop.policy("guard").spec(json!({"podSelector": {"matchLabels": {"role": "guarded"}}, "ingress": [rule]})).create();
    world.until("the filter", || admitted(&shop, "web") == Some(json!({})));

    shop.patch("pods", "client", json!({"metadata": {"labels": {"role": "caller"}}}));
    let address = format!("{}/32", shop.address("client"));
    let admits_client = || admitted(&shop, "web").is_some_and(|it| it["80"][0] == address);
    world.until("the filter to admit the client", admits_client);
    world.sleep(60);
    assert!(admits_client());
    assert_eq!(admitted(&shop, "client"), None);

    outage.clear();
    shop.applied("guard");
    world.until("the filter to go", || admitted(&shop, "web").is_none());
}

#[test]
fn a_controller_that_cannot_list_the_groups_keeps_a_filter_until_its_policy_is_deleted() {
    let world = World::start(&[POLICIES_ONLY]);
    let shop = shop_with_filtered_pod(&world);
    world.controller().stop();
    let is_list_of_all = |request: &Request| !request.line.contains("name=") && !request.line.contains("?id=");
    world.inject("neutron GET /v2.0/security-groups$", Fault::Status(503)).when(is_list_of_all);
    world.controller().start_without_waiting();
    world.sleep(60);
    assert!(admitted(&shop, "web").is_some());

    shop.delete("networkpolicies", "guard");
    world.until("the filter to go", || admitted(&shop, "web").is_none());
}

#[test]
fn with_the_default_settings_a_controller_that_starts_without_neutron_lifts_the_filter_of_a_deleted_policy() {
    let world = World::start(&[]);
    let shop = shop_with_filtered_pod(&world);
    world.controller().stop();
    world.inject("neutron", Fault::Status(503));
    shop.delete("networkpolicies", "guard");
    world.controller().start_without_waiting();
    world.until("the filter to go", || admitted(&shop, "web").is_none());
}

#[test]
fn a_rule_that_neutron_has_yet_to_delete_is_filtered_and_deleting_the_policy_lifts_the_filter() {
    let world = World::start(&[POLICIES_ONLY]);
    let shop = world.namespace("shop");
    shop.policy("guard").spec(admitting(&[80, 81])).create();
    shop.applied("guard");
    world.always("a pod whose groups are right to have no filter", |world| {
        let shop = world.namespace("shop");
        let is_unchanged = || shop.get("networkpolicies", "guard")["spec"]["ingress"][0]["ports"].items().len() == 2;
        !(shop.has("networkpolicies", "guard") && is_unchanged())
            || shop.list("kuryrports").iter().all(|it| it["spec"]["temporaryFilter"].is_null())
    });
    shop.pod("web").start();
    world.settle();

    world.inject("neutron DELETE /v2.0/security-group-rules", Fault::Status(503));
    shop.patch("networkpolicies", "guard", json!({"spec": admitting(&[80])}));
    world.until("the filter", || admitted(&shop, "web").is_some_and(|it| it["80"].is_array() && it["81"].is_null()));
    shop.delete("networkpolicies", "guard");
    world.until("the filter to go", || admitted(&shop, "web").is_none());
}
