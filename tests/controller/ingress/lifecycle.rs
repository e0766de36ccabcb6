//! The load balancer of an IngressClass, from its first Ingress to its end.

use std::time::Duration;

use super::*;

#[test]
fn an_ingress_leads_to_its_pods_and_nothing_outlasts_its_class() {
    let world = World::with_cloud(CloudOptions::amphora(), &[]).started();
    let before = world.inventory();
    let shop = world.namespace("shop");
    world.ingress_class("kuryr").create();
    shop.pod("web").create();
    shop.service("web").spec(json!({"clusterIP": "None"})).create();
    shop.ingress("web").spec(json!({"defaultBackend": backend("web")})).create();

    let address = shop.address("web");
    world.until("the member", || world.cloud.list(&format!("members?address={address}")).len() == 1);
    let external = world.until("the address", || shop.external_addresses("ingresses", "web").pop());
    assert_eq!(world.cloud.list("floatingips")[0]["floating_ip_address"], external);

    world.kube.delete("ingressclasses", "kuryr");
    shop.delete_namespace();
    world.await_inventory(&before);
}

#[test]
fn a_restart_writes_nothing() {
    let world = world_with_a_shop(&[NO_POOLS]);
    let at_first = world.resource_ids();
    let shop = world.namespace("shop");
    world.ingress_class("kuryr").create();
    certificate::create_secret(&shop, "web");
    secure_ingress(&shop, &[("/a", "web")]).create();
    await_address(&shop, "web");
    await_settled_class(&world);

    let objects = || (world.kube.list("kuryringresses"), shop.get("ingresses", "web"));
    let before = objects();
    let mark = world.mark();
    world.controller().restart();
    await_settled_class(&world);
    assert_eq!(objects(), before);

    // One change shows that the new controller is at work, and that its writes would have been seen.
    shop.patch("pods", "cart", json!({"metadata": {"labels": {"role": "web"}}}));
    world.until("the new member", || members(&world).len() == 2);
    await_settled_class(&world);
    let mut writes = world.writes_since(mark);
    writes.retain(|write| !write.starts_with("kubernetes"));
    let [pool] = &in_octavia(&world, "pools")[..] else { panic!("there should be one pool") };
    assert_eq!(writes, [format!("octavia PUT /v2/lbaas/pools/{}/members", pool.id())]);
    delete_class(&world, &at_first);
}

/// The listener's enabled policies in their order, each with the values of its rules and with where it leads.
fn policies_of(world: &World, listener: &Value) -> Value {
    let mut policies = world.cloud.list(&format!("l7policies?listener_id={}", listener.id()));
    policies.retain(|policy| policy["admin_state_up"] == true);
    policies.sort_by_key(|policy| policy["position"].as_u64());
    let describe = |policy: &Value| {
        let rules = world.cloud.list(&format!("l7policies/{}/rules", policy.id()));
        let rules =
            BTreeSet::from_iter(rules.iter().map(|rule| format!("{} {}", rule["type"].text(), rule["value"].text())));
        match policy["redirect_pool_id"].as_str() {
            Some(pool) => json!({"rules": rules, "members": members_of(world, pool)}),
            None => json!({"rules": rules, "redirect": policy["redirect_prefix"]}),
        }
    };
    policies.iter().map(describe).collect()
}

struct IngressWithTls;

impl Scenario for IngressWithTls {
    fn arrange() -> World {
        let options = "[kubernetes]\nenabled_handlers = vif,ingress";
        let world = world_with_a_shop(&[PODS_ONLY, options, TAGGED]);
        certificate::create_secret(&world.namespace("shop"), "web");
        // Each run makes some twenty calls to Octavia, and polling after them is most of its cost.
        world.cloud.set_provisioning_time(Duration::from_millis(400));
        world
    }

    fn act(world: &World) {
        world.ingress_class("kuryr").create();
        secure_ingress(&world.namespace("shop"), &[("/", "web"), ("/cart", "cart")]).create();
    }

    fn expect(world: &World) {
        let shop = world.namespace("shop");
        let is_done = || {
            let status = &kuryr_ingress(world)["status"];
            status["settled"].is_string() && shop.external_addresses("ingresses", "web") == [status["address"].text()]
        };
        world.until("the class to settle", is_done);
        let [load_balancer] = &world.cloud.list("loadbalancers")[..] else {
            panic!("there should be one load balancer")
        };
        assert_eq!(load_balancer["provisioning_status"], "ACTIVE");
        let [floating_ip] = &world.cloud.list("floatingips")[..] else { panic!("there should be one floating IP") };
        assert_eq!(floating_ip["port_id"], load_balancer["vip_port_id"]);
        assert_eq!(shop.external_addresses("ingresses", "web"), [floating_ip["floating_ip_address"].text()]);

        let [http] = &world.cloud.list("listeners?protocol_port=80")[..] else { panic!("port 80 should be open") };
        let [https] = &world.cloud.list("listeners?protocol_port=443")[..] else { panic!("port 443 should be open") };
        assert_eq!([&http["protocol"], &https["protocol"]], ["HTTP", "TERMINATED_HTTPS"]);
        let [secret] = &world.cloud.list("secrets")[..] else { panic!("Barbican should have one secret") };
        assert_eq!(https["default_tls_container_ref"], secret["secret_ref"]);
        let bundle = world.cloud.secret_payload(secret["secret_ref"].text());
        assert!(String::from_utf8_lossy(&bundle).contains("shop.test"));

        let [web, cart] = ["web", "cart"].map(|pod| member_for(&shop, pod));
        let host = "HOST_NAME ^shop[.]test(:[0-9]+)?$";
        let host_and_path = [host, "PATH ^/cart(/|$)"];
        let redirects = json!([
            {"rules": host_and_path, "redirect": "https://shop.test"},
            {"rules": [host], "redirect": "https://shop.test"},
        ]);
        assert_eq!(policies_of(world, http), redirects);
        let forwards = json!([{"rules": host_and_path, "members": [cart]}, {"rules": [host], "members": [web]}]);
        assert_eq!(policies_of(world, https), forwards);
    }

    /// A path goes first, because the load balancer would otherwise take all its parts with it in one call.
    fn tear_down(world: &World) {
        let shop = world.namespace("shop");
        secure_ingress(&shop, &[("/", "web")]).apply();
        world.until("the path's pool to go", || world.cloud.list("pools").len() == 1);
        world.kube.delete("ingressclasses", "kuryr");
        world.until("the address to be withdrawn", || shop.external_addresses("ingresses", "web").is_empty());
        shop.delete("ingresses", "web");
    }
}

fault_matrix!(fault_matrix, IngressWithTls);
