//! How the controller finds the resources that `kuryr.conf` names.

use crate::harness::*;

#[test]
fn an_ambiguous_name_stops_the_controller_with_a_message_that_lists_the_ids() {
    let world = World::new(&["[neutron_defaults]\npod_security_groups = twin"]);
    let twins = [(); 2].map(|()| world.cloud.create("security-groups", json!({"name": "twin"})));

    world.controller().start_without_waiting();
    let message = world.controller().await_exit().unwrap_err();
    assert!(twins.iter().all(|twin| message.contains(twin.id())), "{message}");
}

#[test]
fn without_a_configured_project_a_name_is_looked_up_in_the_project_of_the_login_first() {
    let world = World::new(&[PODS_ONLY, "[neutron_defaults]\nproject ="]);
    let other_project = world.cloud.create("projects", json!({"name": "other"}));
    world.cloud.create("security-groups", json!({"name": "kuryr-sg", "project_id": other_project.id()}));
    let world = world.started();

    let shop = world.namespace("shop");
    shop.pod("web").start();
    assert_eq!(shop.ports_marked_for("web").len(), 1);
    assert_eq!(shop.port("web")["security_groups"], json!([world.cloud.ids().pod_security_group]));
}
