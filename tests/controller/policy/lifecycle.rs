//! A policy's security group, its rules and its KuryrNetworkPolicy, from the policy's creation to its deletion.

use std::collections::BTreeSet;

use super::{NOT_ISOLATED, POLICIES_ONLY, WITH_INGRESS_RULES, admitting, await_only_shared_groups, groups_of};
use crate::harness::*;

/// The policy selects a running pod, so it takes a spare security group, which must then be replaced.
struct PolicyThatIsEdited;

impl Scenario for PolicyThatIsEdited {
    fn arrange() -> World {
        let world = World::start(&[POLICIES_ONLY, TAGGED]);
        world.namespace("shop").pod("web").start();
        await_only_shared_groups(&world);
        world.settle();
        world
    }

    fn act(world: &World) {
        let shop = world.namespace("shop");
        shop.policy("guard").spec(admitting(&[80])).create();
        shop.applied("guard");
        shop.policy("guard").spec(admitting(&[443])).apply();
    }

    fn expect(world: &World) {
        let shop = world.namespace("shop");
        let status = shop.applied("guard");
        let group = world.cloud.get("security-groups", status["securityGroupId"].text());
        let rules = group["security_group_rules"].items();
        assert_eq!(ids(status["securityGroupRules"].items()), ids(rules));
        assert_eq!(rules.len(), 2);
        assert_eq!(BTreeSet::from_iter(rules.iter().map(|rule| rule["ethertype"].text())), ["IPv4", "IPv6"].into());
        for rule in rules {
            assert_eq!([&rule["direction"], &rule["protocol"]], ["ingress", "tcp"]);
            assert_eq!([&rule["port_range_min"], &rule["port_range_max"]], [443, 443]);
        }
        assert_eq!(groups_of(&shop, "web"), WITH_INGRESS_RULES);
        assert!(shop.port("web")["security_groups"].texts().contains(&group.id()));
        world.until("the spare security group that the policy took to be replaced", || {
            world.policy_groups().keys().filter(|purpose| purpose.starts_with("spare")).count() == 4
        });
    }

    fn tear_down(world: &World) {
        let shop = world.namespace("shop");
        let group = shop.applied("guard")["securityGroupId"].text().to_owned();
        shop.delete("networkpolicies", "guard");
        world.until("the KuryrNetworkPolicy to go", || !shop.has("kuryrnetworkpolicies", "guard"));
        assert_eq!(world.cloud.try_get("security-groups", &group), None, "the security group should have gone first");
        assert_eq!(groups_of(&shop, "web"), NOT_ISOLATED);
    }
}

fault_matrix!(fault_matrix, PolicyThatIsEdited);

#[test]
fn the_first_policies_fit_into_a_quota_that_was_raised_for_them() {
    let world = World::new(&[POLICIES_ONLY]);
    let set_quota = |world: &World, limit: usize| {
        world.cloud.update("quotas", &world.cloud.ids().project, json!({"security_group": limit}));
    };
    set_quota(&world, 13);
    let world = world.started();
    let shop = world.namespace("shop");
    shop.pod("web").start();
    set_quota(&world, 600);
    world.sleep(125);
    let names = Vec::from_iter((1..=12).map(|port| format!("p{port}")));
    for (port, name) in (1..).zip(&names) {
        shop.policy(name).spec(admitting(&[port])).create();
    }
    world.within(60, "a security group for each policy", || {
        world.policy_groups().keys().filter(|purpose| purpose.starts_with("rules/")).count() == names.len()
    });
}
