//! Nodes that give pods their ports by themselves, and the controller that records it.

use super::{assert_everything_can_be_removed, end_pod, world_with_full_pools};
use crate::harness::*;

fn admitting(port: u16) -> Value {
    json!({"podSelector": {"matchLabels": {"app": "web"}}, "ingress": [{"ports": [{"port": port}]}]})
}

/// Returns the Neutron port that has the running pod's address.
#[track_caller]
fn port_of(namespace: &Namespace<'_>, pod: &str) -> Value {
    let address = namespace.address(pod);
    let has_it = |port: &Value| port["fixed_ips"].items().iter().any(|it| it["ip_address"] == address);
    namespace.world.pod_ports().into_iter().find(has_it).unwrap()
}

/// A world in which `node1` has a full pool for the pods with the label `app=web`, which a policy selects.
#[track_caller]
fn world_with_an_isolated_pod() -> World {
    let world = World::start(&[SMALL_POOLS]);
    let shop = world.namespace("shop");
    shop.policy("web").spec(admitting(80)).create();
    shop.pod("first").label("app", "web").start();
    shop.interface("first");
    world.settle();
    world.await_full_pools(3);
    world
}

#[test]
fn pods_start_in_their_security_groups_while_the_controller_is_away_and_are_recorded_afterwards() {
    let world = world_with_an_isolated_pod();
    let shop = world.namespace("shop");
    world.controller().crash();
    shop.pod("second").label("app", "web").start();
    shop.pod("plain").start();
    assert_eq!(port_of(&shop, "second")["security_groups"], port_of(&shop, "first")["security_groups"]);
    assert_eq!(port_of(&shop, "plain")["security_groups"], json!([world.cloud.ids().pod_security_group]));
    assert!(!shop.has("kuryrports", "second"));

    world.controller().restart();
    for pod in ["second", "plain"] {
        assert_eq!(shop.port_id(pod), port_of(&shop, pod).id());
    }
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_pod_waits_for_the_controller_if_its_policy_has_changed_since_the_groups_were_set_up() {
    let world = world_with_an_isolated_pod();
    let shop = world.namespace("shop");
    world.controller().crash();
    shop.patch("networkpolicies", "web", json!({"spec": admitting(443)}));
    shop.policy("new").spec(json!({"podSelector": {"matchLabels": {"app": "db"}}, "ingress": []})).create();
    shop.pod("edited").label("app", "web").create();
    shop.pod("selected").label("app", "db").create();
    shop.pod("plain").start();
    world.sleep(30);
    assert!(shop.is_pending("edited") && shop.is_pending("selected"));

    let held_back = world.inject("neutron POST /v2.0/security-group-rules", Fault::Hang);
    world.controller().restart();
    world.sleep(5);
    assert!(shop.is_pending("edited"));
    held_back.clear();
    shop.running("edited");
    assert!(shop.applied("web")["applied"] == true);
    shop.running("selected");
}

#[test]
fn an_edited_policy_is_offered_again_before_any_pod_asks() {
    let world = world_with_an_isolated_pod();
    let shop = world.namespace("shop");
    shop.patch("networkpolicies", "web", json!({"spec": admitting(443)}));
    shop.applied("web");
    world.settle();
    world.controller().crash();
    shop.pod("second").label("app", "web").start();
}

#[test]
fn a_pod_with_options_waits_for_the_controller() {
    let world = world_with_full_pools(&[]);
    let shop = world.namespace("shop");
    world.controller().crash();
    shop.pod("limited").annotation("kubernetes.io/egress-bandwidth", "10M").create();
    shop.pod("plain").start();
    assert!(shop.is_pending("limited"));
}

#[test]
fn the_port_of_a_pod_that_came_and_went_without_the_controller_goes_back_to_its_pool() {
    let world = world_with_full_pools(&["[vif_pool]\nports_pool_update_frequency = 600"]);
    let shop = world.namespace("shop");
    world.controller().crash();
    shop.pod("job").start();
    let port = port_of(&shop, "job").id().to_owned();
    shop.delete("pods", "job");

    world.controller().restart();
    world.until("the port to be plugged afresh", || world.pool("node1")["status"]["ports"][&port] == 2);
    assert_eq!(world.pool("node1")["spec"]["ports"][&port]["lastNamespace"], "shop");
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_new_policy_reaches_a_pod_that_started_and_began_to_shut_down_without_the_controller() {
    let world = World::start(&[SMALL_POOLS]);
    world.await_full_pools(2);
    let shop = world.namespace("shop");
    world.controller().crash();
    shop.pod("web").label("app", "web").start();
    world.node("node1").stop_kubelet();
    world.kube.delete("pods", "shop/web");
    assert!(shop.get("pods", "web").is_terminating());

    world.controller().restart();
    shop.policy("web").spec(admitting(80)).create();
    let open = json!([world.cloud.ids().pod_security_group]);
    world.until("the pod to be isolated", || port_of(&shop, "web")["security_groups"] != open);
    world.node("node1").start_kubelet();
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_port_that_the_controller_picked_too_late_gives_way_to_the_one_that_the_pod_runs_on() {
    let world = world_with_full_pools(&[]);
    let shop = world.namespace("shop");
    world.node("node1").stop_kubelet();
    let mark = world.mark();
    world.inject("kubernetes POST */kuryrports$", Fault::Delay(5)).once();
    shop.pod("web").create();
    world.await_request(mark, "kubernetes POST */kuryrports$");
    world.node("node1").start_kubelet();

    let port = port_of(&shop, "web");
    world.settle();
    assert_eq!(shop.port_id("web"), port.id());
    assert_eq!(world.pool("node1")["status"]["inUse"], 1);
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_released_daemon_gets_its_ports_from_the_controller_without_delay() {
    let world = World::new(&[PODS_ONLY, SMALL_POOLS]);
    world.node("node1").use_released_daemon();
    let world = world.started();
    world.await_full_pools(2);
    let shop = world.namespace("shop");
    let began = world.now();
    shop.pod("old").start();
    assert!(shop.has("kuryrports", "old") && (world.now() - began).as_secs() < 2);
    assert!(world.pool("node1")["status"]["claims"].entries().next().is_none());
    end_pod(&shop, "old");
    assert_everything_can_be_removed(&world);
}

#[test]
fn a_namespaces_own_network_goes_to_no_other_namespace_while_the_controller_is_away() {
    let world = World::start(&[PODS_ONLY, SMALL_POOLS, PER_NAMESPACE]);
    let (shop, bank) = (world.namespace("shop"), world.namespace("bank"));
    shop.pod("first").start();
    shop.interface("first");
    world.settle();
    world.controller().crash();
    bank.pod("web").create();
    world.sleep(5);
    shop.pod("second").start();
    assert!(bank.is_pending("web"));
}

#[test]
fn a_new_workloads_first_pod_starts_only_when_the_pod_that_it_may_call_has_its_new_groups() {
    let world = World::start(&[SMALL_POOLS]);
    let shop = world.namespace("shop");
    shop.pod("db").label("app", "db").start();
    let port = shop.port_id("db");
    world.settle();
    let mark = world.mark();
    world.inject("neutron PUT /v2.0/ports", Fault::Delay(2)).once();
    let app = |name: &str| json!({"matchLabels": {"app": name}});
    shop.policy("deny").spec(json!({"ingress": []})).create();
    shop.policy("db")
        .spec(json!({"podSelector": app("db"), "ingress": [{"from": [{"podSelector": app("web")}]}]}))
        .create();
    shop.pod("web").label("app", "web").start();

    let updates = world.requests_since(mark, &format!("neutron PUT /v2.0/ports/{port}"));
    assert_eq!(Vec::from_iter(updates.iter().map(|it| it.has_succeeded())), [true]);
}
