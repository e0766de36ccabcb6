//! The next step for one pod name, from the pod and the KuryrPort that bear it.

use std::collections::BTreeMap;

use crate::api::kuryr_port::KuryrPort;
use crate::api::network_attachment::{STATUS_ANNOTATION, network_status};
use crate::api::pod::{INTERFACES_ANNOTATION, Pod, interfaces_annotation};
use crate::api::vif::Vif;

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Nothing,
    /// Write the record, and then get a port: no port ever exists without a record that leads to it.
    Record(&'a Pod),
    /// The record has no port. An earlier attempt may have made one all the same.
    Provide(&'a Pod, &'a KuryrPort),
    /// The pod does not run on this port yet, or not any more.
    Activate(&'a Pod, &'a KuryrPort, &'a Vif),
    /// The port is from a pool, and so worked before the pod got it. The node may still refuse it.
    Pooled(&'a Pod, &'a KuryrPort),
    /// The pod runs on its port, or is shutting down.
    Keep(&'a Pod, &'a KuryrPort),
    Release(&'a KuryrPort),
    /// Release, but not yet: kubelet replaces a deleted mirror pod while the static pod runs on.
    AwaitMirror(&'a KuryrPort),
    Unusable(&'a Pod, &'a str),
}

impl<'a> Step<'a> {
    /// The pod and its record, if it has a port and keeps it.
    pub fn holder(&self) -> Option<(&'a Pod, &'a KuryrPort)> {
        match *self {
            Self::Activate(pod, record, _) | Self::Pooled(pod, record) | Self::Keep(pod, record) => Some((pod, record)),
            _ => None,
        }
    }
}

/// A record's own deletion is no reason to release: a pod that runs, or is shutting down, keeps its network.
pub fn next_step<'a>(pod: Option<&'a Pod>, record: Option<&'a KuryrPort>) -> Step<'a> {
    match (pod, record) {
        (Some(pod), None) if pod.needs_port() && !pod.is_terminating() => Step::Record(pod),
        (_, None) => Step::Nothing,
        (None, Some(record)) if record.spec.pod_static_uid.is_some() => Step::AwaitMirror(record),
        (Some(pod), Some(record)) if record.is_for(pod) && pod.needs_port() => {
            match (record.flaw(), record.primary_vif()) {
                (Some(reason), _) | (_, Err(reason)) => Step::Unusable(pod, reason),
                (_, Ok(None)) if pod.is_terminating() => Step::Release(record),
                (_, Ok(None)) => Step::Provide(pod, record),
                _ if pod.is_terminating() => Step::Keep(pod, record),
                _ if record.status.pool.is_some() => Step::Pooled(pod, record),
                (_, Ok(Some(primary))) => match record.readable_vifs().find(|(_, vif)| !vif.active) {
                    Some((_, vif)) => Step::Activate(pod, record, vif),
                    None if pod.has_network() => Step::Keep(pod, record),
                    None => Step::Activate(pod, record, primary),
                },
            }
        }
        (_, Some(record)) => Step::Release(record),
    }
}

/// The annotations that the pod should have and has not.
pub fn missing_annotations(pod: &Pod, record: Option<&KuryrPort>) -> BTreeMap<&'static str, String> {
    let Some(record) = record.filter(|record| record.is_for(pod) && record.readable_vifs().next().is_some()) else {
        return BTreeMap::new();
    };
    let status = network_status(record).map(|status| (STATUS_ANNOTATION, status));
    let wanted = status.into_iter().chain([(INTERFACES_ANNOTATION, interfaces_annotation(record))]);
    wanted.filter(|(key, value)| pod.annotation(key) != Some(value)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::plug::Plug;
    use crate::features::policy::plan::gaps::gap_in_policies;
    use crate::testing::{from, pod, record_with, vif};

    fn terminating(mut pod: Pod) -> Pod {
        pod.metadata.deletion_timestamp = from(json!("2026-01-01T00:00:00Z"));
        pod
    }

    fn running(mut pod: Pod) -> Pod {
        pod.status.address = "10.244.1.160".into();
        pod
    }

    fn mirror(uid: &str, static_uid: &str) -> Pod {
        let mut pod = running(pod(uid));
        pod.metadata.annotations = Some([("kubernetes.io/config.mirror".into(), static_uid.into())].into());
        pod
    }

    #[test]
    fn a_pod_goes_from_record_to_port_to_rest() {
        let pod = pod("a");
        assert_eq!(next_step(Some(&pod), None), Step::Record(&pod));
        let empty = KuryrPort::for_pod(&pod);
        assert_eq!(next_step(Some(&pod), Some(&empty)), Step::Provide(&pod, &empty));
        let down = Vif { active: false, ..vif() };
        let waiting = record_with(&pod, down.clone());
        assert_eq!(next_step(Some(&pod), Some(&waiting)), Step::Activate(&pod, &waiting, &down));
        let active = record_with(&pod, vif());
        assert_eq!(next_step(Some(&pod), Some(&active)), Step::Activate(&pod, &active, &vif()));
        assert!(matches!(next_step(Some(&running(pod)), Some(&active)), Step::Keep(..)));
    }

    #[test]
    fn host_network_unscheduled_and_terminating_pods_get_no_port() {
        let mut host = pod("a");
        let mut unscheduled = pod("a");
        host.spec.host_network = true;
        unscheduled.spec.node_name.clear();
        for pod in [host, unscheduled, terminating(pod("a"))] {
            assert_eq!(next_step(Some(&pod), None), Step::Nothing);
        }
    }

    #[test]
    fn finished_vanished_and_replaced_pods_give_their_port_back() {
        let record = record_with(&pod("a"), vif());
        for phase in ["Succeeded", "Failed"] {
            let mut finished = pod("a");
            finished.status.phase = phase.into();
            assert_eq!(next_step(Some(&finished), Some(&record)), Step::Release(&record));
            assert_eq!(next_step(Some(&finished), None), Step::Nothing);
        }
        assert_eq!(next_step(None, Some(&record)), Step::Release(&record));
        assert_eq!(next_step(Some(&pod("namesake")), Some(&record)), Step::Release(&record));
    }

    #[test]
    fn a_terminating_pod_keeps_a_port_but_gets_none() {
        let pod = terminating(pod("a"));
        assert!(matches!(next_step(Some(&pod), Some(&record_with(&pod, vif()))), Step::Keep(..)));
        let empty = KuryrPort::for_pod(&pod);
        assert_eq!(next_step(Some(&pod), Some(&empty)), Step::Release(&empty));
    }

    #[test]
    fn deleting_the_record_does_not_cut_off_a_running_pod() {
        let mut record = record_with(&pod("a"), vif());
        record.metadata.deletion_timestamp = from(json!("2026-01-01T00:00:00Z"));
        assert!(matches!(next_step(Some(&running(pod("a"))), Some(&record)), Step::Keep(..)));
    }

    #[test]
    fn a_static_pod_keeps_its_port_across_mirrors() {
        let record = record_with(&mirror("a", "hash"), vif());
        assert_eq!(next_step(None, Some(&record)), Step::AwaitMirror(&record));
        assert!(matches!(next_step(Some(&mirror("b", "hash")), Some(&record)), Step::Keep(..)));
        assert_eq!(next_step(Some(&mirror("b", "edited")), Some(&record)), Step::Release(&record));
    }

    #[test]
    fn the_annotation_is_written_once_and_never_from_a_namesakes_record() {
        let pod = pod("a");
        let record = record_with(&pod, vif());
        assert!(missing_annotations(&crate::testing::pod("namesake"), Some(&record)).is_empty());
        let wanted = missing_annotations(&pod, Some(&record));
        assert_eq!(Vec::from_iter(wanted.keys()), [&INTERFACES_ANNOTATION]);
        let pod = from(json!({"metadata": {"uid": "a", "annotations": wanted}}));
        assert!(missing_annotations(&pod, Some(&record)).is_empty());
    }

    #[test]
    fn each_further_port_is_activated_and_shows_in_the_network_status() {
        let pod = pod("a");
        let second = Vif { port: crate::testing::id("second"), active: false, ..vif() };
        let mut record = record_with(&pod, Vif { active: true, ..vif() });
        record.set_further_vif("data", second.clone(), &crate::api::ObjectKey::parse("net/b").unwrap());
        let mut record: KuryrPort = crate::testing::from(serde_json::json!(record));
        assert_eq!(next_step(Some(&pod), Some(&record)), Step::Activate(&pod, &record, &second));
        let status: serde_json::Value = missing_annotations(&pod, Some(&record))[STATUS_ANNOTATION].parse().unwrap();
        let summary =
            |at: usize| format!("{} {} {}", status[at]["name"], status[at]["interface"], status[at]["default"]);
        assert_eq!([0, 1].map(summary), [r#""kuryr" "eth0" true"#, r#""net/b" "data" false"#]);

        record.set_further_vif("../x", second, &record.key());
        assert!(matches!(next_step(Some(&pod), Some(&record)), Step::Unusable(..)));
    }

    #[test]
    fn a_policy_has_a_gap_on_a_macvlan_and_on_a_network_without_port_security() {
        let mut record = record_with(&pod("a"), vif());
        let mut with = |vif| {
            record.set_further_vif("data", vif, &crate::api::ObjectKey::parse("net/b").unwrap());
            gap_in_policies(&record).unwrap_or_default()
        };
        assert_eq!(with(Vif { filtered: true, ..vif() }), "");
        assert!(with(Vif { filtered: false, ..vif() }).starts_with("The network of net/b has no port security"));
        assert!(with(Vif { plug: Plug::Macvlan {}, ..vif() }).starts_with("With nested-macvlan"));
    }
}
