//! Which Services of the type LoadBalancer get a floating IP.

use super::*;

fn create_load_balancer_service(shop: &Namespace<'_>, name: &str, spec: Value) {
    shop.service(name).spec(json!({"type": "LoadBalancer"})).spec(spec).create();
}

#[test]
fn a_service_gets_no_floating_ip_if_it_belongs_to_another_controller_or_asks_for_the_impossible() {
    let world = World::start(&[NO_POOLS]);
    let before = service_resources(&world);
    let shop = world.namespace("shop");
    create_load_balancer_service(&shop, "restricted", json!({"loadBalancerSourceRanges": ["198.51.100.0/24"]}));
    create_load_balancer_service(&shop, "foreign", json!({"loadBalancerClass": "example.org/other"}));
    create_load_balancer_service(&shop, "absent", json!({"loadBalancerIP": "203.0.113.1"}));
    shop.event_saying("FieldNotHonoured", "loadBalancerSourceRanges");
    shop.event_saying("NoFloatingIP", "asks for 203.0.113.1");
    shop.settled("restricted");
    shop.settled("foreign");
    assert!(floating_addresses(&world).is_empty());

    world.configure("[octavia_defaults]\nrequire_load_balancer_class = true");
    create_load_balancer_service(&shop, "classless", json!({}));
    create_load_balancer_service(&shop, "ours", json!({"loadBalancerClass": "kuryr.openstack.org/octavia"}));
    let ours = world.until("a floating IP for our class", || shop.external_addresses("services", "ours").pop());
    shop.settled("classless");

    shop.patch_status("services", "classless", json!({"loadBalancer": {"ingress": [{"ip": "198.51.100.7"}]}}));
    world.configure("");
    shop.event_saying("NoFloatingIP", "Another controller");
    assert_eq!(shop.external_addresses("services", "classless"), ["198.51.100.7"]);
    assert_eq!(floating_addresses(&world), [ours]);
    delete_services(&shop, &before);
}
