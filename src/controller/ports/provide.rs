//! From a scheduled pod to a bound port in its record, where there is no pool.

use std::collections::BTreeSet;

use tracing::info;

use super::{Ports, Trouble};
use crate::model::ObjectKey;
use crate::model::kuryr_port::KuryrPort;
use crate::model::mark::{Mark, Owner};
use crate::model::neutron::{Agent, Port};
use crate::model::pod::Pod;
use crate::plan::ownership::goes_with;
use crate::plan::pod_network::{binding, holds, new_port};

impl Ports<'_> {
    pub(super) async fn record_and_provide(&self, pod: &Pod) -> Result<(), Trouble> {
        let record = self.context.cluster.create(&KuryrPort::for_pod(pod)).await?;
        // There is no need to look for a port, unless the pod runs and its earlier record was removed by force.
        if pod.status.address.is_empty() {
            self.provide(pod, &record, None).await
        } else {
            self.resume_providing(pod, &record).await
        }
    }

    /// Takes up what a failed attempt, or a controller that was killed, may have left.
    pub(super) async fn resume_providing(&self, pod: &Pod, record: &KuryrPort) -> Result<(), Trouble> {
        let network = self.context.topology.pod_network();
        let mut usable = None;
        for port in self.ports_of(record).await? {
            if usable.is_none() && holds(&network, &port) {
                usable = Some(port);
            } else {
                self.context.neutron.delete_port(&port.id).await?;
            }
        }
        self.provide(pod, record, usable).await
    }

    async fn provide(&self, pod: &Pod, record: &KuryrPort, existing: Option<Port>) -> Result<(), Trouble> {
        let (neutron, settings) = (&self.context.neutron, &self.context.settings.pods);
        let (network, host) = (self.context.topology.pod_network(), self.neutron_host(pod));
        let port = match existing {
            Some(port) if port.is_bound_to(&host) => port,
            Some(port) => neutron.bind_port(&port.id, &host).await?,
            None => {
                let mark =
                    Mark { cluster: self.context.cluster_id.clone(), owner: Owner::Pod(record.spec.pod_uid.clone()) };
                let created =
                    neutron.create_port(&new_port(&network, settings, &pod.key().to_string(), &mark, &host)).await;
                if created.as_ref().is_err_and(|error| error.is_doubtful()) {
                    self.strays.expect(mark.owner);
                }
                created?
            }
        };
        self.tag(&port).await?;
        self.require_bound(&pod.spec.node_name, &port, &host).await?;
        let binding =
            binding(&port, &settings.bridge).map_err(|why| Trouble::Unpluggable { port: port.id.clone(), why })?;
        let vif = network.vif(&port.id, &binding, false);
        let addresses: Vec<_> = vif.addresses().map(|address| address.addr().to_string()).collect();
        self.record_vif(record, Some(vif)).await?;
        let (object, port) = (pod.key(), port.id);
        info!(%object, %port, "Pod {object} has port {port} with {} on {host}", addresses.join(" and "));
        Ok(())
    }

    /// Most clouds silently drop the tags of a create call.
    pub(super) async fn tag(&self, port: &Port) -> Result<(), Trouble> {
        let wanted = &self.context.settings.pods.resource_tags;
        if !wanted.iter().all(|tag| port.tags.contains(tag)) {
            let tags: BTreeSet<_> = port.tags.iter().chain(wanted).collect();
            self.context.neutron.set_tags::<Port>(&port.id, &Vec::from_iter(tags)).await?;
        }
        Ok(())
    }

    /// A node whose daemon has not reported goes by its Kubernetes name.
    pub(super) fn neutron_host(&self, pod: &Pod) -> String {
        let node = self.context.nodes.get(&ObjectKey::cluster_wide(&pod.spec.node_name));
        let reported = node.map(|node| node.status.host.neutron_host.clone()).filter(|host| !host.is_empty());
        reported.unwrap_or_else(|| pod.spec.node_name.clone())
    }

    /// Neutron reports a failed binding as a success, and never says why. Its list of agents usually does.
    pub(super) async fn require_bound(&self, node: &str, port: &Port, host: &str) -> Result<(), Trouble> {
        if port.is_bound_to(host) || port.vif_type.is_empty() {
            return Ok(());
        }
        let agents = self.context.neutron.list::<Agent>(&[("host", host)]).await.ok();
        let agents = agents.map(|agents| agents.into_iter().filter(|agent| agent.host == host).collect::<Vec<_>>());
        Err(Trouble::unbound(port, host, node, agents.as_deref()))
    }

    /// Every port that exists for this record, whether or not the record got to name it.
    pub(super) async fn ports_of(&self, record: &KuryrPort) -> Result<Vec<Port>, Trouble> {
        let neutron = &self.context.neutron;
        let mut ports: Vec<Port> = match record.spec.pod_uid.as_str() {
            "" => Vec::new(),
            uid => neutron.list(&[("device_id", uid)]).await?,
        };
        let unseen: Vec<_> = record.ports().filter(|id| ports.iter().all(|port| port.id != *id)).collect();
        ports.extend(neutron.list_any("id", &unseen).await?);
        ports.retain(|port| goes_with(port, record, &self.context.cluster_id));
        Ok(ports)
    }
}
