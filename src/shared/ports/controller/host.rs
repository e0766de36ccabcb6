//! The driver `neutron-vif`. A port is bound to its node, and Neutron's binding says whether to plug it as a veth, a
//! hybrid plug or a vhost-user socket.

use super::PortBinder;
use super::error::{PortCause, PortError};
use crate::api::ObjectKey;
use crate::api::neutron::{Agent, Port};
use crate::api::plug::Plug;
use crate::shared::ports::plan::pod_network::plug_of;

impl PortBinder<'_> {
    pub(super) async fn plug_on_host(&self, node: &str, host: &str, ports: &[&Port]) -> Vec<Result<Plug, PortError>> {
        let mut plugs = Vec::new();
        for port in ports {
            plugs.push(self.bound_plug(node, host, port).await);
        }
        plugs
    }

    pub async fn bound_plug(&self, node: &str, host: &str, port: &Port) -> Result<Plug, PortError> {
        self.require_bound(node, port, host).await?;
        plug_of(port, &self.settings.pods.bridge)
            .map_err(|why| PortError::Other(PortCause::Unpluggable { port: port.id.clone(), why }))
    }

    /// Returns the node's host name in Neutron. Until its daemon has reported one, the Kubernetes name is used.
    pub fn neutron_host(&self, node: &str) -> String {
        let kuryr_node = self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(node));
        let reported =
            kuryr_node.map(|kuryr_node| kuryr_node.status.host.neutron_host.clone()).filter(|host| !host.is_empty());
        reported.unwrap_or_else(|| node.into())
    }

    /// Fails if the port is not bound to `host`. Neutron answers a failed binding with success and never says why, but
    /// its list of agents usually shows the cause.
    pub async fn require_bound(&self, node: &str, port: &Port, host: &str) -> Result<(), PortError> {
        if port.is_bound_to(host) || port.vif_type.is_empty() {
            return Ok(());
        }
        let agents = self.clients.neutron.list::<Agent>(&[("host", host)]).await.ok();
        let agents = agents.map(|agents| agents.into_iter().filter(|agent| agent.host == host).collect::<Vec<_>>());
        Err(PortCause::unbound(port, host, node, agents.as_deref()).into())
    }
}
