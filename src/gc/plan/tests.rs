//! Tests which resources count as this cluster's, which of them are orphans, and when those are deleted.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::collection::OrphanTracker;
use super::*;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::mark::{ClusterId, Mark};
use crate::config::{Collector, Projects};
use crate::testing;
use crate::testing::{from, id};

fn parse_all<T: DeserializeOwned>(all: Value) -> Vec<Arc<T>> {
    from::<Vec<T>>(all).into_iter().map(Arc::new).collect()
}

fn with(mut base: Value, changes: Value) -> Value {
    changes.as_object().unwrap().iter().for_each(|(key, value)| base[key] = value.clone());
    base
}

fn port(id: &str, changes: Value) -> Value {
    let plain = json!({
        "id": id, "status": "DOWN", "device_owner": "compute:kuryr", "network_id": "net", "binding:host_id": "node1",
        "tags": ["k8s"], "project_id": "ours",
    });
    with(plain, changes)
}

fn marked(owner: &str) -> Value {
    json!({"description": format!("kuryr cluster=us {owner}")})
}

fn bare_cluster() -> KubernetesObjects {
    KubernetesObjects {
        namespaces: parse_all(json!([{"metadata": {"name": "default", "uid": "ns"}}, {"metadata": {"name": "shop"}}])),
        kube_nodes: parse_all(json!([{"metadata": {"name": "node1"}}, {"metadata": {"name": "python"}}])),
        kuryr_nodes: parse_all(json!([{"metadata": {"name": "node1"}}])),
        ..KubernetesObjects::default()
    }
}

fn items_of(cluster: &ClusterId, resources: &OpenStackResources, objects: &KubernetesObjects) -> Vec<Item> {
    let tags = &["k8s".into()];
    let network = Some(&id("net"));
    let project = Some(&id("ours"));
    classify(
        resources,
        objects,
        &OwnershipSettings {
            cluster,
            tags,
            network,
            project,
            projects: &Projects::default(),
            load_balancer_use: crate::api::kuryr_cluster::LoadBalancerUse::All,
        },
    )
}

fn items(resources: &OpenStackResources, objects: &KubernetesObjects) -> Vec<Item> {
    items_of(&testing::cluster("us"), resources, objects)
}

/// Returns each item as its id and the first letter of its status: Wanted, Unlisted, Held or Orphan.
fn statuses(resources: OpenStackResources, objects: &KubernetesObjects) -> String {
    let letter = |item: &Item| format!("{}:{:.1}", item.id, format!("{:?}", item.status));
    Vec::from_iter(items(&resources, objects).iter().map(letter)).join(" ")
}

#[test]
fn a_port_is_ours_by_its_mark_its_kuryr_port_or_its_host() {
    let recorded = testing::vif().port;
    let ports = from(json!([
        port(recorded.as_str(), json!({})),
        port("stray", marked("pod=gone")),
        port("plugged", with(marked("pod=gone"), json!({"status": "ACTIVE"}))),
        port("unlisted", marked("pool=p")),
        port("uplink", with(marked("node=node1"), json!({"device_owner": NODE}))),
        port("dead-uplink", with(marked("node=gone"), json!({"device_owner": NODE}))),
        port("left", json!({})),
        port("left-for-later", json!({"binding:host_id": "python"})),
        port("other-cluster", json!({"description": "kuryr cluster=them pod=gone"})),
        port("other-host", json!({"binding:host_id": "elsewhere"})),
        port("other-network", json!({"network_id": "elsewhere"})),
        port("other-project", json!({"project_id": "theirs"})),
        port("other-tags", json!({"tags": ["theirs"]})),
        port("described", json!({"description": "somebody's"})),
        port("vm", with(marked("pod=gone"), json!({"device_owner": "compute:nova"}))),
    ]));
    const NODE: &str = "compute:kuryr-node";
    let pools = parse_all(json!([{"metadata": {"name": "p"}}]));
    let objects = KubernetesObjects { kuryr_ports: vec![testing::python_kuryr_port().into()], pools, ..bare_cluster() };
    assert_eq!(
        statuses(OpenStackResources { ports, ..OpenStackResources::default() }, &objects),
        format!("{recorded}:W stray:O plugged:H unlisted:U uplink:W dead-uplink:O left:O left-for-later:H")
    );
}

