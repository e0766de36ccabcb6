//! Applies the planned requests to a model of Octavia, which tests the steps and the request bodies together.

use std::collections::BTreeSet;
use std::time::Duration;

use proptest::prelude::*;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Case, mark, on, published};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::KuryrNode;
use crate::api::octavia::{EarlierTree, HealthMonitor, LoadBalancerTree, Member, Pool, Request};
use crate::features::services::plan::annotations::CLIENT_TIMEOUT_ANNOTATION;
use crate::features::services::plan::kuryr_load_balancer;
use crate::features::services::plan::repairs::Repairs;
use crate::features::services::plan::requests::request;
use crate::features::services::plan::steps::{RebuildCause, Step, may_publish_during, next_step};
use crate::testing;
use crate::testing::from;

/// Holds every Octavia object as a JSON row, with its `kind` and its `parent`.
#[derive(Clone, Default)]
pub(super) struct Model {
    pub rows: Vec<Value>,
    created: usize,
}

impl Model {
    fn all(&self, kind: &'static str) -> impl Iterator<Item = &Value> {
        self.rows.iter().filter(move |row| row["kind"] == kind)
    }

    pub(super) fn first(&mut self, kind: &str) -> &mut Value {
        self.rows.iter_mut().find(|row| row["kind"] == kind).unwrap()
    }

    pub(super) fn add(&mut self, kind: &str, parent: &Value, fields: &Value) {
        self.created += 1;
        let id = json!(format!("{kind}-{}", self.created));
        let mut row = json!({"id": id, "kind": kind, "parent": parent, "provisioning_status": "ACTIVE",
            "operating_status": "ONLINE", "admin_state_up": true});
        row.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.rows.push(row);
        if let Some(pool) = fields.get("default_pool_id") {
            self.rows.iter_mut().find(|row| row["id"] == *pool).unwrap()["parent"] = id.clone();
        }
        let each = |key: &str| fields[key].as_array().into_iter().flatten();
        each("listeners").for_each(|listener| self.add("listener", &id, listener));
        each("pools").for_each(|pool| self.add("pool", &id, pool));
        fields.get("default_pool").into_iter().for_each(|pool| self.add("pool", &id, pool));
        each("members").for_each(|member| self.add("member", &id, member));
    }

    pub(super) fn apply(&mut self, Request { method, path, body }: Request<'_>) {
        let body = body.unwrap_or_default();
        match (method.as_str(), &path[..]) {
            ("POST", ["loadbalancers"]) => {
                self.add("balancer", &Value::Null, &body["loadbalancer"]);
                self.first("balancer").as_object_mut().unwrap().retain(|key, _| key != "listeners" && key != "pools");
            }
            ("POST", ["listeners"]) => self.add("listener", &body["listener"]["loadbalancer_id"], &body["listener"]),
            ("POST", ["pools"]) => self.add("pool", &body["pool"]["listener_id"], &body["pool"]),
            ("POST", ["pools", pool, "members"]) => self.add("member", &json!(pool), &body["member"]),
            ("POST", ["healthmonitors"]) => {
                self.add("monitor", &body["healthmonitor"]["pool_id"], &body["healthmonitor"])
            }
            ("PUT", ["pools", pool, "members"]) => {
                self.rows.retain(|row| row["parent"] != *pool);
                body["members"].as_array().unwrap().iter().for_each(|it| self.add("member", &json!(pool), it));
            }
            ("PUT", [collection, id]) => {
                let row = self.rows.iter_mut().find(|row| row["id"] == *id).unwrap().as_object_mut().unwrap();
                row.extend(body[collection.trim_end_matches('s')].as_object().unwrap().clone());
            }
            ("DELETE", ["loadbalancers", _]) => self.rows.clear(),
            ("DELETE", [.., id]) => self.rows.retain(|row| row["id"] != *id),
            unknown => panic!("{unknown:?}"),
        }
    }

