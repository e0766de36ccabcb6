//! The load balancer of an IngressClass, from its first Ingress to its end.

use crate::harness::*;

#[test]
fn an_ingress_leads_to_its_pods_and_nothing_outlasts_its_class() {
    let world = World::with_cloud(CloudOptions::amphora(), &[]).started();
    let before = world.inventory();
    let shop = world.namespace("shop");
    world.ingress_class("kuryr").create();
    shop.pod("web").create();
    shop.service("web").spec(json!({"clusterIP": "None"})).create();
    let backend = json!({"service": {"name": "web", "port": {"number": 80}}});
    shop.ingress("web").spec(json!({"defaultBackend": backend})).create();

    let address = shop.address("web");
    world.until("the member", || world.cloud.list(&format!("members?address={address}")).len() == 1);
    let external = world.until("the address", || shop.external_addresses("ingresses", "web").pop());
    assert_eq!(world.cloud.list("floatingips")[0]["floating_ip_address"], external);

    world.kube.delete("ingressclasses", "kuryr");
    shop.delete_namespace();
    world.await_inventory(&before);
}
