//! The reasons of Kuryr's Events, and the warning Events of an object as `kuryrctl` reads them.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Event;
use kube::api::ObjectMeta;

/// The field selector that lists only warning Events.
pub const WARNINGS: &str = "type=Warning";

/// The reasons that several parts give, or that one part gives and another looks for.
pub const QUOTA_EXCEEDED: &str = "QuotaExceeded";
pub const UNAVAILABLE: &str = "OpenStackUnavailable";
pub const WRITE_FAILED: &str = "KubernetesWriteFailed";
pub const LOAD_BALANCER_REBUILT: &str = "LoadBalancerRebuilt";
pub const LOAD_BALANCER_STUCK: &str = "LoadBalancerStuck";
pub const PORT_NOT_ACTIVE: &str = "ActivatePortFailed";
pub const WAITING_FOR_PORT: &str = "WaitingForPort";
pub const PORT_LOST: &str = "PortLost";
pub const POLICY_NOT_ENFORCED: &str = "PolicyNotEnforced";
pub const GROUPS_SET_ASIDE: &str = "SecurityGroupsSetAside";
pub const BANDWIDTH_NOT_LIMITED: &str = "BandwidthNotLimited";

/// The most relevant warning about each object, by the object's UID.
#[derive(Default)]
pub struct Warnings(HashMap<String, Warning>);

pub struct Warning {
    pub is_ours: bool,
    pub reason: String,
    pub message: String,
}

impl Warning {
    pub fn is_about_the_network(&self) -> bool {
        self.is_ours || ["FailedCreatePodSandBox", "NetworkNotReady"].contains(&self.reason.as_str())
    }
}

impl From<Vec<Event>> for Warnings {
    /// Prefers the controller's Events, because it knows the cause. The daemon and kubelet only see that no port came.
    /// Among equally useful Events, the latest one wins.
    fn from(mut events: Vec<Event>) -> Self {
        let rank = |event: &Event| {
            let component = event.source.as_ref().and_then(|source| source.component.as_deref());
            ["kuryr-daemon", "kuryr-controller"].iter().position(|ours| component == Some(ours))
        };
        // These warnings block nothing, so they must not be shown as the reason why an object is stuck.
        let harmless = [POLICY_NOT_ENFORCED, GROUPS_SET_ASIDE, BANDWIDTH_NOT_LIMITED].map(Some);
        events.retain(|event| !harmless.contains(&event.reason.as_deref()));
        let names_a_cause = |event: &Event| event.reason.as_deref() != Some(WAITING_FOR_PORT);
        events.sort_by_key(|event| (rank(event), names_a_cause(event), event.last_timestamp.clone()));
        let entry = |event: Event| {
            let is_ours = rank(&event).is_some();
            let [reason, message] = [event.reason, event.message].map(Option::unwrap_or_default);
            Some((event.involved_object.uid?, Warning { is_ours, reason, message }))
        };
        Self(events.into_iter().filter_map(entry).collect())
    }
}

impl Warnings {
    pub fn on(&self, object: &ObjectMeta) -> Option<&Warning> {
        self.0.get(object.uid.as_ref()?)
    }
}

pub const ADDRESS_SKIPPED: &str = "ClusterIPNotServed";

pub const MEMBER_SKIPPED: &str = "KuryrSkipMember";

pub const NO_FLOATING_IP: &str = "NoFloatingIP";

pub const NOT_GRANTED: &str = "NotGranted";

pub const NOT_HONOURED: &str = "FieldNotHonoured";

pub const PROJECT_REFUSED: &str = "ProjectRefused";
