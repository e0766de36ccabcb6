//! Finds, changes and deletes the Neutron ports that belong to one KuryrPort.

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
use crate::shared::ports::plan::ownership::{goes_with, outlasts};
use crate::shared::ports::plan::pod_network::device_ids;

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

    pub fn mark_for(&self, record: &KuryrPort) -> Mark {
        self.clients.mark(Owner::Pod(record.spec.pod_uid.clone()))
    }

    /// Every port that goes with this record, whether or not the record got to name it.
    pub async fn ports_of(&self, record: &KuryrPort) -> Result<Vec<Port>, PodError> {
        let mut ports = self.ports_marked(record, self.mark_for(record).owner).await?;
        ports.retain(|port| goes_with(port, record, &self.clients.cluster_id));
        Ok(ports)
    }

    /// Those that may have this owner's mark: they claim so, or the record names them.
    pub async fn ports_marked(&self, record: &KuryrPort, owner: Owner) -> Result<Vec<Port>, PodError> {
        let neutron = &self.clients.neutron;
        let mark = self.clients.mark(owner);
        let devices = device_ids(&mark.owner);
        let mut ports: Vec<Port> = neutron.list_any("device_id", &devices).await?;
        // A subport has no device id. The node may have had another driver at an earlier attempt.
        if let Some(parent) = self.binder.last_parent_of(&record.spec.pod_node_name) {
            let marked: Vec<Port> = neutron.list(&[("description", &*mark.description(Some(&parent.port)))]).await?;
            ports.extend(marked.into_iter().filter(|port| !devices.contains(&port.device_id)));
        }
        let unseen: Vec<_> = record.ports().filter(|id| ports.iter().all(|port| port.id != *id)).collect();
        ports.extend(neutron.list_any("id", &unseen).await?);
        Ok(ports)
    }

    /// Deletes these ports of the record's.
    pub async fn discard(&self, record: &KuryrPort, mut ports: Vec<Port>) -> Result<(), PodError> {
        for port in ports.iter_mut().filter(|port| is_nested(record, port)) {
            self.ensure_mark(record, port).await?;
        }
        Ok(delete_ports(&self.clients.neutron, &Vec::from_iter(&ports)).await?)
    }

    /// Marks a port of the Python Kuryr's. Nothing else shows whose it is once it has left its parent or its record.
    pub async fn ensure_mark(&self, record: &KuryrPort, port: &mut Port) -> Result<(), PodError> {
        if port.mark().is_some() {
            return Ok(());
        }
        let node = &record.spec.pod_node_name;
        let parent = match self.binder.last_parent_of(node) {
            _ if !is_nested(record, port) => None,
            None if !self.caches.is_node_lost(&self.clients.kubernetes, node).await? => {
                Some(self.binder.parent_of(node).await?)
            }
            known => known,
        };
        let description = self.mark_for(record).description(parent.as_ref().map(|parent| &parent.port));
        *port = self.clients.neutron.update_port(&port.id, json!({"description": description})).await?;
        Ok(())
    }

    /// `None` if it is gone, or the record has no right to it.
    pub async fn own_port(&self, record: &KuryrPort, id: &Id) -> Result<Option<Port>, PodError> {
        let found = self.clients.neutron.port(id).await?;
        let cluster = &self.clients.cluster_id;
        let pool = self.pools.pool_listing(record);
        let is_pooled = |port: &Port| pool.as_ref().is_some_and(|pool| belongs_to(port, pool, cluster));
        Ok(found.filter(|port| is_pooled(port) || goes_with(port, record, cluster) || outlasts(port, record, cluster)))
    }

    /// For a change that takes the port out of its `present` groups.
    pub async fn amend(
        &self,
        record: &KuryrPort,
        port: &Id,
        present: &[Id],
        revision: Option<u64>,
        changes: Value,
    ) -> Result<Port, PodError> {
        let departure = self.policies.departures.begin(present);
        let outcome = self.clients.neutron.update_port_at(port, revision, changes).await;
        if outcome.as_ref().is_err_and(|error| error.has_unknown_outcome()) {
            self.policies.departures.lose_track_of(departure);
            // It may yet overtake a later call.
            let pool = record.claim().map(|(pool, _)| Owner::Pool(pool.into()));
            let owners = [Owner::Pod(record.spec.pod_uid.clone()), record.first_owner()];
            owners.into_iter().chain(pool).for_each(|owner| self.binder.unknown_outcomes.add(owner));
        }
        Ok(outcome?)
    }
}

fn is_nested(record: &KuryrPort, port: &Port) -> bool {
    record.readable_vifs().any(|(_, vif)| vif.port == port.id && vif.plug.is_nested())
}
