//! The requests are carried out on a model of Octavia's tree, so that steps and bodies are tested together.

use std::collections::BTreeSet;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Case, mark, on};
use crate::model::octavia::{Pool, Tree};
use crate::model::service::CLIENT_TIMEOUT_ANNOTATION;
use crate::plan::balancers::requests::{Request, request};
use crate::plan::balancers::steps::{Cause, Step, next_step};
use crate::testing::{self, from};

/// Every object, with its `kind` and its `parent`.
#[derive(Clone, Default)]
struct Model {
    rows: Vec<Value>,
    made: usize,
}

impl Model {
    fn all(&self, kind: &'static str) -> impl Iterator<Item = &Value> {
        self.rows.iter().filter(move |row| row["kind"] == kind)
    }

    fn first(&mut self, kind: &str) -> &mut Value {
        self.rows.iter_mut().find(|row| row["kind"] == kind).unwrap()
    }

    fn add(&mut self, kind: &str, parent: &Value, fields: &Value) {
        self.made += 1;
        let id = json!(format!("{kind}-{}", self.made));
        let mut row = json!({"id": id, "kind": kind, "parent": parent, "provisioning_status": "ACTIVE",
            "operating_status": "ONLINE", "admin_state_up": true});
        row.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self.rows.push(row);
        let each = |key: &str| fields[key].as_array().into_iter().flatten();
        each("listeners").for_each(|listener| self.add("listener", &id, listener));
        fields.get("default_pool").into_iter().for_each(|pool| self.add("pool", &id, pool));
        each("members").for_each(|member| self.add("member", &id, member));
    }

