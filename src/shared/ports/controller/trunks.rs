//! Deletes the trunks that Kuryr made as soon as their nodes can do without them. Neutron does not delete a port that
//! is the parent of a trunk, so a trunk that stayed would block the deletion of its VM.
//!
//! A trunk whose Node was deleted while no controller ran is left to the collector.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use super::PortBinder;
use crate::api::Id;
use crate::api::membership::Shard;
use crate::api::neutron::{Port, Trunk};
use crate::clients::openstack::Error;
use crate::shared::ports::plan::trunks::{TrunkNeed, may_delete, need_of, vlan_parent};

const POLL_INTERVAL: Duration = Duration::from_secs(3);

/// A port that is, or was, that of a node with the driver `nested-vlan`.
struct WatchedParent {
    node: String,
    /// There is no trunk of ours to delete, and there will be none until the node needs one again.
    is_settled: bool,
}

impl PortBinder<'_> {
    /// Calls Neutron only while a node is being drained or removed, or is not Ready.
    pub(super) async fn run_trunk_removal(&self) -> Infallible {
        let mut watched = HashMap::new();
        let mut last_error = None;
        while self.settings.drivers.may_nest() {
            let error = self.remove_unneeded_trunks(&mut watched).await.err().map(|error| error.to_string());
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                warn!("A trunk that its node no longer needs is not deleted yet. {error}");
            }
            last_error = error;
            sleep(POLL_INTERVAL).await;
        }
        std::future::pending().await
    }

    async fn remove_unneeded_trunks(&self, watched: &mut HashMap<Id, WatchedParent>) -> Result<(), Error> {
        let kuryr_nodes = self.caches.kuryr_nodes.all();
        let current: HashMap<_, _> = kuryr_nodes.iter().filter_map(|it| Some((vlan_parent(it)?, it.name()))).collect();
        watched.retain(|id, it| {
            self.shards.owns(Shard::of_node(&it.node)) && (!it.is_settled || current.contains_key(id))
        });
        for (&id, &node) in current.iter().filter(|(_, node)| self.shards.owns(Shard::of_node(node))) {
            let parent = watched.entry(id.clone()).or_insert(WatchedParent { node: String::new(), is_settled: false });
            node.clone_into(&mut parent.node);
        }
        let need = |id: &Id, name: &str| {
            let node = self.caches.node(name).filter(|_| current.contains_key(id));
            need_of(node.as_deref(), || !self.caches.kuryr_ports.by_index(name).is_empty())
        };
        let mut doubtful = Vec::new();
        for (id, parent) in watched.iter_mut() {
            match need(id, &parent.node) {
                TrunkNeed::Needed => parent.is_settled = false,
                _ if parent.is_settled => {}
                _ => doubtful.push(id.clone()),
            }
        }
        let ports: Vec<Port> = self.clients.neutron.list_any("id", &doubtful).await?;
        let mut outcome = Ok(());
        for (id, parent) in watched.iter_mut().filter(|(id, _)| doubtful.contains(id)) {
            let need = need(id, &parent.node);
            match ports.iter().find(|port| port.id == *id) {
                Some(port) if may_delete(need, port) => {
                    let deletion = self.delete_own_trunk(&parent.node, id, need);
                    match self.shards.while_owning(Shard::of_node(&parent.node), deletion).await {
                        Some(Ok(is_settled)) => parent.is_settled = is_settled,
                        Some(Err(error)) => outcome = Err(error),
                        None => {}
                    }
                }
                Some(port) => parent.is_settled = port.trunk_details.is_none() && need == TrunkNeed::Unneeded,
                None => parent.is_settled = true,
            }
        }
        outcome
    }

    /// Returns false if the trunk has gained a subport in the meantime.
    async fn delete_own_trunk(&self, node: &str, parent: &Id, need: TrunkNeed) -> Result<bool, Error> {
        let neutron = &self.clients.neutron;
        let _guard = neutron.parent_locks.lock(parent).await;
        if !neutron.port(parent).await?.is_some_and(|port| may_delete(need, &port)) {
            return Ok(false);
        }
        let mut trunks: Vec<Trunk> = neutron.list_any("port_id", &[parent]).await?;
        trunks.retain(|it| it.port_id == *parent && it.node(&self.clients.cluster_id).is_some());
        for Trunk { id, .. } in trunks {
            neutron.delete::<Trunk>(&id).await?;
            info!("Deleted trunk {id}, which node {node} no longer needs");
        }
        Ok(true)
    }
}
