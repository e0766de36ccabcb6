//! Chooses the controller's next step from the Pod and the KuryrPort that have the same namespace and name.

use std::collections::BTreeMap;

use crate::api::kuryr_port::KuryrPort;
use crate::api::network_attachment::{STATUS_ANNOTATION, network_status};
use crate::api::pod::{INTERFACES_ANNOTATION, Pod, interfaces_annotation};
use crate::api::vif::Vif;

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Nothing,
    /// The pod has no KuryrPort. That is written before any port is created for the pod, so that the port can always be
    /// found again.
    CreateKuryrPort(&'a Pod),
    /// The KuryrPort names no port yet, although an earlier attempt may have created one.
    AssignPorts(&'a Pod, &'a KuryrPort),
    /// The port is not ACTIVE yet, or the pod is not running on it.
    Activate(&'a Pod, &'a KuryrPort, &'a Vif),
    /// The port is from a pool, so it worked before the pod got it. The node may still refuse the claim.
    Pooled(&'a Pod, &'a KuryrPort),
    /// The pod runs on its port, or is shutting down.
    Keep(&'a Pod, &'a KuryrPort),
    /// The pod has ended or been replaced, so its ports and its KuryrPort must go.
    Release(&'a KuryrPort),
    /// A static pod's mirror pod is gone. The release is delayed, because kubelet recreates a deleted mirror pod while
    /// the static pod keeps running.
    AwaitMirror(&'a KuryrPort),
    /// The KuryrPort cannot be used, for the given reason.
    Unusable(&'a Pod, &'a str),
}

impl<'a> Step<'a> {
    /// Returns the pod and its KuryrPort, if the pod has a port and keeps it.
    pub fn pod_with_port(&self) -> Option<(&'a Pod, &'a KuryrPort)> {
        match *self {
            Self::Activate(pod, kuryr_port, _) | Self::Pooled(pod, kuryr_port) | Self::Keep(pod, kuryr_port) => {
                Some((pod, kuryr_port))
            }
            _ => None,
        }
    }
}

/// Whether a port that the pod's node has given it can be written into this KuryrPort. That includes a pod which is
/// shutting down, because new policies must reach it until it has ended.
pub fn can_record_choice(pod: &Pod, kuryr_port: Option<&KuryrPort>) -> bool {
    let is_usable = |it: &KuryrPort| it.is_for(pod) && it.unusable_reason().is_none() && it.primary_vif().is_ok();
    pod.needs_port() && kuryr_port.is_none_or(is_usable)
}

/// Deleting a KuryrPort does not release its ports, because a pod that is running or shutting down must keep its
/// network.
pub fn next_step<'a>(pod: Option<&'a Pod>, kuryr_port: Option<&'a KuryrPort>) -> Step<'a> {
    match (pod, kuryr_port) {
        (Some(pod), None) if pod.needs_port() && !pod.is_terminating() => Step::CreateKuryrPort(pod),
        (_, None) => Step::Nothing,
        (None, Some(kuryr_port)) if kuryr_port.spec.pod_static_uid.is_some() => Step::AwaitMirror(kuryr_port),
        (Some(pod), Some(kuryr_port)) if kuryr_port.is_for(pod) && pod.needs_port() => {
            match (kuryr_port.unusable_reason(), kuryr_port.primary_vif()) {
                (Some(reason), _) | (_, Err(reason)) => Step::Unusable(pod, reason),
                (_, Ok(None)) if pod.is_terminating() => Step::Release(kuryr_port),
                (_, Ok(None)) => Step::AssignPorts(pod, kuryr_port),
                _ if pod.is_terminating() => Step::Keep(pod, kuryr_port),
                _ if kuryr_port.status.pool.is_some() => Step::Pooled(pod, kuryr_port),
                (_, Ok(Some(primary))) => match kuryr_port.readable_vifs().find(|(_, vif)| !vif.active) {
                    Some((_, vif)) => Step::Activate(pod, kuryr_port, vif),
                    None if pod.has_network() => Step::Keep(pod, kuryr_port),
                    None => Step::Activate(pod, kuryr_port, primary),
                },
            }
        }
        (_, Some(kuryr_port)) => Step::Release(kuryr_port),
    }
}

/// Returns the annotations that are missing or outdated on the pod, with their correct values.
pub fn missing_annotations(pod: &Pod, kuryr_port: Option<&KuryrPort>) -> BTreeMap<&'static str, String> {
    let Some(kuryr_port) =
        kuryr_port.filter(|kuryr_port| kuryr_port.is_for(pod) && kuryr_port.readable_vifs().next().is_some())
    else {
        return BTreeMap::new();
    };
    let status = network_status(kuryr_port).map(|status| (STATUS_ANNOTATION, status));
    let wanted = status.into_iter().chain([(INTERFACES_ANNOTATION, interfaces_annotation(kuryr_port))]);
    wanted.filter(|(key, value)| !pod.has_annotation(key, value)).collect()
}

#[cfg(test)]
mod tests {
    use kube::api::ObjectMeta;
    use serde_json::json;

    use super::*;
    use crate::api::CompactMeta;
    use crate::api::plug::Plug;
    use crate::features::policy::plan::gaps::enforcement_gap;
    use crate::testing::{from, kuryr_port_with, pod, vif};

    fn deleted(metadata: CompactMeta) -> CompactMeta {
        ObjectMeta { deletion_timestamp: from(json!("2026-01-01T00:00:00Z")), ..metadata.into() }.into()
    }

    fn terminating(mut pod: Pod) -> Pod {
        pod.metadata = deleted(pod.metadata);
        pod
    }

    fn running(mut pod: Pod) -> Pod {
        pod.status.address = "10.244.1.160".parse().ok();
        pod
    }

    fn mirror(uid: &str, static_uid: &str) -> Pod {
        let mut pod = running(pod(uid));
        pod.metadata.annotations = BTreeMap::from([("kubernetes.io/config.mirror".into(), static_uid.into())]).into();
        pod
    }

    #[test]
    fn a_pod_gets_a_kuryr_port_then_a_port_and_then_keeps_it() {
        let pod = pod("a");
        assert_eq!(next_step(Some(&pod), None), Step::CreateKuryrPort(&pod));
        let empty = KuryrPort::for_pod(&pod);
        assert_eq!(next_step(Some(&pod), Some(&empty)), Step::AssignPorts(&pod, &empty));
        let down = Vif { active: false, ..vif() };
        let waiting = kuryr_port_with(&pod, down.clone());
        assert_eq!(next_step(Some(&pod), Some(&waiting)), Step::Activate(&pod, &waiting, &down));
        let active = kuryr_port_with(&pod, vif());
        assert_eq!(next_step(Some(&pod), Some(&active)), Step::Activate(&pod, &active, &vif()));
        assert!(matches!(next_step(Some(&running(pod)), Some(&active)), Step::Keep(..)));
    }

    #[test]
    fn host_network_unscheduled_and_terminating_pods_get_no_port() {
        let mut host = pod("a");
        let mut unscheduled = pod("a");
        host.spec.host_network = true;
        unscheduled.spec.node_name = "".into();
        for pod in [host, unscheduled, terminating(pod("a"))] {
            assert_eq!(next_step(Some(&pod), None), Step::Nothing);
        }
    }

    #[test]
    fn finished_deleted_and_replaced_pods_release_their_port() {
        let kuryr_port = kuryr_port_with(&pod("a"), vif());
        for phase in ["Succeeded", "Failed"] {
            let mut finished = pod("a");
            finished.status.phase = phase.into();
            assert_eq!(next_step(Some(&finished), Some(&kuryr_port)), Step::Release(&kuryr_port));
            assert_eq!(next_step(Some(&finished), None), Step::Nothing);
        }
        assert_eq!(next_step(None, Some(&kuryr_port)), Step::Release(&kuryr_port));
        assert_eq!(next_step(Some(&pod("namesake")), Some(&kuryr_port)), Step::Release(&kuryr_port));
    }

    #[test]
    fn a_terminating_pod_keeps_a_port_but_gets_none() {
        let pod = terminating(pod("a"));
        assert!(matches!(next_step(Some(&pod), Some(&kuryr_port_with(&pod, vif()))), Step::Keep(..)));
        let empty = KuryrPort::for_pod(&pod);
        assert_eq!(next_step(Some(&pod), Some(&empty)), Step::Release(&empty));
    }

    #[test]
    fn deleting_the_kuryr_port_does_not_disconnect_a_running_pod() {
        let mut kuryr_port = kuryr_port_with(&pod("a"), vif());
        kuryr_port.metadata = deleted(kuryr_port.metadata);
        assert!(matches!(next_step(Some(&running(pod("a"))), Some(&kuryr_port)), Step::Keep(..)));
    }

    #[test]
    fn a_static_pod_keeps_its_port_across_mirrors() {
        let kuryr_port = kuryr_port_with(&mirror("a", "hash"), vif());
        assert_eq!(next_step(None, Some(&kuryr_port)), Step::AwaitMirror(&kuryr_port));
        assert!(matches!(next_step(Some(&mirror("b", "hash")), Some(&kuryr_port)), Step::Keep(..)));
        assert_eq!(next_step(Some(&mirror("b", "edited")), Some(&kuryr_port)), Step::Release(&kuryr_port));
    }

    #[test]
    fn the_annotation_is_written_once_and_never_from_an_earlier_pods_kuryr_port() {
        let pod = pod("a");
        let kuryr_port = kuryr_port_with(&pod, vif());
        assert!(missing_annotations(&crate::testing::pod("namesake"), Some(&kuryr_port)).is_empty());
        let wanted = missing_annotations(&pod, Some(&kuryr_port));
        assert_eq!(Vec::from_iter(wanted.keys()), [&INTERFACES_ANNOTATION]);
        let pod = from(json!({"metadata": {"uid": "a", "annotations": wanted}}));
        assert!(missing_annotations(&pod, Some(&kuryr_port)).is_empty());
    }

    #[test]
    fn each_further_port_is_activated_and_shows_in_the_network_status() {
        let pod = pod("a");
        let second = Vif { port: crate::testing::id("second"), active: false, ..vif() };
        let mut kuryr_port = kuryr_port_with(&pod, Vif { active: true, ..vif() });
        kuryr_port.set_further_vif("data", second.clone(), &crate::api::ObjectKey::parse("net/b").unwrap());
        let mut kuryr_port: KuryrPort = crate::testing::from(serde_json::json!(kuryr_port));
        assert_eq!(next_step(Some(&pod), Some(&kuryr_port)), Step::Activate(&pod, &kuryr_port, &second));
        let status: serde_json::Value =
            missing_annotations(&pod, Some(&kuryr_port))[STATUS_ANNOTATION].parse().unwrap();
        let summary =
            |at: usize| format!("{} {} {}", status[at]["name"], status[at]["interface"], status[at]["default"]);
        assert_eq!([0, 1].map(summary), [r#""kuryr" "eth0" true"#, r#""net/b" "data" false"#]);

        kuryr_port.set_further_vif("../x", second, &kuryr_port.key());
        assert!(matches!(next_step(Some(&pod), Some(&kuryr_port)), Step::Unusable(..)));
    }

    #[test]
    fn a_policy_has_a_gap_on_a_macvlan_and_on_a_network_without_port_security() {
        let mut kuryr_port = kuryr_port_with(&pod("a"), vif());
        let mut with = |vif| {
            kuryr_port.set_further_vif("data", vif, &crate::api::ObjectKey::parse("net/b").unwrap());
            enforcement_gap(&kuryr_port).unwrap_or_default()
        };
        assert_eq!(with(Vif { filtered: true, ..vif() }), "");
        assert!(with(Vif { filtered: false, ..vif() }).starts_with("The network of net/b has no port security"));
        assert!(with(Vif { plug: Plug::Macvlan {}, ..vif() }).starts_with("With nested-macvlan"));
    }
}
