//! Decides what to do about a port that a pod is waiting for to become active.

use std::time::Duration;

use crate::api::neutron::Port;
use crate::api::plug::Plug;

/// This is many times what a busy agent needs, and less than the minute after which CNI ADD gives up.
pub const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    Active,
    PollAfter(Duration),
    /// Bind the port again. That is safe even if the node has just started the pod on this port, whereas replacing the
    /// port would not be.
    Rebind(Stuck),
    /// A subport is still DOWN. It has no binding of its own that could be renewed.
    ParentIsDown,
    /// Replace the port, because somebody deleted it or removed it from its trunk.
    Replace,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Stuck {
    /// The binding failed, the node has since reported another host name, or an earlier rebinding was interrupted.
    NotBoundHere,
    Disabled,
    Down,
}

/// Returns how long a port may take to become active. The time doubles with each failed attempt.
pub fn activation_timeout(failures: u32) -> Duration {
    TIMEOUT.saturating_mul(2u32.saturating_pow(failures)).min(MAX_TIMEOUT)
}

/// Decides about a port that is bound to a host. `waited` is the time since the last of the `rebinds`.
pub fn evaluate_port(port: Option<&Port>, host: &str, waited: Duration, rebinds: u32) -> Decision {
    let Some(port) = port else { return Decision::Replace };
    if !port.is_bound_to(host) {
        Decision::Rebind(Stuck::NotBoundHere)
    } else if port.is_active() {
        Decision::Active
    } else if waited >= activation_timeout(rebinds) {
        Decision::Rebind(if port.admin_state_up { Stuck::Down } else { Stuck::Disabled })
    } else {
        poll_again(waited)
    }
}

/// Decides about a nested port. The port of a macvlan is never bound and stays DOWN, so it counts as active at once.
pub fn evaluate_nested_port(port: Option<&Port>, plug: &Plug, waited: Duration, failures: u32) -> Decision {
    match port {
        None => Decision::Replace,
        Some(port) if port.is_active() || !matches!(plug, Plug::Vlan(_)) => Decision::Active,
        Some(port) if port.device_owner.is_empty() => Decision::Replace,
        Some(_) if waited >= activation_timeout(failures) => Decision::ParentIsDown,
        Some(_) => poll_again(waited),
    }
}

fn poll_again(waited: Duration) -> Decision {
    Decision::PollAfter((waited / 8).min(Duration::from_secs(5)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::port;

    const fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn a_down_port_is_rebound_after_a_wait_that_grows() {
        let down = port("p");
        assert_eq!(evaluate_port(Some(&down), "node1", seconds(8), 0), Decision::PollAfter(seconds(1)));
        assert_eq!(evaluate_port(Some(&down), "node1", seconds(30), 0), Decision::Rebind(Stuck::Down));
        assert_eq!(evaluate_port(Some(&down), "node1", seconds(59), 1), Decision::PollAfter(seconds(5)));
        assert_eq!(evaluate_port(Some(&down), "node1", seconds(600), u32::MAX), Decision::Rebind(Stuck::Down));
    }

    #[test]
    fn active_counts_only_on_the_pods_own_node() {
        let active = Port { status: "ACTIVE".into(), ..port("p") };
        assert_eq!(evaluate_port(Some(&active), "node1", seconds(0), 0), Decision::Active);
        assert_eq!(
            evaluate_port(Some(&active), "node1.example.org", seconds(0), 0),
            Decision::Rebind(Stuck::NotBoundHere)
        );
    }

    #[test]
    fn failed_disabled_and_deleted_ports_are_told_apart() {
        let failed = Port { vif_type: "binding_failed".into(), ..port("p") };
        assert_eq!(evaluate_port(Some(&failed), "node1", seconds(0), 0), Decision::Rebind(Stuck::NotBoundHere));
        let disabled = Port { admin_state_up: false, ..port("p") };
        assert_eq!(evaluate_port(Some(&disabled), "node1", seconds(30), 0), Decision::Rebind(Stuck::Disabled));
        assert_eq!(evaluate_port(None, "node1", seconds(0), 0), Decision::Replace);
    }

    #[test]
    fn a_subport_is_never_bound_anew() {
        let decide = |owner: &str, status: &str, waited| {
            let port = Port { device_owner: owner.into(), status: status.into(), ..crate::testing::port("p") };
            evaluate_nested_port(Some(&port), &Plug::Vlan(1), waited, 0)
        };
        assert_eq!(decide("trunk:subport", "ACTIVE", Duration::ZERO), Decision::Active);
        assert_eq!(decide("trunk:subport", "DOWN", Duration::ZERO), Decision::PollAfter(Duration::ZERO));
        assert_eq!(decide("trunk:subport", "DOWN", TIMEOUT), Decision::ParentIsDown);
        assert_eq!(decide("", "DOWN", Duration::ZERO), Decision::Replace);
    }
}
