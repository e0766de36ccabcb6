//! From a scheduled pod to a bound port in its record, where there is no pool.

use std::time::Duration;

use tracing::info;

use super::{Outcome, Ports, Trouble};
use crate::model::ObjectKey;
use crate::model::kuryr_port::KuryrPort;
use crate::model::mark::{Mark, Owner};
use crate::model::neutron::{Agent, Port};
use crate::model::pod::Pod;
use crate::model::pod_network::PodNetwork;
use crate::plan::ownership::goes_with;
use crate::plan::pod_network::{binding, holds, new_port};

impl Ports<'_> {
    pub(super) async fn record_and_provide(&self, pod: &Pod, class: &PodNetwork) -> Result<Outcome, Trouble> {
        let record = self.context.cluster.create(&KuryrPort::for_pod(pod)).await?;
        // There is no need to look for a port, unless the pod runs and its earlier record was removed by force.
        if pod.status.address.is_empty() {
            self.provide(pod, class, &record, None).await
        } else {
            self.resume_providing(pod, class, &record).await
        }
    }

    /// Takes up what a failed attempt, or a controller that was killed, may have left.
    pub(super) async fn resume_providing(
        &self,
        pod: &Pod,
        class: &PodNetwork,
        record: &KuryrPort,
    ) -> Result<Outcome, Trouble> {
        let mut usable = None;
        for port in self.ports_of(record).await? {
            // A running pod's groups are changed in place, afterwards.
            if usable.is_none() && holds(class, &port) && (port.has_groups(&class.security_groups) || pod.has_network())
            {
                usable = Some(port);
            } else {
                self.context.neutron.delete_port(&port.id).await?;
            }
        }
        self.provide(pod, class, record, usable).await
    }

    async fn provide(
        &self,
        pod: &Pod,
        class: &PodNetwork,
        record: &KuryrPort,
        existing: Option<Port>,
    ) -> Result<Outcome, Trouble> {
        let (neutron, settings, host) = (&self.context.neutron, &self.context.settings.pods, self.neutron_host(pod));
        let port = match existing {
            Some(port) if port.is_bound_to(&host) => port,
            Some(port) => neutron.bind_port(&port.id, &host).await?,
            None => {
                let mark =
                    Mark { cluster: self.context.cluster_id.clone(), owner: Owner::Pod(record.spec.pod_uid.clone()) };
                let created =
                    neutron.create_port(&new_port(class, settings, &pod.key().to_string(), &mark, &host)).await;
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
        // Neutron took its time, and a policy or a label may have come meanwhile.
        let latest = self.context.pods.get(&pod.key());
        if self.policies.groups_for(latest.as_deref().unwrap_or(pod), None).await.as_ref()
            != Some(&class.security_groups)
        {
            return Ok(Outcome::AgainIn(Duration::ZERO));
        }
        let (vif, mut wanted) = (class.vif(&port.id, &binding, false), record.clone());
        let addresses: Vec<_> = vif.addresses().map(|address| address.addr().to_string()).collect();
        wanted.set_primary_vif(Some(vif));
        wanted.status.security_groups = port.has_groups(&class.security_groups).then(|| class.security_groups.clone());
        self.write_primary(record, &wanted).await?;
        let (object, port) = (pod.key(), port.id);
        info!(%object, %port, "Pod {object} has port {port} with {} on {host}", addresses.join(" and "));
        Ok(Outcome::Done)
    }

    pub(super) async fn tag(&self, port: &Port) -> Result<(), Trouble> {
        Ok(self.context.neutron.tag::<Port>(&port.id, &port.tags, &self.context.settings.pods.resource_tags).await?)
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
