//! Load balancers when Octavia, an operator or the controller itself gets in the way.

use super::*;

const CREATE_LOAD_BALANCER: &str = "octavia POST /v2/lbaas/loadbalancers$";
const CREATE_FLOATING_IP: &str = "neutron POST /v2.0/floatingips$";

#[test]
fn a_controller_that_is_killed_after_creating_a_load_balancer_makes_no_second() {
    kill_the_controller_after(CREATE_LOAD_BALANCER);
}

#[test]
fn a_controller_that_is_killed_after_creating_a_floating_ip_makes_no_second() {
    kill_the_controller_after(CREATE_FLOATING_IP);
}

fn kill_the_controller_after(create: &str) {
    let world = World::start(&[NO_POOLS]);
    let before = service_resources(&world);
    let shop = world.namespace("shop");
    let mark = world.mark();
    world.inject(create, Fault::CrashAfter).once();
    create_web(&shop, "LoadBalancer");
    world.controller().await_exit().unwrap_err();

    world.controller().start();
    shop.await_members("web", &[FIRST]);
    assert_eq!(shop.load_balancers("web").len(), 1);
    assert_eq!(floating_addresses(&world).len(), 1);
    assert_eq!(floating_addresses(&world), shop.external_addresses("services", "web"));
    assert_eq!(world.requests_since(mark, create).len(), 1);
    delete_services(&shop, &before);
}

#[test]
fn a_load_balancer_that_is_created_after_its_service_has_gone_is_deleted() {
    assert!(delete_the_service_during(CREATE_LOAD_BALANCER).has_succeeded());
}

#[test]
fn a_call_for_a_floating_ip_that_arrives_after_its_service_has_gone_leaves_nothing() {
    delete_the_service_during(CREATE_FLOATING_IP);
}

/// OpenStack gets the call only after the controller has given up on it. Returns that call.
fn delete_the_service_during(create: &str) -> Request {
    let timeouts = "[neutron]\ntimeout = 4\n[collector]\ngrace_period = 2";
    let world = World::start(&[NO_POOLS, FREQUENT_DRIFT_CHECKS, timeouts]);
    let before = service_resources(&world);
    let shop = world.namespace("shop");
    let mark = world.mark();
    world.inject(create, Fault::Delay(10)).once();
    create_web(&shop, "LoadBalancer");
    world.await_request(mark, create);
    shop.delete("services", "web");

    let calls = || world.requests_since(mark, create);
    world.until("OpenStack to answer", || calls().iter().all(|call| call.status.is_some()));
    delete_services(&shop, &before);
    calls().remove(0)
}

#[test]
fn a_create_that_exceeds_the_quota_is_reported_and_retried() {
    let world = World::start(&[NO_POOLS]);
    let before = service_resources(&world);
    let shop = world.namespace("shop");
    let set_quota =
        |limit| world.cloud.update("lbaas/quotas", &world.cloud.ids().project, json!({"load_balancer": limit}));
    // The load balancer of `default/kubernetes` uses it up.
    set_quota(1);
    create_web(&shop, "ClusterIP");
    shop.event_saying("QuotaExceeded", "openstack loadbalancer quota set");

    set_quota(-1);
    shop.await_members("web", &[FIRST]);
    delete_services(&shop, &before);
}

#[test]
fn the_port_that_a_failed_rebuild_left_behind_is_deleted_with_the_service() {
    let world = World::start(&[NO_POOLS]);
    let before = service_resources(&world);
    let shop = world.namespace("shop");
    let service = create_web(&shop, "ClusterIP");
    shop.await_members("web", &[FIRST]);

    world.controller().stop();
    world.cloud.delete("loadbalancers", shop.load_balancers("web")[0].id());
    world.until("the load balancer to go", || shop.load_balancers("web").is_empty());
    let ids = world.cloud.ids();
    let fields = json!({
        "name": "ovn-lb-vip-5d1c2b7e-8f3a-4c69-9e40-7a6b5c4d3e2f", "network_id": ids.service_network,
        "fixed_ips": [{"subnet_id": ids.service_subnet, "ip_address": service["spec"]["clusterIP"]}],
    });
    let port = world.cloud.create("ports", fields);
    shop.delete("services", "web");

    world.controller().start();
    world.until("the port to go", || world.cloud.try_get("ports", port.id()).is_none());
    delete_services(&shop, &before);
}

#[test]
fn an_operators_load_balancer_on_the_api_servers_address_is_left_alone() {
    let world = World::start(&[NO_POOLS, FREQUENT_DRIFT_CHECKS]);
    let default = world.namespace("default");
    // This Service cannot be deleted, but it can be given to another proxy.
    let set_proxy = |name: Option<&str>| {
        let labels = json!({"service.kubernetes.io/service-proxy-name": name});
        default.patch("services", "kubernetes", json!({"metadata": {"labels": labels}}));
    };
    default.settled("kubernetes");
    set_proxy(Some("other"));
    world.until("the KuryrLoadBalancer to go", || !default.has("kuryrloadbalancers", "kubernetes"));
    let fields = json!({"name": "mine", "vip_address": "10.96.0.1", "vip_subnet_id": world.cloud.ids().service_subnet});
    let mine = world.cloud.create("loadbalancers", fields);
    set_proxy(None);

    world.controller().restart();
    let passes = || world.controller().log().matches("which was there before us").count();
    world.until("three passes that leave it alone", || passes() > 2);
    let [found] = &world.cloud.list("loadbalancers")[..] else { panic!("there should be one load balancer") };
    assert_eq!((found.id(), &found["name"], &found["listeners"]), (mine.id(), &json!("mine"), &json!([])));

    world.cloud.delete("loadbalancers", mine.id());
    world.until("the controller to take the address", || !default.load_balancers("kubernetes").is_empty());
}

#[test]
fn no_other_pod_gets_the_address_of_a_member_while_octavia_is_down() {
    let world = World::start(&["[vif_pool]\nports_pool_min = 1\nports_pool_max = 1"]);
    let before = service_resources(&world);
    let shop = world.namespace("shop");
    shop.pod("web").create();
    shop.service("web").create();
    let address = shop.address("web");
    shop.await_members("web", &[&address]);

    let outage = world.inject("octavia", Fault::Status(503));
    shop.delete("pods", "web");
    shop.event_saying("OpenStackUnavailable", "Octavia");
    world.within(180, "the status to say so", || world.controller().status_line().contains("changes to them wait"));
    for name in ["first", "second", "third"] {
        shop.pod(name).create();
        assert_ne!(shop.address(name), address);
    }

    outage.clear();
    shop.await_members("web", &[]);
    delete_services(&shop, &before);
}
