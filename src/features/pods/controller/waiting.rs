//! Measures how long each pod waits for its port, and emits an Event that says what a long wait is for.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use kube::Resource;
use tokio::time::{Instant, sleep};

use super::PodReconciler;
use crate::api::ObjectKey;
use crate::api::event::WAITING_FOR_PORT;
use crate::features::pods::plan::steps::Step;
use crate::runtime::{lock, metrics};

/// This is shorter than the daemon's timeout, so that the Event with the cause already exists when the daemon's Event
/// refers to it.
const LONG_WAIT: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    Choices,
    Network,
    SecurityGroups,
    Pool,
    Port,
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Choices => "find what its annotations name",
            Self::Network => "create its namespace's network",
            Self::SecurityGroups => "set up the security groups of its NetworkPolicies",
            Self::Pool => "supply a port to its node's pool, which has none ready",
            Self::Port => "create its port",
        })
    }
}

struct Arrival {
    since: Instant,
    awaited: Option<Awaited>,
    /// The pod has had an Event about an error, which says more than one about waiting would.
    has_failed: bool,
}

/// The pods that have no active port yet.
#[derive(Default)]
pub struct Arrivals(Mutex<HashMap<ObjectKey, Arrival>>);

impl Arrivals {
    /// Starts or stops the pod's timer, depending on its next step.
    pub fn follow(&self, pod: &ObjectKey, step: &Step<'_>) {
        let mut pending_pods = lock(&self.0);
        match step {
            Step::Record(_) | Step::Provide(..) => {
                let new = Arrival { since: Instant::now(), awaited: None, has_failed: false };
                pending_pods.entry(pod.clone()).or_insert(new);
            }
            Step::Activate(.., vif) if !vif.active => {
                pending_pods.get_mut(pod).into_iter().for_each(|it| it.awaited = None)
            }
            _ => {
                if let Some(pending_pod) = pending_pods.remove(pod).filter(|_| step.holder().is_some()) {
                    metrics::POD_CREATION.of([]).observe(pending_pod.since.elapsed().as_secs_f64());
                }
            }
        }
    }

    pub fn waits_for(&self, pod: &ObjectKey, awaited: Awaited) {
        lock(&self.0).get_mut(pod).into_iter().for_each(|it| it.awaited = Some(awaited));
    }

    pub fn has_failed(&self, pod: &ObjectKey) {
        lock(&self.0).get_mut(pod).into_iter().for_each(|it| it.has_failed = true);
    }

    fn waiting_long(&self) -> Vec<(ObjectKey, Awaited)> {
        let pending_pods = lock(&self.0);
        let late = pending_pods.iter().filter(|(_, it)| !it.has_failed && it.since.elapsed() >= LONG_WAIT);
        late.filter_map(|(pod, it)| Some((pod.clone(), it.awaited?))).collect()
    }
}

impl PodReconciler<'_> {
    /// This runs separately from the pods' passes, because those are blocked while they wait for Neutron.
    pub(super) async fn run_wait_events(&self) -> Infallible {
        loop {
            sleep(LOOK_EVERY).await;
            for (key, awaited) in self.arrivals.waiting_long() {
                let Some(pod) = self.caches.pods.get(&key) else { continue };
                let message = format!(
                    "The pod waits for Neutron to {awaited}. It starts by itself afterwards. If pods often wait so \
                     long, check Neutron's load."
                );
                self.clients.events.warn(pod.object_ref(&()), WAITING_FOR_PORT, message, None);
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
        let pending_pods = Arrivals::default();
        let pod = pod("uid");
        let [slow, failed, deleted] = ["slow", "failed", "deleted"].map(ObjectKey::cluster_wide);
        for key in [&slow, &failed, &deleted] {
            pending_pods.follow(key, &Step::Record(&pod));
            pending_pods.waits_for(key, Awaited::Port);
        }
        pending_pods.has_failed(&failed);
        pending_pods.follow(&deleted, &Step::Nothing);
        assert_eq!(pending_pods.waiting_long(), []);
        tokio::time::advance(LONG_WAIT).await;
        pending_pods.follow(&slow, &Step::Record(&pod));
        assert_eq!(pending_pods.waiting_long(), [(slow, Awaited::Port)]);
    }
}