    pub(super) fn tree(&self) -> Option<LoadBalancerTree> {
        let listener = |row: &Value| {
            let mut row = row.clone();
            row["default_pool_id"] = json!(self.all("pool").find(|it| it["parent"] == row["id"]).map(|it| &it["id"]));
            from(row)
        };
        let pool = |row: &Value| {
            let members = self.all("member").filter(|it| it["parent"] == row["id"]).cloned().map(from).collect();
            let monitor: Option<HealthMonitor> =
                self.all("monitor").find(|it| it["parent"] == row["id"]).cloned().map(from);
            Pool {
                members,
                healthmonitor_id: monitor.as_ref().map(|it| it.id.to_string()),
                monitor,
                ..from(row.clone())
            }
        };
        Some(LoadBalancerTree {
            load_balancer: from(self.all("balancer").next()?.clone()),
            listeners: self.all("listener").map(listener).collect(),
            pools: self.all("pool").map(pool).collect(),
        })
    }

    /// Applies steps until the desired state is reached. Returns the calls that were made, without their ids.
    fn converge(&mut self, case: &Case) -> Vec<String> {
        let desired = case.plan();
        let mut calls = Vec::new();
        loop {
            let tree = self.tree();
            let Some(step) = next_step(&desired, tree.as_ref()) else { return calls };
            let request = request(&step, &desired, &mark());
            calls.push(format!("{} {}", request.method, request.path.iter().rfind(|it| !it.contains('-')).unwrap()));
            assert!(calls.len() < 200, "{calls:?}");
            self.apply(request);
        }
    }
}

pub(super) fn serving(case: &Case) -> Model {
    let mut model = Model::default();
    model.converge(case);
    model
}

pub(super) fn with_pods(provider: &'static str, numbers: impl IntoIterator<Item = u8>) -> Case {
    let addresses = Vec::from_iter(numbers.into_iter().map(|n| format!("10.244.1.{n}")));
    on(provider).ready(&Vec::from_iter(addresses.iter().map(String::as_str)))
}

#[test]
fn the_create_call_has_ten_members_on_ovn_and_all_members_on_amphora() {
    let calls = |provider| Model::default().converge(&with_pods(provider, 1..=12));
    assert_eq!(calls("ovn"), ["POST loadbalancers", "POST members", "POST members"]);
    assert_eq!(calls("amphora"), ["POST loadbalancers"]);
}

#[test]
fn on_ovn_removals_go_first_unless_that_empties_the_pool() {
    let change = |provider| serving(&with_pods(provider, [1, 2])).converge(&with_pods(provider, [3, 4]));
    assert_eq!(change("ovn"), ["DELETE members", "POST members", "DELETE members", "POST members"]);
    assert_eq!(change("amphora"), ["PUT members"]);
    assert_eq!(serving(&with_pods("ovn", [1])).converge(&on("ovn")), ["DELETE members"]);
}

#[test]
fn members_that_still_answer_go_only_after_their_replacements_have_come() {
    let nodes = published("ovn").pods_on(&[1, 2]);
    let mut model = serving(&nodes.clone().with(|it| it.settings.balancers.nodes_as_members = false));
    assert_eq!(model.converge(&nodes), [["POST members"; 3].as_slice(), &["DELETE members"; 2]].concat());
    assert_eq!(model.converge(&published("ovn").pods_on(&[3])), [""; 0]);
}

#[test]
fn a_floating_ip_is_attached_early_only_if_a_member_is_added_afterwards() {
    let local = |nodes| published("ovn").pods_on(nodes).spec(json!({"externalTrafficPolicy": "Local"}));
    let closed = published("ovn").asking("proxy-protocol", "true");
    let outcome = |case: Case| (case.plan().is_published_early(), Model::default().converge(&case).len());
    assert_eq!([local(&[1, 2]), published("ovn")].map(outcome), [(true, 2), (true, 3)]);
    assert_eq!([local(&[1]), closed, published("amphora")].map(outcome), [(false, 1); 3]);
    assert_eq!(["TCP", "UDP"].map(|it| with_second_port("ovn", it).plan().is_published_early()), [true, false]);
}

