//! Decides which orphans are deleted in this pass, and when the next pass is due.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::{Item, Kind};
use crate::api::Id;
use crate::config::Collector;

/// This many orphans of one kind are always plausible. If there are more, and they are the majority of their kind, our
/// view of the cluster is probably wrong.
const PLAUSIBLE_ORPHANS: usize = 10;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "{orphans} of this cluster's {all} {kind}s seem to be orphans, which is too many to trust, so they stay. Check that \
     no other cluster has this one's cluster_id, see them with `kuryrctl gc`, and add `--delete --force` if they may go."
)]
pub struct TooMany {
    pub kind: Kind,
    orphans: usize,
    all: usize,
}

pub fn too_many(items: &[Item]) -> Vec<TooMany> {
    let count = |kind| {
        let all = || items.iter().filter(|item| item.kind == kind);
        TooMany { kind, orphans: all().filter(|item| item.is_orphan()).count(), all: all().count() }
    };
    Kind::ALL.map(count).into_iter().filter(|it| it.orphans > PLAUSIBLE_ORPHANS.max(it.all / 2)).collect()
}

/// For each item that Kubernetes does not account for, this holds since when it has been in its present state, and
/// whether that state is orphaned rather than held.
#[derive(Default)]
pub struct OrphanTracker(HashMap<Id, (Instant, bool)>);

#[derive(Debug, PartialEq)]
pub struct DeletionPlan<'a> {
    pub delete: Vec<&'a Item>,
    pub spared: Vec<TooMany>,
    pub next_in: Duration,
}

impl OrphanTracker {
    /// `idle_time` is how long an idle port of the Python Kuryr may wait for a pool that does not exist yet.
    pub fn plan_deletions<'a>(
        &mut self,
        items: &'a [Item],
        settings: &Collector,
        idle_time: Duration,
        now: Instant,
    ) -> DeletionPlan<'a> {
        let before = std::mem::take(&mut self.0);
        let mut plan = DeletionPlan { delete: Vec::new(), spared: too_many(items), next_in: settings.interval };
        for item in items.iter().filter(|item| item.reason().is_some()) {
            let unchanged = before.get(&item.id).filter(|(_, was_orphan)| *was_orphan == item.is_orphan());
            let since = unchanged.map_or(now, |(since, _)| *since);
            self.0.insert(item.id.clone(), (since, item.is_orphan()));
            let age = now.saturating_duration_since(since);
            let grace = if item.is_inherited { settings.grace.max(idle_time) } else { settings.grace };
            let may_go = item.is_orphan() && plan.spared.iter().all(|spared| spared.kind != item.kind);
            if may_go && age >= grace && plan.delete.len() < settings.max_deletions {
                plan.delete.push(item);
            }
            // An item that is held, or whose deletion keeps failing, is checked less and less often.
            let remaining = grace.checked_sub(age).filter(|remaining| !remaining.is_zero());
            plan.next_in = plan.next_in.min(remaining.unwrap_or(settings.grace.max(age / 2)));
        }
        plan
    }
}
