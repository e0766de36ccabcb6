//! Adopts the idle ports that the Python Kuryr's pools have left behind.

use serde_json::json;
use tracing::info;

use super::PoolManager;
use crate::api::Id;
use crate::api::mark::Mark;
use crate::api::neutron::{POD_DEVICE_OWNER, Port, PortOwnership};
use crate::api::plug::Parent;
use crate::api::pod_network::PodNetwork;
use crate::features::pools::plan::port_state::PoolView;
use crate::shared::ports::controller::error::PortError;
use crate::shared::ports::plan::ownership::{is_python_pool_port, is_python_pool_subport};
use crate::shared::ports::plan::pod_network::{device_id, is_on_all_subnets};

impl PoolManager<'_> {
    /// Puts this pool's mark on the Python Kuryr's idle ports on the same node and network, and returns them.
    pub async fn inherit(&self, view: &PoolView<'_>, mark: &Mark) -> Result<Vec<Port>, PortError> {
        let neutron = &self.clients.neutron;
        let settings = &self.settings.pods;
        let spec = &view.pool.spec;
        let Some(class) = self.served_class(view.pool) else { return Ok(Vec::new()) };
        if let Some(parent) = &spec.parent {
            let _one_pool_at_a_time = self.takeover_lock.lock().await;
            let is_known = |id: &Id| spec.ports.contains_key(id) || view.is_claimed(id);
            return self.inherit_subports(parent, &class, mark, is_known).await;
        }
        // The Python Kuryr bound ports to the node's Kubernetes name. A node cannot choose that name for itself, so it
        // cannot use it to take another node's ports.
        let host = ("binding:host_id", &*spec.node_name);
        let network = ("network_id", class.id.as_str());
        let mut filters = vec![host, network, ("device_owner", POD_DEVICE_OWNER), ("status", "DOWN")];
        filters.extend(class.project.as_ref().map(|id| ("project_id", id.as_str())));
        let mut leftovers: Vec<PortOwnership> = neutron.list(&filters).await?;
        leftovers.retain(|port| port.host == spec.node_name && is_python_pool_port(port, &settings.resource_tags));
        leftovers.retain(|port| !port.is_active() && !view.is_claimed(&port.id));
        // If this cluster never ran the Python Kuryr, the ports belong to another cluster that has a node of the same
        // name.
        if leftovers.is_empty() || !*self.was_taken_over.get_or_try_init(self.find_takeover).await? {
            return Ok(Vec::new());
        }
        let _one_pool_at_a_time = self.takeover_lock.lock().await;
        let ids = Vec::from_iter(leftovers.iter().map(|port| &port.id));
        let mut inherited = Vec::new();
        for port in neutron.list_any::<Port>("id", &ids).await? {
            if port.description.is_empty() && is_on_all_subnets(&class, &port) {
                let changes = json!({
                    "description": mark.to_string(), "device_id": device_id(&mark.owner),
                    "security_groups": class.security_groups, "binding:host_id": spec.neutron_host,
                });
                inherited.push(neutron.update_port(&port.id, changes).await?);
                info!(port = %port.id, "Pool {} has taken over the idle port {}", view.pool.name(), port.id);
            }
        }
        Ok(inherited)
    }

    /// Puts this mark on the Python Kuryr's idle subports on the parent's trunk, and returns them.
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
            if is_python_pool_subport(&port, tags) && is_on_all_subnets(class, &port) && is_in_project {
                let description = mark.description(Some(&parent.port));
                let changes = json!({"description": description, "security_groups": class.security_groups});
                inherited.push(neutron.update_port(&port.id, changes).await?);
                info!(port = %port.id, "Pool {} has taken over the idle subport {}", mark.owner.id(), port.id);
            }
        }
        Ok(inherited)
    }
}