fn with_second_port(provider: &'static str, protocol: &str) -> Case {
    let port = |protocol, number| json!({"protocol": protocol, "port": number, "nodePort": 30000 + number});
    let admit_udp = |(_, node): &mut (_, KuryrNode)| {
        let ranges = &mut node.spec.node_interface.as_mut().unwrap().node_ports;
        ranges.push(from(json!({"family": "IPv4", "protocol": "UDP", "first": 30000, "last": 32767})));
    };
    let ports = json!({"ports": [port("TCP", 80), port(protocol, 81)]});
    published(provider).spec(ports).with(|it| it.nodes.iter_mut().for_each(admit_udp))
}

#[test]
fn on_ovn_a_floating_ip_waits_for_a_new_protocol_and_for_the_last_member_of_a_pool() {
    let while_adding_udp = |provider| {
        let mut model = serving(&with_second_port(provider, "TCP"));
        let desired = with_second_port(provider, "UDP").plan();
        let mut answers = Vec::new();
        while let Some(tree) = &model.tree()
            && let Some(step) = next_step(&desired, Some(tree))
        {
            answers.push(may_publish_during(&step, &desired, tree));
            model.apply(request(&step, &desired, &mark()));
        }
        answers
    };
    // The steps create a listener and a pool, add three members, and delete the old listener and pool.
    assert_eq!(while_adding_udp("ovn"), [false, false, true, true, false, false, false]);
    assert_eq!(while_adding_udp("amphora"), [true; 5]);
}

#[test]
fn on_ovn_the_ipv4_address_comes_first_and_is_moved_there_only_for_a_floating_ip() {
    let addresses = json!({"clusterIPs": ["fd00:96::7", "10.96.0.7"]});
    let (private, public) = (on("ovn").spec(addresses.clone()), published("ovn").spec(addresses));
    for (case, is_rebuilt) in [(private, false), (public, true)] {
        let mut model = serving(&case);
        let balancer = model.first("balancer");
        assert_eq!(balancer["vip_address"], "10.96.0.7");
        balancer["additional_vips"][0]["ip_address"] =
            std::mem::replace(&mut balancer["vip_address"], json!("fd00:96::7"));
        assert_eq!(model.converge(&case).contains(&"DELETE loadbalancers".into()), is_rebuilt);
    }
}

#[test]
fn a_health_monitor_on_ovn_waits_until_each_member_names_its_own_subnet() {
    let monitored = published("ovn").asking("enable-health-monitor", "true");
    let mut model = serving(&published("ovn"));
    let one_by_one = ["DELETE members", "POST members"].repeat(3);
    assert_eq!(model.converge(&monitored), [&one_by_one[..], &["POST healthmonitors"]].concat());
    let slower = monitored.asking("health-monitor-delay", "9");
    assert_eq!(model.converge(&slower), ["DELETE healthmonitors", "POST healthmonitors"]);
    assert_eq!(model.converge(&published("ovn")), ["DELETE healthmonitors"]);
}

#[test]
fn a_listener_or_pool_with_another_protocol_is_replaced_and_other_settings_are_changed_in_place() {
    let plain = published("amphora");
    let change = |name, value| serving(&plain).converge(&plain.clone().asking(name, value));
    assert_eq!(change("proxy-protocol", "v2"), ["DELETE pools", "POST pools", "PUT members"]);
    assert_eq!(change("x-forwarded-for", "true")[..2], ["DELETE listeners", "DELETE pools"]);
    assert_eq!(change("lb-method", "source_ip"), ["PUT pools"]);
    for name in ["connection-limit", "timeout-member-connect", "timeout-tcp-inspect"] {
        assert_eq!(change(name, "70"), ["PUT listeners"]);
        assert_eq!(serving(&plain.clone().asking(name, "70")).converge(&plain), ["PUT listeners"]);
    }
}

