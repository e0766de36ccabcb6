mod admission;
mod faults;
mod floating_ips;
mod lifecycle;
mod listeners;
mod releases;
mod stuck;

use std::collections::BTreeSet;

use crate::harness::*;

const FREQUENT_DRIFT_CHECKS: &str = "[octavia_defaults]\ndrift_check_interval = 4";
/// Addresses in the pods' subnet that no pod has.
const FIRST: &str = "10.244.255.1";
const SECOND: &str = "10.244.255.2";

/// Creates the Service `web` of this type. It has no selector, and [`FIRST`] is its only endpoint.
fn create_web(shop: &Namespace<'_>, service_type: &str) -> Value {
    shop.set_endpoints("web", &[FIRST]);
    shop.service("web").spec(json!({"selector": null, "type": service_type})).create()
}

fn floating_addresses(world: &World) -> Vec<String> {
    world.cloud.list("floatingips").iter().map(|ip| ip["floating_ip_address"].text().into()).collect()
}

/// The ids of the load balancers, the ports on the Services' network and the floating IPs.
fn service_resources(world: &World) -> BTreeSet<String> {
    let ports = format!("ports?network_id={}", world.cloud.ids().service_network);
    ids(&["loadbalancers", &ports, "floatingips"].map(|collection| world.cloud.list(collection)).concat())
}

/// Deletes the namespace's Services, and waits until [`service_resources`] are the same as before they were created.
#[track_caller]
fn delete_services(shop: &Namespace<'_>, before: &BTreeSet<String>) {
    let world = shop.world;
    shop.list("services").iter().for_each(|service| shop.delete("services", service.name()));
    world.until("the KuryrLoadBalancers to go", || shop.list("kuryrloadbalancers").is_empty());
    world.until("the Services' resources to go", || service_resources(world) == *before);
}
