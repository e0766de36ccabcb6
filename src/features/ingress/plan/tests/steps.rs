//! Tests the steps that lead from the observed to the desired state.

use proptest::prelude::*;

use super::*;
use crate::features::ingress::plan::observed::Listener;

fn two_paths() -> DesiredState {
    plan(&[ingress("a/i", spec(&[["h", "Prefix", "/a", "one"], ["h", "Prefix", "/", "two"]]))])
}

fn names(observed: &ObservedState) -> Vec<String> {
    observed.listeners[&Scheme::Http].policies.iter().map(|policy| policy.name.clone()).collect()
}

#[test]
fn stale_members_are_removed_before_anything_is_built() {
    let mut observed = built(&two_paths());
    observed.pools[1].members.insert("10.0.0.9:1".parse().unwrap());
    observed.listeners.clear();
    assert!(matches!(&tasks(&two_paths(), &observed)[0].step, Step::SetMembers(id, _) if *id == observed.pools[1].id));
}

#[test]
fn changed_or_failed_parts_are_repaired() {
    let whole = built(&two_paths());
    let changes: [fn(&mut Listener); 6] = [
        |it| it.policies.reverse(),
        |it| it.policies[0].has_failed = true,
        |it| it.policies[0].is_enabled = false,
        |it| drop(it.policies[0].rules.as_mut().unwrap().pop()),
        |it| it.policies[0].rules.as_mut().unwrap()[1].value = "/b".into(),
        |it| it.is_healthy = false,
    ];
    for change in changes {
        let mut observed = whole.clone();
        change(observed.listeners.get_mut(&Scheme::Http).unwrap());
        observed.pools[0].is_healthy = false;
        converge(&two_paths(), &mut observed, |_| ());
        assert!(!observed.needs_repair() && observed.pools.len() == 2 && names(&observed) == names(&whole));
        assert_eq!(["/a", "/b"].map(|path| answer(&observed, Scheme::Http, "h", path)), ["one", "two"]);
    }
}

#[test]
fn an_existing_listener_is_left_as_it_was_found() {
    let name = "theirs".into();
    let pool = Some(id("their-pool"));
    let theirs = Policy {
        id: id("p"),
        name,
        is_ours: false,
        has_failed: true,
        is_enabled: true,
        pool,
        redirect: None,
        rules: None,
    };
    let listener = super::foreign_listener(vec![theirs]);
    let found = ObservedState { listeners: [(Scheme::Http, listener)].into(), ..empty() };
    let mut observed = found.clone();
    converge(&two_paths(), &mut observed, |_| ());
    assert_eq!(names(&observed).len(), 3);
    converge(&DesiredState::default(), &mut observed, |_| ());
    assert_eq!(observed, found);
}

const HOSTS: [&str; 3] = ["", "*.x", "a.x"];
const PATHS: [&str; 3] = ["/", "/a", "/a/b"];

fn any_plan() -> impl Strategy<Value = Vec<[&'static str; 4]>> {
    let one = |all: &'static [&'static str]| prop::sample::select(all);
    prop::collection::vec([one(&HOSTS), one(&["Exact", "Prefix"]), one(&PATHS), one(&["s1", "s2", "s3"])], 0..5)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, ..crate::testing::seeded() })]

    #[test]
    fn any_change_converges_and_no_request_goes_where_neither_plan_has_a_rule(old in any_plan(), new in any_plan()) {
        let before = plan(&[ingress("a/i", spec(&old))]);
        let after = plan(&[ingress("a/i", spec(&new))]);
        let mut observed = built(&before);
        let fresh = built(&after);
        let requests = [("a.x", "/z"), ("b.x", "/a"), ("y", "/a/b")];
        let answers = |observed: &ObservedState| requests.map(|(host, path)| answer(observed, Scheme::Http, host, path));
        let first = answers(&observed);
        let last = answers(&fresh);
        converge(&after, &mut observed, |between| {
            for (at, now) in answers(between).iter().enumerate() {
                assert!(now == "503" || first[at] != "503" || last[at] != "503");
                assert!(now != "503" || first[at] == "503" || last[at] == "503");
            }
        });
        prop_assert_eq!((names(&observed), answers(&observed)), (names(&fresh), last));
        prop_assert_eq!(observed.pools.len(), fresh.pools.len());
        converge(&DesiredState::default(), &mut observed, |_| ());
        prop_assert_eq!(observed, empty());
    }
}