#[test]
fn a_copy_of_the_cluster_owns_nothing_that_the_original_inherited() {
    let record: KuryrLoadBalancer = from(testing::PYTHON_LOAD_BALANCER.parse().unwrap());
    let balancer = json!({
        "id": record.load_balancer_id(), "name": record.key().to_string(), "project_id": "ours", "provider": "ovn",
        "admin_state_up": true, "provisioning_status": "ACTIVE",
    });
    let ports = json!([
        port(testing::vif().port.as_str(), json!({})),
        port("left", json!({})),
        port("own", marked("pod=gone"))
    ]);
    let resources = OpenStackResources {
        ports: from(ports),
        load_balancers: from(json!([balancer])),
        ..OpenStackResources::default()
    };
    let objects = KubernetesObjects {
        kuryr_ports: vec![testing::python_kuryr_port().into()],
        kuryr_load_balancers: vec![record.into()],
        ..bare_cluster()
    };
    let owned = |first| {
        let items = items_of(&ClusterId::new("us", Some(first)), &resources, &objects);
        Vec::from_iter(items.into_iter().map(|item| item.id))
    };
    assert_eq!((owned("us").len(), owned("original")), (4, vec![id("own")]));
}

#[test]
fn an_unmarked_port_is_not_ours_in_a_cluster_that_never_had_the_python_kuryr() {
    let ports = from(json!([port("left", json!({})), port("stray", marked("pod=gone"))]));
    assert_eq!(statuses(OpenStackResources { ports, ..OpenStackResources::default() }, &bare_cluster()), "stray:O");
}

#[test]
fn a_custom_resource_whose_namespace_is_gone_holds_nothing_unless_its_pod_is_still_there() {
    let recorded = testing::vif().port;
    let pod = testing::pod("uid");
    let records = vec![Arc::new(testing::kuryr_port_with(&pod, testing::vif()))];
    let networks = parse_all(json!([{"metadata": {"namespace": "default"}, "status": {"netId": "own"}}]));
    let living = KubernetesObjects { kuryr_ports: records, kuryr_networks: networks, ..bare_cluster() };
    let gone = KubernetesObjects { namespaces: parse_all(json!([{"metadata": {"name": "other"}}])), ..living.clone() };
    let with_pod = KubernetesObjects { pods: vec![pod.into()], ..gone.clone() };
    for changes in [marked("pod=uid"), json!({"network_id": "own"})] {
        let resources = || OpenStackResources {
            ports: from(json!([port(recorded.as_str(), changes.clone())])),
            networks: from(json!([with(marked("namespace=ns"), json!({"id": "own"}))])),
            ..OpenStackResources::default()
        };
        assert_eq!(statuses(resources(), &living), format!("{recorded}:W own:W"));
        assert_eq!(statuses(resources(), &gone), format!("{recorded}:O own:O"));
        assert!(statuses(resources(), &with_pod).starts_with(&format!("{recorded}:W")));
    }
}

#[test]
fn an_orphaned_port_stays_while_a_load_balancer_sends_to_its_address() {
    let at = |name, address: &str| {
        port(name, with(marked("pod=gone"), json!({"fixed_ips": [{"subnet_id": "s", "ip_address": address}]})))
    };
    let resources = OpenStackResources {
        ports: from(json!([at("member", "10.0.0.5"), at("free", "10.0.0.6")])),
        ..OpenStackResources::default()
    };
    let ingress_records = parse_all(json!([{"status": {"members": ["10.0.0.5"]}}]));
    assert_eq!(
        statuses(resources, &KubernetesObjects { kuryr_ingresses: ingress_records, ..bare_cluster() }),
        "member:H free:O"
    );
}

#[test]
fn a_port_that_octavia_left_is_an_orphan_unless_a_service_has_its_address() {
    let resources = || OpenStackResources { vip_ports: vec![testing::port("vip")], ..OpenStackResources::default() };
    let addresses = Vec::from_iter(testing::port("vip").addresses());
    let services = parse_all(json!([{"metadata": {"uid": "web"}, "spec": {"clusterIPs": addresses}}]));
    assert_eq!(statuses(resources(), &bare_cluster()), "vip:O");
    assert_eq!(statuses(resources(), &KubernetesObjects { services, ..bare_cluster() }), "vip:W");
}

