//! Measures how long each pod waits for its port, and emits an Event that says what a long wait is for.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use crate::api::Object;
use tokio::time::{Instant, sleep};

use super::PodReconciler;
use crate::api::ObjectKey;
use crate::api::event::WAITING_FOR_PORT;
use crate::features::pods::plan::steps::Step;
use crate::runtime::{lock, metrics};

/// This is shorter than the daemon's timeout, so that the Event with the cause already exists when the daemon's Event
/// refers to it.
const WARNING_GRACE_PERIOD: Duration = Duration::from_secs(30);
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitReason {
    Options,
    Network,
    SecurityGroups,
    Pool,
    Port,
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Options => "find what its annotations name",
            Self::Network => "create its namespace's network",
            Self::SecurityGroups => "set up the security groups of its NetworkPolicies",
            Self::Pool => "supply a port to its node's pool, which has none ready",
            Self::Port => "create its port",
        })
    }
}

struct PendingPod {
    since: Instant,
    awaited: Option<WaitReason>,
    /// The pod has had an Event about an error, which says more than one about waiting would.
    has_failed: bool,
}

/// The pods that have no active port yet.
#[derive(Default)]
pub struct PendingPods(Mutex<HashMap<ObjectKey, PendingPod>>);

impl PendingPods {
    /// Starts or stops the pod's timer, depending on its next step.
    pub fn update(&self, pod: &ObjectKey, step: &Step<'_>) {
        let mut pending_pods = lock(&self.0);
        match step {
            Step::CreateKuryrPort(_) | Step::AssignPorts(..) => {
                let new = PendingPod { since: Instant::now(), awaited: None, has_failed: false };
                pending_pods.entry(pod.clone()).or_insert(new);
            }
            Step::Activate(.., vif) if !vif.active => {
                pending_pods.get_mut(pod).into_iter().for_each(|it| it.awaited = None)
            }
            _ => {
                if let Some(pending_pod) = pending_pods.remove(pod).filter(|_| step.pod_with_port().is_some()) {
                    metrics::POD_CREATION.of([]).observe(pending_pod.since.elapsed().as_secs_f64());
                }
            }
        }
    }

    pub fn set_wait_reason(&self, pod: &ObjectKey, awaited: WaitReason) {
        lock(&self.0).get_mut(pod).into_iter().for_each(|it| it.awaited = Some(awaited));
    }

    pub fn mark_failed(&self, pod: &ObjectKey) {
        lock(&self.0).get_mut(pod).into_iter().for_each(|it| it.has_failed = true);
    }

    fn waiting_long(&self) -> Vec<(ObjectKey, WaitReason)> {
        let pending_pods = lock(&self.0);
        let late = pending_pods.iter().filter(|(_, it)| !it.has_failed && it.since.elapsed() >= WARNING_GRACE_PERIOD);
        late.filter_map(|(pod, it)| Some((pod.clone(), it.awaited?))).collect()
    }
}

impl PodReconciler<'_> {
    /// This runs separately from the pods' passes, because those are blocked while they wait for Neutron.
    pub(super) async fn run_wait_events(&self) -> Infallible {
        loop {
            sleep(CHECK_INTERVAL).await;
            for (key, awaited) in self.pending_pods.waiting_long() {
                let Some(pod) = self.caches.pods.get(&key) else { continue };
                let message = format!(
                    "The pod waits for Neutron to {awaited}. It starts by itself afterwards. If pods often wait so \
                     long, check Neutron's load."
                );
                self.clients.events.warn(pod.reference(), WAITING_FOR_PORT, message, None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::pod;

    #[tokio::test(start_paused = true)]
    async fn only_a_long_wait_without_a_failure_is_explained() {
        let pending_pods = PendingPods::default();
        let pod = pod("uid");
        let [slow, failed, deleted] = ["slow", "failed", "deleted"].map(ObjectKey::cluster_wide);
        for key in [&slow, &failed, &deleted] {
            pending_pods.update(key, &Step::CreateKuryrPort(&pod));
            pending_pods.set_wait_reason(key, WaitReason::Port);
        }
        pending_pods.mark_failed(&failed);
        pending_pods.update(&deleted, &Step::Nothing);
        assert_eq!(pending_pods.waiting_long(), []);
        tokio::time::advance(WARNING_GRACE_PERIOD).await;
        pending_pods.update(&slow, &Step::CreateKuryrPort(&pod));
        assert_eq!(pending_pods.waiting_long(), [(slow, WaitReason::Port)]);
    }
}
