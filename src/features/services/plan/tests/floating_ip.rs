//! Tests which floating IP a Service gets, and which ones are detached or deleted.

use serde_json::json;

use super::{external, mark};
use crate::api::mark::Mark;
use crate::api::neutron::FloatingIp;
use crate::config::GrantList;
use crate::shared::floating_ip::plan::{
    FloatingIpInputs, FloatingIpSpec, Handover, Inherited, plan_with_grants, status_entry,
};
use crate::shared::plan::grants::NamespaceGrants;
use crate::testing::{from, id};

const OURS: &str = "kuryr cluster=here service=uid";

fn ip(number: u8, description: &str, port: Option<&str>) -> FloatingIp {
    from(json!({"id": format!("ip{number}"), "floating_ip_address": format!("203.0.113.{number}"),
        "description": description, "port_id": port, "project_id": "project"}))
}

fn exactly(number: u8) -> FloatingIpSpec {
    FloatingIpSpec::Exactly([203, 0, 113, number].into())
}

/// Describes the plan in words. With `Some`, the first of `found` is recorded, and the flag says whether Kuryr
/// allocated it. Only 203.0.113.2 is granted to the Service's namespace.
fn outcome(desired: FloatingIpSpec, found: &[FloatingIp], recorded: Option<bool>, published: &[&str]) -> String {
    outcome_with(&Handover::default(), desired, found, recorded, published)
}

fn outcome_with(
    handover: &Handover,
    desired: FloatingIpSpec,
    found: &[FloatingIp],
    recorded: Option<bool>,
    published: &[&str],
) -> String {
    let recorded = recorded.map(|is_allocated| status_entry(&found[0], is_allocated));
    let port = id("vip");
    let project = id("project");
    let mark = mark();
    let published = Vec::from_iter(published.iter().map(ToString::to_string));
    let recorded = recorded.as_ref();
    let port = Some(&port);
    let project = Some(&project);
    let items = [("shop", "203.0.113.2"), ("rival", "203.0.113.3")].map(|(to, what)| (to.into(), what.into()));
    let list = GrantList { option: "floating_ips", items: items.into() };
    let situation = FloatingIpInputs {
        desired: &desired,
        found,
        recorded,
        port,
        mark: &mark,
        project,
        published: &published,
        handover,
    };
    let plan = plan_with_grants(&situation, NamespaceGrants { list: &list, namespace: "shop" });
    let words = (plan.hand_over.iter().map(|(id, text)| format!("{id} becomes {text}")))
        .chain(plan.detach.iter().map(|id| format!("detach {id}")))
        .chain(plan.allocate.map(|_| "allocate".into()))
        .chain(plan.attach.map(|ip| format!("attach {}", ip.id)))
        .chain(plan.describe.map(|text| format!("describe as {text}")))
        .chain(plan.delete.iter().map(|id| format!("delete {id}")))
        .chain(plan.warning.map(|it| it.reason.into()));
    Vec::from_iter(words).join(", ")
}

#[test]
fn a_floating_ip_is_allocated_once_and_a_duplicate_is_deleted() {
    let any = || FloatingIpSpec::Any(external());
    assert_eq!(outcome(any(), &[], None, &[]), "allocate");
    assert_eq!(outcome(any(), &[ip(1, OURS, Some("vip"))], None, &["203.0.113.1"]), "");
    assert_eq!(outcome(any(), &[ip(1, OURS, None)], None, &[]), "attach ip1");
    assert_eq!(outcome(any(), &[ip(1, OURS, None), ip(2, OURS, Some("vip"))], None, &[]), "delete ip1");
    assert_eq!(outcome(FloatingIpSpec::Keep, &[], None, &[]), "");
}

#[test]
fn our_floating_ip_is_deleted_and_a_users_is_only_detached() {
    let end = |found, recorded| outcome(FloatingIpSpec::None, &[found], recorded, &[]);
    assert_eq!(end(ip(1, OURS, Some("vip")), None), "delete ip1");
    assert_eq!(end(ip(1, "kuryr_lb", Some("vip")), Some(true)), "delete ip1");
    assert_eq!(end(ip(1, "", Some("vip")), Some(false)), "detach ip1");
    assert_eq!(end(ip(1, "", Some("vip")), Some(true)), "detach ip1");
    assert_eq!(end(ip(1, "", Some("vip")), None), "");
    assert_eq!(end(ip(1, OURS, Some("vm")), Some(true)), "");
}

#[test]
fn a_named_floating_ip_is_used_only_if_it_is_free_and_in_our_project() {
    assert_eq!(
        outcome(exactly(2), &[ip(1, OURS, Some("vip")), ip(2, "", None)], None, &[]),
        "detach ip1, attach ip2, delete ip1"
    );
    let elsewhere = FloatingIp { project_id: "other".into(), ..ip(2, "", None) };
    for taken in [ip(2, "", Some("vm")), ip(2, "kuryr cluster=here service=other", None), elsewhere] {
        assert_eq!(outcome(exactly(2), &[ip(1, OURS, Some("vip")), taken], None, &[]), "NoFloatingIP");
    }
}

