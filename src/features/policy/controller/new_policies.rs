//! Orders the work for policies that have just been applied. They usually come several at a time, and together with the
//! workload that they are for.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::{PolicyReconciler, State};
use crate::api::Id;
use crate::features::policy::plan::Need;
use crate::runtime::lock;

/// kubectl and Helm send the objects of one release within this time of each other.
const NEXT_POLICY_DELAY: Duration = Duration::from_millis(100);
/// Changes to a namespace's policies count as one run for this long. It is also the longest that new pods are held back
/// for the running ones.
const RUN_OF_CHANGES: Duration = Duration::from_secs(3);

impl State {
    pub(super) fn note_changed_policies(&mut self, namespaces: Vec<String>) {
        self.policies_changed.retain(|_, began| began.elapsed() < RUN_OF_CHANGES);
        for namespace in namespaces {
            self.policies_changed.entry(namespace).or_insert_with(Instant::now);
        }
    }
}

impl PolicyReconciler<'_> {
    pub(super) fn since_policies_changed(&self, namespace: &str) -> Option<Duration> {
        lock(&self.state).policies_changed.get(namespace).map(Instant::elapsed).filter(|since| *since < RUN_OF_CHANGES)
    }

    /// Returns how long a running pod should wait before its port changes groups, because further policies may follow
    /// and each change is a slow call to Neutron. The pod's node filters it meanwhile.
    pub fn delay_before_regrouping(&self, namespace: &str) -> Option<Duration> {
        NEXT_POLICY_DELAY.checked_sub(self.since_policies_changed(namespace)?).filter(|it| !it.is_zero())
    }

    /// Whether these groups belong to new policies that have yet to take effect on their namespace's running pods. A
    /// pod that started now could find its first calls to those pods refused.
    pub fn are_running_pods_behind(&self, groups: &[Id]) -> bool {
        let Some(plan) = self.plan() else { return false };
        let namespaces = {
            let group_state = &lock(&self.state).group_state;
            let demands = groups.iter().filter_map(|id| plan.demands.get(group_state.key_of(id)?));
            BTreeSet::from_iter(demands.map(|demand| &demand.namespace))
        };
        namespaces.into_iter().filter(|namespace| self.since_policies_changed(namespace).is_some()).any(|namespace| {
            let state = &lock(&self.state);
            let policies = self.policies.by_index(namespace);
            let mut groups = policies.iter().filter_map(|it| plan.policies.get(&it.key())).flat_map(|it| &it.groups);
            let is_unsettled = |key| state.group_state.progress(key, &plan).is_none_or(|it| !it.is_settled);
            groups.any(|key| plan.need(key) != Need::Idle && is_unsettled(key))
                || self.caches.pods.by_index(namespace).iter().any(|pod| self.is_lagging(pod, state, &plan))
        })
    }
}