#[test]
fn a_new_port_serves_before_the_old_one_goes() {
    let moved = with_pods("ovn", [1]).spec(json!({"ports": [{"port": 81}]}));
    let calls = serving(&with_pods("ovn", [1])).converge(&moved);
    assert_eq!(calls, ["POST listeners", "POST pools", "POST members", "DELETE listeners", "DELETE pools"]);
}

#[test]
fn only_what_cannot_be_changed_is_rebuilt() {
    let cause = |model: &Model, case: Case| match next_step(&case.plan(), model.tree().as_ref()) {
        Some(Step::Rebuild(_, cause)) => Some(cause),
        _ => None,
    };
    let ovn = serving(&with_pods("ovn", [1]));
    let sticky = || json!({"sessionAffinity": "ClientIP"});
    assert_eq!(cause(&ovn, on("ovn").spec(sticky())), Some(RebuildCause::Affinity));
    assert_eq!(cause(&ovn, on("amphora")), Some(RebuildCause::Provider));
    assert_eq!(
        cause(&ovn, on("ovn").spec(json!({"clusterIPs": ["10.96.0.7", "fd00:96::7"]}))),
        Some(RebuildCause::Addresses)
    );
    assert_eq!(serving(&on("amphora")).converge(&on("amphora").spec(sticky())), ["PUT pools"]);
    assert_eq!(cause(&serving(&on("octavia")), on("amphora")), None);
    let mut failed = ovn.clone();
    failed.first("balancer")["provisioning_status"] = "ERROR".into();
    assert_eq!(cause(&failed, with_pods("ovn", [1])), Some(RebuildCause::Failed));
}

fn with_failed(kind: &str, case: &Case) -> Model {
    let mut model = serving(case);
    model.first(kind)["provisioning_status"] = "ERROR".into();
    model
}

#[test]
fn only_the_part_in_error_is_replaced() {
    for (provider, kind, calls) in [
        ("ovn", "member", &["DELETE members", "POST members"][..]),
        ("amphora", "member", &["DELETE members", "PUT members"]),
        ("ovn", "pool", &["DELETE pools", "POST pools", "POST members", "POST members"]),
        ("ovn", "listener", &["DELETE listeners", "POST listeners"]),
    ] {
        let case = with_pods(provider, [1, 2]);
        assert_eq!(with_failed(kind, &case).converge(&case), calls, "{provider} {kind}");
    }
}

#[test]
fn a_failed_member_does_not_delay_the_removal_of_others() {
    let tree = with_failed("member", &with_pods("ovn", 1..=3)).tree();
    let desired = with_pods("ovn", [3]).plan();
    let step = next_step(&desired, tree.as_ref());
    assert!(matches!(step, Some(Step::RemoveMember(_, it)) if it.address.to_string() == "10.244.1.2"), "{step:?}");
}

#[test]
fn a_part_that_stays_in_error_is_tried_ever_more_slowly_and_causes_one_rebuild() {
    let case = with_pods("ovn", [1]);
    let tree = with_failed("member", &case).tree().unwrap();
    let desired = case.plan();
    let step = next_step(&desired, Some(&tree)).unwrap();
    let mut repairs = Repairs::default();
    let mut now = Instant::now();
    let attempts = [(); 8].map(|()| {
        let pause = repairs.remaining_backoff(&step, now).unwrap_or(Duration::ZERO);
        now += pause;
        assert_eq!(repairs.remaining_backoff(&step, now), None);
        (pause.as_secs(), matches!(repairs.attempt(step.clone(), &tree.load_balancer.id, now), Step::Rebuild(..)))
    });
    assert_eq!(attempts.map(|(pause, _)| pause), [0, 5, 10, 20, 40, 80, 160, 300]);
    assert_eq!(attempts.map(|(_, rebuilds)| rebuilds), [false, false, false, false, true, false, false, false]);
}

