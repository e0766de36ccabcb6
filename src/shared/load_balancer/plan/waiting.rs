//! Decides how often to poll a pending load balancer, and when to report it as stuck.

use std::time::Duration;

use crate::api::event::BALANCER_STUCK;
use crate::api::notices::Complaint;
use crate::api::octavia::LoadBalancer;
use crate::config::Balancers;

/// Polling faster would slow down the provider that we are waiting for.
pub const SOONEST_POLL: Duration = Duration::from_millis(250);
const LATEST_POLL: Duration = Duration::from_secs(10);

/// The longer we have waited, the less often we poll.
pub fn poll_after(waited: Duration) -> Duration {
    (waited / 20).clamp(SOONEST_POLL, LATEST_POLL)
}

/// Returns the Event for a pending load balancer if we have waited longer than `lbaas_activation_timeout`.
pub fn stuck(balancer: &LoadBalancer, waited: Duration, settings: &Balancers) -> Option<Complaint> {
    let id = &balancer.id;
    let status = &balancer.state.provisioning_status;
    let seconds = settings.patience.as_secs();
    let message = format!(
        "Load balancer {id} has been {status} for over {seconds} s, and Octavia takes no change until that ends. Check \
         Octavia's workers and its driver agent."
    );
    (waited > settings.patience).then_some(Complaint { reason: BALANCER_STUCK, message })
}
