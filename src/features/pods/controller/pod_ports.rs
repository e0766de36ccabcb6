//! Finds, updates and deletes the Neutron ports that belong to one KuryrPort.

use serde_json::{Value, json};

use super::error::PodError;
use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::{Mark, Owner};
use crate::api::neutron::Port;
use crate::features::policy::controller::PolicyReconciler;
use crate::features::pools::controller::PoolManager;
use crate::features::pools::plan::inspection::belongs_to;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::shared::context::Context;
use crate::shared::ports::controller::PortBinder;
use crate::shared::ports::controller::parent_ports::delete_ports;
use crate::shared::ports::plan::ownership::{is_owned_by, outlives_pod};
use crate::shared::ports::plan::pod_network::device_ids;

/// Makes the Neutron calls on a pod's ports that the reconciler, the pod options and the security groups all need. It
/// decides which ports are the pod's, and keeps no state of its own.
#[derive(Clone, Copy)]
pub struct PodPorts<'a> {
    clients: &'a Clients,
    caches: &'a Caches,
    binder: &'a PortBinder<'a>,
    pools: &'a PoolManager<'a>,
    policies: &'a PolicyReconciler<'a>,
}

impl<'a> PodPorts<'a> {
    pub fn new(
        context: &'a Context,
        binder: &'a PortBinder<'a>,
        pools: &'a PoolManager<'a>,
        policies: &'a PolicyReconciler<'a>,
    ) -> Self {
        Self { clients: &context.clients, caches: &context.caches, binder, pools, policies }
    }

    pub fn mark_for(&self, kuryr_port: &KuryrPort) -> Mark {
        self.clients.mark(Owner::Pod(kuryr_port.spec.pod_uid.to_string()))
    }

    /// Returns every port that belongs to this KuryrPort's pod, including any that was created but never written into
    /// the KuryrPort.
    pub async fn ports_of(&self, kuryr_port: &KuryrPort) -> Result<Vec<Port>, PodError> {
        let mut ports = self.ports_marked(kuryr_port, self.mark_for(kuryr_port).owner).await?;
        ports.retain(|port| is_owned_by(port, kuryr_port, &self.clients.cluster_id));
        Ok(ports)
    }

    /// Returns the ports that may have this owner's mark: those whose device id or description points to the owner, and
    /// those that the KuryrPort names. The caller must check the marks.
    pub async fn ports_marked(&self, kuryr_port: &KuryrPort, owner: Owner) -> Result<Vec<Port>, PodError> {
        let neutron = &self.clients.neutron;
        let mark = self.clients.mark(owner);
        let devices = device_ids(&mark.owner);
        let mut ports: Vec<Port> = neutron.list_any("device_id", &devices).await?;
        // A subport has no device id, so it is found by its description. The node's last parent port is used because
        // the node may have had another driver during an earlier attempt.
        if let Some(parent) = self.binder.last_parent_of(&kuryr_port.spec.pod_node_name) {
            let marked: Vec<Port> = neutron.list(&[("description", &*mark.description(Some(&parent.port)))]).await?;
            ports.extend(marked.into_iter().filter(|port| !devices.contains(&port.device_id)));
        }
        let unseen: Vec<_> = kuryr_port.ports().filter(|id| ports.iter().all(|port| port.id != *id)).collect();
        ports.extend(neutron.list_any("id", &unseen).await?);
        Ok(ports)
    }

    /// Deletes these ports, which must belong to the KuryrPort.
    pub async fn delete(&self, kuryr_port: &KuryrPort, mut ports: Vec<Port>) -> Result<(), PodError> {
        for port in ports.iter_mut().filter(|port| is_nested(kuryr_port, port)) {
            self.ensure_mark(kuryr_port, port).await?;
        }
        Ok(delete_ports(&self.clients.neutron, &Vec::from_iter(&ports)).await?)
    }

    /// Adds the pod's mark to a port that the Python Kuryr created. Nothing else shows who owns such a port once it has
    /// left its parent port or its KuryrPort.
    pub async fn ensure_mark(&self, kuryr_port: &KuryrPort, port: &mut Port) -> Result<(), PodError> {
        if port.mark().is_some() {
            return Ok(());
        }
        let node = &kuryr_port.spec.pod_node_name;
        let parent = match self.binder.last_parent_of(node) {
            _ if !is_nested(kuryr_port, port) => None,
            None if !self.caches.is_node_lost(&self.clients.kubernetes, node).await? => {
                Some(self.binder.parent_of(node).await?)
            }
            known => known,
        };
        let description = self.mark_for(kuryr_port).description(parent.as_ref().map(|parent| &parent.port));
        *port = self.clients.neutron.update_port(&port.id, json!({"description": description})).await?;
        Ok(())
    }

    /// Fetches the port. Returns `None` if it is gone, or does not belong to this KuryrPort.
    pub async fn fetch_own_port(&self, kuryr_port: &KuryrPort, id: &Id) -> Result<Option<Port>, PodError> {
        let found = self.clients.neutron.port(id).await?;
        let cluster = &self.clients.cluster_id;
        let pool = self.pools.pool_of_claim(kuryr_port);
        let is_pooled = |port: &Port| pool.as_ref().is_some_and(|pool| belongs_to(port, pool, cluster));
        Ok(found.filter(|port| {
            is_pooled(port) || is_owned_by(port, kuryr_port, cluster) || outlives_pod(port, kuryr_port, cluster)
        }))
    }

    /// Updates a port in a way that may take it out of its `present` security groups. Those are protected from deletion
    /// while the call is in flight.
    pub async fn update_port(
        &self,
        kuryr_port: &KuryrPort,
        port: &Id,
        present: &[Id],
        revision: Option<u64>,
        changes: Value,
    ) -> Result<Port, PodError> {
        let departure = self.policies.port_updates.begin(present);
        let outcome = self.clients.neutron.update_port_at(port, revision, changes).await;
        if outcome.as_ref().is_err_and(|error| error.has_unknown_outcome()) {
            self.policies.port_updates.mark_outcome_unknown(departure);
            // Neutron may still apply this update, even after a later one, so the orphan scan must watch the port.
            let pool = kuryr_port.claim().map(|(pool, _)| Owner::Pool(pool.into()));
            let owners = [Owner::Pod(kuryr_port.spec.pod_uid.to_string()), kuryr_port.primary_owner()];
            owners.into_iter().chain(pool).for_each(|owner| self.binder.unknown_outcomes.add(owner));
        }
        Ok(outcome?)
    }
}

fn is_nested(kuryr_port: &KuryrPort, port: &Port) -> bool {
    kuryr_port.readable_vifs().any(|(_, vif)| vif.port == port.id && vif.plug.is_nested())
}