fn with_ports(case: Case, count: u16, addresses: &[String]) -> Case {
    let ports = Value::from_iter((1..=count).map(|port| json!({"name": format!("{port:p>63}"), "port": port})));
    let addresses = Vec::from_iter(addresses.iter().map(String::as_str));
    case.slice(ports.clone(), &addresses, json!({})).spec(json!({"ports": ports}))
}

#[test]
fn ovn_gets_many_ports_one_after_another_and_their_first_members_before_the_listeners() {
    let pod = ["10.244.1.1".to_owned()];
    let calls = Model::default().converge(&with_ports(on("ovn"), 12, &pod));
    let whole_port = ["POST listeners", "POST pools", "POST members"];
    assert_eq!(calls, [&["POST loadbalancers"][..], &["POST listeners"; 10], &whole_port, &whole_port].concat());
    let sticky = with_ports(on("ovn").spec(json!({"sessionAffinity": "ClientIP"})), 12, &pod);
    assert_eq!(Model::default().converge(&sticky), ["POST loadbalancers", "POST members", "POST members"]);
}

#[test]
fn after_a_call_only_what_it_touched_is_read_again() {
    let tree = serving(&with_ports(on("ovn"), 2, &["10.244.1.1".into()])).tree().unwrap();
    let known = |changed_pool| {
        let earlier = EarlierTree { tree: tree.clone(), changed_pool };
        (
            earlier.children(&tree.load_balancer).is_some(),
            [0, 1].map(|at| earlier.members(&tree.pools[at].id).is_some()),
        )
    };
    assert_eq!(known(Some(tree.pools[0].id.clone())), (true, [false, true]));
    assert_eq!(known(None), (false, [true, true]));
}

#[test]
fn any_kuryr_load_balancer_fits_into_etcd_and_holds_every_members_address() {
    for (ports, pods) in [(1, 20_000), (10, 1000), (1200, 10)] {
        let addresses =
            Vec::from_iter((0..pods).map(|n| format!("fd00:1111:2222:3333:4444:5555:6666:{:x}", 0x1000 + n)));
        let case = with_ports(on("amphora").spec(json!({"clusterIPs": ["fd00:96::7"]})), ports, &addresses);
        let desired = case.plan();
        let mut tree = serving(&with_pods("amphora", [1])).tree().unwrap();
        assert!(desired.notices.iter().any(|(_, text)| text.contains("Split the Service")));
        assert!(desired.listeners.iter().all(|listener| !listener.members.is_empty()));
        let listener = tree.listeners.remove(0);
        let pool = tree.pools.remove(0);
        let model = Member { name: "n".repeat(255), ..pool.members[0].clone() };
        for desired_listener in &desired.listeners {
            let members =
                desired_listener.members.keys().map(|target| Member { address: target.ip(), ..model.clone() });
            tree.pools.push(Pool { members: members.collect(), ..pool.clone() });
            tree.listeners.push(listener.clone());
        }
        let spec = kuryr_load_balancer::spec(&from(case.service), &desired, &[]);
        let status = kuryr_load_balancer::status(&desired, Some(&tree), None);
        let size = kuryr_load_balancer::patch(&spec, &status).to_string().len();
        assert!(size < 1_400_000, "{size} bytes for {ports} ports");
        let departing = KuryrLoadBalancer::new(Default::default(), Default::default(), status);
        let members = tree.pools.iter().flat_map(|pool| &pool.members).map(|member| member.address);
        assert_eq!(BTreeSet::from_iter(departing.member_addresses()), members.collect());
    }
}

#[test]
fn a_patch_removes_the_fields_that_have_become_empty() {
    let patch = kuryr_load_balancer::patch(&Default::default(), &Default::default());
    for path in ["/spec/nodeAddresses", "/status/moreMembers", "/status/floatingIpDetached"] {
        assert_eq!(patch.pointer(path), Some(&Value::Null), "{path}");
    }
}