#[test]
fn a_service_whose_status_another_controller_wrote_gets_no_floating_ip() {
    assert_eq!(outcome(FloatingIpSpec::Any(external()), &[], None, &["lb.example.org"]), "NoFloatingIP");
}

#[test]
fn a_named_floating_ip_needs_a_grant_unless_the_service_already_has_it() {
    let one_of = || FloatingIpSpec::OneOf(vec![[203, 0, 113, 3].into(), [203, 0, 113, 2].into()]);
    for desired in [exactly(3), one_of()] {
        assert_eq!(outcome(desired.clone(), &[ip(3, "", None)], None, &[]), "NotGranted");
        assert_eq!(outcome(desired.clone(), &[ip(3, "", Some("vip"))], None, &[]), "");
        assert_eq!(outcome(desired, &[ip(3, "", None)], Some(false), &[]), "attach ip3");
    }
    assert_eq!(outcome(one_of(), &[ip(2, "", None), ip(3, "", None)], None, &[]), "attach ip2");
}

#[test]
fn a_floating_ip_that_cannot_be_restricted_is_detached_and_can_be_attached_again() {
    for (description, is_allocated) in [(OURS, true), ("", false)] {
        let at = |port| [ip(1, description, port)];
        assert_eq!(
            outcome(FloatingIpSpec::Detached, &at(Some("vip")), Some(is_allocated), &["203.0.113.1"]),
            "detach ip1"
        );
        assert_eq!(outcome(FloatingIpSpec::Detached, &at(None), Some(is_allocated), &[]), "");
        assert_eq!(outcome(FloatingIpSpec::Any(external()), &at(None), Some(is_allocated), &[]), "attach ip1");
    }
    assert!(FloatingIpSpec::Detached.status_addresses(Some(&status_entry(&ip(1, OURS, None), true)), &[]).is_empty());
}

#[test]
fn an_internal_service_loses_its_floating_ip_and_shows_its_cluster_ip() {
    assert_eq!(
        outcome(FloatingIpSpec::Internal, &[ip(1, OURS, Some("vip"))], Some(true), &["203.0.113.1"]),
        "delete ip1"
    );
    assert_eq!(outcome(FloatingIpSpec::Internal, &[ip(1, "", Some("vip"))], Some(false), &[]), "detach ip1");
    assert_eq!(
        json!(FloatingIpSpec::Internal.status_addresses(None, &super::on("ovn").plan().vips)),
        json!(["10.96.0.7"])
    );
}

#[test]
fn a_kept_floating_ip_is_never_deleted_and_needs_no_grant_in_its_namespace() {
    let plan = |keeps, desired, found, recorded| {
        let handover = Handover { kept_description: Some("kept".into()), keeps, ..Handover::default() };
        outcome_with(&handover, desired, &Vec::from_iter(found), recorded, &[])
    };
    let any = || FloatingIpSpec::Any(external());
    let attached = |description| Some(ip(1, description, Some("vip")));
    assert_eq!(plan(true, any(), None, None), "allocate, describe as kept");
    assert_eq!(plan(true, any(), attached(OURS), Some(true)), "describe as kept");
    assert_eq!(plan(true, any(), attached("a user's"), Some(false)), "");
    assert_eq!(plan(true, FloatingIpSpec::Internal, attached(OURS), Some(true)), "ip1 becomes kept, detach ip1");
    assert_eq!(plan(false, FloatingIpSpec::None, attached("kept"), Some(true)), "detach ip1");
    assert_eq!(plan(false, any(), attached("kept"), Some(true)), format!("describe as {OURS}"));
    assert_eq!(plan(false, exactly(1), Some(ip(1, "kept", None)), None), "attach ip1");
}

#[test]
fn a_shared_floating_ip_passes_to_the_next_service_and_is_not_deleted() {
    let next = "kuryr cluster=here service=next";
    let handover = Handover { successor: Some((id("ip1"), Mark::parse(next).unwrap())), ..Handover::default() };
    let end = |description| {
        outcome_with(&handover, FloatingIpSpec::None, &[ip(1, description, Some("vip"))], Some(true), &[])
    };
    assert_eq!([OURS, ""].map(end), [format!("ip1 becomes {next}, detach ip1"), "detach ip1".into()]);

    let theirs = ip(2, next, Some("their-vip"));
    let shared = FloatingIpSpec::Shared(status_entry(&theirs, true));
    assert_eq!(outcome(shared, &[ip(1, OURS, Some("vip")), theirs], Some(true), &[]), "delete ip1");
}

#[test]
fn an_inherited_floating_ip_is_taken_from_its_port_and_marked_only_if_it_was_allocated() {
    let take = |is_allocated| {
        let handover = Handover { inherited: Some(Inherited { id: id("ip1"), is_allocated }), ..Handover::default() };
        outcome_with(&handover, exactly(1), &[ip(1, "", Some("old-vip"))], None, &[])
    };
    assert_eq!([true, false].map(take), [format!("attach ip1, describe as {OURS}"), "attach ip1".into()]);
}

#[test]
fn an_address_from_another_network_is_allocated_before_the_old_one_is_deleted() {
    let found = [ip(1, OURS, Some("vip"))];
    assert_eq!(outcome(FloatingIpSpec::New(external()), &found, Some(true), &[]), "detach ip1, allocate, delete ip1");
}