#[test]
fn a_load_balancer_or_floating_ip_is_not_ours_by_its_name() {
    let balancer = |id: &str, changes| {
        let plain = json!({
            "id": id, "name": "default/web", "provisioning_status": "ACTIVE", "admin_state_up": true,
            "project_id": "p", "provider": "ovn", "vip_port_id": format!("{id}-vip"),
        });
        with(plain, changes)
    };
    let ip = |id: &str, port: Option<&str>, changes| {
        with(json!({"id": id, "floating_ip_address": "203.0.113.9", "port_id": port}), changes)
    };
    let resources = OpenStackResources {
        load_balancers: from(json!([
            balancer("awaited", marked("service=web")),
            balancer("stray", marked("service=gone")),
            balancer("busy", with(marked("service=gone"), json!({"provisioning_status": "PENDING_CREATE"}))),
            balancer("namesake", json!({})),
            balancer("theirs", json!({"description": "kuryr cluster=them service=gone"})),
        ])),
        floating_ips: from(json!([
            ip("kept", None, marked("service=web")),
            ip("idle", None, marked("service=gone")),
            ip("on-stray", Some("stray-vip"), marked("service=gone")),
            ip("on-vm", Some("vm"), marked("service=gone")),
            ip("pythons", None, json!({"description": "kuryr_lb"})),
        ])),
        ..OpenStackResources::default()
    };
    let services = parse_all(json!([{"metadata": {"uid": "web"}, "spec": {"clusterIPs": ["10.96.0.9"]}}]));
    assert_eq!(
        statuses(resources, &KubernetesObjects { services, ..bare_cluster() }),
        "kept:W idle:O on-stray:O awaited:W stray:O busy:H"
    );
}

#[test]
fn a_network_stays_while_a_namespace_a_kuryr_network_or_a_pod_has_it() {
    let network = |id: &str, changes| with(json!({"id": id, "name": "ns/default"}), changes);
    let resources = || OpenStackResources {
        networks: from(json!([
            network("own", marked("namespace=ns")),
            network("stray", marked("namespace=gone")),
            network("lived-in", marked("namespace=gone")),
            network("pythons", json!({})),
        ])),
        ports: from(json!([port("p", json!({"status": "ACTIVE", "network_id": "lived-in"}))])),
        ..OpenStackResources::default()
    };
    assert_eq!(statuses(resources(), &bare_cluster()), "own:W stray:O lived-in:H");
    let networks = parse_all(json!([{"metadata": {"namespace": "default"}, "status": {"netId": "pythons"}}]));
    assert_eq!(
        statuses(resources(), &KubernetesObjects { kuryr_networks: networks, ..bare_cluster() }),
        "own:O stray:O lived-in:H pythons:W"
    );
}

#[test]
fn a_list_without_namespaces_or_services_is_not_trusted() {
    assert_eq!(
        [KubernetesObjects::default().missing_kind(), bare_cluster().missing_kind()],
        [Some("namespaces"), Some("Services")]
    );
}

fn ports(orphans: usize, wanted: usize) -> Vec<Item> {
    let item = |n: usize| Item {
        kind: Kind::Port,
        id: id(&format!("p{n}")),
        purpose: String::new(),
        is_inherited: false,
        status: if n < orphans { ItemStatus::Orphan("") } else { ItemStatus::Wanted },
    };
    (0..orphans + wanted).map(item).collect()
}

/// Runs a pass at each of the given seconds. Returns the number of deletions and the seconds until the next pass.
fn run_passes(passes: &[(u64, &[Item])]) -> Vec<(usize, u64)> {
    let seconds = Duration::from_secs;
    let settings = Collector { interval: seconds(600), grace: seconds(60), max_deletions: 12 };
    let mut suspects = OrphanTracker::default();
    let began = Instant::now();
    let each =
        passes.iter().map(|(at, items)| suspects.plan_deletions(items, &settings, seconds(300), began + seconds(*at)));
    each.map(|plan| (plan.delete.len(), plan.next_in.as_secs())).collect()
}

