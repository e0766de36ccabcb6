//! Pods with a floating IP.

use crate::harness::*;
use crate::pods::support::*;

const GRANTS: &str = "[grants]
floating_ips = shop:203.0.113.*
external_networks = shop:public-net
subnets = shop:island
";

#[test]
fn a_pod_waits_for_a_floating_ip_that_is_taken_missing_or_out_of_reach() {
    let world = World::start(&[GRANTS]);
    let shop = world.namespace("shop");
    let holder = create_port(&world, json!({"name": "holder"}));
    let taken = create_floating_ip(&world, Some(holder.id()));
    let free = create_floating_ip(&world, None);
    create_subnet(&world, "island", "10.84.0.0/24");
    let port_of = |floating_ip: &Value| world.cloud.get("floatingips", floating_ip.id())["port_id"].take();

    shop.pod("taken").option("floating-ip", taken["floating_ip_address"].text()).create();
    shop.pod("missing").option("floating-ip", "203.0.113.1").create();
    shop.pod("island").option("subnet", "island").option("floating-network", "public-net").create();
    let waiting = ["taken", "missing", "island"];
    for pod in waiting {
        shop.warning(pod, "FloatingIpUnavailable");
    }
    shop.pod("ordinary").start();
    assert!(waiting.iter().all(|pod| is_waiting(&shop, pod)));
    assert_eq!(port_of(&taken), holder.id());

    set_option(&shop, "missing", "floating-ip", free["floating_ip_address"].text());
    shop.running("missing");
    assert_eq!(port_of(&free), shop.port_id("missing"));

    delete_pods_and_await_cleanup(&world);
    assert_eq!(port_of(&taken), holder.id());
    assert_eq!(port_of(&free), Value::Null);
    assert_eq!(ids(&world.cloud.list("floatingips")), ids(&[taken, free]));
}
