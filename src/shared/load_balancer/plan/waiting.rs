//! Decides how often to poll a pending load balancer, and when to report it as stuck.

use std::time::Duration;

use crate::api::event::LOAD_BALANCER_STUCK;
use crate::api::notices::WarningEvent;
use crate::api::octavia::LoadBalancer;
use crate::config::Balancers;

/// Polling faster would slow down the provider that we are waiting for.
pub const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);

/// The longer we have waited, the less often we poll.
pub fn poll_interval(waited: Duration) -> Duration {
    (waited / 20).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
}

/// Returns the Event for a pending load balancer if we have waited longer than `lbaas_activation_timeout`.
pub fn stuck_warning(balancer: &LoadBalancer, waited: Duration, settings: &Balancers) -> Option<WarningEvent> {
    let id = &balancer.id;
    let status = &balancer.state.provisioning_status;
    let seconds = settings.activation_timeout.as_secs();
    let message = format!(
        "Load balancer {id} has been {status} for over {seconds} s, and Octavia takes no change until that ends. Check \
         Octavia's workers and its driver agent."
    );
    (waited > settings.activation_timeout).then_some(WarningEvent { reason: LOAD_BALANCER_STUCK, message })
}
