//! Tests which removed members keep their connections, and the load balancer that sees to it.

use serde_json::json;

use super::steps::{Model, serving};
use super::{Case, mark, member_node, published};
use crate::api::service::Protocol;
use crate::features::services::plan::draining::{self, Leaving, Placement, Progress, expiry, leaving, progress};
use crate::features::services::plan::steps::next_step;

/// Returns the member whose connections are kept in the first step from `before` to `after`, and whether it is urgent.
fn kept(before: &Case, after: &Case) -> Option<(String, bool)> {
    let (tree, desired) = (serving(before).tree().unwrap(), after.plan());
    let step = next_step(&desired, Some(&tree)).unwrap();
    leaving(&step, &desired, &tree).map(|it| (it.target.to_string(), it.is_urgent))
}

#[test]
fn a_node_keeps_its_connections_only_if_it_still_answers() {
    let web = |provider, flaw| published(provider).pods_on(&[1, 2]).with(|it| it.nodes[1] = member_node(2, flaw));
    let cordoned = || json!({"spec": {"unschedulable": true}});
    let whole = web("ovn", json!({}));
    assert_eq!(kept(&whole, &web("ovn", cordoned())), Some(("10.244.2.12:30080".into(), false)));
    assert_eq!(kept(&whole, &web("ovn", json!({"status": {}}))), None);
    assert_eq!(kept(&web("amphora", json!({})), &web("amphora", cordoned())), None);

    let local = |nodes| published("ovn").pods_on(nodes).spec(json!({"externalTrafficPolicy": "Local"}));
    let terminating = local(&[1, 2]).with(|it| {
        it.slices[0]["endpoints"][1]["conditions"] = json!({"ready": false, "serving": true, "terminating": true});
    });
    assert_eq!(kept(&local(&[1, 2]), &terminating), Some(("10.244.2.12:30080".into(), true)));
    assert_eq!(kept(&local(&[1, 2]), &local(&[1])), None);
}

/// Keeps the connections of the member with this port, and returns the methods of the calls that it took.
fn keep(model: &mut Model, port: u16) -> Vec<String> {
    let (name, target) = ("shop/web:TCP:80".into(), ([10, 244, 1, 12], port).into());
    let leaving = Leaving { name, protocol: Protocol::Tcp, target, is_urgent: false };
    let id = "id".parse().unwrap();
    let placement = Placement { mark: &mark(), project: Some(&id), subnet: &id, tags: &[] };
    let mut calls = Vec::new();
    while let Progress::Call(request) = progress(&leaving, model.tree().as_ref(), &placement) {
        calls.push(request.method.to_string());
        model.apply(request);
    }
    calls
}

fn ports(model: &Model) -> Vec<u16> {
    model.tree().iter().flat_map(draining::members).map(|(_, member)| member.protocol_port).collect()
}

#[test]
fn each_member_takes_one_call_and_the_oldest_makes_room() {
    let mut model = Model::default();
    (1..=200).for_each(|port| assert_eq!(keep(&mut model, port), ["POST"]));
    assert_eq!(keep(&mut model, 7), [""; 0]);
    assert_eq!(keep(&mut model, 201), ["DELETE", "POST"]);
    assert_eq!(ports(&model), Vec::from_iter(2..=201));
}

#[test]
fn a_load_balancer_in_error_is_replaced_and_a_busy_one_is_left_alone() {
    let mut model = Model::default();
    keep(&mut model, 1);
    model.rows[0]["provisioning_status"] = json!("PENDING_UPDATE");
    assert!(keep(&mut model, 2).is_empty() && expiry(&model.tree().unwrap(), |_| true).is_none());
    model.rows[0]["provisioning_status"] = json!("ERROR");
    assert_eq!((keep(&mut model, 2), ports(&model)), (vec!["DELETE".into(), "POST".into()], vec![2]));
}

#[test]
fn the_load_balancer_goes_with_its_last_member() {
    let mut model = Model::default();
    (1..=3).for_each(|port| drop(keep(&mut model, port)));
    let tree = model.tree().unwrap();
    assert!(draining::members(&tree).all(|(_, it)| draining::service_of(it).unwrap().to_string() == "shop/web"));
    assert!(expiry(&tree, |_| false).is_none());
    model.apply(expiry(&tree, |member| member.protocol_port == 2).unwrap());
    assert_eq!(ports(&model), [1, 3]);
    model.apply(expiry(&model.tree().unwrap(), |_| true).unwrap());
    assert!(model.tree().is_none());
}
