//! Which Neutron ports Kubernetes names or waits for.

use std::collections::HashSet;

use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::mark::Owner;
use crate::api::neutron::PortOwnership;

/// What Kubernetes accounts for.
#[derive(Default)]
pub struct Accounts {
    ports: HashSet<Id>,
    /// Pods and ordinals that may yet take a port that was made for them.
    waiting: HashSet<Owner>,
}

impl Accounts {
    /// `pod_uids` are those of the pods that need a port.
    pub fn new<'a, 'b>(
        records: impl Iterator<Item = &'a KuryrPort>,
        pools: impl Iterator<Item = &'a KuryrPortPool>,
        pod_uids: impl Iterator<Item = &'b str>,
    ) -> Self {
        let ports = pools.flat_map(|pool| pool.spec.ports.keys().cloned()).collect();
        let mut accounts = Self { ports, waiting: pod_uids.map(|uid| Owner::Pod(uid.into())).collect() };
        for record in records {
            accounts.ports.extend(record.ports());
            let owner = Owner::Pod(record.spec.pod_uid.clone());
            if record.status.vifs.is_empty() {
                accounts.waiting.extend([owner, record.first_owner()]);
            } else {
                accounts.waiting.remove(&owner);
            }
        }
        accounts
    }

    /// For an ordinal that is between two pods.
    pub fn wait_for(&mut self, owner: Owner) {
        self.waiting.insert(owner);
    }

    pub fn names(&self, port: &Id) -> bool {
        self.ports.contains(port)
    }

    pub fn awaits(&self, owner: &Owner) -> bool {
        self.waiting.contains(owner)
    }

    /// A port of this cluster that nothing names or waits for: one from a create that was answered too late, or one
    /// whose record or pool was removed by force.
    pub fn is_orphan(&self, port: &PortOwnership, cluster: &str) -> bool {
        port.is_for_pods()
            && !self.names(&port.id)
            && port.mark().is_some_and(|mark| mark.cluster == cluster && !self.awaits(&mark.owner))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::neutron::Port;
    use crate::features::pools::plan::ledger::Standing;
    use crate::testing::{pod, pool_of, port, record_with, vif};

    fn marked(id: &str, cluster: &str, uid: &str) -> Port {
        Port { description: format!("kuryr cluster={cluster} pod={uid}"), ..port(id) }
    }

    #[test]
    fn only_our_unclaimed_ports_are_stray() {
        let records = [record_with(&pod("served"), vif()), KuryrPort::for_pod(&pod("in-progress"))];
        let pools = [pool_of(&[("idle", Standing::Ready)])];
        let claims = Accounts::new(records.iter(), pools.iter(), ["served", "unrecorded"].into_iter());
        let stray = |Port { id, status, description, device_owner, .. }| {
            let fields = serde_json::json!({"id": id, "status": status, "description": description, "device_owner": device_owner, "network_id": "n"});
            claims.is_orphan(&crate::testing::from(fields), "us")
        };
        assert!(stray(marked("p", "us", "gone")));
        assert!(stray(marked("twin", "us", "served")));
        assert!(!stray(marked(vif().port.as_str(), "us", "served")));
        assert!(!stray(marked("p", "us", "in-progress")));
        assert!(!stray(marked("p", "us", "unrecorded")));
        assert!(!stray(marked("p", "them", "gone")));
        assert!(!stray(port("unmarked")));
        let pooled = |id| Port { description: "kuryr cluster=us pool=node1-0123456789".into(), ..port(id) };
        assert!(!stray(pooled("idle")) && stray(pooled("unlisted")));
        assert!(!stray(Port { device_owner: "compute:nova".into(), ..marked("p", "us", "gone") }));
    }
}