#[test]
fn what_was_disabled_or_never_added_is_repaired() {
    for (kind, field, value, calls) in [
        ("balancer", "admin_state_up", json!(false), &["PUT loadbalancers"][..]),
        ("listener", "admin_state_up", json!(false), &["PUT listeners"]),
        ("pool", "admin_state_up", json!(false), &["PUT pools"]),
        ("member", "admin_state_up", json!(false), &["DELETE members", "POST members"]),
        ("member", "operating_status", json!("ERROR"), &["DELETE members", "POST members"]),
    ] {
        let mut model = serving(&with_pods("ovn", [1]));
        model.first(kind)[field] = value;
        assert_eq!(model.converge(&with_pods("ovn", [1])), calls);
    }
}

#[test]
fn the_create_call_has_the_mark_and_nothing_that_the_ovn_provider_refuses() {
    let case = with_pods("ovn", [1]).with(|it| it.settings.balancers.client_timeout = Some(5));
    let body = request(&Step::Create, &case.plan(), &mark()).body.unwrap();
    assert_eq!(body["loadbalancer"]["description"], "kuryr cluster=here service=uid");
    for word in ["allowed_cidrs", "timeout", "null"] {
        assert!(!body.to_string().contains(word), "{body}");
    }
}

fn any_case(provider: &'static str) -> impl Strategy<Value = Case> {
    let ports = prop::collection::btree_set((80..84u16, prop::sample::select(&["TCP", "UDP"][..])), 1..7);
    (ports, prop::collection::btree_set(1..9u8, 0..5), any::<[bool; 4]>()).prop_map(move |(ports, pods, switches)| {
        let ports = ports.iter().map(|(port, it)| json!({"name": format!("{it}{port}"), "port": port, "protocol": it}));
        let ports = Value::from_iter(ports);
        let [is_dual, is_sticky, has_source_ranges, has_timeout] = switches;
        let addresses = Vec::from_iter(pods.iter().flat_map(|n| [format!("10.244.1.{n}"), format!("fd00::{n}")]));
        on(provider)
            .annotated(CLIENT_TIMEOUT_ANNOTATION, if has_timeout { "9000" } else { "0" })
            .slice(ports.clone(), &Vec::from_iter(addresses.iter().map(String::as_str)), json!({}))
            .spec(json!({
                "type": "LoadBalancer", "ports": ports,
                "clusterIPs": &["10.96.0.7", "fd00:96::7"][..=usize::from(is_dual)],
                "sessionAffinity": if is_sticky { "ClientIP" } else { "None" },
                "loadBalancerSourceRanges": Vec::from_iter(has_source_ranges.then_some("198.51.100.0/24")),
            }))
    })
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn any_load_balancer_reaches_any_desired_state_even_if_a_part_is_lost(
        (before, after) in prop::sample::select(&["ovn", "amphora"][..])
            .prop_flat_map(|it| (any_case(it), any_case(it))),
        lost in 1..12usize,
    ) {
        let mut model = serving(&before);
        if lost < model.rows.len() {
            model.rows.remove(lost);
        }
        model.converge(&after);
        let tree = model.tree().unwrap();
        let desired = after.plan();
        prop_assert_eq!((tree.listeners.len(), tree.pools.len()), (desired.listeners.len(), desired.listeners.len()));
        for desired_listener in &desired.listeners {
            let listener = tree.listeners.iter().find(|it| it.name == desired_listener.name).unwrap();
            let pool = tree.pool_of(listener).unwrap();
            let targets = BTreeSet::from_iter(pool.members.iter().map(|member| member.target()));
            prop_assert!(targets.iter().eq(desired_listener.members.keys()) && targets.len() == pool.members.len());
            prop_assert_eq!(&pool.session_persistence, &desired_listener.persistence);
            prop_assert!(listener.allowed_cidrs.iter().eq(&desired_listener.source_ranges));
            let timeout = desired_listener.settings.as_ref().and_then(|settings| settings.client_timeout);
            prop_assert_eq!(listener.timeout_client_data, timeout);
        }
    }
}