#[test]
fn an_orphan_goes_after_an_unbroken_grace_period() {
    let orphan = &ports(1, 0);
    let wanted = &ports(0, 1);
    assert_eq!(run_passes(&[(0, orphan), (59, orphan), (60, orphan)]), [(0, 60), (0, 1), (1, 60)]);
    assert_eq!(run_passes(&[(0, orphan), (30, wanted), (60, orphan)]), [(0, 60), (0, 600), (0, 60)]);
    let inherited = &[Item { is_inherited: true, ..orphan[0].clone() }];
    assert_eq!(run_passes(&[(0, inherited), (60, inherited), (300, inherited)]), [(0, 300), (0, 240), (1, 150)]);
    let held = &[Item { status: ItemStatus::Held(""), ..orphan[0].clone() }];
    assert_eq!(run_passes(&[(0, held), (400, held), (401, orphan)]), [(0, 60), (0, 200), (0, 60)]);
}

#[test]
fn a_pass_has_a_cap_and_most_of_a_kind_is_never_deleted() {
    let deleted = |items: Vec<Item>| run_passes(&[(0, &items), (60, &items)])[1].0;
    assert_eq!([ports(10, 0), ports(11, 0), ports(30, 29), ports(30, 30)].map(deleted), [10, 0, 0, 12]);
}

fn floating_ip(id: &str, owner: &str, port: Option<&str>) -> Value {
    with(marked(owner), json!({"id": id, "floating_ip_address": "203.0.113.9", "port_id": port}))
}

#[test]
fn an_ordinal_keeps_its_port_and_floating_ip_between_two_pods() {
    let ports = from(json!([
        port("kept", marked("ordinal=shop/db-0")),
        port("scaled-away", marked("ordinal=shop/db-1")),
        port("no-set", marked("ordinal=shop/web-0")),
        port("replaced", marked("ordinal=shop/db-2")),
    ]));
    let floating_ips = from(json!([
        floating_ip("kept-ip", "ordinal=shop/db-0", Some("kept")),
        floating_ip("old-ip", "ordinal=shop/db-1", Some("scaled-away")),
        floating_ip("vms-ip", "ordinal=shop/db-1", Some("vm")),
    ]));
    let stateful_sets = parse_all(json!([{"metadata": {"namespace": "shop", "name": "db"}, "spec": {"replicas": 1}}]));
    let resources = || OpenStackResources {
        ports: Vec::clone(&ports),
        floating_ips: Vec::clone(&floating_ips),
        ..OpenStackResources::default()
    };
    let mut objects = KubernetesObjects { stateful_sets, ..bare_cluster() };
    assert_eq!(statuses(resources(), &objects), "kept-ip:W old-ip:O kept:W scaled-away:O no-set:O replaced:O");
    objects.namespaces =
        parse_all(json!([{"metadata": {"name": "shop", "deletionTimestamp": "2026-01-01T00:00:00Z"}}]));
    assert!(!statuses(resources(), &objects).contains(":W"));
}

#[test]
fn an_ordinals_port_waits_only_for_a_pod_that_is_to_take_it() {
    let status = |lasting, vif| {
        let mut record = KuryrPort::for_pod(&testing::pod("uid"));
        crate::testing::rename(&mut record.metadata, "db-0");
        record.set_primary_vif(vif);
        record.set_pod_options(from(json!({"lasting": lasting})));
        let stateful_sets = parse_all(json!([{"metadata": {"namespace": "default", "name": "db"}, "spec": {}}]));
        let resources = OpenStackResources {
            ports: from(json!([port("old", marked("ordinal=default/db-0"))])),
            ..OpenStackResources::default()
        };
        statuses(resources, &KubernetesObjects { stateful_sets, kuryr_ports: vec![record.into()], ..bare_cluster() })
    };
    assert_eq!(
        [status(true, None), status(false, None), status(true, Some(testing::vif()))],
        ["old:W", "old:O", "old:O"]
    );
}

#[test]
fn a_borrowed_port_is_listed_as_borrowed_and_never_as_a_port_to_delete() {
    let borrowed =
        |name, borrower: &str| port(name, json!({"device_owner": "compute:kuryr-borrowed", "device_id": borrower}));
    let ports = [
        borrowed("lent", "kuryr cluster=us pod=uid"),
        borrowed("left", "kuryr cluster=us pod=gone"),
        borrowed("theirs", "kuryr cluster=them pod=gone"),
    ];
    let resources = || OpenStackResources { ports: from(json!(ports)), ..OpenStackResources::default() };
    let objects = KubernetesObjects { kuryr_ports: vec![testing::kuryr_port_with_options().into()], ..bare_cluster() };
    assert_eq!(statuses(resources(), &objects), "lent:W left:O");
    assert!(items(&resources(), &objects).iter().all(|item| item.kind == Kind::BorrowedPort));
}

