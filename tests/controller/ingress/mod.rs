mod certificate;
mod classes;
mod lifecycle;
mod routes;

use std::collections::BTreeSet;

use crate::harness::*;

/// A world with Amphora and Barbican. In the namespace `shop`, the pods `web` and `cart` each have a Service of their
/// name. These are headless, so that they get no load balancers of their own.
fn world_with_a_shop(options: &[&str]) -> World {
    let world = World::with_cloud(CloudOptions::amphora(), options).started();
    let shop = world.namespace("shop");
    for (name, node) in [("web", "node1"), ("cart", "node2")] {
        shop.service(name).spec(json!({"clusterIP": "None"})).create();
        shop.pod(name).on(node).start();
    }
    world.settle();
    world
}

fn backend(service: &str) -> Value {
    json!({"service": {"name": service, "port": {"number": 80}}})
}

/// The `rules` of an Ingress that leads from each path of the host to a Service.
fn rules(host: Option<&str>, paths: &[(&str, &str)]) -> Value {
    let path = |&(path, service)| json!({"path": path, "pathType": "Prefix", "backend": backend(service)});
    json!([{"host": host, "http": {"paths": Vec::from_iter(paths.iter().map(path))}}])
}

/// The Ingress `web` for the host `shop.test`, whose certificate is in the Secret `web`.
fn secure_ingress<'a>(shop: &Namespace<'a>, paths: &[(&str, &str)]) -> Manifest<'a> {
    let tls = json!([{"secretName": "web", "hosts": ["shop.test"]}]);
    shop.ingress("web").spec(json!({"rules": rules(Some("shop.test"), paths), "tls": tls}))
}

#[track_caller]
fn await_address(shop: &Namespace<'_>, ingress: &str) -> String {
    let find = || Some(shop.external_addresses("ingresses", ingress)).filter(|addresses| !addresses.is_empty());
    let [address] = shop.world.until(&format!("the address of Ingress {ingress}"), find).try_into().unwrap();
    address
}

/// The KuryrIngress of the class `kuryr`, or null.
fn kuryr_ingress(world: &World) -> Value {
    world.kube.get("kuryringresses", "kuryr").unwrap_or_default()
}

fn class_error(world: &World) -> String {
    kuryr_ingress(world)["status"]["trouble"].as_str().unwrap_or_default().into()
}

/// It first lets the controller finish, because the KuryrIngress may still be settled on what was before a change.
#[track_caller]
fn await_settled_class(world: &World) {
    world.settle();
    world.until("the class to settle", || kuryr_ingress(world)["status"]["settled"].is_string());
}

/// What Octavia has in this collection, apart from the parts of the API server's load balancer.
fn in_octavia(world: &World, collection: &str) -> Vec<Value> {
    let mut resources = world.cloud.list(collection);
    resources.retain(|resource| !resource["name"].text().starts_with("default/kubernetes"));
    resources
}

/// Each member of the pool as `ADDRESS:PORT`.
fn members_of(world: &World, pool: &str) -> Vec<String> {
    let members = world.cloud.list(&format!("pools/{pool}/members"));
    members.iter().map(|member| format!("{}:{}", member["address"].text(), member["protocol_port"])).collect()
}

fn members(world: &World) -> BTreeSet<String> {
    in_octavia(world, "pools").iter().flat_map(|pool| members_of(world, pool.id())).collect()
}

fn member_for(shop: &Namespace<'_>, pod: &str) -> String {
    format!("{}:8080", shop.address(pod))
}

/// Deletes the class `kuryr`, and waits until OpenStack has exactly the resources that it had before.
#[track_caller]
fn delete_class(world: &World, before: &BTreeSet<String>) {
    world.kube.delete("ingressclasses", "kuryr");
    world.until("the KuryrIngresses to go", || world.kube.list("kuryringresses").is_empty());
    assert_eq!(world.resource_ids(), *before);
}
