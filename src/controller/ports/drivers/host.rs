//! `neutron-vif`: a port is bound to its node, and Neutron's answer says whether as a veth, hybrid or vhost-user.

use crate::controller::ports::{Ports, Trouble};
use crate::model::ObjectKey;
use crate::model::neutron::{Agent, Port};
use crate::model::plug::Plug;
use crate::plan::pod_network::plug_of;

impl Ports<'_> {
    pub(super) async fn plug_on_host(&self, node: &str, host: &str, ports: &[&Port]) -> Vec<Result<Plug, Trouble>> {
        let mut plugs = Vec::new();
        for port in ports {
            plugs.push(self.bound_plug(node, host, port).await);
        }
        plugs
    }

    pub(in crate::controller::ports) async fn bound_plug(
        &self,
        node: &str,
        host: &str,
        port: &Port,
    ) -> Result<Plug, Trouble> {
        self.require_bound(node, port, host).await?;
        plug_of(port, &self.context.settings.pods.bridge)
            .map_err(|why| Trouble::Unpluggable { port: port.id.clone(), why })
    }

    /// A node whose daemon has not reported goes by its Kubernetes name.
    pub(in crate::controller::ports) fn neutron_host(&self, node: &str) -> String {
        let report = self.context.nodes.get(&ObjectKey::cluster_wide(node));
        let reported = report.map(|report| report.status.host.neutron_host.clone()).filter(|host| !host.is_empty());
        reported.unwrap_or_else(|| node.into())
    }

    /// Neutron reports a failed binding as a success, and never says why. Its list of agents usually does.
    pub(in crate::controller::ports) async fn require_bound(
        &self,
        node: &str,
        port: &Port,
        host: &str,
    ) -> Result<(), Trouble> {
        if port.is_bound_to(host) || port.vif_type.is_empty() {
            return Ok(());
        }
        let agents = self.context.neutron.list::<Agent>(&[("host", host)]).await.ok();
        let agents = agents.map(|agents| agents.into_iter().filter(|agent| agent.host == host).collect::<Vec<_>>());
        Err(Trouble::unbound(port, host, node, agents.as_deref()))
    }
}
