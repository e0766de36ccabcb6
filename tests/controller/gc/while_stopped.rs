//! Objects that are deleted while no controller runs.

use std::collections::BTreeSet;

use crate::harness::*;

const CUSTOM_RESOURCES: [&str; 3] = ["kuryrports", "kuryrloadbalancers", "kuryrnetworkpolicies"];
const SHARED_GROUPS: [&str; 8] =
    ["open-ingress", "open-egress", "spare-1", "spare-2", "spare-3", "spare-4", "base/node1", "base/node2"];

#[test]
fn what_was_deleted_while_the_controller_was_stopped_is_cleaned_up_when_it_starts() {
    check_clean_up(|_, _| ());
}

#[test]
fn it_is_also_cleaned_up_if_the_custom_resources_were_removed_by_force() {
    check_clean_up(|shop, resource| shop.remove_by_force(resource, "web"));
}

/// `while_terminating` is called for each custom resource before the controller starts again.
fn check_clean_up(while_terminating: fn(&Namespace<'_>, &str)) {
    let world = World::start(&[NO_POOLS, "[collector]\ngrace_period = 2"]);
    let has_only_shared_groups =
        || BTreeSet::from_iter(world.policy_groups().keys().map(String::as_str)) == SHARED_GROUPS.into();
    world.namespace("default").settled("kubernetes");
    world.until("the shared security groups", has_only_shared_groups);
    let before = world.resource_ids().len();

    let shop = world.namespace("shop");
    shop.pod("web").create();
    shop.service("web").spec(json!({"type": "LoadBalancer"})).create();
    shop.policy("web").spec(json!({"ingress": [{"from": [{"podSelector": {}}]}]})).create();
    shop.await_members("web", &[&shop.address("web")]);
    shop.applied("web");
    world.until("the floating IP", || shop.external_addresses("services", "web").len() == 1);

    world.controller().stop();
    for resource in ["pods", "services", "networkpolicies"] {
        shop.delete(resource, "web");
    }
    for resource in CUSTOM_RESOURCES {
        assert_eq!(Vec::from_iter(shop.list(resource).iter().map(Json::is_terminating)), [true], "{resource}");
        while_terminating(&shop, resource);
    }

    world.controller().start();
    world.until("their resources to go", || world.resource_ids().len() == before && has_only_shared_groups());
    world.until("the custom resources to go", || CUSTOM_RESOURCES.iter().all(|it| shop.list(it).is_empty()));
    world.await_no_orphans();
}
