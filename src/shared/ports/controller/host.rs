//! `neutron-vif`: a port is bound to its node, and Neutron's answer says whether as a veth, hybrid or vhost-user.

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

    /// A node whose daemon has not reported goes by its Kubernetes name.
    pub fn neutron_host(&self, node: &str) -> String {
        let report = self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(node));
        let reported = report.map(|report| report.status.host.neutron_host.clone()).filter(|host| !host.is_empty());
        reported.unwrap_or_else(|| node.into())
    }

    /// Neutron reports a failed binding as a success, and never says why. Its list of agents usually does.
    pub async fn require_bound(&self, node: &str, port: &Port, host: &str) -> Result<(), PortError> {
        if port.is_bound_to(host) || port.vif_type.is_empty() {
            return Ok(());
        }
        let agents = self.clients.neutron.list::<Agent>(&[("host", host)]).await.ok();
        let agents = agents.map(|agents| agents.into_iter().filter(|agent| agent.host == host).collect::<Vec<_>>());
        Err(PortCause::unbound(port, host, node, agents.as_deref()).into())
    }
}
