//! `nested-vlan`: a port is a subport on the trunk of its node's VM.

use serde_json::json;
use tracing::info;

use crate::controller::ports::{Ports, Trouble};
use crate::model::Id;
use crate::model::mark::Mark;
use crate::model::neutron::Port;
use crate::model::plug::{Parent, Plug};
use crate::model::pod_network::PodNetwork;
use crate::plan::ownership::is_idle_subport;
use crate::plan::pod_network::holds;

impl Ports<'_> {
    pub(super) async fn put_on_trunk(&self, parent: &Parent, ports: &[&Port]) -> Result<Vec<Plug>, Trouble> {
        let ids = Vec::from_iter(ports.iter().map(|port| &port.id));
        Ok(self.context.neutron.attach_subports(&parent.port, &ids).await??.into_iter().map(Plug::Vlan).collect())
    }

    /// Gives this mark to the subports that the Python Kuryr's pools have left on the trunk, and returns them.
    pub(in crate::controller::ports) async fn inherit_subports(
        &self,
        parent: &Parent,
        class: &PodNetwork,
        mark: &Mark,
        is_claimed: impl Fn(&Id) -> bool,
    ) -> Result<Vec<Port>, Trouble> {
        let (neutron, tags) = (&self.context.neutron, &self.context.settings.pods.resource_tags);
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
