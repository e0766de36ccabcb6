//! Which Neutron ports are ours to delete.

use std::collections::HashSet;

use crate::model::Id;
use crate::model::kuryr_port::KuryrPort;
use crate::model::mark::Mark;
use crate::model::neutron::{POD_DEVICE_OWNER, Port};

/// Whether `port` goes with `record`.
///
/// The Python Kuryr left no mark, so an unmarked port goes if the record names it. A record alone is not enough:
/// whoever can write one could name a VM's port, or another pod's.
pub fn goes_with(port: &Port, record: &KuryrPort, cluster: &str) -> bool {
    let owned_by_a_pod = port.device_owner == POD_DEVICE_OWNER;
    owned_by_a_pod
        && match port.mark() {
            Some(mark) => mark == Mark { cluster: cluster.into(), pod_uid: record.spec.pod_uid.clone() },
            None => record.ports().any(|id| id == port.id),
        }
}

/// What Kubernetes accounts for.
#[derive(Default)]
pub struct Claims {
    ports: HashSet<Id>,
    /// UIDs of pods that may yet take a port that was made for them.
    waiting: HashSet<String>,
}

impl Claims {
    /// `pod_uids` are those of the pods that need a port.
    pub fn new<'a, 'b>(records: impl Iterator<Item = &'a KuryrPort>, pod_uids: impl Iterator<Item = &'b str>) -> Self {
        let mut claims = Self { waiting: pod_uids.map(Into::into).collect(), ..Self::default() };
        for record in records {
            claims.ports.extend(record.ports());
            if record.status.vifs.is_empty() {
                claims.waiting.insert(record.spec.pod_uid.clone());
            } else {
                claims.waiting.remove(&record.spec.pod_uid);
            }
        }
        claims
    }

    /// A port of this cluster that nothing names or waits for: the twin from a create that was answered too late,
    /// or one whose record was removed by force.
    pub fn is_stray(&self, port: &Port, cluster: &str) -> bool {
        port.device_owner == POD_DEVICE_OWNER
            && !self.ports.contains(&port.id)
            && port.mark().is_some_and(|mark| mark.cluster == cluster && !self.waiting.contains(&mark.pod_uid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{pod, port, record_with, vif};

    fn marked(id: &str, cluster: &str, uid: &str) -> Port {
        Port { description: format!("kuryr cluster={cluster} pod={uid}"), ..port(id) }
    }

    #[test]
    fn a_record_takes_its_marked_and_its_inherited_ports_with_it() {
        let record = record_with(&pod("a"), vif());
        assert!(goes_with(&marked("twin", "us", "a"), &record, "us"));
        assert!(goes_with(&port(vif().port.as_str()), &record, "us"));
        assert!(!goes_with(&port("unnamed"), &record, "us"));
    }

    #[test]
    fn naming_somebody_elses_port_does_not_delete_it() {
        let record = record_with(&pod("a"), vif());
        let named = vif().port;
        assert!(!goes_with(&marked(named.as_str(), "us", "b"), &record, "us"));
        assert!(!goes_with(&marked(named.as_str(), "them", "a"), &record, "us"));
        assert!(!goes_with(&Port { device_owner: "compute:nova".into(), ..port(named.as_str()) }, &record, "us"));
    }

    #[test]
    fn only_our_unclaimed_ports_are_stray() {
        let records = [record_with(&pod("served"), vif()), KuryrPort::for_pod(&pod("in-progress"))];
        let claims = Claims::new(records.iter(), ["served", "unrecorded"].into_iter());
        let stray = |port: Port| claims.is_stray(&port, "us");
        assert!(stray(marked("p", "us", "gone")));
        assert!(stray(marked("twin", "us", "served")));
        assert!(!stray(marked(vif().port.as_str(), "us", "served")));
        assert!(!stray(marked("p", "us", "in-progress")));
        assert!(!stray(marked("p", "us", "unrecorded")));
        assert!(!stray(marked("p", "them", "gone")));
        assert!(!stray(port("unmarked")));
        assert!(!stray(Port { device_owner: "compute:nova".into(), ..marked("p", "us", "gone") }));
    }
}
