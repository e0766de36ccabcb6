//! Running pods whose ports must move to other security groups.

use super::{NOT_ISOLATED, POLICIES_ONLY, WITH_INGRESS_RULES, admitting, await_only_shared_groups, groups_of};
use crate::harness::*;

/// A pod on a pooled port gets the label that a policy selects, and later loses it.
struct RelabelledPod;

impl Scenario for RelabelledPod {
    fn arrange() -> World {
        let one_port = "[vif_pool]\nports_pool_min = 1\nports_pool_max = 1";
        let world = World::start(&[POLICIES_ONLY, SMALL_POOLS, one_port]);
        await_only_shared_groups(&world);
        let shop = world.namespace("shop");
        let selector = json!({"podSelector": {"matchLabels": {"role": "guarded"}}});
        shop.policy("guard").spec(admitting(&[80])).spec(selector).create();
        shop.applied("guard");
        world.await_full_pools(2);
        world.settle();
        world
    }

    fn act(world: &World) {
        let shop = world.namespace("shop");
        shop.pod("web").start();
        assert_eq!(groups_of(&shop, "web"), NOT_ISOLATED);
        set_role(&shop, "web", "guarded");
    }

    fn expect(world: &World) {
        let shop = world.namespace("shop");
        await_groups(&shop, "web", &WITH_INGRESS_RULES);
        let group = shop.applied("guard")["securityGroupId"].take();
        let port = shop.port("web");
        assert!(port["security_groups"].items().contains(&group));
        assert_eq!(port["fixed_ips"][0]["ip_address"], shop.address("web"));
        let listed = &world.pool("node1")["spec"]["ports"][port.id()];
        assert_eq!(listed["retire"], true, "no other pod may get a port whose security groups have changed");
        assert_eq!(listed["keptFor"], shop.get("pods", "web").uid());
        world
            .until("the temporary filter to go", || shop.get("kuryrports", "web")["spec"]["temporaryFilter"].is_null());
    }

    fn tear_down(world: &World) {
        let shop = world.namespace("shop");
        let port = shop.port_id("web");
        set_role(&shop, "web", "web");
        await_groups(&shop, "web", &NOT_ISOLATED);
        shop.delete("pods", "web");
        world.until("the port to be deleted", || world.cloud.try_get("ports", &port).is_none());
    }
}

fault_matrix!(fault_matrix, RelabelledPod);

/// The matrix cannot tell this write from the pool's refill, which comes first and gets its faults.
#[test]
fn a_relabelled_pods_port_is_retired_from_its_pool_whatever_happens_to_that_write() {
    let world = RelabelledPod::arrange();
    world.controller().restart_after_each_crash();
    for fault in
        [Fault::LoseReply, Fault::CrashAfter, Fault::Status(409), Fault::TooManyRequests(2), Fault::Status(500)]
    {
        world.inject("kubernetes PATCH */kuryrportpools/", fault).with_body(r#""retire":true"#).once();
        RelabelledPod::act(&world);
        RelabelledPod::expect(&world);
        RelabelledPod::tear_down(&world);
    }
}

fn set_role(namespace: &Namespace<'_>, pod: &str, role: &str) {
    namespace.patch("pods", pod, json!({"metadata": {"labels": {"role": role}}}));
}

/// Waits until the pod's port is in the security groups with these purposes, and its KuryrPort lists the same.
#[track_caller]
fn await_groups(namespace: &Namespace<'_>, pod: &str, purposes: &[&str]) {
    namespace.world.until(&format!("pod {pod} to be in the security groups {purposes:?}"), || {
        let port = namespace.port(pod);
        let mut present = port["security_groups"].texts();
        present.sort_unstable();
        namespace.get("kuryrports", pod)["status"]["securityGroups"].texts() == present
            && groups_of(namespace, pod) == purposes
    });
}

#[test]
fn a_policy_does_not_count_as_applied_while_a_port_lacks_its_security_groups() {
    let world = World::start(&[NO_POOLS]);
    let shop = world.namespace("shop");
    shop.pod("web").start();
    let outage = world.inject("neutron PUT /v2.0/ports", Fault::Status(503));
    shop.policy("deny").create();
    shop.event_saying("PolicyNotInFull", "Pod web is not in its groups");
    assert!(!shop.is_applied("deny"));

    outage.clear();
    shop.applied("deny");
    assert_eq!(groups_of(&shop, "web"), ["base", "open-egress"]);

    shop.delete("networkpolicies", "deny");
    await_groups(&shop, "web", &NOT_ISOLATED);
    await_only_shared_groups(&world);
}
