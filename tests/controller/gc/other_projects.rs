//! An administrator's list covers the whole cloud, unless the request narrows it.

use std::collections::BTreeSet;

use crate::harness::*;

/// Each of these selects resources of one project, or a few that we know of.
const NARROW_FILTERS: [&str; 12] = [
    "project_id=",
    "id=",
    "name=",
    "description=kuryr",
    "device_id=",
    "network_id=",
    "security_group_id=",
    "load_balancer_id=",
    "vip_subnet_id=",
    "fixed_ips=",
    "host=",
    // A pod can borrow a port of any project.
    "device_owner=compute:kuryr-borrowed&fields",
];

#[test]
fn no_list_grows_with_the_other_projects_of_the_cloud() {
    let world = World::new(&["[kubernetes]\nvif_pool_driver = multi_pool"]);
    world.add_nested_node("nested", "nested-vlan");
    let world = world.started();
    let shop = world.namespace("shop");
    shop.pod("web").start();
    shop.pod("db").on("nested").start();
    world.sleep(700);

    let lists = BTreeSet::from_iter(world.requests("* GET *&limit=500").into_iter().map(|request| request.line));
    assert!(lists.iter().any(|line| line.contains("device_owner=trunk:subport")), "the collector should have run");
    let is_narrow = |line: &str| {
        NARROW_FILTERS.iter().any(|it| line.contains(&format!("?{it}")) || line.contains(&format!("&{it}")))
    };
    let wide = Vec::from_iter(lists.iter().filter(|line| !line.starts_with("kubernetes") && !is_narrow(line)));
    assert!(wide.is_empty(), "{wide:#?}");
}
