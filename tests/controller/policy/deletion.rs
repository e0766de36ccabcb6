//! Security groups that are deleted while ports are in them, or are joining or leaving them.

use super::{NOT_ISOLATED, WITH_INGRESS_RULES, admitting, await_only_shared_groups, groups_of};
use crate::harness::*;

/// For this many seconds after its start, the controller deletes no security group.
const PAUSE_AFTER_A_START: u64 = 10;

#[test]
fn a_security_group_is_deleted_although_idle_ports_are_in_it() {
    let world = World::start(&[SMALL_POOLS]);
    let shop = world.namespace("shop");
    let spec = json!({
        "podSelector": {"matchLabels": {"role": "web"}},
        "ingress": [{"from": [{"podSelector": {"matchLabels": {"role": "client"}}}]}],
    });
    shop.policy("guard").spec(spec).create();
    shop.pod("early").label("role", "web").start();
    shop.pod("relabelled").start();
    shop.patch("pods", "relabelled", json!({"metadata": {"labels": {"role": "web"}}}));
    world.until("the pod to join the security group", || groups_of(&shop, "relabelled") == WITH_INGRESS_RULES);
    let group = shop.applied("guard")["securityGroupId"].take();

    shop.delete("pods", "early");
    shop.delete("pods", "relabelled");
    world.settle();
    assert!(world.pod_ports().iter().any(|port| port["security_groups"].items().contains(&group)));
    shop.delete("networkpolicies", "guard");
    await_only_shared_groups(&world);

    for pod in ["one", "two", "three"] {
        shop.pod(pod).label("role", "web").start();
        assert_eq!(groups_of(&shop, pod), NOT_ISOLATED);
    }
    world.await_no_orphans();
}

#[test]
fn a_pod_starts_although_its_policy_is_deleted_while_its_port_is_being_created() {
    let delete_the_policy = |shop: &Namespace<'_>, _: &str| shop.delete("networkpolicies", "guard");
    start_a_pod_while_its_security_group_vanishes(delete_the_policy, &NOT_ISOLATED);
}

#[test]
fn a_pod_starts_although_its_security_group_is_deleted_while_its_port_is_being_created() {
    let delete_the_group = |shop: &Namespace<'_>, group: &str| shop.world.cloud.delete("security-groups", group);
    start_a_pod_while_its_security_group_vanishes(delete_the_group, &WITH_INGRESS_RULES);
}

/// `remove` gets the id of the policy's security group.
fn start_a_pod_while_its_security_group_vanishes(remove: fn(&Namespace<'_>, &str), groups_in_the_end: &[&str]) {
    let world = World::start(&[NO_POOLS]);
    let shop = world.namespace("shop");
    shop.policy("guard").spec(admitting(&[80])).create();
    let group = shop.applied("guard")["securityGroupId"].take();
    world.sleep(PAUSE_AFTER_A_START);

    let mark = world.mark();
    let delay = world.inject("neutron POST /v2.0/ports", Fault::Delay(6)).once();
    shop.pod("web").create();
    world.await_fault(&delay);
    remove(&shop, group.text());
    shop.running("web");
    assert_eq!(world.requests_since(mark, "neutron POST /v2.0/ports")[0].status, Some(404));
    assert_eq!(groups_of(&shop, "web"), groups_in_the_end);

    shop.delete_namespace();
    await_only_shared_groups(&world);
    assert!(world.pod_ports().is_empty());
}

/// If it were, Neutron would never again pass a change of that port on to OVN.
#[test]
fn a_security_group_is_not_deleted_during_the_call_with_which_a_port_leaves_it() {
    let world = World::start(&[NO_POOLS]);
    let shop = world.namespace("shop");
    shop.pod("web").start();
    shop.policy("guard").spec(json!({"ingress": [{}]})).create();
    shop.applied("guard");
    assert_eq!(groups_of(&shop, "web"), WITH_INGRESS_RULES);
    assert_eq!(shop.get("kuryrports", "web")["status"]["securityGroups"].items().len(), 3);
    world.sleep(PAUSE_AFTER_A_START);

    let mark = world.mark();
    world.inject("neutron PUT /v2.0/ports", Fault::DelayReply(15));
    shop.delete("networkpolicies", "guard");
    await_only_shared_groups(&world);
    let leaving = &world.requests_since(mark, "neutron PUT /v2.0/ports")[0];
    let deletion = &world.requests_since(mark, "neutron DELETE /v2.0/security-groups")[0];
    assert!(leaving.ended.is_some_and(|ended| ended <= deletion.sent), "{leaving} had not ended before {deletion}");
}
