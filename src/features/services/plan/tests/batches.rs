use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::steps::{Model, serving, with_pods};
use super::{Case, mark};
use crate::features::services::plan::batches::{Pace, Watch, widen};
use crate::features::services::plan::requests::request;
use crate::features::services::plan::steps::{Step, next_step};

fn gets_a_batch(model: &Model, case: &Case) -> bool {
    let (desired, tree) = (case.plan(), model.tree().unwrap());
    let step = next_step(&desired, Some(&tree)).unwrap();
    matches!(widen(step, &desired, &tree, Pace::Together), Step::ChangeMembers(_))
}

#[test]
fn a_pool_with_a_broken_member_or_a_health_monitor_gets_no_batch() {
    let (sound, more) = (serving(&with_pods("ovn", [1])), with_pods("ovn", 1..9));
    assert!(gets_a_batch(&sound, &more));
    for (field, value) in [("operating_status", json!("ERROR")), ("subnet_id", json!(null))] {
        let mut model = sound.clone();
        model.first("member")[field] = value;
        assert!(!gets_a_batch(&model, &more), "{field}");
    }
    let mut model = sound;
    let pool = model.first("pool")["id"].clone();
    let probes = json!({"delay": 5, "timeout": 5, "max_retries": 1, "max_retries_down": 1});
    model.add("monitor", &pool, &probes);
    assert!(!gets_a_batch(&model, &more));
}

/// Sends a trial, and returns the verdict if the load balancer was last seen locked after `locked` milliseconds, and
/// then had `pending` of the five new members still pending after `unlocked` milliseconds.
fn verdict(locked: u64, unlocked: u64, pending: usize) -> Option<Pace> {
    let mut model = serving(&with_pods("ovn", [1]));
    let (desired, tree) = (with_pods("ovn", 1..9).plan(), model.tree().unwrap());
    let step = widen(next_step(&desired, Some(&tree)).unwrap(), &desired, &tree, Pace::Unknown);
    let start = Instant::now();
    let mut watch = Watch::of(&step, start).unwrap();
    model.apply(request(&step, &desired, &mark()));
    let members = model.rows.iter_mut().filter(|row| row["kind"] == "member");
    members.take(pending).for_each(|row| row["provisioning_status"] = json!("PENDING_CREATE"));
    assert_eq!(watch.observe(None, start + Duration::from_millis(locked)), None);
    watch.observe(model.tree().as_ref(), start + Duration::from_millis(unlocked))
}

#[test]
fn members_count_as_added_together_only_if_the_polls_were_close_enough_to_show_otherwise() {
    assert_eq!([verdict(0, 400, 0), verdict(2000, 3000, 0)], [Some(Pace::Together); 2]);
    assert_eq!([verdict(500, 2000, 0), verdict(60_000, 63_000, 0)], [Some(Pace::Unknown); 2]);
    assert_eq!([verdict(500, 800, 4), verdict(500, 800, 5)], [Some(Pace::OneByOne), None]);
}

#[test]
fn a_wrong_verdict_in_favour_of_batches_is_taken_back() {
    assert_eq!(Pace::Together.after(Pace::Unknown), Pace::Together);
    assert_eq!(Pace::Together.after(Pace::OneByOne), Pace::Unknown);
    assert_eq!(Pace::Unknown.after(Pace::OneByOne), Pace::OneByOne);
}
