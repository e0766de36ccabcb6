//! Holds running pods' records against a list of their ports.

use std::collections::HashMap;
use std::sync::Arc;

use kube::Resource;
use tracing::{debug, info};

use super::PodReconciler;
use super::error::{PodCause, PodError};
use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::membership::Shard;
use crate::api::neutron::{Port, PortOwnership};
use crate::api::pod::Pod;
use crate::api::vif::Vif;

impl PodReconciler<'_> {
    /// `ports` are all of pods', and were listed after `records`.
    pub async fn compare(&self, records: &[Arc<KuryrPort>], ports: &[PortOwnership]) {
        self.security_groups.compare_groups(&self.caches.kuryr_ports.all(), ports);
        let listed: HashMap<_, _> = ports.iter().map(|port| (&port.id, port)).collect();
        for (record, vif) in records.iter().flat_map(|record| record.readable_vifs().map(move |(_, vif)| (record, vif)))
        {
            let is_loose = |port: &&PortOwnership| {
                if vif.plug.is_nested() { port.device_owner.is_empty() } else { port.host.is_empty() }
            };
            if listed.get(&vif.port).is_none_or(is_loose)
                && let Some(pod) = self.pod_on(record, &vif.port)
                && let shard = Shard::of_node(&record.spec.pod_node_name)
                && let Some(Err(error)) = self.shards.within(shard, self.mend(&pod, record, vif)).await
            {
                debug!("Port {} of pod {} is left for the next round. {error}", vif.port, pod.key());
            }
        }
    }

    /// The record's pod, if that still runs on this port.
    fn pod_on(&self, record: &KuryrPort, port: &Id) -> Option<Arc<Pod>> {
        let current = self.caches.kuryr_ports.get(&record.key()).filter(|it| it.ports().any(|id| id == *port))?;
        let is_running = |pod: &Arc<Pod>| pod.has_network() && !pod.is_terminating() && !pod.is_finished();
        self.caches.pods.get(&record.key()).filter(|pod| current.is_for(pod) && is_running(pod))
    }

    async fn mend(&self, pod: &Pod, record: &KuryrPort, vif: &Vif) -> Result<(), PodError> {
        let id = &vif.port;
        // Its VLAN id may be another's by now, and the pod's link cannot be given a new one.
        let is_detached = |port: &Port| port.device_owner.is_empty();
        match self.ports.own_port(record, id).await?.filter(|port| !is_detached(port)) {
            Some(port) if port.host.is_empty() && !vif.plug.is_nested() => {
                self.clients.neutron.bind_port(id, &self.binder.neutron_host(&pod.spec.node_name)).await?;
                info!(object = %pod.key(), port = %id, "Port {id} of pod {} was unbound, and is bound again", pod.key());
            }
            None if self.pod_on(record, id).is_some() => {
                let lost = PodError::Other(PodCause::Lost(id.clone()));
                self.clients.events.warn(pod.object_ref(&()), lost.reason(), lost.to_string(), None);
            }
            _ => {}
        }
        Ok(())
    }
}