    fn carry_out(&mut self, Request { method, path, body }: Request<'_>) {
        let body = body.unwrap_or_default();
        match (method.as_str(), &path[..]) {
            ("POST", ["loadbalancers"]) => {
                self.add("balancer", &Value::Null, &body["loadbalancer"]);
                self.first("balancer").as_object_mut().unwrap().remove("listeners");
            }
            ("POST", ["listeners"]) => self.add("listener", &body["listener"]["loadbalancer_id"], &body["listener"]),
            ("POST", ["pools"]) => self.add("pool", &body["pool"]["listener_id"], &body["pool"]),
            ("POST", ["pools", pool, "members"]) => self.add("member", &json!(pool), &body["member"]),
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

    fn tree(&self) -> Option<Tree> {
        let listener = |row: &Value| {
            let mut row = row.clone();
            row["default_pool_id"] = json!(self.all("pool").find(|it| it["parent"] == row["id"]).map(|it| &it["id"]));
            from(row)
        };
        let pool = |row: &Value| {
            let members = self.all("member").filter(|it| it["parent"] == row["id"]).cloned().map(from).collect();
            Pool { members, ..from(row.clone()) }
        };
        Some(Tree {
            balancer: from(self.all("balancer").next()?.clone()),
            listeners: self.all("listener").map(listener).collect(),
            pools: self.all("pool").map(pool).collect(),
        })
    }

    /// Returns the calls that it took, without their ids.
    fn reach(&mut self, case: &Case) -> Vec<String> {
        let (wanted, mut calls) = (case.plan(), Vec::new());
        loop {
            let tree = self.tree();
            let Some(step) = next_step(&wanted, tree.as_ref()) else { return calls };
            let request = request(&step, &wanted, &mark());
            calls.push(format!("{} {}", request.method, request.path.iter().rfind(|it| !it.contains('-')).unwrap()));
            assert!(calls.len() < 100, "{calls:?}");
            self.carry_out(request);
        }
    }
}

fn serving(case: &Case) -> Model {
    let mut model = Model::default();
    model.reach(case);
    model
}

fn with_pods(provider: &'static str, numbers: impl IntoIterator<Item = u8>) -> Case {
    let addresses = Vec::from_iter(numbers.into_iter().map(|n| format!("10.244.1.{n}")));
    on(provider).ready(&Vec::from_iter(addresses.iter().map(String::as_str)))
}

#[test]
fn ovn_gets_ten_members_at_once_and_the_rest_singly_and_amphora_all() {
    let calls = |provider| Model::default().reach(&with_pods(provider, 1..=12));
    assert_eq!(calls("ovn"), ["POST loadbalancers", "POST members", "POST members"]);
    assert_eq!(calls("amphora"), ["POST loadbalancers"]);
}

#[test]
fn on_ovn_removals_go_first_unless_that_empties_the_pool() {
    let change = |provider| serving(&with_pods(provider, [1, 2])).reach(&with_pods(provider, [3, 4]));
    assert_eq!(change("ovn"), ["DELETE members", "POST members", "DELETE members", "POST members"]);
    assert_eq!(change("amphora"), ["PUT members"]);
    assert_eq!(serving(&with_pods("ovn", [1])).reach(&on("ovn")), ["DELETE members"]);
}

#[test]
fn a_new_port_serves_before_the_old_one_goes() {
    let moved = with_pods("ovn", [1]).spec(json!({"ports": [{"port": 81}]}));
    let calls = serving(&with_pods("ovn", [1])).reach(&moved);
    assert_eq!(calls, ["POST listeners", "POST pools", "POST members", "DELETE listeners", "DELETE pools"]);
}

#[test]
fn only_what_cannot_be_changed_is_rebuilt() {
    let cause = |model: &Model, case: Case| match next_step(&case.plan(), model.tree().as_ref()) {
        Some(Step::Rebuild(_, cause)) => Some(cause),
        _ => None,
    };
    let (ovn, sticky) = (serving(&with_pods("ovn", [1])), || json!({"sessionAffinity": "ClientIP"}));
    assert_eq!(cause(&ovn, on("ovn").spec(sticky())), Some(Cause::Affinity));
    assert_eq!(cause(&ovn, on("amphora")), Some(Cause::Provider));
    assert_eq!(cause(&ovn, on("ovn").spec(json!({"clusterIPs": ["10.96.0.7", "fd00:96::7"]}))), Some(Cause::Addresses));
    assert_eq!(serving(&on("amphora")).reach(&on("amphora").spec(sticky())), ["PUT pools"]);
    assert_eq!(cause(&serving(&on("octavia")), on("amphora")), None);
    for kind in ["balancer", "listener", "pool", "member"] {
        let mut failed = ovn.clone();
        failed.first(kind)["provisioning_status"] = "ERROR".into();
        assert_eq!(cause(&failed, with_pods("ovn", [1])), Some(Cause::Failed), "{kind}");
    }
}

#[test]
fn what_was_disabled_or_never_added_is_mended() {
    for (kind, field, value, calls) in [
        ("balancer", "admin_state_up", json!(false), &["PUT loadbalancers"][..]),
        ("listener", "admin_state_up", json!(false), &["PUT listeners"]),
        ("pool", "admin_state_up", json!(false), &["PUT pools"]),
        ("member", "admin_state_up", json!(false), &["DELETE members", "POST members"]),
        ("member", "operating_status", json!("ERROR"), &["DELETE members", "POST members"]),
    ] {
        let mut model = serving(&with_pods("ovn", [1]));
        model.first(kind)[field] = value;
        assert_eq!(model.reach(&with_pods("ovn", [1])), calls);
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
    let ports = prop::collection::btree_set((80..83u16, prop::sample::select(&["TCP", "UDP"][..])), 1..4);
    (ports, prop::collection::btree_set(1..9u8, 0..5), any::<[bool; 4]>()).prop_map(move |(ports, pods, switches)| {
        let ports = ports.iter().map(|(port, it)| json!({"name": format!("{it}{port}"), "port": port, "protocol": it}));
        let (ports, [is_dual, is_sticky, is_guarded, is_patient]) = (Value::from_iter(ports), switches);
        let addresses = Vec::from_iter(pods.iter().flat_map(|n| [format!("10.244.1.{n}"), format!("fd00::{n}")]));
        on(provider)
            .annotated(CLIENT_TIMEOUT_ANNOTATION, if is_patient { "9000" } else { "0" })
            .slice(ports.clone(), &Vec::from_iter(addresses.iter().map(String::as_str)), json!({}))
            .spec(json!({
                "type": "LoadBalancer", "ports": ports,
                "clusterIPs": &["10.96.0.7", "fd00:96::7"][..=usize::from(is_dual)],
                "sessionAffinity": if is_sticky { "ClientIP" } else { "None" },
                "loadBalancerSourceRanges": Vec::from_iter(is_guarded.then_some("198.51.100.0/24")),
            }))
    })
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn any_tree_with_any_part_lost_becomes_any_other(
        (before, after) in prop::sample::select(&["ovn", "amphora"][..]).prop_flat_map(|it| (any_case(it), any_case(it))),
        lost in 1..12usize,
    ) {
        let mut model = serving(&before);
        if lost < model.rows.len() {
            model.rows.remove(lost);
        }
        model.reach(&after);
        let (tree, wanted) = (model.tree().unwrap(), after.plan());
        prop_assert_eq!((tree.listeners.len(), tree.pools.len()), (wanted.listeners.len(), wanted.listeners.len()));
        for one in &wanted.listeners {
            let listener = tree.listeners.iter().find(|it| it.name == one.name).unwrap();
            let pool = tree.pool_of(listener).unwrap();
            let targets = BTreeSet::from_iter(pool.members.iter().map(|member| member.target()));
            prop_assert!(targets.iter().eq(one.members.keys()) && targets.len() == pool.members.len());
            prop_assert_eq!(&pool.session_persistence, &wanted.persistence);
            prop_assert!(listener.allowed_cidrs.iter().eq(&wanted.source_ranges));
            prop_assert_eq!(listener.timeout_client_data, wanted.client_timeout.filter(|_| listener.protocol == "TCP"));
        }
    }
}
