//! An option that is not granted, or that makes no sense, is refused, and the pod starts on no other network.

use crate::harness::*;
use crate::pods::support::*;

/// The name `sho` is how the names of the test's namespaces begin.
const EVERYTHING_TO_ANOTHER_NAMESPACE: &str = "[grants]
subnets = sho:*
security_groups = sho:*
ports = sho:*
external_networks = sho:*
floating_ips = sho:*
qos_policies = sho:*
dns_names = sho:*
lasting_addresses = sho
";

#[test]
fn a_namespace_obtains_nothing_by_id_if_nothing_is_granted() {
    assert_that_a_namespace_obtains_nothing("", "id");
}

#[test]
fn a_namespace_obtains_nothing_by_name_that_is_granted_to_another() {
    assert_that_a_namespace_obtains_nothing(EVERYTHING_TO_ANOTHER_NAMESPACE, "name");
}

/// Asks for each option in a pod's annotation and in a namespace's. These name resources by the field `reference`.
fn assert_that_a_namespace_obtains_nothing(grants: &str, reference: &str) {
    let world = World::start(&[PODS_ONLY, FURTHER_NETWORKS, grants]);
    let shop = world.namespace("shop");
    let subnet = create_subnet(&world, "office", "10.81.0.0/24");
    let security_group = create_security_group(&world, "own");
    let port = create_port(&world, json!({"name": "ledger"}));
    let public_network = world.cloud.find("networks", "public-net");
    let floating_ip = create_floating_ip(&world, None);
    let qos_policy = world.cloud.create("qos/policies", json!({"name": "gold"}));
    let state = || (world.resource_ids(), world.cloud.get("ports", port.id()), world.cloud.list("floatingips"));
    let before = state();

    let namespace_with = |option: &str, value: &str| {
        world.namespace(world.object("Namespace", &format!("shop-{option}")).option(option, value).create().name())
    };
    let mut refused = Vec::new();
    for (option, value, grant) in [
        ("subnet", subnet[reference].text(), "subnets"),
        ("address", "10.244.200.1", "subnets"),
        ("security-groups", security_group[reference].text(), "security_groups"),
        ("port", port[reference].text(), "ports"),
        ("floating-network", public_network[reference].text(), "external_networks"),
        ("floating-ip", floating_ip["floating_ip_address"].text(), "floating_ips"),
        ("qos-policy", qos_policy[reference].text(), "qos_policies"),
        ("dns-name", "shop", "dns_names"),
    ] {
        shop.pod(option).option(option, value).create();
        let annotated = namespace_with(option, value);
        annotated.pod(option).on("node2").create();
        refused.extend([(shop.clone(), option, grant), (annotated, option, grant)]);
    }
    shop.stateful_set("db").option("lasting-address", "true").create();
    let annotated = namespace_with("lasting-address", "true");
    annotated.stateful_set("db").create();
    refused.extend([(shop.clone(), "db-0", "lasting_addresses"), (annotated, "db-0", "lasting_addresses")]);
    for (name, config) in [("further", json!({"subnetId": subnet.id()})), ("further-own", json!({}))] {
        define_network(&shop, name, &config);
        shop.pod(name).annotation(NETWORKS_ANNOTATION, name).create();
        refused.push((shop.clone(), name, "subnets"));
    }

    for (namespace, pod, grant) in &refused {
        let message = await_refusal(namespace, pod, "NotGranted");
        assert!(message.contains("[grants]") && message.contains(grant), "{message}");
    }
    assert_eq!(state(), before);
    shop.pod("ordinary").start();
    assert_eq!(world.pod_ports().len(), 1);
    assert!(refused.iter().all(|(namespace, pod, _)| is_waiting(namespace, pod)));
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn a_grant_gives_only_what_it_names() {
    let world = World::new(&[]);
    let grants = "[grants]\nsubnets = shop:office\nsecurity_groups = shop:own\ndns_names = shop:shop-*";
    world.controller().set_options(&format!("{FURTHER_NETWORKS}\n{grants}"));
    let world = world.started();
    let shop = world.namespace("shop");
    let office = create_subnet(&world, "office", "10.81.0.0/24");
    create_subnet_on(&world, office["network_id"].text(), "office-v6", "fd00:81::/64");
    create_subnet_on(&world, office["network_id"].text(), "office-upstairs", "10.81.1.0/24");
    create_security_group(&world, "own");

    for (pod, option, value) in [
        ("other-subnet", "subnet", "office-upstairs"),
        ("second-subnet", "subnet", "office,office-v6"),
        ("default-subnet", "address", "10.244.200.1"),
        ("second-group", "security-groups", "own,kuryr-sg"),
        ("other-name", "dns-name", "{pod}"),
    ] {
        shop.pod(pod).option(option, value).create();
        await_refusal(&shop, pod, "NotGranted");
    }

    set_option(&shop, "second-subnet", "subnet", "office");
    let address = only(shop.running("second-subnet")["status"]["podIPs"].items().to_vec());
    assert!(address["ip"].text().starts_with("10.81.0."));

    world.configure("[grants]\nsubnets = shop:office*");
    assert!(shop.address("other-subnet").starts_with("10.81.1."));
    delete_pods_and_await_cleanup(&world);
}

#[test]
fn a_subnet_that_overlaps_another_in_use_is_refused() {
    let world = World::start(&[PODS_ONLY, "[grants]\nsubnets = shop:*"]);
    let shop = world.namespace("shop");
    let routed = create_subnet(&world, "routed", "10.81.0.0/24");
    let add_interface = format!("routers/{}/add_router_interface", world.cloud.ids().router);
    world.cloud.call("PUT", &add_interface, json!({"subnet_id": routed.id()})).unwrap();
    create_subnet(&world, "island", "10.84.0.0/24");
    shop.pod("island").option("subnet", "island").start();

    for (name, cidr) in [
        ("of-routed", "10.81.0.0/25"),
        ("of-pods", "10.244.9.0/24"),
        ("of-services", "10.96.0.0/24"),
        ("of-island", "10.84.0.0/23"),
    ] {
        create_subnet(&world, name, cidr);
        shop.pod(name).option("subnet", name).create();
        let message = await_refusal(&shop, name, "InvalidAnnotation");
        assert!(message.contains("overlaps"), "{message}");
    }
    delete_pods_and_await_cleanup(&world);
}
