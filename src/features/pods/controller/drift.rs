//! Compares running pods' KuryrPorts with Neutron. It rebinds ports that somebody has unbound, and reports ports that
//! are gone.

use std::collections::HashMap;
use std::sync::Arc;

use crate::api::Object;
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
    /// `ports` must hold the ports of all pods, and must have been listed after `kuryr_ports` was read.
    pub async fn check_drift(&self, kuryr_ports: &[Arc<KuryrPort>], ports: &[PortOwnership]) {
        self.security_groups.check_drift(&self.caches.kuryr_ports.all(), ports);
        let listed: HashMap<_, _> = ports.iter().map(|port| (&port.id, port)).collect();
        for (kuryr_port, vif) in
            kuryr_ports.iter().flat_map(|kuryr_port| kuryr_port.readable_vifs().map(move |(_, vif)| (kuryr_port, vif)))
        {
            let is_unbound = |port: &&PortOwnership| {
                if vif.plug.is_nested() { port.device_owner.is_empty() } else { port.host.is_empty() }
            };
            if listed.get(&vif.port).is_none_or(is_unbound)
                && let Some(pod) = self.running_pod_on(kuryr_port, &vif.port)
                && let shard = Shard::of_node(&kuryr_port.spec.pod_node_name)
                && let Some(Err(error)) = self.shards.while_owning(shard, self.repair_port(&pod, kuryr_port, vif)).await
            {
                debug!("Port {} of pod {} is left for the next round. {error}", vif.port, pod.key());
            }
        }
    }

    /// Returns the KuryrPort's pod, if it is still running on this port.
    fn running_pod_on(&self, kuryr_port: &KuryrPort, port: &Id) -> Option<Arc<Pod>> {
        let current = self.caches.kuryr_ports.get(&kuryr_port.key()).filter(|it| it.ports().any(|id| id == *port))?;
        let is_running = |pod: &Arc<Pod>| pod.has_network() && !pod.is_terminating() && !pod.is_finished();
        self.caches.pods.get(&kuryr_port.key()).filter(|pod| current.is_for(pod) && is_running(pod))
    }

    async fn repair_port(&self, pod: &Pod, kuryr_port: &KuryrPort, vif: &Vif) -> Result<(), PodError> {
        let id = &vif.port;
        // A subport that was taken off its trunk counts as lost. Another port may have its VLAN id by now, and the
        // pod's link cannot be given a new one.
        let is_detached = |port: &Port| port.device_owner.is_empty();
        match self.ports.fetch_own_port(kuryr_port, id).await?.filter(|port| !is_detached(port)) {
            Some(port) if port.host.is_empty() && !vif.plug.is_nested() => {
                self.clients.neutron.bind_port(id, &self.binder.neutron_host(&pod.spec.node_name)).await?;
                info!(object = %pod.key(), port = %id, "Port {id} of pod {} was unbound, and is bound again", pod.key());
            }
            None if self.running_pod_on(kuryr_port, id).is_some() => {
                let lost = PodError::Other(PodCause::Lost(id.clone()));
                self.clients.events.warn(pod.reference(), lost.reason(), lost.to_string(), None);
            }
            _ => {}
        }
        Ok(())
    }
}
