//! Tracks which Neutron ports Kubernetes refers to, and which owners are still waiting for a port.

use std::collections::HashSet;

use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::mark::Owner;
use crate::api::neutron::PortOwnership;

#[derive(Default)]
pub struct PortReferences {
    /// The ports that a KuryrPort or a pool names.
    ports: HashSet<Id>,
    /// The pods and StatefulSet ordinals that may still take a port that was created for them.
    waiting: HashSet<Owner>,
}

impl PortReferences {
    /// `pod_uids` are the UIDs of the pods that need a port.
    pub fn new<'a, 'b>(
        kuryr_ports: impl Iterator<Item = &'a KuryrPort>,
        pools: impl Iterator<Item = &'a KuryrPortPool>,
        pod_uids: impl Iterator<Item = &'b str>,
    ) -> Self {
        let ports = pools.flat_map(|pool| pool.spec.ports.keys().cloned()).collect();
        let mut references = Self { ports, waiting: HashSet::new() };
        let mut served = HashSet::new();
        for kuryr_port in kuryr_ports {
            references.ports.extend(kuryr_port.ports());
            let uid = &*kuryr_port.spec.pod_uid;
            if kuryr_port.status.vifs.is_empty() {
                references.waiting.extend([Owner::Pod(uid.into()), kuryr_port.primary_owner()]);
            } else {
                served.insert(uid);
            }
        }
        references.waiting.extend(pod_uids.filter(|uid| !served.contains(uid)).map(|uid| Owner::Pod(uid.into())));
        references
    }

    /// Adds a StatefulSet ordinal whose last pod has ended, and whose next pod has yet to take the port.
    pub fn wait_for(&mut self, owner: Owner) {
        self.waiting.insert(owner);
    }

    pub fn contains(&self, port: &Id) -> bool {
        self.ports.contains(port)
    }

    pub fn awaits(&self, owner: &Owner) -> bool {
        self.waiting.contains(owner)
    }

    /// Whether this is a pod port of this cluster that nothing names or waits for. That happens if a create call was
    /// answered too late, or if a KuryrPort or a pool was removed by force.
    pub fn is_orphan(&self, port: &PortOwnership, cluster: &str) -> bool {
        port.is_for_pods()
            && !self.contains(&port.id)
            && port.mark().is_some_and(|mark| mark.cluster == cluster && !self.awaits(&mark.owner))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::neutron::Port;
    use crate::features::pools::plan::port_state::PortState;
    use crate::testing::{kuryr_port_with, pod, pool_of, port, vif};

    fn marked(id: &str, cluster: &str, uid: &str) -> Port {
        Port { description: format!("kuryr cluster={cluster} pod={uid}"), ..port(id) }
    }

    #[test]
    fn only_our_unclaimed_ports_are_orphans() {
        let kuryr_ports = [kuryr_port_with(&pod("served"), vif()), KuryrPort::for_pod(&pod("in-progress"))];
        let pools = [pool_of(&[("idle", PortState::Ready)])];
        let references = PortReferences::new(kuryr_ports.iter(), pools.iter(), ["served", "unrecorded"].into_iter());
        let is_orphan = |Port { id, status, description, device_owner, .. }| {
            let fields = serde_json::json!({"id": id, "status": status, "description": description, "device_owner": device_owner, "network_id": "n"});
            references.is_orphan(&crate::testing::from(fields), "us")
        };
        assert!(is_orphan(marked("p", "us", "gone")));
        assert!(is_orphan(marked("twin", "us", "served")));
        assert!(!is_orphan(marked(vif().port.as_str(), "us", "served")));
        assert!(!is_orphan(marked("p", "us", "in-progress")));
        assert!(!is_orphan(marked("p", "us", "unrecorded")));
        assert!(!is_orphan(marked("p", "them", "gone")));
        assert!(!is_orphan(port("unmarked")));
        let pooled = |id| Port { description: "kuryr cluster=us pool=node1-0123456789".into(), ..port(id) };
        assert!(!is_orphan(pooled("idle")) && is_orphan(pooled("unlisted")));
        assert!(!is_orphan(Port { device_owner: "compute:nova".into(), ..marked("p", "us", "gone") }));
    }
}
