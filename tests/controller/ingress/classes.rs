//! Which Ingresses a class serves, and the annotations that choose its load balancer and its floating IP.

use super::*;

fn lead_everything_to(shop: &Namespace<'_>, service: &str) {
    shop.ingress("web").spec(json!({"defaultBackend": backend(service)})).apply();
}

#[test]
fn only_our_class_is_served_and_its_deletion_takes_the_load_balancer() {
    let world = world_with_a_shop(&[NO_POOLS]);
    let before = world.resource_ids();
    let shop = world.namespace("shop");
    world.ingress_class("kuryr").create();
    world.ingress_class("other").spec(json!({"controller": "example.test/other"})).create();
    let ingress = |name, class: Option<&str>| {
        let rules = rules(None, &[(&format!("/{name}"), "web")]);
        shop.ingress(name).spec(json!({"ingressClassName": class, "rules": rules}))
    };
    let has_no_address = |name| shop.external_addresses("ingresses", name).is_empty();
    ingress("foreign", Some("other")).create();
    ingress("classless", None).create();
    ingress("annotated", None).annotation("kubernetes.io/ingress.class", "kuryr").create();
    let address = await_address(&shop, "annotated");
    await_settled_class(&world);
    assert_eq!(in_octavia(&world, "l7policies").len(), 1);
    assert!(has_no_address("foreign") && has_no_address("classless"));

    world.ingress_class("kuryr").annotation("ingressclass.kubernetes.io/is-default-class", "true").apply();
    assert_eq!(await_address(&shop, "classless"), address);
    assert_eq!(await_address(&shop, "annotated"), address);
    assert_eq!(in_octavia(&world, "l7policies").len(), 2);
    assert!(has_no_address("foreign"));

    delete_class(&world, &before);
    world.until("the address to be withdrawn", || has_no_address("annotated"));
}

#[test]
fn a_named_load_balancer_that_does_not_exist_is_reported() {
    let world = world_with_a_shop(&[NO_POOLS]);
    let before = world.resource_ids();
    let shop = world.namespace("shop");
    let absent = "00000000-0000-4000-8000-000000000000";
    world.ingress_class("kuryr").option("load-balancer", absent).create();
    lead_everything_to(&shop, "web");
    assert!(shop.warning("web", "LoadBalancerNotUsable").contains(absent));
    assert!(in_octavia(&world, "loadbalancers").is_empty());
    assert!(shop.external_addresses("ingresses", "web").is_empty());
    delete_class(&world, &before);
}

#[test]
fn a_class_keeps_its_load_balancer_if_the_named_one_is_unusable() {
    let world = world_with_a_shop(&[NO_POOLS]);
    let before = world.resource_ids();
    let shop = world.namespace("shop");
    world.ingress_class("kuryr").create();
    lead_everything_to(&shop, "web");
    let address = await_address(&shop, "web");
    let [own] = &in_octavia(&world, "loadbalancers")[..] else { panic!("there should be one load balancer") };

    for (name, words, service) in [
        ("my-balancer", "no load balancer with the id my-balancer", "cart"),
        (own.id(), "one that Kuryr has made", "web"),
        ("no id", "is no id", "cart"),
    ] {
        world.ingress_class("kuryr").option("load-balancer", name).apply();
        world.until(&format!("the error about {name}"), || class_error(&world).contains(words));
        lead_everything_to(&shop, service);
        let expected = BTreeSet::from([member_for(&shop, service)]);
        world.until("the load balancer to follow the Ingress", || members(&world) == expected);
    }
    assert!(shop.warning("web", "LoadBalancerNotUsable").contains("keeps the load balancer"));

    world.ingress_class("kuryr").option("load-balancer", own.id()).option("floating-ip", "1.2").apply();
    world.until("the error about the floating IP", || class_error(&world).contains("neither an address nor none"));
    assert_eq!(ids(&in_octavia(&world, "loadbalancers")), [own.id().into()].into());
    assert_eq!(shop.external_addresses("ingresses", "web"), [address]);
    delete_class(&world, &before);
}

#[test]
fn a_named_floating_ip_outlasts_the_class() {
    let world = world_with_a_shop(&[NO_POOLS]);
    let reserved = world.cloud.create("floatingips", json!({"floating_network_id": world.cloud.ids().public_network}));
    let address = reserved["floating_ip_address"].text();
    let before = world.resource_ids();
    let shop = world.namespace("shop");
    let floating_ips = || {
        let all = world.cloud.list("floatingips");
        Value::from_iter(all.iter().map(|ip| json!([ip["floating_ip_address"], ip["port_id"]])))
    };
    world.ingress_class("kuryr").option("floating-ip", address).create();
    lead_everything_to(&shop, "web");
    assert_eq!(await_address(&shop, "web"), address);
    let [load_balancer] = &in_octavia(&world, "loadbalancers")[..] else { panic!("there should be one load balancer") };
    assert_eq!(floating_ips(), json!([[address, load_balancer["vip_port_id"]]]));

    delete_class(&world, &before);
    assert_eq!(floating_ips(), json!([[address, null]]));
}