#[test]
fn a_pods_floating_ip_and_qos_policy_are_orphans_once_nothing_has_them() {
    let limit = |name: &str| with(marked("bandwidth=1/1"), json!({"id": name}));
    let resources = OpenStackResources {
        floating_ips: from(json!([floating_ip("ip", "pod=uid", None), floating_ip("left-ip", "pod=gone", None)])),
        ports: from(json!([port("vm", json!({"device_owner": "", "qos_policy_id": "used"}))])),
        qos_policies: from(json!([limit("gold"), limit("used"), limit("left"), {"id": "operators"}])),
        ..OpenStackResources::default()
    };
    let objects = KubernetesObjects { kuryr_ports: vec![testing::kuryr_port_with_options().into()], ..bare_cluster() };
    assert_eq!(statuses(resources, &objects), "ip:W left-ip:O gold:W used:W left:O");
}

#[test]
fn the_resources_of_a_class_without_a_kuryr_ingress_are_deleted_in_order() {
    let mark = marked("ingress=class");
    let name = StoredCertificate::name(&Mark::parse("kuryr cluster=us ingress=class").unwrap(), "digest");
    let balancer = json!({
        "id": "lb", "provisioning_status": "ACTIVE", "admin_state_up": true, "project_id": "p", "provider": "amphora",
    });
    let resources = |balancers: usize, certificates: usize| OpenStackResources {
        ports: from(json!([port("vip", with(mark.clone(), json!({"device_owner": ""})))])),
        floating_ips: from(json!([with(
            mark.clone(),
            json!({"id": "ip", "floating_ip_address": "203.0.113.9", "port_id": "vip"})
        )])),
        load_balancers: vec![from(with(balancer.clone(), mark.clone())); balancers],
        certificates: vec![StoredCertificate::parse(&name, "https://barbican/v1/secrets/key").unwrap(); certificates],
        ..OpenStackResources::default()
    };
    let ingress_records = parse_all(json!([{"spec": {"classUid": "class"}, "status": {"usesBarbican": true}}]));
    assert_eq!(
        statuses(resources(1, 1), &KubernetesObjects { kuryr_ingresses: ingress_records, ..bare_cluster() }),
        "ip:W lb:W key:W vip:W"
    );
    assert_eq!(statuses(resources(1, 1), &bare_cluster()), "ip:O lb:O key:H vip:H");
    assert_eq!(statuses(resources(0, 1), &bare_cluster()), "ip:O key:O vip:O");
    assert_eq!(statuses(resources(0, 0), &bare_cluster()), "ip:O vip:O");
}

#[test]
fn a_certificate_goes_once_no_class_wants_it_and_no_listener_has_it() {
    let name = StoredCertificate::name(&Mark::parse("kuryr cluster=us ingress=class").unwrap(), "digest");
    let reference = |id: &str| format!("https://barbican/v1/secrets/{id}");
    let resources = || OpenStackResources {
        certificates: ["default", "sni", "left"]
            .map(|id| StoredCertificate::parse(&name, &reference(id)).unwrap())
            .into(),
        listeners: from(json!([{
            "id": "l", "provisioning_status": "ACTIVE", "admin_state_up": true, "protocol": "TERMINATED_HTTPS",
            "protocol_port": 443, "default_tls_container_ref": reference("default"),
            "sni_container_refs": [reference("sni")],
        }])),
        ..OpenStackResources::default()
    };
    let with_class = |uses_barbican: bool| {
        let record = json!([{"spec": {"classUid": "class"}, "status": {"usesBarbican": uses_barbican}}]);
        statuses(resources(), &KubernetesObjects { kuryr_ingresses: parse_all(record), ..bare_cluster() })
    };
    assert_eq!(statuses(resources(), &bare_cluster()), "default:H sni:H left:O");
    assert_eq!([with_class(false), with_class(true)], ["default:H sni:H left:O", "default:W sni:W left:W"]);
}
