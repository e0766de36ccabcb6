//! Takes the idle ports that the Python Kuryr's pools have left into our own pools.

use serde_json::json;
use tracing::info;

use super::PoolManager;
use crate::api::Id;
use crate::api::mark::Mark;
use crate::api::neutron::{POD_DEVICE_OWNER, Port, PortOwnership};
use crate::api::plug::Parent;
use crate::api::pod_network::PodNetwork;
use crate::features::pools::plan::ledger::Ledger;
use crate::shared::ports::controller::error::PortError;
use crate::shared::ports::plan::ownership::{is_idle_subport, is_left_idle};
use crate::shared::ports::plan::pod_network::{device_id, holds};

impl PoolManager<'_> {
    /// Makes the ports that the Python Kuryr's pools have left on this node and network into ports of this pool.
    pub async fn inherit(&self, ledger: &Ledger<'_>, mark: &Mark) -> Result<Vec<Port>, PortError> {
        let neutron = &self.clients.neutron;
        let settings = &self.settings.pods;
        let spec = &ledger.pool.spec;
        let Some(class) = self.class_served(ledger.pool) else { return Ok(Vec::new()) };
        if let Some(parent) = &spec.parent {
            let _one_pool_at_a_time = self.inheriting.lock().await;
            let is_known = |id: &Id| spec.ports.contains_key(id) || ledger.is_claimed(id);
            return self.inherit_subports(parent, &class, mark, is_known).await;
        }
        // That Kuryr bound to the name in Kubernetes, which no node can choose for itself.
        let host = ("binding:host_id", &*spec.node_name);
        let network = ("network_id", class.id.as_str());
        let mut filters = vec![host, network, ("device_owner", POD_DEVICE_OWNER), ("status", "DOWN")];
        filters.extend(class.project.as_ref().map(|id| ("project_id", id.as_str())));
        let mut left: Vec<PortOwnership> = neutron.list(&filters).await?;
        left.retain(|port| port.host == spec.node_name && is_left_idle(port, &settings.resource_tags));
        left.retain(|port| !port.is_active() && !ledger.is_claimed(&port.id));
        // In a cluster that never had that Kuryr they are another cluster's, whose node has the same name.
        if left.is_empty() || !*self.was_taken_over.get_or_try_init(self.find_takeover).await? {
            return Ok(Vec::new());
        }
        let _one_pool_at_a_time = self.inheriting.lock().await;
        let ids = Vec::from_iter(left.iter().map(|port| &port.id));
        let mut inherited = Vec::new();
        for port in neutron.list_any::<Port>("id", &ids).await? {
            if port.description.is_empty() && holds(&class, &port) {
                let changes = json!({
                    "description": mark.to_string(), "device_id": device_id(&mark.owner),
                    "security_groups": class.security_groups, "binding:host_id": spec.neutron_host,
                });
                inherited.push(neutron.update_port(&port.id, changes).await?);
                info!(port = %port.id, "Pool {} has taken over the idle port {}", ledger.pool.name(), port.id);
            }
        }
        Ok(inherited)
    }

    /// Gives this mark to the subports that the Python Kuryr's pools have left on the trunk, and returns them.
    pub async fn inherit_subports(
        &self,
        parent: &Parent,
        class: &PodNetwork,
        mark: &Mark,
        is_claimed: impl Fn(&Id) -> bool,
    ) -> Result<Vec<Port>, PortError> {
        let neutron = &self.clients.neutron;
        let tags = &self.settings.pods.resource_tags;
        let trunk = neutron.port(&parent.port).await?.and_then(|parent| parent.trunk_details);
        let subports = trunk.iter().flat_map(|trunk| &trunk.sub_ports).map(|subport| &subport.port_id);
        let mut inherited = Vec::new();
        for port in neutron.list_any::<Port>("id", &Vec::from_iter(subports.filter(|id| !is_claimed(id)))).await? {
            let is_in_project = class.project.as_ref().is_none_or(|id| id.as_str() == port.project_id);
            if is_idle_subport(&port, tags) && holds(class, &port) && is_in_project {
                let description = mark.description(Some(&parent.port));
                let changes = json!({"description": description, "security_groups": class.security_groups});
                inherited.push(neutron.update_port(&port.id, changes).await?);
                info!(port = %port.id, "Pool {} has taken over the idle subport {}", mark.owner.id(), port.id);
            }
        }
        Ok(inherited)
    }
}
