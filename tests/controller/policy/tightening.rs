//! Policies that are changed so that they allow less.

use super::admitting;
use crate::harness::*;

#[test]
fn no_port_joins_a_security_group_that_still_allows_too_much() {
    let world = World::start(&[NO_POOLS]);
    let shop = world.namespace("shop");
    shop.policy("guard").spec(admitting(&[80, 443])).create();
    shop.pod("old").start();
    let group = shop.applied("guard")["securityGroupId"].text().to_owned();
    let old = shop.port_id("old");
    let too_much = format!("security-group-rules?security_group_id={group}&port_range_min=443");
    assert!(!world.cloud.list(&too_much).is_empty());

    let refusal = world.inject("neutron DELETE /v2.0/security-group-rules", Fault::Status(503));
    shop.policy("guard").spec(admitting(&[80])).apply();
    shop.pod("new").create();
    let members = format!("ports?security_groups={group}&fields=id");
    world.always("only the old port is in the group while that admits port 443", move |world| {
        world.cloud.list(&too_much).is_empty() || ids(&world.cloud.list(&members)) == [old.clone()].into()
    });
    world.until("several attempts to delete the rules", || refusal.fired() >= 10);
    assert!(!shop.is_applied("guard"));

    refusal.clear();
    shop.running("new");
    shop.applied("guard");
    assert!(shop.port("new")["security_groups"].texts().contains(&group.as_str()));
}
