//! Picks the next task of an IngressClass. Octavia accepts one change at a time, so the Ingresses and Routes take
//! turns, and none of them can starve the others.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use super::steps::{Task, TaskKind};

/// How long a task that OpenStack has rejected waits before it is tried again.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// The shortest time from any rejection to the next retry, however many tasks are waiting for one.
const MIN_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// A deletion waits at most this long for other tasks, which may be building its replacement.
const CLEANUP_GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct FairScheduler {
    count: u64,
    /// The value of `count` at each object's last turn, by UID. Tasks for the whole class use the empty string.
    last_turn: HashMap<String, u64>,
    was_urgent: bool,
    /// When each deletion was first seen, by the task's subject.
    cleanup_since: HashMap<String, Instant>,
    /// When and why each task was last rejected, by its subject.
    refused: HashMap<String, (Instant, String)>,
}

fn owner<'w>(task: &Task<'w>) -> &'w str {
    task.object_uids.first().copied().unwrap_or_default()
}

/// Whether a rule for `host` may match requests for one of the `others`.
fn overlaps(host: &str, others: &BTreeSet<&str>) -> bool {
    match host.strip_prefix('*').or(host.is_empty().then_some("")) {
        Some(domain) => others.iter().any(|other| other.ends_with(domain)),
        None => others.contains(host),
    }
}

impl FairScheduler {
    /// `tasks` must be the complete list, because the scheduler forgets every task that is not in it.
    pub fn next<'w>(&mut self, mut tasks: Vec<Task<'w>>, now: Instant) -> Option<Task<'w>> {
        let subjects: HashSet<_> = tasks.iter().map(|task| &task.subject).collect();
        self.refused.retain(|subject, _| subjects.contains(subject));
        self.cleanup_since.retain(|subject, _| subjects.contains(subject));
        let owners: HashSet<_> = tasks.iter().map(owner).collect();
        self.last_turn.retain(|name, _| owners.contains(&**name));
        let at = self.pick_new(&tasks, now).or_else(|| self.pick_retry(&tasks, now))?;
        let task = tasks.swap_remove(at);
        self.count += 1;
        self.was_urgent = task.kind == TaskKind::Urgent;
        self.last_turn.insert(owner(&task).into(), self.count);
        Some(task)
    }

    /// Picks among the tasks that have not been rejected. Urgent tasks alternate with the others.
    fn pick_new(&mut self, tasks: &[Task<'_>], now: Instant) -> Option<usize> {
        let mut urgent = Vec::new();
        let mut due = Vec::new();
        let mut cleanup = Vec::new();
        let mut hosts = BTreeSet::new();
        for (at, task) in tasks.iter().enumerate().filter(|(_, task)| !self.refused.contains_key(&task.subject)) {
            match task.kind {
                TaskKind::Urgent => urgent.push(at),
                TaskKind::Prerequisite => due.push(at),
                TaskKind::Rule(host) => {
                    due.extend((!overlaps(host, &hosts)).then_some(at));
                    hosts.insert(host);
                }
                TaskKind::Cleanup => {
                    let since = *self.cleanup_since.entry(task.subject.clone()).or_insert(now);
                    if now - since >= CLEANUP_GRACE_PERIOD { due.push(at) } else { cleanup.push(at) }
                }
            }
        }
        let longest_waiting =
            |all: &[usize]| all.iter().copied().min_by_key(|at| self.last_turn.get(owner(&tasks[*at])));
        let urgent = longest_waiting(&urgent);
        let other = longest_waiting(&due).or(cleanup.first().copied());
        if self.was_urgent { other.or(urgent) } else { urgent.or(other) }
    }

    fn pick_retry(&self, tasks: &[Task<'_>], now: Instant) -> Option<usize> {
        let refused_at = |task: &Task<'_>| self.refused.get(&task.subject).map(|(at, _)| *at);
        let (at, oldest) =
            tasks.iter().enumerate().filter_map(|(at, it)| Some((at, refused_at(it)?))).min_by_key(|it| it.1)?;
        let latest = self.refused.values().map(|(at, _)| *at).max()?;
        (now - oldest >= RETRY_INTERVAL && now - latest >= MIN_RETRY_INTERVAL).then_some(at)
    }

    /// Records the outcome of a task. If the task was rejected, `refusal` is the message of the Event.
    pub fn record_outcome(&mut self, subject: String, refusal: Option<String>, now: Instant) {
        match refusal {
            Some(why) => self.refused.insert(subject, (now, why)),
            None => self.refused.remove(&subject),
        };
    }

    pub fn error(&self) -> Option<&String> {
        self.refused.values().map(|(_, why)| why).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::ingress::plan::steps::Step;

    /// Returns the order in which the tasks run. Each task's name is its owner's letter followed by a number. A call
    /// takes one second, and `outcome` says whether it finishes its task, or is `Err` if it is rejected.
    fn order(all: &[(&'static str, TaskKind<'static>)], calls: u64, outcome: fn(&str) -> Result<bool, ()>) -> String {
        let mut scheduler = FairScheduler::default();
        let mut left = all.to_vec();
        let start = Instant::now();
        let mut made = Vec::new();
        for now in (0..calls).map(|second| start + Duration::from_secs(second)) {
            let task = |(name, kind): &(&'static str, _)| Task {
                step: Step::CreatePool(name),
                subject: (*name).into(),
                object_uids: vec![&name[..1]],
                kind: *kind,
            };
            let Some(Task { subject, .. }) = scheduler.next(left.iter().map(task).collect(), now) else { continue };
            left.retain(|(name, _)| *name != subject || outcome(name) != Ok(true));
            scheduler.record_outcome(subject.clone(), outcome(&subject).err().map(|()| "no".into()), now);
            made.push(subject);
        }
        made.join(" ")
    }

    #[test]
    fn objects_take_turns_but_a_wider_rule_waits_for_the_narrower() {
        let all = [
            ("a1", TaskKind::Rule("a.x")),
            ("a2", TaskKind::Rule("a.x")),
            ("a3", TaskKind::Rule("a.x")),
            ("b1", TaskKind::Rule("b.y")),
            ("c1", TaskKind::Rule("*.x")),
            ("d1", TaskKind::Rule("")),
        ];
        assert_eq!(order(&all, 9, |_| Ok(true)), "a1 b1 a2 a3 c1 d1");
    }

    #[test]
    fn members_that_keep_changing_do_not_starve_other_tasks() {
        let all = [("a1", TaskKind::Urgent), ("b1", TaskKind::Prerequisite), ("c1", TaskKind::Cleanup)];
        assert_eq!(order(&all, 5, |name| Ok(name != "a1")), "a1 b1 a1 c1 a1");
        assert!(order(&all[1..], 32, |name| Ok(name != "b1")).ends_with("b1 b1 c1 b1"));
    }

    #[test]
    fn rejected_tasks_are_retried_last_and_slowly() {
        let all = [("a1", TaskKind::Rule("")), ("a2", TaskKind::Rule("")), ("c1", TaskKind::Cleanup)];
        assert_eq!(order(&all, 34, |name| if name == "c1" { Ok(true) } else { Err(()) }), "a1 a2 c1 a1");
    }
}
